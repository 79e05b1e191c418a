"""A runner for a head's layer whose cache holds more than keys and values: one of transformers' for each row."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...runners.base import Feed, Row, Runner, Scored
from ...runners.caches import StockCache
from ...runners.modules import Result
from .base import CARRIED, side_by_side


@dataclass(eq=False)
class _CachedRow(Row):
    store: Any = None  # its `StockCache`


class OwnCacheRunner(Runner):
    """It is its own store, and runs a row at a time."""

    name = "stock"
    skips_padding = True

    def __init__(self, step: Callable[[Feed, Tensor, Any], Result], new_cache: Callable[[], Any]) -> None:
        """`step` takes a feed of one row with no padding, its positions and its cache."""
        self._step, self._new_cache = step, new_cache

    @property
    def store(self) -> "OwnCacheRunner":
        return self

    def add(self, like: Any = None, length: int = 0) -> Row:
        if like is not None and 0 < length == like.length:
            return self.copy_of(like)
        return _CachedRow(0, StockCache(self._new_cache(), 1))

    def copy_of(self, row: Any) -> Row:
        return _CachedRow(row.length, StockCache(copy.deepcopy(row.store.cache), 1, row.length))

    def drop(self, row: Row) -> None:
        """Its cache goes with it."""

    def keep(self, lengths: Mapping[Any, int]) -> None:
        for row, length in lengths.items():
            row.store.keep(row.store.rows[0], length)
            row.length = row.store.rows[0].length

    def run(self, feed: Feed) -> Scored:
        results = [self._run_row(feed, index) for index in range(len(feed.rows))]
        states = side_by_side([states[CARRIED][0] for _, states in results])
        return Scored(torch.cat([logits for logits, _ in results]), {CARRIED: states}, feed.real, int(feed.real.sum()))

    def _run_row(self, feed: Feed, index: int) -> Result:
        assert feed.states is not None
        row: Any = feed.rows[index]
        count = int(feed.real[index].sum())
        own = feed._replace(ids=feed.ids[index, None, -count:], states=feed.states[index, None, -count:])
        positions = torch.arange(row.length, row.length + count, device=feed.ids.device)[None]
        with row.store.passing(row.length + count, is_draft=False), row.store.recording(count, is_draft=False):
            result = self._step(own, positions, row.store.cache)
        row.length += count
        return result

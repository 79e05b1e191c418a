"""A padded batch on a runner. Its rows move together, so it counts in columns where a runner counts in tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .base import NO_TAPS, Feed, Row, Runner, Scored, Taps
from .store import KVStore


class Held(NamedTuple):
    """What a batch has read, for a later call. It refers to no model."""

    store: Any
    rows: list[Row]  # a store that has been lent to another call since has others


class Batch:
    def __init__(self, runner: Runner, length: int = 0, mask: np.ndarray | None = None) -> None:
        """The runner's store has a row for each of the batch, and holds `length` columns.

        `mask`, [rows, any], says which of the first columns are tokens and not padding. All later ones are.
        """
        self.runner = runner
        self.length = length
        self._rows = list(runner.store.rows)
        self._mask = np.ones((len(self._rows), 0), bool) if mask is None else mask

    @property
    def held(self) -> Held:
        return Held(self.runner.store, self._rows)

    def run(self, ids: Tensor, logits: int = 1, taps: Taps = NO_TAPS, states: Tensor | None = None) -> Scored:
        """A pass over the columns of `ids`, the whole text, that lie past `length`. The rest is as in a `Feed`."""
        start, end = self.length, ids.shape[1]
        scored = self.runner.run(Feed(self._rows, ids, self.real(start, end), logits, taps, states))
        self.length = end
        return scored._replace(start=start, end=end)

    def keep(self, length: int) -> None:
        """Forget the columns past `length`, once a round. It may forget more, so look at `length` afterwards."""
        length = min(max(length, 0), self.length)
        dropped = self.real(length, self.length).sum(1).tolist()
        lengths = {row: row.length - count for row, count in zip(self._rows, dropped, strict=True)}
        self.runner.keep(lengths)
        lost = {wanted - row.length for row, wanted in lengths.items()}
        if lost != {0} and (len(lost) > 1 or not self._mask.all()):
            self.runner.keep(dict.fromkeys(self._rows, 0))
            lost = {length}
        self.length = max(length - lost.pop(), 0)

    def real(self, start: int, end: int) -> np.ndarray:
        """[rows, end - start]"""
        return extended(self._mask[:, start:], end - start)

    def on(self, runner: Runner) -> "Batch":
        """The same columns for another `runner` over the same store. Use one of the two at a time."""
        return Batch(runner, self.length, self._mask)


def batch_on(
    open_runner: Callable[[Any], Runner], empty: Any, mask: np.ndarray, held: Held | None = None, length: int = 0
) -> Batch:
    """A batch that carries on from the first `length` columns of `held` if it can, and otherwise begins on `empty`."""
    is_ours = isinstance(empty, KVStore)
    mask = mask if is_ours else mask[:, :0]  # transformers' caches hold the padding too
    is_usable = held is not None and isinstance(held.store, KVStore) == is_ours and held.store.rows == held.rows
    runner = open_runner(held.store if held and is_usable else empty)
    lengths = dict(zip(runner.store.rows, extended(mask, length).sum(1).tolist(), strict=True))
    runner.keep(lengths)
    if any(row.length != wanted for row, wanted in lengths.items()):
        runner.keep(dict.fromkeys(lengths, 0))
        return Batch(runner, 0, mask) if is_ours else Batch(open_runner(empty))
    return Batch(runner, length, mask)


def host_mask(mask: Tensor | None, rows: int) -> np.ndarray:
    """transformers' attention mask as `Batch` takes it."""
    return np.ones((rows, 0), bool) if mask is None or mask.ndim != 2 else mask.bool().cpu().numpy()


def extended(mask: np.ndarray, columns: int) -> np.ndarray:
    """`mask` cut to so many `columns`, or with tokens added."""
    real = np.ones((len(mask), columns), bool)
    real[:, : mask.shape[1]] = mask[:, :columns]
    return real

"""The cpu runner: all layers of a pass as one call of the kernels, over weights of 32, 16, 8 or 4 bits."""

import functools
import itertools
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ...kernels.layers import Attention, DeltaNet
from ...kernels.stack import STATES, Stack, cache_record
from ...kernels.tensors import is_dense, is_plain
from ...kernels.workers import jobs
from .. import compat
from ..base import Feed, Runner, Scored
from ..recurrence import Sizes
from ..store import KVStore
from .swap import is_long_prompt

_FEW_TOKENS = 31  # for more, it pays to turn the weights into panels


class Fused(Protocol):
    """A network whose layers the kernels know, with what comes before and after them."""

    stack: Stack

    def begin(self, ids: Tensor, states: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        """What the stack is given, for tokens in a line."""

    def finish(self, last: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """From the stack's last states, [1, tokens, hidden], to their logits and any states that go with those."""


class CpuRunner(Runner):
    name = "cpu"
    skips_padding = True

    def __init__(self, network: Fused, store: KVStore) -> None:
        self.store = store
        self._network = network
        self._stack = network.stack
        self._records: tuple[int, Any] = -1, None  # the store's count of moves, and its buffers as of then

    def run(self, feed: Feed) -> Scored:
        counts = feed.real.sum(1).tolist()
        self.store.reserve(feed.rows, counts, feed.logits)
        rows, columns = np.nonzero(feed.real)
        starts = np.array([(row.index, row.length) for row in feed.rows], np.int64)  # type: ignore[attr-defined]
        places = starts[rows]
        places[:, 1] += feed.real.cumsum(1)[rows, columns] - 1
        is_whole = len(places) == feed.real.size

        def packed(values: Tensor) -> Tensor:
            values = values.cpu()
            return values.flatten(0, 1) if is_whole else values[rows, columns]

        def unpacked(values: Tensor, width: int) -> Tensor:
            """From the tokens in the last `width` columns."""
            if is_whole:
                return values.reshape(len(counts), width, -1)
            grid = values.new_zeros(len(counts), width, values.shape[-1])
            grid[torch.from_numpy(feed.real[:, -width:].copy())] = values
            return grid

        states = None if feed.states is None else packed(feed.states)
        given = self._network.begin(packed(feed.ids), states, torch.from_numpy(places[:, 1]))
        depth, size, is_prompt = len(self._stack.layers), len(places), is_long_prompt(len(places), _FEW_TOKENS)
        run = functools.partial(self._stack.run, caches=self._caches(), is_prompt=is_prompt)
        # transformers' last hidden state is the one after the norm.
        last = depth if compat.BEFORE_THE_NORM.items() <= feed.taps.arguments.items() else depth + 1
        taps = {tap: last if tap in (-1, depth) else tap % (depth + 1) for tap in feed.taps.layers}
        # Layers that keep nothing, as Gemma 4's last do, matter only to the tokens that get logits.
        for_all = depth + 1 if taps or feed.logits == feed.width else self._stack.writers
        kept = {0: given[STATES]}
        for first, end in itertools.pairwise(sorted({0, *taps.values(), for_all})):
            given[STATES] = kept[end] = run(given, places, layers=range(first, end))
        if feed.logits < feed.width:
            is_last = columns >= feed.width - feed.logits
            given, places = {name: own[torch.from_numpy(is_last)] for name, own in given.items()}, places[is_last]
        states = given[STATES] if for_all > depth else run(given, places, layers=range(for_all, depth + 1))
        logits, carried = self._network.finish(states[None])
        tapped = {tap: unpacked(kept[index], feed.width) for tap, index in taps.items()}
        tapped |= {name: unpacked(part[0], feed.logits) for name, part in carried.items()}
        for row, count in zip(feed.rows, counts, strict=True):
            row.length += count
        return Scored(unpacked(logits[0], feed.logits), tapped, feed.real, size)

    def _caches(self) -> np.ndarray:
        store, count = self.store, len(self._stack.layers)
        if self._records[0] != store.moves:
            records = np.array([self._record(layer.mixer) for layer in self._stack.layers], jobs.CACHE)
            self._records = store.moves, records
        firsts = {window: layout.firsts.ctypes.data for window, layout in store.layouts.items()}
        self._records[1]["firsts"] = [firsts[store.window_of(index)] for index in range(count)]
        return self._records[1]

    def _record(self, mixer: Attention | DeltaNet) -> tuple[object, ...]:
        dtype, height = self._stack.dtype, self.store.height
        if isinstance(mixer, DeltaNet):
            sizes = Sizes(len(mixer.taps), mixer.taps.shape[1], len(mixer.rates), mixer.key_size, mixer.value_size)
            held = self.store.recurrence(mixer.cache, sizes, torch.empty(0, dtype=dtype, device="cpu"))
            fits, tensors = held.sizes == sizes and is_plain(held.inputs, dtype), held.tensors
        else:
            like = torch.empty((0, mixer.kv_heads, 0, mixer.size), dtype=dtype, device="cpu")
            keys, values, layout = self.store.buffers(mixer.cache, like, like)
            tensors = keys, values
            fits = all(is_dense(part, dtype, (height, mixer.kv_heads, layout.slots, mixer.size)) for part in tensors)
        if not fits:
            raise ValueError(f"the KV cache, of {tensors[0].dtype}, was made by another model")
        return cache_record(*tensors)

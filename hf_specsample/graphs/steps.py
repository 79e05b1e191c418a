"""A network's passes over one static cache: a replayed graph for single columns, and eager passes for more."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import transformers as tf
from torch import Tensor

from ..notices import survived
from ..sampling.distance import distance
from . import capture
from .cache import FixedCache

SAMPLE_COLUMNS = 6  # of the made-up text that checks a graph
_MOST_REPLAYS = 4  # for a longer backlog one eager pass is sooner done
_MOST_COLUMNS = 1024  # in one eager pass, whose mask grows with the square
_TOLERANCE = {torch.float32: 0.01}  # on the distance between logits
_COARSE = 0.15
_TOKENS = 53  # the made-up ids stay below this, as special tokens are mostly last

# From a sliding window, or None, to the additive mask of a pass, [batch, 1, width, visible].
Masks = Callable[[int | None], Tensor]


class Network(Protocol):
    def __call__(self, *inputs: Tensor, positions: Tensor, masks: Masks, cache: FixedCache) -> tuple[Tensor, ...]:
        """From `inputs`, each [batch, width, ...], to the last column's logits, [batch, 1, vocab], and any states."""


class Steps:
    """It outlasts calls, and must not keep a model alive. So each method is handed the network."""

    def __init__(self, batch: int, capacity: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity = capacity
        self._dtype = dtype
        self._device = device
        self._cache = FixedCache(capacity)
        self._inputs: list[Tensor] = []  # the graph's, of one column
        self._replay: capture.Step | None = None
        with capture.plain_modes(device):
            self._columns = torch.arange(capacity, device=device)
            self._column = self._columns[:1].clone()  # where the graph reads and writes
            self._is_text = torch.ones(batch, capacity, dtype=torch.bool, device=device)

    def capture(self, network: Network, sample: Sequence[Tensor], expected: Tensor) -> None:
        """`expected` are the logits that the ordinary eager code gives after the inputs in `sample`."""
        last = SAMPLE_COLUMNS - 1
        with capture.plain_modes(self._device):
            self.run(network, 0, *(part[:, :1] for part in sample))  # the cache is allocated
            self._inputs = [part[:, 1:2].clone() for part in sample]
            self._column.fill_(1)
            step = functools.partial(self._pass, network, self._column, self._inputs, self.capacity)
            replay = capture.captured(step, self._device)
            # The last two columns are first written the wrong way round, as a rejected draft would leave them.
            order = [*range(last - 1), last, last - 1, last - 1, last]
            for column, source in zip([*range(SAMPLE_COLUMNS), last - 1, last], order, strict=True):
                self._set(column, [part[:, source : source + 1] for part in sample])
                logits, *_ = replay()
        if not distance(logits.float(), expected.float()) <= _TOLERANCE.get(self._dtype, _COARSE):
            raise capture.Unfit("its graph gives other logits than its eager step")
        self._replay = replay

    def begin(self, mask: Tensor | None) -> None:
        """Start on a new text, whose first columns have the padding `mask`."""
        self._cache.clear()
        self.pad(mask)

    def pad(self, mask: Tensor | None) -> None:
        self._is_text.fill_(True)
        if mask is not None:
            self._is_text[:, : mask.shape[1]].copy_(mask)

    def copy_from(self, cache: tf.Cache, start: int) -> None:
        """Take over the columns of a growing `cache` from `start` on."""
        end = cache.get_seq_length()
        self._cache.aim(self._columns[start:end], end)
        for index, layer in enumerate(cache.layers):
            self._cache.update(layer.keys[:, :, start:], layer.values[:, :, start:], index)

    def run(self, network: Network, start: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Read `inputs` as the columns from `start` on. What the cache held from there on is forgotten."""
        width = inputs[0].shape[1]
        with capture.plain_modes(self._device):
            if width <= _MOST_REPLAYS and (outputs := self._replayed(start, inputs)):
                return outputs
            for first in range(0, width, _MOST_COLUMNS):
                parts = [part[:, first : first + _MOST_COLUMNS] for part in inputs]
                end = start + first + parts[0].shape[1]
                outputs = self._pass(network, self._columns[start + first : end], parts, end)
        return outputs

    def _replayed(self, start: int, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Nothing, if there is no graph that works."""
        if self._replay is None:
            return ()
        try:
            for place in range(inputs[0].shape[1]):
                self._set(start + place, [part[:, place : place + 1] for part in inputs])
                outputs = self._replay()
        except RuntimeError as error:
            survived("replaying the draft's graph", error)
            self._replay = None
            return ()
        return tuple(output.clone() for output in outputs)  # the next replay overwrites them

    def _set(self, column: int, inputs: Sequence[Tensor]) -> None:
        self._column.fill_(column)
        for buffer, value in zip(self._inputs, inputs, strict=True):
            buffer.copy_(value)

    def _pass(self, network: Network, columns: Tensor, inputs: Sequence[Tensor], visible: int) -> tuple[Tensor, ...]:
        is_text = self._is_text[:, :visible]
        positions = (is_text.cumsum(1) - 1).clamp(min=0).index_select(1, columns)
        age = columns[:, None] - self._columns[:visible]  # [width, visible]

        def masks(window: int | None) -> Tensor:
            is_seen = is_text[:, None, None] & (age > 0) & (age < (window or visible))
            is_seen = is_seen | (age == 0)  # padding too must attend to something
            return torch.zeros_like(is_seen, dtype=self._dtype).masked_fill(~is_seen, torch.finfo(self._dtype).min)

        self._cache.aim(columns, visible)
        return network(*inputs, positions=positions, masks=masks, cache=self._cache)


def sample_ids(batch: int, vocab: int, device: torch.device) -> Tensor:
    ids = torch.arange(batch * SAMPLE_COLUMNS, device=device).view(batch, -1)
    return (7 * ids + 11) % min(vocab, _TOKENS)

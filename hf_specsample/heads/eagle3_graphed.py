"""An EAGLE-3 head whose steps on its own states are replayed as a CUDA graph."""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..drafters.draft import Draft
from ..drafters.rows import Rows
from ..graphs import capture
from ..graphs.cache import FixedCache
from ..graphs.pool import Pool, pool_of, why_not_captured
from ..graphs.steps import SAMPLE_COLUMNS, Masks, Steps, sample_ids
from .base import Guesses
from .eagle3 import Eagle3Drafter, Eagle3Steps


class GraphedEagle3Drafter(Eagle3Drafter):
    """It reads the target's states eagerly, and drafts on a static copy of its cache. Without a graph it is eager."""

    _static: Steps | None = None
    _copied = 0  # the columns of the head's cache that the static one has too

    def propose(self, rows: Rows, draft: Draft) -> None:
        if self._pool is not None and self._pool.refusal is None:
            draft.judge = None  # to ask after each token would wait for the device
        super().propose(rows, draft)

    def _following(self, draft: Draft, carried: Tensor) -> Guesses:
        context, static = self._context, self._static_for(draft)
        if static is None:
            yield from super()._following(draft, carried)
            return
        static.copy_from(context.cache, self._copied)
        self._copied = context.start - context.first
        for column in range(context.start, context.start + draft.room):
            ids = self._text(draft.ids)[:, column + 1 : column + 2]
            positions = self._positions(column, column + 1).expand_as(ids)
            logits, carried = static.run(self._network, column - context.first, ids, carried, positions)
            yield logits[:, 0]

    @functools.cached_property
    def _pool(self) -> Pool | None:
        if not capture.is_on(self._device):
            return None
        head, target = self._head, self._target.model
        parts = [
            head,
            head.embed_tokens or target.get_input_embeddings(),
            head.lm_head or target.get_output_embeddings(),
        ]
        if reason := why_not_captured(*parts):
            capture.warn_eager(head, reason)
            return None
        return pool_of(*parts)

    def _static_for(self, draft: Draft) -> Steps | None:
        context, batch = self._context, len(draft.ids)
        length = context.start - context.first + draft.room
        if self._pool is not None and (self._static is None or length > self._static.capacity):
            self._static = self._pool.borrow(self._head, self, batch, length, functools.partial(self._capture, batch))
            self._copied = 0
            if self._static is None:
                self._pool = None
            else:
                self._static.begin(self._real(context.first, context.start))
        return self._static

    def _capture(self, batch: int, capacity: int) -> Steps:
        with capture.plain_modes(self._device):
            ids = sample_ids(batch, compat.embedding_rows(self._target.model), self._device)
            numbers = torch.arange(ids.numel() * self._head.config.hidden_size, device=self._device)
            states = numbers.sin().view(*ids.shape, -1).to(self._dtype)
            positions = torch.arange(SAMPLE_COLUMNS, device=self._device).expand_as(ids)
            eager = Eagle3Steps(self._head, self._target.model)
            expected, _ = eager.step(ids, states, positions, None, tf.DynamicCache())
        static = Steps(batch, capacity, self._dtype, self._device)
        static.capture(self._network, [ids, states, positions], expected[:, None])
        return static

    def _network(self, *inputs: Tensor, masks: Masks, cache: FixedCache, **_: Any) -> tuple[Tensor, ...]:
        ids, states, positions = inputs
        # Made anew, as a graph may not read a tensor that belongs to one call.
        logits, carried = Eagle3Steps(self._head, self._target.model).step(ids, states, positions, masks(None), cache)
        return logits[:, None], carried

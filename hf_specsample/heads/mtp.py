"""Drafting with the target's own multi-token prediction layers, in transformers' `MtpModel`.

Layer k pairs the state of layer k - 1 (or the target's) at column t with the token at t + k + 1.
"""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..drafters.draft import Draft
from ..introspection.views import view_of
from ..models import caches
from .base import COLUMNS_AT_ONCE, Guesses, HeadDrafter
from .tapping import BEFORE_THE_NORM, lent, require_fit, unnormed_embeddings

_LAST = -1


class MtpDrafter(HeadDrafter):
    name = "multi-token prediction"

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        require_fit("MTP head", target, head.config.hidden_size, head.config.vocab_size, ())

    def _open(self) -> tf.Cache:
        self._lender()
        self._mixer = getattr(self._head.layers[0], compat.MTP_MIXER, None)
        self._layers = list(self._head.layers)
        if self._mixer is not None:  # a layer reads the streams before they are mixed, so it must also return those
            unmixed = {compat.MTP_MIXER: torch.nn.Identity()}
            self._layers = [view_of(layer, compat.children(layer) | unmixed) for layer in self._layers]
        self._tap((_LAST,), **BEFORE_THE_NORM if self._mixer is not None else {})
        return compat.mtp_cache(self._head)

    def _guesses(self, draft: Draft) -> Guesses:
        context, last = self._context, len(self._layers) - 1
        # In the last few columns the deeper layers read guesses, so those columns are read again in the next round.
        while (count := min(context.end - context.start - last, COLUMNS_AT_ONCE)) > 0:
            states = context.states()[:, :count]
            for depth in range(last + 1):
                states = self._step(draft, depth, states, context.start)
            context.mark_read(count)
        restore = caches.snapshot(context.cache)
        try:
            if last:
                states = context.states()
                for depth in range(last):
                    states = self._step(draft, depth, states, context.start)
                    yield self._logits(states)
                states = self._step(draft, last, states, context.start)
            column = context.end
            while True:  # the last layer goes on from its own states
                yield self._logits(states)
                states = self._step(draft, last, states[:, -1:], column)
                column += 1
        finally:
            restore()

    def _step(self, draft: Draft, depth: int, states: Tensor, start: int) -> Tensor:
        """Run one layer on `states`, which are for the columns from `start` on."""
        end, ahead, cache = start + states.shape[1], depth + 1, self._context.cache
        ids = self._tokens(draft, start + ahead, end + ahead)
        embeddings = unnormed_embeddings(self._target.model.get_input_embeddings(), ids).to(states)
        positions = (self._positions(start, end) + ahead).expand(len(ids), -1)
        real = self._real(self._context.first, end)
        if real is not None:  # the cache numbers an entry by its token's column
            real = torch.nn.functional.pad(real, (ahead, 0), value=True)
        with caches.carrying_state(cache, end - start):
            return compat.mtp_step(self._head, self._layers[depth], depth, embeddings, states, positions, real, cache)

    def _logits(self, states: Tensor) -> Tensor:
        states = states[:, -1:] if self._mixer is None else self._mixer(states[:, -1:])
        output = self._target.model.get_output_embeddings()
        return compat.mtp_logits(self._head, states, lambda scaled: lent(output, scaled))[:, 0]

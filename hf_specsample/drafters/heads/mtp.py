"""Drafting with the target's own multi-token prediction layers, in transformers' `MtpModel`.

Layer k pairs the state of layer k - 1 (or the target's) at column t with the token at t + k + 1.
"""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.base import Feed, Runner
from ...runners.decoder import Masks, takes_masks
from ...runners.modules import PassCache, Result
from ...runners.texts import Excerpt
from ...runners.views import view_of
from ..draft import Draft
from .base import CARRIED, COLUMNS_AT_ONCE, Context, Guesses, HeadDrafter, side_by_side
from .own_cache import OwnCacheRunner
from .tapping import lent, require_fit, unnormed_embeddings

_LAST = -1


class MtpDrafter(HeadDrafter):
    """Each layer has a store of its own, as each has read up to another column."""

    name = "multi-token prediction"

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        require_fit("MTP head", target, head.config.hidden_size, head.config.vocab_size, ())

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        self._lender()
        return (_LAST,), compat.BEFORE_THE_NORM if hasattr(self._head.layers[0], compat.MTP_MIXER) else {}

    def _runners(self) -> list[Runner]:
        layers = [_Layer(self._head, depth, self._target) for depth in range(len(self._head.layers))]
        if not takes_masks(self._head.config):
            return [OwnCacheRunner(layer.on_own_cache, lambda: compat.mtp_cache(self._head)) for layer in layers]
        return [self._on_modules(layer, self._empty_store(), layer.embedding, layer.output) for layer in layers]

    def _guesses(self, draft: Draft, contexts: list[Context]) -> Guesses:
        readers, texts = self._readers, self._excerpt(draft).texts
        last = len(readers) - 1
        # In the last few columns the deeper layers read guesses, so those columns are read again in the next round.
        while last and (known := [row for row, context in enumerate(contexts) if context.count > last]):
            counts = [min(contexts[row].count - last, COLUMNS_AT_ONCE) for row in known]
            states = side_by_side([contexts[row].states()[:count] for row, count in zip(known, counts, strict=True)])
            for reader in readers:
                ends = [reader.read[texts[row]] + count for row, count in zip(known, counts, strict=True)]
                states = reader.run(
                    Excerpt.of([texts[row] for row in known], ends, self._device), states=states
                ).states[CARRIED]
            for row, count in zip(known, counts, strict=True):
                contexts[row].mark_read(count)
            self._keep(draft.texts)
        states = side_by_side([context.states() for context in contexts])
        for context in () if last else contexts:
            context.mark_read(context.count)
        for reader in readers:
            scored = reader.run(self._excerpt(draft), states=states)
            states = scored.states[CARRIED]
            yield scored
        while True:  # the last layer goes on from its own states
            scored = readers[last].run(self._excerpt(draft), states=scored.states[CARRIED][:, -1:])
            yield scored


class _Layer:
    """One layer as a network, with what it borrows from the target."""

    def __init__(self, head: Any, depth: int, target: tf.PreTrainedModel) -> None:
        self.depth, self.embedding, self.output = depth, target.get_input_embeddings(), target.get_output_embeddings()
        self._head, self._layer = head, head.layers[depth]
        self._mixer = getattr(head.layers[0], compat.MTP_MIXER, None)
        if self._mixer is not None:  # a layer reads the streams before they are mixed, so it must also return those
            self._layer = view_of(self._layer, compat.children(self._layer) | {compat.MTP_MIXER: torch.nn.Identity()})

    def __call__(self, feed: Feed, cache: PassCache) -> Result:
        mask = Masks(self._head.config).of_layer(cache, self.depth, self._head.dtype)
        return self._step(feed, cache.positions + self.depth + 1, cache, {"attention_mask": mask})

    def on_own_cache(self, feed: Feed, positions: Tensor, cache: Any) -> Result:
        positions = positions + self.depth + 1
        return self._step(
            feed, positions, cache, compat.mtp_masks(self._head, self.depth, feed.states, positions, cache)
        )

    def _step(self, feed: Feed, positions: Tensor, cache: Any, masks: dict[str, Any]) -> Result:
        embeddings = unnormed_embeddings(self.embedding, feed.ids).to(feed.states)
        states = compat.mtp_step(
            self._head, self._layer, self.depth, embeddings, feed.states, positions, cache, **masks
        )
        last = states[:, -1:] if self._mixer is None else self._mixer(states[:, -1:])
        return compat.mtp_logits(self._head, last, functools.partial(lent, self.output)), {CARRIED: states}

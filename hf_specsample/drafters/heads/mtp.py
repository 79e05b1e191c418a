"""Drafting with the target's own multi-token prediction layers, in transformers' `MtpModel`.

Layer k pairs the state of layer k - 1 (or the target's) at column t with the token at t + k + 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.base import Feed, Runner, Scored
from ...runners.caches import StockCache
from ...runners.decoder import Masks, takes_masks
from ...runners.modules import PassCache
from ...runners.views import view_of
from ..draft import Draft
from .base import CARRIED, COLUMNS_AT_ONCE, Guesses, HeadDrafter
from .tapping import lent, require_fit, unnormed_embeddings

_LAST = -1

Result = tuple[Tensor, dict[int, Tensor]]


class MtpDrafter(HeadDrafter):
    """Each layer has a store of its own, as each has read up to another column."""

    name = "multi-token prediction"

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        require_fit("MTP head", target, head.config.hidden_size, head.config.vocab_size, ())

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        self._lender()
        return (_LAST,), compat.BEFORE_THE_NORM if hasattr(self._head.layers[0], compat.MTP_MIXER) else {}

    def _empty_stores(self, rows: int) -> list[Any]:
        depths = range(len(self._head.layers))
        if takes_masks(self._head.config):
            return [self._empty_store(rows) for _ in depths]
        return [StockCache(compat.mtp_cache(self._head), rows) for _ in depths]

    def _runner(self, store: Any, depth: int) -> Runner:
        layer = _Layer(self._head, depth, self._target)
        if isinstance(store, StockCache):
            return _OwnCacheRunner(functools.partial(self._on_own_cache, layer), store)
        return self._on_modules(layer, store, layer.embedding, layer.output)

    def _on_own_cache(self, layer: "_Layer", feed: Feed, cache: Any) -> Result:
        end, ahead = self._context.first + feed.ids.shape[1], layer.depth + 1
        positions = (self._positions(end - feed.width, end) + ahead).expand(len(feed.ids), -1)
        real = self._real(self._context.first, end)
        if real is not None:  # the cache numbers an entry by its token's column
            real = torch.nn.functional.pad(real, (ahead, 0), value=True)
        masks = compat.mtp_masks(self._head, layer.depth, feed.states, real, positions, cache)
        return layer.step(feed._replace(ids=feed.ids[:, -feed.width :]), positions, cache, masks)

    def _guesses(self, draft: Draft) -> Guesses:
        context, batches = self._context, self._batches
        last = len(batches) - 1

        def step(depth: int, states: Tensor) -> Scored:
            ids = self._following(draft, depth + 1)[:, : batches[depth].length + states.shape[1]]
            return batches[depth].run(ids, states=states)

        # In the last few columns the deeper layers read guesses, so those columns are read again in the next round.
        while (count := min(context.end - context.start - last, COLUMNS_AT_ONCE)) > 0:
            states = context.states()[:, :count]
            for depth in range(last + 1):
                states = (scored := step(depth, states)).states[CARRIED]
            context.mark_read(count)
            self._keep()
        if last:
            states = context.states()
            for depth in range(last):
                states = (scored := step(depth, states)).states[CARRIED]
                yield scored.logits[:, -1]
            scored = step(last, states)
        while True:  # the last layer goes on from its own states
            yield scored.logits[:, -1]
            scored = step(last, scored.states[CARRIED][:, -1:])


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
        return self.step(feed, cache.positions + self.depth + 1, cache, {"attention_mask": mask})

    def step(self, feed: Feed, positions: Tensor, cache: Any, masks: dict[str, Any]) -> Result:
        embeddings = unnormed_embeddings(self.embedding, feed.ids).to(feed.states)
        states = compat.mtp_step(
            self._head, self._layer, self.depth, embeddings, feed.states, positions, cache, **masks
        )
        last = states[:, -1:] if self._mixer is None else self._mixer(states[:, -1:])
        return compat.mtp_logits(self._head, last, functools.partial(lent, self.output)), {CARRIED: states}


class _OwnCacheRunner(Runner):
    """For a layer whose cache holds more than keys and values."""

    name = "stock"

    def __init__(self, step: Callable[[Feed, Any], Result], store: StockCache) -> None:
        self.store = store
        self._step = step

    def run(self, feed: Feed) -> Scored:
        with self.store.passing(feed.ids.shape[1], is_draft=False), self.store.recording(feed.width, is_draft=False):
            return Scored(0, feed.width, *self._step(feed, self.store.cache))

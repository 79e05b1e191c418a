"""Drafting with a Gemma 4 assistant, which attends to the target's own keys and values and keeps no cache.

Its tokens are drawn, where transformers takes the likeliest and tests it as if drawn, which biases the text.
transformers also shows it a rejected token's keys, so only the first round's guesses can be compared with those there.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers as tf

from ...runners import compat
from ...runners.base import Feed, Runner, Scored
from ...runners.cuda.pool import GraphedStore
from ...runners.modules import ModulesRunner, Network, PassCache, Result, Window
from ...runners.store import KVStore
from ...runners.texts import Text
from ...runners.views import view_of, with_sdpa
from ..draft import Draft
from .base import CARRIED, Context, Guesses, HeadDrafter, side_by_side
from .tapping import Misfit, lent, require_fit

_KIND = "Gemma 4 assistant"
_LAST = -1


class Gemma4Drafter(HeadDrafter):
    # If the latest pass was the stock runner's: its shared keys and values, where it ended, and the cache's length.
    _on_stock: tuple[Any, int, int] | None = None
    _runner: Runner | None = None

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        if not target.model_type.startswith(compat.GEMMA_FAMILY):
            raise Misfit(_KIND, f"it reads the keys and values of a Gemma 4, and this target is a {target.model_type}")
        require_fit(_KIND, target, head.config.backbone_hidden_size, head.config.get_text_config().vocab_size, ())

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        self._lender()
        return (_LAST,), compat.SHARED_KV

    def _runners(self) -> list[Runner]:
        return []

    def observe(self, draft: Draft, scored: Scored) -> None:
        super().observe(draft, scored)
        for text in draft.texts:  # it needs only the newest state
            self._contexts[text].unread = [self._contexts[text].states()[-1:]]
        self._on_stock = None
        if (runner := self._options.target().runner).is_lock_step:
            length = draft.texts[0].settled if runner.store.cache is None else compat.cache_length(runner.store.cache)
            self._on_stock = scored.outputs.shared_kv_states, int(draft.starts[0]) + draft.length, length

    def backlog(self, texts: Sequence[Text]) -> float:
        return 0.0

    def _guesses(self, draft: Draft, contexts: list[Context]) -> Guesses:
        target = self._options.target()
        runner: Runner
        # A store that has just adopted the cache lacks a window's oldest keys, so it serves only if rows have left.
        if self._on_stock is not None and all(len(keys) == len(contexts) for keys, _ in self._on_stock[0].values()):
            store = self._copied_store(draft.texts, *self._on_stock)
            runner, rows = ModulesRunner(self._network(store), store, self._device), store.rows
        else:
            runner, rows = self._guest(target.runner.store), [target.rows[text] for text in draft.texts]
        states = side_by_side([context.states() for context in contexts])
        while True:  # a pass over padding alone writes nothing, and is at the position of the last token read
            scored = runner.run(Feed(rows, self._excerpt(draft).ids(1), np.zeros((len(rows), 1), bool), states=states))
            states = scored.states[CARRIED]
            yield scored

    def _guest(self, store: KVStore) -> Runner:
        """On the target's own store."""
        if self._runner is None:
            embedding = self._target.get_input_embeddings()
            if isinstance(store, GraphedStore):
                self._runner = self._on_modules(self._network(store), store, embedding)
            else:
                self._runner = ModulesRunner(self._network(store), store, compat.input_device(self._target))
        return self._runner

    def _layers(self) -> list[tuple[str, int]]:
        """The target's, each with its type and the keys that the head sees of it: one more than a window."""
        return [(kind, size and size + 1) for kind, size in compat.attention_layers(self._target.config) or ()]

    def _network(self, store: KVStore) -> Network:
        """The last layer of each type that has keys of its own shares them."""
        layers = self._layers()
        shared = {layers[index][0]: (index, Window(layers[index][1])) for index in sorted(store.layers)}
        head = _without_centroids(with_sdpa(self._head)) if isinstance(store, GraphedStore) else with_sdpa(self._head)
        return functools.partial(_step, head, self._target.get_input_embeddings(), shared)

    def _copied_store(self, texts: Sequence[Text], shared: Any, end: int, length: int) -> KVStore:
        layers = self._layers()
        cache, store = tf.DynamicCache(), KVStore([size and size + 1 for _, size in layers], len(texts))
        for kind, parts in shared.items():
            index, size = next((index, size) for index, (own, size) in enumerate(layers) if own == kind)
            # A sliding layer's may have lost their start, and a static cache's go on past the text.
            last = min(parts[0].shape[2] - (end - texts[0].settled), length)
            first = max(last - size, 0) if size else 0
            keys, values = (part[:, :, first:last].to(self._device) for part in parts)
            compat.fill_cached_layer(cache, index, keys, values, length)
        real = np.ones((len(texts), length), bool)
        for row, text in zip(real, texts, strict=True):
            store.add()
            row[max(length - text.settled, 0) :] = text.real(max(text.settled - length, 0), text.settled)
        store.adopt(cache, real)
        return store


def _step(head: Any, embedding: Any, shared: dict[str, tuple[int, Window]], feed: Feed, cache: PassCache) -> Result:
    assert feed.states is not None
    device, dtype = compat.input_device(head), head.dtype
    inputs = torch.cat([lent(embedding, feed.ids).to(feed.states), feed.states], -1).to(device, dtype)
    masks = {kind: cache.seen(*layer).to(device) for kind, layer in shared.items()}
    states = {kind: tuple(part.to(device, dtype) for part in cache.held(index)) for kind, (index, _) in shared.items()}
    view = view_of(head, compat.children(head))
    view.create_attention_masks = lambda *_: masks
    outputs = view(inputs_embeds=inputs, shared_kv_states=states, position_ids=cache.positions.to(device) + 1)
    return outputs.logits, {CARRIED: outputs.last_hidden_state}


def _without_centroids(head: Any) -> Any:
    """Its shortcut to the likeliest logits reads a value on the host. On a GPU, all of them cost less than that."""
    if not head.config.use_ordered_embeddings:
        return head
    view = view_of(head, compat.children(head))
    view.config = copy.copy(head.config)
    view.config.use_ordered_embeddings = False
    return view

"""Drafting with DFlash, which guesses a whole window of tokens in one pass, in transformers' class for it."""

import functools
from typing import Any

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ...runners import compat
from ...runners.base import Feed, Runner
from ...runners.modules import PassCache
from ...runners.texts import Excerpt
from ...runners.views import with_sdpa
from ..draft import Draft
from .base import COLUMNS_AT_ONCE, Context, Guesses, HeadDrafter, side_by_side
from .tapping import Misfit, lent, require_fit, unnormed_embeddings

_KIND = "DFlash head"


class DFlashDrafter(HeadDrafter):
    """The config's `dflash_config` is that of a checkpoint in z-lab's layout."""

    ahead = 0

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        config, text = head.config, target.get_text_config(decoder=True)
        require_fit(_KIND, target, config.hidden_size, _own(config).get("vocab_size"), _taps(config))
        if (layers := _own(config).get("num_target_layers")) not in (None, text.num_hidden_layers):
            raise Misfit(_KIND, f"it is for {layers} layers, and this target has {text.num_hidden_layers}")
        if config.mask_token_id >= text.vocab_size:
            raise Misfit(_KIND, f"its mask token is {config.mask_token_id}, and this target has {text.vocab_size} ids")

    def _wanted(self) -> tuple[tuple[int, ...], dict[str, Any]]:
        self._lender()
        return _taps(self._head.config), {}

    def _runners(self) -> list[Runner]:
        embedding = self._target.get_input_embeddings()
        return [
            self._on_modules(
                functools.partial(_block, with_sdpa(self._head), embedding), self._empty_store(), embedding
            )
        ]

    def _wants_more(self, draft: Draft) -> bool:
        return draft.length < draft.planned  # a further column costs no further pass

    def _guesses(self, draft: Draft, contexts: list[Context]) -> Guesses:
        config, (reader,), texts = self._head.config, self._readers, self._excerpt(draft).texts
        blanks = torch.full((len(texts), config.block_size - 1), config.mask_token_id, device=self._device)
        none = contexts[0].states()[:0]
        while any(counts := [min(context.count, COLUMNS_AT_ONCE) for context in contexts]):
            self._keep(draft.texts)
            pairs = list(zip(contexts, counts, strict=True))
            tapped = side_by_side([context.states()[:count] if count else none for context, count in pairs])
            ends = np.array([reader.read[text] for text in texts]) + counts + 1  # the block begins with the next token
            states = torch.nn.functional.pad(tapped, (0, 0, 0, config.block_size))
            scored = reader.run(Excerpt(texts, ends, blanks), config.block_size, states=states)
            for context, count in pairs:
                context.mark_read(count)
        logits = lent(self._target.get_output_embeddings(), scored.logits[:, 1 : 1 + draft.planned])
        yield from (scored._replace(logits=column) for column in _scaled(logits, _own(config)).split(1, 1))


def _block(head: Any, embedding: Any, feed: Feed, cache: PassCache) -> tuple[Tensor, dict[int, Tensor]]:
    """The feed's last columns are the block, and the others new context.

    It gives the block's states in place of logits, as only some of those are needed.
    """
    assert feed.states is not None
    config, size = head.config, head.config.block_size
    embeddings = unnormed_embeddings(embedding, feed.ids[:, -size:]).to(feed.states)
    masks = {}
    for kind in set(config.layer_types):
        ages = cache.ages(config.layer_types.index(kind))[:, :, -size:]
        is_causal = kind in _causal_layers(_own(config))
        seen = (ages if is_causal else ages[:, :, -1:].expand_as(ages)) >= 0
        masks[kind] = seen & (ages.abs() <= config.sliding_window - is_causal) if kind == "sliding_attention" else seen
    outputs = head(
        noise_embeds=embeddings * _own(config).get("input_embedding_scale", 1),
        context_hidden_states=feed.states[:, :-size],
        position_ids=cache.positions,
        attention_mask=masks,
        **{compat.CACHE_KEYWORD: cache},
    )
    return outputs.last_hidden_state, {}


def _own(config: Any) -> dict[str, Any]:
    return getattr(config, "dflash_config", None) or {}


def _taps(config: Any) -> tuple[int, ...]:
    return tuple(layer + 1 for layer in config.target_layer_ids)


def _causal_layers(own: dict[str, Any]) -> tuple[str, ...]:
    """The kinds of layer in which a guess sees no later one. z-lab's sliding layers are so unless they say not."""
    if (is_causal := own.get("causal", own.get("is_causal"))) is None:
        return ("sliding_attention",) if own else ()
    return ("sliding_attention", "full_attention") if is_causal else ()


def _scaled(logits: Tensor, own: dict[str, Any]) -> Tensor:
    logits = logits * own.get("output_multiplier", 1)
    return (logits / cap).tanh() * cap if (cap := own.get("final_logit_softcapping")) else logits

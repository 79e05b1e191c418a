"""Drafting with DFlash, which guesses a whole window of tokens in one pass, in transformers' class for it."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..drafters.draft import Draft
from ..models import caches
from .base import Guesses, HeadDrafter
from .tapping import Misfit, lent, require_fit, unnormed_embeddings

_KIND = "DFlash head"


class DFlashDrafter(HeadDrafter):
    """The config's `dflash_config` is that of a checkpoint in z-lab's layout."""

    @staticmethod
    def require_fit(head: Any, target: tf.PreTrainedConfig) -> None:
        config, text = head.config, target.get_text_config(decoder=True)
        require_fit(_KIND, target, config.hidden_size, _own(config).get("vocab_size"), _taps(config))
        if (layers := _own(config).get("num_target_layers")) not in (None, text.num_hidden_layers):
            raise Misfit(_KIND, f"it is for {layers} layers, and this target has {text.num_hidden_layers}")
        if config.mask_token_id >= text.vocab_size:
            raise Misfit(_KIND, f"its mask token is {config.mask_token_id}, and this target has {text.vocab_size} ids")

    def _open(self) -> tf.Cache:
        self._lender()
        self._tap(_taps(self._head.config))
        cache = compat.dflash_cache(self._head.config)
        caches.record(cache, self._head.config.block_size)
        return cache

    def _wants_more(self, draft: Draft) -> bool:
        return draft.length < draft.planned  # a further column costs no further pass

    def _guesses(self, draft: Draft) -> Guesses:
        config, context, model = self._head.config, self._context, self._target.model
        own, tapped, end = _own(config), context.states(), context.end + config.block_size
        newest = self._tokens(draft, context.end, context.end + 1)
        ids = torch.nn.functional.pad(newest, (0, config.block_size - 1), value=config.mask_token_id)
        embeddings = unnormed_embeddings(model.get_input_embeddings(), ids).to(tapped)
        embeddings = embeddings * own.get("input_embedding_scale", 1)
        context.cache.set_previous_accepted_tokens(tapped.shape[1])
        real = self._real(context.first, end)
        states = self._head(
            noise_embeds=embeddings,
            context_hidden_states=tapped,
            position_ids=self._positions(context.start, end),
            attention_mask=compat.dflash_masks(config, embeddings, real, context.cache, _causal_layers(own)),
            **{compat.CACHE_KEYWORD: context.cache},
        ).last_hidden_state
        caches.crop(context.cache, config.block_size)
        context.mark_read(tapped.shape[1])
        yield from _scaled(lent(model.get_output_embeddings(), states[:, 1 : 1 + draft.planned]), own).unbind(1)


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

"""A transformers decoder as a network for the modules runner: its layers' windows, and the arguments of a pass."""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from . import compat
from .attention import additive
from .base import Feed
from .cpu.swap import standing_in
from .delta_net import delta_net
from .modules import PassCache, Window
from .stock import tapped

_MARGIN = 16  # tokens; the self-check's passes are shorter


class Decoder:
    """For a model that `takes_masks`."""

    def __init__(self, model: tf.PreTrainedModel) -> None:
        self._model = model
        self._masks = Masks(model.config)
        self._takes_positions = compat.accepts(model, "position_ids")
        self._cuts_logits = compat.accepts(model, "logits_to_keep")
        is_hybrid = any(window == compat.RECURRENT for _, window in compat.attention_layers(model.config) or ())
        self._delta_nets = list(filter(compat.is_delta_net, model.modules())) if is_hybrid else []
        # So far off that a model which relies on it fails the self-check, yet within its table of positions.
        self._claimed_length = max((compat.context_size(model) or 0) - _MARGIN, 0)

    def __call__(self, feed: Feed, cache: PassCache) -> tuple[Tensor, dict[int, Tensor]]:
        cache.claimed_length = self._claimed_length
        inputs: dict[str, Any] = {compat.CACHE_KEYWORD: cache, "attention_mask": self._masks(cache, self._model.dtype)}
        if self._takes_positions:
            inputs["position_ids"] = cache.positions
        if self._cuts_logits:
            inputs["logits_to_keep"] = feed.logits
        inputs |= {name: value for name, value in feed.taps.arguments.items() if name not in compat.SHARED_KV}
        with standing_in(dict.fromkeys(self._delta_nets, functools.partial(delta_net, cache))):
            outputs = self._model(input_ids=feed.ids, use_cache=True, return_dict=True, **inputs)
        return outputs.logits[:, -feed.logits :], tapped(outputs.get("hidden_states"), feed.taps, feed.width)


class Masks:
    """Makes the ready 4-D masks that transformers hands on as they are."""

    def __init__(self, config: tf.PreTrainedConfig) -> None:
        self._is_additive = compat.attention_kind(config.get_text_config(decoder=True)) != "sdpa"
        self._layers = compat.attention_layers(config) or []
        self._first_layers = {kind: self._layers.index((kind, size)) for kind, size in self._layers}

    def __call__(self, cache: PassCache, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
        """One for each type of layer."""
        masks = {kind: self.of_layer(cache, layer, dtype) for kind, layer in self._first_layers.items()}
        return masks if len(masks) > 1 else masks.popitem()[1]

    def of_layer(self, cache: PassCache, layer: int, dtype: torch.dtype) -> Any:
        kind, size = self._layers[layer]
        if size == compat.RECURRENT:
            return None
        seen = cache.seen(layer, Window(size, is_chunked=kind == "chunked_attention"))
        return additive(seen, dtype) if self._is_additive else seen


def takes_masks(config: tf.PreTrainedConfig) -> bool:
    """Whether its layers are all gated delta-nets or ordinary attention, of a kind that takes a 4-D mask."""
    kind = compat.attention_kind(config.get_text_config(decoder=True))
    return bool(compat.attention_layers(config)) and kind in ("sdpa", "eager")

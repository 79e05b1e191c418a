"""transformers' KV caches."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers as tf
from torch import Tensor
from transformers import cache_utils
from transformers.generation import utils as generation

from .origins import is_upstream

CACHE_NAMES: tuple[str, ...] = tuple(generation.ALL_CACHE_NAMES)
# `past_key_values` became `cache` after 5.17.
CACHE_KEYWORD = "cache" if "cache" in CACHE_NAMES else "past_key_values"
REWINDS_RECURRENT_STATE = "kwargs" in inspect.signature(tf.Cache.activate_past_recording).parameters
RECURRENT = -1  # in place of a window, for a layer that keeps a recurrent state
_PLAIN_NAMES = "DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"
_PLAIN_LAYERS = [getattr(cache_utils, name, None) for name in _PLAIN_NAMES]
# A step writes over none of their keys and values, so `caches.snapshot` can undo several steps.
_APPENDING_NAMES = """
    DynamicLayer DynamicSlidingWindowLayer StaticLayer StaticSlidingWindowLayer DummyLayer LinearAttentionLayer
    LinearAttentionAndFullAttentionLayer LinearAttentionAndSlidingWindowAttentionLayer
    LinearAttentionAndStaticFullAttentionLayer LinearAttentionAndStaticSlidingWindowAttentionLayer
"""
APPENDING_CACHE_LAYERS = {getattr(tf.cache_utils, name, None) for name in _APPENDING_NAMES.split()}


def cache_in(values: Mapping[str, Any]) -> Any:
    return next((values[name] for name in CACHE_NAMES if name in values and values[name] is not None), None)


def cache_after(outputs: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> Any:
    cache = cache_in(outputs) if outputs is not None else None
    return cache_in(kwargs) if cache is None else cache


def is_callers(cache: Any) -> bool:
    """Whether it was passed to `generate`, and not made there."""
    return bool(getattr(cache, "_is_user_defined", False))


def is_plain_dynamic(cache: Any) -> bool:
    """Whether updating it only appends keys and values, lets go of those outside a window, or replaces a state."""
    if type(cache) is not tf.DynamicCache or cache.offloading:
        return False
    if any(type(layer) not in _PLAIN_LAYERS or getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    return all(is_upstream(getattr(holder, "update", None)) for holder in (cache, *cache.layers))


def cache_windows(cache: Any) -> list[int]:
    """Each layer's sliding window, 0 or `RECURRENT`."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return [RECURRENT if _is_recurrent(layer) else getattr(layer, "sliding_window", 0) for layer in layers]


def _is_recurrent(layer: Any) -> bool:
    return type(layer) is cache_utils.LinearAttentionLayer


def filled_layers(cache: tf.DynamicCache) -> list[int]:
    """Those that hold keys and values."""
    values = [getattr(layer, "values", None) for layer in cache.layers]
    return [index for index, own in enumerate(values) if own is not None and own.numel()]


def recurrent_layers(cache: tf.DynamicCache) -> dict[int, tuple[Tensor, Tensor]]:
    """Those that hold a state: the latest inputs, [rows, channels, taps], and that, [rows, heads, key, value]."""
    layers = [(index, layer) for index, layer in enumerate(cache.layers) if _is_recurrent(layer)]
    return {index: (one.conv_states[0], one.recurrent_states[0]) for index, one in layers if one.has_previous_state[0]}


def empty_recurrent_layer(cache: tf.DynamicCache, index: int) -> None:
    vars(cache.layers[index]).update(vars(cache_utils.LinearAttentionLayer()))


def fill_recurrent_layer(cache: tf.DynamicCache, index: int, inputs: Tensor, states: Tensor, length: int) -> None:
    """In one step, so that an interrupt leaves it empty or full."""
    layer = cache_utils.LinearAttentionLayer()
    layer.update_conv_state(inputs)
    layer.update_recurrent_state(states)
    layer.cumulative_length_linear.fill_(length)
    vars(cache.layers[index]).update(vars(layer))


def fill_cached_layer(cache: tf.DynamicCache, index: int, keys: Tensor, values: Tensor, length: int) -> None:
    """`length` also counts the tokens that have left its window."""
    while len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    vars(layer).update(keys=keys, values=values, **{"cumulative_length": length} if layer.is_sliding else {})


def cache_length(cache: Any) -> int:
    try:
        return int(cache.get_seq_length())
    except ValueError:  # on 5.17, a cache with only recurrent layers does not count its tokens
        return 0


def takes_standard_cache(model: tf.PreTrainedModel) -> bool:
    return bool(model._supports_default_dynamic_cache())

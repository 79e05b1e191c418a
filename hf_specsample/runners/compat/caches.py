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
_PLAIN_LAYERS = [
    getattr(cache_utils, name, None) for name in ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
]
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
    """Whether updating it does nothing but append keys and values, and let go of those that have left a window."""
    if type(cache) is not tf.DynamicCache or cache.offloading:
        return False
    if any(type(layer) not in _PLAIN_LAYERS or getattr(layer, "record_past", False) for layer in cache.layers):
        return False
    return all(is_upstream(holder.update) for holder in (cache, *cache.layers))


def cache_windows(cache: Any) -> list[int]:
    """Each layer's sliding window, or 0."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
    return [getattr(layer, "sliding_window", 0) for layer in layers]


def filled_layers(cache: tf.DynamicCache) -> list[int]:
    return [index for index, layer in enumerate(cache.layers) if layer.values is not None and layer.values.numel()]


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

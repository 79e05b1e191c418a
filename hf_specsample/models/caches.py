"""Which caches can be wound back, and how."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers as tf
from transformers import cache_utils

from .. import compat

_MOST_STATES = 32  # each is a copy of a layer's recurrent state


def decoder_side(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, tf.EncoderDecoderCache) else cache


def layers(cache: Any) -> list[Any]:
    return list(getattr(decoder_side(cache), "layers", ()))


def is_plain(cache: Any) -> bool:
    """Whether it holds every token's keys and values and nothing else, so that it can be cut anywhere."""
    kinds = {type(layer) for layer in layers(cache)}
    return bool(kinds) and (kinds == {tf.DynamicLayer} or (kinds == {tf.StaticLayer} and cache.is_croppable))


def capacity(cache: Any) -> int | None:
    sizes = [layer.max_cache_len for layer in layers(cache) if isinstance(layer, tf.StaticLayer)]
    return min(sizes, default=None)


def why_not_rewindable(cache: Any) -> str | None:
    name = type(decoder_side(cache)).__name__
    if not isinstance(cache, tf.Cache) or not layers(cache):
        return f"the target's cache cannot be rewound ({name})"
    if getattr(decoder_side(cache), "offloading", False):
        return "an offloaded cache cannot be rewound"
    for layer in layers(cache):
        if not getattr(layer, "is_croppable", False) and not _unused(layer):
            return f"the target's cache has a layer that cannot be rewound ({type(layer).__name__})"
    return None


def _unused(layer: Any) -> bool:
    return isinstance(layer, cache_utils.DynamicLayer) and type(layer).is_croppable and not layer.is_initialized


def scrub(cache: Any) -> None:
    """Clear NaN from a static cache's free slots: they are masked, but zero times NaN is NaN."""
    for layer in layers(cache):
        if isinstance(layer, tf.StaticLayer) and layer.is_initialized:
            length = int(layer.get_seq_length())
            layer.keys[:, :, length:] = layer.values[:, :, length:] = 0


def crop(cache: Any, count: int) -> None:
    for layer in layers(cache):
        if not _unused(layer):
            layer.crop(-count)


class Recording:
    """Makes sliding and recurrent layers keep what a rewind of up to `depth` tokens needs, until `stop`."""

    def __init__(self, cache: Any, depth: int) -> None:
        self.cache = cache
        self._idle = [layer for layer in layers(cache) if not getattr(layer, "record_past", True)]
        options = {"recurrent_states_to_keep": depth} if compat.REWINDS_RECURRENT_STATE else {}
        decoder_side(cache).activate_past_recording(**options)

    def stop(self) -> None:
        """transformers has no call for this, and a recording cache grows without end under plain `generate`."""
        for layer in self._idle:
            layer.record_past = False


@contextlib.contextmanager
def ready_for_block(cache: Any, width: int) -> Iterator[None]:
    """Mamba layers carry their state into a pass over several tokens only while they record."""
    recurrent = width > 1 and any(hasattr(layer, "recurrent_states") for layer in layers(cache))
    if not recurrent or why_not_rewindable(cache):
        yield
        return
    recording = Recording(cache, min(width, _MOST_STATES))
    try:
        yield
        crop(cache, 0)
    finally:
        recording.stop()

"""transformers' own KV caches, as the stock runner keeps them: which can be rewound, and how."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from . import compat
from .base import Row

Undo = Callable[[], None]

_MOST_STATES = 32  # each is a copy of a layer's recurrent state
_MOST_SAVED = 2  # a draft's first pass of a round holds no guess, and is kept
_STATES_HELD = 3  # in a store, a recurrent state and the rings of its latest updates take as much as so many
_ONLY_APPENDED_TO = ("keys", "values", "compressed_states")  # and too large to copy


class StockCache:
    """A `Store` around a cache of transformers'. Its rows all have one length, which counts the padding too."""

    def __init__(self, cache: Any, rows: int, length: int = 0, *, is_precious: bool = True) -> None:
        """Unless `is_precious`, a cache that is slow to save is not saved before a pass over no draft."""
        self.cache = cache
        self.rows = [Row(length) for _ in range(rows)]
        self._is_precious = is_precious
        self._saved: list[tuple[int, Undo]] = []  # the lengths before this round's first passes, with the ways back
        self._stop_recording: Undo | None = None  # set while the cache holds a whole pass over a draft

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(tensor.nbytes for layer in layers(self.cache) for tensor in _tensors_in(vars(layer)))

    @contextlib.contextmanager
    def passing(self, end: int, *, is_draft: bool) -> Iterator[None]:
        """Around a pass up to the column `end`. If it raises, it is undone: its layers may be of different lengths."""
        start = self.rows[0].length
        saves = (is_draft or self._is_precious) and len(self._saved) < _MOST_SAVED
        restore = snapshot(self.cache) if saves else None
        try:
            yield
        except BaseException:
            if restore:
                restore()
            raise
        if restore:
            self._saved.append((start, restore))
        self._set_length(end)

    @contextlib.contextmanager
    def recording(self, width: int, *, is_draft: bool) -> Iterator[None]:
        """Within `passing`, once the inputs are prepared: for a recording cache transformers drops a static mask."""
        if is_draft:
            stop = _record(self.cache, width)
            yield
            self._stop_recording = stop
        else:
            with carrying_state(self.cache, width):
                yield

    def keep(self, row: Row, length: int) -> None:
        saved, self._saved = [way for way in self._saved if way[0] <= length], []
        stop_recording, self._stop_recording = self._stop_recording, None
        count = max(row.length - length, 0)
        takes_all = bool(saved) and saved[-1][0] == length  # Mamba cannot crop a whole pass
        if stop_recording and not takes_all:
            _crop(self.cache, count)
            stop_recording()
        elif count and (self.cache is None or is_plain(self.cache)):
            _crop(self.cache, count)
        elif count and saved:
            length, restore = saved[-1]
            restore()
        elif count:
            length = 0
        self._set_length(min(length, row.length))

    def scrub(self) -> None:
        for layer in layers(self.cache):
            if isinstance(layer, tf.StaticLayer) and layer.is_initialized:
                length = int(layer.get_seq_length())
                layer.keys[:, :, length:] = 0
                layer.values[:, :, length:] = 0

    def _set_length(self, length: int) -> None:
        for row in self.rows:
            row.length = length


def decoder_side(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, tf.EncoderDecoderCache) else cache


def layers(cache: Any) -> list[Any]:
    return list(getattr(decoder_side(cache), "layers", ()))


def kinds(cache: Any) -> frozenset[type]:
    return frozenset(map(type, layers(cache)))


def is_plain(cache: Any) -> bool:
    """Whether it holds every token's keys and values and nothing else, so that it can be cut anywhere."""
    return kinds(cache) == {tf.DynamicLayer} or (kinds(cache) == {tf.StaticLayer} and cache.is_croppable)


def capacity(cache: Any) -> int | None:
    """The size of a static cache."""
    sizes = [layer.max_cache_len for layer in layers(cache) if isinstance(layer, tf.StaticLayer)]
    return min(sizes, default=None)


def why_not_rewindable(cache: Any) -> str | None:
    if not isinstance(cache, tf.Cache) or not layers(cache):
        return f"the target's cache cannot be rewound ({type(decoder_side(cache)).__name__})"
    if getattr(decoder_side(cache), "offloading", False):
        return "an offloaded cache cannot be rewound; use the default cache"
    for layer in layers(cache):
        if not getattr(layer, "is_croppable", False) and not _is_unused(layer):
            return f"the target's cache has a layer that cannot be rewound ({type(layer).__name__})"
    return None


def _crop(cache: Any, count: int) -> None:
    """Drop the last `count` columns. A recording cache needs this once after each pass, also for none."""
    for layer in layers(cache):
        if not _is_unused(layer):
            layer.crop(-count)


def _record(cache: Any, depth: int) -> Undo:
    """Make sliding and recurrent layers keep what a crop of up to `depth` columns needs."""
    idle = [layer for layer in layers(cache) if not getattr(layer, "record_past", True)]
    if idle:
        options = {"recurrent_states_to_keep": depth} if compat.REWINDS_RECURRENT_STATE else {}
        decoder_side(cache).activate_past_recording(**options)

    def stop() -> None:
        for layer in idle:
            layer.record_past = False

    return stop


@contextlib.contextmanager
def carrying_state(cache: Any, width: int) -> Iterator[None]:
    """Mamba layers carry their state into a pass over several columns only while they record."""
    recurrent = width > 1 and any(hasattr(layer, "recurrent_states") for layer in layers(cache))
    if not recurrent or why_not_rewindable(cache):
        yield
        return
    stop = _record(cache, min(width, _MOST_STATES))
    yield
    _crop(cache, 0)
    stop()


def snapshot(cache: Any) -> Undo:
    """A way back to the cache as it is now, from any point in later passes. Keys that stay put are not copied."""
    if isinstance(cache, list):  # of recurrent states
        return functools.partial(cache.__setitem__, slice(None), copy.deepcopy(cache))
    before = layers(cache)
    parts = [_snapshot_of(part) for part in before or [decoder_side(cache)] if part is not None]

    def restore() -> None:
        if len(layers(cache)) > len(before):  # they are added as they are first written to
            del decoder_side(cache).layers[len(before) :]
        for part in parts:
            part()

    return restore


def _snapshot_of(layer: Any) -> Undo:
    state = dict(vars(layer))
    state |= {name: copy.copy(value) for name, value in state.items() if isinstance(value, dict)}
    is_rolled = isinstance(layer, tf.StaticSlidingWindowLayer)
    changing = [value for name, value in state.items() if is_rolled or name not in _ONLY_APPENDED_TO]
    copies = [(tensor, tensor.clone()) for tensor in _tensors_in(changing)]
    # The old keys of a growing layer are the start of its new ones. To hold on to them would double the cache.
    grows = isinstance(layer, tf.DynamicLayer) and not layer.is_sliding and layer.get_seq_length() > 0
    lengths = {name: state.pop(name).shape[-2] for name in ("keys", "values") if grows}

    def restore() -> None:
        vars(layer).update(state)
        for name, length in lengths.items():
            setattr(layer, name, getattr(layer, name)[..., :length, :])
        for tensor, saved in copies:
            tensor.copy_(saved)  # in place, as a compiled pass knows it by its address

    return restore


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []


def _is_unused(layer: Any) -> bool:
    return isinstance(layer, tf.DynamicLayer) and type(layer).is_croppable and not layer.is_initialized


def bytes_for(model: Any, tokens: int) -> int:
    """Of a row of so many `tokens`, as if no layer slid."""
    config, size = model.config.get_text_config(decoder=True), 0
    for index, layer in enumerate(compat.layer_configs(config)):
        if config.model_type in compat.DELTA_NET_TYPES and config.layer_types[index] == "linear_attention":
            state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
            size += _STATES_HELD * state * torch.float32.itemsize
        else:
            heads = getattr(layer, "num_attention_heads", None) or 0
            head_size = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 0) // max(heads, 1)
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            size += 2 * kv_heads * head_size * tokens * model.dtype.itemsize
    return size

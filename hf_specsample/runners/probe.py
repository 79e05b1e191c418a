"""A made-up text, read the way that a call reads its own. The self-check compares passes over it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from . import caches, compat
from .base import Prepared, Runner
from .caches import StockCache
from .reader import Reader
from .stock import StockRunner
from .store import KVStore
from .texts import Excerpt, Text, extended, host_mask

Open = Callable[[Any, KVStore], Runner]  # a back end, from a model and a store

PROMPT, STEPS, JUNK = 4, 2, 2  # columns

_TOKENS = 53  # the ids stay below this, as special tokens are mostly last
_LARGEST_VALUE = 1e4  # which float16 still holds


class Trial(NamedTuple):
    """A probe's text on a runner. All that follows the `prompt` counts as drafted."""

    reader: Reader
    prompt: int

    def run(self, ids: Tensor, logits: int = 1) -> Tensor:
        excerpt = Excerpt(list(self.reader.rows), np.full(len(ids), self.prompt), ids[:, self.prompt :])
        return self.reader.run(excerpt, logits).logits

    def keep(self, length: int) -> None:
        self.reader.keep(dict.fromkeys(self.reader.rows, length))


class Probe:
    def __init__(self, call: Prepared, cache: Any, rows: int, padding: bool | None, window: int = 0) -> None:
        """`cache` is of the kind to use. `padding` says whether the last row has any; None is for no mask at all.

        With a `window`, the two steps lie on either side of the point at which the first token leaves it.
        """
        self._call, self._cache, self._padding, self._window = call, cache, padding, window
        self._model = compat.base_model(call.model)
        self.vocab = min(self._model.config.get_text_config(decoder=True).vocab_size, _TOKENS)
        self.prompt = max(window - 1, PROMPT)
        numbers = torch.arange(rows * (self.prompt + STEPS + JUNK), device=compat.input_device(self._model))
        self.ids = (7 * numbers.view(rows, -1) + 11) % self.vocab

    def after_prompt(self, back_end: Open | None = None) -> Trial:
        """On `back_end`, or on the stock runner."""
        ids, cache, length = self.ids[:, : self.prompt], self._empty_cache(), 0
        mask = host_mask(self._mask(ids), len(ids))
        texts = [Text(*row) for row in zip(ids.tolist(), mask, strict=True)]
        if self.prompt > PROMPT:
            Trial(Reader.holding(self._stock(ids[:, :PROMPT], cache, 0), texts, 0), PROMPT).run(ids[:, :PROMPT])
            _lengthen(cache, length := self.prompt - 1, self._window)
        if back_end is None:
            reader = Reader.holding(self._stock(ids, cache, length), texts, length)
        else:
            reader = Reader(back_end(self._model, KVStore(compat.cache_windows(cache), len(ids))))
            for text in texts:
                reader.join(text, column=length)
            reader.runner.store.adopt(cache, extended(mask, length))
        trial = Trial(reader, self.prompt)
        trial.run(ids)
        if back_end is not None and max(reader.runner.store.layers, default=0) >= len(self._cache.layers):
            raise IndexError("it adds layers to its cache, which we could not give back")
        return trial

    def why_not_like_the_call(self) -> str | None:
        own, theirs = (type(caches.decoder_side(cache)) for cache in (self._empty_cache(), self._cache))
        return None if own in (theirs, type(None)) else f"a cache of the type {theirs.__name__} cannot be checked"

    def _empty_cache(self) -> Any:
        """A short one of the call's kind. None leaves it to `generate`, for a model with a kind of its own."""
        model, cache = self._model, caches.decoder_side(self._cache)
        config = model.config.get_text_config(decoder=True)
        if not isinstance(cache, tf.Cache) or not compat.takes_standard_cache(model):
            return None
        if getattr(compat.adapter_config(model), "is_prompt_learning", False):
            return None  # PEFT fills its own with the virtual tokens
        if type(cache) is tf.DynamicCache and not compat.accepts(model, compat.CACHE_KEYWORD):
            return None  # `generate` makes it one, and refuses to be given one
        if caches.capacity(cache) or type(cache) is tf.StaticCache:
            own = tf.StaticCache(config, max_cache_len=self.ids.shape[1] + 1)
        else:
            own = tf.DynamicCache() if caches.kinds(cache) == {tf.DynamicLayer} else tf.DynamicCache(config=config)
        return tf.EncoderDecoderCache(own, tf.DynamicCache()) if cache is not self._cache else own

    def _mask(self, ids: Tensor) -> Tensor:
        mask = torch.ones_like(ids)
        mask[-1, 0] = not self._padding
        return mask

    def _stock(self, ids: Tensor, cache: Any, length: int) -> StockRunner:
        model, kwargs = self._model, self._call.kwargs
        settings: dict[str, Any] = {"use_cache": kwargs.get("use_cache", True), "disable_compile": True}
        if cache is not None:
            settings[compat.CACHE_KEYWORD] = cache
        if self._padding is not None or self._window or not model.config.is_encoder_decoder:
            settings[compat.mask_name(model)] = self._mask(ids)
        if model.config.is_encoder_decoder:
            # The call's first row serves for all, so that the encoder does not run again.
            encoded, first = kwargs["encoder_outputs"], [0] * len(ids)
            parts = {name: value[first] for name, value in encoded.items() if isinstance(value, Tensor)}
            settings |= {"encoder_outputs": type(encoded)(**parts)}
            settings |= {"decoder_input_ids": ids, "decoder_start_token_id": int(ids[0, 0])}
            if kwargs.get("attention_mask") is not None:
                settings["attention_mask"] = kwargs["attention_mask"][first]
        prompt = None if model.config.is_encoder_decoder else ids
        config, prepared = compat.prepared(model, prompt, max_length=self.ids.shape[1] + 1, **settings)
        store = StockCache(compat.cache_in(prepared), len(ids), length, is_precious=False)
        return StockRunner(Prepared(model, config, options_of(self._call) | prepared), store, STEPS + JUNK)


def options_of(call: Prepared) -> dict[str, Any]:
    """The call's arguments for `forward` that suit any text, such as `is_causal`."""
    return {name: value for name, value in call.kwargs.items() if isinstance(value, int | float | str)}


def _lengthen(cache: Any, length: int, window: int) -> None:
    """Fill `cache` up with blanks, which is far quicker than reading that many tokens.

    One key among thousands would pass for rounding, so the first is made to outweigh all the blanks.
    """
    for layer in caches.layers(cache):
        if getattr(layer, "keys", None) is None:
            continue
        if getattr(layer, "sliding_window", None) == window:
            layer.keys[:, :, 0] = 0
            layer.values[:, :, 0] = (window * layer.values[:, :, 1].float()).clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
        blanks = (
            part.new_zeros(()).expand(*part.shape[:2], length - PROMPT, part.shape[3])
            for part in (layer.keys, layer.values)
        )
        layer.update(*blanks)

"""A draft model on its runner: over an int8 copy if it suits the kernels, and otherwise on the chosen one."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from ..lazy import lazy
from ..memory import memory_of
from ..notices import Unfit
from ..runners import caches, compat
from ..runners.base import Prepared, Scored
from ..runners.caches import StockCache
from ..runners.check import SelfCheck
from ..runners.choice import choose, int8_view, on_cpu
from ..runners.cpu import obstacles
from ..runners.prefixes import PrefixCache
from ..runners.reader import Reader
from ..runners.stock import StockRunner
from ..runners.store import KVStore
from ..runners.texts import Excerpt, Text, shared_length
from ..sampling.vocabulary import embeddable

SMALLEST = 8_000_000  # weights of a draft that gets an int8 copy; a smaller one is not held back by memory
_PADDING = -1  # in a remembered text

# A draft's arguments for `generate`, all but its ids, their mask and its cache. With `num_return_sequences`,
# tensors have one row for each prompt, as only `generate` knows how to repeat images and the like.
Inputs = dict[str, Any]


class DraftOptions(NamedTuple):
    depth: int  # the most columns that it takes back at once
    height: int = 1  # the most rows
    kernels: bool = False
    may_round: bool = False  # to an int8 copy
    static: Inputs | None = None  # the settings for a static cache, to compile the steps
    inputs: Callable[[], Inputs] = dict  # what it reads besides the ids
    prefixes: PrefixCache | None = None
    conversation: dict[str, Any] | None = None  # where the stock runner keeps its cache for the next turn


class DraftModel:
    """Nothing is chosen, checked or copied before it is needed."""

    def __init__(self, draft: torch.nn.Module, options: DraftOptions) -> None:
        self.base = compat.base_model(draft)
        self._draft, self._options = draft, options
        self._device = compat.input_device(self.base)
        self._on_stock: Reader | None = None
        self._is_cut = False  # its texts no longer begin where its other inputs do

    @lazy
    def inputs(self) -> Inputs:
        return self._options.inputs()

    @property
    def is_lock_step(self) -> bool:
        return self._on_store[0] is None

    @property
    def runner(self) -> str:
        """Its name, and why nothing faster runs."""
        reader, passed_over = self._on_store
        return (StockRunner.name if reader is None else reader.runner.name) + passed_over

    def read(self, text: Text) -> int:
        return 0 if self._reader is None else self._reader.read.get(text, 0)

    def known(self, text: Text) -> int:
        """About how much of `text` it has read in an earlier call."""
        prefixes, conversation = self._options.prefixes, self._options.conversation or {}
        if "read" in conversation:
            return conversation["read"].shape[1]
        return 0 if prefixes is None else prefixes.longest(text.unpadded())[1]

    def run(self, excerpt: Excerpt) -> Scored:
        excerpt.tokens = excerpt.tokens.to(self._device)
        if (reader := self._on_store[0]) is None:
            return self._run_on_stock(excerpt)
        while waiting := [text for text in excerpt.texts if text not in reader.rows]:
            wave = reader.wave(waiting, self._device)
            if len(wave) < len(waiting):  # the others will copy from these
                reader.run(
                    Excerpt.of(wave, [max(text.prompt - 1, reader.read[text] + 1) for text in wave], self._device)
                )
                reader.keep({text: text.prompt - 1 for text in wave})
        return reader.run(excerpt)

    def keep(self, columns: dict[Text, int]) -> None:
        if self._reader is not None:
            self._reader.keep({text: column for text, column in columns.items() if text in self._reader.rows})

    def forget(self, text: Text) -> None:
        """Another text will take its place."""
        self._on_stock, self._is_cut = None, True
        if self._reader is not None and text in self._reader.rows:
            self._reader.leave(text)

    def leave(self, text: Text) -> None:
        if (reader := self._reader) is None or text not in reader.rows:
            return
        if not self.is_lock_step:
            reader.leave(text)
        elif self._options.conversation is not None and not self.inputs:
            read = _marked(list(reader.rows), reader.read[text])
            self._options.conversation.update(read=read, store=reader.runner.store)

    @property
    def _reader(self) -> Reader | None:
        return self._on_store[0] or self._on_stock

    @lazy
    def _on_store(self) -> tuple[Reader | None, str]:
        """None for the stock runner; and the runners that were passed over."""
        model, options = self.base, self._options
        if self.inputs or model.config.is_encoder_decoder:
            return None, "; nothing faster: it reads more than text"
        store = KVStore([size for _, size in compat.attention_layers(model.config) or ()], options.height)
        if options.kernels and options.may_round and _suits_a_copy(self._draft):
            with contextlib.suppress(Unfit):
                if 8 not in memory_of(model).copies:
                    on_cpu(model, store)  # so that none is made in vain
                return Reader(on_cpu(int8_view(model), store), options.prefixes), ""
        call = _prepared(self._draft, torch.zeros((1, 1), dtype=torch.long, device=self._device), {})
        reasons = {} if options.kernels else {"cpu": "fast_kernels is False"}
        reasons |= dict.fromkeys(("cpu", "modules"), "its steps are compiled") if options.static else {}
        inputs = call.kwargs, np.ones((1, 1), bool)
        runner, passed_over = choose(call, SelfCheck(call), lambda: inputs, lambda: store, ruled_out=reasons)
        return None if runner is None else Reader(runner, options.prefixes), passed_over

    def _run_on_stock(self, excerpt: Excerpt) -> Scored:
        texts = excerpt.texts
        if self._on_stock is None or not self.read(texts[0]):
            # The prompt gets a pass of its own, as the call's token types and positions cover no more.
            length = min(texts[0].prompt, int(excerpt.starts[0]))
            prompt = Excerpt.of(texts, [length] * len(texts), self._device) if length else excerpt
            self._on_stock = None  # so that its cache is freed first
            self._on_stock = self._open_stock(prompt)
            scored = self._on_stock.run(prompt)
            if self.read(texts[0]) == excerpt.starts[0] + excerpt.length:
                return scored
            self.keep(dict.fromkeys(texts, length))
        return self._on_stock.run(excerpt)

    def _open_stock(self, prompt: Excerpt) -> Reader:
        ids, static = prompt.ids(), self._options.static
        inputs = {} if self._is_cut else self.inputs
        cache, length = (None, 0) if inputs else self._resumed(prompt)
        mask = torch.from_numpy(np.stack([text.real(0, ids.shape[1]) for text in prompt.texts])).long()
        if not self.base.config.is_encoder_decoder or not mask.all():
            inputs = inputs | {compat.mask_name(self.base): mask[:: inputs.get("num_return_sequences", 1)]}
        if length:
            inputs = inputs | {compat.CACHE_KEYWORD: cache}
        elif static and caches.is_plain(tf.StaticCache(self.base.config, max_cache_len=2**30)):
            inputs = inputs | static
        call = _prepared(self._draft, ids, inputs)
        call.config.is_assistant = bool(length)  # transformers' word for a model that carries on from its cache
        store = StockCache(compat.cache_in(call.kwargs), len(ids), length)
        return Reader.holding(StockRunner(call, store, self._options.depth), prompt.texts, length)

    def _resumed(self, prompt: Excerpt) -> tuple[Any, int]:
        """The previous turn's cache, cut to the columns that `prompt` repeats."""
        conversation = self._options.conversation or {}
        read, store = conversation.pop("read", None), conversation.pop("store", None)
        if read is None or len(read) != len(prompt.texts) or compat.learns_prompts(self._draft):
            return None, 0
        if not isinstance(store.cache, tf.Cache) or caches.capacity(store.cache):
            return None, 0
        length = min(map(shared_length, read, _marked(list(prompt.texts), int(prompt.starts[0]) - 1)))
        store.keep(store.rows[0], length)
        return store.cache, length if store.rows[0].length == length else 0


def _marked(texts: list[Text], end: int) -> np.ndarray:
    return np.stack([np.where(text.real(0, end), text.tokens[:end], _PADDING) for text in texts])


def _suits_a_copy(draft: torch.nn.Module) -> bool:
    model = compat.base_model(draft)
    weights = list(model.parameters())
    if not all(weight.is_cpu for weight in weights) or sum(weight.numel() for weight in weights) < SMALLEST:
        return False
    return not (compat.learns_prompts(draft) or obstacles.in_code(model))


def _prepared(draft: torch.nn.Module, ids: Tensor, inputs: Inputs) -> Prepared:
    model = compat.base_model(draft)
    settings = {name: _moved(value, model) for name, value in inputs.items()}
    settings.setdefault("max_length", ids.shape[1] + 1)
    prompt = ids[:: settings.get("num_return_sequences", 1)]
    if model.config.is_encoder_decoder:
        source = settings.pop("inputs", None)
        if source is not None and not source.is_floating_point():
            source = embeddable(source, compat.embedding_rows(model))
        settings |= {"decoder_input_ids": prompt, "decoder_start_token_id": int(ids[0, 0])}
        return Prepared(draft, *compat.prepared(model, source, **settings))
    encoded = settings.pop("encoder_outputs", None)
    settings.setdefault("attention_mask", torch.ones_like(prompt))
    config, kwargs = compat.prepared(model, prompt, **settings)
    if encoded is not None:  # a decoder that shares the target's encoder
        kwargs["encoder_outputs"] = (_moved(encoded[0], model),)
        if type(own := compat.cache_in(kwargs)) is tf.DynamicCache:
            kwargs[compat.CACHE_KEYWORD] = tf.EncoderDecoderCache(own, tf.DynamicCache())
    return Prepared(draft, config, kwargs)


def _moved(value: Any, model: tf.PreTrainedModel) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(compat.input_device(model), model.dtype if value.is_floating_point() else None)

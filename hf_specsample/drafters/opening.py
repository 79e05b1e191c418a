"""Opening a draft model on a prompt: over an int8 copy if it suits the kernels, and otherwise on the chosen runner."""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..kernels.faults import attempt, loading
from ..runners import caches, compat
from ..runners.base import Prepared
from ..runners.batch import Batch, Held, batch_on, extended, host_mask
from ..runners.caches import StockCache
from ..runners.check import SelfCheck
from ..runners.choice import choose, on_cpu
from ..runners.cpu import obstacles
from ..runners.stock import StockRunner
from ..runners.store import KVStore
from ..sampling.vocabulary import embeddable

SMALLEST = 8_000_000  # weights of a draft that gets an int8 copy; a smaller one is not held back by memory

# A draft's arguments for `generate`, all but its ids and cache. With `num_return_sequences`, tensors have one row
# for each prompt, as only `generate` knows how to repeat images and the like.
Inputs = dict[str, Any]


def open_draft(
    draft: torch.nn.Module,
    ids: Tensor,
    inputs: Inputs,
    held: Held | None = None,
    length: int = 0,
    *,
    depth: int,
    kernels: bool = False,
    rounds: bool = False,
    static: Inputs | None = None,
) -> tuple[Batch, str]:
    """A batch that is ready to read `ids`, and the runners that were passed over.

    `held` is from an earlier call, and its first `length` columns are those of `ids`. `rounds` allows an int8 copy.
    `static` holds the settings for a static cache, to compile the steps.
    """
    model = compat.base_model(draft)
    mask = host_mask(inputs.get("attention_mask") if is_text(inputs) else None, len(ids))
    windows = [size for _, size in compat.attention_layers(model.config) or ()]
    on_store = functools.partial(batch_on, empty=KVStore(windows, len(ids)), mask=mask, held=held, length=length)
    if kernels and rounds and is_text(inputs) and not compat.learns_prompts(draft):
        batch = attempt(lambda: _suits_a_copy(model) and on_store(functools.partial(on_cpu, _int8_view(model))))
        if batch:
            return batch, ""
    call = _prepared(draft, ids, inputs)
    reasons = {} if kernels else {"cpu": "fast_kernels is False"}
    reasons |= dict.fromkeys(("cpu", "modules"), "its steps are compiled") if static else {}
    choice = choose(call, SelfCheck(call), lambda: (call.kwargs, extended(mask, ids.shape[1])), ruled_out=reasons)
    if choice.back_end is not None:
        return on_store(functools.partial(choice.back_end.open, model)), choice.passed_over
    if held and isinstance(held.store, StockCache) and _resumes(draft, held.store, length):
        call = _prepared(draft, ids, inputs | {compat.CACHE_KEYWORD: held.store.cache})
        call.config.is_assistant = True  # transformers' word for a model that carries on from its cache
    else:
        length = 0
        if static and caches.is_plain(tf.StaticCache(model.config, max_cache_len=2**30)):
            call = _prepared(draft, ids, inputs | static)
    store = StockCache(compat.cache_in(call.kwargs), len(ids), length)
    return Batch(StockRunner(call, store, depth), length), choice.passed_over


def is_text(inputs: Inputs) -> bool:
    """Whether the ids and their mask are all that the draft reads."""
    return inputs.keys() <= {"attention_mask"}


def _suits_a_copy(model: tf.PreTrainedModel) -> bool:
    weights = list(model.parameters())
    if not all(weight.is_cpu for weight in weights) or sum(weight.numel() for weight in weights) < SMALLEST:
        return False
    return not (obstacles.in_architecture(model) or obstacles.in_code(model))


def _int8_view(model: tf.PreTrainedModel) -> Any:
    with loading():
        from ..runners.cpu.rounding import rounded_model

    return rounded_model(model, bits=8).view


def _resumes(draft: torch.nn.Module, store: StockCache, length: int) -> bool:
    if compat.learns_prompts(draft) or not isinstance(store.cache, tf.Cache) or caches.capacity(store.cache):
        return False
    store.keep(store.rows[0], length)
    return store.rows[0].length == length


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

"""Opening a draft model on a prompt: fused if it suits the kernels, and through its own modules otherwise."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..kernels.draft import fused_draft
from ..sampling.vocabulary import embeddable
from . import caches
from .base import Model
from .fused import FusedModel
from .modules import ModuleModel

# A draft's arguments for `generate`, all but its ids and cache. With `num_return_sequences`, tensors have one row
# for each prompt, as only `generate` knows how to repeat images and the like.
Inputs = dict[str, Any]


def open_draft(
    draft: torch.nn.Module,
    ids: Tensor,
    inputs: Inputs,
    cache: Any = None,
    length: int = 0,
    standing: int = 0,
    *,
    depth: int,
    fuse: bool,
    static: Inputs | None = None,
) -> Model:
    """A model that is ready to read `ids`. `static` holds the settings for a static cache, to compile the steps.

    `cache` is from an earlier call. It holds `length` columns, of which the first `standing` are those of `ids`.
    """
    if fuse and is_text(inputs) and (weights := fused_draft(draft)) is not None:
        text: Any = cache if getattr(cache, "weights", None) is weights else weights.text()
        text.keep(standing)
        return FusedModel(text, inputs.get("attention_mask"))
    model = compat.base_model(draft)
    if standing and not compat.learns_prompts(draft) and _cut(cache, length - standing):
        inputs = inputs | {compat.CACHE_KEYWORD: cache}
    else:
        standing = 0
        inputs = inputs | (static if static and _suits_static_cache(model) else {})
    return ModuleModel(draft, *_prepared(model, ids, inputs), depth, standing)


def is_text(inputs: Inputs) -> bool:
    """Whether the ids and their mask are all that the draft reads."""
    return inputs.keys() <= {"attention_mask"}


def _cut(cache: Any, count: int) -> bool:
    """Drop `count` columns from an earlier call's cache. False if it cannot serve this call."""
    if not isinstance(cache, tf.Cache) or caches.capacity(cache) or (count and not caches.is_plain(cache)):
        return False
    if count:
        caches.crop(cache, count)
    return True


def _prepared(model: tf.PreTrainedModel, ids: Tensor, inputs: Inputs) -> tuple[tf.GenerationConfig, dict[str, Any]]:
    settings = {name: _moved(value, model) for name, value in inputs.items()}
    settings.setdefault("max_length", ids.shape[1] + 1)
    prompt = ids[:: settings.get("num_return_sequences", 1)]
    if model.config.is_encoder_decoder:
        source = settings.pop("inputs", None)
        if source is not None and not source.is_floating_point():
            source = embeddable(source, compat.embedding_rows(model))
        settings |= {"decoder_input_ids": prompt, "decoder_start_token_id": int(ids[0, 0])}
        return compat.prepared(model, source, **settings)
    encoded = settings.pop("encoder_outputs", None)
    settings.setdefault("attention_mask", torch.ones_like(prompt))
    config, kwargs = compat.prepared(model, prompt, **settings)
    if encoded is not None:  # a decoder that shares the target's encoder
        kwargs["encoder_outputs"] = (_moved(encoded[0], model),)
        if type(own := compat.cache_in(kwargs)) is tf.DynamicCache:
            kwargs[compat.CACHE_KEYWORD] = tf.EncoderDecoderCache(own, tf.DynamicCache())
    return config, kwargs


def _suits_static_cache(model: tf.PreTrainedModel) -> bool:
    return caches.is_plain(tf.StaticCache(model.config, max_cache_len=2**30))


def _moved(value: Any, model: tf.PreTrainedModel) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(compat.input_device(model), model.dtype if value.is_floating_point() else None)

"""Choosing a call's drafters and controller, and what they keep between calls."""

import weakref
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..config import uses_lookup
from ..drafters.base import Drafter
from ..drafters.controller import LONGEST, Experience, FixedLength, TunedLength
from ..drafters.early_exit import first_layers
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.other_tokenizer import OtherTokenizerDrafter
from ..models import caches, compat
from ..models.draft import DraftInputs
from ..models.reader import Reader
from .request import Request
from .sampler import Sampler

# By target, then by draft (the target itself if there is none), then by the kind of call.
_experience: "weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, dict[Any, Experience]]]"
_experience = weakref.WeakKeyDictionary()
# The draft's side of a conversation lives as long as the target's cache does.
_readers: "weakref.WeakKeyDictionary[Any, tuple[Any, Reader]]" = weakref.WeakKeyDictionary()

# A draft makes these for itself.
_NOT_FOR_THE_DRAFT = {*compat.CACHE_NAMES, "input_ids", "inputs_embeds", "attention_mask", "encoder_outputs", "labels"}
_NOT_FOR_THE_DRAFT |= {"position_ids", "cache_position", "token_type_ids"}
_LONGEST_AT_FIXED_SHAPES = 5  # each width is compiled apart, and torch allows a function eight versions


def longest_draft(request: Request, config: tf.GenerationConfig) -> int:
    if request.draft is None and request.early_exit is None and not uses_lookup(request.config):
        return 0
    if request.config.draft_length != "auto":
        return request.config.draft_length
    return _LONGEST_AT_FIXED_SHAPES if getattr(config.compile_config, "dynamic", None) is False else LONGEST


class Drafting:
    def __init__(
        self, request: Request, config: tf.GenerationConfig, ids: Tensor, source: Tensor | None, kwargs: dict[str, Any]
    ) -> None:
        """`source` and `kwargs` are the target's main input and keyword arguments, as `generate` prepared them."""
        self._request, self._config, self._ids, self._source = request, config, ids, source
        self._kwargs = dict(kwargs)
        self._target = compat.base_model(request.target)
        self._longest = longest_draft(request, config)
        self._identity = request.early_exit if request.draft is None else request.draft
        self._reader: Reader | None = None

    def controller(self, sampler: Sampler) -> FixedLength | TunedLength:
        request = self._request
        if request.config.draft_length != "auto":
            return FixedLength(self._longest)
        by_draft = _experience.setdefault(self._target, weakref.WeakKeyDictionary())
        by_kind = by_draft.setdefault(self._target if request.draft is None else request.draft, {})
        kind = (len(self._ids), sampler.do_sample, sampler.ignores_draft, request.early_exit, self._target.dtype)
        machine = (self._ids.device, request.config.fast_kernels, type(compat.cache_in(self._kwargs)))
        experience = by_kind.setdefault((kind, machine), Experience())
        return TunedLength(experience, rows_keep_tokens=not sampler.processors.stateful, longest=self._longest)

    def lookup(self, width: int) -> LookupDrafter | None:
        return LookupDrafter(width) if uses_lookup(self._request.config) else None

    def drafter(self, sampler: Sampler, width: int) -> Drafter | None:
        request = self._request
        if self._identity is None:
            return None
        draft = first_layers(self._target, request.early_exit) if request.draft is None else request.draft
        if request.tokenizers:
            return OtherTokenizerDrafter(draft, *request.tokenizers, width, fuse=request.config.fast_kernels)
        cache = compat.cache_in(self._kwargs)
        identity, reader = _readers.pop(cache, (None, None)) if isinstance(cache, tf.Cache) else (None, None)
        self._reader = reader if reader and identity == self._identity else Reader(draft)
        # An early exit promises to copy no weights.
        self._reader.begin(self._inputs(draft), fuse=request.config.fast_kernels and request.draft is not None)
        return ModelDrafter(self._reader, sampler.draw, width)

    def remember(self, cache: Any) -> None:
        if self._reader and isinstance(cache, tf.Cache):
            _readers[cache] = self._identity, self._reader

    def _inputs(self, draft: torch.nn.Module) -> DraftInputs:
        request, kwargs, width = self._request, self._kwargs, self._ids.shape[1]
        inputs = DraftInputs(depth=self._longest + 1)
        encoder_decoder = self._target.config.is_encoder_decoder
        mask = kwargs.get("decoder_attention_mask" if encoder_decoder else "attention_mask")
        if mask is not None and mask.ndim == 2 and 0 < width <= mask.shape[1]:
            inputs.mask = mask[:, -width:]
        cache = compat.cache_in(kwargs)
        if caches.capacity(cache) and compat.compiles(self._target, self._config, kwargs):
            inputs.static_length, inputs.compile_config = caches.capacity(cache), self._config.compile_config
        if encoder_decoder:
            self._add_source(inputs, compat.base_model(draft))
        else:
            inputs.extras = {
                name: value
                for name, value in request.arguments.items()
                if isinstance(value, Tensor) and name not in _NOT_FOR_THE_DRAFT and compat.accepts(draft, name)
            }
            inputs.source = self._source if inputs.extras else None
        return inputs

    def _add_source(self, inputs: DraftInputs, draft: tf.PreTrainedModel) -> None:
        source, mask, given = self._source, self._kwargs.get("attention_mask"), self._request.arguments
        if "encoder_outputs" in given and self._request.prompt is None:
            source = None
        elif source is not None and source.is_floating_point() and draft.main_input_name == "input_ids":
            source, mask = self._request.prompt, given.get("attention_mask")  # the target reads embeddings
        elif source is not None and mask is not None:
            mask = mask[:: len(mask) // len(source)]
        inputs.source, inputs.encoded = source, self._kwargs["encoder_outputs"]
        if draft.config.is_encoder_decoder and mask is not None:
            inputs.extras = {"attention_mask": mask}

"""Choosing a call's drafters and controller, and what they keep between calls."""

import weakref
from typing import Any, NamedTuple

import torch
import transformers as tf
from torch import Tensor

from .. import compat
from ..config import uses_lookup
from ..drafters.base import Drafter
from ..drafters.controller import LONGEST, Experience, FixedLength, TunedLength
from ..drafters.early_exit import first_layers
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.other_tokenizer import OtherTokenizerDrafter
from ..models import caches
from ..models.reader import Reader
from .draft_inputs import Prepared, draft_inputs, earlier_ids
from .request import Request
from .sampler import Sampler

# By target, then by draft (the target itself if there is none), then by the kind of call.
_experience: "weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, dict[Any, Experience]]]"
_experience = weakref.WeakKeyDictionary()
# The draft's side of a conversation lives as long as the target's cache does.
_conversations: "weakref.WeakKeyDictionary[Any, _Conversation]" = weakref.WeakKeyDictionary()

_LONGEST_AT_FIXED_SHAPES = 5  # each width is compiled apart, and torch allows a function eight versions


class _Conversation(NamedTuple):
    identity: Any  # the draft, or the number of layers of an early exit
    reader: Reader
    ids: Tensor


def longest_draft(request: Request, config: tf.GenerationConfig) -> int:
    if request.draft is None and request.early_exit is None and not uses_lookup(request.config):
        if request.config.draft_length:
            request.fall_back("there is no draft, and lookup is off")
        return 0
    if request.config.draft_length != "auto":
        return request.config.draft_length
    return _LONGEST_AT_FIXED_SHAPES if getattr(config.compile_config, "dynamic", None) is False else LONGEST


class Drafting:
    def __init__(
        self, request: Request, model: tf.PreTrainedModel, config: tf.GenerationConfig, ids: Tensor, prepared: Prepared
    ) -> None:
        self._request, self._target, self._config, self._ids, self._prepared = request, model, config, ids, prepared
        self._longest = longest_draft(request, config)
        self._identity = request.early_exit if request.draft is None else request.draft
        self._reader: Reader | None = None
        self._earlier = ids[:, :0]

    def controller(self, sampler: Sampler) -> FixedLength | TunedLength:
        request = self._request
        if request.config.draft_length != "auto":
            return FixedLength(self._longest)
        by_draft = _experience.setdefault(self._target, weakref.WeakKeyDictionary())
        by_kind = by_draft.setdefault(self._target if request.draft is None else request.draft, {})
        kind = (len(self._ids), sampler.do_sample, sampler.ignores_draft, request.early_exit, self._target.dtype)
        machine = (self._ids.device, request.config.fast_kernels, type(compat.cache_in(self._prepared.kwargs)))
        experience = by_kind.setdefault((kind, machine, bool(request.tokenizers)), Experience())
        return TunedLength(experience, rows_keep_tokens=not sampler.processors.stateful, longest=self._longest)

    def lookup(self, width: int) -> LookupDrafter | None:
        return LookupDrafter(width) if uses_lookup(self._request.config) else None

    def drafter(self, sampler: Sampler, width: int) -> Drafter | None:
        request = self._request
        if self._identity is None:
            return None
        draft = first_layers(self._target, request.early_exit) if request.draft is None else request.draft
        if self._target is not request.target:  # a wrapper such as BLIP-2 decodes through its language model
            draft = getattr(draft, "language_model", draft)
        if request.tokenizers:
            return OtherTokenizerDrafter(draft, *request.tokenizers, width, fuse=request.config.fast_kernels)
        cache = compat.cache_in(self._prepared.kwargs)
        last = _conversations.pop(cache, None) if isinstance(cache, tf.Cache) else None
        self._reader = last.reader if last and last.identity == self._identity else Reader(draft)
        self._earlier = earlier_ids(self._target, self._ids, self._prepared, last.ids if last else None)
        inputs = draft_inputs(request, self._target, draft, self._prepared, self._earlier.shape[1] + self._ids.shape[1])
        inputs.depth = self._longest + 1
        if caches.capacity(cache) and compat.compiles(self._target, self._config, self._prepared.kwargs):
            inputs.static_length, inputs.compile_config = caches.capacity(cache), self._config.compile_config
        # An early exit promises to copy no weights.
        self._reader.begin(inputs, fuse=request.config.fast_kernels and request.draft is not None)
        return ModelDrafter(self._reader, sampler.draw, width, self._earlier)

    def remember(self, cache: Any, ids: Tensor) -> None:
        if self._reader and isinstance(cache, tf.Cache):
            _conversations[cache] = _Conversation(self._identity, self._reader, torch.cat([self._earlier, ids], 1))

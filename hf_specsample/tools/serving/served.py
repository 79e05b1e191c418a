"""What the routes know of the model. They never run it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import transformers as tf

from ...runners import compat
from .errors import ApiError
from .grammars import Grammars

_NO_CONTEXT = 1 << 17  # tokens, for a model that has no limit of its own
_SLICE = 1 << 15  # characters
_CUT_TOKENS = 16  # that a cut between two slices may add


@dataclass
class Served:
    model: Any  # without any wrapper
    processor: Any  # the tokenizer, if the model reads only text
    names: Sequence[str]  # replies give the first
    max_length: int | None = None
    template_values: dict[str, Any] = field(default_factory=dict)
    allows_urls: bool = False
    seeds: random.Random = field(default_factory=random.Random)  # for requests without one

    def __post_init__(self) -> None:
        self.has_processor = isinstance(self.processor, tf.ProcessorMixin)
        self.tokenizer = self.processor.tokenizer if self.has_processor else self.processor
        limits = [limit for limit in (self.max_length, compat.context_size(self.model)) if limit]
        self.context = min(limits, default=_NO_CONTEXT)
        self.vocab = compat.embedding_rows(self.model)
        self.response_template = compat.response_template(self.processor, self.model.config)
        added = self.tokenizer.added_tokens_decoder
        self.specials = {token: own.content for token, own in added.items() if own.special}
        self.grammars = Grammars(self.tokenizer, self.vocab, self.specials)

    def require(self, name: str | None, *, transcribes: bool = False) -> None:
        """That a request is for this model, and asks for what it does."""
        if name is not None and name not in self.names:
            raise ApiError("model", f"this server has only {self.names[0]!r}, not {name!r}", code="model_not_found")
        if transcribes != self.model.config.is_encoder_decoder:
            raise ApiError("model", f"{self.names[0]!r} {'does not transcribe' if transcribes else 'only transcribes'}")

    def encode(self, text: str, param: str, *, add_special_tokens: bool = True) -> list[int]:
        self.require_short(text, param)
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        self.require_known(ids, param)
        return ids

    def require_short(self, text: str, param: str) -> None:
        """Refuse a text that is far too long, without the time and memory that all its tokens would take."""
        count = 0
        for start in range(0, len(text) - _SLICE, _SLICE):
            count += len(self.tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)) - _CUT_TOKENS
            if count >= self.context:
                raise self._too_long(f"over {count:,}", param)

    def require_fit(self, ids: Sequence[int], param: str) -> None:
        if not ids:
            raise ApiError(param, "the prompt is empty")
        if len(ids) >= self.context:
            raise self._too_long(f"{len(ids):,}", param)

    def require_known(self, ids: Sequence[int], param: str) -> None:
        if max(ids, default=0) >= self.vocab:
            raise ApiError(param, f"the token {max(ids)} is outside the model's {self.vocab:,}")

    def _too_long(self, count: str, param: str) -> ApiError:
        message = f"it has {count} tokens, and the maximum context length is {self.context:,}"
        return ApiError(param, message, code="context_length_exceeded")

"""Taking the speculative arguments out of a call to `generate`."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import transformers as tf

from ..config import MOST_DRAFT_TOKENS, SpeculativeConfig, is_count, is_length, uses_lookup
from ..drafters.early_exit import layer_count
from ..drafters.heads.kinds import is_head
from ..engine.request import Request
from ..memory import memory_of
from ..notices import warn_once
from ..runners import compat
from .attachment import require_draft
from .tokenizers import same_tokens

_TRIGGERS = ("assistant_model", "speculative_config", "prompt_lookup_num_tokens", "assistant_early_exit")
_MOST_PADDING = 1024  # tokens


class Call:
    """The arguments of one call. All but the first positional one go by name."""

    def __init__(self, model: Any, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self.base = model, compat.base_model(model)
        self.args, self.kwargs = args, dict(kwargs)
        if len(args) > 1:
            names = _positional_names(stock) or _positional_names(self.base.generate)
            named = dict(zip(names[1:], args[1:], strict=False))
            if len(named) == len(args) - 1 and not named.keys() & kwargs.keys():
                self.args, self.kwargs = args[:1], named | kwargs

    def setting(self, name: str) -> Any:
        """A generation setting as `generate` will resolve it."""
        if name in self.kwargs:
            return self.kwargs[name]
        configs = (self.kwargs.get("generation_config"), self.base.generation_config)
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    def is_saved(self, name: str) -> bool:
        """Whether a setting is the model's own. Pipelines pass a copy of the model's generation config."""
        return name not in self.kwargs and self.setting(name) == getattr(self.base.generation_config, name, None)

    def speculates(self) -> bool:
        return any(self.setting(name) is not None for name in _TRIGGERS) or bool(self.setting("use_mtp"))

    def take(self, name: str) -> Any:
        """Read a setting, and keep it from stock `generate` wherever it was set."""
        value = self.setting(name)
        self.kwargs.pop(name, None)
        # transformers deprecates settings that are passed beside a generation config.
        if getattr(given := self.kwargs.get("generation_config"), name, None) is not None:
            self.kwargs["generation_config"] = copy.copy(given)
            setattr(self.kwargs["generation_config"], name, None)
        if self.setting(name) is not None:
            self.kwargs[name] = None
        return value


def take_request(call: Call, config: SpeculativeConfig) -> Request:
    """Raises for bad options, before any work is done."""
    draft, early_exit = call.take("assistant_model"), call.take("assistant_early_exit")
    if draft is not None:
        require_draft(draft, "assistant_model", call.base)
    call.take("speculation_type")  # a head's class says what it is
    if early_exit is not None:
        if draft is not None:
            raise ValueError("give assistant_model or assistant_early_exit, not both")
        if not (is_count(early_exit) and 0 < early_exit <= layer_count(call.base)):
            layers = layer_count(call.base)
            raise ValueError(f"assistant_early_exit must be a number of layers from 1 to {layers}, not {early_exit!r}")
    request = Request(call.base, _take_length(call, config), draft, early_exit and int(early_exit))
    if early_exit is not None and early_exit <= (first := compat.first_attention_layer(call.base)):
        request.early_exit = None
        request.fall_back(f"an early exit needs an attention layer; set assistant_early_exit to {first + 1} or more")
        if not uses_lookup(request.config):
            request.config = dataclasses.replace(request.config, draft_length=0)
    request.tokenizers = _take_tokenizers(call, draft)
    names = ("inputs", call.base.main_input_name)
    request.prompt = next((value for value in (*call.args, *map(call.kwargs.get, names)) if value is not None), None)
    request.arguments = {name: value for name, value in call.kwargs.items() if value is not None and name != "inputs"}
    return request


def _take_tokenizers(call: Call, draft: Any) -> tuple[Any, Any] | None:
    """The target's and the draft's, if they differ."""
    tokenizer, draft_tokenizer = call.kwargs.get("tokenizer"), call.kwargs.pop("assistant_tokenizer", None)
    if draft is None or is_head(draft):
        return None
    if draft_tokenizer is None:
        saved_tokenizer, draft_tokenizer = memory_of(call.base).tokenizers.get(draft, (None, None))
        if saved_tokenizer is not None:  # they were compared as the draft was loaded
            return saved_tokenizer, draft_tokenizer
    elif tokenizer is None:
        raise ValueError("assistant_tokenizer needs the target's tokenizer too: pass tokenizer=")
    if tokenizer is not None and draft_tokenizer is not None:
        return None if same_tokens(tokenizer, draft_tokenizer) else (tokenizer, draft_tokenizer)
    if abs(_vocabulary_size(draft) - _vocabulary_size(call.base)) > _MOST_PADDING:
        warn_once(
            call.base,
            "The draft's vocabulary is far from the target's in size. If its tokenizer differs, little will be "
            "accepted unless you pass tokenizer= and assistant_tokenizer=.",
        )
    return None


def _take_length(call: Call, config: SpeculativeConfig) -> SpeculativeConfig:
    name, length = "num_assistant_tokens", call.kwargs.pop("num_assistant_tokens", None)
    if length is None and config.draft_length == "auto":
        length = length_in_config(call)
    if (copied := call.take("prompt_lookup_num_tokens")) is not None:
        if config.lookup is False:
            raise ValueError("prompt_lookup_num_tokens asks for lookup, which speculative_config switches off")
        config, name, length = dataclasses.replace(config, lookup=True), "prompt_lookup_num_tokens", copied
    if length is None:
        return config
    if not is_length(length):
        raise ValueError(f"{name} must be an integer from 0 to {MOST_DRAFT_TOKENS}, not {length!r}")
    if config.draft_length not in ("auto", length):
        raise ValueError(f"{name}={length} contradicts the draft length of {config.draft_length} given beside it")
    return dataclasses.replace(config, draft_length=length)


def length_in_config(call: Call) -> Any:
    """That of the call's generation config. A model's saved value is meant for when that model is the draft."""
    config = call.kwargs.get("generation_config")
    if config is None or compat.holds_global_defaults(config):
        return None
    length = config.num_assistant_tokens
    return None if length == call.base.generation_config.num_assistant_tokens else length


def take_stop_strings(call: Call) -> None:
    """Stock `generate` keeps the tokenizer from a custom loop, and then cannot make this criterion itself."""
    tokenizer = call.kwargs.pop("tokenizer", None)
    if tokenizer is None or call.setting("stop_strings") is None:
        return
    given = list(call.kwargs.get("stopping_criteria") or ())
    strings = call.take("stop_strings")
    if not any(type(criterion) is tf.StopStringCriteria for criterion in given):
        given.insert(0, tf.StopStringCriteria(tokenizer, strings))
    call.kwargs["stopping_criteria"] = tf.StoppingCriteriaList(given)


def _vocabulary_size(model: Any) -> int:
    return getattr(compat.base_model(model).config.get_text_config(decoder=True), "vocab_size", 0)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

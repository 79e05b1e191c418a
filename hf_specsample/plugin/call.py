"""The arguments of a call to `generate`, wherever each was set."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import transformers as tf

from ..runners import compat

OWN_ARGUMENTS = ("speculative_config", "predicted_ids")  # which stock `generate` refuses
_TRIGGERS = (*OWN_ARGUMENTS, "assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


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


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]

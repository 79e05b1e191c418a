"""Whose options count: first the call's, then those attached by `enable`, then those saved with the model.

transformers has its own names for some of them. The settings of each source are put into ours before they are merged.
A dict overrides the keys that it has, and a `SpeculativeConfig` the fields that are not at their defaults.
"""

from typing import Any, NamedTuple

import torch

from ..config import MOST_DRAFT_TOKENS, is_length, options_in
from ..drafters.heads.kinds import is_head, require_fit
from ..runners import compat
from .call import Call

# Fields of `SpeculativeConfig`, except that `draft` may also be a model or an `EarlyExit`.
Options = dict[str, Any]

_SETTINGS = ("speculative_config", "assistant_model", "assistant_early_exit", "use_mtp", "prompt_lookup_num_tokens")


class EarlyExit(NamedTuple):
    layers: Any


def take_options(call: Call, attached: Options) -> Options:
    saved: dict[str, Any] = {}
    asked: dict[str, Any] = {}
    for name in _SETTINGS:
        source = saved if call.is_saved(name) else asked
        source[name] = call.take(name)
    if attached:
        saved.pop("prompt_lookup_num_tokens", None)  # it would fix the length of the attached draft too
    length = call.kwargs.pop("num_assistant_tokens", None)
    if length is None and "draft_length" not in options_in(asked.get("speculative_config")):
        length = _length_in_config(call)
    defaults = _overridden({}, saved, call) | attached
    return _overridden(defaults, asked | {"num_assistant_tokens": length}, call)


def take_seed(call: Call, attached: Options) -> int | None:
    """For a call that keeps all of transformers' own settings."""
    is_saved = call.is_saved("speculative_config")
    given = options_in(call.take("speculative_config"))
    return (given | attached if is_saved else attached | given).get("seed")


def require_draft(draft: Any, argument: str, target: Any) -> None:
    if not (isinstance(draft, torch.nn.Module) and (hasattr(draft, "generate") or is_head(draft))):
        advice = "to load a draft or a trained head, give its name to enable or load_pair"
        raise TypeError(f"{argument} must be a model that can generate, not {type(draft).__name__}; {advice}")
    require_fit(draft, target.config)


def _overridden(options: Options, settings: dict[str, Any], call: Call) -> Options:
    """`options`, overridden by `settings`, which are arguments of `generate`."""
    given = options_in(settings.get("speculative_config"))
    given |= _draft(settings, given.get("draft"), call) | _length(settings, given)
    options = options | given
    if settings.get("use_mtp") is False and options.get("draft") == "mtp":
        options["draft"] = None
    if settings.get("prompt_lookup_num_tokens") is not None and options.get("draft") == "auto" != given.get("draft"):
        options["draft"] = None  # the call has chosen its drafter
    return options


def _draft(settings: dict[str, Any], named: str | None, call: Call) -> Options:
    """`named` is the draft in the `speculative_config` among the `settings`."""
    model, layers, use_mtp = map(settings.get, ("assistant_model", "assistant_early_exit", "use_mtp"))
    if use_mtp is not None and named is not None and bool(use_mtp) != (named == "mtp"):
        raise ValueError(f"use_mtp={use_mtp} contradicts the draft {named!r} given beside it")
    if model is not None:
        require_draft(model, "assistant_model", call.base)
        if layers is not None:
            raise ValueError("give assistant_model or assistant_early_exit, not both")
        return {"draft": model}
    if layers is not None:
        if named is not None:
            raise ValueError("give speculative_config's draft or assistant_early_exit, not both")
        return {"draft": EarlyExit(layers)}
    return {"draft": "mtp"} if use_mtp else {}


def _length(settings: dict[str, Any], given: Options) -> Options:
    """`given` are the options in the `speculative_config` among the `settings`."""
    is_lookup = settings.get("prompt_lookup_num_tokens") is not None
    if is_lookup and given.get("lookup") is False:
        raise ValueError("prompt_lookup_num_tokens asks for lookup, which speculative_config switches off")
    name = "prompt_lookup_num_tokens" if is_lookup else "num_assistant_tokens"
    if (length := settings.get(name)) is None:
        return {}
    if not is_length(length):
        raise ValueError(f"{name} must be an integer from 0 to {MOST_DRAFT_TOKENS}, not {length!r}")
    if given.get("draft_length", "auto") not in ("auto", length):
        raise ValueError(f"{name}={length} contradicts the draft length of {given['draft_length']} given beside it")
    return {"draft_length": length, "lookup": True} if is_lookup else {"draft_length": length}


def _length_in_config(call: Call) -> Any:
    """That of the call's generation config. A model's saved value is meant for when that model is the draft."""
    config = call.kwargs.get("generation_config")
    if config is None or compat.holds_global_defaults(config):
        return None
    length = config.num_assistant_tokens
    return None if length == call.base.generation_config.num_assistant_tokens else length

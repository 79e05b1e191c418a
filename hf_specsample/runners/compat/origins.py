"""Whose code a module runs: a library's own, or a user's."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .modules import FORWARD_NAMES

STOCK_SDPA = sdpa_attention_forward
_OURS = __name__.partition(".")[0]
_QUANTISERS = ("bitsandbytes", "compressed_tensors", "torchao", "optimum", "hqq", "gptqmodel", "awq", "auto_round")
_UPSTREAM = {_OURS, "torch", "transformers", "kernels", "accelerate", "peft", "trl", *_QUANTISERS}
_UTILITIES = {*sys.stdlib_module_names, "huggingface_hub", "safetensors", "typing_extensions"}


def overrides() -> list[Any]:
    """The attention functions and torch's function modes that are in force, but for our own."""
    modes = [type(mode) for mode in torch.overrides._get_current_function_mode_stack()]
    found = [*ALL_ATTENTION_FUNCTIONS.values(), *modes]
    return [registered_sdpa() if _home(value) == _OURS else value for value in found]


def has_users_forward(module: torch.nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether `state`, its attributes, has a `forward` that no library put there."""
    if (hook := state.get("_hf_hook")) is not None and not all(map(is_upstream, getattr(hook, "hooks", [hook]))):
        return True
    own = type(module).forward
    return not all(is_upstream(state.get(name), end=own) for name in FORWARD_NAMES)


def registered_sdpa() -> Callable[..., Any]:
    """What `sdpa_replaced` hides. A user may register another meanwhile."""
    return ALL_ATTENTION_FUNCTIONS._global_mapping["sdpa"]


@contextlib.contextmanager
def sdpa_replaced(function: Callable[..., Any]) -> Iterator[None]:
    """Unless someone else has replaced it."""
    if ALL_ATTENTION_FUNCTIONS["sdpa"] is STOCK_SDPA:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = function
    try:
        yield
    finally:
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is function:
            del ALL_ATTENTION_FUNCTIONS["sdpa"]


def is_upstream(code: Any, end: Any = None) -> bool:
    """Whether a function, class or object, and all that it wraps down to `end`, is a library's and not a user's."""
    while code is not None and (code := getattr(code, "__func__", code)) is not end:
        if _home(code) not in _UPSTREAM:
            return False
        code = getattr(code, "__wrapped__", None)
    return True


def is_utility(function: Any) -> bool:
    """Whether it is one of those that a model's source imports from elsewhere, such as `dataclass`."""
    return _home(inspect.unwrap(function)) in _UTILITIES and _home(function) in _UTILITIES | _UPSTREAM


def _home(code: Any) -> str:
    """Its package. `functools.wraps` copies a function's `__module__`, but not its globals."""
    code = code.func if isinstance(code, functools.partial) else code
    if inspect.isfunction(code := getattr(code, "__func__", code)):
        return code.__globals__.get("__name__", "").partition(".")[0]
    return (code if isinstance(code, type) else type(code)).__module__.partition(".")[0]

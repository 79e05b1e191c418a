"""Views of a model: new module objects over the same weights, so that the user's own are never changed."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..memory import share_memory
from . import compat
from .cpu.swap import own_state


def view_of(module: nn.Module, children: Mapping[str, nn.Module | None]) -> Any:
    """`module` with other `children`. Whatever would still run the original's, such as compiled code, is left out."""
    view = object.__new__(type(module))
    state = {name: value for name, value in own_state(module).items() if name not in compat.BOUND_TO_A_MODEL}
    for name in state.keys() & compat.FORWARD_NAMES:
        if forward := _rebound(state.pop(name), module, view):
            state[name] = forward
    vars(view).update(state)
    compat.set_children(view, children)
    return view


def in_eval_mode(model: nn.Module) -> nn.Module:
    """Without dropout, which would spoil a draft's guesses and use up the target's random numbers."""
    if not any(module.training for module in model.modules()):
        return model
    if not compat.children(model) and type(model) in (
        nn.Linear,
        nn.Embedding,
    ):  # the same in either mode, and may have a kernel
        return model
    view = view_of(model, _each_child(model, in_eval_mode))
    view.training = False
    share_memory(model, view)
    return view


def without_hooks(module: nn.Module) -> Any:
    """As the model's authors wrote it: none of the user's hooks runs, nor a `forward` that they have replaced."""
    view = view_of(module, _each_child(module, without_hooks))
    compat.skip_hooks(view)
    return view


def with_sdpa(model: Any) -> Any:
    """With torch's own attention, which takes any mask."""
    if compat.attention_kind(model.config.get_text_config()) == "sdpa":
        return model

    def changed(module: nn.Module) -> nn.Module:
        view = view_of(module, _each_child(module, changed))
        vars(view).update(
            {"config": compat.with_attention_kind(module.config, "sdpa")} if "config" in vars(module) else {}
        )
        return view

    share_memory(model, view := changed(model))
    return view


def _each_child(module: nn.Module, change: Callable[[nn.Module], Any]) -> dict[str, nn.Module | None]:
    return {name: None if child is None else change(child) for name, child in compat.children(module).items()}


def _rebound(forward: Any, module: nn.Module, view: nn.Module) -> Any:
    """A method of `module` as one of `view`, which is how accelerate attaches its hooks. None for anything else."""
    if isinstance(forward, types.MethodType) and forward.__self__ is module:
        return types.MethodType(forward.__func__, view)
    if isinstance(forward, functools.partial) and len(forward.args) == 1 and forward.args[0] is module:
        return functools.update_wrapper(functools.partial(forward.func, view, **forward.keywords), forward)
    return None

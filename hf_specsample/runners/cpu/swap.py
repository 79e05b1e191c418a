"""Putting the kernels in place of single modules' own code for the length of a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ...kernels.faults import attempt, loading
from ...memory import lock
from .. import compat

_SMALLEST = 1 << 16  # weights of a matrix; below this a kernel's call costs more than it saves
_LONGEST_BLOCK = 65  # tokens of a row, beyond which a prompt gets kernels of its own

# A fast path takes a module and the arguments of its `forward`. It returns None to leave them to the module.
FastPath = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# Those of this thread's call. Other threads may be using the same model for something else.
_paths: ContextVar[dict[nn.Module, FastPath] | None] = ContextVar("hf_specsample_kernels", default=None)
_is_prompt: ContextVar[bool | None] = ContextVar("hf_specsample_is_prompt", default=None)


@contextlib.contextmanager
def fast_kernels(models: Sequence[nn.Module]) -> Iterator[None]:
    """In this block and thread, the large products and the attention of `models` on a CPU run on the kernels."""
    matrices = [module for model in models for module in _eager_modules(model) if is_large_matrix(module)]
    with contextlib.ExitStack() as ending:
        paths = attempt(lambda: _fast_paths(models, matrices, ending)) if matrices else None
        with standing_in(paths or {}):
            yield


@contextlib.contextmanager
def standing_in(paths: dict[nn.Module, FastPath]) -> Iterator[None]:
    """In this block and thread, each path takes the place of its module's `forward`."""
    with contextlib.ExitStack() as ending:
        if paths:
            ending.callback(_paths.reset, _paths.set((_paths.get() or {}) | paths))
            swaps: list[_Swap] = []
            ending.callback(_leave, swaps)
            with lock():
                swaps.extend(swap for module in paths if (swap := _Swap.join(module)))
        yield


def _fast_paths(
    models: Sequence[nn.Module], matrices: list[Any], ending: contextlib.ExitStack
) -> dict[nn.Module, FastPath]:
    with loading():
        from .stand_ins import fast_attention, fast_products

    paths = fast_products(matrices)
    # A compiled graph is guarded on the attention function too.
    if not any(compat.is_compiled(module) for model in models for module in model.modules()):
        ending.enter_context(fast_attention())
    return paths


def is_swapping() -> bool:
    return bool(_paths.get())


def scoring() -> contextlib.AbstractContextManager[None]:
    """Around the target's pass over a draft. However long, it takes the kernels of a single token, and has its bits."""
    return _as_prompt(False)


def reading() -> contextlib.AbstractContextManager[None]:
    """Around passes over prompts. However they are cut up, they take a prompt's kernels, and have the same bits."""
    return _as_prompt(True)


@contextlib.contextmanager
def _as_prompt(is_prompt: bool) -> Iterator[None]:
    mark = _is_prompt.set(is_prompt)
    try:
        yield
    finally:
        _is_prompt.reset(mark)


def is_long_prompt(tokens: int, longest_block: int = _LONGEST_BLOCK) -> bool:
    """Whether a pass over so many `tokens` takes a prompt's kernels."""
    return tokens > longest_block if (is_prompt := _is_prompt.get()) is None else is_prompt


def is_inference() -> bool:
    """Whether torch would do no more than the arithmetic, in the tensors' own dtype."""
    return not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def _leave(swaps: list["_Swap"]) -> None:
    with lock():
        for swap in swaps:
            swap.leave()


def own_state(module: nn.Module) -> dict[str, Any]:
    """`vars(module)` as it would be with no swap in place. It is not to be changed."""
    state = vars(module).copy()  # in one step, as another thread's call may be starting or ending
    if isinstance(getattr(state.get("__getstate__"), "__self__", None), _Swap):
        del state["__getstate__"]
    for name in ("forward", compat.OFFLOADED_FORWARD):
        if isinstance(swap := state.get(name), _Swap):
            del state[name]
            state |= swap.displaced
    return state


def _eager_modules(module: nn.Module) -> Iterator[nn.Module]:
    """A compiled graph is guarded on its modules' attributes, so a swap inside one would have it compiled again."""
    if not compat.is_compiled(module):
        yield module
        for child in module.children():
            yield from _eager_modules(child)


def is_large_matrix(module: nn.Module) -> bool:
    if type(module) not in compat.MATRIX_LAYERS or (weight := compat.weights_by_name(module).get("weight")) is None:
        return False
    device = compat.execution_device(module)
    on_cpu = weight.is_cpu or (weight.is_meta and str(device) in ("cpu", "None"))  # offloaded weights wait on "meta"
    return on_cpu and weight.numel() >= _SMALLEST


class _Swap:
    """Stands in for one module's `forward` until the last call that uses it has left."""

    def __init__(self, module: nn.Module, name: str) -> None:
        state = vars(module)
        self.displaced = {name: state[name]} if name in state else {}
        self._module, self._name = module, name
        self._users = 0
        state.update({"__getstate__": self._state_for_copy, name: self})

    @classmethod
    def join(cls, module: nn.Module) -> "_Swap | None":
        name = compat.OFFLOADED_FORWARD if compat.OFFLOADED_FORWARD in vars(module) else "forward"
        swap = vars(module).get(name)
        if not isinstance(swap, cls):
            if swap is not None and getattr(swap, "__func__", None) is not type(module).forward:
                return None  # someone else's replacement
            swap = cls(module, name)
        swap._users += 1
        return swap

    def leave(self) -> None:
        self._users -= 1
        if self._users:
            return
        state = vars(self._module)
        if state.get(self._name) is self:
            if self.displaced:
                state.update(self.displaced)
            else:
                del state[self._name]
        state.pop("__getstate__", None)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`."""
        return functools.partial(type(self._module).forward, self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        path = None if torch.compiler.is_compiling() else (_paths.get() or {}).get(module)
        output = None if path is None else path(module, args, kwargs)
        return type(module).forward(module, *args, **kwargs) if output is None else output

    def _state_for_copy(self) -> dict[str, Any]:
        """A copy or pickle that is made during a call is of the module alone."""
        twin = object.__new__(type(self._module))
        vars(twin).update(own_state(self._module))
        return twin.__getstate__()

"""Looking into users' Python objects, such as hooks, without running them."""

import copy
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdRef

_SETTINGS = (bool, float, str, type(None))
_UNSET = types.CellType()  # equal to any cell whose variable has no value yet


def summary(value: Any) -> Any:
    """A hashable stand-in that changes when `value` is replaced or switched. It does not keep `value` alive."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):  # such as the names of adapters
        return tuple(value)
    if not callable(value) or isinstance(value, type):
        return _setting(value)
    function = getattr(value, "__func__", value)
    try:
        identity: Any = WeakIdRef(function)
    except TypeError:  # some built-in callables, which live for ever
        identity = id(function)
    return identity, *map(_setting, _state_of(value))


def is_blind(hook: Any) -> bool:
    """Whether it never reads its arguments, as counters and timers do not."""
    return isinstance(hook, types.FunctionType) and not _reads_arguments(hook.__code__)


def state_saved(hooks: Iterable[Any]) -> Callable[[], None]:
    """A way to put back what `hooks` keep in their closures and on their objects, one level deep."""
    hooks = list(hooks)
    cells = [(cell, cell.cell_contents) for hook in hooks for cell in _cells(hook)]
    holders = [_contents(value) for hook in hooks for value in _state_of(hook)]
    containers = [(holder, copy.copy(holder)) for holder in holders if isinstance(holder, dict | list)]

    def restore() -> None:
        for cell, value in cells:
            cell.cell_contents = value
        for container, saved in containers:
            if isinstance(container, list):
                container[:] = saved
            else:
                container.update(saved)

    return restore


def _state_of(function: Any) -> list[Any]:
    """Where a hook keeps a switch, a strength or a count."""
    owner = getattr(function, "__self__", function)
    return [*(cell.cell_contents for cell in _cells(function)), owner]


def _cells(function: Any) -> list[types.CellType]:
    cells = getattr(getattr(function, "__func__", function), "__closure__", None) or ()
    return [cell for cell in cells if cell != _UNSET]


def _contents(value: Any) -> Any:
    """An object's attributes. Those of modules and classes belong to more than one hook."""
    is_shared = isinstance(value, nn.Module | types.ModuleType | type)
    return value if is_shared else getattr(value, "__dict__", value)


def _setting(value: Any) -> Any:
    """Flags, rates and names count in full. Integers are often counters, so only whether they are zero does."""
    if isinstance(value, _SETTINGS):
        return value
    if isinstance(value, int):
        return bool(value)
    if isinstance(contents := _contents(value), dict):
        return type(value), *(_setting(part) for part in contents.values() if isinstance(part, (*_SETTINGS, int)))
    return type(value)


@functools.lru_cache(maxsize=256)
def _reads_arguments(code: types.CodeType) -> bool:
    arguments = inspect.getargs(code)
    names = {*arguments.args, arguments.varargs, arguments.varkw} - {None}
    for instruction in dis.get_instructions(code):
        used = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if any(isinstance(name, str) and name in names for name in used):
            return True
    return False

"""Looking into users' Python objects, such as hooks, without running them."""

import contextlib
import copy
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

_SETTINGS = (bool, float, str, type(None))
_MOST_CALLS = 3  # how far the functions that a hook calls are followed
_LIBRARIES = ("torch", "transformers", "accelerate", "peft", __name__.partition(".")[0])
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
    return identity, *(_setting(held) for part in _parts(value) for held in _held_by(part))


def is_blind(hook: Any) -> bool:
    """Whether it never reads its arguments, as counters and timers do not."""
    return isinstance(hook, types.FunctionType) and not _reads_arguments(hook.__code__)


@contextlib.contextmanager
def counts_kept(hooks: list[Any], modules: list[nn.Module]) -> Iterator[Callable[[int], bool]]:
    """Integers of `hooks` and `modules` that grow in the block are counts of passes, and are put back after it.

    Yields a function that sets them some way ahead of where they began, and says whether there are any.
    """
    began = {(id(holder), key): value for holder, key, value in _integers(hooks, modules)}
    counts: dict[tuple[int, Any], Any] = {}

    def set_ahead(steps: int) -> bool:
        for holder, key, value in _integers(hooks, modules):
            if value > began.get((id(holder), key), value):
                counts[id(holder), key] = holder
        for place, holder in counts.items():
            _store(holder, place[1], began[place] + steps)
        return bool(counts)

    try:
        yield set_ahead
    finally:
        set_ahead(0)


def state_saved(hooks: Iterable[Any]) -> Callable[[], None]:
    """A way to put back what `hooks` keep in their variables and on their objects, one level deep."""
    parts = [part for hook in hooks for part in _parts(hook)]
    cells = [(cell, cell.cell_contents) for part in parts for cell in _cells(part)]
    variables = [(_function(part).__globals__, found) for part in parts if (found := _globals(part))]
    holders = [_contents(value) for part in parts for value in _held_by(part)]
    containers = [(holder, copy.copy(holder)) for holder in holders if isinstance(holder, dict | list)]

    def restore() -> None:
        for cell, value in cells:
            cell.cell_contents = value
        for namespace, found in variables:
            namespace.update(found)
        for container, saved in containers:
            _refill(container, saved)

    return restore


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, list):
        container[:] = saved
        return
    for key in container.keys() - saved.keys():
        del container[key]
    for key, value in saved.items():  # a Counter's `update` would add
        container[key] = value


def _parts(hook: Any, calls: int = _MOST_CALLS) -> list[Any]:
    """`hook`, and the functions that it wraps or calls."""
    inner = [value for value in _held_by(hook) if value is not hook and _is_users_function(value)] if calls else []
    return [hook, *(part for value in inner for part in _parts(value, calls - 1))]


def _is_users_function(value: Any) -> bool:
    if isinstance(value, types.FunctionType | types.MethodType):
        return (value.__module__ or "").partition(".")[0] not in _LIBRARIES
    return isinstance(value, functools.partial)


def _held_by(hook: Any) -> list[Any]:
    """Where it keeps a switch, a strength or a count."""
    if isinstance(hook, functools.partial):
        return [hook.func, *hook.args, *hook.keywords.values()]
    held = [*(cell.cell_contents for cell in _cells(hook)), getattr(hook, "__self__", hook)]
    if _is_users_function(function := _function(hook)):
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *_globals(hook).values()]
    return held


def _function(hook: Any) -> Any:
    """The Python function that runs when `hook` is called, if there is one."""
    function = getattr(hook, "__func__", hook)
    function = function if isinstance(function, types.FunctionType) else type(hook).__call__
    return function if isinstance(function, types.FunctionType) else None


def _globals(hook: Any) -> dict[str, Any]:
    if not _is_users_function(function := _function(hook)):
        return {}
    return {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}


def _integers(hooks: Iterable[Any], modules: Iterable[nn.Module]) -> list[tuple[Any, Any, int]]:
    """Each with the dict, list or cell that holds it, and its key there."""
    parts = [part for hook in hooks for part in _parts(hook)]
    holders = [_contents(value) for part in parts for value in _held_by(part)] + list(map(vars, modules))
    holders += [_function(part).__globals__ for part in parts if _globals(part)]
    found: list[tuple[Any, Any, Any]] = [(cell, None, cell.cell_contents) for part in parts for cell in _cells(part)]
    found += [(holder, *item) for holder in holders if isinstance(holder, dict) for item in list(holder.items())]
    found += [(holder, 0, holder[0]) for holder in holders if isinstance(holder, list) and len(holder) == 1]
    return [(holder, key, value) for holder, key, value in found if type(value) is int]


def _store(holder: Any, key: Any, value: int) -> None:
    if isinstance(holder, types.CellType):
        holder.cell_contents = value
    else:
        holder[key] = value


def _cells(function: Any) -> list[types.CellType]:
    cells = getattr(getattr(function, "__func__", function), "__closure__", None) or ()
    return [cell for cell in cells if cell != _UNSET]


def _contents(value: Any) -> Any:
    """An object's attributes. Those of modules and classes belong to more than one hook."""
    is_shared = isinstance(value, nn.Module | types.ModuleType | type)
    return value if is_shared or isinstance(value, dict | list) else getattr(value, "__dict__", value)


def _setting(value: Any) -> Any:
    """Flags, rates and names count in full. Of integers, often counters, and of vectors, only being zero does."""
    if isinstance(value, _SETTINGS):
        return value
    if isinstance(value, int):
        return bool(value)
    if isinstance(value, Tensor):
        return bool(value.any()) if _is_vector(value) else Tensor
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], bool | float):  # a box for a flag
        return value[0]
    if isinstance(contents := _contents(value), dict):
        return type(value), *map(_setting, filter(_is_setting, list(contents.values())))
    return type(value)


def _is_setting(value: Any) -> bool:
    return isinstance(value, (*_SETTINGS, int)) or _is_vector(value)


def _is_vector(value: Any) -> bool:
    """A strength, or a direction to steer in."""
    return isinstance(value, Tensor) and value.ndim <= 1 and not value.is_meta


@functools.lru_cache(maxsize=256)
def _reads_arguments(code: types.CodeType) -> bool:
    arguments = inspect.getargs(code)
    names = {*arguments.args, arguments.varargs, arguments.varkw} - {None}
    for instruction in dis.get_instructions(code):
        used = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        if any(isinstance(name, str) and name in names for name in used):
            return True
    return False

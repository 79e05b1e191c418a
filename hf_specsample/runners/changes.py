"""Whether a model has changed: its weights, and whatever else can change how it scores a draft."""

import functools
import operator
import sys
import types
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from . import compat
from .cpu.swap import own_state

_SAMPLES = 25  # values of a weight
_SETTINGS = (bool, int, float, str, type(None))
_BOOKKEEPING = {*vars(nn.Module()), *compat.BOUND_TO_A_MODEL, *compat.SET_BY_GENERATE} - {"training"}


def mark(weight: Tensor) -> Hashable:
    """It changes when `weight` is replaced or written to. A write through `.data` shows only in the sampled values."""
    if weight.is_meta:  # accelerate makes it anew after each pass
        return None
    if not _is_plain(weight):
        return id(weight), compat.version_of(weight)
    return weight.data_ptr(), compat.version_of(weight), _sample(weight).float().cpu().numpy().tobytes()


def fingerprint(model: Any) -> tuple[Any, ...]:
    """It changes with hooks, patched code, replaced modules, adapters, quantisation and the weights of a user's module.

    It refers to no model.
    """
    modules = list(model.modules())
    code = frozenset(map(weakref.ref, functions_behind(set(map(type, modules))) + compat.overrides()))
    configs = [_summary(vars(config)) for config in (model.config, model.config.get_text_config(decoder=True))]
    weights = [mark(tensor) for module in users_modules(model) for tensor in _tensors_of(module)]
    return *map(_module, modules), code, *map(_hook, compat.hooks(None)), *configs, *weights


def users_modules(model: nn.Module) -> list[nn.Module]:
    """Those whose `forward` is not a library's. What they do may hang on their weights, or on any attribute."""
    modules = list(model.modules())
    kinds: set[Any] = set(map(type, modules))
    kinds = {kind for kind in kinds if not compat.is_upstream(kind.forward)}
    return [module for module in modules if type(module) in kinds]


def functions_behind(kinds: set[type]) -> list[Any]:
    """All that a monkeypatch may replace in a pass through modules of these classes, other than on the modules."""
    sources = [sys.modules[name] for name in {kind.__module__ for kind in kinds} if name.startswith("transformers.")]
    values = [getattr(kind, name) for kind in kinds for name in ("forward", "__call__")]
    values += [value for owner in (*kinds, *sources, nn.functional) for value in list(vars(owner).values())]
    functions = [value for value in values if isinstance(value, types.FunctionType | functools.partial)]
    return [function for function in functions if not compat.is_utility(function)]


class Watch:
    """Tells whether a user's code has changed `model` since the watch was made. It is quick enough for every token."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._state = self._remember()

    def has_changed(self) -> bool:
        return not self._looks_the_same() and self._remember() != self._state  # a pass may set attributes too

    def _remember(self) -> tuple[Any, ...]:
        """Notes how the model looks, and returns its whole state."""
        states = [vars(module) for module in self._model.modules()]
        holders = [value for state in states for name, value in state.items() if _may_matter(name, value)]
        self._holders = [*states, vars(self._model.config), *holders]
        self._copies = [holder.copy() for holder in self._holders]
        weights = [weight for weight in self._model.parameters() if not weight.is_meta]
        self._weights = list(filter(_is_plain, weights))
        self._samples: dict[Any, list[Tensor]] = {}
        for weight in self._weights:
            self._samples.setdefault((weight.device, weight.dtype), []).append(_sample(weight))
        self._glance = self._weights_at_a_glance()
        return fingerprint(self._model), self._glance, [mark(weight) for weight in weights if not _is_plain(weight)]

    def _looks_the_same(self) -> bool:
        try:
            return all(map(operator.eq, self._holders, self._copies)) and self._weights_at_a_glance() == self._glance
        except RuntimeError:  # a tensor has been replaced, and `==` has no answer for the two
            return False

    def _weights_at_a_glance(self) -> list[Any]:
        values = [torch.cat(samples).float().cpu().numpy().tobytes() for samples in self._samples.values()]
        return [
            *values,
            *map(Tensor.data_ptr, self._weights),
            *map(compat.version_of, self._weights),
            *compat.hooks(None),
        ]


class _Identity:
    """Equal to another of the same living object, whatever that object's own `==` does."""

    def __init__(self, value: Any) -> None:
        self._value = weakref.ref(value)  # not a base class: Python 3.11 can crash in freeing deeply nested ones

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value() is not None and self._value() is other._value()

    def __hash__(self) -> int:
        return 0


def _may_matter(name: str, value: Any) -> bool:
    return isinstance(value, dict | list) and (name not in _BOOKKEEPING or name in compat.WIRING)


def _is_plain(weight: Tensor) -> bool:
    """Quantised and sharded weights are subclasses."""
    return type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided and not weight.is_quantized


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().reshape(-1)[:: weight.numel() // _SAMPLES | 1]  # an odd step meets many columns


def _tensors_of(module: nn.Module) -> list[Tensor]:
    held = [value for value in vars(module).values() if isinstance(value, Tensor)]
    return [*module.parameters(), *module.buffers(), *held]


def _module(module: nn.Module) -> tuple[Any, ...]:
    state = own_state(module)
    attributes = frozenset((name, _summary(state[name])) for name in state.keys() - _BOOKKEEPING)
    weights = tuple((type(weight), weight.dtype) for weight in compat.own_weights(module))
    return type(module), attributes, weights, *map(_hook, compat.hooks(module))


def _hook(hook: Any) -> Any:
    return (hook.func, repr(hook.keywords)) if compat.is_peft_hook(hook) else _summary(hook)  # PEFT's are new each call


def _summary(value: Any) -> Any:
    """A stand-in that changes when `value` is replaced or switched. It does not keep `value` alive."""
    if isinstance(value, _SETTINGS):
        return value
    if isinstance(value, dict):
        return tuple((name, _summary(part)) for name, part in value.items() if isinstance(name, str))
    if isinstance(value, list | tuple):
        return tuple(part if isinstance(part, _SETTINGS) else type(part) for part in value)
    if not callable(value) or isinstance(value, type):
        return type(value)
    function = getattr(value, "__func__", value)
    try:
        return _Identity(function)
    except TypeError:  # some built-in callables, which live for ever
        return id(function)

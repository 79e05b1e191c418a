"""What a model is at this moment, as far as that can change how it scores a draft. Weights' values do not count."""

import weakref
from typing import Any

import transformers as tf
from torch import nn

from .. import compat
from ..kernels.swap import own_state
from .hooks import is_blind, summary

_BOOKKEEPING = {*vars(nn.Module()), *compat.BOUND_TO_A_MODEL, *compat.SET_BY_GENERATE} - {"training"}


def fingerprint(model: tf.PreTrainedModel) -> tuple[Any, ...]:
    """It changes with hooks, patched code, replaced modules, adapters and quantisation. It refers to no model."""
    modules = list(model.modules())
    kinds: set[Any] = set(map(type, modules))
    code = frozenset(map(weakref.ref, compat.functions_behind(kinds)))
    switches = frozenset(summary(kind.forward) for kind in kinds if not compat.is_stock(kind.forward))
    hooks = tuple(map(_hook, _telling_hooks(None)))
    configs = summary(model.config), summary(model.config.get_text_config(decoder=True))
    return tuple(map(_module, modules)), code, switches, hooks, configs, type(compat.adapter_config(model))


def attachments(model: nn.Module) -> list[Any]:
    """The hooks and replaced `forward` methods that take part in a pass of `model`."""
    hooks = [hook for module in (None, *model.modules()) for hook in _telling_hooks(module)]
    return hooks + [forward for module in model.modules() if (forward := own_state(module).get("forward"))]


def _module(module: nn.Module) -> tuple[Any, ...]:
    state = own_state(module)
    attributes = frozenset((name, summary(state[name])) for name in state.keys() - _BOOKKEEPING)
    weights = tuple((type(weight), weight.dtype) for weight in compat.own_weights(module))
    return type(module), attributes, weights, *map(_hook, _telling_hooks(module))


def _telling_hooks(module: nn.Module | None) -> list[Any]:
    """Those of `module`, or with None the global ones. A blind hook cannot tell a wide pass from a step."""
    return [hook for hook in compat.hooks(module) if not is_blind(hook)]


def _hook(hook: Any) -> Any:
    return (hook.func, repr(hook.keywords)) if compat.is_peft_hook(hook) else summary(hook)  # PEFT's are new each call

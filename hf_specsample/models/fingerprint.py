"""What a model is at this moment, as far as that can change how it scores a draft. Weights' values do not count."""

from typing import Any

import transformers as tf
from torch import nn

from .. import compat
from ..introspection import is_blind, summary
from ..kernels.swap import own_state

_BOOKKEEPING = {*vars(nn.Module()), *compat.BOUND_TO_A_MODEL, *compat.SET_BY_GENERATE} - {"training"}


def fingerprint(model: tf.PreTrainedModel) -> tuple[Any, ...]:
    """It changes with hooks, patched or replaced modules, adapters and quantisation. It refers to no model."""
    modules = tuple(map(_module, model.modules()))
    hooks = tuple(map(_hook, _telling_hooks(None)))
    return modules, hooks, compat.attention_kind(model), type(compat.adapter_config(model))


def attachments(model: nn.Module) -> list[Any]:
    """The hooks and replaced `forward` methods that take part in a pass of `model`."""
    hooks = [hook for module in (None, *model.modules()) for hook in _telling_hooks(module)]
    return hooks + [forward for module in model.modules() if (forward := own_state(module).get("forward"))]


def _module(module: nn.Module) -> tuple[Any, ...]:
    state = own_state(module)
    attributes = frozenset((name, summary(state[name])) for name in state.keys() - _BOOKKEEPING)
    weights = tuple((type(weight), weight.dtype) for weight in compat.own_weights(module))
    return type(module), type(module).forward, attributes, weights, *map(_hook, _telling_hooks(module))


def _telling_hooks(module: nn.Module | None) -> list[Any]:
    """Those of `module`, or with None the global ones. A blind hook cannot tell a wide pass from a step."""
    return [hook for hook in compat.hooks(module) if not is_blind(hook)]


def _hook(hook: Any) -> Any:
    return (hook.func, repr(hook.keywords)) if compat.is_peft_hook(hook) else summary(hook)  # PEFT's are new each call

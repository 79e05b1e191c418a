"""The insides of torch's modules and operations."""

import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

# Attributes of a module.
FORWARD_NAMES = {"forward", "_old_forward"}
BOUND_TO_A_MODEL = {"generate", "_compiled_call", "_last_compile_config", "_compiled_call_impl"}
WIRING = {"_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks"}
SET_BY_GENERATE = {"_output_capturing_hooks_installed", "_previous_max_cache_length"}
SET_BY_GENERATE |= {"config", "generation_config"}  # and long to read
_LARGEST_STATE = 4096  # numbers in a buffer that a pass may write to, as RoPE does; larger ones are masks and tables
MATRIX_LAYERS = (torch.nn.Linear, Conv1D)
# accelerate's hook takes a module's `forward`, brings the weights in, and calls this.
OFFLOADED_FORWARD = "_old_forward"


# A module's own, without the time that `nn.Module.__getattr__` takes.
weights_by_name = operator.attrgetter("_parameters")


def hooks(module: torch.nn.Module | None) -> list[Any]:
    """The forward hooks on `module`, or with None the global ones.

    transformers' own are left out: they record outputs, and only in a pass that asks for them.
    """
    registry = torch.nn.modules.module
    if module is None:
        found = [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]
    else:
        found = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return [hook for hook in found if not (getattr(hook, "__module__", None) or "").startswith("transformers.")]


def skip_hooks(view: torch.nn.Module) -> None:
    """Make a call of `view` go straight to its class's `forward`, through accelerate's hook if it has one."""
    if OFFLOADED_FORWARD not in vars(view):
        vars(view).pop("forward", None)
    reference: Any = weakref.ref(view)  # a cycle would keep the weights alive
    vars(view)["_compiled_call_impl"] = lambda *args, **kwargs: reference().forward(*args, **kwargs)


def children(module: torch.nn.Module) -> dict[str, Any]:
    """By name, with repeats and unset ones, which `named_children` leaves out."""
    return dict(module._modules)


def set_children(module: torch.nn.Module, children: Mapping[str, Any]) -> None:
    vars(module)["_modules"] = dict(children)


def own_weights(module: torch.nn.Module) -> list[Tensor]:
    """As `parameters(recurse=False)`, in a tenth of the time."""
    return [weight for weight in module._parameters.values() if weight is not None]


def watching_operations(watch: Callable[[Any, list[Tensor]], None]) -> Any:
    """A context in which `watch` is shown each of this thread's operations, with the tensors that it is given."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
            watch(operation, tensors)
            return operation(*args, **kwargs or {})

    return Watching()


def involves_the_host(operation: Any, tensors: list[Tensor]) -> bool:
    """Whether the host needs the values of an operation's tensors, or supplies some."""
    name = operation.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_") and any(part.dtype == torch.bool for part in tensors[1:]):
        return True
    if name == "lift_fresh":  # from a Python list, or a number that was put on the device
        return tensors[0].ndim > 0 or not tensors[0].is_cpu
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return (bool(reads) and name != "index") or len({part.device for part in tensors if part.ndim}) > 1


def version_of(tensor: Tensor) -> int:
    """It goes up with each change in place, except through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def separate_tensors(view: torch.nn.Module) -> None:
    """From now on, the module that `view` shows keeps a weight that is replaced on it, or a buffer that is updated."""
    buffers: dict[str, Any] = dict(view._buffers)
    small = [name for name, buffer in buffers.items() if buffer is not None and buffer.numel() <= _LARGEST_STATE]
    buffers |= {name: buffers[name].clone() for name in small}
    vars(view).update(_parameters=dict(view._parameters), _buffers=buffers)


def set_weights(view: Any, **weights: Tensor) -> None:
    view._parameters.update(weights)


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `torch.compile` traces this module, in any of the ways to ask for that."""
    return "_compiled_call" in vars(module) or is_compiled_by_user(module)


def is_compiled_by_user(module: torch.nn.Module) -> bool:
    state = vars(module)
    return state.get("_compiled_call_impl") is not None or hasattr(state.get("forward"), "_torchdynamo_orig_callable")

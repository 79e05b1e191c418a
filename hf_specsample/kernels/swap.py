"""Putting the kernel in place of `Linear` and `Conv1D` for the length of a call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_SMALLEST = 1 << 16  # weights; below this a call costs more than it saves
_PLAIN = (Tensor, nn.Parameter)  # quantised and sharded weights are subclasses

# Other threads may be using the same model for something else.
_active: ContextVar[bool] = ContextVar("hf_specsample_kernels", default=False)
_lock = threading.Lock()


@functools.cache
def kernel_module(name: str) -> ModuleType | None:
    """A module of this package, or None without the `cpu` extra."""
    return importlib.import_module(f".{name}", __package__) if _has_numba() else None


@functools.cache
def _has_numba() -> bool:
    try:
        import numba
    except ImportError as error:
        warnings.warn(
            f"hf_specsample is running without its CPU kernels ({error}), and speculation may not pay. "
            "Install the `cpu` extra, or `pip install numba`.",
            stacklevel=2,
        )
        return False
    return not numba.config.DISABLE_JIT


@contextlib.contextmanager
def fast_products(models: Sequence[nn.Module]) -> Iterator[None]:
    """In this block and thread, large CPU layers of `models` use the kernel wherever it is faster."""
    layers = {layer for model in models for layer in model.modules() if _suits(layer)}
    linear = kernel_module("linear") if layers else None
    swaps: list[_Swap] = []
    token = _active.set(linear is not None)
    try:
        with _lock:
            swaps.extend(swap for layer in layers if linear and (swap := _Swap.join(layer, linear)))
        yield
    finally:
        _active.reset(token)
        with _lock:
            for swap in swaps:
                swap.leave()


def _suits(layer: nn.Module) -> bool:
    if type(layer) not in (nn.Linear, Conv1D) or not isinstance(weight := layer._parameters.get("weight"), Tensor):
        return False
    device = getattr(getattr(layer, "_hf_hook", None), "execution_device", None)
    on_cpu = weight.is_cpu or (weight.is_meta and str(device) in ("cpu", "None"))  # offloaded weights wait on "meta"
    return on_cpu and weight.numel() >= _SMALLEST


class _Swap:
    """Stands in for one layer's `forward` until the last call that uses it has left."""

    def __init__(self, layer: nn.Module, name: str, linear: ModuleType) -> None:
        self._layer, self._name, self._linear = layer, name, linear
        self._previous = vars(layer).get(name)
        self._transposed = type(layer) is Conv1D
        self._offloaded = layer.weight.is_meta  # and so, if on disk, mapped afresh for each pass
        self._users = 0

    @classmethod
    def join(cls, layer: nn.Module, linear: ModuleType) -> "_Swap | None":
        # accelerate's hook takes `forward`, brings the weights in, and calls this.
        name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
        swap = vars(layer).get(name)
        if not isinstance(swap, cls):
            if swap is not None and getattr(swap, "__func__", None) is not type(layer).forward:
                return None  # someone else's replacement
            swap = vars(layer)[name] = cls(layer, name, linear)
        swap._users += 1
        return swap

    def leave(self) -> None:
        self._users -= 1
        if not self._users and vars(self._layer).get(self._name) is self:
            del vars(self._layer)[self._name]
            if self._previous is not None:
                vars(self._layer)[self._name] = self._previous

    def __reduce__(self) -> Any:
        """A copy of the model that is made during a call gets the layer's own method."""
        return functools.partial, (type(self._layer).forward, self._layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        layer = self._layer
        if not torch.compiler.is_compiling() and _active.get() and len(args) == 1 and not kwargs:
            inputs, weight, bias = args[0], layer._parameters["weight"], layer._parameters.get("bias")
            if self._takes(inputs, weight, bias):
                if self._offloaded:
                    self._linear.page_in(weight)
                return self._linear.product(inputs, weight, bias, self._transposed)
        return type(layer).forward(layer, *args, **kwargs)

    def _takes(self, inputs: Any, weight: Any, bias: Any) -> bool:
        """The kernel reads raw memory, so nothing is taken on trust. Whatever is odd gets torch's own error."""
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return False
        for tensor in (inputs, weight) if bias is None else (inputs, weight, bias):
            if not (type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == weight.dtype):
                return False
            if tensor.layout != torch.strided or tensor.is_nested:
                return False
        if weight.ndim != 2 or not weight.is_contiguous() or not inputs.ndim or not inputs.numel():
            return False
        depth, width = weight.shape if self._transposed else weight.shape[::-1]
        if inputs.shape[-1] != depth or not (bias is None or (bias.shape == (width,) and bias.is_contiguous())):
            return False
        return self._linear.is_faster(weight, self._transposed, inputs.numel() // depth)

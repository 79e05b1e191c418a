"""The few-row product on tensors, its plain reference, and the choice between them."""

import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor, nn

from . import emitter, products, threads
from .tiles import PANEL

_STORAGE = {torch.float32: emitter.FLOAT32, torch.bfloat16: emitter.BFLOAT16}
_STORAGE |= {torch.float16: emitter.FLOAT16} if emitter.CONVERTS_FLOAT16 else {}
_Job = ctypes.c_int64 * products.FIELDS
_FEW = 65  # tokens of a row
_PLAIN = (Tensor, nn.Parameter)  # quantised and sharded weights are subclasses


def reference(inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return torch.nn.functional.linear(inputs, weight.T if transposed else weight, bias)


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`reference`, for CPU tensors of one dtype with a contiguous weight and bias, summed in float32."""
    depth, width = weight.shape if transposed else weight.shape[::-1]
    inputs = inputs.contiguous()
    output = inputs.new_empty((*inputs.shape[:-1], width))
    count = torch.get_num_threads()
    addresses = (weight.data_ptr(), 0 if bias is None else bias.data_ptr(), 0, inputs.data_ptr(), output.data_ptr())
    threads.run(
        _worker(weight.dtype, transposed), _Job(0, *addresses, inputs.numel() // depth, width, depth, count), count
    )
    return output


def page_in(weight: Tensor) -> None:
    """Read one value a page. Prefetches do not map a page in, and slow `product` down severalfold until it is."""
    weight.view(-1)[:: mmap.PAGESIZE // weight.itemsize].sum()


def paths(layers: list[nn.Module]) -> dict[nn.Module, Any]:
    """The fast path of each of these `Linear` and `Conv1D` layers that the kernel takes."""
    found: dict[nn.Module, Any] = {}
    for layer in layers:
        weight, transposed = layer.weight, type(layer) is not nn.Linear
        if weight.dtype in _STORAGE and min(weight.shape) >= PANEL:
            _worker(weight.dtype, transposed)  # now, while a fault can still be survived
            found[layer] = functools.partial(_forward, weight.dtype, transposed, weight.is_meta)
    return found


def _forward(dtype: torch.dtype, transposed: bool, offloaded: bool, layer: nn.Module, args: Any, kwargs: Any) -> Any:
    weight, bias = layer._parameters["weight"], layer._parameters.get("bias")
    if len(args) != 1 or kwargs or not _takes(args[0], weight, bias, dtype, transposed):
        return None
    if offloaded:  # and so, if on disk, mapped afresh for each pass
        page_in(weight)
    return product(args[0], weight, bias, transposed)


def _takes(inputs: Any, weight: Any, bias: Any, dtype: torch.dtype, transposed: bool) -> bool:
    """The kernel reads raw memory, so nothing is taken on trust. Whatever is odd gets torch's own error."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    for tensor in (inputs, weight) if bias is None else (inputs, weight, bias):
        if not (type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype == dtype):
            return False
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
    if weight.ndim != 2 or not weight.is_contiguous() or not inputs.ndim or not inputs.numel():
        return False
    depth, width = weight.shape if transposed else weight.shape[::-1]
    if inputs.shape[-1] != depth or not (bias is None or (bias.shape == (width,) and bias.is_contiguous())):
        return False
    tokens = inputs.shape[-2] if inputs.ndim > 1 else 1
    return width >= PANEL and (tokens <= _FEW or not _torch_reads_prompts_faster(dtype, transposed))


def _torch_reads_prompts_faster(dtype: torch.dtype, transposed: bool) -> bool:
    return transposed or dtype == torch.float32 or (dtype == torch.bfloat16 and emitter.MULTIPLIES_PAIRS)


@functools.cache
def _worker(dtype: torch.dtype, transposed: bool) -> Any:
    storage = _STORAGE[dtype]
    if transposed:
        return products.multiples_worker(storage)
    return products.dots_worker(emitter.PAIRS if storage == emitter.BFLOAT16 and emitter.MULTIPLIES_PAIRS else storage)

"""The few-row product on tensors, its plain reference, and the choice between them."""

import ctypes
import functools
import mmap
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import emitter, products, threads
from .tiles import PANEL

Product = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]

_STORAGE = {torch.float32: emitter.FLOAT32, torch.bfloat16: emitter.BFLOAT16}
_STORAGE |= {torch.float16: emitter.FLOAT16} if emitter.CONVERTS_FLOAT16 else {}
_Job = ctypes.c_int64 * products.FIELDS
_FEW = 48  # rows
_lock = threading.Lock()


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


def is_faster(weight: Tensor, transposed: bool, rows: int) -> bool:
    """Whether `product` can take this weight, and measures faster than torch on this machine."""
    if weight.dtype not in _STORAGE or min(weight.shape) < PANEL:
        return False
    with _lock:
        return _wins(weight.dtype, transposed, 1 if rows == 1 else 5 if rows <= _FEW else 4 * _FEW)


@functools.cache
def _worker(dtype: torch.dtype, transposed: bool) -> Any:
    storage = _STORAGE[dtype]
    if transposed:
        return products.multiples_worker(storage)
    return products.dots_worker(emitter.PAIRS if storage == emitter.BFLOAT16 and emitter.MULTIPLIES_PAIRS else storage)


@functools.cache
def _wins(dtype: torch.dtype, transposed: bool, rows: int) -> bool:
    """Measured once a process, so that every call rounds alike."""
    # A few rows wait for memory, so their weights must not fit in a cache.
    shape = (1, 512, 2048) if rows > _FEW else (48 // dtype.itemsize, 1024, 2048)
    weights = torch.full(shape, 0.01, dtype=dtype, device="cpu")
    inputs = torch.ones((rows, shape[1 if transposed else 2]), dtype=dtype, device="cpu")
    best = {product: float("inf"), reference: float("inf")}
    for attempt in range(4):
        for function in best:
            began = time.perf_counter()
            for weight in weights:
                function(inputs, weight, None, transposed)
            best[function] = min(best[function], time.perf_counter() - began)
        if attempt and best[reference] > 2 * best[product]:
            break
    # A near tie goes to the side whose results do not depend on the number of rows.
    return best[product] < 1.15 * best[reference]

"""Matrix products on tensors, their plain reference, and the fast path of `Linear` and `Conv1D`."""

import mmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import compat
from . import threads
from .tensors import NUMBERS, address, is_dense, is_inference, is_long_prompt, is_plain, leaves_to_torch
from .workers import emitter, jobs
from .workers.few_rows import dots_worker, multiples_worker
from .workers.four_bits import four_bit_worker
from .workers.many_rows import DEPTH_UNIT, many_rows_worker
from .workers.nibbles import sections
from .workers.panels import STRIP
from .workers.tiles import PANEL

PACKED = torch.uint8  # the dtype of 4-bit weights
STORAGE = NUMBERS | {torch.int8: emitter.INT8, PACKED: emitter.INT4}


class Matrix(NamedTuple):
    """Contiguous CPU tensors."""

    weight: Tensor  # [width, depth], or [depth, width] if transposed; 4-bit weights are one run of bytes
    bias: Tensor | None = None
    scale: Tensor | None = None  # [width] float32, for weights of 8 or 4 bits
    transposed: bool = False

    @property
    def width(self) -> int:
        return self.weight.shape[1 if self.transposed else 0] if self.scale is None else len(self.scale)

    def fields(self) -> tuple[int, int, int, int]:
        """As `jobs.MATRIX`."""
        return self.weight.data_ptr(), address(self.bias), address(self.scale), self.width


def stored_shape(dtype: torch.dtype, width: int, depth: int) -> tuple[int, ...]:
    return (sections(width, depth)[-1],) if dtype == PACKED else (width, depth)


def reference(inputs: Tensor, matrix: Matrix) -> Tensor:
    """In float64. That for 4-bit weights is in int4.py."""
    weight = matrix.weight.double()
    output = inputs.double() @ (weight if matrix.transposed else weight.T)
    output = output if matrix.scale is None else output * matrix.scale
    return output if matrix.bias is None else output + matrix.bias


def product(inputs: Tensor, matrix: Matrix, *, is_prompt: bool = False) -> Tensor:
    """`reference`, summed in float32. The matrix is at least `PANEL` wide."""
    depth, width, dtype = inputs.shape[-1], matrix.width, matrix.weight.dtype
    inputs = inputs.contiguous()
    output = inputs.new_empty((*inputs.shape[:-1], width))
    matrices = np.array([matrix.fields()], jobs.MATRIX)
    job = jobs.record(
        jobs.PRODUCT,
        matrices=matrices.ctypes.data,
        count=1,
        storage=STORAGE[dtype],
        numbers=NUMBERS[inputs.dtype],
        inputs=inputs.data_ptr(),
        output=output.data_ptr(),
        rows=inputs.numel() // depth,
        width=width,
        depth=depth,
    )
    if matrix.transposed:
        threads.run(multiples_worker(STORAGE[dtype]), job)
    else:
        threads.run(worker_for(dtype, is_prompt and depth % DEPTH_UNIT == 0 and width >= STRIP), job)
    return output


def worker_for(dtype: torch.dtype, is_prompt: bool) -> Any:
    """For weights of `dtype` that are not transposed."""
    if dtype == PACKED:
        return four_bit_worker()
    if is_prompt:
        return many_rows_worker()
    return dots_worker(emitter.PAIRS if dtype == torch.bfloat16 and emitter.MULTIPLIES_PAIRS else STORAGE[dtype])


def page_in(weight: Tensor) -> None:
    """Read one value a page. Prefetches do not map a page in, and slow `product` down severalfold until it is."""
    weight.view(-1)[:: mmap.PAGESIZE // weight.itemsize].sum()


class FastProduct:
    """The fast path of one `Linear` or `Conv1D`. Whatever is odd gets torch's own result or error."""

    def __init__(self, layer: Any) -> None:
        self._dtype, self._transposed = layer.weight.dtype, type(layer) is not nn.Linear
        self._offloaded = layer.weight.is_meta  # and so, if on disk, mapped afresh for each pass
        # Compile now, while a fault can still be survived.
        if self._transposed:
            multiples_worker(STORAGE[self._dtype])
        else:
            worker_for(self._dtype, is_prompt=False)
            worker_for(self._dtype, is_prompt=True)

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        own = compat.weights_by_name(layer)
        matrix = Matrix(own.get("weight"), own.get("bias"), None, self._transposed)
        if len(args) != 1 or kwargs or not is_inference() or not self._takes(args[0], matrix):
            return None
        tokens = args[0].shape[-2] if args[0].ndim > 1 else 1
        is_prompt = is_long_prompt(tokens)
        if leaves_to_torch(self._dtype, tokens) or (is_prompt and self._transposed and self._is_native()):
            return None
        if self._offloaded:
            page_in(matrix.weight)
        return product(args[0], matrix, is_prompt=is_prompt)

    def _takes(self, inputs: Any, matrix: Matrix) -> bool:
        dtype, weight = self._dtype, matrix.weight
        if not is_plain(inputs, dtype) or not inputs.ndim or not inputs.numel():
            return False
        if not is_plain(weight, dtype) or weight.ndim != 2 or not weight.is_contiguous() or matrix.width < PANEL:
            return False
        if inputs.shape[-1] != weight.shape[0 if self._transposed else 1]:
            return False
        return matrix.bias is None or is_dense(matrix.bias, dtype, (matrix.width,))

    def _is_native(self) -> bool:
        """Whether the CPU multiplies this dtype itself. torch then beats the few-row worker on many rows."""
        return self._dtype == torch.float32 or (self._dtype == torch.bfloat16 and emitter.MULTIPLIES_PAIRS)

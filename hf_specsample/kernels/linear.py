"""Matrix products on tensors, and their plain reference."""

import mmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import threads
from .tensors import NUMBERS, address
from .workers import emitter, jobs
from .workers.few_rows import dots_worker, multiples_worker
from .workers.four_bits import four_bit_worker
from .workers.many_rows import DEPTH_UNIT, many_rows_worker
from .workers.nibbles import sections
from .workers.panels import STRIP

PACKED = torch.uint8  # the dtype of 4-bit weights
STORAGE = NUMBERS | {torch.int8: emitter.INT8, PACKED: emitter.INT4}


class Matrix(NamedTuple):
    """Contiguous CPU tensors. A stack of experts' matrices has one more axis in front, in `weight` and `scale`."""

    weight: Tensor  # [width, depth], or [depth, width] if transposed; 4-bit weights are one run of bytes
    bias: Tensor | None = None
    scale: Tensor | None = None  # [width] float32, for weights of 8 or 4 bits
    transposed: bool = False

    @property
    def width(self) -> int:
        return self.weight.shape[-1 if self.transposed else -2] if self.scale is None else self.scale.shape[-1]

    def fields(self) -> tuple[int, int, int, int]:
        """As `jobs.MATRIX`."""
        return self.weight.data_ptr(), address(self.bias), address(self.scale), self.width

    def records(self) -> np.ndarray:
        """One for each matrix of a stack."""
        if self.weight.ndim < (2 if self.weight.dtype == PACKED else 3):
            return np.array([self.fields()], jobs.MATRIX)
        records, numbers = np.array([self.fields()], jobs.MATRIX).repeat(len(self.weight)), np.arange(len(self.weight))
        records["weight"] += numbers * self.weight.stride(0) * self.weight.itemsize
        records["scale"] += 0 if self.scale is None else numbers * self.scale.stride(0) * self.scale.itemsize
        return records

    def of_expert(self, index: int) -> "Matrix":
        return Matrix(self.weight[index], None, None if self.scale is None else self.scale[index])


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
    matrices = matrix.records()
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

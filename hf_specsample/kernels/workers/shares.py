"""What the products have in common: a job's matrices cut into shares of lines, and the last step of an output."""

from typing import Any

from .compiling import helper
from .emitter import FLOAT32, ITEM_BYTES
from .intrinsics import parts, record_at
from .jobs import MATRIX
from .vectors import load, store

MATRIX_BYTES = MATRIX.itemsize


@helper
def count_shares(job: Any, lines: int) -> int:
    count = 0
    for index in range(job.count):
        count += parts(record_at(MATRIX, job.matrices + index * MATRIX_BYTES).width, lines)
    return count


@helper
def find_share(job: Any, lines: int, share: int) -> tuple[int, int, int]:
    """The address of a share's matrix, its first line there, and the address of the matrix's first output."""
    address, output = job.matrices, job.output
    while True:
        matrix = record_at(MATRIX, address)
        count = parts(matrix.width, lines)
        if share < count:
            return address, share * lines, output
        share -= count
        address += MATRIX_BYTES
        output += matrix.width * ITEM_BYTES[job.numbers]


@helper
def finish(job: Any, matrix: Any, sums: Any, output: int, row: int, line: int) -> None:
    """Write the outputs of a vector of lines."""
    if matrix.scale:
        sums = sums * load(FLOAT32, matrix.scale, line)
    if matrix.bias:
        sums = sums + load(job.numbers, matrix.bias, line)
    store(job.numbers, output, row * job.width + line, sums)

"""Workers that multiply a few input rows by a weight, reading it once and in place.

Each output's sum is taken in one fixed order, whatever the number of rows or threads. So a token gets the same
bits from these whether it is scored alone or in a block.
"""

import functools
from typing import Any

import numba
import numpy as np

from .compiling import WORKER, compiled
from .emitter import BFLOAT16, FLOAT32, INT8, ITEM_BYTES, LANES, LINE, PAIRS
from .intrinsics import as_pointer, read, sum_lanes, take_ticket, write
from .tiles import DEPTH, GROUP, PANEL, STEP, STREAMS, VECTOR_BYTES, add_dots, add_multiples

# A job is these integers: a counter that starts at 0, five addresses (0 for no bias or scale), then sizes.
# The input is [rows, depth] and the output [rows, width]. With int8 weights all else is float32.
TICKET, WEIGHT, BIAS, SCALE, INPUT, OUTPUT, ROWS, WIDTH, DEPTH_OF_SUM, THREADS, FIELDS = range(11)

_BLOCK = 8 * GROUP  # input rows that stay in the second-level cache together
_SPAN_BYTES = 2048  # of each input row, that stay in the first-level cache together
_SHARE_BYTES = 1 << 18  # of weights, for one ticket


@numba.njit(inline="always")
def _aligned(scratch: Any) -> Any:
    return (np.int64(scratch.ctypes.data) + LINE - 1) // LINE * LINE


@numba.njit(inline="always")
def _pack(storage: int, plain: int, source: int, depth: int, rows: int, packed: int) -> None:
    """One group's inputs as [steps, rows, STEP], in the order in which `add_dots` takes the weights."""
    for row in range(rows):
        for step in range(depth // STEP):
            start = source + (row * depth + step * STEP) * ITEM_BYTES[plain]
            home = packed + (step * rows + row) * STEP * (2 if storage == PAIRS else 4)
            if storage == PAIRS:
                for index in range(STEP // 2):  # two at a time, bit for bit
                    write(FLOAT32, home, index, read(FLOAT32, start, index))
            elif storage == BFLOAT16:
                for vector in range(STEP // LANES):
                    for lane in range(LANES):
                        value = read(plain, start, vector // 2 * 2 * LANES + 2 * lane + vector % 2)
                        write(FLOAT32, home, vector * LANES + lane, value)
            else:
                for index in range(STEP):
                    write(FLOAT32, home, index, read(plain, start, index))


@numba.njit(inline="always")
def _finish(storage: int, plain: int, job: Any, sums: int, first_row: int, rows: int, first_line: int) -> None:
    depth, width, weight, inputs = job[DEPTH_OF_SUM], job[WIDTH], job[WEIGHT], job[INPUT]
    scale, bias, output = job[SCALE], job[BIAS], job[OUTPUT]
    for row in range(first_row, first_row + rows):
        for line in range(first_line, first_line + PANEL):
            total = sum_lanes(sums + ((line - first_line) * rows + row - first_row) * VECTOR_BYTES)
            for index in range(depth // STEP * STEP, depth):
                total += read(storage, weight, line * depth + index) * read(plain, inputs, row * depth + index)
            if scale:
                total *= read(FLOAT32, scale, line)
            if bias:
                total += read(plain, bias, line)
            write(plain, output, row * width + line, total)


@functools.cache
def dots_worker(storage: int) -> Any:
    """For a weight stored as [width, depth], as `Linear` does; `width` is at least `PANEL`."""
    plain = FLOAT32 if storage == INT8 else storage  # how inputs, biases and outputs are stored
    item, plain_item, packed_item = ITEM_BYTES[storage], ITEM_BYTES[plain], 2 if storage == PAIRS else 4
    span = _SPAN_BYTES // (STEP * packed_item)

    def dots(address: int) -> None:
        job = numba.carray(as_pointer(address), FIELDS, np.int64).copy()  # away from the counter's cache line
        rows, width, depth, weight = job[ROWS], job[WIDTH], job[DEPTH_OF_SUM], job[WEIGHT]
        steps, stride, panels = depth // STEP, depth * item, (width + PANEL - 1) // PANEL
        share = max(min(_SHARE_BYTES // (PANEL * stride), panels // (4 * job[THREADS])), 1)
        shares = (panels + share - 1) // share
        sums_bytes, row_bytes = PANEL * GROUP * VECTOR_BYTES, steps * STEP * packed_item
        scratch = np.empty(sums_bytes + min(rows, _BLOCK) * row_bytes + LINE, np.uint8)
        sums = _aligned(scratch)
        packed = sums + sums_bytes
        packed_block, ticket = -1, take_ticket(address)
        while ticket // shares * _BLOCK < rows:
            following = take_ticket(address)  # early, to know what to prefetch
            block = ticket // shares * _BLOCK
            count = min(rows - block, _BLOCK)
            groups = (count + GROUP - 1) // GROUP
            size = (count + groups - 1) // groups
            if block != packed_block:
                packed_block = block
                for row in range(0, count, size):
                    source = job[INPUT] + (block + row) * depth * plain_item
                    _pack(storage, plain, source, depth, min(size, count - row), packed + row * row_bytes)
            first, pace = ticket % shares * share, (LINE + groups - 1) // groups
            for panel in range(first, min(first + share, panels)):
                line = min(panel * PANEL, width - PANEL)  # the last panel overlaps the one before
                ahead = (
                    weight + (panel + 1 if panel + 1 < first + share else following % shares * share) * PANEL * stride
                )
                for row in range(0, count, size):
                    height = min(size, count - row)
                    for index in range(PANEL * height * LANES):
                        write(FLOAT32, sums, index, np.float32(0))
                    for step in range(0, steps, span):
                        taken = min(span, steps - step)
                        source = weight + line * stride + step * STEP * item
                        inputs = packed + row * row_bytes + step * height * STEP * packed_item
                        add_dots(storage, height, (source, stride, taken), inputs, sums, (ahead, pace))
                        ahead += PANEL * taken * STEP * item // LINE * pace // STREAMS
                    _finish(storage, plain, job, sums, block + row, height, line)
            ticket = following
        scratch[0] = 0  # Numba frees an array after its last use, which an address does not count as

    return compiled(dots, WORKER, variant=storage)


@functools.cache
def multiples_worker(storage: int) -> Any:
    """For a weight stored as [depth, width], as `Conv1D` does."""
    item = ITEM_BYTES[storage]

    def multiples(address: int) -> None:
        job = numba.carray(as_pointer(address), FIELDS, np.int64).copy()
        rows, width, depth, weight, inputs = job[ROWS], job[WIDTH], job[DEPTH_OF_SUM], job[WEIGHT], job[INPUT]
        most = min(rows, _BLOCK)
        # As wide as the threads and the first-level cache allow: long runs of a weight row stream best.
        parts = (width * most // 8192 // job[THREADS] + 1) * job[THREADS]
        strip = (width + parts * LANES - 1) // (parts * LANES) * LANES
        sums, factors = np.empty((most, strip + LANES), np.float32), np.empty((most, DEPTH), np.float32)
        home = (np.int64(sums.ctypes.data), np.int64(sums.strides[0]))
        while True:
            ticket = take_ticket(address)
            block = ticket // parts * _BLOCK
            if block >= rows:
                break
            count, first = min(rows - block, _BLOCK), ticket % parts * strip
            columns = max(min(strip, width - first), 0)
            sums[:] = 0
            for line in range(0, depth, DEPTH):
                lines, source = min(DEPTH, depth - line), weight + (line * width + first) * item
                for row in range(count):
                    for index in range(lines):
                        factors[row, index] = read(storage, inputs, (block + row) * depth + line + index)
                vectors = columns // LANES if lines == DEPTH else 0
                add_multiples(storage, count, (source, width * item, vectors), np.int64(factors.ctypes.data), home)
                for column in range(vectors * LANES, columns):
                    for row in range(count):
                        for index in range(lines):
                            sums[row, column] += factors[row, index] * read(storage, source, index * width + column)
            for row in range(count):
                for column in range(columns):
                    bias = read(storage, job[BIAS], first + column) if job[BIAS] else np.float32(0)
                    write(storage, job[OUTPUT], (block + row) * width + first + column, sums[row, column] + bias)

    return compiled(multiples, WORKER, variant=storage)

"""Workers that multiply a few input rows by weights, reading them once and in place.

Each output's sum is taken in one fixed order, whatever the number of rows or threads. So a token gets the same
bits from these whether it is scored alone or in a block.
"""

import functools
import mmap
from typing import Any

import numpy as np

from .compiling import compiled
from .emitter import FLOAT32, ITEM_BYTES, LANES, LINE, PAIRS, VECTOR_BYTES
from .intrinsics import allocate, even_part, keep_alive, parts, read, record_at, take_ticket, touch_pages, write
from .jobs import MATRIX, PRODUCT
from .shares import count_shares, find_share, finish
from .tiles import DEPTH, GROUP, PANEL, STEP, STREAMS, add_dots, add_multiples, pack_step, sum_each
from .vectors import spread, store

_BLOCK = 48  # most input rows that share one pass over the weights
_BLOCK_BYTES = 5 << 17  # of their inputs, which stay in the second-level cache
_SPAN_BYTES = 3 << 12  # of a group's inputs, that stay in the first-level cache as the weights pass through it
_SHARE_BYTES = 1 << 20  # of weights, for one ticket
_SHARES_A_THREAD = 4  # at least, so that threads finish together
_STRIP_SUMS = 8192  # that stay in the first-level cache together
_SUMS_BYTES = PANEL * GROUP * VECTOR_BYTES


@functools.cache
def dots_worker(storage: int) -> Any:
    """For weights stored as [width, depth], as `Linear` does. Each matrix has at least `PANEL` lines."""
    item = ITEM_BYTES[storage]
    step_bytes = STEP * (2 if storage == PAIRS else 4)  # of packed inputs

    def dots(address: int) -> None:
        job = record_at(PRODUCT, address)
        depth, numbers = job.depth, job.numbers
        steps, stride, input_item = depth // STEP, depth * item, ITEM_BYTES[numbers]
        row_bytes = steps * step_bytes
        block = even_part(job.rows, min(max(_BLOCK_BYTES // max(row_bytes, 1), GROUP), _BLOCK))
        share = min(_SHARE_BYTES // stride, job.width // (_SHARES_A_THREAD * job.threads))
        share = max(share // PANEL, 1) * PANEL
        shares = count_shares(job, share)
        scratch, sums = allocate(_SUMS_BYTES + block * row_bytes)
        packed, packed_block = sums + _SUMS_BYTES, -1

        ticket = take_ticket(address)
        while ticket // shares * block < job.rows:
            following = take_ticket(address)  # early, to know what to prefetch
            first_row = ticket // shares * block
            rows = min(job.rows - first_row, block)
            group = even_part(rows, GROUP)
            span = even_part(max(steps, 1), _SPAN_BYTES // (group * step_bytes))
            inputs = job.inputs + first_row * depth * input_item
            if first_row != packed_block:  # each group as [steps, rows, STEP]
                packed_block = first_row
                for row in range(rows):
                    leader = row // group * group
                    home = packed + leader * row_bytes + (row - leader) * step_bytes
                    pitch = min(group, rows - leader) * step_bytes
                    for step in range(steps):
                        source = inputs + (row * depth + step * STEP) * input_item
                        pack_step(storage, numbers, source, home + step * pitch)

            own, first, output = find_share(job, share, ticket % shares)
            other, next_first, _ = find_share(job, share, following % shares)
            matrix, next_matrix = record_at(MATRIX, own), record_at(MATRIX, other)
            end, pace = min(first + share, matrix.width), parts(LINE, parts(rows, group))
            for start in range(first, end, PANEL):
                line = min(start, matrix.width - PANEL)  # the last panel overlaps the one before
                weights = matrix.weight + line * stride
                ahead = weights + PANEL * stride if start + PANEL < end else next_matrix.weight + next_first * stride
                touch_pages(ahead, mmap.PAGESIZE, PANEL * stride // mmap.PAGESIZE)
                for row in range(0, rows, group):
                    height = min(group, rows - row)
                    for cell in range(PANEL * height):
                        store(FLOAT32, sums, cell * LANES, spread(0))
                    for step in range(0, steps, span):
                        taken = min(span, steps - step)
                        source = weights + step * STEP * item
                        factors = packed + row * row_bytes + step * height * step_bytes
                        add_dots(storage, height, (source, stride, taken), factors, sums, (ahead, pace))
                        ahead += PANEL * taken * STEP * item // LINE * pace // STREAMS
                    for index in range(steps * STEP, depth):  # what is short of a step joins each first lane
                        for cell in range(PANEL * height):
                            weight = read(storage, weights, cell // height * depth + index)
                            factor = read(numbers, inputs, (row + cell % height) * depth + index)
                            write(FLOAT32, sums, cell * LANES, read(FLOAT32, sums, cell * LANES) + weight * factor)
                    for member in range(height):
                        for offset in range(0, PANEL, LANES):
                            total = sum_each(sums + (offset * height + member) * VECTOR_BYTES, height * VECTOR_BYTES)
                            finish(job, matrix, total, output, first_row + row + member, line + offset)
            ticket = following
        keep_alive(scratch)

    return compiled(dots, storage)


@functools.cache
def multiples_worker(storage: int) -> Any:
    """For one weight stored as [depth, width], as `Conv1D` does."""
    item = ITEM_BYTES[storage]

    def multiples(address: int) -> None:
        job = record_at(PRODUCT, address)
        matrix = record_at(MATRIX, job.matrices)
        rows, width, depth, inputs = job.rows, job.width, job.depth, job.inputs
        most = min(rows, _BLOCK)
        # As wide as the threads and the first-level cache allow: long runs of a weight row stream best.
        strips = (width * most // _STRIP_SUMS // job.threads + 1) * job.threads
        strip = parts(width, strips * LANES) * LANES
        sums, factors = np.empty((most, strip + LANES), np.float32), np.empty((most, DEPTH), np.float32)
        home = (np.int64(sums.ctypes.data), np.int64(sums.strides[0]))
        while True:
            ticket = take_ticket(address)
            block = ticket // strips * _BLOCK
            if block >= rows:
                break
            count, first = min(rows - block, _BLOCK), ticket % strips * strip
            columns = max(min(strip, width - first), 0)
            sums[:] = 0
            for line in range(0, depth, DEPTH):
                lines, source = min(DEPTH, depth - line), matrix.weight + (line * width + first) * item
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
                    bias = read(storage, matrix.bias, first + column) if matrix.bias else np.float32(0)
                    write(storage, job.output, (block + row) * width + first + column, sums[row, column] + bias)

    return compiled(multiples, storage)

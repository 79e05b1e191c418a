"""The worker that multiplies a prompt's rows by weights. Its sums, too, do not depend on the rows or threads.

The rows are turned into panels, and not the weights: these are far more, and stream from memory best as they lie.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiling import compiled, helper
from .emitter import BFLOAT16, FLOAT32, I16, I64, INT8, INTS, ITEM_BYTES, LANES, LINE, NUMBERS, VECTOR_BYTES, Emitter
from .intrinsics import INT, allocate, even_part, keep_alive, operation, parts, record_at, take_ticket
from .jobs import MATRIX, PRODUCT
from .panels import FETCHED_A_STEP, MODES, STEP_BYTES, STRIP, TILE_ROWS, add_whole_tile, fill_panel, takes_pairs
from .shares import count_shares, find_share, finish
from .vectors import load

DEPTH_UNIT = 64  # the depth is a multiple of this, and each matrix has at least `STRIP` lines

# A ticket is a block of rows by a share of lines, taken a slab of steps at a time. Its panels and sums stay in the
# second-level cache.
_BLOCK, _SHARE = 128, 384
_SLAB = 1024 if LANES == 16 else 512  # CPUs with AVX-512 have a megabyte of that cache
_SHARES_A_THREAD = 4  # at least, so that threads finish together
_PANEL_BYTES = _SLAB * STEP_BYTES
# A spare cache line after each line keeps those of a tile out of one cache set.
_LINE_STRIDE, _SUMS_STRIDE = 4 * _SLAB + LINE, 4 * _BLOCK + LINE
_COPY_BYTES, _SUMS_BYTES = TILE_ROWS * _LINE_STRIDE, _SHARE * _SUMS_STRIDE


@functools.cache
def many_rows_worker() -> Any:
    return compiled(_many_rows)


def _many_rows(address: int) -> None:
    job = record_at(PRODUCT, address)
    block = parts(even_part(job.rows, _BLOCK), STRIP) * STRIP
    blocks = parts(job.rows, block)
    share = even_part(job.width, min(parts(job.width * blocks, _SHARES_A_THREAD * job.threads), _SHARE))
    share = parts(max(share, STRIP), TILE_ROWS) * TILE_ROWS
    shares = count_shares(job, share)
    scratch, copy = allocate(_COPY_BYTES + _SUMS_BYTES + block // STRIP * _PANEL_BYTES)
    sums = copy + _COPY_BYTES
    panels = sums + _SUMS_BYTES
    pairs = takes_pairs(job.numbers)
    slab, item, input_item = _SLAB << pairs, ITEM_BYTES[job.storage], ITEM_BYTES[job.numbers]
    stride, input_stride = job.depth * item, job.depth * input_item

    while True:
        ticket = take_ticket(address)
        if ticket >= blocks * shares:
            break
        first_row = ticket % blocks * block  # a share's blocks follow each other, while its weights are in a cache
        rows = min(job.rows - first_row, block)
        own, first, output = find_share(job, share, ticket // blocks)
        matrix = record_at(MATRIX, own)
        end = min(first + share, matrix.width)
        first = min(first, end - STRIP)  # a short last share overlaps the one before
        for start in range(0, job.depth, slab):
            depth = min(slab, job.depth - start)
            for row in range(0, rows, STRIP):
                inputs = (job.inputs + (first_row + row) * input_stride + start * input_item, input_stride, rows - row)
                fill_panel(job.numbers, pairs, inputs, depth, panels + row // STRIP * _PANEL_BYTES, 0)
            for line in range(first, end, TILE_ROWS):
                weights = matrix.weight + line * stride + start * item
                _copy_lines(job.storage, pairs, (weights, stride, end - line), depth, copy)
                next_slab = matrix.weight + first * stride + (start + slab) * item
                ahead = weights + TILE_ROWS * stride if line + TILE_ROWS < end else next_slab
                home = (sums + (line - first) * _SUMS_STRIDE, start)
                _multiply(pairs, copy, (panels, depth >> pairs, rows), home, (ahead, stride, depth * item))
        _write_out(job, matrix, sums, panels, output, (first_row, rows), (first, end))
    keep_alive(scratch)


@helper
def _copy_lines(storage: int, pairs: int, lines: tuple[int, int, int], depth: int, home: int) -> None:
    """`lines` is (address, bytes a line, count). The last line is repeated up to `TILE_ROWS`."""
    address, stride, count = lines
    for line in range(TILE_ROWS):
        _copy_line(storage, pairs, address + min(line, count - 1) * stride, depth, home + line * _LINE_STRIDE)


@operation(types.void, INT, INT, INT, INT, INT)
def _copy_line(emit: Emitter, storage: ir.Value, pairs: ir.Value, source: ir.Value, depth: ir.Value, home: Any) -> None:
    """As a word for each step: a float32, or a pair of bfloat16 numbers."""

    def case(paired: int, known: int) -> None:
        numbers = LANES << paired
        with cgutils.for_range(emit.builder, emit.builder.udiv(depth, I64(numbers))) as vector:
            stored = emit.at(emit.pointer(source), vector.index, numbers * ITEM_BYTES[known])
            words = _pairs(emit, known, stored) if paired else emit.widen(known, stored)
            emit.store(words, emit.at(emit.pointer(home), vector.index, VECTOR_BYTES))

    def mode(paired: int) -> None:
        emit.choose(storage, (BFLOAT16, INT8) if paired else (*NUMBERS, INT8), functools.partial(case, paired))

    emit.choose(pairs, MODES, mode)


def _pairs(emit: Emitter, storage: int, stored: ir.Value) -> ir.Value:
    """An int8 is a bfloat16 exactly: the high half of its float32."""
    if storage == BFLOAT16:
        return emit.load(stored, INTS)
    floats = [emit.widen(INT8, emit.at(stored, start)) for start in (0, LANES)]
    low, high = (emit.builder.bitcast(vector, ir.VectorType(I16, 2 * LANES)) for vector in floats)
    return emit.shuffle(low, high, range(1, 4 * LANES, 2))


@helper
def _multiply(pairs: int, lines: int, panels: tuple[int, int, int], sums: tuple[int, int], ahead: Any) -> None:
    """`TILE_ROWS` lines by `panels`, (address, steps, rows). `ahead` has the next lines, which the tiles prefetch."""
    address, steps, rows = panels
    ahead_address, stride, line_bytes = ahead
    fetched = 0
    for row in range(0, rows, STRIP):
        panel = (address + row // STRIP * _PANEL_BYTES, steps)
        fetch = (ahead_address + fetched * stride, stride, line_bytes) if fetched < TILE_ROWS else (lines, 0, 0)
        vectors = parts(min(rows - row, STRIP), LANES)
        add_whole_tile(pairs, vectors, (lines, _LINE_STRIDE), panel, (sums[0] + 4 * row, _SUMS_STRIDE, sums[1]), fetch)
        fetched += steps * FETCHED_A_STEP // line_bytes


@helper
def _write_out(job: Any, matrix: Any, sums: int, panel: int, output: int, block: Any, share: tuple[int, int]) -> None:
    """The sums are [lines, rows], and are turned back through `panel`."""
    (first_row, rows), (first, end) = block, share
    for start in range(first, end, STRIP):
        line = min(start, end - STRIP)  # the last strip overlaps the one before
        fill_panel(FLOAT32, 0, (sums + (line - first) * _SUMS_STRIDE, _SUMS_STRIDE, STRIP), max(rows, LANES), panel, 0)
        for row in range(rows):
            for offset in range(0, STRIP, LANES):
                total = load(FLOAT32, panel + row * STEP_BYTES, offset)
                finish(job, matrix, total, output, first_row + row, line + offset)

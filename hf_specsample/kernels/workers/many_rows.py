"""The worker that multiplies a prompt's rows by weights. Its sums, too, do not depend on the rows or threads."""

import functools
from typing import Any

from .compiling import compiled, helper
from .emitter import BFLOAT16, FLOAT32, ITEM_BYTES, LANES, LINE, MULTIPLIES_PAIRS
from .intrinsics import allocate, even_part, keep_alive, parts, prefetch, record_at, take_ticket
from .jobs import MATRIX, PRODUCT
from .panels import STEP_BYTES, STRIP, fill_panel, multiply_panel
from .shares import count_shares, find_share, finish
from .vectors import load, store

DEPTH_UNIT = 64  # the depth is a multiple of this, and each matrix has at least `STRIP` lines

# A ticket is a block of rows by a share of lines, taken a slab of the depth at a time. All three stay in the
# second-level cache.
_BLOCK, _SHARE, _SLAB = 288, 384, 128
_SHARES_A_THREAD = 4  # at least, so that threads finish together
_ROWS_AHEAD = 4
# A spare cache line after each row keeps the rows of a tile out of one cache set.
_INPUT_STRIDE, _SUMS_STRIDE = 4 * _SLAB + LINE, 4 * _SHARE + LINE


@functools.cache
def many_rows_worker() -> Any:
    return compiled(_many_rows)


def _many_rows(address: int) -> None:
    job = record_at(PRODUCT, address)
    block = even_part(job.rows, _BLOCK)
    blocks = parts(job.rows, block)
    share = even_part(job.width, min(parts(job.width * blocks, _SHARES_A_THREAD * job.threads), _SHARE))
    share = parts(share, STRIP) * STRIP
    shares = count_shares(job, share)
    scratch, panel = allocate(_SLAB * STEP_BYTES + block * (_INPUT_STRIDE + _SUMS_STRIDE))
    inputs = panel + _SLAB * STEP_BYTES
    sums = inputs + block * _INPUT_STRIDE
    pairs = int(MULTIPLIES_PAIRS and job.numbers == BFLOAT16)
    item = ITEM_BYTES[job.storage]
    stride = job.depth * item

    while True:
        ticket = take_ticket(address)
        if ticket >= blocks * shares:
            break
        first_row = ticket // shares * block
        rows = min(job.rows - first_row, block)
        own, first, output = find_share(job, share, ticket % shares)
        matrix = record_at(MATRIX, own)
        lines = min(share, matrix.width - first)
        last_strip = matrix.width - STRIP  # it overlaps the one before
        for start in range(0, job.depth, _SLAB):
            depth = min(_SLAB, job.depth - start)
            _copy_inputs(job, pairs, first_row * job.depth + start, rows, depth, inputs)
            for strip in range(0, lines, STRIP):
                weights = matrix.weight + min(first + strip, last_strip) * stride + start * item
                next_slab = matrix.weight + first * stride + (start + _SLAB) * item
                ahead = weights + STRIP * stride if strip + STRIP < lines else next_slab
                fill_panel(job.storage, pairs, (weights, stride, STRIP), depth, panel, 0)
                multiply_panel(
                    pairs,
                    (inputs, _INPUT_STRIDE, rows),
                    (panel, depth >> pairs),
                    (sums + 4 * strip, _SUMS_STRIDE, start),
                    (ahead, stride, _SLAB * item),
                )
        for row in range(rows):
            for strip in range(0, lines, STRIP):
                for offset in range(0, STRIP, LANES):
                    total = load(FLOAT32, sums + row * _SUMS_STRIDE, strip + offset)
                    finish(job, matrix, total, output, first_row + row, min(first + strip, last_strip) + offset)
    keep_alive(scratch)


@helper
def _copy_inputs(job: Any, pairs: int, first: int, rows: int, depth: int, home: int) -> None:
    """Widened to float32. Pairs are copied as they are, two to a word."""
    item = ITEM_BYTES[job.numbers]
    storage, stride = FLOAT32 if pairs else job.numbers, job.depth * item
    for row in range(rows):
        source = job.inputs + first * item + row * stride
        for offset in range(0, depth * item, LINE):
            prefetch(source + _ROWS_AHEAD * stride + offset)
        for index in range(0, depth >> pairs, LANES):
            store(FLOAT32, home + row * _INPUT_STRIDE, index, load(storage, source, index))

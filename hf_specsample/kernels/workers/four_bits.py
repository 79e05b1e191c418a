"""The workers that round a matrix to 4 bits, and that multiply a few input rows by such matrices."""

import functools
from typing import Any

import numpy as np

from .compiling import compiled, helper
from .emitter import FLOAT32, ITEM_BYTES, LANES, VECTOR_BYTES
from .intrinsics import allocate, keep_alive, parts, record_at, take_ticket, write, write_byte
from .jobs import MATRIX, PRODUCT, ROUNDING
from .nibbles import GROUP, GROUP_BYTES, INPUT_BYTES, MOST_ROWS, multiply_tile, round_inputs, round_weights, sections
from .shares import count_shares, find_share, finish
from .vectors import load

_LARGEST_SCALE = 255
_SHARE_BYTES = 1 << 16  # of codes, for one ticket


@functools.cache
def rounding_worker() -> Any:
    return compiled(_round)


@functools.cache
def four_bit_worker() -> Any:
    """Each matrix has at least `LANES` lines, and the depth is a multiple of `GROUP`."""
    return compiled(_multiply)


@helper
def _first_line(tile: int, width: int) -> int:
    return min(tile * LANES, width - LANES)  # the last tile overlaps the one before


@helper
def _tile_at(matrix: Any, depth: int, tile: int) -> tuple[int, int]:
    """The addresses of its codes and scales."""
    earlier = tile * (depth // GROUP)
    return matrix.weight + earlier * GROUP_BYTES, matrix.weight + sections(matrix.width, depth)[0] + earlier * LANES


def _round(address: int) -> None:
    job = record_at(ROUNDING, address)
    matrix, groups, item = job.matrix, job.depth // GROUP, ITEM_BYTES[job.numbers]
    exact = np.empty(groups, np.float32)
    while True:
        tile = take_ticket(address)
        if tile >= parts(matrix.width, LANES):
            break
        codes, scales = _tile_at(matrix, job.depth, tile)
        for lane in range(LANES):
            line, largest = _first_line(tile, matrix.width) + lane, np.float32(0)
            for group in range(groups):
                source = job.source + (line * job.depth + group * GROUP) * item
                home = codes + group * GROUP_BYTES + 4 * lane
                exact[group] = round_weights(job.numbers, source, job.factors + 4 * group * GROUP, home)
                largest = max(largest, exact[group])
            unit = largest / _LARGEST_SCALE
            for group in range(groups):
                write_byte(scales + group * LANES + lane, int(exact[group] / unit + 0.5) if exact[group] > 0 else 0)
            write(FLOAT32, matrix.scale, line, unit / GROUP)  # mixing both sides makes a product that much larger


def _multiply(address: int) -> None:
    job = record_at(PRODUCT, address)
    depth, groups, item = job.depth, job.depth // GROUP, ITEM_BYTES[job.numbers]
    row_bytes = groups * INPUT_BYTES
    share = max(_SHARE_BYTES // (groups * GROUP_BYTES), 1) * LANES
    shares = count_shares(job, share)
    scratch, sums = allocate(MOST_ROWS * VECTOR_BYTES + job.rows * row_bytes)
    inputs, rounded_for = sums + MOST_ROWS * VECTOR_BYTES, 0

    ticket = take_ticket(address)
    while ticket < shares:
        following = take_ticket(address)  # early, to know what to prefetch
        own, first, output = find_share(job, share, ticket)
        other, next_first, _ = find_share(job, share, min(following, shares - 1))
        matrix = record_at(MATRIX, own)
        if own != rounded_for:  # each matrix has its own balance
            rounded_for, balance = own, matrix.weight + sections(matrix.width, depth)[1]
            for index in range(job.rows * groups):
                source, factors = job.inputs + index * GROUP * item, balance + 4 * (index % groups) * GROUP
                round_inputs(job.numbers, source, factors, inputs + index * INPUT_BYTES)

        end = parts(min(first + share, matrix.width), LANES)
        for tile in range(first // LANES, end):
            codes, scales = _tile_at(matrix, depth, tile)
            ahead = _tile_at(matrix, depth, tile + 1)
            if tile + 1 == end:
                ahead = _tile_at(record_at(MATRIX, other), depth, next_first // LANES)
            for row in range(0, job.rows, MOST_ROWS):
                rows = min(MOST_ROWS, job.rows - row)
                multiply_tile(rows, (codes, scales, groups), (inputs + row * row_bytes, row_bytes), sums, ahead)
                for member in range(rows):
                    total = load(FLOAT32, sums, member * LANES)
                    finish(job, matrix, total, output, row + member, _first_line(tile, matrix.width))
        ticket = following
    keep_alive(scratch)

"""The worker for softmax(queries @ keys.T * scale) @ values, in float32, with grouped heads, masks and windows.

A query's result does not depend on the other queries, on the threads, or on where in the cache its keys lie:
each sum runs in the order of the keys that it sees, and a key that it does not see adds an exact 0.
"""

import functools
import math
from typing import Any

import numpy as np

from .compiling import compiled, helper
from .emitter import FLOAT32, ITEM_BYTES, LANES, LINE
from .intrinsics import (
    allocate,
    even_part,
    keep_alive,
    parts,
    read_byte,
    read_eight_bytes,
    record_at,
    take_ticket,
    write,
)
from .jobs import ATTENTION
from .panels import STEP_BYTES, STRIP, copy_panel, fill_panel, multiply_panel, takes_pairs
from .vectors import exp, larger, largest_lane, load, rounded, spread, store, sum_lanes, times_sigmoid

SIZE_UNIT, SMALLEST_SIZE = 16, 32  # of a head

_BLOCK = 48  # most queries that share one pass over a head's cache
_KEYS_AHEAD = 2 * STRIP
_ALL_ALLOWED = 0x0101010101010101  # eight bytes of a mask


@functools.cache
def attention_worker() -> Any:
    return compiled(_attend)


@helper
def place(view: Any, row: int, head: int, token: int) -> int:
    return view.address + row * view.row + head * view.head + token * view.token


def _attend(address: int) -> None:
    """A ticket is a block of the queries, ordered by token and then head, that share a head of the cache."""
    job = record_at(ATTENTION, address)
    numbers, size, value_size = job.numbers, job.size, job.value_size
    group, caches = job.heads // job.kv_heads, job.batch * job.kv_heads
    total = job.tokens * group
    block = even_part(total, min(parts(total * caches, job.threads), _BLOCK))
    blocks = parts(total, block)
    # Pairs are multiplied as they are stored, so their scale has to wait until the largest score is known.
    pairs = takes_pairs(numbers) if job.scale > 0 else 0
    early_scale, late_scale = (1.0, 1.0) if job.is_eager else (1.0, job.scale) if pairs else (job.scale, 1.0)

    padded_size = parts(value_size, STRIP) * STRIP
    query_stride, sums_stride = 4 * size, 4 * padded_size
    score_stride = (parts(4 * (job.sight.length + STRIP + LANES), LINE) | 1) * LINE  # odd, to spread over cache sets
    panel_bytes = size * STEP_BYTES
    scratch, panel = allocate(panel_bytes + block * (query_stride + sums_stride + score_stride))
    queries = panel + panel_bytes
    sums = queries + block * query_stride
    scores = sums + block * sums_stride
    seen, masses = np.empty((block, 3), np.int64), np.empty(block, np.float32)

    while True:
        ticket = take_ticket(address)
        if ticket >= caches * blocks:
            break
        row, kv_head = divmod(ticket // blocks, job.kv_heads)
        first_query = (blocks - 1 - ticket % blocks) * block  # the latest see most, and go first
        count = min(block, total - first_query)
        low, high = job.sight.length, 0
        for query in range(count):
            token, member = divmod(first_query + query, group)
            head = kv_head * group + member
            _copy_query(job, pairs, early_scale, place(job.queries, row, head, token), queries + query * query_stride)
            first, end, mask = _keys_seen(job.sight, row, head, token)
            seen[query, 0], seen[query, 1], seen[query, 2] = first, end, mask
            if first < end:
                low, high = min(low, first), max(high, end)

        width = max(high - low, 0)
        keys = (place(job.keys, row, kv_head, low), job.keys.token, width)
        _score(job, pairs, (queries, query_stride, count), keys, panel, (scores, score_stride))
        for query in range(count):
            first, end, mask = seen[query, 0], seen[query, 1], seen[query, 2]
            own = scores + query * score_stride
            if first < end:
                own_mask, start = mask + first if mask else 0, own + 4 * (first - low)
                if job.is_eager:
                    _scale_eagerly(job, start, end - first)
                masses[query] = _exponentiate(start, end - first, own_mask, late_scale)
                if job.is_eager:
                    _divide_eagerly(numbers, start, end - first, masses[query])
                    masses[query] = 1
                _clear(own, first - low)
                _clear(own + 4 * (end - low), width + STRIP - (end - low))
            else:
                masses[query] = 0
                _clear(own, width + STRIP)
        values = (place(job.values, row, kv_head, low), job.values.token, width)
        _mix(job, (scores, score_stride, count), values, panel, (sums, sums_stride))

        for query in range(count):
            token, member = divmod(first_query + query, group)
            home = ((row * job.tokens + token) * job.heads + kv_head * group + member) * value_size
            for index in range(0, value_size, LANES):
                mixed = spread(0)  # for a query that sees nothing, as in torch
                if masses[query] != 0:
                    mixed = load(FLOAT32, sums + query * sums_stride, index) * spread(1 / masses[query])
                store(numbers, job.output, home + index, mixed)
    keep_alive(scratch)


@helper
def _copy_query(job: Any, pairs: int, scale: float, source: int, home: int) -> None:
    """As pairs, or as scaled float32 numbers."""
    if pairs:
        words = job.size // 2
        for start in range(0, words, LANES):
            index = min(start, words - LANES)  # the last vector overlaps the one before
            store(FLOAT32, home, index, load(FLOAT32, source, index))
    else:
        for index in range(0, job.size, LANES):
            store(FLOAT32, home, index, load(job.numbers, source, index) * spread(scale))


@helper
def _keys_seen(sight: Any, row: int, head: int, token: int) -> tuple[int, int, int]:
    """The first key that a query sees, the end of those, and the address of its mask."""
    end = min(token + sight.reach, sight.length)
    first = max(end - sight.window, 0) if sight.window else 0
    if not sight.mask.address:
        return first, end, 0
    mask = place(sight.mask, row, head, token)
    while first + 8 <= end and not read_eight_bytes(mask + end - 8):
        end -= 8
    while first < end and not read_byte(mask + end - 1):
        end -= 1
    while first + 8 <= end and not read_eight_bytes(mask + first):
        first += 8
    while first < end and not read_byte(mask + first):
        first += 1
    return first, end, mask


@helper
def _score(job: Any, pairs: int, queries: Any, keys: tuple[int, int, int], panel: int, scores: tuple[int, int]) -> None:
    address, stride, count = keys
    for first in range(0, count, STRIP):
        # Each of the two steps prefetches half of a later strip, so that the memory is never idle.
        ahead = address + (first + _KEYS_AHEAD) * stride
        fill_panel(job.numbers, pairs, (address + first * stride, stride, count - first), job.size, panel, ahead)
        second_half = ahead + STRIP // 2 * stride
        multiply_panel(pairs, queries, (panel, job.size >> pairs), (scores[0] + 4 * first, scores[1], 0), second_half)


@helper
def _exponentiate(scores: int, count: int, mask: int, scale: float) -> Any:
    """Turn scores into exp((score - largest) * scale), and return their sum. It writes up to a vector past them."""
    if mask:
        for start in range(0, count, 8):
            if start + 8 > count or read_eight_bytes(mask + start) != _ALL_ALLOWED:
                for index in range(start, min(start + 8, count)):
                    if not read_byte(mask + index):
                        write(FLOAT32, scores, index, -math.inf)
    best = spread(-math.inf)
    store(FLOAT32, scores, count, best)
    for index in range(0, count, LANES):
        best = larger(load(FLOAT32, scores, index), best)
    best, mass = spread(largest_lane(best)), spread(0)
    for index in range(0, count, LANES):
        weight = exp((load(FLOAT32, scores, index) - best) * spread(scale))
        store(FLOAT32, scores, index, weight)
        mass = mass + weight
    return sum_lanes(mass)


@helper
def _scale_eagerly(job: Any, scores: int, count: int) -> None:
    numbers = job.numbers
    for index in range(0, count, LANES):
        score = rounded(numbers, rounded(numbers, load(FLOAT32, scores, index)) * spread(job.scale))
        if job.cap:
            twice = rounded(numbers, score * spread(1 / job.cap)) * spread(2)
            tanh = times_sigmoid(spread(2), twice) - spread(1)
            score = rounded(numbers, rounded(numbers, tanh) * spread(job.cap))
        store(FLOAT32, scores, index, score)


@helper
def _divide_eagerly(numbers: int, weights: int, count: int, mass: float) -> None:
    for index in range(0, count, LANES):
        store(FLOAT32, weights, index, rounded(numbers, load(FLOAT32, weights, index) * spread(1 / mass)))


@helper
def _clear(address: int, count: int) -> None:
    for index in range(count):
        write(FLOAT32, address, index, 0)


@helper
def _mix(job: Any, weights: Any, values: tuple[int, int, int], panel: int, sums: tuple[int, int]) -> None:
    """Values need no turning: `STRIP` columns of `STRIP` of them are a panel as they lie."""
    address, stride, count = values
    size, item = job.value_size, ITEM_BYTES[job.numbers]
    half_panel = STRIP * STRIP * item // 2
    for first in range(0, count, STRIP):
        inputs = (weights[0] + 4 * first, weights[1], weights[2])
        ahead = address + (first + _KEYS_AHEAD) * stride
        for column in range(0, size, STRIP):
            steps = (address + first * stride + column * item, stride, count - first)
            copy_panel(job.numbers, steps, LANES if column + LANES < size else 0, panel, ahead)
            home = (sums[0] + 4 * column, sums[1], first)
            multiply_panel(0, inputs, (panel, STRIP), home, ahead + half_panel)
            ahead += 2 * half_panel

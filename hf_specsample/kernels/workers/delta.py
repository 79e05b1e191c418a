"""The worker for a gated delta-net over some tokens of one row: a short convolution, then for each head

    update = beta * (value - decay * state.T @ key);   state = decay * state + key ⊗ update;   output = state.T @ query

The cache holds an earlier state, and each token's key, update and decay since then (runners/recurrence.py). Replaying
those repeats the very same operations, so a token's bits depend neither on the draft nor on where the state was kept.
"""

import functools
import math
from typing import Any

from numba import types
from numba.core import cgutils

from .attention import place
from .compiling import compiled, helper
from .emitter import FLOAT, FLOAT32, FLOATS, ITEM_BYTES, LANES, LINE, Emitter
from .intrinsics import THREE, allocate, keep_alive, operation, read, record_at, take_ticket, touch_pages, write
from .jobs import PART, PASS, STEP
from .steps import at, cache_of, integer, place_of
from .vectors import copy, largest_lane, load, multiply_add, rounded, spread, store, sum_lanes, times_sigmoid

_LENGTH_EPSILON = 1e-6  # under the root of a query's or key's length
_FASTEST_DECAY = -60.0  # its logarithm; beyond, products would be the slow subnormal numbers
_SOFTPLUS_IS_LINEAR = 20
_LINES = 8  # of a state, that are replayed together


@functools.cache
def delta_worker() -> Any:
    return compiled(_recur)


def _recur(address: int) -> None:
    """A ticket is a key head, with the value heads that share it."""
    job = record_at(PART, address)
    whole, step = record_at(PASS, job.whole), record_at(STEP, job.step)
    cache, where = cache_of(whole, step), place_of(whole, job.first)
    size, width, members = step.size, step.width, step.count // step.groups
    row, start, state_bytes = where.row, where.position, 4 * size * width
    goal = min(integer(cache.firsts, row), start + job.count)  # where the cache's state is to be afterwards
    scratch, states = allocate(members * state_bytes + 4 * (2 * size + 2 * width))
    query = states + members * state_bytes
    key, value, sums = query + 4 * size, query + 8 * size, query + 8 * size + 4 * width

    while True:
        key_head = take_ticket(address)
        if key_head >= step.groups:
            break
        heads = range(key_head * members, (key_head + 1) * members)
        for head in heads:
            kept = place(cache.states, row, head, 0)
            first = int(read(FLOAT32, kept, size * width))
            if first < min(goal, start):
                _replay(step, cache, (row, head), (first, min(goal, start)), kept, kept)
                first = min(goal, start)
                write(FLOAT32, kept, size * width, first)
            _replay(step, cache, (row, head), (first, start), kept, states + head % members * state_bytes)
        for token in range(job.first, job.first + job.count):
            position = start + token - job.first
            _convolve(whole, step, token, key_head * size, size, query)
            _convolve(whole, step, token, (step.groups + key_head) * size, size, key)
            _to_length(query, size, size**-0.5)
            _to_length(key, size, 1.0)
            for head in heads:
                _convolve(whole, step, token, 2 * step.groups * size + head * width, width, value)
                state = states + head % members * state_bytes
                entry = place(cache.values, row, head, position % cache.slots)
                copy(FLOAT32, key, entry, size)
                _update(step, state, entry, value, sums, _gates(whole, step, token, head))
                _advance(step, state, entry, query, sums)
                for column in range(0, width, LANES):
                    store(step.result.numbers, at(whole, step.result, token, head), column, load(FLOAT32, sums, column))
                if position + 1 == goal:
                    copy(FLOAT32, state, place(cache.states, row, head, 0), size * width)
                    write(FLOAT32, place(cache.states, row, head, 0), size * width, goal)
    keep_alive(scratch)


@helper
def _channels(step: Any) -> int:
    return 2 * step.groups * step.size + step.count * step.width


@helper
def _convolve(whole: Any, step: Any, token: int, first: int, count: int, result: int) -> None:
    """Some channels of a token go into the ring of inputs, and come back convolved and activated."""
    cache, where, numbers = cache_of(whole, step), place_of(whole, token), step.source.numbers
    offset, newest = first * ITEM_BYTES[numbers], where.position % cache.slots
    copy(numbers, at(whole, step.source, token, 0) + offset, place(cache.keys, where.row, 0, newest) + offset, count)
    for index in range(first, first + count, LANES):
        total = spread(0)
        for tap in range(step.window):
            slot = newest - (step.window - 1 - tap)
            inputs = load(numbers, place(cache.keys, where.row, 0, slot + cache.slots * (slot < 0)), index)
            total = multiply_add(load(FLOAT32, step.weights, tap * _channels(step) + index), inputs, total)
        total = rounded(numbers, total)
        store(FLOAT32, result, index - first, rounded(numbers, times_sigmoid(total, total)))


@helper
def _to_length(values: int, size: int, length: float) -> None:
    squares = spread(0)
    for index in range(0, size, LANES):
        squares = multiply_add(load(FLOAT32, values, index), load(FLOAT32, values, index), squares)
    factor = spread(length / math.sqrt(sum_lanes(squares) + _LENGTH_EPSILON))
    for index in range(0, size, LANES):
        store(FLOAT32, values, index, load(FLOAT32, values, index) * factor)


@helper
def _gates(whole: Any, step: Any, token: int, head: int) -> tuple[float, float]:
    """Beta and the decay. After the taps, `weights` has each head's rate, and then its bias."""
    numbers, own = step.source.numbers, step.window * _channels(step) + head
    beta = times_sigmoid(spread(1), spread(read(numbers, at(whole, step.other, token, 0), head)))
    x = read(numbers, at(whole, step.extra, token, 0), head) + read(FLOAT32, step.weights, own + step.count)
    power = -read(FLOAT32, step.weights, own) * (x if x > _SOFTPLUS_IS_LINEAR else math.log1p(math.exp(x)))
    return largest_lane(rounded(numbers, beta)), math.exp(max(power, _FASTEST_DECAY))


@helper
def _update(step: Any, state: int, entry: int, value: int, sums: int, gates: tuple[float, float]) -> None:
    """Complete an entry that has its key."""
    size, width, (beta, decay) = step.size, step.width, gates
    _clear(sums, width)
    for line in range(size):
        key = spread(read(FLOAT32, entry, line))
        for column in range(0, width, LANES):
            total = multiply_add(load(FLOAT32, state, line * width + column), key, load(FLOAT32, sums, column))
            store(FLOAT32, sums, column, total)
    for column in range(0, width, LANES):
        update = (load(FLOAT32, value, column) - load(FLOAT32, sums, column) * spread(decay)) * spread(beta)
        store(FLOAT32, entry, size + column, update)
    write(FLOAT32, entry, size + width, decay)


@helper
def _advance(step: Any, state: int, entry: int, query: int, output: int) -> None:
    size, width = step.size, step.width
    decay = spread(read(FLOAT32, entry, size + width))
    _clear(output, width)
    for line in range(size):
        key, own = spread(read(FLOAT32, entry, line)), spread(read(FLOAT32, query, line))
        for column in range(0, width, LANES):
            cell = line * width + column
            new = multiply_add(load(FLOAT32, state, cell), decay, key * load(FLOAT32, entry, size + column))
            store(FLOAT32, state, cell, new)
            store(FLOAT32, output, column, multiply_add(new, own, load(FLOAT32, output, column)))


@helper
def _replay(step: Any, cache: Any, which: tuple[int, int], span: tuple[int, int], source: int, result: int) -> None:
    """The state of `_advance` after a `span` of positions."""
    size, width, stride = step.size, step.width, cache.values.token
    ring, oldest = place(cache.values, which[0], which[1], 0), span[0] % cache.slots
    before_its_end = min(span[1] - span[0], cache.slots - oldest)
    for position in range(span[0], span[1]):
        touch_pages(ring + position % cache.slots * stride, LINE, stride // LINE + 1)
    for line in range(0, size, _LINES):
        touch_pages(source + 4 * (line + _LINES) * width, LINE, 4 * _LINES * width // LINE)
        for column in range(0, width, LANES):
            cell, columns = 4 * (line * width + column), (line, size + column, size + width)
            _replay_tile(
                (source + cell, result + cell, 4 * width), (ring + oldest * stride, stride, before_its_end), columns
            )
            if span[1] - span[0] > before_its_end:
                _replay_tile(
                    (result + cell, result + cell, 4 * width),
                    (ring, stride, span[1] - span[0] - before_its_end),
                    columns,
                )


@operation(types.void, THREE, THREE, THREE)
def _replay_tile(emit: Emitter, tile: Any, entries: Any, columns: Any) -> None:
    """A vector from each of `_LINES` lines of a state stays in a register.

    `tile` is (source, result, bytes a line), and `entries` is (address, bytes each, count). `columns` says where in an
    entry its first key, its vector of updates and its decay are.
    """
    builder, (source, result, line_bytes), (address, stride, count) = emit.builder, tile, entries
    cells = [cgutils.alloca_once(builder, FLOATS) for _ in range(_LINES)]
    for line, cell in enumerate(cells):
        builder.store(emit.load(emit.at(emit.pointer(source), line, line_bytes)), cell)
    with cgutils.for_range(builder, count) as entry:
        keys, update, decay = (emit.at(emit.at(emit.pointer(address), entry.index, stride), own, 4) for own in columns)
        update, decay = emit.load(update), emit.broadcast(emit.load(decay, FLOAT))
        for line, cell in enumerate(cells):
            added = builder.fmul(emit.broadcast(emit.load(emit.at(keys, 4 * line), FLOAT)), update)
            builder.store(emit.multiply_add(builder.load(cell), decay, added), cell)
    for line, cell in enumerate(cells):
        emit.store(builder.load(cell), emit.at(emit.pointer(result), line, line_bytes))


@helper
def _clear(address: int, count: int) -> None:
    for index in range(0, count, LANES):
        store(FLOAT32, address, index, spread(0))

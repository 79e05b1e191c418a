"""The worker for the steps that take each token by itself. They round wherever the modules do."""

import functools
import math
from typing import Any

from . import steps
from .attention import place
from .compiling import compiled, helper
from .emitter import FLOAT32, ITEM_BYTES, LANES, VECTOR_BYTES
from .experts import combine, route
from .intrinsics import allocate, keep_alive, read, record_at, take_ticket
from .jobs import PART, PASS, STEP
from .steps import STEP_BYTES, at, cache_of, row_and_slot
from .tiles import sum_each
from .vectors import copy, larger, load, load_first, multiply_add, rounded, spread, store, sum_lanes, times_sigmoid

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@functools.cache
def token_worker() -> Any:
    return compiled(_for_each_token)


def _for_each_token(address: int) -> None:
    job = record_at(PART, address)
    whole = record_at(PASS, job.whole)
    scratch, sums = allocate(LANES * VECTOR_BYTES)
    while True:
        token = take_ticket(address)
        if token >= whole.tokens:
            break
        for index in range(job.count):
            step = record_at(STEP, job.step + index * STEP_BYTES)
            if step.kind == steps.ROUTE:
                route(whole, step, token)
            elif step.kind == steps.COMBINE:
                combine(whole, step, token)
            else:
                for part in range(step.count):
                    _take_step(whole, step, token, part, sums)
    keep_alive(scratch)


@helper
def _take_step(whole: Any, step: Any, token: int, part: int, sums: int) -> None:
    kind, numbers, size = step.kind, step.source.numbers, step.size
    result, source = at(whole, step.result, token, part), at(whole, step.source, token, part)
    other = at(whole, step.other, token, part)
    if kind == steps.COPY:
        copy(numbers, source, result, size)
    elif kind == steps.NORMALISE:
        _normalise(step, source, result)
    elif kind == steps.ROTATE:
        _rotate(step, source, other, at(whole, step.extra, token, part))
    elif kind == steps.STORE:
        cache = cache_of(whole, step)
        row, slot = row_and_slot(whole, cache, token)
        copy(numbers, source, place(cache.keys, row, part, slot), size)
        copy(numbers, other, place(cache.values, row, part, slot), size)
    elif kind == steps.ACTIVATE:
        _activate(step, source, other, result)
    elif kind == steps.DOTS:
        _dots(step, source, result, sums)
    else:
        _arithmetic(step, source, other, result)


@helper
def _arithmetic(step: Any, source: int, other: int, result: int) -> None:
    numbers, others, number, zero = step.source.numbers, step.other.numbers, spread(step.number), spread(0)
    for index in range(0, step.size, LANES):
        value = load(numbers, source, index)
        if step.kind == steps.ADD:
            value = value + rounded(others, load(others, other, index) * number)
        elif step.kind == steps.SCALE:
            value = value * number
        else:  # in this order NaN stays NaN
            value = larger(zero - number, zero - larger(zero - number, zero - value))
        store(numbers, result, index, value)


@helper
def _normalise(step: Any, source: int, result: int) -> None:
    numbers, size, mean, squares = step.source.numbers, step.size, spread(0), spread(0)
    if step.mode == steps.CENTRED:
        for index in range(0, size, LANES):
            mean = mean + load(numbers, source, index)
        mean = spread(sum_lanes(mean) / size)
    for index in range(0, size, LANES):
        value = load(numbers, source, index) - mean
        squares = squares + value * value
    factor = spread(1 / math.sqrt(sum_lanes(squares) / size + step.number))
    for index in range(0, size, LANES):
        unit = (load(numbers, source, index) - mean) * factor
        if step.mode == steps.AFTER_ROUNDING:
            unit = rounded(numbers, unit)
        if step.weights:
            unit = unit * (load(numbers, step.weights, index) + spread(step.mode == steps.PLUS_ONE))
        store(numbers, result, index, unit)


@helper
def _rotate(step: Any, head: int, cosines: int, sines: int) -> None:
    """In place. Products are rounded as the angles are stored."""
    numbers, angles, half = step.source.numbers, step.other.numbers, step.size // 2
    for low in range(0, half, LANES):
        high = low + half
        lows, highs = load(numbers, head, low), load(numbers, head, high)
        kept = rounded(angles, lows * load(angles, cosines, low))
        store(numbers, head, low, kept - rounded(angles, highs * load(angles, sines, low)))
        kept = rounded(angles, highs * load(angles, cosines, high))
        store(numbers, head, high, kept + rounded(angles, lows * load(angles, sines, high)))


@helper
def _activate(step: Any, values: int, gates: int, result: int) -> None:
    """With a `width` of 1, one gate serves all the values."""
    numbers, mode = step.source.numbers, step.mode
    for index in range(0, step.size, LANES):
        x = spread(read(numbers, gates, 0)) if step.width == 1 else load(numbers, gates, index)
        inner = x * (spread(_GELU_LINEAR) + spread(_GELU_CUBIC) * x * x) if mode == steps.GELU else x
        gate = times_sigmoid(spread(1) if mode == steps.SIGMOID else x, inner)
        if mode != steps.UNROUNDED_SILU:
            gate = rounded(numbers, gate)
        store(numbers, result, index, gate * load(numbers, values, index))


@helper
def _dots(step: Any, source: int, result: int, sums: int) -> None:
    """A product with a matrix of any shape, such as a LoRA's. It writes whole vectors."""
    numbers, storage, depth = step.source.numbers, step.storage, step.size
    stride, whole_vectors = depth * ITEM_BYTES[storage], depth // LANES * LANES
    last_inputs = load_first(numbers, source, whole_vectors, depth - whole_vectors)
    for first in range(0, step.width, LANES):
        for lane in range(LANES):
            line, total = step.weights + min(first + lane, step.width - 1) * stride, spread(0)
            for index in range(0, whole_vectors, LANES):
                total = multiply_add(load(storage, line, index), load(numbers, source, index), total)
            if whole_vectors < depth:
                total = multiply_add(
                    load_first(storage, line, whole_vectors, depth - whole_vectors), last_inputs, total
                )
            store(FLOAT32, sums, lane * LANES, total)
        store(step.result.numbers, result, first, sum_each(sums, VECTOR_BYTES))

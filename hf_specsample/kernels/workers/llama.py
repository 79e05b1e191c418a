"""The workers for whole Llama-family layers. They round wherever the modules do."""

import functools
import math
from typing import Any

import numpy as np

from .attention import place
from .compiling import compiled, helper
from .emitter import ITEM_BYTES, LANES
from .intrinsics import allocate, keep_alive, launch, record_at, take_ticket
from .jobs import ATTENTION, CACHE, INTEGER, LAYER, MATRIX, PASS, PLACE, PRODUCT, TOKENS
from .team import lead
from .vectors import load, rounded, silu, spread, store, sum_lanes

HEAD_UNIT = 32  # a head's size is a multiple of this, so that each half is whole vectors

_QUERY, _KEY, _VALUE, _OUTPUT, _GATE, _UP, _DOWN = range(7)  # a layer's matrices
_NORMALISE, _ROTATE, _ADD_AND_NORMALISE, _ACTIVATE, _ADD = range(5)  # its stages between products
_TOKENS_A_THREAD = 4  # fewer are done sooner than a thread is woken
_MATRIX_BYTES, _LAYER_BYTES, _CACHE_BYTES = MATRIX.itemsize, LAYER.itemsize, CACHE.itemsize
_PLACE_BYTES, _INTEGER_BYTES = PLACE.itemsize, INTEGER.itemsize


@functools.cache
def pass_worker() -> Any:
    """Run it on one thread: it starts the others for each step."""
    return compiled(_run_layers)


@functools.cache
def token_worker() -> Any:
    return compiled(_for_each_token)


def _run_layers(address: int) -> None:
    whole = record_at(PASS, address)
    rows, item = whole.tokens, ITEM_BYTES[whole.numbers]
    _copy(whole.numbers, whole.inputs, whole.states, rows * record_at(LAYER, whole.layers).hidden)
    for index in range(whole.count):
        addresses = (address, whole.layers + index * _LAYER_BYTES, whole.caches + index * _CACHE_BYTES)
        layer, cache = record_at(LAYER, addresses[1]), record_at(CACHE, addresses[2])
        hidden, inner, mixed = layer.hidden, layer.inner, layer.heads * layer.size
        projected = mixed + 2 * layer.kv_heads * layer.size
        read = 2 * hidden if layer.embedding_norm.weight else hidden
        # Products read `narrow` and write `wide`, and the steps between them go the other way.
        narrow_bytes = rows * max(read, mixed, inner) * item
        scratch, narrow = allocate(narrow_bytes + rows * max(hidden, projected, 2 * inner) * item)
        wide = narrow + narrow_bytes

        _run_stage(_NORMALISE, addresses, wide, narrow)
        _multiply(whole, layer, (_QUERY, 3), narrow, read, wide, projected)
        _run_stage(_ROTATE, addresses, wide, narrow)
        _attend(whole, layer, cache, wide, projected, narrow)
        _multiply(whole, layer, (_OUTPUT, 1), narrow, mixed, wide, hidden)
        _run_stage(_ADD_AND_NORMALISE, addresses, wide, narrow)
        _multiply(whole, layer, (_GATE, 2), narrow, hidden, wide, 2 * inner)
        _run_stage(_ACTIVATE, addresses, wide, narrow)
        _multiply(whole, layer, (_DOWN, 1), narrow, inner, wide, hidden)
        _run_stage(_ADD, addresses, wide, narrow)
        keep_alive(scratch)
    take_ticket(address)


@helper
def _run(whole: Any, worker: int, jobs: Any, threads: int) -> None:
    jobs[0].threads = threads
    if threads > 1 and whole.team:
        lead(whole.team, worker, np.int64(jobs.ctypes.data))
    else:
        launch(whole.launcher if threads > 1 else 0, worker, np.int64(jobs.ctypes.data), threads)
    if not jobs[0].ticket:
        raise MemoryError


@helper
def _multiply(whole: Any, layer: Any, matrices: Any, inputs: int, depth: int, output: int, width: int) -> None:
    jobs = np.zeros(1, PRODUCT)
    job = jobs[0]
    job.matrices, job.count = layer.matrices + matrices[0] * _MATRIX_BYTES, matrices[1]
    job.storage, job.numbers = whole.storage, whole.numbers
    job.inputs, job.depth, job.rows = inputs, depth, whole.tokens
    job.output, job.width = output, width
    _run(whole, whole.product_worker, jobs, whole.threads)


@helper
def _row_and_slot(whole: Any, cache: Any, token: int) -> tuple[int, int]:
    where = record_at(PLACE, whole.places + token * _PLACE_BYTES)
    return where.row, where.position - record_at(INTEGER, cache.firsts + where.row * _INTEGER_BYTES).value


@helper
def _attend(whole: Any, layer: Any, cache: Any, queries: int, projected: int, output: int) -> None:
    """A job for each row, as rows have their own lengths."""
    item, first = ITEM_BYTES[whole.numbers], 0
    while first < whole.tokens:
        row, slot = _row_and_slot(whole, cache, first)
        end = first + 1
        while end < whole.tokens and _row_and_slot(whole, cache, end)[0] == row:
            end += 1
        jobs = np.zeros(1, ATTENTION)
        job = jobs[0]
        job.numbers, job.batch, job.tokens, job.scale = whole.numbers, 1, end - first, layer.scale
        job.heads, job.kv_heads, job.size, job.value_size = layer.heads, layer.kv_heads, layer.size, layer.size
        job.queries.address = queries + first * projected * item
        job.queries.head, job.queries.token = layer.size * item, projected * item
        job.keys, job.values = cache.keys, cache.values
        job.keys.address, job.values.address = place(cache.keys, row, 0, 0), place(cache.values, row, 0, 0)
        job.output = output + first * layer.heads * layer.size * item
        job.sight.length, job.sight.reach, job.sight.window = slot + end - first, slot + 1, layer.window
        _run(whole, whole.attention_worker, jobs, whole.threads)
        first = end


@helper
def _run_stage(stage: int, addresses: tuple[int, int, int], source: int, result: int) -> None:
    jobs, whole = np.zeros(1, TOKENS), record_at(PASS, addresses[0])
    job = jobs[0]
    job.whole, job.layer, job.cache = addresses
    job.stage, job.source, job.result = stage, source, result
    is_long = whole.tokens >= _TOKENS_A_THREAD * whole.threads
    _run(whole, whole.token_worker, jobs, whole.threads if is_long else 1)


def _for_each_token(address: int) -> None:
    job = record_at(TOKENS, address)
    whole, layer = record_at(PASS, job.whole), record_at(LAYER, job.layer)
    numbers, hidden, inner = whole.numbers, layer.hidden, layer.inner
    item = ITEM_BYTES[numbers]
    while True:
        token = take_ticket(address)
        if token >= whole.tokens:
            break
        offset = token * hidden * item
        state = whole.states + offset
        if job.stage == _NORMALISE and layer.embedding_norm.weight:
            joined = job.result + 2 * offset
            _normalise(numbers, layer.embedding_norm, whole.embeddings + offset, joined, hidden)
            _normalise(numbers, layer.input_norm, state, joined + hidden * item, hidden)
            if layer.keeps_normed:
                _copy(numbers, joined + hidden * item, state, hidden)
        elif job.stage == _NORMALISE:
            _normalise(numbers, layer.input_norm, state, job.result + offset, hidden)
        elif job.stage == _ROTATE:
            _rotate_and_store(whole, layer, record_at(CACHE, job.cache), job.source, token)
        elif job.stage == _ACTIVATE:
            _activate(numbers, job.source + 2 * token * inner * item, job.result + token * inner * item, inner)
        else:
            _add(numbers, state, job.source + offset, hidden)
            if job.stage == _ADD_AND_NORMALISE:
                _normalise(numbers, layer.mlp_norm, state, job.result + offset, hidden)


@helper
def _copy(numbers: int, source: int, result: int, size: int) -> None:
    for index in range(0, size, LANES):
        store(numbers, result, index, load(numbers, source, index))


@helper
def _add(numbers: int, result: int, other: int, size: int) -> None:
    for index in range(0, size, LANES):
        store(numbers, result, index, load(numbers, result, index) + load(numbers, other, index))


@helper
def _normalise(numbers: int, norm: Any, source: int, result: int, size: int) -> None:
    squares = spread(0)
    for index in range(0, size, LANES):
        value = load(numbers, source, index)
        squares = squares + value * value
    factor = spread(1 / math.sqrt(sum_lanes(squares) / size + norm.epsilon))
    for index in range(0, size, LANES):
        unit = rounded(numbers, load(numbers, source, index) * factor)
        store(numbers, result, index, load(numbers, norm.weight, index) * unit)


@helper
def _activate(numbers: int, gate_and_up: int, result: int, size: int) -> None:
    for index in range(0, size, LANES):
        gate = rounded(numbers, silu(load(numbers, gate_and_up, index)))
        store(numbers, result, index, gate * load(numbers, gate_and_up, size + index))


@helper
def _rotate_and_store(whole: Any, layer: Any, cache: Any, projections: int, token: int) -> None:
    """Queries are rotated in place. Keys and values go into the cache."""
    numbers, heads, kv_heads, size = whole.numbers, layer.heads, layer.kv_heads, layer.size
    row, slot = _row_and_slot(whole, cache, token)
    head_bytes = size * ITEM_BYTES[numbers]
    first = projections + token * (heads + 2 * kv_heads) * head_bytes
    cosines, sines = whole.cosines + token * head_bytes, whole.sines + token * head_bytes
    for head in range(heads + kv_heads):
        own = first + head * head_bytes
        norm = layer.query_norm if head < heads else layer.key_norm
        if norm.weight:
            _normalise(numbers, norm, own, own, size)
        if layer.rotates:
            _rotate(numbers, own, cosines, sines, size // 2)
    for head in range(kv_heads):
        key = first + (heads + head) * head_bytes
        _copy(numbers, key, place(cache.keys, row, head, slot), size)
        _copy(numbers, key + kv_heads * head_bytes, place(cache.values, row, head, slot), size)


@helper
def _rotate(numbers: int, head: int, cosines: int, sines: int, half: int) -> None:
    for low in range(0, half, LANES):
        high = low + half
        lows, highs = load(numbers, head, low), load(numbers, head, high)
        kept = rounded(numbers, lows * load(numbers, cosines, low))
        store(numbers, head, low, kept - rounded(numbers, highs * load(numbers, sines, low)))
        kept = rounded(numbers, highs * load(numbers, cosines, high))
        store(numbers, head, high, kept + rounded(numbers, lows * load(numbers, sines, high)))

"""A Llama-family draft's whole step in one call, over int8 weights. Arrays are float32 unless they say otherwise."""

import ctypes
import functools
from typing import Any

import numba
import numpy as np

from . import products, threads
from .compiling import WORKER, compiled
from .emitter import INT8
from .intrinsics import as_pointer, launch, take_ticket

# A step's job: how to launch, the model's sizes, then this step's sizes and the addresses of its arrays.
_FIELDS = 29
(
    _TICKET, _LAUNCHER, _THREADS, _PRODUCT, _ATTEND,
    _LAYERS, _HIDDEN, _INNER, _HEADS, _KV_HEADS, _HEAD, _VOCAB, _TABLE, _CONSTANTS, _FINAL_NORM, _OUTPUT_LAYER,
    _BATCH, _COUNT, _PAST, _CAPACITY, _STATES, _POSITIONS, _MASK, _CACHE, _LOGITS,
    _LAYER, _WINDOW, _QKV, _MIXED,
) = range(_FIELDS)  # fmt: skip

# A layer's row in the table: four matrices, each (int8 weight, bias, scale), four norms, then two settings.
_QKV_MATRIX, _OUT_MATRIX, _GATE_UP_MATRIX, _DOWN_MATRIX = range(0, 12, 3)
_INPUT_NORM, _MLP_NORM, _QUERY_NORM, _KEY_NORM, _LAYER_WINDOW, _ROTATES, _COLUMNS = range(12, 19)
# The constants: these three, then the rotary frequencies.
_EPSILON, _ATTENTION_SCALE, _ROTARY_SCALE, _FREQUENCIES = range(4)


def step(model: tuple[int, ...], sizes: tuple[int, ...], addresses: tuple[int, ...], count: int) -> None:
    """Read new tokens on `count` threads and write the logits after each row's last.

    `model` fills the job from _LAYERS to _OUTPUT_LAYER, `sizes` from _BATCH to _CAPACITY, and `addresses` the rest:
    embeddings [batch, count, hidden] (overwritten), int64 positions [batch, count], a bool mask [batch, capacity],
    the cache [layers, 2, batch, key-value heads, capacity, head] and logits [batch, vocab].
    """
    product, attend, whole = _workers()
    launcher = threads.launcher() if count > 1 else 0
    job = (0, launcher, count if launcher else 1, product.address, attend.address, *model, *sizes, *addresses)
    threads.run(whole, (ctypes.c_int64 * _FIELDS)(*job), 1)


@functools.cache
def _workers() -> tuple[Any, Any, Any]:
    return products.dots_worker(INT8), compiled(_attend, WORKER, fastmath=True), compiled(_step, WORKER, fastmath=True)


_helper = numba.njit(error_model="numpy", fastmath={"reassoc", "contract", "nsz", "arcp"})


@_helper
def _floats(address: int, size: int) -> Any:
    return numba.carray(as_pointer(address), size, np.float32)


@_helper
def _exp(x: Any) -> Any:
    """exp(x) for x <= 0, to about 1e-4, as (a series for exp(x / 64)) ** 64. Unlike the library's, it vectorises."""
    one, x = np.float32(1), max(x, np.float32(-30)) * np.float32(1 / 64)
    value = one + x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * np.float32(1 / 24))))
    for _ in range(6):
        value *= value
    return value


@_helper
def _normalise(source: int, weight: int, result: int, size: int, epsilon: Any) -> None:
    values, weights, results, total = _floats(source, size), _floats(weight, size), _floats(result, size), np.float32(0)
    for index in range(size):
        total += values[index] * values[index]
    factor = np.float32(1 / np.sqrt(total / size + epsilon))
    for index in range(size):
        results[index] = values[index] * factor * weights[index]


@_helper
def _multiply(job: Any, task: Any, matrix: int, inputs: int, output: int, rows: int, width: int, depth: int) -> None:
    addresses = numba.carray(as_pointer(matrix), 3, np.int64)
    task[products.TICKET], task[products.THREADS] = 0, job[_THREADS]
    task[products.WEIGHT], task[products.BIAS], task[products.SCALE] = addresses[0], addresses[1], addresses[2]
    task[products.INPUT], task[products.OUTPUT] = inputs, output
    task[products.ROWS], task[products.WIDTH], task[products.DEPTH_OF_SUM] = rows, width, depth
    launch(job[_LAUNCHER], job[_PRODUCT], np.int64(task.ctypes.data), job[_THREADS])


@_helper
def _add(result: int, other: int, size: int) -> None:
    results, others = _floats(result, size), _floats(other, size)
    for index in range(size):
        results[index] += others[index]


@_helper
def _gate(gate_and_up: int, result: int, size: int) -> None:
    """silu(gate) * up."""
    gates, ups, results = _floats(gate_and_up, size), _floats(gate_and_up + 4 * size, size), _floats(result, size)
    for index in range(size):
        gate = gates[index]
        decay = _exp(-abs(gate))
        results[index] = ups[index] * gate * (np.float32(1) if gate > 0 else decay) / (np.float32(1) + decay)


@_helper
def _cached(job: Any, part: int, row: int, head: int) -> int:
    """The address of the current layer's keys (`part` 0) or values (1) for one row and head."""
    slot = ((job[_LAYER] * 2 + part) * job[_BATCH] + row) * job[_KV_HEADS] + head
    return job[_CACHE] + 4 * slot * job[_CAPACITY] * job[_HEAD]


@_helper
def _rotate_and_store(job: Any, layer: Any, token: int, turns: int, epsilon: Any) -> None:
    heads, kv_heads, size, half = job[_HEADS], job[_KV_HEADS], job[_HEAD], job[_HEAD] // 2
    cosines, sines = _floats(turns, half), _floats(turns + 4 * half, half)
    for head in range(heads + 2 * kv_heads):
        address = job[_QKV] + 4 * (token * (heads + 2 * kv_heads) + head) * size
        if head < heads + kv_heads:
            norm = layer[_QUERY_NORM] if head < heads else layer[_KEY_NORM]
            if norm:
                _normalise(address, norm, address, size, epsilon)
            lows, highs = _floats(address, half), _floats(address + 4 * half, half)
            for index in range(half * layer[_ROTATES]):
                low, high = lows[index], highs[index]
                lows[index] = low * cosines[index] - high * sines[index]
                highs[index] = high * cosines[index] + low * sines[index]
        if head >= heads:
            home = _cached(job, (head - heads) // kv_heads, token // job[_COUNT], (head - heads) % kv_heads)
            values, slot = _floats(address, size), _floats(home + 4 * (job[_PAST] + token % job[_COUNT]) * size, size)
            for index in range(size):
                slot[index] = values[index]


def _attend(address: int) -> None:
    """One ticket is one head of one token."""
    job = numba.carray(as_pointer(address), _FIELDS, np.int64).copy()
    heads, size, count, tokens = job[_HEADS], job[_HEAD], job[_COUNT], job[_BATCH] * job[_COUNT]
    mask = numba.carray(as_pointer(job[_MASK]), (job[_BATCH], job[_CAPACITY]), np.uint8)
    scale, scores = _floats(job[_CONSTANTS], 3)[_ATTENTION_SCALE], np.empty(job[_PAST] + count, np.float32)
    ticket = take_ticket(address)
    while ticket < heads * tokens:
        head, token = ticket // tokens, ticket % tokens
        row, end, shared = token // count, job[_PAST] + token % count + 1, head // (heads // job[_KV_HEADS])
        first = max(end - job[_WINDOW], 0) if job[_WINDOW] else 0
        query = _floats(job[_QKV] + 4 * (token * (heads + 2 * job[_KV_HEADS]) + head) * size, size)
        keys, values = _cached(job, 0, row, shared), _cached(job, 1, row, shared)
        weights, best = scores[: end - first], np.float32(-1e30)
        for slot in range(end - first):
            key, total = _floats(keys + 4 * (first + slot) * size, size), np.float32(0)
            for index in range(size):
                total += query[index] * key[index]
            weights[slot] = total * scale if mask[row, first + slot] else np.float32(-1e30)
            best = max(best, weights[slot])
        mass = np.float32(0)
        for slot in range(end - first):
            weights[slot] = _exp(weights[slot] - best)
            mass += weights[slot]
        mixed = _floats(job[_MIXED] + 4 * (token * heads + head) * size, size)
        mixed[:] = 0
        for slot in range(end - first):
            weight, value = weights[slot] / mass, _floats(values + 4 * (first + slot) * size, size)
            if weight > 1e-5:  # most are not, and their values need not be read
                for index in range(size):
                    mixed[index] += weight * value[index]
        ticket = take_ticket(address)


def _step(address: int) -> None:
    job = numba.carray(as_pointer(address), _FIELDS, np.int64)
    hidden, inner, size, tokens = job[_HIDDEN], job[_INNER], job[_HEAD], job[_BATCH] * job[_COUNT]
    queries, qkv = job[_HEADS] * size, (job[_HEADS] + 2 * job[_KV_HEADS]) * size
    constants = _floats(job[_CONSTANTS], _FREQUENCIES + size // 2)
    table = numba.carray(as_pointer(job[_TABLE]), (job[_LAYERS], _COLUMNS), np.int64)
    scratch = np.empty((3, tokens * max(hidden, qkv, 2 * inner)), np.float32)
    states, task, epsilon = job[_STATES], np.empty(products.FIELDS, np.int64), constants[_EPSILON]
    turns = np.int64(scratch.ctypes.data)  # [tokens, 2, size / 2]: cosines and sines
    narrow, wide = turns + scratch.strides[0], turns + 2 * scratch.strides[0]
    positions = numba.carray(as_pointer(job[_POSITIONS]), tokens, np.int64)
    for token in range(tokens):
        for index in range(size // 2):
            angle = positions[token] * np.float64(constants[_FREQUENCIES + index])
            scratch[0, token * size + index] = np.cos(angle) * constants[_ROTARY_SCALE]
            scratch[0, token * size + size // 2 + index] = np.sin(angle) * constants[_ROTARY_SCALE]
    job[_QKV], job[_MIXED] = wide, narrow
    for number in range(job[_LAYERS]):
        layer, row = table[number], job[_TABLE] + 8 * number * _COLUMNS
        job[_TICKET], job[_LAYER], job[_WINDOW] = 0, number, layer[_LAYER_WINDOW]
        for token in range(tokens):
            _normalise(states + 4 * token * hidden, layer[_INPUT_NORM], narrow + 4 * token * hidden, hidden, epsilon)
        _multiply(job, task, row + 8 * _QKV_MATRIX, narrow, wide, tokens, qkv, hidden)
        for token in range(tokens):
            _rotate_and_store(job, layer, token, turns + 4 * token * size, epsilon)
        launch(job[_LAUNCHER], job[_ATTEND], address, job[_THREADS])
        _multiply(job, task, row + 8 * _OUT_MATRIX, narrow, wide, tokens, hidden, queries)
        _add(states, wide, tokens * hidden)
        for token in range(tokens):
            _normalise(states + 4 * token * hidden, layer[_MLP_NORM], narrow + 4 * token * hidden, hidden, epsilon)
        _multiply(job, task, row + 8 * _GATE_UP_MATRIX, narrow, wide, tokens, 2 * inner, hidden)
        for token in range(tokens):
            _gate(wide + 8 * token * inner, narrow + 4 * token * inner, inner)
        _multiply(job, task, row + 8 * _DOWN_MATRIX, narrow, wide, tokens, hidden, inner)
        _add(states, wide, tokens * hidden)
    for row in range(job[_BATCH]):
        last = states + 4 * ((row + 1) * job[_COUNT] - 1) * hidden
        _normalise(last, job[_FINAL_NORM], narrow + 4 * row * hidden, hidden, epsilon)
    _multiply(job, task, job[_OUTPUT_LAYER], narrow, job[_LOGITS], job[_BATCH], job[_VOCAB], hidden)
    scratch[0, 0] = 0  # Numba frees an array after its last use, which an address does not count as

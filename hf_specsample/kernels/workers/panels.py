"""The innermost loops of attention and of the many-row product.

A panel is `STRIP` lines of a matrix (a prompt's rows, or keys), turned so that one step of the sum is `STRIP` words
in a row: [steps, STRIP] float32. Each output is then one lane, summed step by step, whatever else is in its tile.
With `pairs`, a step is a word of two bfloat16 numbers, which the CPU multiplies as they are.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiling import helper
from .emitter import (
    BFLOAT16,
    FLOAT,
    FLOAT32,
    FLOATS,
    I16,
    I32,
    I64,
    INTS,
    ITEM_BYTES,
    LANES,
    LINE,
    MULTIPLIES_PAIRS,
    NUMBERS,
    REGISTERS,
    VECTOR_BYTES,
    Emitter,
    constant,
)
from .intrinsics import INT, THREE, TWO, even_part, operation, prefetch

_VECTORS = 2
STRIP = _VECTORS * LANES
STEP_BYTES = _VECTORS * VECTOR_BYTES
TILE_ROWS = 12 if REGISTERS == 32 else 6
_UNROLL, _FETCH_BYTES = 4, 2 * LINE
FETCHED_A_STEP = _FETCH_BYTES // _UNROLL  # bytes that a tile prefetches
_CHUNKS = tuple(VECTOR_BYTES // item for item in ITEM_BYTES)  # numbers in a vector's bytes
MODES = (0, 1) if MULTIPLIES_PAIRS else (0,)  # of `pairs`


@helper
def takes_pairs(numbers: int) -> int:
    return int(MULTIPLIES_PAIRS and numbers == BFLOAT16)


@helper
def fill_panel(storage: int, pairs: int, lines: tuple[int, int, int], depth: int, panel: int, ahead: int) -> None:
    """`lines` is (address, bytes a line, count). The last line is repeated up to `STRIP`. Each fills a vector.

    Meanwhile half as many bytes as it reads are prefetched from `ahead`, unless that is 0.
    """
    address, stride, count = lines
    item = ITEM_BYTES[storage]
    chunk = _CHUNKS[storage]
    for vector in range(_VECTORS):
        first, start = min(vector * LANES, count - 1), 0
        while start < depth:
            index = min(start, depth - chunk)  # the last chunk overlaps the one before
            home = panel + (index >> pairs) * STEP_BYTES + vector * VECTOR_BYTES
            if ahead:
                for _ in range(LANES * VECTOR_BYTES // (2 * LINE)):
                    prefetch(ahead)
                    ahead += LINE
            _turn(storage, pairs, (address + first * stride + index * item, stride, count - first), home)
            start += chunk


@helper
def multiply_panel(
    pairs: int, inputs: tuple[int, int, int], panel: tuple[int, int], sums: tuple[int, int, int], ahead: int
) -> None:
    """Add the product of rows of words and a panel to float32 sums.

    `inputs` is (address, bytes a row, rows), `panel` is (address, steps), and `sums` is (address, bytes a row,
    whether they have begun). Meanwhile half a panel of 16-bit numbers is prefetched from `ahead`.
    """
    address, stride, rows = inputs
    home, home_stride, begun = sums
    height = rows if rows <= TILE_ROWS else even_part(rows, TILE_ROWS)  # a division is slow beside a small tile
    row = 0
    while row < rows:
        tile = (address + row * stride, stride, min(height, rows - row))
        _add_tile(pairs, tile, panel, (home + row * home_stride, home_stride, begun), panel[0] if row else ahead)
        row += height


@operation(types.void, INT, THREE, INT, INT, INT)
def copy_panel(
    emit: Emitter, storage: ir.Value, steps: Any, second: ir.Value, panel: ir.Value, ahead: ir.Value
) -> None:
    """A panel of `STRIP` steps that need no turning. `steps` is (address, bytes a step, count); the last is repeated.

    The second vector of a step lies `second` numbers after the first. It prefetches as `fill_panel` does.
    """
    builder, (address, stride, count) = emit.builder, steps

    def case(known: int) -> None:
        pointer, item = emit.pointer(address), ITEM_BYTES[known]
        for step in range(STRIP):
            if (fetched := step * STRIP * item // 2) % LINE == 0:
                emit.prefetch(emit.at(emit.pointer(ahead), fetched))
            for vector, place in enumerate((pointer, emit.at(pointer, second, item))):
                home = emit.at(emit.pointer(panel), step * STEP_BYTES + vector * VECTOR_BYTES)
                emit.store(emit.widen(known, place), home)
            has_next = builder.icmp_signed("<", I64(step + 1), count)
            pointer = builder.select(has_next, emit.at(pointer, stride), pointer)

    emit.choose(storage, NUMBERS, case)


@operation(types.void, INT, INT, THREE, INT)
def _turn(emit: Emitter, storage: ir.Value, pairs: ir.Value, lines: Any, home: ir.Value) -> None:
    """One vector of each of `LANES` lines. It is transposed as 32-bit words, before they are widened."""
    builder, (address, stride, count) = emit.builder, lines
    pointer, words = emit.pointer(address), []
    for line in range(1, LANES + 1):
        words.append(emit.load(pointer, INTS))
        pointer = builder.select(builder.icmp_signed("<", I64(line), count), emit.at(pointer, stride), pointer)
    words = _transposed(emit, words)

    def store(steps: list[ir.Value]) -> None:
        for index, step in enumerate(steps):
            emit.store(step, emit.at(emit.pointer(home), index * STEP_BYTES))

    def case(known: int) -> None:
        store([step for word in words for step in _floats(emit, known, word)])

    emit.choose(pairs, MODES, lambda paired: store(words) if paired else emit.choose(storage, NUMBERS, case))


def _transposed(emit: Emitter, vectors: list[ir.Value]) -> list[ir.Value]:
    """log2(LANES) perfect shuffles."""
    half = LANES // 2
    zips = [[start + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [emit.shuffle(*pair, lanes) for pair in pairs for lanes in zips]
    return vectors


def _floats(emit: Emitter, storage: int, words: ir.Value) -> list[ir.Value]:
    """The first number of each word, then the second."""
    builder = emit.builder
    if storage == FLOAT32:
        return [words]
    if storage == BFLOAT16:
        return [builder.shl(words, constant(INTS, 16)), builder.and_(words, constant(INTS, -(1 << 16)))]
    halves = [builder.trunc(builder.lshr(words, constant(INTS, bit)), ir.VectorType(I16, LANES)) for bit in (0, 16)]
    return [emit.as_float(builder.bitcast(half, ir.VectorType(ir.HalfType(), LANES))) for half in halves]


@operation(types.void, INT, THREE, TWO, THREE, INT)
def _add_tile(emit: Emitter, pairs: ir.Value, inputs: Any, panel: Any, sums: Any, ahead: ir.Value) -> None:
    def tile(paired: int, rows: int) -> None:
        size = _FETCH_BYTES << paired
        prefetch_next = _prefetcher(emit, size, ahead, I64(size), I64(0))
        _emit_tile(emit, (paired, rows, _VECTORS), inputs[:2], panel, sums, prefetch_next)

    heights = range(1, TILE_ROWS + 1)
    emit.choose(pairs, MODES, lambda paired: emit.choose(inputs[2], heights, functools.partial(tile, paired)))


@operation(types.void, INT, INT, TWO, TWO, THREE, THREE)
def add_whole_tile(
    emit: Emitter, pairs: ir.Value, vectors: ir.Value, inputs: Any, panel: Any, sums: Any, ahead: Any
) -> None:
    """As `multiply_panel`, for `TILE_ROWS` rows and the first `vectors` of each step.

    Each step prefetches `FETCHED_A_STEP` bytes, line after line: `ahead` is (address, bytes a line, bytes of each).
    """

    def tile(paired: int, count: int) -> None:
        _emit_tile(emit, (paired, TILE_ROWS, count), inputs, panel, sums, _prefetcher(emit, _FETCH_BYTES, *ahead))

    counts = range(1, _VECTORS + 1)
    emit.choose(pairs, MODES, lambda paired: emit.choose(vectors, counts, functools.partial(tile, paired)))


def _emit_tile(
    emit: Emitter, form: tuple[int, int, int], inputs: Any, panel: Any, sums: Any, prefetch_next: Callable[[], None]
) -> None:
    builder, (pairs, rows, vectors) = emit.builder, form
    (address, stride), (panel_address, steps), (home, home_stride, begun) = inputs, panel, sums
    cells = [(row, vector) for row in range(rows) for vector in range(vectors)]
    registers = {cell: cgutils.alloca_once(builder, FLOATS) for cell in cells}
    # Four rows share a base, so that the loop needs few address registers and no arithmetic.
    bases = [builder.add(address, builder.mul(I64(row), stride)) for row in range(0, rows, 4)]
    offsets = [I64(0), *(emit.opaque(builder.mul(I64(row), stride)) for row in (1, 2, 3))]
    row_homes = [emit.at(emit.pointer(home), row, home_stride) for row in range(rows)]
    homes = {(row, vector): emit.at(row_homes[row], vector * VECTOR_BYTES) for row, vector in cells}
    for cell in cells:
        builder.store(constant(FLOATS, 0), registers[cell])
    with builder.if_then(builder.icmp_signed("!=", begun, I64(0))):
        for cell in cells:
            builder.store(emit.load(homes[cell]), registers[cell])
    with cgutils.for_range(builder, steps) as turn:
        left = emit.opaque(builder.sub(steps, builder.mul(turn.index, I64(_UNROLL))))
        prefetch_next()
        first_step = emit.at(emit.pointer(panel_address), turn.index, _UNROLL * STEP_BYTES)
        done = builder.mul(turn.index, I64(_UNROLL * 4))
        moved = [emit.pointer(emit.opaque(builder.add(base, done))) for base in bases]
        first_inputs = [emit.at(moved[row // 4], offsets[row % 4]) for row in range(rows)]
        for step in range(_UNROLL):
            places = [emit.at(first_step, step * STEP_BYTES + vector * VECTOR_BYTES) for vector in range(vectors)]
            factors = [emit.load(place, INTS if pairs else FLOATS) for place in places]
            for row in range(rows):
                value = emit.broadcast(emit.load(emit.at(first_inputs[row], step * 4), I32 if pairs else FLOAT))
                for vector, factor in enumerate(factors):
                    register = registers[row, vector]
                    builder.store(emit.multiply_add(factor, value, builder.load(register)), register)
            # A way out after each step keeps the steps apart. LLVM would mix them, and spill the sums.
            with builder.if_then(builder.icmp_signed("==", left, I64(step + 1)), likely=False):
                turn.do_break()
    for cell in cells:
        emit.store(builder.load(registers[cell]), homes[cell])


def _prefetcher(
    emit: Emitter, size: int, address: ir.Value, stride: ir.Value, line_bytes: ir.Value
) -> Callable[[], None]:
    """What it returns emits a prefetch of the next `size` bytes of lines that lie `stride` apart."""
    builder = emit.builder
    line, offset = (cgutils.alloca_once_value(builder, value) for value in (address, I64(0)))

    def prefetch_next() -> None:
        start, done = builder.load(line), builder.load(offset)
        for more in range(0, size, LINE):
            emit.prefetch(emit.at(emit.pointer(builder.add(start, done)), more))
        done = builder.add(done, I64(size))
        goes_on = builder.icmp_signed("<", done, line_bytes)
        builder.store(builder.select(goes_on, start, builder.add(start, stride)), line)
        builder.store(builder.select(goes_on, done, I64(0)), offset)

    return prefetch_next

"""The innermost loops of the few-row products. Auto-vectorising does not keep a tile of sums in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emitter import (
    BFLOAT16,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT8,
    INTS,
    IS_ICE_LAKE,
    ITEM_BYTES,
    LANES,
    LINE,
    MULTIPLIES_PAIRS,
    NUMBERS,
    PAIRS,
    REGISTERS,
    VECTOR_BYTES,
    Emitter,
    constant,
)
from .intrinsics import AS_GIVEN, INT, THREE, TWO, operation
from .vectors import VECTOR

STEP = 32  # weights of one row taken in one iteration
PANEL = 16  # weight rows that share one pass over the inputs
# Parts of a panel that are prefetched side by side. One stream does not fill most memory buses, nor two Ice Lake's.
STREAMS = 4 if IS_ICE_LAKE else 2
# Most input rows in a tile. A taller tile widens each weight less often, and pairs need no widening.
GROUP = 10 if REGISTERS == 32 and not MULTIPLIES_PAIRS else 6
DEPTH = 8  # rows of a transposed weight taken at once
_NEAR = 4 * LINE  # how far ahead a weight row is brought into the first-level cache
_HIGH_HALF = -(1 << 16)  # of a 32-bit word


@operation(types.void, AS_GIVEN, INT, THREE, INT, INT, TWO)
def add_dots(emit: Emitter, storage: int, rows: ir.Value, weights: Any, inputs: Any, sums: Any, ahead: Any) -> None:
    """Add the products of `PANEL` weight rows and `rows` input rows to `sums`, [PANEL, rows, LANES].

    `weights` is (address, bytes a row, steps), `inputs` the address of [steps, rows, STEP], and `ahead` is
    (address, bytes): for each `STREAMS` cache lines of weights read, every stream's prefetch moves that far on.
    """
    for count in range(1, GROUP + 1):
        with emit.builder.if_then(emit.builder.icmp_signed("==", rows, I64(count))):
            _emit_dots(emit, storage, count, weights, emit.pointer(inputs), emit.pointer(sums), ahead)


def _emit_dots(emit: Emitter, storage: int, rows: int, weights: Any, inputs: Any, sums: Any, ahead: Any) -> None:
    builder, (address, stride, steps), (ahead_address, pace) = emit.builder, weights, ahead
    height = 4 if 4 * rows + 5 <= REGISTERS else 2
    lines = height * STEP * ITEM_BYTES[storage] // LINE
    stream_bytes = builder.mul(I64(PANEL // STREAMS), stride)
    kind, vectors = (INTS, 1) if storage == PAIRS else (FLOATS, STEP // LANES)
    cells = [(line, row) for line in range(height) for row in range(rows)]
    registers = {cell: cgutils.alloca_once(builder, FLOATS) for cell in cells}
    # LLVM turns a known mask into a blend, which takes the multiply-add's place in some CPUs' pipes.
    odd = emit.broadcast(emit.opaque(I32(_HIGH_HALF)))
    with cgutils.for_range(builder, I64(PANEL // height)) as tile:
        tile_sums = emit.at(sums, tile.index, height * rows * VECTOR_BYTES)
        homes = {(line, row): emit.at(tile_sums, (line * rows + row) * VECTOR_BYTES) for line, row in cells}
        first = emit.at(emit.pointer(address), builder.mul(tile.index, I64(height)), stride)
        for cell in cells:
            builder.store(emit.load(homes[cell]), registers[cell])
        with cgutils.for_range(builder, steps) as step:
            done = builder.add(builder.mul(tile.index, steps), step.index)
            _prefetch_streams(emit, done, lines, (ahead_address, stream_bytes, pace))
            column = emit.at(first, step.index, STEP * ITEM_BYTES[storage])
            if storage in NUMBERS:
                for line in range(height):
                    emit.prefetch(emit.at(emit.at(column, line, stride), _NEAR), level=1)
            values = emit.at(inputs, step.index, rows * vectors * VECTOR_BYTES)
            for vector in range(vectors):
                builder.fence("seq_cst", "singlethread")  # or LLVM keeps loads for later, and spills the sums
                starts = [emit.at(column, line, stride) for line in range(height)]
                factors = [_weights(emit, storage, start, vector, odd) for start in starts]
                for row in range(rows):
                    value = emit.load(emit.at(values, (row * vectors + vector) * VECTOR_BYTES), kind)
                    for line, factor in enumerate(factors):
                        register = registers[line, row]
                        builder.store(emit.multiply_add(factor, value, builder.load(register)), register)
        for cell in cells:
            emit.store(builder.load(registers[cell]), homes[cell])


def _prefetch_streams(emit: Emitter, done: ir.Value, lines: int, ahead: tuple[ir.Value, ir.Value, ir.Value]) -> None:
    """`lines` cache lines for each step that is `done`, from the streams in turn."""
    builder, (address, stream_bytes, pace) = emit.builder, ahead
    for line in range(lines):
        if lines % STREAMS:
            number = builder.add(builder.mul(done, I64(lines)), I64(line))
            stream, place = builder.urem(number, I64(STREAMS)), builder.udiv(number, I64(STREAMS))
        else:  # the same, in a form that LLVM turns into a moving pointer
            stream = I64(line % STREAMS)
            place = builder.add(builder.mul(done, I64(lines // STREAMS)), I64(line // STREAMS))
        emit.prefetch(emit.at(emit.at(emit.pointer(address), stream, stream_bytes), place, pace))


def _weights(emit: Emitter, storage: int, step: ir.Value, vector: int, odd: ir.Value) -> ir.Value:
    """One vector of a step. bfloat16 comes as even then odd weights, which takes one instruction rather than two."""
    if storage == PAIRS:
        return emit.load(step, INTS)
    if storage != BFLOAT16:
        return emit.widen(storage, emit.at(step, vector * LANES * ITEM_BYTES[storage]))
    builder, pairs = emit.builder, emit.load(emit.at(step, vector // 2 * VECTOR_BYTES), INTS)
    bits = builder.and_(pairs, odd) if vector % 2 else builder.shl(pairs, INTS([16] * LANES))
    return builder.bitcast(bits, FLOATS)


@operation(types.void, AS_GIVEN, INT, INT, INT)
def pack_step(emit: Emitter, storage: int, numbers: ir.Value, source: ir.Value, home: ir.Value) -> None:
    """Copy `STEP` inputs, stored as `numbers`, in the form and order in which `add_dots` takes the weights."""

    def case(known: int) -> None:
        for vector in range(1 if known == PAIRS else STEP // LANES):
            if storage == INT8:
                value = emit.widen(known, emit.at(emit.pointer(source), vector * LANES * ITEM_BYTES[known]))
            else:
                value = _weights(emit, known, emit.pointer(source), vector, constant(INTS, _HIGH_HALF))
            emit.store(value, emit.at(emit.pointer(home), vector * VECTOR_BYTES))

    emit.choose(numbers if storage == INT8 else storage, NUMBERS, case)


@operation(VECTOR, INT, INT)
def sum_each(emit: Emitter, address: ir.Value, stride: ir.Value) -> ir.Value:
    """The sums of `LANES` vectors that lie `stride` bytes apart, as one vector."""
    vectors = [emit.load(emit.at(emit.pointer(address), index, stride)) for index in range(LANES)]
    evens, odds = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [emit.builder.fadd(emit.shuffle(*pair, evens), emit.shuffle(*pair, odds)) for pair in pairs]
    return vectors[0]


@operation(types.void, AS_GIVEN, INT, THREE, INT, TWO)
def add_multiples(emit: Emitter, storage: int, rows: ir.Value, weights: Any, factors: Any, sums: Any) -> None:
    """Add `DEPTH` weight rows, times `factors`, [rows, DEPTH], to each of `rows` rows of sums.

    `weights` is (address, bytes a row, vectors), and `sums` is (address, bytes a row).
    """
    builder = emit.builder
    (address, stride, vectors), (sums, sums_stride) = weights, sums
    with cgutils.for_range(builder, vectors) as vector:
        column = emit.at(emit.pointer(address), vector.index, LANES * ITEM_BYTES[storage])
        lines = [emit.widen(storage, emit.at(column, line, stride)) for line in range(DEPTH)]
        for line in range(DEPTH):
            emit.prefetch(emit.at(column, DEPTH + line, stride))
        with cgutils.for_range(builder, rows) as row:
            home = emit.at(emit.at(emit.pointer(sums), row.index, sums_stride), vector.index, VECTOR_BYTES)
            total, own = emit.load(home), emit.at(emit.pointer(factors), row.index, 4 * DEPTH)
            for index, line in enumerate(lines):
                total = emit.multiply_add(line, emit.broadcast(emit.load(emit.at(own, 4 * index), FLOAT)), total)
            emit.store(total, home)

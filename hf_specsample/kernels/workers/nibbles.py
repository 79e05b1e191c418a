"""The 4-bit format, and the vector operations that write and read it.

A line of weights is cut into groups. Each group is mixed by a Hadamard matrix, which spreads out its outliers, and
is then stored as a byte for its scale and a code for each weight. The inputs are mixed alike, so products stand.

`LANES` lines make a tile, in which each line has its own 32-bit lane, so no sum is ever taken across a vector.
A matrix is one run of bytes:

    codes    [tiles, groups, WORDS, LANES, 4]   byte b of word w holds weights 4w + b (low) and 32 + 4w + b (high)
    scales   [tiles, groups, LANES]             in units of the line's own scale
    balance  [depth] float32                    the inputs are multiplied by it before they are mixed

That is 4.125 bits a weight. It is never saved, so it may change. Inputs are rounded to bytes, so that products are
integer dot products and a step is bound by memory.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .compiling import helper
from .emitter import (
    FLOAT,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTS,
    ITEM_BYTES,
    LANES,
    LINE,
    MULTIPLIES_BYTES,
    NUMBERS,
    ROUNDER,
    SUMS_BYTES,
    VECTOR_BYTES,
    Emitter,
    constant,
)
from .intrinsics import INT, THREE, TWO, operation, parts

GROUP = 64  # weights
WORDS = GROUP // 8
GROUP_BYTES = WORDS * VECTOR_BYTES  # of a tile's codes
INPUT_BYTES = GROUP + 8  # of a group of inputs: its bytes, then their scale and the offset of a sum, as float32
LARGEST_INPUT = 127
MOST_ROWS = 4  # of inputs, that share the unpacking of a tile

# What each code stands for is its level less MIDDLE. Mixed weights are bell-shaped, so levels crowd near the middle,
# by a cubic. That takes a table, and a CPU that cannot look one up in a vector gets even steps.
_BEND = 0.25 if MULTIPLIES_BYTES else 0.0
MIDDLE = 63.0 if MULTIPLIES_BYTES else 7.5
_HALF = 7.5  # the middle of the codes
_STEPS = [code / _HALF - 1 for code in range(16)]
LEVELS = tuple(round(MIDDLE * (1 + step * (1 - _BEND + _BEND * step**2))) for step in _STEPS)
_UNBEND = 1.5 * _BEND  # of a parabola that undoes the cubic closely enough

_REACHES = (0.85, 0.91, 0.97, 1.03)  # tried for the outermost level, as shares of the group's largest weight
_TINY = 1e-30
_STREAMS = 2  # parts of a tile that are prefetched side by side
_SHORT_SUMS = (2**15 - 1) // (2 * LARGEST_INPUT * LEVELS[-1])  # pairs of products that a 16-bit lane can hold

_GROUP_FLOATS = ir.VectorType(FLOAT, GROUP)
_BYTES, _SHORTS = ir.VectorType(I8, VECTOR_BYTES), ir.VectorType(I16, 2 * LANES)
_X86 = {4: ("ssse3", "sse2", ".128"), 8: ("avx2", "avx2", ""), 16: ("avx512", "avx512", ".512")}


@helper
def sections(width: int, depth: int) -> tuple[int, int, int]:
    """Where a matrix's scales and balance begin, and where it ends, in bytes."""
    groups = parts(width, LANES) * (depth // GROUP)
    scales = groups * GROUP_BYTES
    balance = scales + groups * LANES
    return scales, balance, balance + 4 * depth


@operation(types.float32, INT, INT, INT, INT)
def round_weights(emit: Emitter, numbers: ir.Value, source: ir.Value, factors: ir.Value, codes: ir.Value) -> ir.Value:
    """Write the codes of the group at `source` times `factors` into the lane at `codes`. Returns its scale."""
    builder, weights = emit.builder, _mixed(emit, numbers, source, factors)
    largest = _largest(emit, weights)
    units = builder.fmul(weights, _spread(emit, builder.fdiv(FLOAT(1), largest)))
    best = _fit(emit, units, _REACHES[0])
    for reach in _REACHES[1:]:
        fit = _fit(emit, units, reach)
        is_better = builder.fcmp_ordered(">", fit[0], best[0])
        best = tuple(builder.select(is_better, *both) for both in zip(fit, best, strict=True))
    _, scale, chosen = best
    chosen = _as_bytes(emit, chosen)
    low, high = (emit.shuffle(chosen, chosen, range(start, start + GROUP // 2)) for start in (0, GROUP // 2))
    words = builder.bitcast(builder.or_(low, builder.shl(high, constant(high.type, 4))), ir.VectorType(I32, WORDS))
    for word in range(WORDS):
        emit.store(builder.extract_element(words, I32(word)), emit.at(emit.pointer(codes), word, VECTOR_BYTES))
    return builder.fmul(scale, largest)


def _fit(emit: Emitter, units: ir.Value, reach: float) -> tuple[ir.Value, ...]:
    """For weights from -1 to 1: how much of their square the codes explain, the least-squares scale, and the codes."""
    builder = emit.builder

    def times(vector: ir.Value, factor: float, addend: float = 0.0) -> ir.Value:
        product = builder.fmul(vector, constant(_GROUP_FLOATS, factor), flags=["contract"])
        return builder.fadd(product, constant(_GROUP_FLOATS, addend), flags=["contract"]) if addend else product

    def nearest(vector: ir.Value) -> ir.Value:
        return times(times(vector, 1, ROUNDER), 1, -ROUNDER)

    units_in_reach = times(units, 1 / reach)
    for relation, bound in (("<", constant(_GROUP_FLOATS, 1)), (">", constant(_GROUP_FLOATS, -1))):
        units_in_reach = builder.select(builder.fcmp_ordered(relation, units_in_reach, bound), units_in_reach, bound)
    straight = builder.fmul(units_in_reach, times(emit.magnitude(units_in_reach), -_UNBEND, 1 + _UNBEND))
    codes = nearest(times(straight, _HALF, _HALF))
    steps = times(codes, 1 / _HALF, -1)
    levels = builder.fmul(steps, times(builder.fmul(steps, steps), _BEND * MIDDLE, (1 - _BEND) * MIDDLE))
    overlap = emit.fold_lanes(builder.fmul(levels, units), builder.fadd)
    scale = builder.fdiv(overlap, emit.fold_lanes(builder.fmul(levels, levels), builder.fadd))
    return builder.fmul(overlap, scale), scale, codes


@operation(types.void, INT, INT, INT, INT)
def round_inputs(emit: Emitter, numbers: ir.Value, source: ir.Value, factors: ir.Value, home: ir.Value) -> None:
    """Write the group at `source` times `factors` as `INPUT_BYTES` at `home`."""
    builder, inputs, home = emit.builder, _mixed(emit, numbers, source, factors), emit.pointer(home)
    scale = builder.fmul(_largest(emit, inputs), FLOAT(1 / LARGEST_INPUT))
    codes = _as_bytes(emit, builder.fmul(inputs, _spread(emit, builder.fdiv(FLOAT(1), scale))))
    total = builder.sitofp(emit.fold_lanes(builder.sext(codes, ir.VectorType(I16, GROUP)), builder.add), FLOAT)
    emit.store(codes, home)
    emit.store(scale, emit.at(home, GROUP))
    emit.store(builder.fmul(builder.fmul(total, FLOAT(-MIDDLE)), scale), emit.at(home, GROUP + 4))


def _mixed(emit: Emitter, numbers: ir.Value, source: ir.Value, factors: ir.Value) -> ir.Value:
    """A group times its factors, and then times Sylvester's Hadamard matrix."""
    builder = emit.builder

    def widened(known: int) -> ir.Value:
        pieces = [emit.at(emit.pointer(source), first * ITEM_BYTES[known]) for first in range(0, GROUP, LANES)]
        vectors = [emit.widen(known, piece) for piece in pieces]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [emit.shuffle(left, right, range(2 * left.type.count)) for left, right in pairs]
        return vectors[0]

    group = builder.fmul(emit.choose(numbers, NUMBERS, widened), emit.load(emit.pointer(factors), _GROUP_FLOATS))
    for bit in (1 << power for power in range(GROUP.bit_length() - 1)):
        signs = _GROUP_FLOATS([-1.0 if index & bit else 1.0 for index in range(GROUP)])
        partners = emit.shuffle(group, group, [index ^ bit for index in range(GROUP)])
        group = emit.multiply_add(group, signs, partners)
    return group


def _largest(emit: Emitter, group: ir.Value) -> ir.Value:
    """In magnitude. It is never 0."""
    return emit.builder.fadd(emit.fold_lanes(emit.magnitude(group), emit.larger), FLOAT(_TINY))


def _spread(emit: Emitter, scalar: ir.Value) -> ir.Value:
    vector = emit.broadcast(scalar)
    return emit.shuffle(vector, vector, [0] * GROUP)


def _as_bytes(emit: Emitter, group: ir.Value) -> ir.Value:
    """The nearest integers."""
    bits = emit.builder.bitcast(emit.builder.fadd(group, constant(_GROUP_FLOATS, ROUNDER)), ir.VectorType(I32, GROUP))
    return emit.builder.trunc(bits, ir.VectorType(I8, GROUP))


@operation(types.void, INT, THREE, TWO, INT, TWO)
def multiply_tile(emit: Emitter, rows: ir.Value, tile: Any, inputs: Any, sums: ir.Value, ahead: Any) -> None:
    """Write the products of a tile and up to `MOST_ROWS` rows of rounded inputs to `sums`, [rows, LANES].

    `tile` is (codes, scales, groups), and `inputs` is (address, bytes a row). `ahead` has the codes and scales of a
    tile to prefetch meanwhile.
    """
    emit.choose(rows, range(1, MOST_ROWS + 1), lambda count: _emit_tile(emit, count, tile, inputs, sums, ahead))


def _emit_tile(emit: Emitter, rows: int, tile: Any, inputs: Any, sums: ir.Value, ahead: Any) -> None:
    builder, (codes, scales, groups) = emit.builder, tile
    totals = [cgutils.alloca_once_value(builder, constant(FLOATS, 0)) for _ in range(rows)]
    stream_step = GROUP_BYTES // _STREAMS
    stream_bytes = builder.mul(groups, I64(stream_step))
    with cgutils.for_range(builder, groups) as group:
        emit.prefetch(emit.at(emit.pointer(ahead[1]), group.index, LANES))
        coming = emit.at(emit.pointer(ahead[0]), group.index, stream_step)
        for offset in range(0, stream_step, LINE):
            for stream in range(_STREAMS):
                emit.prefetch(emit.at(emit.at(coming, stream, stream_bytes), offset))
        first_row = emit.at(emit.pointer(inputs[0]), group.index, INPUT_BYTES)
        own_inputs = [emit.at(first_row, row, inputs[1]) for row in range(rows)]
        dots = _group_dots(emit, emit.at(emit.pointer(codes), group.index, GROUP_BYTES), own_inputs)
        scale = emit.load(emit.at(emit.pointer(scales), group.index, LANES), ir.VectorType(I8, LANES))
        scale = builder.sitofp(builder.zext(scale, INTS), FLOATS)
        for dot, own, total in zip(dots, own_inputs, totals, strict=True):
            factor, offset = (emit.broadcast(emit.load(emit.at(own, GROUP + at), FLOAT)) for at in (0, 4))
            value = emit.multiply_add(builder.sitofp(dot, FLOATS), factor, offset)
            builder.store(emit.multiply_add(value, scale, builder.load(total)), total)
    for row, total in enumerate(totals):
        emit.store(builder.load(total), emit.at(emit.pointer(sums), row, VECTOR_BYTES))


def _group_dots(emit: Emitter, codes: ir.Value, inputs: list[ir.Value]) -> list[ir.Value]:
    """For each row of inputs, each line's sum of levels times bytes."""
    builder = emit.builder
    dots = [constant(INTS, 0)] * len(inputs)
    pairs = [constant(_SHORTS, 0)] * len(inputs)
    for step in range(2 * WORDS):
        word, is_high = divmod(step, 2)
        if not is_high:
            builder.fence("seq_cst", "singlethread")  # or LLVM unpacks all words first, and spills them
            both = emit.load(emit.at(codes, word, VECTOR_BYTES), INTS)
        levels = _levels(emit, builder.lshr(both, constant(INTS, 4 * is_high)))
        for row, own in enumerate(inputs):
            factors = emit.broadcast(emit.load(emit.at(own, 4 * word + is_high * GROUP // 2), I32))
            if SUMS_BYTES:
                dots[row] = emit.call("llvm.x86.avx512.vpdpbusd.512", INTS, dots[row], levels, factors)
                continue
            pairs[row] = builder.add(pairs[row], _pair_products(emit, levels, factors))
            if (step + 1) % _SHORT_SUMS == 0:
                dots[row] = builder.add(dots[row], _pair_sums(emit, pairs[row]))
                pairs[row] = constant(_SHORTS, 0)
    return dots


def _levels(emit: Emitter, words: ir.Value) -> ir.Value:
    """Of the low four bits of each byte."""
    builder = emit.builder
    codes = builder.and_(words, constant(INTS, 0x0F0F0F0F))
    if not MULTIPLIES_BYTES:
        return codes
    family, _, size = _X86[LANES]
    table = _BYTES(list(LEVELS) * (VECTOR_BYTES // len(LEVELS)))
    levels = emit.call(f"llvm.x86.{family}.pshuf.b{size}", _BYTES, table, builder.bitcast(codes, _BYTES))
    return builder.bitcast(levels, INTS)


def _pair_products(emit: Emitter, levels: ir.Value, factors: ir.Value) -> ir.Value:
    """Unsigned bytes times signed ones, with neighbours added."""
    builder = emit.builder
    if MULTIPLIES_BYTES:
        family, _, size = _X86[LANES]
        name = "pmaddubs.w" if LANES == 16 else "pmadd.ub.sw"
        operands = (builder.bitcast(operand, _BYTES) for operand in (levels, factors))
        return emit.call(f"llvm.x86.{family}.{name}{size}", _SHORTS, *operands)
    (even_levels, odd_levels), (even, odd) = (_halves(emit, builder.bitcast(v, _SHORTS)) for v in (levels, factors))
    return builder.add(builder.mul(even_levels, even), builder.mul(odd_levels, odd))


def _pair_sums(emit: Emitter, pairs: ir.Value) -> ir.Value:
    if MULTIPLIES_BYTES:
        _, family, _ = _X86[LANES]
        name = "pmaddw.d.512" if LANES == 16 else "pmadd.wd"
        return emit.call(f"llvm.x86.{family}.{name}", INTS, pairs, constant(_SHORTS, 1))
    return emit.builder.add(*_halves(emit, emit.builder.bitcast(pairs, INTS)))


def _halves(emit: Emitter, vector: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The signed low and high half of each lane."""
    bits = constant(vector.type, vector.type.element.width // 2)
    return emit.builder.ashr(emit.builder.shl(vector, bits), bits), emit.builder.ashr(vector, bits)

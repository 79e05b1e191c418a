"""`LANES` float32 numbers as one value in Numba, with +, - and *. Every lane is computed alike."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_model

from .compiling import helper
from .emitter import (
    FLOAT,
    FLOAT16,
    FLOAT32,
    FLOATS,
    I16,
    I32,
    INTS,
    ITEM_BYTES,
    LANES,
    NUMBERS,
    ROUNDER,
    Emitter,
    constant,
)
from .intrinsics import AS_GIVEN, INT, operation, read, write

_SMALLEST_POWER = -60.0  # exp is 0 below this, so that its products stay clear of the slow subnormal numbers
_LN2_PARTS = (0.693359375, math.log(2) - 0.693359375)  # the first is short enough to multiply exactly
_TERMS = 8  # of exp's series, for float32's precision


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"{__name__}.Vector")


VECTOR = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, FLOATS)


def _define_operator(symbol: Callable[..., Any], instruction: str) -> None:
    @operation(VECTOR, VECTOR, VECTOR)
    def apply(emit: Emitter, left: ir.Value, right: ir.Value) -> ir.Value:
        return getattr(emit.builder, instruction)(left, right)

    @overload(symbol)
    def implement(left, right):  # type: ignore[no-untyped-def]  # Numba compares the annotations with the lambda's
        return (lambda left, right: apply(left, right)) if left == right == VECTOR else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")

store = operation(types.void, AS_GIVEN, INT, INT, VECTOR)(Emitter.write)
spread = operation(VECTOR, types.float32)(Emitter.broadcast)
larger = operation(VECTOR, VECTOR, VECTOR)(Emitter.larger)
multiply_add = operation(VECTOR, VECTOR, VECTOR, VECTOR)(Emitter.multiply_add)


@operation(VECTOR, AS_GIVEN, INT, INT)
def load(emit: Emitter, storage: ir.Value | int, address: ir.Value, index: ir.Value) -> ir.Value:
    return emit.read(storage, address, index, vector=True)


@operation(VECTOR, INT, INT, INT, INT)
def load_first(emit: Emitter, storage: ir.Value, address: ir.Value, index: ir.Value, count: ir.Value) -> ir.Value:
    """Only `count` numbers are read. The other lanes are 0."""
    builder = emit.builder
    mask = builder.icmp_signed("<", INTS(list(range(LANES))), emit.broadcast(builder.trunc(count, I32)))

    def case(known: int) -> ir.Value:
        name, element = {FLOAT32: ("f32", FLOAT), FLOAT16: ("f16", ir.HalfType())}.get(known, ("i16", I16))
        kind = ir.VectorType(element, LANES)
        pointer = builder.bitcast(emit.at(emit.pointer(address), index, ITEM_BYTES[known]), kind.as_pointer())
        return emit.as_float(emit.call(f"llvm.masked.load.v{LANES}{name}.p0", kind, pointer, I32(1), mask, kind(None)))

    return emit.choose(storage, NUMBERS, case)


@helper
def copy(numbers: int, source: int, result: int, size: int) -> None:
    whole_vectors = size // LANES * LANES
    for index in range(0, whole_vectors, LANES):
        store(numbers, result, index, load(numbers, source, index))
    for index in range(whole_vectors, size):
        write(numbers, result, index, read(numbers, source, index))


@operation(VECTOR, INT, VECTOR)
def rounded(emit: Emitter, storage: ir.Value, vector: ir.Value) -> ir.Value:
    """As if stored and loaded again, which is what torch does between two operations."""
    return emit.choose(storage, NUMBERS, lambda known: emit.as_float(emit.narrow(known, vector)))


@operation(types.float32, VECTOR)
def largest_lane(emit: Emitter, vector: ir.Value) -> ir.Value:
    return emit.fold_lanes(vector, emit.larger)


@operation(types.float32, VECTOR)
def sum_lanes(emit: Emitter, vector: ir.Value) -> ir.Value:
    return emit.fold_lanes(vector, emit.builder.fadd)


@operation(VECTOR, VECTOR, VECTOR)
def times_sigmoid(emit: Emitter, factor: ir.Value, x: ir.Value) -> ir.Value:
    """factor / (1 + exp(-x))"""
    builder, one = emit.builder, constant(FLOATS, 1)
    decay = _exp(emit, builder.fneg(emit.magnitude(x)))
    above = builder.select(builder.fcmp_ordered(">", x, constant(FLOATS, 0)), factor, builder.fmul(factor, decay))
    return builder.fdiv(above, builder.fadd(one, decay))


def _exp(emit: Emitter, x: ir.Value) -> ir.Value:
    """For numbers up to 0: 2 ** whole * exp(rest), where x = whole * ln 2 + rest."""
    builder, rounder = emit.builder, constant(FLOATS, ROUNDER)
    shifted = emit.multiply_add(x, constant(FLOATS, 1 / math.log(2)), rounder)
    whole, rest = builder.fsub(shifted, rounder), x
    for part in _LN2_PARTS:
        rest = emit.multiply_add(whole, constant(FLOATS, -part), rest)
    series = constant(FLOATS, 1 / math.factorial(_TERMS - 1))
    for power in reversed(range(_TERMS - 1)):
        series = emit.multiply_add(series, rest, constant(FLOATS, 1 / math.factorial(power)))
    exponent = builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23))
    power_of_two = builder.add(exponent, builder.bitcast(constant(FLOATS, 1), INTS))
    result = builder.fmul(series, builder.bitcast(power_of_two, FLOATS))
    vanishes = builder.fcmp_ordered("<", x, constant(FLOATS, _SMALLEST_POWER))
    return builder.select(vanishes, constant(FLOATS, 0), result)


exp = operation(VECTOR, VECTOR)(_exp)

"""`LANES` float32 numbers as one value in Numba, with +, - and *. Every lane is computed alike."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from .emitter import FLOATS, INTS, LANES, NUMBERS, Emitter, constant
from .intrinsics import operation, reading, writing

_SMALLEST_POWER = -60.0  # exp is 0 below this, so that its products stay clear of the slow subnormal numbers
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits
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
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return operation(VECTOR, [VECTOR, VECTOR], lambda emit, *both: getattr(emit.builder, instruction)(*both))

    @overload(symbol)
    def implement(left, right):  # type: ignore[no-untyped-def]  # Numba compares the annotations with the lambda's
        return (lambda left, right: apply(left, right)) if left == right == VECTOR else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic(prefer_literal=True)
def load(_: Any, storage: Any, address: Any, index: Any) -> Any:
    return reading(VECTOR, storage, vector=True)


@intrinsic(prefer_literal=True)
def store(_: Any, storage: Any, address: Any, index: Any, vector: Any) -> Any:
    return writing(VECTOR, storage)


@intrinsic
def rounded(_: Any, storage: Any, vector: Any) -> Any:
    """As if stored and loaded again, which is what torch does between two operations."""

    def body(emit: Emitter, storage: ir.Value, vector: ir.Value) -> ir.Value:
        return emit.choose(storage, NUMBERS, lambda known: emit.as_float(emit.narrow(known, vector)))

    return operation(VECTOR, [types.int64, VECTOR], body)


@intrinsic
def spread(_: Any, scalar: Any) -> Any:
    return operation(VECTOR, [types.float32], Emitter.broadcast)


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Any:
    return operation(VECTOR, [VECTOR, VECTOR], _larger)


@intrinsic
def largest_lane(_: Any, vector: Any) -> Any:
    def body(emit: Emitter, vector: ir.Value) -> ir.Value:
        return emit.fold_lanes(vector, lambda left, right: _larger(emit, left, right))

    return operation(types.float32, [VECTOR], body)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    return operation(types.float32, [VECTOR], lambda emit, vector: emit.fold_lanes(vector, emit.builder.fadd))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """For numbers up to 0."""
    return operation(VECTOR, [VECTOR], _exp)


@intrinsic
def silu(_: Any, vector: Any) -> Any:
    def body(emit: Emitter, x: ir.Value) -> ir.Value:
        builder, one = emit.builder, constant(FLOATS, 1)
        decay = _exp(emit, builder.fneg(emit.call(f"llvm.fabs.v{LANES}f32", FLOATS, x)))
        above = builder.select(builder.fcmp_ordered(">", x, constant(FLOATS, 0)), x, builder.fmul(x, decay))
        return builder.fdiv(above, builder.fadd(one, decay))

    return operation(VECTOR, [VECTOR], body)


def _larger(emit: Emitter, left: ir.Value, right: ir.Value) -> ir.Value:
    return emit.builder.select(emit.builder.fcmp_ordered(">", left, right), left, right)


def _exp(emit: Emitter, x: ir.Value) -> ir.Value:
    """2 ** whole * exp(rest), where x = whole * ln 2 + rest."""
    builder, rounder = emit.builder, constant(FLOATS, _ROUNDER)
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

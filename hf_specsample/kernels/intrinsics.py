"""Small operations that Numba lacks. Addresses are plain integers, and `storage` must be a constant."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .emitter import I32, I64, ITEM_BYTES, Emitter


def operation(result: Any, arguments: list[Any], body: Callable[..., Any]) -> Any:
    """Numba's (signature, generator) for `body(emitter, *values)`. Constants reach it as Python integers."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        pairs = zip(arguments, values, strict=True)
        return body(Emitter(builder), *(getattr(kind, "literal_value", value) for kind, value in pairs))

    return result(*arguments), generate


@intrinsic(prefer_literal=True)
def read(_: Any, storage: Any, address: Any, index: Any) -> Any:
    def body(emit: Emitter, storage: int, address: ir.Value, index: ir.Value) -> ir.Value:
        return emit.widen(storage, emit.at(emit.pointer(address), index, ITEM_BYTES[storage]), vector=False)

    return operation(types.float32, [storage, types.int64, types.int64], body)


@intrinsic(prefer_literal=True)
def write(_: Any, storage: Any, address: Any, index: Any, value: Any) -> Any:
    def body(emit: Emitter, storage: int, address: ir.Value, index: ir.Value, value: ir.Value) -> None:
        emit.store(emit.narrow(storage, value), emit.at(emit.pointer(address), index, ITEM_BYTES[storage]))

    return operation(types.void, [storage, types.int64, types.int64, types.float32], body)


@intrinsic
def sum_lanes(_: Any, address: Any) -> Any:
    return operation(types.float32, [types.int64], lambda emit, at: emit.sum_lanes(emit.load(emit.pointer(at))))


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """The counter at `address`, which goes up by one. Threads share out work this way."""

    def body(emit: Emitter, address: ir.Value) -> ir.Value:
        return emit.builder.atomic_rmw("add", emit.builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")

    return operation(types.int64, [types.int64], body)


@intrinsic
def as_pointer(_: Any, address: Any) -> Any:
    return operation(types.voidptr, [types.int64], Emitter.pointer)


@intrinsic
def launch(_: Any, launcher: Any, worker: Any, job: Any, threads: Any) -> Any:
    """Run `worker(job)` on `threads` threads through OpenMP's `launcher`, or on this one if that is 0."""

    def body(emit: Emitter, launcher: ir.Value, worker: ir.Value, job: ir.Value, threads: ir.Value) -> None:
        builder = emit.builder

        def call(function: ir.Value, *values: ir.Value) -> None:
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            builder.call(builder.inttoptr(function, kind.as_pointer()), values)

        with builder.if_else(builder.icmp_signed("==", launcher, I64(0))) as (alone, together):
            with alone:
                call(worker, job)
            with together:
                call(launcher, worker, job, builder.trunc(threads, I32), I32(0))

    return operation(types.void, [types.int64] * 4, body)

"""Small operations that Numba lacks. Addresses are plain integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import helper
from .emitter import I8, I32, I64, ITEM_BYTES, LINE, NUMBERS, Emitter

TWO, THREE = types.UniTuple(types.int64, 2), types.UniTuple(types.int64, 3)


def operation(result: Any, arguments: list[Any], body: Callable[..., Any]) -> Any:
    """Numba's (signature, generator) for `body(emitter, *values)`. Constants and tuples reach it as Python's own."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        def unwrap(kind: Any, value: ir.Value) -> Any:
            if isinstance(kind, types.UniTuple):
                return cgutils.unpack_tuple(builder, value)
            return getattr(kind, "literal_value", value)

        return body(Emitter(builder), *map(unwrap, arguments, values))

    return result(*arguments), generate


def reading(result: Any, storage: Any, *, vector: bool) -> Any:
    """The operation (storage, address, index) that gives float32."""

    def body(emit: Emitter, storage: Any, address: ir.Value, index: ir.Value) -> ir.Value:
        def case(known: int) -> ir.Value:
            return emit.widen(known, emit.at(emit.pointer(address), index, ITEM_BYTES[known]), vector=vector)

        return emit.choose(storage, NUMBERS, case)

    return operation(result, [storage, types.int64, types.int64], body)


def writing(value: Any, storage: Any) -> Any:
    """The operation (storage, address, index, value) that rounds and stores float32."""

    def body(emit: Emitter, storage: Any, address: ir.Value, index: ir.Value, value: ir.Value) -> None:
        def case(known: int) -> None:
            emit.store(emit.narrow(known, value), emit.at(emit.pointer(address), index, ITEM_BYTES[known]))

        emit.choose(storage, NUMBERS, case)

    return operation(types.void, [storage, types.int64, types.int64, value], body)


@intrinsic(prefer_literal=True)
def read(_: Any, storage: Any, address: Any, index: Any) -> Any:
    return reading(types.float32, storage, vector=False)


@intrinsic(prefer_literal=True)
def write(_: Any, storage: Any, address: Any, index: Any, value: Any) -> Any:
    return writing(types.float32, storage)


@intrinsic
def read_byte(_: Any, address: Any) -> Any:
    return operation(types.int8, [types.int64], lambda emit, address: emit.load(emit.pointer(address), I8))


@intrinsic
def write_byte(_: Any, address: Any, value: Any) -> Any:
    def body(emit: Emitter, address: ir.Value, value: ir.Value) -> None:
        emit.store(emit.builder.trunc(value, I8), emit.pointer(address))

    return operation(types.void, [types.int64, types.int64], body)


@intrinsic
def read_eight_bytes(_: Any, address: Any) -> Any:
    return operation(types.int64, [types.int64], lambda emit, address: emit.load(emit.pointer(address), I64))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return operation(types.void, [types.int64], lambda emit, address: emit.prefetch(emit.pointer(address)))


@helper
def touch_pages(address: int, stride: int, count: int) -> None:
    """Have the CPU look up these pages side by side. Met one at a time, each would hold up the prefetches behind it."""
    for page in range(count):
        prefetch(address + page * stride)


@intrinsic
def record_at(_: Any, layout: Any, address: Any) -> Any:
    """The record at `address`, in place. `layout` is a structured dtype."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(values[1], context.get_value_type(layout.dtype))

    return layout.dtype(layout, types.int64), generate


@helper
def parts(size: int, part: int) -> int:
    """How many of `part` it takes to cover `size`."""
    return (size + part - 1) // part


@helper
def even_part(size: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return parts(size, parts(size, most))


@helper
def allocate(size: int) -> tuple[Any, int]:
    """An array, to be kept alive, and the address of `size` bytes in it that begin a cache line."""
    array = np.empty(size + LINE, np.uint8)
    return array, parts(np.int64(array.ctypes.data), LINE) * LINE


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """Numba frees an array after its last use, which the use of its address does not count as."""
    return operation(types.void, [array], lambda emit, array: None)


@intrinsic
def take_ticket(_: Any, address: Any) -> Any:
    """The counter at `address`, which goes up by one. Threads share out work this way."""

    def body(emit: Emitter, address: ir.Value) -> ir.Value:
        return emit.builder.atomic_rmw("add", emit.builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")

    return operation(types.int64, [types.int64], body)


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

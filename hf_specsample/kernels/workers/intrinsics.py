"""Small operations that Numba lacks. Addresses are plain integers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import helper
from .emitter import I8, I64, LINE, Emitter

INT = types.int64
TWO, THREE = types.UniTuple(INT, 2), types.UniTuple(INT, 3)
AS_GIVEN = None  # the argument keeps the type that the caller gives it, so a constant stays one


def operation(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `body(emitter, *values)` a function that workers call as `body(*values)`, with these Numba types.

    The body runs as the worker is compiled. Constants and tuples reach it as Python's own.
    """

    def define(body: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
            def unwrap(kind: Any, value: ir.Value) -> Any:
                if isinstance(kind, types.UniTuple):
                    return cgutils.unpack_tuple(builder, value)
                return getattr(kind, "literal_value", value)

            return body(Emitter(builder), *map(unwrap, signature.args, values))

        @functools.wraps(body)
        def typed(context: Any, *given: Any) -> Any:
            kinds = [actual if kind is AS_GIVEN else kind for kind, actual in zip(arguments, given, strict=True)]
            return result(*kinds), generate

        return intrinsic(prefer_literal=AS_GIVEN in arguments)(typed)

    return define


@operation(types.float32, AS_GIVEN, INT, INT)
def read(emit: Emitter, storage: ir.Value | int, address: ir.Value, index: ir.Value) -> ir.Value:
    return emit.read(storage, address, index, vector=False)


write = operation(types.void, AS_GIVEN, INT, INT, types.float32)(Emitter.write)


@operation(types.int8, INT)
def read_byte(emit: Emitter, address: ir.Value) -> ir.Value:
    return emit.load(emit.pointer(address), I8)


@operation(types.void, INT, INT)
def write_byte(emit: Emitter, address: ir.Value, value: ir.Value) -> None:
    emit.store(emit.builder.trunc(value, I8), emit.pointer(address))


@operation(INT, INT)
def read_eight_bytes(emit: Emitter, address: ir.Value) -> ir.Value:
    return emit.load(emit.pointer(address), I64)


@operation(types.void, INT)
def prefetch(emit: Emitter, address: ir.Value) -> None:
    emit.prefetch(emit.pointer(address))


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

    return layout.dtype(layout, INT), generate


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


@operation(types.void, AS_GIVEN)
def keep_alive(emit: Emitter, array: ir.Value) -> None:
    """Numba frees an array after its last use, which the use of its address does not count as."""


@operation(INT, INT)
def take_ticket(emit: Emitter, address: ir.Value) -> ir.Value:
    """The counter at `address`, which goes up by one. Threads share out work this way."""
    return emit.builder.atomic_rmw("add", emit.builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")


@operation(types.void, INT, INT)
def call(emit: Emitter, worker: ir.Value, job: ir.Value) -> None:
    """The C function at the address `worker`, on this thread."""
    kind = ir.FunctionType(ir.VoidType(), [I64])
    emit.builder.call(emit.builder.inttoptr(worker, kind.as_pointer()), [job])

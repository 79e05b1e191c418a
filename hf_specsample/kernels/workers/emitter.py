"""What this CPU offers, and LLVM vector operations on raw addresses."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

# How numbers are stored. Sums are always float32. PAIRS is bfloat16 that the CPU multiplies without widening.
# INT4 has a layout of its own (nibbles.py), and so no item size.
FLOAT32, BFLOAT16, FLOAT16, INT8, PAIRS, INT4 = range(6)
ITEM_BYTES = (4, 2, 2, 1, 2)

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FEATURE_LIST.split(",")
ARM = _TRIPLE.startswith(("aarch64", "arm64"))
CONVERTS_FLOAT16 = ARM or "+f16c" in _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
MULTIPLIES_PAIRS = LANES == 16 and "+avx512bf16" in _FEATURES
IS_ICE_LAKE = "+avx512vbmi" in _FEATURES and not MULTIPLIES_PAIRS  # or a close relative
MULTIPLIES_BYTES = {4: "+ssse3", 8: "+avx2", 16: "+avx512bw"}[LANES] in _FEATURES  # in pairs, and looks them up
SUMS_BYTES = LANES == 16 and MULTIPLIES_BYTES and "+avx512vnni" in _FEATURES  # four products into a 32-bit lane
HAS_BFLOAT16_MATRICES = "+amx-bf16" in _FEATURES or (ARM and "+bf16" in _FEATURES)
REGISTERS = 32 if ARM or LANES == 16 else 16
LINE = 64  # bytes in a cache line
VECTOR_BYTES = 4 * LANES
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's low bits

# How activations, caches, biases and norms may be stored.
NUMBERS = (FLOAT32, BFLOAT16, FLOAT16) if CONVERTS_FLOAT16 else (FLOAT32, BFLOAT16)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


def constant(kind: ir.Type, value: float) -> ir.Constant:
    """`value`, in every lane if `kind` is a vector."""
    return kind([value] * kind.count) if isinstance(kind, ir.VectorType) else kind(value)


def _shaped(kind: ir.Type, vector: bool) -> ir.Type:
    return ir.VectorType(kind, LANES) if vector else kind


class Emitter:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def pointer(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, I8.as_pointer())

    def at(self, pointer: ir.Value, index: ir.Value | int, stride: ir.Value | int = 1) -> ir.Value:
        index, stride = (I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.builder.gep(pointer, [self.builder.mul(index, stride)])

    def load(self, pointer: ir.Value, kind: ir.Type = FLOATS) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def multiply_add(self, left: ir.Value, right: ir.Value, total: ir.Value) -> ir.Value:
        if left.type == INTS:
            return self.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, left, right)
        return self.call(f"llvm.fmuladd.v{total.type.count}f32", total.type, left, right, total)

    def magnitude(self, vector: ir.Value) -> ir.Value:
        return self.call(f"llvm.fabs.v{vector.type.count}f32", vector.type, vector)

    def larger(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.fcmp_ordered(">", left, right), left, right)

    def prefetch(self, pointer: ir.Value, level: int = 2) -> None:
        """Into that level of the CPU's cache. It never faults, so it may run past the end of the weights."""
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.builder.shuffle_vector(vector, vector, INTS(None))

    def opaque(self, value: ir.Value) -> ir.Value:
        """The same integer, which the optimiser cannot see through."""
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)

    def choose(self, selector: ir.Value | int, options: Sequence[int], body: Callable[[int], Any]) -> Any:
        """`body(selector)`, emitted for each of `options` unless the selector is a constant."""
        if isinstance(selector, int):
            return body(selector)
        builder = self.builder
        cases = [builder.append_basic_block() for _ in options]
        after = builder.append_basic_block()
        switch = builder.switch(selector, cases[0])
        results = []
        for option, case in zip(options, cases, strict=True):
            switch.add_case(I64(option), case)
            builder.position_at_end(case)
            results.append((body(option), builder.block))
            builder.branch(after)
        builder.position_at_end(after)
        if results[0][0] is None:
            return None
        merged = builder.phi(results[0][0].type)
        for value, block in results:
            merged.add_incoming(value, block)
        return merged

    def read(self, storage: ir.Value | int, address: ir.Value, index: ir.Value, *, vector: bool) -> ir.Value:
        """From an array of `NUMBERS`, as float32."""

        def case(known: int) -> ir.Value:
            return self.widen(known, self.at(self.pointer(address), index, ITEM_BYTES[known]), vector=vector)

        return self.choose(storage, NUMBERS, case)

    def write(self, storage: ir.Value | int, address: ir.Value, index: ir.Value, value: ir.Value) -> None:
        """Round one float32, or a vector of them, into an array of `NUMBERS`."""

        def case(known: int) -> None:
            self.store(self.narrow(known, value), self.at(self.pointer(address), index, ITEM_BYTES[known]))

        self.choose(storage, NUMBERS, case)

    def widen(self, storage: int, pointer: ir.Value, *, vector: bool = True) -> ir.Value:
        """One stored number, or `LANES` of them, as float32."""
        stored = {FLOAT32: FLOAT, FLOAT16: ir.HalfType(), INT8: I8}.get(storage, I16)
        return self.as_float(self.load(pointer, _shaped(stored, vector)))

    def as_float(self, stored: ir.Value) -> ir.Value:
        """A 16-bit integer holds a bfloat16."""
        builder, vector = self.builder, isinstance(stored.type, ir.VectorType)
        element = stored.type.element if vector else stored.type
        floats, ints = _shaped(FLOAT, vector), _shaped(I32, vector)
        if element == I8:
            return builder.sitofp(stored, floats)
        if element == I16:
            return builder.bitcast(builder.shl(builder.zext(stored, ints), constant(ints, 16)), floats)
        return stored if element == FLOAT else builder.fpext(stored, floats)

    def narrow(self, storage: int, value: ir.Value) -> ir.Value:
        """One float32, or a vector of them, as it is stored: rounded to nearest even."""
        builder, vector = self.builder, value.type == FLOATS
        if storage == FLOAT32:
            return value
        if storage == FLOAT16:
            return builder.fptrunc(value, _shaped(ir.HalfType(), vector))
        ints = _shaped(I32, vector)
        bits = builder.bitcast(value, ints)
        odd = builder.and_(builder.lshr(bits, constant(ints, 16)), constant(ints, 1))
        rounded = builder.add(builder.add(bits, odd), constant(ints, 0x7FFF))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), constant(ints, 0x7FC00000), rounded)
        return builder.trunc(builder.lshr(rounded, constant(ints, 16)), _shaped(I16, vector))

    def shuffle(self, left: ir.Value, right: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(left, right, ir.VectorType(I32, len(lanes))(list(lanes)))

    def fold_lanes(self, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        width = vector.type.count
        while width > 1:
            width //= 2
            vector = combine(*(self.shuffle(vector, vector, range(start, start + width)) for start in (0, width)))
        return self.builder.extract_element(vector, I32(0))

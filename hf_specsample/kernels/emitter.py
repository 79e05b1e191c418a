"""What this CPU offers, and LLVM vector operations on raw addresses."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

# How numbers are stored. Sums are always float32. PAIRS is bfloat16 that the CPU multiplies without widening.
FLOAT32, BFLOAT16, FLOAT16, INT8, PAIRS = range(5)
ITEM_BYTES = (4, 2, 2, 1, 2)

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FEATURE_LIST.split(",")
_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
CONVERTS_FLOAT16 = _ARM or "+f16c" in _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
MULTIPLIES_PAIRS = LANES == 16 and "+avx512bf16" in _FEATURES
REGISTERS = 32 if _ARM or LANES == 16 else 16
LINE = 64  # bytes in a cache line

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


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
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, total)

    def prefetch(self, pointer: ir.Value) -> None:
        """Into the second-level cache. It never faults, so it may run past the end of the weights."""
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    def broadcast(self, scalar: ir.Value) -> ir.Value:
        vector = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.builder.shuffle_vector(vector, vector, INTS(None))

    def opaque(self, value: ir.Value) -> ir.Value:
        """The same integer, which the optimiser cannot see through."""
        return self.builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=False)

    def widen(self, storage: int, pointer: ir.Value, *, vector: bool = True) -> ir.Value:
        """One stored number, or `LANES` of them, as float32."""

        def shaped(kind: ir.Type) -> Any:
            return ir.VectorType(kind, LANES) if vector else kind

        builder = self.builder
        if storage == FLOAT32:
            return self.load(pointer, shaped(FLOAT))
        if storage == FLOAT16:
            return builder.fpext(self.load(pointer, shaped(ir.HalfType())), shaped(FLOAT))
        if storage == INT8:
            return builder.sitofp(self.load(pointer, shaped(I8)), shaped(FLOAT))
        bits = builder.zext(self.load(pointer, shaped(I16)), shaped(I32))
        return builder.bitcast(builder.shl(bits, INTS([16] * LANES) if vector else I32(16)), shaped(FLOAT))

    def narrow(self, storage: int, value: ir.Value) -> ir.Value:
        """One float32 as it is stored, rounded to nearest even."""
        builder = self.builder
        if storage == FLOAT32:
            return value
        if storage == FLOAT16:
            return builder.fptrunc(value, ir.HalfType())
        bits = builder.bitcast(value, I32)
        odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
        rounded = builder.trunc(builder.lshr(builder.add(builder.add(bits, odd), I32(0x7FFF)), I32(16)), I16)
        return builder.select(builder.fcmp_unordered("uno", value, value), I16(0x7FC0), rounded)

    def sum_lanes(self, vector: ir.Value) -> ir.Value:
        width = LANES
        while width > 1:
            width //= 2
            halves = [ir.VectorType(I32, width)(list(range(start, start + width))) for start in (0, width)]
            vector = self.builder.fadd(*(self.builder.shuffle_vector(vector, vector, half) for half in halves))
        return self.builder.extract_element(vector, I32(0))

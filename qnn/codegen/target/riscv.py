"""RISC-V, with and without the vector extension.

A vector is a pair of registers of the least length that the extension allows, 128 bits, so the
code runs on every length.
"""

from collections.abc import Sequence

import attrs

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Pointer, Vec, like, scalar_type, splat
from qnn.codegen.target.isa import SCALAR, FloatUnit, Isa, TowardZero, ties_away
from qnn.codegen.target.steps import DotStep, Effort, Operands, portable_dot
from qnn.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, DType
from qnn.target import Target, define_target

#: A rounding mode of fixed-point instructions, and one of float instructions.
_TIES_UP, _DOWN = 0, 2


@attrs.frozen
class _VectorStep(DotStep):
    """Multiplies vectors of weights by one element of each pixel, held in a scalar register."""

    def registers(self, pixels: int, vectors: int) -> int:
        return pixels * vectors + vectors + self.temporaries

    def effort(self, pixels: int, vectors: int) -> Effort:
        widening = vectors * (self.w == INT8)
        return Effort(pixels * vectors * self.cost + widening, pixels + 2 * vectors)

    def word(self, fn: Function, at: Operands, step: int, pixel: int, lanes: int) -> Vec:
        if self.x != INT8:
            return super().word(fn, at, step, pixel, lanes)
        byte = fn.load_scalar(at.pixels[pixel].plus(step), "i8", at.fixed)
        return fn.spread(fn.pure(f"sext i8 {byte} to i16"), INT16, lanes)


def _scalable(fn: Function, name: str, dtype: DType, operands: Sequence[Vec], *rest: int) -> Vec:
    """Call an intrinsic, which takes only vectors whose length is left to the CPU."""
    lanes = operands[0].lanes

    def types(dtype: DType) -> tuple[str, str]:
        # A unit of vscale is 64 bits.
        unit = Vec("", dtype, lanes // 2)
        return f"<vscale x {unit.type[1:]}", f"nx{unit.suffix}"

    def call(result: str, name: str, *typed: tuple[str, object]) -> str:
        fn.declarations.add(f"declare {result} @{name}({', '.join(t for t, _ in typed)})")
        return fn.pure(f"call {result} @{name}({', '.join(f'{t} {v}' for t, v in typed)})")

    arguments = []
    for x in operands:
        type_, suffix = types(x.dtype)
        insert = f"llvm.vector.insert.{suffix}.{x.suffix}"
        arguments += [(type_, call(type_, insert, (type_, "poison"), (x.type, x.ref), ("i64", 0)))]
    (type_, suffix), result = types(dtype), Vec("", dtype, lanes)
    overloads = [types(x.dtype)[1] for x in operands]
    overloads = overloads[1:] if name in ("vsmul", "vssra") else overloads
    numbers = [(fn.index_type, each) for each in (*rest, lanes)]
    name = ".".join(["llvm.riscv", name, suffix, *overloads, fn.index_type])
    found = call(type_, name, (type_, "poison"), *arguments, *numbers)
    extract = f"llvm.vector.extract.{result.suffix}.{suffix}"
    return result._replace(ref=call(result.type, extract, (type_, found), ("i64", 0)))


class _Truncating(Function):
    """Converts floats to integers without `vfcvt.rtz`, on which qemu 7.2 aborts."""

    def convert(self, opcode: str, x: Vec, dtype: DType) -> Vec:
        if opcode not in ("fptosi", "fptoui"):
            return super().convert(opcode, x, dtype)
        if dtype.itemsize == 4 and x.lanes in (2, 4, 8, 16):
            name = "vfcvt.xu.f.v" if x.dtype == FLOAT32 else "vfncvt.xu.f.w"
            size = _scalable(self, name, dtype, [self.intrinsic("fabs", x)], _DOWN)
            negated = self.binary("sub", like(size, 0), size)
            return self.select(self.compare("olt", x, 0), negated, size)
        result, real = Vec("poison", dtype, x.lanes), scalar_type(x.dtype)
        for lane in range(x.lanes):
            one = self.pure(f"{opcode} {real} {self.extract(x, lane)} to {scalar_type(dtype)}")
            result = self.insert(result, one, lane)
        return result


def _widening_multiply_add(fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
    # LLVM would multiply bytes into halves and then add, which is two instructions for each sum.
    x, w = (fn.resize(each, INT16) for each in (x, w))
    x, w = (each._replace(ref=fn.pure(f"freeze {each}")) for each in (x, w))
    return fn.binary("add", total, fn.binary("mul", fn.resize(x, INT32), fn.resize(w, INT32)))


class Vectors(FloatUnit):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.ports, self.load_cost, self.rounds_integers = 1, 0.5, True
        self.winograd = not target.small
        # With no `byte_step`, a depthwise layer widens each element once, and not for each tap.
        self.matrix_steps = (_VectorStep(INT8, INT8, INT32, 1, _widening_multiply_add),)
        # On a microcontroller, the higher cost keeps weights in 8 bits.
        cost = 3 if target.small else 1
        self.word_step = _VectorStep(INT16, INT16, INT32, 1, _widening_multiply_add, cost)
        self.float_step = _VectorStep(FLOAT32, FLOAT32, FLOAT32, 1, self.float_step.emit)

    def function(self) -> Function:
        return _Truncating(self.target.pointer_bytes)

    def _takes(self, x: Vec) -> bool:
        return x.lanes in (2, 4, 8, 16) and x.dtype.itemsize <= 4

    def multiply_rounding(self, fn: Function, x: Vec, y: Vec) -> Vec:
        if not self._takes(x):
            return super().multiply_rounding(fn, x, y)
        return _scalable(fn, "vsmul", x.dtype, (x, y), _TIES_UP)

    def shift_rounding(self, fn: Function, x: Vec, count: Vec, plain: bool) -> Vec:
        if not self._takes(x):
            return super().shift_rounding(fn, x, count, plain)
        return _scalable(fn, "vssra", x.dtype, (ties_away(fn, x, count, plain), count), _TIES_UP)

    def narrow(self, fn: Function, parts: Sequence[Vec], dtype: DType) -> Vec:
        low, high = dtypes.int_range(dtype)
        return fn.concat([fn.resize(fn.clamp(part, low, high), dtype) for part in parts])

    def round(self, fn: Function, x: Vec, mode: str) -> Vec:
        # LLVM would truncate with `vfcvt.rtz`, and call the C library for a lone float64.
        native = x.dtype == FLOAT32 and mode != "trunc"
        return super().round(fn, x, mode) if native else Isa.round(self, fn, x, mode)

    def nearest_int(self, fn: Function, x: Vec) -> Vec:
        if x.dtype != FLOAT32 or x.lanes < 2:
            return super().nearest_int(fn, x)
        return fn.call(f"llvm.lrint.v{x.lanes}i32.{x.suffix}", INT32, x.lanes, x)

    def gather(self, fn: Function, base: Pointer, offsets: Vec, dtype: DType) -> Vec:
        result, pointers = Vec("poison", dtype, offsets.lanes), f"<{offsets.lanes} x ptr>"
        places = fn.pure(f"getelementptr i8, ptr {fn.address(base)}, {offsets}")
        name = f"{result.type} @llvm.masked.gather.{result.suffix}.v{result.lanes}p0"
        mask = splat(1, BOOL, result.lanes)
        fn.declarations.add(f"declare {name}({pointers}, {mask.type}, {result.type})")
        operands = f"{pointers} align {dtype.itemsize} {places}, {mask}, {result}"
        return result._replace(ref=fn.emit(f"call {name}({operands})"))


@attrs.frozen
class _RegisterStep(DotStep):
    """Each lane is a register of its own, which takes a load, a multiply and an add."""

    def registers(self, pixels: int, vectors: int) -> int:
        return pixels * vectors + vectors + 1

    def effort(self, pixels: int, vectors: int) -> Effort:
        return Effort(4 * pixels * vectors, pixels + 2 * vectors)


class Registers(Isa):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.ports, self.load_cost = 1, 1
        self.byte_step = _RegisterStep(INT8, INT8, INT32, 1, portable_dot, 2)
        self.word_step = _RegisterStep(INT16, INT16, INT32, 1, portable_dot, 2)
        if target.small:
            self.toward_zero, self.narrows_together = TowardZero.IN_WORDS, False


class RegistersWithFloats(Registers, FloatUnit):
    pass


_RV32 = attrs.evolve(
    SCALAR,
    triples=("riscv32-none-elf",),
    isa=Registers,
    cpu="generic-rv32",
    features=("m", "c"),
    # Otherwise LLVM does all of a tile's multiplies before its adds, and spills the products.
    options=("+disable-misched-load-clustering", "+disable-latency-sched-heuristic"),
    abi="ilp32",
    registers=11,
)
_RV64 = attrs.evolve(
    _RV32,
    triples=("riscv64-linux-gnu", "riscv64-linux-musl"),
    isa=RegistersWithFloats,
    cpu="generic-rv64",
    features=("m", "a", "f", "d", "c"),
    abi="lp64d",
    pointer_bytes=8,
    small=False,
)

for _base in (_RV64, _RV32):
    _features = tuple(dict.fromkeys((*_base.features, "f", "d", "v")))
    _vectors = attrs.evolve(_base, name="rvv", isa=Vectors, features=_features, vector_bytes=32)
    define_target(attrs.evolve(_vectors, registers=15))  # the first pair is kept for masks
    define_target(_base)

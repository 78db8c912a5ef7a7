"""Vector code for each elementwise primitive, with the results that the interpreter defines."""

import numpy as np

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Vec, like
from qnn.codegen.passes.ops import DotPair, Flip, ScaleFloor, ScaleTrunc, ScaleWide, ScaleWord
from qnn.codegen.plan.proofs import Proof
from qnn.codegen.target import Isa
from qnn.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT16, INT32, UINT32, DType
from qnn.errors import UnsupportedError
from qnn.ir import Node, Op, Value
from qnn.op import prim

_OPCODES: dict[type[Op], str] = {
    prim.Add: "add",
    prim.Sub: "sub",
    prim.Mul: "mul",
    prim.And: "and",
    prim.Or: "or",
    prim.Xor: "xor",
}


def combine(fn: Function, kind: str, total: Vec, x: Vec) -> Vec:
    """One step of a reduction."""
    if kind in ("max", "min"):
        return fn.maximum(total, x) if kind == "max" else fn.minimum(total, x)
    return fn.arithmetic("add" if kind == "sum" else "mul", total, x)


def widen(fn: Function, x: Vec, dtype: DType) -> Vec:
    if x.dtype.kind != "f":
        return fn.resize(x, dtype)
    return x if x.dtype == dtype else fn.convert("fpext", x, dtype)


class Arithmetic:
    def __init__(self, fn: Function, isa: Isa) -> None:
        self.fn, self.isa = fn, isa
        #: What each rounded float was before, for conversions that round by themselves.
        self._unrounded: dict[str, tuple[Vec, str]] = {}

    def emit(self, node: Node, operands: list[Vec], proof: Proof) -> Vec:
        fn, op, x, y = self.fn, node.op, operands[0], operands[-1]
        is_float, in_range = x.dtype.kind == "f", Proof.IN_RANGE in proof
        if type(op) in _OPCODES:
            return fn.arithmetic(_OPCODES[type(op)], x, y)
        match op:
            case prim.Div() if is_float:
                return fn.binary("fdiv", x, y)
            case prim.Div():
                return self._divide(x, y, node.inputs[1], in_range)
            case prim.Min():
                return fn.minimum(x, y)
            case prim.Max():
                return fn.maximum(x, y)
            case prim.Shl() | prim.Shr():
                return self._shift(isinstance(op, prim.Shl), x, y, in_range)
            case prim.MulhRound():
                return self._multiply_high(x, y, in_range)
            case prim.ShrRound():
                count = y if in_range else fn.clamp(y, 0, 8 * x.dtype.itemsize - 1)
                return self.isa.shift_rounding(fn, x, count, Proof.PLAIN_SHIFT in proof)
            case prim.Compare():
                return self._compare(op.relation, x, y)
            case prim.Select():
                return fn.select(*operands)
            case prim.Cast():
                return self._cast(x, op.dtype, in_range)
            case prim.Bitcast():
                return fn.bitcast(x, op.dtype)
            case prim.Round():
                return self._round(x, op.mode)
            case prim.Abs() if is_float:
                return fn.intrinsic("fabs", x)
            case prim.Abs():
                return x if x.dtype.kind == "u" else fn.intrinsic("abs", x, "i1 false")
            case prim.Sqrt():
                return fn.intrinsic("sqrt", x)
            case prim.Clz():
                return fn.intrinsic("ctlz", x, "i1 false")
            case prim.Fma():
                return self.isa.fma(fn, *operands)
            case Flip():
                return fn.binary("xor", x, 128)._replace(dtype=node.outputs[0].dtype)
            case ScaleFloor():
                return self._scale_floor(op.signed, *operands)
            case ScaleWord():
                return self._scale_word(op, *operands)
            case ScaleTrunc():
                return self._scale_trunc(op, *operands)
            case ScaleWide():
                return self._scale_wide(op.signed, *operands)
            case DotPair():
                return self.isa.dot_pair(fn, x, *(fn.bitcast(v, INT16) for v in operands[1:]))
        raise UnsupportedError(f"{op.name} has no native code; give it a lowering to primitives")

    def _divide(self, x: Vec, y: Vec, divisor: Value, positive: bool) -> Vec:
        fn, signed = self.fn, x.dtype.kind == "i"
        zero, minus_one = fn.compare("eq", y, 0), fn.compare("eq", y, -1)
        if not positive:  # both would trap
            y = fn.select(fn.binary("or", zero, minus_one) if signed else zero, like(y, 1), y)
        elif divisor.rank:  # the lanes past the end of a row may hold zeros
            y = fn.maximum(y, like(y, 1))
        by_constant = divisor.data is not None and divisor.rank == 0
        if x.dtype.itemsize == 8 or by_constant or self.isa.target.small:
            result = fn.binary("sdiv" if signed else "udiv", x, y)
        else:
            # No CPU divides integer vectors, and float64 is exact for 32 bits.
            top, bottom = (fn.convert("sitofp" if signed else "uitofp", v, FLOAT64) for v in (x, y))
            result = fn.convert(
                "fptosi" if signed else "fptoui", fn.binary("fdiv", top, bottom), x.dtype
            )
        if positive:
            return result
        if signed:
            result = fn.select(minus_one, fn.binary("sub", like(x, 0), x), result)
        return fn.select(zero, like(x, 0), result)

    def _shift(self, left: bool, x: Vec, y: Vec, in_range: bool) -> Vec:
        fn, bits = self.fn, 8 * x.dtype.itemsize
        opcode = "shl" if left else "ashr" if x.dtype.kind == "i" else "lshr"
        if in_range:
            return fn.binary(opcode, x, y)
        if opcode == "ashr":
            return fn.binary(opcode, x, fn.intrinsic("umin", y, like(y, bits - 1)))
        return fn.select(fn.compare("ult", y, bits), fn.binary(opcode, x, y), like(x, 0))

    def _multiply_high(self, x: Vec, y: Vec, in_range: bool) -> Vec:
        fn, (least, most) = self.fn, dtypes.int_range(x.dtype)
        result = self.isa.multiply_rounding(fn, x, y)
        if in_range:
            return result
        return fn.select(fn.compare("eq", result, least), like(x, most), result)

    def _compare(self, relation: str, x: Vec, y: Vec) -> Vec:
        if x.dtype.kind == "f":
            return self.fn.compare("une" if relation == "ne" else f"o{relation}", x, y)
        sign = "" if relation in ("eq", "ne") else "s" if x.dtype.kind == "i" else "u"
        return self.fn.compare(sign + relation, x, y)

    def _round(self, x: Vec, mode: str) -> Vec:
        if mode == "away":
            under_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
            nudge = self.fn.intrinsic("copysign", like(x, under_half), x)
            x, mode = self.fn.binary("fadd", x, nudge), "trunc"
        result = self.isa.round(self.fn, x, mode)
        self._unrounded[result.ref] = (x, mode)
        return result

    def _cast(self, x: Vec, dtype: DType, in_range: bool) -> Vec:
        fn = self.fn
        if x.dtype == FLOAT16 != dtype:
            return self.isa.widen_halves(fn, x._replace(dtype=INT16))
        if dtype == FLOAT16 != x.dtype:
            return self.isa.narrow_to_halves(fn, x)._replace(dtype=dtype)
        if dtype == BOOL:
            return self._compare("ne", x, like(x, 0))
        if x.dtype.kind == "f":
            if dtype.kind != "f":
                return self._float_to_int(x, dtype, in_range)
            return fn.convert("fpext" if dtype == FLOAT64 else "fptrunc", x, dtype)
        if dtype.kind != "f":
            return fn.resize(x, dtype)
        if in_range:
            x = fn.resize(x, INT32)
        return fn.convert("sitofp" if x.dtype.kind == "i" else "uitofp", x, dtype)

    def _float_to_int(self, x: Vec, dtype: DType, in_range: bool) -> Vec:
        fn, (low, high) = self.fn, dtypes.int_range(dtype)
        wide = INT32 if dtype.itemsize < 4 else dtype
        opcode = "fptosi" if wide.kind == "i" else "fptoui"
        if in_range:
            before, mode = self._unrounded.get(x.ref, (x, "trunc"))
            if mode == "even" and wide == INT32:
                return fn.resize(self.isa.nearest_int(fn, before), dtype)
            return fn.resize(fn.convert(opcode, before if mode == "trunc" else x, wide), dtype)
        too_large = fn.compare("oge", x, float(high + 1))
        usable = fn.select(fn.compare("olt", x, float(high + 1)), x, like(x, 0))
        result = fn.convert(opcode, fn.maximum(usable, like(x, float(low))), wide)
        return fn.resize(fn.select(too_large, like(result, high), result), dtype)

    def _scale_floor(self, signed: bool, x: Vec, multiplier: Vec, addend: Vec, shift: Vec) -> Vec:
        fn = self.fn
        high = self.isa.multiply_high(
            fn, fn.binary("add", x, x) if signed else x, multiplier, addend, 32
        )
        if signed:
            high = fn.binary("add", high, fn.binary("ashr", x, 31))
        return fn.binary("ashr", high, shift)

    def _scale_word(self, op: ScaleWord, x: Vec, multiplier: Vec, addend: Vec, shift: Vec) -> Vec:
        fn = self.fn
        high = self.isa.high_word(fn, x, multiplier, addend, op.doubled, op.rounded)
        if op.signed:
            high = fn.binary("add", high, fn.binary("ashr", x, 31))
        return fn.binary("ashr", high, fn.resize(shift, INT32))

    def _scale_wide(self, signed: bool, x: Vec, ratio: Vec, offset: Vec) -> Vec:
        fn = self.fn
        size = fn.intrinsic("abs", x, "i1 false") if signed else x
        product = fn.binary("fmul", fn.convert("sitofp", size, FLOAT64), ratio)
        words = fn.bitcast(fn.binary("fadd", product, offset), INT32)
        whole = fn.binary("sub", fn.shuffle(words, range(1, words.lanes, 2)), ScaleWide.BIAS_WORD)
        if not signed:
            return whole
        sign = fn.binary("ashr", x, 31)
        return fn.binary("sub", fn.binary("xor", whole, sign), sign)

    def _scale_trunc(
        self, op: ScaleTrunc, x: Vec, high: Vec, offset: Vec, low: Vec | None = None
    ) -> Vec:
        fn = self.fn
        f = fn.bitcast(x, FLOAT32) if op.as_bits else fn.convert("sitofp", x, FLOAT32)
        if op.signed:
            sign = fn.binary("and", fn.bitcast(x, UINT32), 2**31)
            offset = fn.bitcast(fn.binary("or", sign, fn.bitcast(offset, UINT32)), FLOAT32)
        small = offset if low is None else self.isa.fma(fn, f, low, offset)
        return self.isa.truncated_fma(fn, f, high, small)

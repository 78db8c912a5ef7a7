"""Writes the instructions that compute open sizes, to the same results as `dims.Evaluation`."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from qnn import dtypes
from qnn.codegen.llvm.text import Function, Index, literal
from qnn.dtypes import DType
from qnn.errors import UnsupportedError
from qnn.ir import Dim, Size, dims
from qnn.ir.dims import Condition, Factor, Formula, Piecewise, Real

_FLOATS = {"float32": ("float", "f32"), "float64": ("double", "f64")}
_serials = itertools.count()


def _float(dtype: str) -> tuple[str, str]:
    """The type, and its suffix in the name of an intrinsic."""
    if dtype not in _FLOATS:
        raise UnsupportedError(f"an open size is computed in {dtype}")
    return _FLOATS[dtype]


class SizeWriter:
    """Computes sizes where they are asked for, from the names that `given` supplies.

    In a kernel they are `hoisted` to its start, and formulas are given too, since the kernel may
    run in another rounding mode.
    """

    def __init__(
        self, fn: Function, given: Callable[[str | Formula], Index], hoisted: bool = False
    ) -> None:
        self._fn, self._given, self._hoisted = fn, given, hoisted
        self._emit = fn.at_entry if hoisted else fn.pure
        self._at_entry: dict[Dim | Factor, Index] = {}
        self._keys: dict[Dim | Factor, str] = {}

    def __call__(self, size: Size) -> Index:
        if not isinstance(size, Dim):
            return size
        return self._once(size, lambda: self._polynomial(size))

    def holds(self, condition: Condition) -> str:
        """An i1."""
        left, right, compare = self(condition.left), self(condition.right), self._compare
        if condition.relation == "broadcasts to":
            return self._emit(f"or i1 {compare('eq', left, right)}, {compare('eq', left, 1)}")
        return compare("eq" if condition.relation == "==" else "sle", left, right)

    def _once(self, part: Dim | Factor, emit: Callable[[], Index]) -> Index:
        if self._hoisted:
            if part not in self._at_entry:
                self._at_entry[part] = emit()
            return self._at_entry[part]
        return self._fn.once(self._keys.setdefault(part, f"size {next(_serials)}"), emit)

    def _binary(self, opcode: str, left: Index, right: Index) -> Index:
        return self._emit(f"{opcode} {self._fn.index_type} {self._fit(left)}, {self._fit(right)}")

    def _compare(self, predicate: str, left: Index, right: Index) -> str:
        return str(self._binary(f"icmp {predicate}", left, right))

    def _select(self, condition: str, left: Index, right: Index) -> Index:
        type_ = self._fn.index_type
        left, right = self._fit(left), self._fit(right)
        return self._emit(f"select i1 {condition}, {type_} {left}, {type_} {right}")

    def _fit(self, index: Index) -> Index:
        """A number too large for an index stands for "endless", and so saturates."""
        most = dtypes.qmax(self._fn.index_dtype)
        return max(-most, min(index, most)) if isinstance(index, int) else index

    def _polynomial(self, size: Dim) -> Index:
        terms = []
        for factors, coefficient in size.terms:
            parts = [*map(self._factor, factors), *[coefficient] * (coefficient != 1)] or [1]
            terms.append(functools.reduce(functools.partial(self._binary, "mul"), parts))
        return functools.reduce(functools.partial(self._binary, "add"), terms)

    def _factor(self, factor: Factor) -> Index:
        if isinstance(factor, Piecewise):
            return self._once(factor, lambda: self._call(factor))
        if isinstance(factor, str) or self._hoisted:
            return self._once(factor, lambda: self._given(factor))
        type_, (float_type, suffix) = self._fn.index_type, _float(factor.dtype)
        operand = f"{float_type} {self._real(factor, factor.dtype)}"
        return self._emit(self._fn.declare(type_, f"llvm.fptosi.sat.{type_}.{suffix}", [operand]))

    def _call(self, call: Piecewise) -> Index:
        left, right = self(call.left), self(call.right)
        if call.function != "floordiv":
            predicate = "slt" if call.function == "min" else "sgt"
            return self._select(self._compare(predicate, left, right), left, right)
        if isinstance(right, int) and right > 0:
            if dims.bounds(call.left)[0] >= 0:
                return self._binary("udiv", left, right)
            # Complementing a negative number, before and after, makes the division floor.
            sign = self._binary("ashr", left, 8 * self._fn.index_dtype.itemsize - 1)
            quotient = self._binary("udiv", self._binary("xor", left, sign), right)
            return self._binary("xor", quotient, sign)
        # LLVM leaves a division by 0 undefined, and one by -1 that overflows.
        trivial = self._compare("ule", self._binary("add", right, 1), 1)
        divisor = self._select(trivial, 1, right)
        quotient, rest = (self._binary(opcode, left, divisor) for opcode in ("sdiv", "srem"))
        opposed = self._compare("slt", self._binary("xor", rest, divisor), 0)
        above = self._emit(f"and i1 {opposed}, {self._compare('ne', rest, 0)}")
        floored = self._binary("sub", quotient, self._select(above, 1, 0))
        return self._select(trivial, self._binary("mul", left, right), floored)

    def _real(self, real: Real, dtype: str) -> str:
        type_ = _float(dtype)[0]
        if isinstance(real, Dim):
            return self._emit(f"sitofp {self._fn.index_type} {self(real)} to {type_}")
        if not isinstance(real, Formula):
            with np.errstate(over="ignore"):
                return literal(real, np.dtype(dtype))
        x = self._once(real, lambda: self._formula(real))
        if real.dtype == dtype:
            return str(x)
        opcode = "fpext" if real.dtype < dtype else "fptrunc"
        return self._emit(f"{opcode} {_float(real.dtype)[0]} {x} to {type_}")

    def _formula(self, formula: Formula) -> str:
        function, (type_, suffix) = formula.function, _float(formula.dtype)
        operands = [self._real(operand, formula.dtype) for operand in formula.operands]
        if function == "cast":
            return operands[0]
        if function in ("add", "sub", "mul", "div"):
            return self._emit(f"f{function} {type_} {', '.join(operands)}")
        if function in ("min", "max"):
            x, y = operands
            beyond = self._emit(f"fcmp {'olt' if function == 'min' else 'ogt'} {type_} {x}, {y}")
            first = self._emit(f"or i1 {beyond}, {self._emit(f'fcmp uno {type_} {x}, {x}')}")
            return self._emit(f"select i1 {first}, {type_} {x}, {type_} {y}")
        if function == "sqrt":
            operand = f"{type_} {operands[0]}"
            return self._emit(self._fn.declare(type_, f"llvm.sqrt.{suffix}", [operand]))
        return self._rounded(function, operands[0], np.dtype(formula.dtype))

    def _rounded(self, function: str, ref: str, dtype: DType) -> str:
        """By adding a number too large to hold a fraction, since not every CPU can round."""
        fn, limit = self._fn, 2.0 ** np.finfo(dtype).nmant
        x = fn.spread(ref, dtype, 1)
        size = fn.intrinsic("fabs", x)
        whole = fn.binary("fsub", fn.binary("fadd", size, limit), limit)
        whole = fn.select(fn.compare("olt", size, limit), fn.intrinsic("copysign", whole, x), x)
        if function != "round":
            past, back = ("ogt", -1) if function == "floor" else ("olt", 1)
            whole = fn.select(fn.compare(past, whole, x), fn.binary("fadd", whole, back), whole)
        return fn.extract(whole, 0)

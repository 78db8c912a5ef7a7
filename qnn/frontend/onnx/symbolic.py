"""Arithmetic on numbers that depend on open dimensions.

An integer is a `Size`, a truth value is a `Size` that is 0 or 1, and a float is a `Ratio`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import attrs
import numpy as np

from qnn.dtypes import DType
from qnn.ir import Dim, Op, Size, dims
from qnn.op import nn, prim

_MAX_BITS = 512
_TYPICAL_SIZE = 960


class Inexpressible(Exception):
    """The result is no expression over sizes, so it is left to be computed later."""


def is_natural(size: Size) -> bool:
    """Whether `size` is sure to be 0 or more."""
    return dims.bounds(size)[0] >= 0


def typical(size: Size) -> Size:
    """What an expression comes to when each open size is large."""

    def factor(each: str | dims.Call) -> Size:
        if isinstance(each, str):
            return _TYPICAL_SIZE
        call = dims.Call(each.function, typical(each.left), typical(each.right))
        return dims.substitute(Dim((((call,), 1),)), {})

    if isinstance(size, int):
        return size
    return sum(dims.product(map(factor, factors)) * times for factors, times in size.terms)


def less(x: Size, y: Size) -> Size:
    return dims.minimum(dims.maximum(y - x, 0), 1)


def truncating_division(x: Size, y: Size) -> Size:
    if y == 0 or not is_natural(y):
        raise Inexpressible
    return dims.maximum(x, 0) // y - dims.maximum(-x, 0) // y


@attrs.frozen
class Ratio:
    """A fraction whose denominator is positive."""

    numerator: Size
    denominator: Size = 1

    @staticmethod
    def of(number: float | Ratio) -> Ratio:
        """A float32 is taken for the simple fraction that it is nearest to, if there is one."""
        if isinstance(number, Ratio):
            return number
        if not math.isfinite(number):
            raise Inexpressible
        simple = Fraction(number).limit_denominator(4096)
        with np.errstate(over="ignore"):
            exact = simple if float(np.float32(float(simple))) == number else Fraction(number)
        return Ratio(exact.numerator, exact.denominator)

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)

    def __add__(self, other: Ratio) -> Ratio:
        total = self.numerator * other.denominator + other.numerator * self.denominator
        return Ratio(total, self.denominator * other.denominator)

    def __sub__(self, other: Ratio) -> Ratio:
        return self + -other

    def __mul__(self, other: Ratio) -> Ratio:
        return Ratio(self.numerator * other.numerator, self.denominator * other.denominator)

    def __truediv__(self, other: Ratio) -> Ratio:
        if other.numerator == 0 or not is_natural(other.numerator):
            raise Inexpressible
        return self * Ratio(other.denominator, other.numerator)

    def __float__(self) -> float:
        numerator, denominator = dims.static((self.numerator, self.denominator))
        return numerator / denominator

    def maximum(self, other: Ratio) -> Ratio:
        gap = self - other
        return other + Ratio(dims.maximum(gap.numerator, 0), gap.denominator)

    def minimum(self, other: Ratio) -> Ratio:
        return -(-self).maximum(-other)

    def clipped(self, op: nn.Clip) -> Ratio:
        result = self if op.low == -math.inf else self.maximum(Ratio.of(op.low))
        return result if op.high == math.inf else result.minimum(Ratio.of(op.high))

    def floor(self) -> Size:
        return self.numerator // self.denominator


def is_open(entry: object) -> bool:
    if isinstance(entry, Ratio):
        return not dims.is_static((entry.numerator, entry.denominator))
    return isinstance(entry, Dim)


def _unequal(x: Size, y: Size) -> Size:
    return less(x, y) + less(y, x)


def _cast(dtype: DType, x: Size | Ratio) -> Size | Ratio:
    if dtype.kind == "f":
        return x if isinstance(x, Ratio) else Ratio(x)
    if dtype.kind == "b":
        return _unequal(x.numerator if isinstance(x, Ratio) else x, 0)
    if dtype.kind != "i" or dtype.itemsize < 4:
        raise Inexpressible
    return truncating_division(x.numerator, x.denominator) if isinstance(x, Ratio) else x


_RELATIONS: dict[str, Callable[..., Size]] = {
    "lt": less,
    "le": lambda x, y: 1 - less(y, x),
    "ne": _unequal,
    "eq": lambda x, y: 1 - _unequal(x, y),
}
_ROUNDINGS: dict[str, Callable[[Ratio], Ratio]] = {
    "floor": lambda x: Ratio(x.floor()),
    "ceil": lambda x: Ratio(-(-x).floor()),
}
#: By the kind of the last operand's dtype.
_FUNCTIONS: dict[str, dict[type[Op], Callable[..., Any]]] = {
    "i": {
        prim.Add: operator.add,
        prim.Sub: operator.sub,
        prim.Mul: operator.mul,
        prim.Div: truncating_division,
        prim.Min: dims.minimum,
        prim.Max: dims.maximum,
        prim.Abs: lambda x: dims.maximum(x, -x),
        prim.Select: lambda condition, x, y: y + condition * (x - y),
    },
    "b": {
        prim.And: operator.mul,
        prim.Or: dims.maximum,
        prim.Xor: lambda x, y: x + y - 2 * x * y,
    },
    "f": {
        nn.Add: operator.add,
        nn.Sub: operator.sub,
        nn.Mul: operator.mul,
        nn.Div: operator.truediv,
        nn.Neg: operator.neg,
        nn.Minimum: Ratio.minimum,
        nn.Maximum: Ratio.maximum,
        nn.Relu: lambda x: x.maximum(Ratio(0)),
        nn.Abs: lambda x: x.maximum(-x),
        nn.Reciprocal: lambda x: Ratio(1) / x,
    },
}
ELEMENTWISE = (prim.Elementwise, nn.Round, nn.Clip, *_FUNCTIONS["f"])


def apply(op: Op, dtype: DType, *entries: Any) -> Size | Ratio:
    """An elementwise op on one entry of each operand, the last of which is of this dtype."""
    function = _FUNCTIONS.get(dtype.kind, {}).get(type(op))
    if dtype.kind == "f" and not isinstance(op, prim.Select):
        entries = tuple(Ratio.of(entry) for entry in entries)
    if isinstance(op, prim.Cast):
        return _cast(op.dtype, *entries)
    if isinstance(op, prim.Compare):
        function = _RELATIONS[op.relation]
        entries = ((entries[0] - entries[1]).numerator, 0) if dtype.kind == "f" else entries
    if isinstance(op, nn.Clip):
        function = functools.partial(Ratio.clipped, op=op)
    if isinstance(op, nn.Round):
        function = _ROUNDINGS.get(op.mode)
    if function is None:
        raise Inexpressible
    result: Size | Ratio = function(*entries)
    parts = attrs.astuple(result, recurse=False) if isinstance(result, Ratio) else (result,)
    if any(isinstance(part, int) and abs(part) >> _MAX_BITS for part in parts):
        raise Inexpressible
    return result

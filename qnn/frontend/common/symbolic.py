"""Arithmetic on numbers that depend on open dimensions.

An integer is a `Size`, a truth value is a `Size` that is 0 or 1, and a float is a `Formula`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from qnn.dtypes import DType
from qnn.ir import Dim, Op, Size, dims
from qnn.ir.dims import Formula, Real, formula
from qnn.op import nn, prim
from qnn.op.nn.base import Binary, Unary

_MAX_BITS = 512
_TYPICAL_SIZE = 960
#: A float step that is exact for open sizes up to this counts as exact.
_LONGEST_AXIS = 2**22
_HUGE = 3e38
_Ratio = tuple[Size, int]
_ON_NUMERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "min": dims.minimum,
    "max": dims.maximum,
}


class Inexpressible(Exception):
    """The result is no expression over sizes, so it is left to be computed later."""


def is_natural(size: Size) -> bool:
    """Whether `size` is sure to be 0 or more."""
    return dims.bounds(size)[0] >= 0


def typical(size: Size) -> Size:
    """What an expression comes to when each open size is large."""
    return dims.substitute(size, dict.fromkeys(dims.names(size), _TYPICAL_SIZE))


def less(x: Size, y: Size) -> Size:
    return dims.minimum(dims.maximum(y - x, 0), 1)


def truncating_division(x: Size, y: Size) -> Size:
    if y == 0 or not is_natural(y):
        raise Inexpressible
    return dims.maximum(x, 0) // y - dims.maximum(-x, 0) // y


def is_open(entry: object) -> bool:
    return isinstance(entry, Dim | Formula)


def _fits(numerator: Size) -> bool:
    """Whether float32 holds it, with every open size at 1 and at `_LONGEST_AXIS`."""
    if isinstance(numerator, int):
        return abs(numerator) <= 2**24
    common = math.gcd(*(times for _, times in numerator.terms))
    names, rest = dims.names(numerator), numerator // (common & -common)
    ends = (dims.substitute(rest, dict.fromkeys(names, size)) for size in (1, _LONGEST_AXIS))
    return all(map(_fits, ends))


def _exactly(real: Real) -> _Ratio | None:
    """The value as a fraction, if no step of it rounds.

    Sizes then stay comparable, and short, in a network that pads, halves and doubles its images.
    """
    found: _Ratio | None = None
    match real:
        case float():
            found = real.as_integer_ratio() if math.isfinite(real) else None
        case int() | Dim():
            found = real, 1
        case Formula(_, "float16"):
            pass
        case Formula("cast", _, (x,)):
            found = _exactly(x)
        case Formula("floor" | "ceil" as function, _, (x,)) if inner := _before_rounding(x):
            sign = 1 if function == "floor" else -1
            found = sign * (sign * inner[0] // inner[1]), 1
        case Formula("div", dtype, (x, float(by))) if abs(math.frexp(by)[0]) == 0.5:
            found = _exactly(Formula("mul", dtype, (x, 1 / by)))
        case Formula(function, _, (x, y)) if (left := _exactly(x)) and (right := _exactly(y)):
            if function == "mul":
                found = left[0] * right[0], left[1] * right[1]
            elif function in _ON_NUMERATORS:
                common = max(left[1], right[1])
                numerators = (top * (common // bottom) for top, bottom in (left, right))
                found = _ON_NUMERATORS[function](*numerators), common
    return found if found and _fits(found[0]) else None


def _before_rounding(real: Real) -> _Ratio | None:
    """A fraction between the same whole numbers. Rounding takes no quotient across one."""
    match real:
        case Formula("div", _, (x, float(by))) if by > 0 and by.is_integer():
            if found := _exactly(x):
                return found[0], found[1] * int(by)
    return _exactly(real)


def whole(real: Real) -> Size:
    """A float, truncated toward zero."""
    found = _before_rounding(real)
    if found is None:
        return dims.truncated(real)
    return found[0] if found[1] == 1 else truncating_division(*found)


def scaled_size(size: Size, scale: Real) -> Size:
    """The whole part of size * scale, where the product is rounded to float32."""
    return whole(formula("mul", "float32", size, scale))


def _unequal(x: Size, y: Size) -> Size:
    return less(x, y) + less(y, x)


def _order(dtype: DType, x: Real, y: Real) -> tuple[Size, Size]:
    """Two sizes that compare as these floats do."""
    gaps = (formula("sub", dtype.name, *pair) for pair in ((x, y), (y, x)))
    above, below = (formula("ceil", dtype.name, formula("max", dtype.name, g, 0.0)) for g in gaps)
    return (0, 0) if x == y else (whole(above), whole(below))


def _cast(source: DType, dtype: DType, x: Any) -> Real:
    if dtype.kind == "f":
        return formula("cast", dtype.name, x)
    if dtype.kind == "b":
        return _unequal(*_order(source, x, 0.0)) if source.kind == "f" else _unequal(x, 0)
    if dtype.kind != "i" or dtype.itemsize < 4:
        raise Inexpressible
    return whole(x) if source.kind == "f" else dims.as_size(x)


_RELATIONS: dict[str, Callable[..., Size]] = {
    "lt": less,
    "le": lambda x, y: 1 - less(y, x),
    "ne": _unequal,
    "eq": lambda x, y: 1 - _unequal(x, y),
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
}
_FLOAT_FUNCTIONS: dict[Op, str] = {
    nn.Add(): "add",
    nn.Sub(): "sub",
    nn.Mul(): "mul",
    nn.Div(): "div",
    nn.Minimum(): "min",
    nn.Maximum(): "max",
    nn.Sqrt(): "sqrt",
    nn.Round("floor"): "floor",
    nn.Round("ceil"): "ceil",
    nn.Round("even"): "round",
}
ELEMENTWISE = (prim.Elementwise, Unary, Binary)


def _of_floats(op: Op, dtype: DType, x: Real, *others: Real) -> Real:
    def step(function: str, *operands: Real) -> Real:
        return formula(function, dtype.name, *operands)

    match op:
        case prim.Compare(relation):
            return _RELATIONS[relation](*_order(dtype, x, *others))
        case nn.Clip(low, high):
            x = x if low < -_HUGE else step("max", x, low)
            return x if high > _HUGE else step("min", x, high)
        case nn.Narrow("float16"):
            return step("cast", formula("cast", "float16", x))
        case nn.Relu():
            return step("max", x, 0.0)
        case nn.Neg():
            return step("mul", x, -1.0)
        case nn.Abs():
            return step("max", x, step("mul", x, -1.0))
        case nn.Reciprocal():
            return step("div", 1.0, x)
        case nn.Pow() if others == (0.5,):
            return step("sqrt", x)
    if op not in _FLOAT_FUNCTIONS:
        raise Inexpressible
    return step(_FLOAT_FUNCTIONS[op], x, *others)


def apply(op: Op, dtype: DType, *entries: Any) -> Real:
    """An elementwise op on one entry of each operand, the last of which is of this dtype."""
    if isinstance(op, prim.Cast):
        return _cast(dtype, op.dtype, *entries)
    if dtype.kind == "f":
        return _of_floats(op, dtype, *entries)
    function = _FUNCTIONS[dtype.kind].get(type(op)) if dtype.kind in _FUNCTIONS else None
    if isinstance(op, prim.Compare):
        function = _RELATIONS[op.relation]
    if function is None:
        raise Inexpressible
    result: Size = function(*entries)
    if isinstance(result, int) and abs(result) >> _MAX_BITS:
        raise Inexpressible
    return result

"""Open dimensions: integer expressions over named sizes, such as `2*batch`.

Type rules are lenient about open sizes (see `may_equal`). They run again, on plain integers,
when a graph is specialized for its inputs, and that is when a mismatch is caught.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import attrs
import numpy as np

from qnn.errors import GraphError

#: Expressions can double with each layer, so past this length they are refused.
_MAX_TEXT = 20_000
_TOO_INTRICATE = "an open size is too intricate; pin it with load(..., shapes=...)"
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {}


@attrs.frozen
class Call:
    """A factor that no polynomial expresses: `floordiv`, `min` or `max` of two sizes."""

    function: str
    left: Size
    right: Size

    def __str__(self) -> str:
        return f"{self.function}({self.left}, {self.right})"


#: What a `Formula` can do, and how many operands that takes.
FLOAT_FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "cast": (np.positive, 1),
    "sqrt": (np.sqrt, 1),
    "floor": (np.floor, 1),
    "ceil": (np.ceil, 1),
    "round": (np.rint, 1),
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "min": (np.minimum, 2),
    "max": (np.maximum, 2),
}


@attrs.frozen(cache_hash=True)
class Formula:
    """A step of float arithmetic on open sizes, with operands and result rounded to `dtype`.

    As a factor of a size, it is truncated toward zero.
    """

    function: str
    dtype: str
    operands: tuple[Real, ...]

    def __str__(self) -> str:
        return f"{self.dtype}.{self.function}({', '.join(map(str, self.operands))})"


Factor: TypeAlias = str | Call | Formula
Factors: TypeAlias = tuple[Factor, ...]


@attrs.frozen(repr=False)
class Dim:
    """A polynomial over named sizes. Arithmetic gives an `int` whenever the names cancel."""

    terms: tuple[tuple[Factors, int], ...]

    @staticmethod
    def named(name: str) -> Dim:
        return Dim((((name,), 1),))

    @property
    def name(self) -> str | None:
        """The name, if this is a bare named size."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        if len(self.terms) * len(_terms(other)) > _MAX_TEXT:
            raise GraphError(_TOO_INTRICATE)
        return _collect((f + g, c * d) for f, c in self.terms for g, d in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - (self // other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - (other // self) * self

    def __repr__(self) -> str:
        def text(factors: Factors, coefficient: int) -> str:
            shown = [] if coefficient == 1 and factors else [coefficient]
            return "*".join(map(str, [*shown, *factors]))

        return " + ".join(text(*term) for term in self.terms).replace("+ -", "- ")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]
Real: TypeAlias = float | Size | Formula


def _terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), operator.index(size)),)


def _collect(terms: Iterable[tuple[Factors, int]]) -> Size:
    sums: dict[Factors, int] = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors, key=str))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted(((f, c) for f, c in sums.items() if c), key=lambda t: (not t[0], str(t[0])))
    if not any(factors for factors, _ in kept):
        return sums.get((), 0)
    size = Dim(tuple(kept))
    if any(abs(c) >> 1024 for _, c in kept) or len(str(size)) > _MAX_TEXT:
        raise GraphError(_TOO_INTRICATE)
    return size


def _call(function: str, left: Size, right: Size) -> Dim:
    return Dim((((Call(function, left, right),), 1),))


def _floordiv(left: Size, right: Size) -> Size:
    if right == 0:
        raise GraphError(f"the size {left} is divided by zero")
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    if left == right:
        return 1
    if isinstance(left, Dim) and isinstance(right, int) and right > 0:
        return _divide_by_number(left, right)
    if len(_terms(right)) > 1:
        return _call("floordiv", left, right)
    ((divisors, by),) = _terms(right)
    quotient = []
    for factors, coefficient in _terms(left):
        rest = list(factors)
        for divisor in divisors:
            if divisor not in rest:
                return _call("floordiv", left, right)
            rest.remove(divisor)
        if factors and coefficient % by:
            return _call("floordiv", left, right)
        quotient.append((tuple(rest), coefficient // by))
    return _collect(quotient)


def _divide_by_number(left: Dim, by: int) -> Size:
    """The quotient in one form, so that a chain of strides stays one division."""
    whole = _collect((f, c // by) for f, c in left.terms if not f or c % by == 0)
    rest = left - whole * by
    if isinstance(rest, int):
        return whole
    coefficients = [c for factors, c in rest.terms if factors]
    if max(coefficients) < 0:
        return whole - (by - 1 - rest) // by
    if (common := math.gcd(by, *coefficients)) > 1:
        return whole + _collect((f, c // common) for f, c in rest.terms) // (by // common)
    for term in rest.terms:
        match term:
            case (Call("floordiv", inner, int(first)),), 1 if first > 0:
                return whole + (inner + (rest - Dim((term,))) * first) // (first * by)
    low, high = bounds(rest)
    return whole if low >= 0 and high < by else whole + _call("floordiv", rest, by)


def bounds(size: Size) -> tuple[float, float]:
    """Whole numbers or infinities between which a size lies, as no named size is negative."""
    if isinstance(size, int):
        return size, size
    weights: dict[Factors, Fraction] = {}
    spans: list[tuple[Fraction, float, float]] = []
    pending = [(factors, Fraction(c)) for factors, c in _terms(size)]
    while pending:
        match pending.pop():
            case (Call("floordiv", left, int(by)),), weight if by > 0:
                # A quotient is (left - remainder) / by, and `left` may cancel against other terms.
                pending += [(factors, weight * c / by) for factors, c in _terms(left)]
                spans.append((-weight / by, 0, by - 1))
            case factors, weight:
                weights[factors] = weights.get(factors, Fraction()) + weight
    spans += [(weight, *_product_bounds(factors)) for factors, weight in weights.items() if weight]
    return _least(spans), -_least([(-weight, low, high) for weight, low, high in spans])


def _least(spans: list[tuple[Fraction, float, float]]) -> float:
    ends = [(weight, low if weight > 0 else high) for weight, low, high in spans]
    if any(end in (math.inf, -math.inf) for _, end in ends):
        return -math.inf
    return math.ceil(sum(weight * end for weight, end in ends))


def _product_bounds(factors: Factors) -> tuple[float, float]:
    match factors:
        case ():
            return 1, 1
        case (str(),):
            return 0, math.inf
        case (Formula() as real,):
            return (0 if _is_natural(real) else -math.inf), math.inf
        case (Call("min" | "max" as function, left, right),):
            low, high = map(min if function == "min" else max, bounds(left), bounds(right))
            return low, high
        case (Call(_, left, right),):
            parts = [left, right]
        case _:
            parts = [Dim((((factor,), 1),)) for factor in factors]
    return (0 if all(bounds(part)[0] >= 0 for part in parts) else -math.inf), math.inf


def _is_natural(real: Real) -> bool:
    if not isinstance(real, Formula):
        return (bounds(real)[0] if isinstance(real, Dim) else real) >= 0
    combine = any if real.function == "max" else all
    return real.function != "sub" and combine(map(_is_natural, real.operands))


def formula(function: str, dtype: str, *operands: Real) -> float | Formula:
    """Apply one of `FLOAT_FUNCTIONS` in a float dtype. Without open sizes, it is a number."""
    if any(isinstance(operand, Dim | Formula) for operand in operands):
        result = Formula(function, dtype, operands)
        if len(str(result)) > _MAX_TEXT:
            raise GraphError(_TOO_INTRICATE)
        return result
    with np.errstate(all="ignore"):
        numbers = (np.asarray(operand).astype(dtype) for operand in operands)
        return float(FLOAT_FUNCTIONS[function][0](*numbers))


def truncated(real: Real) -> Size:
    """The whole part. As in a cast to int64, it saturates, and a NaN gives 0."""
    if isinstance(real, Formula):
        return Dim((((real,), 1),))
    if isinstance(real, float):
        return 0 if math.isnan(real) else int(min(max(real, -(2**63)), 2**63 - 1))
    return real


def minimum(left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    return left if high <= 0 else right if low >= 0 else _call("min", left, right)


def _contenders(size: Size) -> set[Size]:
    """The sizes of which this is the greatest."""
    match size:
        case Dim((((Call("max", left, right),), 1),)):
            return _contenders(left) | _contenders(right)
    return {size}


def maximum(left: Size, right: Size) -> Size:
    # Broadcasting a size again, against one that went into it, changes nothing.
    ours, theirs = _contenders(left), _contenders(right)
    if ours >= theirs or theirs >= ours:
        return left if ours >= theirs else right
    low, high = bounds(left - right)
    return left if low >= 0 else right if high <= 0 else _call("max", left, right)


_FUNCTIONS.update(floordiv=_floordiv, min=minimum, max=maximum)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Return `size` with the given names replaced."""
    if not isinstance(size, Dim):
        return size

    def value(factor: Factor) -> Size:
        if isinstance(factor, Formula):
            return truncated(substitute_real(factor, sizes))
        if isinstance(factor, str):
            return sizes.get(factor, Dim.named(factor))
        function = _FUNCTIONS[factor.function]
        return function(substitute(factor.left, sizes), substitute(factor.right, sizes))

    return sum(product(map(value, factors)) * coefficient for factors, coefficient in size.terms)


def substitute_real(real: Real, sizes: Mapping[str, Size]) -> Real:
    if isinstance(real, Formula):
        operands = (substitute_real(operand, sizes) for operand in real.operands)
        return formula(real.function, real.dtype, *operands)
    return substitute(real, sizes) if isinstance(real, Dim) else real


def names(real: Real | Factor) -> set[str]:
    """The named sizes that an expression depends on."""
    parts: Iterable[Real | Factor] = ()
    match real:
        case str():
            return {real}
        case Dim(terms):
            parts = (factor for factors, _ in terms for factor in factors)
        case Call(_, left, right):
            parts = left, right
        case Formula(_, _, operands):
            parts = operands
    return set().union(*map(names, parts))


def may_equal(left: Size, right: Size) -> bool:
    """Whether two sizes can be equal once their names are known."""
    gap = left - right
    return isinstance(gap, Dim) or gap == 0


def is_static(shape: Iterable[Size]) -> bool:
    return not any(isinstance(size, Dim) for size in shape)


def static(shape: Iterable[Size]) -> tuple[int, ...]:
    """Return `shape` as integers, or refuse if one of its sizes is open."""
    sizes = []
    for size in shape:
        if isinstance(size, Dim):
            raise GraphError(f"the size {size} is open; pin it with load(..., shapes=...)")
        sizes.append(size)
    return tuple(sizes)


def as_size(size: object) -> Size:
    """Accept an integer, a `Dim`, or the name of an open dimension."""
    if isinstance(size, Dim):
        return size
    if isinstance(size, str):
        return Dim.named(size)
    try:
        return operator.index(size)  # type: ignore[arg-type]
    except TypeError:
        raise GraphError(f"{size!r} is not a size; expected an integer or a name") from None


def as_shape(shape: Iterable[object]) -> Shape:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise GraphError(f"{shape!r} is not a sequence of sizes")
    return tuple(size if type(size) is int else as_size(size) for size in shape)


def as_ints(values: Iterable[object]) -> tuple[int, ...]:
    sizes = as_shape(values)
    if not is_static(sizes):
        raise GraphError(f"{sizes} is not a sequence of integers")
    return static(sizes)


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that NumPy's broadcasting gives."""
    rank = max(map(len, shapes), default=0)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if size == 1 or size == known:
                continue
            if known == 1 or (isinstance(known, Dim) and isinstance(size, int)):
                result[axis] = size
            elif isinstance(known, Dim) and isinstance(size, Dim):
                result[axis] = maximum(known, size)
            elif isinstance(size, int):
                raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank

"""Polynomials over named sizes, kept in one form so that equal ones compare equal."""

from __future__ import annotations

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import attrs
import numpy as np

from qnn.errors import GraphError

#: An expression's text can double with each layer, so a part past this length shows as a digest.
_MAX_TEXT = 400
#: A product with more terms than this is not multiplied out.
_MAX_TERMS = 256
MAX_BITS, MAX_DEGREE = 1024, 64
TOO_LARGE = "an open size grows past any integer"
remembered = functools.lru_cache(1 << 14, typed=True)


class _Nested:
    """Parts are shared, so these compare by a digest, which takes no walk through them."""

    digest: str
    #: How many parts it has if those that are shared are written out.
    weight: int
    _text: str

    def _identify(self, function: str, operands: Sequence[Real]) -> None:
        parts = [(str(x), _identity(x)) for x in operands]
        digest = hashlib.sha256(repr((function, parts)).encode()).hexdigest()[:32]
        text = f"{function}({', '.join(text for text, _ in parts)})"
        text = text if len(text) <= _MAX_TEXT else f"{function}(#{digest[:12]})"
        self.__dict__.update(digest=digest, _text=text, weight=1 + sum(map(weight, operands)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Nested) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return self._text


def weight(part: Real | Factor) -> int:
    if isinstance(part, Dim):
        return sum(weight(factor) for factors, _ in part.terms for factor in factors)
    return part.weight if isinstance(part, _Nested) else 1


def _identity(part: Real | Factor) -> object:
    if isinstance(part, Dim):
        return [(list(map(_identity, factors)), times) for factors, times in part.terms]
    return (part.digest,) if isinstance(part, _Nested) else part


@attrs.frozen(eq=False, repr=False, slots=False)
class Piecewise(_Nested):
    """A factor that no polynomial expresses: `floordiv`, `min` or `max` of two sizes."""

    function: str
    left: Size
    right: Size

    def __attrs_post_init__(self) -> None:
        self._identify(self.function, (self.left, self.right))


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


@attrs.frozen(eq=False, repr=False, slots=False)
class Formula(_Nested):
    """A step of float arithmetic on open sizes, with operands and result rounded to `dtype`.

    As a factor of a size, it is truncated toward zero.
    """

    function: str
    dtype: str
    operands: tuple[Real, ...]

    def __attrs_post_init__(self) -> None:
        self._identify(f"{self.dtype}.{self.function}", self.operands)


Factor: TypeAlias = str | Piecewise | Formula
Factors: TypeAlias = tuple[Factor, ...]


@attrs.frozen(repr=False, cache_hash=True)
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
        return _add(self, _plain(other))

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, _plain(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - (self // other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - (other // self) * self

    def __repr__(self) -> str:
        return _text(self)


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]
Real: TypeAlias = float | Size | Formula


@remembered
def _text(size: Dim) -> str:
    def text(factors: Factors, coefficient: int) -> str:
        shown = [] if coefficient == 1 and factors else [coefficient]
        return "*".join(map(str, [*shown, *factors]))

    return " + ".join(text(*term) for term in size.terms).replace("+ -", "- ")


def _terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), operator.index(size)),)


def _plain(size: Size) -> Size:
    return size if isinstance(size, Dim) else operator.index(size)


@remembered
def _add(left: Dim, right: Size) -> Size:
    return _collect([*left.terms, *_terms(right)])


@remembered
def _multiply(left: Size, right: Size) -> Size:
    if isinstance(right, Dim) and len(_terms(left)) * len(right.terms) > _MAX_TERMS:
        left, right = piecewise("max", left, left), piecewise("max", right, right)
    return _collect((f + g, c * d) for f, c in _terms(left) for g, d in _terms(right))


def _collect(terms: Iterable[tuple[Factors, int]]) -> Size:
    sums: dict[Factors, int] = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors, key=str))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted(((f, c) for f, c in sums.items() if c), key=_term_order)
    if not any(factors for factors, _ in kept):
        return sums.get((), 0)
    if any(abs(c) >> MAX_BITS or len(factors) > MAX_DEGREE for factors, c in kept):
        raise GraphError(TOO_LARGE)
    return Dim(tuple(kept))


def _term_order(term: tuple[Factors, int]) -> tuple[bool, list[tuple[bool, str]]]:
    return not term[0], [(not isinstance(factor, str), str(factor)) for factor in term[0]]


def piecewise(function: str, left: Size, right: Size) -> Dim:
    return Dim((((Piecewise(function, left, right),), 1),))


@remembered
def floordiv(left: Size, right: Size) -> Size:
    if right == 0:
        raise GraphError(f"the size {left} is divided by zero")
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    if left == right:
        return 1
    if isinstance(left, Dim) and isinstance(right, int) and right > 0:
        return _divide_by_number(left, right)
    if len(_terms(right)) > 1:
        exact = _exact_quotient(left, right)
        return piecewise("floordiv", left, right) if exact is None else exact
    ((divisors, by),) = _terms(right)
    quotient = []
    for factors, coefficient in _terms(left):
        rest = list(factors)
        for divisor in divisors:
            if divisor not in rest:
                return piecewise("floordiv", left, right)
            rest.remove(divisor)
        if factors and coefficient % by:
            return piecewise("floordiv", left, right)
        quotient.append((tuple(rest), coefficient // by))
    return _collect(quotient)


def _exact_quotient(left: Size, right: Size) -> Size | None:
    """Long division. None if it leaves a remainder."""

    def leading(size: Size) -> tuple[Factors, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), [*map(str, term[0][::-1])]))

    (divisors, by), quotient = leading(right), _collect(())
    for _ in range(_MAX_TERMS):
        if left == 0:
            return quotient
        factors, coefficient = leading(left)
        if coefficient % by or any(factors.count(x) < divisors.count(x) for x in divisors):
            break
        rest = list(factors)
        for divisor in divisors:
            rest.remove(divisor)
        term = _collect([(tuple(rest), coefficient // by)])
        left, quotient = left - term * right, quotient + term
    return None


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
            case (Piecewise("floordiv", inner, int(first)),), 1 if first > 0:
                return whole + (inner + (rest - Dim((term,))) * first) // (first * by)
    low, high = bounds(rest)
    return whole if low >= 0 and high < by else whole + piecewise("floordiv", rest, by)


@remembered
def bounds(size: Size) -> tuple[float, float]:
    """Whole numbers or infinities between which a size lies, as no named size is negative."""
    if isinstance(size, int):
        return size, size
    weights: dict[Factors, Fraction] = {}
    spans: list[tuple[Fraction, float, float]] = []
    pending = [(factors, Fraction(c)) for factors, c in _terms(size)]
    while pending:
        match pending.pop():
            case (Piecewise("floordiv", left, int(by)),), weight if by > 0:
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
        case (Piecewise("min" | "max" as function, left, right),):
            low, high = map(min if function == "min" else max, bounds(left), bounds(right))
            return low, high
        case (Piecewise(_, left, right),):
            parts = [left, right]
        case _:
            parts = [Dim((((factor,), 1),)) for factor in factors]
    return (0 if all(bounds(part)[0] >= 0 for part in parts) else -math.inf), math.inf


@remembered
def _is_natural(real: Real) -> bool:
    if not isinstance(real, Formula):
        return (bounds(real)[0] if isinstance(real, Dim) else real) >= 0
    combine = any if real.function == "max" else all
    return real.function != "sub" and combine(map(_is_natural, real.operands))


def formula(function: str, dtype: str, *operands: Real) -> float | Formula:
    """Apply one of `FLOAT_FUNCTIONS` in a float dtype. Without open sizes, it is a number."""
    if any(isinstance(operand, Dim | Formula) for operand in operands):
        return Formula(function, dtype, operands)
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


@remembered
def minimum(left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    return left if high <= 0 else right if low >= 0 else piecewise("min", left, right)


@remembered
def _contenders(size: Size) -> set[Size]:
    """The sizes of which this is the greatest."""
    match size:
        case Dim((((Piecewise("max", left, right),), 1),)):
            return _contenders(left) | _contenders(right)
    return {size}


@remembered
def maximum(left: Size, right: Size) -> Size:
    # Broadcasting a size again, against one that went into it, changes nothing.
    ours, theirs = _contenders(left), _contenders(right)
    if ours >= theirs or theirs >= ours:
        return left if ours >= theirs else right
    for larger, smaller in ((left, right), (right, left)):
        match smaller:
            case Dim((((Piecewise("min", a, b),), 1),)) if larger in (a, b):
                return larger
    low, high = bounds(left - right)
    return left if low >= 0 else right if high <= 0 else piecewise("max", left, right)


def common_factor(size: Size) -> int:
    """A number that is sure to divide `size`."""
    return math.gcd(*(coefficient for _, coefficient in _terms(size)))


def split_constant(size: Size) -> tuple[Size, int]:
    """The terms that are open, and the number that is added to them."""
    factors, number = _terms(size)[-1]
    return (size, 0) if factors else (size - number, number)


def names(real: Real | Factor) -> set[str]:
    """The named sizes that an expression depends on."""
    return set(_names(real))


@remembered
def _names(real: Real | Factor) -> frozenset[str]:
    parts: Iterable[Real | Factor] = ()
    match real:
        case str():
            return frozenset([real])
        case Dim(terms):
            parts = (factor for factors, _ in terms for factor in factors)
        case Piecewise(_, left, right):
            parts = left, right
        case Formula(_, _, operands):
            parts = operands
    return frozenset().union(*map(_names, parts))

"""Open dimensions: integer expressions over named sizes, such as `2*batch`.

Type rules are lenient about open sizes (see `may_equal`). What they let pass is a `Condition`,
which native code checks before it runs. They also run again, on plain integers, when a graph is
specialized for its inputs.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from qnn.errors import GraphError

#: An expression's text can double with each layer, so a part past this length shows as a digest.
_MAX_TEXT = 400
#: A product with more terms than this is not multiplied out.
_MAX_TERMS = 256
_MAX_BITS, _MAX_DEGREE = 1024, 64
_TOO_LARGE = "an open size grows past any integer"
#: Importers put this in the name of each size that data defines.
FROM_DATA = "#"
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {}
_remembered = functools.lru_cache(1 << 14, typed=True)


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
class Call(_Nested):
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


Factor: TypeAlias = str | Call | Formula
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
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - (self // other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - (other // self) * self

    def __repr__(self) -> str:
        return _text(self)


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]
Real: TypeAlias = float | Size | Formula


@_remembered
def _text(size: Dim) -> str:
    def text(factors: Factors, coefficient: int) -> str:
        shown = [] if coefficient == 1 and factors else [coefficient]
        return "*".join(map(str, [*shown, *factors]))

    return " + ".join(text(*term) for term in size.terms).replace("+ -", "- ")


def _terms(size: Size) -> tuple[tuple[Factors, int], ...]:
    return size.terms if isinstance(size, Dim) else (((), operator.index(size)),)


def _plain(size: Size) -> Size:
    return size if isinstance(size, Dim) else operator.index(size)


@_remembered
def _add(left: Dim, right: Size) -> Size:
    return _collect([*left.terms, *_terms(right)])


@_remembered
def _multiply(left: Size, right: Size) -> Size:
    if isinstance(right, Dim) and len(_terms(left)) * len(right.terms) > _MAX_TERMS:
        left, right = _call("max", left, left), _call("max", right, right)
    return _collect((f + g, c * d) for f, c in _terms(left) for g, d in _terms(right))


def _collect(terms: Iterable[tuple[Factors, int]]) -> Size:
    sums: dict[Factors, int] = {}
    for factors, coefficient in terms:
        key = tuple(sorted(factors, key=str))
        sums[key] = sums.get(key, 0) + coefficient
    kept = sorted(((f, c) for f, c in sums.items() if c), key=_term_order)
    if not any(factors for factors, _ in kept):
        return sums.get((), 0)
    if any(abs(c) >> _MAX_BITS or len(factors) > _MAX_DEGREE for factors, c in kept):
        raise GraphError(_TOO_LARGE)
    return Dim(tuple(kept))


def _term_order(term: tuple[Factors, int]) -> tuple[bool, list[tuple[bool, str]]]:
    return not term[0], [(not isinstance(factor, str), str(factor)) for factor in term[0]]


def _call(function: str, left: Size, right: Size) -> Dim:
    return Dim((((Call(function, left, right),), 1),))


@_remembered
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
        exact = _exact_quotient(left, right)
        return _call("floordiv", left, right) if exact is None else exact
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
            case (Call("floordiv", inner, int(first)),), 1 if first > 0:
                return whole + (inner + (rest - Dim((term,))) * first) // (first * by)
    low, high = bounds(rest)
    return whole if low >= 0 and high < by else whole + _call("floordiv", rest, by)


@_remembered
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


@_remembered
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


@_remembered
def minimum(left: Size, right: Size) -> Size:
    low, high = bounds(left - right)
    return left if high <= 0 else right if low >= 0 else _call("min", left, right)


@_remembered
def _contenders(size: Size) -> set[Size]:
    """The sizes of which this is the greatest."""
    match size:
        case Dim((((Call("max", left, right),), 1),)):
            return _contenders(left) | _contenders(right)
    return {size}


@_remembered
def maximum(left: Size, right: Size) -> Size:
    # Broadcasting a size again, against one that went into it, changes nothing.
    ours, theirs = _contenders(left), _contenders(right)
    if ours >= theirs or theirs >= ours:
        return left if ours >= theirs else right
    for larger, smaller in ((left, right), (right, left)):
        match smaller:
            case Dim((((Call("min", a, b),), 1),)) if larger in (a, b):
                return larger
    low, high = bounds(left - right)
    return left if low >= 0 else right if high <= 0 else _call("max", left, right)


_FUNCTIONS.update(floordiv=_floordiv, min=minimum, max=maximum)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def common_factor(size: Size) -> int:
    """A number that is sure to divide `size`."""
    return math.gcd(*(coefficient for _, coefficient in _terms(size)))


def split_constant(size: Size) -> tuple[Size, int]:
    """The terms that are open, and the number that is added to them."""
    factors, number = _terms(size)[-1]
    return (size, 0) if factors else (size - number, number)


class Substitution:
    """Replaces names in any number of expressions, visiting the parts that they share once."""

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        self._sizes = sizes
        self._known: dict[Factor, Real] = {}

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, Dim):
            return size
        total: Size = 0
        for factors, coefficient in size.terms:
            term: Size = coefficient
            for factor in factors:
                term *= truncated(self._factor(factor))
            total += term
        if isinstance(total, int) and abs(total) >> _MAX_BITS * _MAX_DEGREE:
            raise GraphError(_TOO_LARGE)
        return total

    def real(self, real: Real) -> Real:
        if isinstance(real, Formula):
            return self._factor(real)
        return self(real) if isinstance(real, Dim) else real

    def _factor(self, factor: Factor) -> Real:
        if factor not in self._known:
            self._known[factor] = self.replace(factor)
        return self._known[factor]

    def replace(self, factor: Factor) -> Real:
        if isinstance(factor, str):
            return self._sizes[factor] if factor in self._sizes else Dim.named(factor)
        if isinstance(factor, Formula):
            return formula(factor.function, factor.dtype, *map(self.real, factor.operands))
        return self.call(factor.function, self(factor.left), self(factor.right))

    def call(self, function: str, left: Size, right: Size) -> Size:
        if isinstance(left, int) and isinstance(right, int) and function != "floordiv":
            return min(left, right) if function == "min" else max(left, right)
        return _FUNCTIONS[function](left, right)


class Evaluation(Substitution):
    """Gives numbers as native code does, in which a division by zero gives 0."""

    def __call__(self, size: Size) -> int:
        number = super().__call__(size)
        if isinstance(number, Dim):
            raise GraphError(f"the size {number} is not known")
        return number

    def call(self, function: str, left: Size, right: Size) -> Size:
        return 0 if (function, right) == ("floordiv", 0) else super().call(function, left, right)


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Return `size` with the given names replaced."""
    return Substitution(sizes)(size) if isinstance(size, Dim) else size


def substitute_real(real: Real, sizes: Mapping[str, Size]) -> Real:
    return Substitution(sizes).real(real)


def names(real: Real | Factor) -> set[str]:
    """The named sizes that an expression depends on."""
    return set(_names(real))


@_remembered
def _names(real: Real | Factor) -> frozenset[str]:
    parts: Iterable[Real | Factor] = ()
    match real:
        case str():
            return frozenset([real])
        case Dim(terms):
            parts = (factor for factors, _ in terms for factor in factors)
        case Call(_, left, right):
            parts = left, right
        case Formula(_, _, operands):
            parts = operands
    return frozenset().union(*map(_names, parts))


class Condition(NamedTuple):
    """`left` equals `right`, is at most `right`, or broadcasts to it: is `right` or 1."""

    left: Size
    relation: Literal["==", "<=", "broadcasts to"]
    right: Size

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    @property
    def names(self) -> set[str]:
        return names(self.left) | names(self.right)

    @property
    def is_sure(self) -> bool:
        """Whether it holds for all sizes."""
        if self.relation == "<=":
            return bounds(self.right - self.left)[0] >= 0
        return self.left == self.right or (self.relation != "==" and self.left == 1)

    def holds(self, value_of: Callable[[Size], Any]) -> Any:
        """`value_of` may give numbers, or arrays of them."""
        left, right = value_of(self.left), value_of(self.right)
        if self.relation == "<=":
            return left <= right
        return (left == right) | ((left == 1) & (self.relation != "=="))


_conditions: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Condition]]:
    """Collect what type rules let pass meanwhile."""
    token = _conditions.set(found := list[Condition]())
    try:
        yield found
    finally:
        _conditions.reset(token)


def _note(left: Size, relation: Literal["==", "<=", "broadcasts to"], right: Size) -> None:
    found = _conditions.get()
    if found is not None and not (condition := Condition(left, relation, right)).is_sure:
        found.append(condition)


def may_equal(left: Size, right: Size) -> bool:
    """Whether two sizes can be equal once their names are known."""
    if left == right:
        return True
    if is_open := isinstance(left - right, Dim):
        _note(left, "==", right)
    return is_open


def may_be_at_most(left: Size, right: Size) -> bool:
    """Like `may_equal`, for `left <= right`."""
    gap = right - left
    if isinstance(gap, Dim):
        _note(left, "<=", right)
    return isinstance(gap, Dim) or gap >= 0


def is_static(shape: Iterable[Size]) -> bool:
    return not any(isinstance(size, Dim) for size in shape)


class OpenSizeError(GraphError):
    """A number is needed where there is an open size."""

    size: Size = 0

    @classmethod
    def of(cls, size: Dim) -> OpenSizeError:
        error = cls(f"the size {size} is open; pin it with load(..., shapes=...)")
        error.size = size
        return error


def static(shape: Iterable[Size]) -> tuple[int, ...]:
    """Return `shape` as integers, or refuse if one of its sizes is open."""
    sizes = []
    for size in shape:
        if isinstance(size, Dim):
            raise OpenSizeError.of(size)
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


def _broadcast_parts(size: Size) -> set[Size]:
    """The sizes whose broadcast this is."""
    match size:
        case Dim((((Call("min", Dim((((Call("max", a, b),), 1),)), both),), 1),)) if both == a * b:
            return _broadcast_parts(a) | _broadcast_parts(b)
    return {size}


@_remembered
def _broadcast_open(left: Dim, right: Dim) -> Size:
    """The greater of two sizes, but 0 if either is.

    For the sizes of inputs it is just the greater, which keeps expressions short: a call in which
    a 0 meets a 1 is compiled for its own sizes. That cannot be done for a size that data defines.
    """
    ours, theirs = _broadcast_parts(left), _broadcast_parts(right)
    if ours >= theirs or theirs >= ours:
        return left if ours >= theirs else right
    if not any(FROM_DATA in name for name in names(left) | names(right)):
        return maximum(left, right)
    return minimum(_call("max", left, right), left * right)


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
                result[axis] = _broadcast_open(known, size)
            elif isinstance(size, int):
                raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    for shape in shapes if _conditions.get() is not None else ():
        for size, whole in zip(shape[::-1], result[::-1], strict=False):
            _note(size, "broadcasts to", whole)
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank

"""The least and the most that an open size can be, when each name lies in a range."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from qnn.ir import dims
from qnn.ir.dims import Dim, Factor, Formula, Piecewise, Real, Size

#: Both ends belong to it.
Interval: TypeAlias = tuple[int, int]


class Intervals:
    """Gives ends that are never too tight, and that are exact if every range is one number."""

    def __init__(self, ranges: Mapping[str, Interval]) -> None:
        self._known: dict[Factor, tuple[Any, Any]] = {}
        self._known.update(ranges.items())

    def __call__(self, size: Size) -> Interval:
        if not isinstance(size, Dim):
            return size, size
        low = high = 0
        for factors, coefficient in size.terms:
            least = most = coefficient
            for factor in factors:
                ends = self._factor(factor)
                if isinstance(factor, Formula):
                    ends = dims.truncated(ends[0]), dims.truncated(ends[1])
                least, most = _corners(operator.mul, (least, most), ends)
            low, high = low + least, high + most
        return low, high

    def most(self, size: Size) -> int:
        """The upper end, or 0 if that is more."""
        return max(self(size)[1], 0)

    def _factor(self, factor: Factor) -> tuple[Any, Any]:
        if factor not in self._known:
            assert not isinstance(factor, str), f"{factor} has no range"
            ends = self._call(factor) if isinstance(factor, Piecewise) else self._formula(factor)
            self._known[factor] = ends
        return self._known[factor]

    def _call(self, call: Piecewise) -> tuple[Any, Any]:
        left, right = self(call.left), self(call.right)
        if call.function != "floordiv":
            return _corners(min if call.function == "min" else max, left, right)
        divisors = [*right, *(near for near in (-1, 0, 1) if right[0] <= near <= right[1])]
        quotients = [top // by if by else 0 for top in left for by in divisors]
        return min(quotients), max(quotients)

    def _formula(self, formula: Formula) -> tuple[Any, Any]:
        operands = list(map(self._real, formula.operands))
        step = functools.partial(dims.formula, formula.function, formula.dtype)
        values = [step(*corner) for corner in itertools.product(*operands)]
        if all(low == high for low, high in operands):
            return values[0], values[0]
        pole = formula.function == "div" and operands[1][0] < 0 <= operands[1][1]
        if pole or any(value != value for value in values):
            return -math.inf, math.inf
        return min(values), max(values)  # type: ignore[type-var]

    def _real(self, real: Real) -> tuple[Any, Any]:
        if isinstance(real, Formula):
            return self._factor(real)
        return self(real) if isinstance(real, Dim) else (real, real)


def _corners(function: Callable[..., Any], x: tuple[Any, Any], y: tuple[Any, Any]) -> Interval:
    values = [function(a, b) for a in x for b in y]
    return min(values), max(values)

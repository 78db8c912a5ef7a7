"""Fills names in, with other sizes or with numbers."""

from __future__ import annotations

from collections.abc import Mapping

from qnn.errors import GraphError
from qnn.ir.dims.expressions import (
    MAX_BITS,
    MAX_DEGREE,
    TOO_LARGE,
    Dim,
    Factor,
    Formula,
    Real,
    Size,
    floordiv,
    formula,
    maximum,
    minimum,
    truncated,
)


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
        if isinstance(total, int) and abs(total) >> MAX_BITS * MAX_DEGREE:
            raise GraphError(TOO_LARGE)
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
        if function == "floordiv":
            return floordiv(left, right)
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right) if function == "min" else max(left, right)
        return minimum(left, right) if function == "min" else maximum(left, right)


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

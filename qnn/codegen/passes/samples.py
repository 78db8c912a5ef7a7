"""Simplifies open sizes by trying them on thousands of samples.

Importers write `min(sequence, 512)` or worse where, for every size that the model takes, they mean
`sequence`. What holds on all the samples is taken to be so, and becomes a condition that is checked
before the code runs. So a wrong guess can cost a compile, and never a result.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Dim, Size, dims
from qnn.ir.dims import Condition, Factor, Formula, Piecewise, Real

_ROUND = (1, 3, 5, 15, 49, 105, 1001)
#: Every short length, and long ones that are round, or one off.
_LENGTHS = np.unique(
    [*range(2048), *((n << bits) + d for n in _ROUND for bits in range(21) for d in (-1, 0, 1))]
)
_LENGTHS = _LENGTHS[_LENGTHS <= 1 << 22]
_CALLS: dict[str, np.ufunc] = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}


class _Samples:
    """The values of expressions, given an array of values for each name."""

    def __init__(self, of_name: Callable[[str], Array]) -> None:
        self._of_name = of_name
        self._known: dict[Factor, Array] = {}

    def __call__(self, real: Real) -> Array:
        if isinstance(real, Formula):
            return self._factor(real)
        if not isinstance(real, Dim):
            return np.asarray(real if isinstance(real, float) else _int64(real))
        total = np.zeros((), np.int64)
        with np.errstate(all="ignore"):
            for factors, coefficient in real.terms:
                parts = (self._factor(factor).astype(np.int64) for factor in factors)
                total = total + functools.reduce(
                    np.multiply, parts, np.asarray(_int64(coefficient))
                )
        return total

    def _factor(self, factor: Factor) -> Array:
        if factor not in self._known:
            with np.errstate(all="ignore"):
                self._known[factor] = self._compute(factor)
        return self._known[factor]

    def _compute(self, factor: Factor) -> Array:
        if isinstance(factor, str):
            return self._of_name(factor)
        if isinstance(factor, Piecewise):
            return np.asarray(_CALLS[factor.function](self(factor.left), self(factor.right)))
        operands = (self(operand).astype(factor.dtype) for operand in factor.operands)
        return np.asarray(dims.FLOAT_FUNCTIONS[factor.function][0](*operands))


def _int64(number: int) -> np.int64:
    return np.int64(min(max(number, -(2**63)), 2**63 - 1))


class _Replacing(dims.Substitution):
    """Replaces names, and also calls."""

    def __init__(self, equals: Mapping[Factor, Size]) -> None:
        super().__init__({name: size for name, size in equals.items() if isinstance(name, str)})
        self._equals = equals

    def call(self, function: str, left: Size, right: Size) -> Size:
        size = super().call(function, left, right)
        factor = _lone_factor(size)
        return self._equals.get(factor, size) if isinstance(factor, Piecewise) else size


def _lone_factor(size: Size) -> Factor | None:
    match size:
        case Dim((((factor,), 1),)):
            return factor
    return None


class Simplifier(_Replacing):
    """Simplifies sizes that meet `conditions`, and the `outer` ones, which others see to.

    Only the `given` names may be replaced by others.
    """

    def __init__(
        self, conditions: Sequence[Condition], outer: Sequence[Condition], given: Sequence[str]
    ) -> None:
        self._outer, conditions = set(outer), [*outer, *conditions]
        #: What it relies on. These conditions are not themselves simplified.
        self.relied_on: dict[Condition, None] = {}
        equals: dict[Factor, Size] = {}
        for of_names in (True, False):
            for condition in conditions:
                equals = self._learn(equals, condition, given if of_names else None)
        super().__init__(equals)
        self._allowed = self._lengths(conditions, _Replacing(equals))
        self._samples = _Samples(self._sampled)

    def are_alike(self, left: Size, right: Size) -> bool:
        """Whether two simplified sizes are equal. If so, that is relied on."""
        alike = bool((self._samples(left) == self._samples(right)).all())
        if alike:
            self.relied_on[Condition(left, "==", right)] = None
        return alike

    def call(self, function: str, left: Size, right: Size) -> Size:
        size = super().call(function, left, right)
        if isinstance(size, Dim):
            first = int(self._samples(size).flat[0])
            operands = sorted((left, right), key=lambda each: len(str(each)))
            for simpler in (first, *operands * (function != "floordiv")):
                if simpler == size or self.are_alike(size, simpler):
                    return simpler
        return size

    def _learn(
        self, equals: dict[Factor, Size], condition: Condition, given: Sequence[str] | None
    ) -> dict[Factor, Size]:
        """Solve an equality for the last of the `given` names, or without those, for a call."""
        if condition.relation != "==":
            return equals
        gap = _Replacing(equals)(condition.left - condition.right)
        solutions: dict[Factor, Size] = {}
        for factors, coefficient in gap.terms if isinstance(gap, Dim) else ():
            if len(factors) == 1 and abs(coefficient) == 1:
                solutions[factors[0]] = Dim(((factors, 1),)) - gap * coefficient
        found: list[Factor]
        if given is None:
            found = [
                factor
                for factor, size in solutions.items()
                if isinstance(factor, Piecewise) and factor.function == "max"
                if size in (factor.left, factor.right)
            ]
        else:
            found = [
                name
                for name in reversed(given)
                if name in solutions and dims.names(solutions[name]) <= set(given) - {name}
            ]
        if not found:
            return equals
        if condition not in self._outer:
            self.relied_on[condition] = None
        new: dict[Factor, Size] = {found[0]: solutions[found[0]]}
        return {factor: _Replacing(new)(size) for factor, size in equals.items()} | new

    def _lengths(self, conditions: Sequence[Condition], replace: _Replacing) -> dict[str, Array]:
        """The lengths that each name may have, going by the conditions on it alone."""
        samples, allowed = _Samples(lambda name: _LENGTHS), dict[str, Array]()
        for condition in conditions:
            own = Condition(replace(condition.left), condition.relation, replace(condition.right))
            if len(own.names) == 1 and not (holds := own.holds(samples)).all():
                (name,) = own.names
                allowed[name] = allowed.get(name, True) & holds
                if condition not in self._outer:
                    self.relied_on[own] = None
        # Too few would make anything look like a constant.
        return {name: _LENGTHS[kept] for name, kept in allowed.items() if kept.sum() > 1}

    def _sampled(self, name: str) -> Array:
        """Each length once, then the extremes, which so meet those of the other names."""
        lengths = self._allowed.get(name, _LENGTHS)
        random = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
        each = random.permutation(np.resize(lengths, len(_LENGTHS)))
        extremes = [*lengths[:3], lengths[len(lengths) // 2], lengths[-1]]
        return np.concatenate([each, random.choice(extremes, 1024)])

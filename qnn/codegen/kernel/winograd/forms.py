"""Winograd's minimal filtering along one axis, in integers.

The weights' transform is scaled until it is whole, so the result is `scale` times the true sum.
Sums wrap at 32 bits, which loses nothing but the top bits that the even part of the scale
pushes out: its odd part is undone by a product with the modular inverse.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, Self, TypeVar

import attrs


class Number(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __lshift__(self, bits: int, /) -> Self: ...


N = TypeVar("N", bound=Number)


class Transform(Protocol):
    def __call__(self, values: Sequence[N], /) -> list[N]: ...
    def __hash__(self) -> int: ...


@attrs.frozen
class Form:
    outputs: int
    stride: int
    #: One row for each product, one column for each tap.
    weights: tuple[tuple[int, ...], ...]
    spread: Transform = attrs.field(repr=False)
    collect: Transform = attrs.field(repr=False)
    scale: int = 1

    @property
    def size(self) -> int:
        """The number of inputs, and of products."""
        return len(self.weights)

    @property
    def suits_floats(self) -> bool:
        """Larger forms would lose digits."""
        return self.outputs <= 2

    @property
    def taps(self) -> int:
        return len(self.weights[0])


@functools.cache
def instructions(transform: Callable[..., object], size: int) -> int:
    """How many additions and shifts a transform takes."""
    count = 0

    class Tally:
        def __add__(self, other: object) -> "Tally":
            nonlocal count
            count += 1
            return self

        __sub__ = __lshift__ = __add__

    transform([Tally()] * size)
    return count


def _same(values: Sequence[N]) -> list[N]:
    return list(values)


def _spread_2(d: Sequence[N]) -> list[N]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]


def _collect_2(m: Sequence[N]) -> list[N]:
    return [m[0] + m[1] + m[2], m[1] - m[2] + m[3]]


def _spread_4(d: Sequence[N]) -> list[N]:
    even, odd = d[4] - d[2], d[3] - d[1]
    far_even, far_odd, twice = d[4] - (d[2] << 2), d[3] - (d[1] << 2), odd << 1
    first, last = ((d[0] - d[2]) << 2) + even, d[5] - d[3] - (odd << 2)
    return [first, far_even + far_odd, far_even - far_odd, even + twice, even - twice, last]


def _collect_4(m: Sequence[N]) -> list[N]:
    near, far, near_gap, far_gap = m[1] + m[2], m[3] + m[4], m[1] - m[2], m[3] - m[4]
    last = near_gap + ((far_gap + m[5]) << 3)
    return [m[0] + near + far, near_gap + (far_gap << 1), near + (far << 2), last]


def _collect_3(m: Sequence[N]) -> list[N]:
    near, far = m[1] + m[2], m[3] + m[4]
    return [m[0] + near + far, m[1] - m[2] + ((m[3] - m[4]) << 1), near + ((far + m[5]) << 2)]


def _spread_strided(d: Sequence[N]) -> list[N]:
    return [d[0] - d[2], d[1], d[2], d[3], d[4] - d[2]]


def _collect_strided(m: Sequence[N]) -> list[N]:
    return [m[0] + m[1] + m[2], m[2] + m[3] + m[4]]


_WEIGHTS_4 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 3))
_WEIGHTS_3 = ((6, 0, 0, 0), (-4,) * 4, (-4, 4) * 2, (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 6))
_WEIGHTS_STRIDED = ((1, 0, 0), (0, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1))

#: None makes an input grow more than tenfold, so 8-bit inputs fit 16 bits after both axes.
FORMS = (
    Form(4, 1, _WEIGHTS_4, _spread_4, _collect_4, scale=24),
    Form(3, 1, _WEIGHTS_3, _spread_4, _collect_3, scale=24),
    Form(2, 1, ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)), _spread_2, _collect_2, scale=2),
    Form(2, 2, _WEIGHTS_STRIDED, _spread_strided, _collect_strided),
    Form(1, 1, ((1,),), _same, _same),
)

"""Ops that only the code generator makes. The elementwise ones have cheaper instructions."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from qnn.dtypes import INT8, INT32, UINT8, Array
from qnn.errors import InputError
from qnn.ir import Shape, Tensor, broadcast, dims
from qnn.ir.dims import Condition
from qnn.op import prim


class _Int32(prim.Elementwise):
    __slots__ = ()

    def infer(self, *operands: Tensor) -> Tensor:
        return Tensor(broadcast(*(operand.shape for operand in operands)), INT32)


@attrs.frozen
class Flip(prim.Elementwise):
    """int8 plus 128 as uint8, or uint8 less 128 as int8."""

    name = "cpu.flip"

    def infer(self, x: Tensor) -> Tensor:
        return Tensor(x.shape, UINT8 if x.dtype == INT8 else INT8)

    def evaluate(self, x: Array) -> Array:
        return np.asarray(x.view(UINT8) ^ np.uint8(128)).view(UINT8 if x.dtype == INT8 else INT8)


@attrs.frozen
class ScaleFloor(_Int32):
    """(x * multiplier + addend) >> (32 + shift), with an int64 addend.

    If `signed`, x is under 2^30 in size, and the result is
    (((2x * multiplier + addend) >> 32) - (x < 0)) >> shift.
    """

    name = "cpu.scale_floor"
    signed: bool

    def evaluate(self, x: Array, multiplier: Array, addend: Array, shift: Array) -> Array:
        wide = (x + x if self.signed else x).astype(np.int64)
        high = ((wide * multiplier + addend) >> 32) - (self.signed & (x < 0))
        return np.asarray(high >> shift).astype(INT32)


@attrs.frozen
class ScaleWord(_Int32):
    """`ScaleFloor` with an addend whose low word is 2^31 if `rounded`, or else 0.

    It takes the addend's high word, and a shift that may be int8. If `doubled`, 2x stands in for x.
    """

    name = "cpu.scale_word"
    signed: bool
    doubled: bool
    rounded: bool

    def evaluate(self, x: Array, multiplier: Array, addend: Array, shift: Array) -> Array:
        product = (x.astype(np.int64) << self.doubled) * multiplier + self.rounded * 2**31
        return np.asarray((product >> 32) + addend - (self.signed & (x < 0)) >> shift).astype(INT32)


@attrs.frozen
class ScaleTrunc(_Int32):
    """The integer part of f * high + fma(f, low, offset), where f is float32(x).

    `low` is optional. If `signed`, the offset takes the sign of x. If `by_mode`, the conversion
    and the inner multiply-add round toward zero, and the whole kernel must run in that mode.
    If `as_bits`, f has the bits of x instead.
    """

    name = "cpu.scale_trunc"
    signed: bool
    by_mode: bool
    as_bits: bool = False

    def evaluate(self, x: Array, high: Array, offset: Array, low: Array | None = None) -> Array:
        x = x.view(np.float32) if self.as_bits else x
        f = x.astype(np.float32)
        f = _toward_zero(f, x - f.astype(np.float64)) if self.by_mode else f
        small = start = np.copysign(offset, f) if self.signed else offset
        if low is not None:
            small = prim.Fma().evaluate(f, low, start)
            error = (start - small.astype(np.float64)) + f.astype(np.float64) * low
            small = _toward_zero(small, error) if self.by_mode else small
        product = f.astype(np.float64) * high
        whole = np.trunc(product + small)
        # The rounded sum may have reached an integer that the exact sum falls short of.
        rest = (product - whole) + small
        return np.asarray(whole - np.sign(whole) * (rest * whole < 0)).astype(INT32)


@attrs.frozen
class ScaleWide(_Int32):
    """The integer part of x * ratio + offset in float64, where it must be under 2^19 in size.

    `offset` includes BIAS, which leaves that part in the sum's high word. If `signed`, the
    magnitude of x is scaled, and the result takes its sign.
    """

    name = "cpu.scale_wide"
    signed: bool

    BIAS = 1.5 * 2**20
    BIAS_WORD = 0x41380000

    def evaluate(self, x: Array, ratio: Array, offset: Array) -> Array:
        whole = np.floor((np.abs(x) if self.signed else x) * ratio + offset) - self.BIAS
        return np.asarray(np.where(self.signed & (x < 0), -whole, whole)).astype(INT32)


def _toward_zero(nearest: Array, error: Array) -> Array:
    """Step back each float32 that lies beyond its exact value, `nearest + error`."""
    return np.where(error * nearest < 0, np.nextafter(nearest, np.float32(0)), nearest)


@attrs.frozen
class DotPair(_Int32):
    """total + the dot product of x and w, each of which packs two int16 into an int32."""

    name = "cpu.dot_pair"

    def evaluate(self, total: Array, x: Array, w: Array) -> Array:
        return np.asarray(total + (x >> 16) * (w >> 16) + ((x << 16) >> 16) * ((w << 16) >> 16))


@attrs.frozen
class Centered(prim.Primitive):
    """x itself. It tells the product that reads it what most of x, or of each row, is near."""

    name = "cpu.centered"

    def infer(self, x: Tensor, center: Tensor) -> Tensor:
        return x

    def evaluate(self, x: Array, center: Array) -> Array:
        return x


@attrs.frozen
class Require(prim.Primitive):
    """x itself. Each condition is checked as soon as its sizes are known, before any work."""

    name = "cpu.require"
    #: Two for each condition.
    sizes: Shape
    relations: tuple[Any, ...]
    complaints: tuple[str, ...] = attrs.field(repr=False)

    @classmethod
    def of(cls, conditions: Mapping[Condition, str]) -> Self:
        sizes = tuple(size for each in conditions for size in (each.left, each.right))
        return cls(sizes, tuple(each.relation for each in conditions), tuple(conditions.values()))

    @property
    def conditions(self) -> dict[Condition, str]:
        each = map(Condition, self.sizes[::2], self.relations, self.sizes[1::2])
        return dict(zip(each, self.complaints, strict=True))

    def infer(self, x: Tensor) -> Tensor:
        return x

    def evaluate(self, x: Array) -> Array:
        for condition, complaint in self.conditions.items():
            if not condition.holds(dims.Evaluation({})):
                raise InputError(complaint)
        return x

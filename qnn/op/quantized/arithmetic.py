"""Quantized sums, differences and products."""

from typing import ClassVar

import attrs
import numpy as np

from qnn.dtypes import INT32, Array
from qnn.ir import Op, QType, Tensor, Value, broadcast, define_op
from qnn.op import nn
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.quantization import check_output, round_steps, working_float
from qnn.op.rounding import Rounding
from qnn.op.support.checks import quantized


@attrs.frozen
class Arithmetic(Op):
    """What the ops share: x and y broadcast, and each of x, y and `out` has any QType."""

    free_output = True
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        quantized("x", x)
        quantized("y", y)
        check_output(self.out, self.rounding)
        return Tensor(broadcast(x.shape, y.shape), self.out)


@attrs.frozen
class Sum(Arithmetic):
    subtracts: ClassVar[bool] = False

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x - y if self.subtracts else x + y)

    def in_float(self) -> Op:
        return nn.Sub() if self.subtracts else nn.Add()


@define_op("qnn.add")
@attrs.frozen
class Add(Sum):
    """x + y in the type `out`, saturated. The operands broadcast, and have any QTypes."""


@define_op("qnn.sub")
@attrs.frozen
class Sub(Sum):
    """x - y in the type `out`, saturated. The operands broadcast, and have any QTypes."""

    subtracts = True


@lowering(Add)
@lowering(Sub)
def sum_in_float(b: Builder, op: Sum, x: Value, y: Value) -> Value:
    out_scales = op.out.scales(max(x.rank, y.rank))
    ratios = [qtype_of(term).scales(term.rank) / out_scales for term in (x, y)]
    reach = [r.max() * 256.0**t.dtype.itemsize for t, r in zip((x, y), ratios, strict=True)]
    dtype = working_float(reach, op.out)
    left, right = (b.cast(b.centered(t), dtype) * r for t, r in zip((x, y), ratios, strict=True))
    return round_steps(b, left - right if op.subtracts else left + right, op.out, op.rounding)


@define_op("qnn.mul")
@attrs.frozen
class Mul(Arithmetic):
    """x * y in the type `out`, saturated. The operands broadcast, and have any QTypes."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray(x * y)

    def in_float(self) -> Op:
        return nn.Mul()


def _product_scales(x: Value, y: Value) -> Array:
    return np.asarray(qtype_of(x).scales(x.rank) * qtype_of(y).scales(y.rank))


@lowering(Mul)
def product_in_float(b: Builder, op: Mul, x: Value, y: Value) -> Value:
    ratios = _product_scales(x, y) / op.out.scales(max(x.rank, y.rank))
    dtype = working_float(ratios, op.out)
    product = b.cast(b.centered(x), dtype) * b.cast(b.centered(y), dtype)
    return round_steps(b, product * ratios, op.out, op.rounding)


@lowering(Mul)
def product_in_integers(b: Builder, op: Mul, x: Value, y: Value) -> Value | Declined:
    if op.rounding in (Rounding.HALF_AWAY, Rounding.HALF_EVEN):
        return b.decline("floats are faster for this rounding")
    if max(x.dtype.itemsize, y.dtype.itemsize) == 4:
        return b.decline("the product could exceed 64 bits")
    fits = _reach(x) * _reach(y) <= np.iinfo(INT32).max
    left, right = (b.centered(factor, "int32" if fits else "int64") for factor in (x, y))
    return b.rescale(left * right, _product_scales(x, y), op.out, op.rounding)


def _reach(x: Value) -> int:
    """How far a value can lie from its zero point."""
    limits, zeros = np.iinfo(x.dtype), qtype_of(x).zero_points(x.rank)
    return int(max(limits.max - zeros.min(), zeros.max() - limits.min))


def add(x: Value, y: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """The sum of two quantized values, in the type `out`."""
    return Add(out, rounding)(x, y)


def sub(x: Value, y: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """The difference of two quantized values, in the type `out`."""
    return Sub(out, rounding)(x, y)


def mul(x: Value, y: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """The product of two quantized values, in the type `out`."""
    return Mul(out, rounding)(x, y)

"""Quantized rectifiers that give negative numbers a slope."""

import math

import attrs
import numpy as np

from qnn.dtypes import INT32, INT64, Array
from qnn.ir import Op, QType, Tensor, Value, broadcast, define_op
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import check_output
from qnn.op.rounding import Rounding
from qnn.op.support.checks import quantized, require


@define_op("qnn.leaky_relu")
@attrs.frozen
class LeakyRelu(Op):
    """x, times `alpha` where x is negative, in the type `out`. x has 8 or 16 bits."""

    free_output = True
    alpha: float = attrs.field(converter=float)
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        quantized("x", x, *NARROW)
        require(math.isfinite(self.alpha), "alpha", self.alpha, "a finite number")
        check_output(self.out, self.rounding)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        return np.where(x < 0, x * self.alpha, x)

    def in_float(self) -> Op:
        return nn.LeakyRelu(self.alpha)


@lowering(LeakyRelu)
def rescale_each_side(b: Builder, op: LeakyRelu, x: Value) -> Value:
    steps, scales = b.centered(x), qtype_of(x).scales(x.rank)
    kept = b.rescale(steps, scales, op.out, op.rounding)
    # As in TFLite, the sign of alpha is applied after rounding.
    ratio = scales * (abs(op.alpha) or 1) / op.out.scales(x.rank)
    leaked = b.narrow(b.multiply(steps, ratio, op.rounding) * int(np.sign(op.alpha)), op.out)
    return b.select(b.lt(steps, 0), leaked, kept)


@define_op("qnn.prelu")
@attrs.frozen
class PRelu(Op):
    """x, times `slope` where x is negative, in the type `out`. Both have 8 or 16 bits."""

    free_output = True
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor, slope: Tensor) -> Tensor:
        quantized("x", x, *NARROW)
        quantized("slope", slope, *NARROW)
        check_output(self.out, self.rounding)
        return Tensor(broadcast(x.shape, slope.shape), self.out)

    def reference(self, x: Array, slope: Array) -> Array:
        return np.where(x < 0, x * slope, x)

    def in_float(self) -> Op:
        return nn.PRelu()


@lowering(PRelu)
def multiply_negatives(b: Builder, op: PRelu, x: Value, slope: Value) -> Value:
    dtype = INT64 if x.dtype.itemsize == slope.dtype.itemsize == 2 else INT32
    steps, product = b.centered(x), b.centered(x, dtype) * b.centered(slope, dtype)
    scales = qtype_of(x).scales(x.rank)
    kept = b.rescale(b.broadcast(steps, product.shape), scales, op.out, op.rounding)
    leaked = b.rescale(product, scales * qtype_of(slope).scales(slope.rank), op.out, op.rounding)
    return b.select(b.lt(steps, 0), leaked, kept)


def leaky_relu(
    x: Value, alpha: float, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY
) -> Value:
    """x, times `alpha` where x is negative, in the type `out`."""
    return LeakyRelu(alpha, out, rounding)(x)


def prelu(x: Value, slope: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """x, times the quantized `slope` where x is negative, in the type `out`."""
    return PRelu(out, rounding)(x, slope)

"""Quantized quotients and squared differences, in TFLite's fixed-point arithmetic."""

import attrs
import numpy as np

from qnn.dtypes import INT32, INT64, Array
from qnn.ir import Op, QType, Tensor, Value, broadcast, define_op
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.rounding import Rounding, double_round, split_multiplier
from qnn.op.runtimes import TFLITE
from qnn.op.support import fixed_point
from qnn.op.support.checks import per_tensor, require_qtype


@attrs.frozen
class Binary(Op):
    """What the ops share: x and y broadcast and have 8 or 16 bits, and each type has one scale."""

    arithmetic = TFLITE
    out: QType

    def infer(self, x: Tensor, y: Tensor) -> Tensor:
        per_tensor("x", x, *NARROW)
        per_tensor("y", y, *NARROW)
        require_qtype("out", self.out)
        result = Tensor(broadcast(x.shape, y.shape), self.out)
        per_tensor("out", result, *NARROW)
        return result


@define_op("qnn.div")
@attrs.frozen
class Div(Binary):
    """x / y in the type `out`, saturated. Dividing by zero saturates too, but for 0 / 0 = 0."""

    def reference(self, x: Array, y: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.where(x == 0, 0.0, x / y)

    def in_float(self) -> Op:
        return nn.Div()


@lowering(Div)
def multiply_by_reciprocal(b: Builder, op: Div, x: Value, y: Value) -> Value:
    """Shift both operands up as far as they go, and find the reciprocal by Newton's method."""
    divisor = b.centered(y)
    dividend = b.select(b.lt(divisor, 0), -b.centered(x), b.centered(x))
    zeros = b.clz(b.abs(divisor))
    reciprocal = fixed_point.one_over_one_plus((b.abs(divisor) << zeros) & 0x7FFFFFFF)
    headroom = b.clz(dividend ^ (dividend >> 31)) - 1
    quotient = b.mulh_round(dividend << headroom, reciprocal)
    multiplier, exponent = split_multiplier(qtype_of(x).scale / (qtype_of(y).scale * op.out.scale))
    count = headroom + (31 - int(exponent)) - zeros
    # The quotient fills its word, so a shift past the word leaves nothing, and none saturates.
    steps = b.select(b.gt(count, 31), 0, b.shr_round(b.mulh_round(quotient, multiplier), count))
    return b.narrow(b.select(b.eq(divisor, 0), b.clamp(dividend, -1, 1) << 30, steps), op.out)


@define_op("qnn.squared_difference")
@attrs.frozen
class SquaredDifference(Binary):
    """(x - y) squared, in the type `out`, saturated."""

    def reference(self, x: Array, y: Array) -> Array:
        return np.asarray((x - y) ** 2)

    def in_float(self) -> Op:
        return nn.SquaredDifference()


@lowering(SquaredDifference)
def square_in_a_common_scale(b: Builder, op: SquaredDifference, x: Value, y: Value) -> Value:
    headroom = 7 if x.dtype.itemsize == y.dtype.itemsize == 1 else 0
    common = 2 * max(qtype_of(x).scale, qtype_of(y).scale)
    left, right = (
        double_round(b.centered(v) << headroom, *split_multiplier(qtype_of(v).scale / common))
        for v in (x, y)
    )
    symmetric = not (qtype_of(x).zero_point or qtype_of(y).zero_point or x.dtype.kind == "u")
    gap = b.cast(left - right, INT32 if headroom or symmetric else INT64)
    return b.rescale(gap * gap, common**2 / 4**headroom, op.out, Rounding.TFLITE_DOUBLE)

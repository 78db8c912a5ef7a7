"""Log softmax and L2 normalization of 8-bit rows, in TFLite's fixed-point arithmetic."""

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import INT8, INT32, INT64, UINT8, Array, DType
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.rounding import double_round, split_multiplier
from qnn.op.runtimes import TFLITE
from qnn.op.support import fixed_point
from qnn.op.support.checks import per_tensor, require


def _logarithms(dtype: DType) -> QType:
    return QType(dtype, 1 / 16, dtypes.qmax(dtype))


def _unit_vectors(dtype: DType) -> QType:
    return QType(dtype, 1 / 128, dtypes.qmin(dtype) + 128)


def _require_rows(x: Tensor) -> None:
    per_tensor("x", x, INT8, UINT8)
    require(x.rank > 0, "x", x, "one axis or more")


def _row_sums(b: Builder, terms: Value, term_bits: int) -> Value:
    """The sums of terms of up to 2^term_bits, saturated to int32."""
    length = terms.shape[-1]
    fits = isinstance(length, int) and length << term_bits < 2**31
    return b.saturate(b.reduce("sum", terms, [-1], INT32 if fits else INT64), INT32)


@define_op("qnn.log_softmax")
@attrs.frozen
class LogSoftmax(Op):
    """The logarithm of the softmax along the last axis. The result spans (-16, 0]."""

    arithmetic = TFLITE

    def infer(self, x: Tensor) -> Tensor:
        _require_rows(x)
        return Tensor(x.shape, _logarithms(x.dtype))

    def reference(self, x: Array) -> Array:
        return nn.LogSoftmax().reference(x)

    def in_float(self) -> Op:
        return nn.LogSoftmax()


@lowering(LogSoftmax)
def subtract_fixed_logarithm(b: Builder, op: LogSoftmax, x: Value) -> Value:
    """Distances from the maximum are Q5, and the sum of their exponentials is Q12."""
    ratio = min(qtype_of(x).scale * 2**26, 2**31 - 1)
    scaled = double_round(b.const(-np.arange(256), INT32), *split_multiplier(ratio))
    # Below -16 the result saturates, and the exponential rounds to nothing.
    scaled = b.max(scaled, -(1 << 30))
    powers = b.shr_round(fixed_point.exp_of_negative(scaled, 5), 12)
    distance = b.cast(b.reduce("max", x, [-1]), INT32) - b.cast(x, INT32)
    logarithm = fixed_point.log(_row_sums(b, b.lut(distance, powers), 19), 12)
    steps = b.shr_round(b.lut(distance, scaled) - logarithm, 22)
    return b.narrow(steps, _logarithms(x.dtype))


@define_op("qnn.l2_normalize")
@attrs.frozen
class L2Normalize(Op):
    """Each row of the last axis over its Euclidean length. The result spans [-1, 1)."""

    arithmetic = TFLITE

    def infer(self, x: Tensor) -> Tensor:
        _require_rows(x)
        return Tensor(x.shape, _unit_vectors(x.dtype))

    def reference(self, x: Array) -> Array:
        length = np.linalg.norm(x, axis=-1, keepdims=True)
        return np.asarray(x / np.where(length > 0, length, 1))


@lowering(L2Normalize)
def multiply_by_inverse_root(b: Builder, op: L2Normalize, x: Value) -> Value:
    steps = b.centered(x)
    multiplier, shift = fixed_point.inverse_sqrt(_row_sums(b, steps * steps, 16))
    if x.dtype == UINT8:
        scaled = fixed_point.scale(steps << 7, multiplier, shift)
    else:
        scaled = fixed_point.scale(steps, multiplier, shift - 7)
    return b.narrow(scaled, _unit_vectors(x.dtype))

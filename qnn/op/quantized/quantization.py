"""Into, out of and between quantized types."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn import dtypes
from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.rounding import Rounding
from qnn.op.support.checks import quantized, require, require_float, require_qtype


def check_output(out: QType, rounding: Rounding) -> None:
    require_qtype("out", out)
    require(isinstance(rounding, Rounding), "rounding", repr(rounding), "a qnn.Rounding")


def _normal_in_float32(scales: Array) -> bool:
    limits = np.finfo(FLOAT32)
    return bool(((scales >= float(limits.tiny)) & (scales <= float(limits.max))).all())


def working_float(magnitude: ArrayLike, out: QType) -> DType:
    """float32 if it resolves small parts of a step in numbers up to `magnitude`, else float64."""
    return FLOAT32 if np.max(magnitude) <= 2.0**20 and out.dtype.itemsize < 4 else FLOAT64


def round_steps(b: Builder, steps: Value, out: QType, rounding: Rounding) -> Value:
    """Turn a float count of the steps of `out` into a value of that type. NaN gives qmin."""
    wide = out.dtype.itemsize == 4
    if wide:
        steps = b.cast(steps, FLOAT64)
    low, high = dtypes.int_range(out.dtype)
    zeros = out.zero_points(steps.rank)
    steps = b.min(b.max(np.asarray(low - zeros), steps), np.asarray(high - zeros))
    if rounding in (Rounding.HALF_EVEN, Rounding.FLOAT32_EVEN):
        steps = b.round(steps, "even")
    elif rounding in (Rounding.UPWARD, Rounding.TFLITE_INT16):
        nearest = b.round(steps, "away")
        steps = b.select(b.eq(steps - nearest, 0.5), nearest + 1, nearest)
    else:
        steps = b.round(steps, "away")
    return b.narrow(b.cast(steps, INT64 if wide else INT32), out)


@define_op("qnn.quantize")
@attrs.frozen
class Quantize(Op):
    """round(x / scale) + zero_point, saturated. x is float32 or float64, and NaN gives qmin.

    float32 is divided in float32, as TFLite and ONNX do, unless the result has 32 bits. Of
    `rounding`, only the direction of its ties matters.
    """

    free_output = True
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        require_float("x", x)
        check_output(self.out, self.rounding)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        return x


@lowering(Quantize)
def divide_and_round(b: Builder, op: Quantize, x: Value) -> Value:
    scales = op.out.scales(x.rank)
    if op.out.dtype.itemsize == 4 or not _normal_in_float32(scales):
        x = b.cast(x, FLOAT64)
    return round_steps(b, x / scales, op.out, op.rounding)


@define_op("qnn.dequantize")
@attrs.frozen
class Dequantize(Op):
    """float32(x - zero_point) * float32(scale), for any quantized x."""

    def infer(self, x: Tensor) -> Tensor:
        quantized("x", x)
        return Tensor(x.shape, FLOAT32)

    def reference(self, x: Array) -> Array:
        return x


@lowering(Dequantize)
def subtract_and_scale(b: Builder, op: Dequantize, x: Value) -> Value:
    scales = qtype_of(x).scales(x.rank)
    dtype = FLOAT32 if _normal_in_float32(scales) else FLOAT64
    return b.cast(b.cast(b.centered(x), dtype) * scales, FLOAT32)


@define_op("qnn.requantize")
@attrs.frozen
class Requantize(Op):
    """The same real numbers in another quantized type, saturated. Either may be per-axis."""

    free_output = True
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        quantized("x", x)
        check_output(self.out, self.rounding)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        return x

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_rescale(self.rounding)


@lowering(Requantize)
def rescale_centered(b: Builder, op: Requantize, x: Value) -> Value:
    scales = qtype_of(x).scales(x.rank)
    if x.dtype.itemsize < 4 and (scales == op.out.scales(x.rank)).all():
        return b.narrow(b.centered(x), op.out)
    return b.rescale(b.centered(x), scales, op.out, op.rounding)


def quantize(x: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """Turn floats into the quantized type `out`."""
    return Quantize(out, rounding)(x)


def dequantize(x: Value) -> Value:
    """Turn a quantized value into float32."""
    return Dequantize()(x)


def requantize(x: Value, out: QType, *, rounding: Rounding = Rounding.HALF_AWAY) -> Value:
    """Turn a quantized value into the quantized type `out`."""
    return Requantize(out, rounding)(x)

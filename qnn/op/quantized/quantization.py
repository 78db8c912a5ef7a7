"""Into, out of and between quantized types."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.rounding import Rounding
from qnn.op.support.checks import any_quantized, require, require_float, require_qtype


def check_output(out: QType, rounding: Rounding, *, narrow: bool = False) -> None:
    require_qtype("out", out, narrow=narrow)
    require(isinstance(rounding, Rounding), "rounding", repr(rounding), "a qnn.Rounding")


def _normal_in_float32(scales: Array) -> bool:
    limits, sizes = np.finfo(FLOAT32), np.abs(scales[scales != 0])
    return bool(((sizes >= float(limits.tiny)) & (sizes <= float(limits.max))).all())


def working_float(magnitude: ArrayLike, out: QType) -> DType:
    """float32 if it resolves small parts of a step in numbers up to `magnitude`, else float64."""
    return FLOAT32 if np.max(magnitude) <= 2.0**20 and out.dtype.itemsize < 4 else FLOAT64


def round_steps(b: Builder, steps: Value, out: QType, rounding: Rounding) -> Value:
    """Turn a float count of the steps of `out` into a value of that type. NaN gives qmin."""
    wide = out.dtype.itemsize == 4
    if wide:
        steps = b.cast(steps, FLOAT64)
    low, high = out.range
    zeros = out.parameters(steps.shape)[1]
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
        check_output(self.out, self.rounding, narrow=True)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        return x


@lowering(Quantize)
def divide_and_round(b: Builder, op: Quantize, x: Value) -> Value:
    if op.out.dtype.itemsize == 4 or not _normal_in_float32(np.asarray(op.out.scale)):
        x = b.cast(x, FLOAT64)
    return round_steps(b, _to_steps(b, x, op.out), op.out, op.rounding)


def _to_steps(b: Builder, x: Value, out: QType) -> Value:
    scales, _, offsets = out.parameters(x.shape)
    steps = (x if out.offset is None else x - offsets) / scales
    return steps if scales.all() else b.select(b.const(scales == 0, BOOL), 0, steps)


def _to_reals(b: Builder, x: Value, dtype: DType) -> Value:
    scales, _, offsets = qtype_of(x).parameters(x.shape)
    reals = b.cast(b.centered(x), dtype) * scales
    return reals if qtype_of(x).offset is None else reals + offsets


@define_op("qnn.dequantize")
@attrs.frozen
class Dequantize(Op):
    """float32(x - zero_point) * float32(scale), plus any offset, for any quantized x."""

    def infer(self, x: Tensor) -> Tensor:
        any_quantized("x", x)
        return Tensor(x.shape, FLOAT32)

    def reference(self, x: Array) -> Array:
        return x


@lowering(Dequantize)
def subtract_and_scale(b: Builder, op: Dequantize, x: Value) -> Value:
    dtype = FLOAT32 if _normal_in_float32(np.asarray(qtype_of(x).scale)) else FLOAT64
    return b.cast(_to_reals(b, x, dtype), FLOAT32)


@define_op("qnn.requantize")
@attrs.frozen
class Requantize(Op):
    """The same real numbers in another quantized type, saturated. Either may be per-axis.

    If either has blocks, the numbers pass through float64, and only the direction of ties matters.
    """

    free_output = True
    out: QType
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor) -> Tensor:
        any_quantized("x", x)
        check_output(self.out, self.rounding, narrow=True)
        return Tensor(x.shape, self.out)

    def reference(self, x: Array) -> Array:
        return x

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_rescale(self.rounding)


@lowering(Requantize)
def rescale_centered(b: Builder, op: Requantize, x: Value) -> Value:
    if qtype_of(x).block or op.out.block:
        return round_steps(b, _to_steps(b, _to_reals(b, x, FLOAT64), op.out), op.out, op.rounding)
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

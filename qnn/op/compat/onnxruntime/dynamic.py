"""Quantization whose scales and zero points are operands, as they are known only at run time.

The integers carry no QType. Parameters broadcast against the tensor that they describe.
"""

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from qnn.ir import Op, Shape, Tensor, Value, broadcast, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.runtimes import ONNXRUNTIME
from qnn.op.support.checks import require, require_dtype


def _check_parameters(x: Tensor, scale: Tensor, zero_point: Tensor) -> None:
    require_dtype("scale", scale, FLOAT32)
    for role, given in (("scale", scale), ("zero_point", zero_point)):
        joined = broadcast(x.shape, given.shape)
        fits = dims.may_match(joined, x.shape)
        require(fits, role, given, f"a shape that broadcasts to {x.shape}")


@define_op("qnn.quantize_with")
@attrs.frozen
class QuantizeWith(Op):
    """x / scale, rounded with ties to even, plus zero_point, saturated to the latter's dtype."""

    arithmetic = ONNXRUNTIME

    def infer(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        require_dtype("zero_point", zero_point, *NARROW)
        _check_parameters(x, scale, zero_point)
        return Tensor(x.shape, zero_point.dtype)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.asarray(np.rint(x / scale) + zero_point)


@lowering(QuantizeWith)
def divide_by_operand(
    b: Builder, op: QuantizeWith, x: Value, scale: Value, zero_point: Value
) -> Value:
    low, high = dtypes.int_range(zero_point.dtype)
    steps = b.round(x / scale, "even") + b.cast(zero_point, FLOAT32)
    # With the bound first, NaN gives the least integer.
    return b.cast(b.cast(b.min(b.max(low, steps), high), INT32), zero_point.dtype)


@define_op("qnn.dequantize_with")
@attrs.frozen
class DequantizeWith(Op):
    """float32(x - zero_point) * scale."""

    def infer(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        require_dtype("x", x, *NARROW, INT32)
        require_dtype("zero_point", zero_point, x.dtype)
        _check_parameters(x, scale, zero_point)
        return Tensor(x.shape, FLOAT32)

    def reference(self, x: Array, scale: Array, zero_point: Array) -> Array:
        return np.asarray((x.astype(np.int64) - zero_point) * scale)


@lowering(DequantizeWith)
def scale_by_operand(
    b: Builder, op: DequantizeWith, x: Value, scale: Value, zero_point: Value
) -> Value:
    return b.cast(b.cast(x, INT32) - b.cast(zero_point, INT32), FLOAT32) * scale


@define_op("qnn.dynamic_quantize")
@attrs.frozen
class DynamicQuantize(Op):
    """x as uint8 over its own range, widened to hold zero; then that scale and zero point."""

    arithmetic = ONNXRUNTIME

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        require_dtype("x", x, FLOAT32)
        return Tensor(x.shape, UINT8), Tensor((), FLOAT32), Tensor((), UINT8)

    def reference(self, x: Array) -> tuple[Array, Array, Array]:
        low, high = x.min(initial=0), x.max(initial=0)
        scale = np.asarray((high - low) / 255 or 1.0)
        zero_point = np.asarray(np.rint(-low / scale))
        return QuantizeWith().reference(x, scale, zero_point), scale, zero_point


@lowering(DynamicQuantize)
def measure_range(b: Builder, op: DynamicQuantize, x: Value) -> tuple[Value, Value, Value]:
    flat = b.reshape(x, (dims.product(x.shape),))
    return quantize_between(b, x, flat, flat)


def quantize_between(b: Builder, x: Value, lows: Value, highs: Value) -> tuple[Value, Value, Value]:
    """Over the range that holds zero, a row of `lows` and one of `highs`."""
    low = b.reshape(b.min(b.reduce("min", lows, [-1]), 0), ())
    high = b.reshape(b.max(b.reduce("max", highs, [-1]), 0), ())
    scale = b.select(b.eq(low, high), 1, (high - low) / 255)
    zero_point = QuantizeWith()(-low, scale, b.const(0, UINT8))
    return QuantizeWith()(x, scale, zero_point), scale, zero_point


def _check_bytes(x: Tensor, w: Tensor) -> None:
    require_dtype("x", x, INT8, UINT8)
    require_dtype("w", w, INT8, UINT8)


@define_op("qnn.matmul_integer")
@attrs.frozen
class MatMulInteger(Op):
    """(x - x_zero) @ (w - w_zero) in int32. A zero point may vary by row of x or column of w."""

    def infer(self, x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> Tensor:
        _check_bytes(x, w)
        return prim.MatMul(INT32).infer(x, w, x_zero, w_zero)

    def reference(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        return np.asarray((x.astype(np.int64) - x_zero) @ (w.astype(np.int64) - w_zero))


@lowering(MatMulInteger)
def matmul_integer_as_matmul(b: Builder, op: MatMulInteger, *operands: Value) -> Value:
    return prim.MatMul(INT32)(*operands)


@define_op("qnn.conv_integer")
@attrs.frozen
class ConvInteger(Op):
    """The int32 convolution of NHWC x - x_zero with OHWI w - w_zero, which may vary by filter."""

    strides: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    padding: Shape = attrs.field(default=(0, 0, 0, 0), converter=dims.as_shape)
    dilation: tuple[int, ...] = attrs.field(default=(1, 1), converter=dims.as_ints)
    groups: int = 1

    @property
    def primitive(self) -> prim.Conv:
        return prim.Conv(INT32, self.strides, self.padding, self.dilation, self.groups)

    def infer(self, x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor) -> Tensor:
        _check_bytes(x, w)
        return self.primitive.infer(x, w, x_zero, w_zero)

    def reference(self, x: Array, w: Array, x_zero: Array, w_zero: Array) -> Array:
        return self.primitive.evaluate(x, w, x_zero, w_zero)


@lowering(ConvInteger)
def conv_integer_as_conv(b: Builder, op: ConvInteger, *operands: Value) -> Value:
    return op.primitive(*operands)

"""Layers with int8 weights and float32 data, which they quantize at run time as TFLite does."""

from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT8, INT32, Array
from qnn.ir import Op, Tensor, Value, define_op, dims
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.nn.layers.linear import Convolution
from qnn.op.nn.layers.recurrent import Calculator
from qnn.op.prim.anchor import convolve, matmul_shape
from qnn.op.quantized.layers.blocked import integer_product
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.runtimes import TFLITE
from qnn.op.support.checks import per_tensor, quantized, require, require_dtype
from qnn.op.support.upsampling import Upsampling


def _as_float(role: str, w: Tensor) -> Tensor:
    symmetric = not np.any(quantized(role, w, INT8).zero_point)
    require(symmetric and w.channel_axis in (None, 0), role, w, "zero point 0, and scales by row")
    return Tensor(w.shape, FLOAT32)


def _symmetric(b: Builder, x: Value, axes: list[int]) -> tuple[Value, Value, None]:
    """Quantize over `axes`. Return the integers, their scales, and no zero points."""
    reach = b.reduce("max", b.abs(x), axes)
    reach = b.select(b.gt(reach, 0), reach, 127)
    return b.cast(b.clamp(b.round(x * (127 / reach), "away"), -127, 127), INT8), reach / 127, None


def _asymmetric(b: Builder, x: Value, axes: list[int]) -> tuple[Value, Value, Value]:
    """Quantize over `axes`. Return the integers, their scales and their zero points."""
    low = b.cast(b.min(b.reduce("min", x, axes), 0), FLOAT64)
    high = b.cast(b.max(b.reduce("max", x, axes), 0), FLOAT64)
    wide = b.select(b.gt(high, low), (high - low) / 255, 1)
    zero = b.cast(b.round(-128 - low / wide, "away"), FLOAT32)
    scale = b.cast(wide, FLOAT32)
    return b.cast(b.round(zero + x * (1 / scale), "away"), INT8), scale, b.cast(zero, INT8)


def _to_float(b: Builder, total: Value, scale: Value, w: Value, bias: Value | None) -> Value:
    result = b.cast(total, FLOAT32) * (scale * np.asarray(qtype_of(w).scale))
    return result if bias is None else result + bias


@define_op("qnn.hybrid_dense")
@attrs.frozen
class HybridDense(Op):
    """`nn.dense` with symmetric int8 weights. Each row of float32 x is quantized to int8 first."""

    arithmetic = TFLITE
    asymmetric: bool = False

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_dtype("x", x, FLOAT32)
        return nn.Dense().infer(x, _as_float("w", w), bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return nn.Dense().reference(x, w, bias)

    def in_float(self) -> Op:
        return nn.Dense()


@lowering(HybridDense)
def quantize_rows(
    b: Builder, op: HybridDense, x: Value, w: Value, bias: Value | None = None
) -> Value:
    rows = b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
    stored, scale, zero = (_asymmetric if op.asymmetric else _symmetric)(b, rows, [1])
    total = integer_product(b, stored, w, zero)
    return b.reshape(_to_float(b, total, scale, w, bias), (*x.shape[:-1], w.shape[0]))


@define_op("qnn.hybrid_conv2d")
@attrs.frozen
class HybridConv2d(Convolution):
    """`nn.conv2d` with symmetric int8 weights. Each float32 image is quantized to int8 first."""

    arithmetic = TFLITE
    asymmetric: bool = False

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_dtype("x", x, FLOAT32)
        return self.in_float().infer(x, _as_float("w", w), bias)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return convolve(x, w, self.strides, self.padding, self.dilation, self.groups) + bias

    def in_float(self) -> nn.Conv2d:
        return nn.Conv2d(self.strides, self.padding, self.dilation, self.groups)


@lowering(HybridConv2d)
def quantize_images(
    b: Builder, op: HybridConv2d, x: Value, w: Value, bias: Value | None = None
) -> Value:
    def conv(data: Value) -> Value:
        return b.conv(
            data, w, strides=op.strides, padding=op.padding, dilation=op.dilation, groups=op.groups
        )

    rows = b.reshape(x, (x.shape[0], 1, 1, dims.product(x.shape[1:])))
    stored, scale, zero = (_asymmetric if op.asymmetric else _symmetric)(b, rows, [3])
    total = conv(b.reshape(stored, x.shape))
    if zero is not None:
        # Each image has its own zero point. The sums of the weights that meet the image fold.
        ones = b.broadcast(b.const(1, INT8), (1, *x.shape[1:]))
        total = total - b.cast(zero, total.dtype) * conv(ones)
    return _to_float(b, total, scale, w, bias)


@define_op("qnn.hybrid_conv2d_transpose")
@attrs.frozen
class HybridConv2dTranspose(Op):
    """`qnn.conv2d_transpose` with symmetric int8 weights, and float32 data, bias and result.

    Each image is quantized to int8 first, with a zero point.
    """

    arithmetic = TFLITE
    strides: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    padding: tuple[int, ...] = attrs.field(converter=dims.as_ints)
    output_padding: tuple[int, ...] = attrs.field(converter=dims.as_ints)

    @property
    def geometry(self) -> Upsampling:
        return Upsampling(self.strides, self.padding, self.output_padding, (1, 1), 1)

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_dtype("x", x, FLOAT32)
        shape = self.geometry.shape(x, _as_float("w", w))
        require(bias in (None, Tensor(shape[3:], FLOAT32)), "bias", bias, "a float32 per filter")
        return Tensor(shape, FLOAT32)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return self.geometry.scatter(x, w) + bias

    def in_float(self) -> Op:
        return Conv2dTranspose(**attrs.asdict(self)).in_float()


@lowering(HybridConv2dTranspose)
def quantize_and_upsample(
    b: Builder, op: HybridConv2dTranspose, x: Value, w: Value, bias: Value | None = None
) -> Value:
    rows = b.reshape(x, (x.shape[0], 1, 1, dims.product(x.shape[1:])))
    stored, scale, zero = _asymmetric(b, rows, [3])
    ones = b.broadcast(b.const(1, INT8), (1, *x.shape[1:]))
    total, weight = (
        op.geometry.build(b, data, w, INT32, lambda sums, _: sums)
        for data in (b.reshape(stored, x.shape), ones)
    )
    return _to_float(b, total - b.cast(zero, INT32) * weight, scale, w, bias)


@define_op("qnn.hybrid_batch_matmul")
@attrs.frozen
class HybridBatchMatmul(Op):
    """x @ w for symmetric int8 w of one scale. Each row of float32 x is quantized to int8 first."""

    arithmetic = TFLITE
    asymmetric: bool = False

    def infer(self, x: Tensor, w: Tensor) -> Tensor:
        require_dtype("x", x, FLOAT32)
        per_tensor("w", w)
        return Tensor(matmul_shape(x, _as_float("w", w)), FLOAT32)

    def reference(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)

    def in_float(self) -> Op:
        return nn.MatMul()


@lowering(HybridBatchMatmul)
def quantize_matrix_rows(b: Builder, op: HybridBatchMatmul, x: Value, w: Value) -> Value:
    stored, scale, zero = (_asymmetric if op.asymmetric else _symmetric)(b, x, [-1])
    return _to_float(b, b.matmul(stored, w, 0 if zero is None else zero), scale, w, None)


@define_op("qnn.hybrid_lstm")
@attrs.frozen(kw_only=True)
class HybridLstm(nn.Lstm):
    """`nn.lstm` without `lengths`, whose w, r and `projection` act as `qnn.hybrid_dense`."""

    arithmetic = TFLITE
    asymmetric: bool = False

    def infer(self, x: Tensor, w: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        require("lengths" not in self.extras, "extras", self.extras, "no lengths")
        floats = list(operands)
        for at, role in enumerate(("r", "bias", *self.states, *self.extras)[: len(floats)]):
            if role in ("r", "projection"):
                floats[at] = _as_float(role, floats[at])
        return nn.Lstm.infer(self, x, _as_float("w", w), *floats)

    def in_float(self) -> Op:
        return nn.Lstm(**{field.name: getattr(self, field.name) for field in attrs.fields(nn.Lstm)})


LAYERS = (HybridDense, HybridConv2d, HybridConv2dTranspose, HybridBatchMatmul, HybridLstm)


@attrs.frozen
class _HybridCalculator(Calculator):
    dense: HybridDense

    def __call__(self, role: str, op: Op, *operands: Any) -> Any:
        return super().__call__(role, self.dense if isinstance(op, nn.Dense) else op, *operands)


@lowering(HybridLstm)
def loop_with_hybrid_layers(
    b: Builder, op: HybridLstm, x: Value, w: Value, *operands: Value
) -> list[Value]:
    fixed, dense = op.by_name(operands), HybridDense(op.asymmetric)
    initial = [fixed.pop(role) for role in op.states]
    projected = dense(x, w, *([] if "norm_scale" in fixed else [fixed.pop("bias")]))

    def step(
        states: list[Value], entries: list[Value], invariants: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        given = dict(zip((*op.states, *fixed), (*states, *invariants), strict=True))
        following = op.cell(_HybridCalculator(dense), entries[0], given)
        return following, following[:1]

    last, outputs = b.scan(step, initial, [projected], list(fixed.values()), reverse=op.reverse)
    return [*outputs, *last]

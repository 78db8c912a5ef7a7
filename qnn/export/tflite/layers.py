"""Convolutions, dense layers, products of matrices and pools, in floats or integers."""

import math
from typing import Any

import attrs
import numpy as np
import tflite

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from qnn.export.tflite.builtin import builtin, ints, need, writes
from qnn.export.tflite.checks import follows_tflite, of_one_dtype
from qnn.ir import Op, QType, Shape, Tensor, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder, qtype_of
from qnn.op.quantized import pooling
from qnn.op.quantized.layers import linear
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.rounding import Rounding
from qnn.op.support import window
from qnn.resources import limits

#: The option that a clip after the operator may fill in.
NO_ACTIVATION = {"fused_activation_function": tflite.ActivationFunctionType.NONE}


def _rearranged(w: Value, axes: tuple[int, ...]) -> Value:
    moved = Builder().transpose(w, axes)
    if w.data is None:
        return moved
    return const(w.data.transpose(axes), moved.type.element, name=w.name)


def _checked_bias(op: Any, y: Tensor, x: Value, w: Value, bias: Value | None) -> Value:
    """Check a layer's types. Its kernels want a bias, in the accumulator's scale."""
    filters = dims.static(w.shape[:1])
    if x.dtype == FLOAT32:
        of_one_dtype(x, w, y)
        return bias or const(np.zeros(filters, FLOAT32))
    need(op.out is not None, "a requantize as the only reader of its sums")
    of_one_dtype(x, y)
    weights = qtype_of(w)
    if x.dtype == UINT8:
        of_one_dtype(x, w)
    else:
        need(w.dtype == INT8 and not np.any(weights.zero_point), "int8 weights with zero point 0")
    need(bias is None or bias.data is not None, "a constant bias")
    wide = x.dtype == INT16 and op.rounding is not Rounding.TFLITE_DOUBLE
    data = np.zeros(filters) if bias is None else np.asarray(bias.data)
    scale = qtype_of(x).scale * weights.scale
    # QType has no int64, so a wide bias gets its scale from the writer.
    qtype = QType(INT32, scale, 0, 0 if np.ndim(scale) else None)
    return const(data, INT64 if wide else qtype, name=bias.name if bias else "")


def _rounds_as_convolution(op: Op, x: Value) -> None:
    wide = [Rounding.TFLITE_INT16] if x.dtype == INT16 else []
    follows_tflite(op, Rounding.TFLITE_DOUBLE, *wide)


def _bias_type(x: Value, bias: Value) -> dict[str, int]:
    narrow = x.dtype == INT16 and bias.dtype == INT32
    return {"quantized_bias_type": tflite.TensorType.INT32} if narrow else {}


def _padded(
    b: Builder, op: Any, x: Value, size: Shape, fill: float
) -> tuple[Value, dict[str, int]]:
    """x, with a border if neither SAME nor VALID gives the op's own, and the window's options."""
    name = window.padding_name(x.shape[1:3], dims.static(size), op.strides, op.dilation, op.padding)
    if name is None:
        x = b.pad(x, window.pad_widths(op.padding), fill)
    options = {"stride_h": op.strides[0], "stride_w": op.strides[1], **NO_ACTIVATION}
    return x, {"padding": getattr(tflite.Padding, name or "VALID"), **options}


@writes(nn.Conv2d, linear.Conv2d)
def convolution(
    b: Builder, op: Any, y: Tensor, x: Value, w: Value, bias: Value | None = None
) -> Value:
    _rounds_as_convolution(op, x)
    bias = _checked_bias(op, y, x, w, bias)
    x, options = _padded(b, op, x, w.shape[1:3], x.qtype.zero_point if x.qtype else 0)
    options |= {"dilation_h_factor": op.dilation[0], "dilation_w_factor": op.dilation[1]}
    if op.groups > 1 and w.shape[3] == 1 and not _bias_type(x, bias):
        options["depth_multiplier"] = dims.static(w.shape)[0] // op.groups
        return builtin("DEPTHWISE_CONV_2D", y, x, _rearranged(w, (3, 1, 2, 0)), bias, **options)
    return builtin("CONV_2D", y, x, w, bias, **options, **_bias_type(x, bias))


def _spread(op: Any, w: Value) -> Value:
    """Filters with zeros in the place of groups and dilation."""
    need(w.data is not None, "groups and dilation only with constant weights")
    (filters, height, width, depth), (down, across) = dims.static(w.shape), op.dilation
    shape = filters, (height - 1) * down + 1, (width - 1) * across + 1, op.groups, depth
    limits.check("arena_bytes", math.prod(shape) * w.dtype.itemsize, "the spread-out filter")
    data = np.full(shape, np.max(w.qtype.zero_point) if w.qtype else 0, w.dtype)
    each = np.arange(filters)
    data[each, ::down, ::across, each // (filters // op.groups)] = w.data
    return const(data.reshape(*shape[:3], -1), w.type.element, name=w.name)


@writes(nn.Conv2dTranspose, Conv2dTranspose)
def transposed_convolution(
    b: Builder, op: Any, y: Tensor, x: Value, w: Value, bias: Value | None = None
) -> Value:
    """The operator cuts only SAME padding. Any other is sliced off its result."""
    _rounds_as_convolution(op, x)
    bias = _checked_bias(op, y, x, w, bias)
    w = w if (op.groups, op.dilation) == (1, (1, 1)) else _spread(op, w)
    cuts, size = dims.static(op.padding[:2]), dims.static(w.shape[1:3])
    given, image = dims.static(x.shape[1:3]), dims.static(y.shape[1:3])
    # The kernel insists that a convolution of its result would have the size of its input.
    same = window.same_padding(image, size, op.strides, (1, 1))[:2] == cuts and given == tuple(
        -(-kept // stride) for kept, stride in zip(image, op.strides, strict=True)
    )
    if not same:
        full = (np.array(given) - 1) * op.strides + size
        image = tuple(np.maximum(np.add(image, cuts), full).tolist())
        more = ((image - full) // op.strides).tolist()
        x = b.pad(x, window.pad_widths((0, 0, *more)), x.qtype.zero_point if x.qtype else 0)
    whole = Tensor((y.shape[0], *image, y.shape[3]), y.element)
    options = {"stride_h": op.strides[0], "stride_w": op.strides[1], **_bias_type(x, bias)}
    options["padding"] = tflite.Padding.SAME if same else tflite.Padding.VALID
    result = builtin("TRANSPOSE_CONV", whole, ints(whole.shape), w, x, bias, **options)
    return result if same else prim.Slice((0, *cuts, 0), y.shape, (1, 1, 1, 1))(result)


@writes(nn.Dense, linear.Dense)
def dense(b: Builder, op: Any, y: Tensor, x: Value, w: Value, bias: Value | None = None) -> Value:
    rows, depth = math.prod(dims.static(x.shape[:-1])), x.shape[-1]
    if x.qtype and op.rounding in (Rounding.TFLITE_DOUBLE, Rounding.TFLITE_INT16):
        # The runtimes round a dense layer each in its own way, but agree on a convolution.
        pixels, filters = b.reshape(x, (1, rows, 1, depth)), b.reshape(w, (-1, 1, 1, depth))
        conv = linear.Conv2d(out=op.out, rounding=op.rounding)
        return b.reshape(conv(pixels, filters, *([bias] if bias else [])), y.shape)
    follows_tflite(op, Rounding.FLOAT64_AWAY)
    bias = _checked_bias(op, y, x, w, bias)
    if x.rank == 1:
        return b.reshape(op(b.reshape(x, (1, depth)), w, bias), y.shape)
    return builtin("FULLY_CONNECTED", y, x, w, bias, keep_num_dims=x.rank > 2, **NO_ACTIVATION)


@writes(nn.MatMul, BatchMatmul)
def matrix_product(b: Builder, op: Any, y: Tensor, x: Value, w: Value) -> Value:
    if x.qtype is None and w.data is not None and w.rank == 2:
        return nn.Dense()(x, _rearranged(w, (1, 0)))
    follows_tflite(op, Rounding.TFLITE_INT16 if x.dtype == INT16 else Rounding.TFLITE_DOUBLE)
    of_one_dtype(x, w, y, dtypes=(FLOAT32, INT8, INT16))
    need(y.rank <= 5, "at most 5 axes")
    return builtin("BATCH_MATMUL", y, x, w)


@writes(nn.MaxPool2d, pooling.MaxPool2d)
def max_pool(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    least = -np.inf if x.qtype is None else dtypes.qmin(x.dtype)
    return _pool("MAX_POOL_2D", b, op, y, x, least)


@writes(nn.AveragePool2d, pooling.AvgPool2d)
def average_pool(b: Builder, op: Any, y: Tensor, x: Value) -> Value:
    follows_tflite(op)
    need(x.qtype == y.qtype and not getattr(op, "count_padding", False), "one type")
    name = window.padding_name(x.shape[1:3], op.size, op.strides, op.dilation, op.padding)
    if x.qtype or name == "VALID" or (name == "SAME" and not any(op.counted)):
        need(name, "SAME or VALID padding")
        return _pool("AVERAGE_POOL_2D", b, op, y, x, 0)
    plain = attrs.evolve(op, padding=(0, 0, 0, 0), counted=(0, 0, 0, 0))
    means: Value = plain(b.pad(x, window.pad_widths(op.padding), 0))
    if not any(op.uncounted):
        return means
    return nn.Mul()(means, const(math.prod(op.size) / op.counts(x.shape), FLOAT32))


def _pool(operator: str, b: Builder, op: Any, y: Tensor, x: Value, fill: float) -> Value:
    of_one_dtype(x, y)
    need(op.dilation == (1, 1), "no dilation")
    x, options = _padded(b, op, x, op.size, fill)
    return builtin(operator, y, x, filter_height=op.size[0], filter_width=op.size[1], **options)

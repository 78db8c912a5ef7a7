"""Convolutions and matrix products of integers."""

from collections.abc import Callable

from qnn.dtypes import FLOAT32, INT32
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers import conv3d, geometry
from qnn.frontend.onnx.converters.quantized.parameters import (
    Parameters,
    read_scale,
    read_zero_point,
    typed,
)
from qnn.frontend.onnx.layout import Permuted, b, channels_last, folded, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import QType, Value, const
from qnn.op import nn
from qnn.op.compat.onnxruntime.dynamic import (
    ConvInteger,
    DynamicQuantize,
    MatMulInteger,
    QuantizeWith,
)
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.quantized.layers import linear
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.quantization import Dequantize, Requantize


def _convolution(call: OnnxNode, x: Permuted, w: Permuted) -> ConvInteger:
    window = geometry.read_window(call, x, w)
    return ConvInteger(window.strides, window.padding, window.dilation, call.integer("group", 1))


def _layer_bias(bias: Value | None, x: QType, w: QType) -> list[Value]:
    if bias is None:
        return []
    return [typed(bias, QType(INT32, x.scale * w.scale, 0, 0 if w.channels else None))]


def _scaled(total: Value, x: Parameters, w: Parameters, out: Parameters | None) -> Value:
    """An accumulator as floats or in the type `out`, where no QType can hold the parameters."""
    scale = nn.Mul()(x.scale, w.scale)
    if out is None:
        return nn.Mul()(b.cast(total, FLOAT32), scale)
    steps = nn.Mul()(b.cast(total, FLOAT32), nn.Div()(scale, out.scale))
    return QuantizeWith()(steps, const(1, FLOAT32), out.zero_point)


@converter("ConvInteger")
def conv_integer(call: OnnxNode) -> Permuted:
    x, w = call.laid(0), call.laid(1)
    return conv3d.convolve(call, x, w, _conv_integer, read_zero_point(call, 2, x.stored.dtype))


def _conv_integer(call: OnnxNode, x: Permuted, w: Permuted) -> Permuted:
    zeros = read_zero_point(call, 2, x.stored.dtype), read_zero_point(call, 3, w.stored.dtype)
    return Permuted(_convolution(call, x, w)(x.nhwc, w.nhwc, *zeros), channels_last(x.rank))


@converter("QLinearConv")
def qlinear_conv(call: OnnxNode) -> Permuted:
    x, w = call.laid(0), call.laid(3)
    return conv3d.convolve(call, x, w, _qlinear_conv, read_zero_point(call, 2, x.stored.dtype))


def _qlinear_conv(call: OnnxNode, x: Permuted, w: Permuted) -> Permuted:
    bias = call.optional(8)
    left, right = Parameters.read(call, 1, x.stored.dtype), Parameters.read(call, 4, w.stored.dtype)
    out, conv = Parameters.read(call, 6), _convolution(call, x, w)
    if (x_type := left.qtype()) and (w_type := right.qtype(0)) and (out_type := out.qtype()):
        layer = linear.Conv2d(conv.strides, conv.padding, conv.dilation, conv.groups)
        operands = typed(x.nhwc, x_type), typed(w.nhwc, w_type), *_layer_bias(bias, x_type, w_type)
        return Permuted(Requantize(out_type, EVEN)(layer(*operands)), channels_last(x.rank))
    total = conv(x.nhwc, w.nhwc, left.zero_point, right.zero_point)
    total = total if bias is None else total + b.raw(bias)
    return Permuted(_scaled(total, left, right, out), channels_last(x.rank))


def _as_matrices(x: Permuted, w: Permuted, product: Callable[[Value, Value], Value]) -> Value:
    """Treat vectors as `numpy.matmul` does, around a product of matrices."""
    if 0 in (x.rank, w.rank):
        raise ModelError("a matrix product does not take scalars")
    left = x.arranged((None, 0)) if x.rank == 1 else x.plain
    result = product(left, w.arranged((0, None)) if w.rank == 1 else w.plain)
    *batch, rows, columns = result.shape
    return b.reshape(result, (*batch, *[rows] * (x.rank > 1), *[columns] * (w.rank > 1)))


def _by_row(entries: Value) -> Value:
    return reshaped(entries, (*entries.shape, 1)) if entries.rank == 1 else entries


@converter("MatMulInteger")
def matmul_integer(call: OnnxNode) -> Value:
    x, w = call.laid(0), call.laid(1)
    x_zero = _by_row(read_zero_point(call, 2, x.stored.dtype))
    w_zero = read_zero_point(call, 3, w.stored.dtype)
    return _as_matrices(x, w, lambda left, right: MatMulInteger()(left, right, x_zero, w_zero))


def _product(
    x: Value,
    w: Value,
    left: Parameters,
    right: Parameters,
    out: Parameters | None,
    bias: Value | None = None,
) -> Value:
    """x @ w + bias, for an int32 bias. The result is of the type `out`, or else float."""
    is_layer = w.rank == 2 and (w.data is not None or bias is not None)
    x_type, w_type = left.qtype(), right.qtype(0 if is_layer else w.rank - 1)
    out_type = out.qtype() if out else None
    by_column = bias is None or bias.shape in (w.shape[1:], (1, w.shape[1]))
    if not (x_type and w_type and by_column and (out is None or out_type)):
        total = MatMulInteger()(x, w, _by_row(left.zero_point), right.zero_point)
        total = total if bias is None else total + b.broadcast(b.raw(bias), total.shape)
        return _scaled(total, left.map(_by_row), right, out)
    if is_layer:
        weights = typed(folded(b.transpose(w, (1, 0))), w_type)
        bias = None if bias is None else reshaped(bias, w.shape[1:])
        total = linear.Dense()(typed(x, x_type), weights, *_layer_bias(bias, x_type, w_type))
    else:
        total = BatchMatmul()(typed(x, x_type), typed(w, w_type))
    return Requantize(out_type, EVEN)(total) if out_type else Dequantize()(total)


@converter("QLinearMatMul")
def qlinear_matmul(call: OnnxNode) -> Value:
    x, w = call.laid(0), call.laid(3)
    left, right = Parameters.read(call, 1, x.stored.dtype), Parameters.read(call, 4, w.stored.dtype)
    out = Parameters.read(call, 6)
    return _as_matrices(x, w, lambda a, c: _product(a, c, left, right, out))


@converter("com.microsoft.QGemm")
def qgemm(call: OnnxNode) -> Value:
    x = call.laid(0).arranged((1, 0) if call.flag("transA") else (0, 1))
    w = call.laid(3).arranged((1, 0) if call.flag("transB") else (0, 1))
    left, right = Parameters.read(call, 1, x.dtype), Parameters.read(call, 4, w.dtype)
    if (alpha := call.number("alpha", 1.0)) != 1:
        left = Parameters(folded(left.scale * alpha), left.zero_point)
    out = Parameters.read(call, 7) if call.has(7) else None
    return _product(x, w, left, right, out, call.optional(6))


def float_product(x: Permuted, w: Permuted, left: Parameters, right: Parameters) -> Value:
    """The product of two tensors of integers, as floats."""
    return _as_matrices(x, w, lambda a, c: _product(a, c, left, right, None))


def dynamic_product(x: Value, w: Permuted, right: Parameters) -> Value:
    """The product of floats, quantized over their own range, and integer weights."""
    integers, *parameters = DynamicQuantize().apply(x)
    return float_product(Permuted.of(integers), w, Parameters(*parameters), right)


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else nn.Add()(x, bias)


@converter("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(call: OnnxNode) -> Value:
    x, w = call.laid(0), call.laid(1)
    left = Parameters(read_scale(call, 2), read_zero_point(call, 4, x.stored.dtype))
    right = Parameters(read_scale(call, 3), read_zero_point(call, 5, w.stored.dtype))
    return _plus(float_product(x, w, left, right), call.optional(6))


@converter("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(call: OnnxNode) -> Value:
    w = call.laid(1)
    product = dynamic_product(call.value(0), w, Parameters.read(call, 2, w.stored.dtype))
    return _plus(product, call.optional(4))

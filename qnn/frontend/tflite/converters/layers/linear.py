"""CONV_2D, DEPTHWISE_CONV_2D and FULLY_CONNECTED."""

import attrs
import numpy as np

from qnn.dtypes import INT8, INT16, INT32
from qnn.frontend.tflite.call import TfliteOperator, b, hybrid_weights, symmetric
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, const, dims
from qnn.op import nn
from qnn.op.compat.tflite.hybrid import HybridConv2d, HybridDense
from qnn.op.quantized.layers.linear import Conv2d, Dense, Linear
from qnn.op.quantized.quantization import Requantize
from qnn.op.rounding import Rounding
from qnn.op.support.checks import require_rank


def _bias(call: TfliteOperator) -> list[Value]:
    """The bias, if any. Kernels take its integers as they are, whatever scale it declares."""
    bias = call.optional(2)
    if bias is None:
        return []
    shape = (dims.product(bias.shape),)
    if bias.data is not None:
        return [const(bias.data.ravel(), name=bias.name)]
    return [b.reshape(b.raw(bias), shape)]


def _integer_layer(
    call: TfliteOperator, layer: Linear, x: Value, w: Value, rounding: Rounding
) -> Value:
    if w.dtype.kind == "f":
        call.unsupported("the input is quantized, but the weights are floats or scaled by block")
    bias, out = _bias(call), call.out_qtype()
    if x.dtype.itemsize == 1:
        return Requantize(out, rounding)(layer(x, w, *bias))
    if rounding is Rounding.TFLITE_DOUBLE and not (bias and bias[0].dtype == INT32):
        rounding = Rounding.TFLITE_INT16
    return attrs.evolve(layer, out=out, rounding=rounding)(x, w, *bias)


def _convolution(call: TfliteOperator, w: Value, groups: int) -> Value:
    x = call.input()
    strides = (call.option("stride_h"), call.option("stride_w"))
    dilation = (call.option("dilation_h_factor", 1), call.option("dilation_w_factor", 1))
    padding = call.padding(x.shape[1:3], dims.static(w.shape[1:3]), strides, dilation)
    geometry = (strides, padding, dilation, groups)
    if x.dtype.kind != "f":
        return call.activate(_integer_layer(call, Conv2d(*geometry), x, w, Rounding.TFLITE_DOUBLE))
    if w.qtype is None:
        return call.activate(nn.Conv2d(*geometry)(x, w, *_bias(call)))
    asymmetric = call.name == "DEPTHWISE_CONV_2D" or len(np.unique(w.qtype.scale)) > 1
    layer = HybridConv2d(*geometry, asymmetric)
    return call.activate(layer(x, hybrid_weights(w), *_bias(call)))


def _channels(call: TfliteOperator) -> tuple[int, ...]:
    """The last sizes of x and of the weights."""
    x, w = call.input(0), call.input(1)
    require_rank("the input", x.type, 4)
    require_rank("the filter", w.type, 4)
    call.require(0 not in (x.shape[3], *w.shape), "the input or the filter is empty")
    return dims.static([x.shape[3], w.shape[3]])


@converter("CONV_2D")
def conv(call: TfliteOperator) -> Value:
    channels, depth = _channels(call)
    return _convolution(call, call.input(1), max(channels // depth, 1))


@converter("DEPTHWISE_CONV_2D")
def depthwise_conv(call: TfliteOperator) -> Value:
    channels, _ = _channels(call)
    w = call.input(1)
    w = symmetric(w) if w.dtype == INT8 else w
    filters = b.transpose(w, (3, 1, 2, 0))
    if w.data is not None:
        filters = const(w.data.transpose(3, 1, 2, 0), filters.type.element, name=w.name)
    return _convolution(call, filters, channels)


@converter("FULLY_CONNECTED")
def fully_connected(call: TfliteOperator) -> Value:
    x, w = call.input(0), call.input(1)
    if call.option("weights_format"):
        call.unsupported("the weights are shuffled")
    require_rank("the weights", w.type, 2)
    call.require(0 not in w.shape, "the weights are empty")
    if not call.option("keep_num_dims"):
        x = b.reshape(x, (dims.product(x.shape) // w.shape[1], w.shape[1]))
    if x.dtype.kind == "f":
        asymmetric = bool(call.option("asymmetric_quantize_inputs"))
        layer = nn.Dense() if w.qtype is None else HybridDense(asymmetric)
        return call.activate(layer(x, hybrid_weights(w), *_bias(call)))
    rounding = Rounding.TFLITE_DOUBLE if call.micro else Rounding.FLOAT64_AWAY
    if x.dtype == w.dtype == INT16 and not call.micro:
        rounding = Rounding.TFLITE_INT16
    return call.activate(_integer_layer(call, Dense(), x, w, rounding))

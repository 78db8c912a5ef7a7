"""Transposed convolutions and BATCH_MATMUL."""

import struct

import attrs

from qnn.dtypes import FLOAT32, INT8, INT32
from qnn.frontend.tflite.call import TfliteOperator, b, hybrid_weights, symmetric, with_scale
from qnn.frontend.tflite.file import schema
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Value, dims
from qnn.op import nn
from qnn.op.compat.tflite.hybrid import HybridBatchMatmul, HybridConv2dTranspose
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.quantization import Requantize
from qnn.op.rounding import Rounding
from qnn.op.support.checks import require_rank


def _cuts(
    call: TfliteOperator, given: Shape, wanted: Shape, w: Value, strides: tuple[int, int]
) -> list[int]:
    """What to cut from the top, left, bottom and right, to leave the image that is asked for.

    A negative cut extends the image.
    """
    window = dims.static(w.shape[1:3])
    positive = all(size > 0 for size in wanted if isinstance(size, int))
    usable = len(wanted) == 4 and positive and wanted[3] == w.shape[0]
    call.require(usable, f"the output shape is {wanted}; expected NHWC with {w.shape[0]} channels")
    before = call.padding(wanted[1:3], window, strides)[:2]
    axes = zip(given[1:3], strides, window, before, wanted[1:3], strict=True)
    after = [(size - 1) * stride + taps - cut - kept for size, stride, taps, cut, kept in axes]
    return list(dims.static([*before, *after]))


@converter("TRANSPOSE_CONV")
def transpose_conv(call: TfliteOperator) -> Value:
    w, x = call.input(1), call.input(2)
    require_rank("the input", x.type, 4)
    require_rank("the filter", w.type, 4)
    bias = [b.raw(call.input(3))] if call.has_input(3) else []
    strides = (call.option("stride_h"), call.option("stride_w"))
    cuts = _cuts(call, x.shape, call.sizes(0), w, strides)
    if w.dtype == FLOAT32:
        return call.activate(nn.Conv2dTranspose(strides, cuts)(x, w, *bias))
    geometry = (strides, [max(cut, 0) for cut in cuts], [max(-cut, 0) for cut in cuts[2:]])
    if x.dtype == FLOAT32:
        return call.activate(HybridConv2dTranspose(*geometry)(x, hybrid_weights(w), *bias))
    declared = call.option("quantized_bias_type") == schema.TensorType.INT32 and not call.micro
    narrow = x.dtype.itemsize == 1 or (bias[0].dtype == INT32 if bias else declared)
    rounding = Rounding.TFLITE_DOUBLE if narrow else Rounding.TFLITE_INT16
    layer = Conv2dTranspose(*geometry, out=call.out_qtype(), rounding=rounding)
    return call.activate(layer(x, symmetric(w) if w.dtype == INT8 else w, *bias))


@converter("CUSTOM:Convolution2DTransposeBias")
def transpose_conv_bias(call: TfliteOperator) -> Value:
    """MediaPipe's layer. As in LiteRT, the declared shapes settle how much is cut."""
    x, w, bias = map(call.input, range(3))
    require_rank("the filter", w.type, 4)
    # The options are a C struct, whose later fields no kernel reads.
    stored = call.operator.custom_options
    call.require(len(stored) >= 12, f"its options have {len(stored)} bytes; expected 12")
    if any(stored[12:]):
        call.unsupported("options past the padding and the strides are not supported")
    code, stride_w, stride_h = struct.unpack_from("<3i", stored)
    padding = {1: schema.Padding.SAME, 2: schema.Padding.VALID}.get(code)
    call = attrs.evolve(call, operator=attrs.evolve(call.operator, options={"padding": padding}))
    given, wanted, strides = call.tensor(0).shape, call.output().shape, (stride_h, stride_w)
    call.require(len(given) == 4, f"the input has the shape {given}; expected NHWC")
    cuts = _cuts(call, given, wanted, w, strides)
    padded = dims.static(call.padding(wanted[1:3], dims.static(w.shape[1:3]), strides))
    ends = zip(cuts[2:], padded[2:], strides, strict=True)
    fits = all(0 <= most - cut < stride for cut, most, stride in ends)
    call.require(fits, f"strides of {strides} do not lead from {given} to {wanted}")
    return nn.Conv2dTranspose(strides, cuts)(x, w, bias)


def _matrices(call: TfliteOperator, index: int, adjoint: str) -> Value:
    x = call.input(index)
    call.require(x.rank >= 2, f"input {index} is {x.type}; expected matrices")
    flipped = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return b.transpose(x, flipped) if call.option(adjoint) else x


@converter("BATCH_MATMUL")
def batch_matmul(call: TfliteOperator) -> Value:
    x, w = _matrices(call, 0, "adj_x"), _matrices(call, 1, "adj_y")
    if w.dtype == FLOAT32:
        return nn.MatMul()(x, w)
    if x.dtype == FLOAT32:
        asymmetric = bool(call.option("asymmetric_quantize_inputs"))
        return HybridBatchMatmul(asymmetric)(x, hybrid_weights(w))
    if call.out_dtype() == INT32:
        # This kernel ignores the zero points.
        return BatchMatmul()(*(symmetric(with_scale(each)) for each in (x, w)))
    if x.dtype == INT8:
        return Requantize(call.out_qtype(), Rounding.TFLITE_DOUBLE)(BatchMatmul()(x, w))
    return BatchMatmul(call.out_qtype(), Rounding.TFLITE_INT16)(x, w)

"""Float convolutions, matrix products and pools."""

from typing import Any

from qnn.dtypes import FLOAT32
from qnn.export.onnx.emission import Answer, emits
from qnn.export.onnx.ops.sums import conv_attributes
from qnn.export.onnx.writer import CHANNELS_FIRST, FileTensor, Order, Writer, is_activation, plain
from qnn.ir import Node, Op, Value, dims
from qnn.op import nn
from qnn.op.forms import stored
from qnn.op.quantized import pooling


@emits(nn.Conv2d)
def conv(w: Writer, op: nn.Conv2d, node: Node) -> Answer:
    x, weights, *bias = node.inputs
    if not dims.is_static(op.padding) or x.dtype != FLOAT32:
        return None
    inputs = w.get(x, CHANNELS_FIRST), w.get(weights, CHANNELS_FIRST), *map(w.get, bias)
    name = w.add("Conv", *inputs, name=node.name, **conv_attributes(op, weights))
    return FileTensor(name, CHANNELS_FIRST)


@emits(nn.Conv2dTranspose)
def conv_transpose(w: Writer, op: nn.Conv2dTranspose, node: Node) -> Answer:
    x, weights, *bias = node.inputs
    geometry = op.geometry
    short = all(e < s for e, s in zip(geometry.output_padding, op.strides, strict=True))
    if not short or x.dtype != FLOAT32:
        return None
    filters, *size, depth = dims.static(weights.shape)
    kernel = w.get(weights, (3, 0, 1, 2) if op.groups == 1 else CHANNELS_FIRST)
    if op.groups > 1:
        split = w.add("Reshape", kernel, w.add.sizes((op.groups, -1, depth, *size)))
        swapped = w.add("Transpose", split, perm=(0, 2, 1, 3, 4))
        kernel = w.add("Reshape", swapped, w.add.sizes((-1, filters // op.groups, *size)))
    attributes = conv_attributes(geometry, weights) | {"output_padding": geometry.output_padding}
    inputs = w.get(x, CHANNELS_FIRST), kernel, *map(w.get, bias)
    return FileTensor(w.add("ConvTranspose", *inputs, name=node.name, **attributes), CHANNELS_FIRST)


def _matrix(w: Writer, x: Value, weights: Value, order: Order | None = None) -> str:
    """The second factor. Given quantized weights, ONNX Runtime would round float x to 8 bits."""
    name, data = w.get(weights, order), stored(x)
    at_risk = weights.data is None and w.is_constant(weights) and w.job.exact
    if not at_risk or (data is not None and data.dtype.itemsize == 1):
        return name
    return w.add.barrier(name, FLOAT32)


@emits(nn.MatMul)
def matmul(w: Writer, op: Op, node: Node) -> Answer:
    name = w.add(
        "MatMul", w.get(node.inputs[0]), _matrix(w, node.inputs[0], node.inputs[1]), name=node.name
    )
    return FileTensor(name, plain(node.outputs[0].rank))


@emits(nn.Dense)
def dense(w: Writer, op: Op, node: Node) -> Answer:
    x, weights, *bias = node.inputs
    if bias and x.rank == 2:
        inputs = w.get(x), _matrix(w, x, weights), w.get(bias[0])
        return FileTensor(w.add("Gemm", *inputs, name=node.name, transB=1), (0, 1))
    if bias:
        return nn.Add()(op(x, weights), *bias)
    return FileTensor(
        w.add("MatMul", w.get(x), _matrix(w, x, weights, (1, 0)), name=node.name), plain(x.rank)
    )


def pool_attributes(op: Any) -> dict[str, Any] | None:
    """None for padding that is open, or as wide as the window, which ONNX Runtime refuses."""
    if not dims.is_static(op.padding):
        return None
    if any(width >= size for width, size in zip(op.padding, op.size * 2, strict=True)):
        return None
    dilations = None if op.dilation == (1, 1) else op.dilation
    return {
        "kernel_shape": op.size,
        "strides": op.strides,
        "pads": op.padding,
        "dilations": dilations,
    }


@emits(nn.MaxPool2d, pooling.MaxPool2d)
def max_pool(w: Writer, op: Op, node: Node) -> Answer:
    (x,), attributes = node.inputs, pool_attributes(op)
    if attributes is None or not (x.dtype == FLOAT32 or is_activation(x.qtype)):
        return None
    return w.move("MaxPool", node, CHANNELS_FIRST, **attributes)


@emits(nn.AveragePool2d)
def average_pool(w: Writer, op: nn.AveragePool2d, node: Node) -> Answer:
    (x,), attributes = node.inputs, pool_attributes(op)
    if attributes is None or x.dtype != FLOAT32 or (any(op.counted) and any(op.uncounted)):
        return None
    attributes["count_include_pad"] = any(op.counted)
    name = w.add("AveragePool", w.get(x, CHANNELS_FIRST), name=node.name, **attributes)
    return FileTensor(name, CHANNELS_FIRST)

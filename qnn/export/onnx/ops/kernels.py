"""Quantized ops that ONNX Runtime has an 8-bit kernel for, other than the layers."""

from typing import Any

import attrs

from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.fidelity import between_pairs, has_activations, takes_operator
from qnn.export.onnx.ops.float_layers import pool_attributes
from qnn.export.onnx.ops.movement import resize_arguments
from qnn.export.onnx.writer import CHANNELS_FIRST, FileTensor, Order, Writer, plain
from qnn.ir import Node, Value, dims, retype
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.compat.onnxruntime.arithmetic import SignedAdd, SignedMul, swaps_operands
from qnn.op.compat.onnxruntime.bilinear import Bilinear
from qnn.op.compat.onnxruntime.pooling import SignedAvgPool2d
from qnn.op.compat.onnxruntime.steps import is_byte
from qnn.op.nn.reduction import sorted_axes
from qnn.op.quantized import arithmetic, pooling
from qnn.op.quantized.movement import Concatenate
from qnn.op.quantized.softmax import Softmax

_SIGNED = (SignedAdd, SignedMul, SignedAvgPool2d)


def _has_kernel(w: Writer, node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    stored = {"uint8" if w.shifts(x) else x.dtype.name for x in values}
    w.job.stays_signed |= stored == {"int8", "uint8"}
    return all(is_byte(qtype_of(x)) for x in values) and (len(stored) == 1 or not w.job.qoperator)


def _writes_kernel(w: Writer, node: Node) -> bool:
    """Between pairs, ONNX Runtime would turn int8 into uint8, so a signed op is always named."""
    signed = isinstance(node.op, _SIGNED) and w.job.exact
    return (w.job.qoperator or signed) and _has_kernel(w, node)


def _kernel(
    w: Writer, op_type: str, node: Node, order: Order, *operands: Value, **attributes: Any
) -> FileTensor:
    result = node.outputs[0]

    def shifts(x: Value) -> bool:
        return w.shifts(x) and not isinstance(node.op, _SIGNED)

    inputs = [
        name
        for x in operands or node.inputs
        for name in (w.spread(x, order, shifts(x)), *w.parameters(x, shifts(x)))
    ]
    out = w.parameters(result, shifts(result))
    inputs = [*out, *inputs] if op_type == "Concat" else [*inputs, *out]
    name = w.add(f"com.microsoft.QLinear{op_type}", *inputs, name=node.name, **attributes)
    return FileTensor(name, order, shifts(result))


@emits(arithmetic.Add, arithmetic.Mul, arithmetic.Sub, SignedAdd, SignedMul)
def binary(w: Writer, op: arithmetic.Arithmetic, node: Node) -> Answer:
    (x, y), shape = node.inputs, node.outputs[0].shape
    if not has_activations(node):
        return None
    if isinstance(op, arithmetic.Add) and _has_kernel(w, node) and set(shape) - {1}:
        # The kernel treats its operands differently, and swaps them if the first is broadcast.
        first, second = (y, x) if swaps_operands(x.shape, y.shape) else (x, y)
        first = b.broadcast(first, shape) if w.job.exact else first
        if w.job.exact and (first, second) != (x, y):
            return op(first, second)
    order = w.common_order(x, y)
    if 0 < min(x.rank, y.rank) < len(shape) and order != plain(len(shape)):
        # No operator may come between a dequantize and the op, so the axes are added first.
        return op(*(b.reshape(v, (*[1] * (len(shape) - v.rank), *v.shape)) for v in (x, y)))
    takes_operator(w, node, op.rounding, faithful=True)
    if isinstance(op, arithmetic.Sub):
        return between_pairs(w, node, nn.Sub())
    kind = nn.Add if isinstance(op, arithmetic.Add) else nn.Mul
    if _writes_kernel(w, node):
        return _kernel(w, kind.__name__, node, order)
    return between_pairs(w, node, kind())


@emits(Concatenate)
def concatenate(w: Writer, op: Concatenate, node: Node) -> Answer:
    if not has_activations(node) or all(x.qtype == op.out for x in node.inputs):
        return None
    takes_operator(w, node, op.rounding, faithful=True)
    if not _writes_kernel(w, node):
        return between_pairs(w, node, prim.Concat(op.axis))
    order = w.common_order(*node.inputs)
    return _kernel(w, "Concat", node, order, axis=order.index(op.axis % len(order)))


@emits(pooling.AvgPool2d, SignedAvgPool2d)
def average_pool(w: Writer, op: pooling.AvgPool2d, node: Node) -> Answer:
    attributes = pool_attributes(op)
    if not has_activations(node) or attributes is None or op.dilation != (1, 1):
        return None
    if not takes_operator(w, node, op.rounding, _has_kernel(w, node)):
        return None
    if _writes_kernel(w, node):
        attributes["count_include_pad"] = op.count_padding
        return _kernel(w, "AveragePool", node, CHANNELS_FIRST, **attributes)
    return between_pairs(w, node, op.in_float())


@emits(pooling.Mean)
def mean(w: Writer, op: pooling.Mean, node: Node) -> Answer:
    (x,) = node.inputs
    if not has_activations(node) or not op.axes:
        return None
    axes, kernel = sorted_axes(op.axes, x.rank), _has_kernel(w, node)
    if kernel and (x.rank, op.axes, op.keepdims) != (4, (1, 2), True):
        means = attrs.evolve(op, axes=(1, 2), keepdims=True)(_as_image(x, axes))
        return b.reshape(means, node.outputs[0].shape)
    if not takes_operator(w, node, op.rounding, kernel):
        return None
    if _writes_kernel(w, node):
        return _kernel(w, "GlobalAveragePool", node, CHANNELS_FIRST, channels_last=0)
    return between_pairs(w, node, nn.Mean(axes, op.keepdims))


def _as_image(x: Value, axes: tuple[int, ...]) -> Value:
    """x as NHWC, with `axes` as the image: the only mean that has a kernel."""
    if (x.rank, axes) == (4, (1, 2)):
        return x
    groups = range(axes[0]), axes, [at for at in range(axes[0], x.rank) if at not in axes]
    outer, count, inner = (dims.product(x.shape[at] for at in group) for group in groups)
    arranged = b.transpose(x, [at for group in groups for at in group])
    return b.reshape(arranged, (outer, 1, count, inner))


@emits(Bilinear)
def bilinear(w: Writer, op: Bilinear, node: Node) -> Answer:
    (x,) = node.inputs
    if not has_activations(node) or x.rank != 4:
        return None
    # ONNX Runtime's float kernel for channels first is the one that the op follows.
    order = (*(axis for axis in range(4) if axis not in op.axes), *op.axes)
    arguments = resize_arguments(w, op.in_float(), x, order)
    if arguments is None:
        return None
    inputs, attributes = arguments
    real = w.add("Resize", w.dequantize(x, order, w.shifts(x)), *inputs, **attributes)
    parameters = w.parameters(node.outputs[0], shifted := w.shifts(node.outputs[0]))
    return FileTensor(w.add("QuantizeLinear", real, *parameters, name=node.name), order, shifted)


@emits(Softmax)
def softmax(w: Writer, op: Softmax, node: Node) -> Answer:
    (x,) = node.inputs
    if not has_activations(node):
        return None
    if op.beta != 1:
        steeper = attrs.evolve(qtype_of(x), scale=qtype_of(x).scale * op.beta)
        return attrs.evolve(op, beta=1.0)(retype(x, steeper))
    if not takes_operator(w, node, op.rounding, _has_kernel(w, node)):
        return None
    if not _writes_kernel(w, node):
        return between_pairs(w, node, nn.Softmax(op.axis))
    axis = w.order(x).index(op.axis % x.rank)
    return _kernel(w, "Softmax", node, w.order(x), axis=axis, opset=w.job.opset)

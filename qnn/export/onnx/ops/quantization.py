"""Into, out of and between quantized types, and functions of one quantized value."""

import math

import numpy as np

from qnn.dtypes import FLOAT32, INT32
from qnn.export.onnx import fidelity
from qnn.export.onnx.emission import Answer, emits
from qnn.export.onnx.fidelity import between_pairs, has_activations
from qnn.export.onnx.tables import every_real, survives_float_error, table_of
from qnn.export.onnx.writer import FileTensor, Writer, channel_axis, is_linear
from qnn.ir import Node, Op, const
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.compat.onnxruntime.dynamic import DynamicQuantize
from qnn.op.compat.onnxruntime.steps import EVEN, nearest
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.quantized.sigmoids import Logistic, Tanh
from qnn.op.quantized.table import Unary
from qnn.op.rounding import Rounding


@emits(Quantize)
def quantize(w: Writer, op: Quantize, node: Node) -> Answer:
    (x,), (result,) = node.inputs, node.outputs
    if x.dtype != FLOAT32 or not is_linear(op.out) or op.out.bits < 8:
        return None
    if op.rounding not in (EVEN, Rounding.HALF_EVEN):
        fidelity.note_rounding(w, node, op.rounding)
    order, shifted = w.order(x), w.shifts(result)
    inputs = w.get(x, order), *w.parameters(result, shifted)
    name = w.add("QuantizeLinear", *inputs, name=node.name, **channel_axis(result, order))
    return FileTensor(name, order, shifted)


@emits(Dequantize)
def dequantize(w: Writer, op: Op, node: Node) -> Answer:
    """The writer adds the operator once it is asked for the result, and knows in which order."""
    (x,) = node.inputs
    qtype = qtype_of(x)
    # After a run-time int32 dequantize, ONNX Runtime may insert a quantize that it cannot run.
    is_bias = qtype.dtype == INT32 and x.data is not None and not np.any(qtype.zero_point)
    is_bias = is_bias and not qtype.block
    if is_linear(qtype) or (is_bias and np.min(qtype.scale) >= np.finfo(FLOAT32).tiny):
        return node.outputs
    return None


@emits(DynamicQuantize)
def dynamic_quantize(w: Writer, op: Op, node: Node) -> Answer:
    (x,), names = node.inputs, [result.name for result in node.outputs]
    order = w.order(x)
    data, *parameters = w.add.results("DynamicQuantizeLinear", [w.get(x, order)], names)
    return [FileTensor(data, order), *(FileTensor(name, ()) for name in parameters)]


@emits(Clip)
def clip(w: Writer, op: Clip, node: Node) -> Answer:
    (x,) = node.inputs
    if not has_activations(node):
        return None
    qtype = qtype_of(x)
    low, high = op.bounds(qtype, 0)
    if not w.moves_as_real(x):
        bounds = (w.get(const(bound), shifted=w.shifts(x)) for bound in (low, high))
        return w.move("Clip", node, w.order(x), *bounds)
    if (low, op.high) == (qtype.zero_point, math.inf):
        return between_pairs(w, node, nn.Relu())
    return between_pairs(w, node, nn.Clip(*qtype.to_real([low, high]).tolist()))


@emits(Requantize)
def requantize(w: Writer, op: Requantize, node: Node) -> Answer:
    (x,) = node.inputs
    if not (is_linear(x.qtype) and is_linear(op.out)) or op.out.bits < 8:
        return None
    faithful = False
    if has_activations(node):
        as_written = nearest(every_real(qtype_of(x)), op.out)
        faithful = np.array_equal(as_written, np.asarray(table_of(op, qtype_of(x)).data))
    if faithful or fidelity.takes_operator(w, node, op.rounding, faithful):
        return Quantize(op.out, EVEN)(Dequantize()(x))
    return None


@emits(Unary, Logistic, Tanh)
def tabulated(w: Writer, op: Unary | Logistic | Tanh, node: Node) -> Answer:
    if not has_activations(node):
        return None
    domain = qtype_of(node.inputs[0])
    faithful = survives_float_error(op.in_float(), domain, table_of(op, domain))
    if not fidelity.takes_operator(w, node, EVEN, faithful):
        return None
    return between_pairs(w, node, op.in_float())


@emits(Squash)
def squash(w: Writer, op: Squash, node: Node) -> Answer:
    return between_pairs(w, node, op.in_float()) if has_activations(node) else None

"""Into, out of and between quantized types, and functions of one quantized value."""

import math

import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.export.onnx import fidelity
from qnn.export.onnx.emission import Answer, emits
from qnn.export.onnx.fidelity import between_pairs, has_activations
from qnn.export.onnx.writer import Held, Writer, channel_axis, is_linear
from qnn.ir import Node, Op, const
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.op.clipping import Clip
from qnn.op.ort.activation import Squash
from qnn.op.ort.dynamic import DynamicQuantize
from qnn.op.ort.steps import EVEN, nearest, scale_of
from qnn.op.quantization import Dequantize, Quantize, Requantize
from qnn.op.rounding import Rounding
from qnn.op.sigmoids import Logistic, Tanh
from qnn.op.table import Unary, every_integer
from qnn.transform.canonicalization import constant_value
from qnn.transform.integer_forms import TABLE_FUNCTIONS

_FUNCTIONS: dict[str, Op] = {name: op for op, name in TABLE_FUNCTIONS.items()}
_FUNCTIONS |= {"sigmoid": nn.Sigmoid(), "tanh": nn.Tanh()}
#: How far a runtime's float32 function may be from the truth, for its size and that of x.
_FUNCTION_ERROR = 5e-7


@emits(Quantize)
def quantize(w: Writer, op: Quantize, node: Node) -> Answer:
    (x,), (result,) = node.inputs, node.outputs
    if x.dtype != FLOAT32 or not is_linear(op.out):
        return None
    if op.rounding not in (EVEN, Rounding.HALF_EVEN):
        fidelity.note_rounding(w, node, op.rounding)
    order, shifted = w.order(x), w.shifts(result)
    inputs = w.get(x, order), *w.parameters(result, shifted)
    name = w.add("QuantizeLinear", *inputs, name=node.name, **channel_axis(result, order))
    return Held(name, order, shifted)


@emits(Dequantize)
def dequantize(w: Writer, op: Op, node: Node) -> Answer:
    """The writer adds the operator once it is asked for the result, and knows in which order."""
    qtype = qtype_of(node.inputs[0])
    is_sum = qtype.dtype == INT32 and not np.any(qtype.zero_point)
    if is_linear(qtype) or (is_sum and np.min(qtype.scale) >= np.finfo(FLOAT32).tiny):
        return node.outputs
    return None


@emits(DynamicQuantize)
def dynamic_quantize(w: Writer, op: Op, node: Node) -> Answer:
    (x,), names = node.inputs, [result.name for result in node.outputs]
    order = w.order(x)
    data, *parameters = w.add.results("DynamicQuantizeLinear", [w.get(x, order)], names)
    return [Held(data, order), *(Held(name, ()) for name in parameters)]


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


def _table(node: Node) -> tuple[Array, Array]:
    """Each value that the node's operand can have, in float32, and the integer that it becomes."""
    qtype = qtype_of(node.inputs[0])
    integers = every_integer(qtype.dtype)
    results = constant_value(node.op(const(integers, qtype)))
    assert results is not None
    return (integers.astype(FLOAT32) - qtype.zero_point) * scale_of(qtype), results


@emits(Requantize)
def requantize(w: Writer, op: Requantize, node: Node) -> Answer:
    (x,) = node.inputs
    if not (is_linear(x.qtype) and is_linear(op.out)):
        return None
    faithful = False
    if has_activations(node):
        reals, results = _table(node)
        faithful = np.array_equal(nearest(reals, op.out), results)
    if faithful or fidelity.takes_operator(w, node, op.rounding, faithful):
        return Quantize(op.out, EVEN)(Dequantize()(x))
    return None


def _survives_float_error(node: Node, function: Op) -> bool:
    """Whether no result of the function is so near a tie that float32 could tip it."""
    reals, results = _table(node)
    with np.errstate(all="ignore"):
        exact = np.asarray(function.reference(reals.astype(np.float64)))
        margin = _FUNCTION_ERROR * (np.abs(exact) + np.abs(reals) + 1)
        nearby = (nearest(exact + sign * margin, qtype_of(node.outputs[0])) for sign in (-1, 1))
        return all(np.array_equal(each, results) for each in nearby)


@emits(Unary, Logistic, Tanh)
def tabulated(w: Writer, op: Unary | Logistic | Tanh, node: Node) -> Answer:
    name = op.function if isinstance(op, Unary) else "tanh" if isinstance(op, Tanh) else "sigmoid"
    if not has_activations(node) or name not in _FUNCTIONS:
        return None
    faithful = _survives_float_error(node, _FUNCTIONS[name])
    if not fidelity.takes_operator(w, node, EVEN, faithful):
        return None
    return between_pairs(w, node, _FUNCTIONS[name])


@emits(Squash)
def squash(w: Writer, op: Squash, node: Node) -> Answer:
    return between_pairs(w, node, _FUNCTIONS[op.function]) if has_activations(node) else None

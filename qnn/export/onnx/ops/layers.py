"""Quantized convolutions and matrix products."""

from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import FLOAT32, INT32, INT64
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.fidelity import real, takes_operator
from qnn.export.onnx.ops.sums import conv_attributes
from qnn.export.onnx.preparation import DequantizedLayer
from qnn.export.onnx.writer import (
    CHANNELS_FIRST,
    FileTensor,
    Order,
    Writer,
    is_activation,
    is_linear,
    plain,
    unsigned_constant,
)
from qnn.ir import Node, QType, Value, const, dims, retype
from qnn.op import nn
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.compat.onnxruntime.steps import EVEN, is_byte
from qnn.op.lowering import rules_for
from qnn.op.quantized.layers.conv_transpose import Conv2dTranspose
from qnn.op.quantized.layers.linear import Conv2d, Dense
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.movement import Pad
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.op.rounding import Rounding
from qnn.op.support import window
from qnn.rewrite.lowering import Lowerer

Layer: TypeAlias = Conv2d | Conv2dTranspose | Dense | BatchMatmul


@emits(Conv2d, Conv2dTranspose, Dense, BatchMatmul)
def layer(w: Writer, op: Layer, node: Node) -> Answer:
    x, weights, *bias = node.inputs
    if not (is_activation(op.out) and is_activation(x.qtype) and is_linear(weights.qtype)):
        return None
    kernel = _has_kernel(w, op, node)
    if simpler := _simplified(op, node, as_gemm=kernel and (bool(bias) or x.rank == 1)):
        return simpler
    if not takes_operator(w, node, op.rounding, kernel):
        return _in_integers(op, node)
    if op.rounding is EVEN and not _has_float32_product(x, weights):
        w.job.note("ONNX holds scales in float32", node)
    if kernel and w.job.qoperator:
        return _qlinear(w, op, node)
    return Quantize(qtype_of(node.outputs[0]), EVEN)(_in_floats(w, op, node))


@emits(DequantizedLayer)
def dequantized_layer(w: Writer, joined: DequantizedLayer, node: Node) -> Answer:
    op: Any = joined.layer
    x, weights, *_ = node.inputs
    linear = is_activation(x.qtype) and is_linear(weights.qtype) and not w.job.qoperator
    # Of the kernels, only the matrix products can return floats.
    kernel = linear and _has_kernel(w, op, node) and not isinstance(op, Conv2d)
    if not linear or not takes_operator(w, node, EVEN, kernel):
        return Dequantize()(op(*node.inputs))
    return _simplified(op, node, as_gemm=kernel) or _in_floats(w, op, node)


def _simplified(op: Layer, node: Node, as_gemm: bool) -> Value | None:
    """The node without open padding, and as a product of matrices where it is to be a Gemm."""
    x, *rest = node.inputs
    if isinstance(op, Conv2d) and not dims.is_static(op.padding):
        x, op = Pad(window.pad_widths(op.padding))(x), attrs.evolve(op, padding=(0, 0, 0, 0))
    elif isinstance(op, Dense) and as_gemm and x.rank != 2:
        x = b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
    else:
        return None
    result = (op if op.out else DequantizedLayer(op))(x, *rest)
    return b.reshape(result, node.outputs[0].shape)


def _has_kernel(w: Writer, op: Layer, node: Node) -> bool:
    x, weights, *bias = node.inputs
    out = op.out or qtype_of(x)
    if not (is_byte(qtype_of(x)) and is_byte(out) and weights.dtype.itemsize == 1):
        return False
    if isinstance(op, Conv2dTranspose) or any(each.dtype != INT32 for each in bias):
        return False
    if x.dtype != out.dtype or (x.dtype.kind, weights.dtype.kind) == ("i", "u"):
        w.job.stays_signed = True
        if w.job.qoperator and not w.job.unsigned:
            return False
    qtype = qtype_of(weights)
    if qtype.channels and (weights.data is None or weights.rank > 2 + 2 * isinstance(op, Conv2d)):
        return False
    return not isinstance(op, Conv2d) or np.ptp(qtype.zero_point) == 0


def _stored_weights(w: Writer, op: Layer, node: Node) -> Value:
    """The weights, as uint8 where ONNX Runtime would not convert them itself."""
    weights = node.inputs[1]
    overlooked = len(node.inputs) == 2 and not isinstance(op, Conv2d) and w.job.opset > 19
    if not w.job.exact or (w.can_convert(weights) and not overlooked):
        return weights
    w.job.weights[weights] = copy = w.job.weights[weights] or unsigned_constant(weights)
    return copy


def _in_floats(w: Writer, op: Layer, node: Node) -> Value:
    x, weights, *bias = node.inputs
    scale = qtype_of(x).scale * qtype_of(weights).scale
    if isinstance(op, Dense) and op.out is None and x.rank == 2 and not bias:
        # A MatMul would be merged with a float Add after it, and then stay in float.
        bias = [const(np.zeros(dims.static(weights.shape[:1]), INT32))]
    reals = real(w, x), Dequantize()(_stored_weights(w, op, node))
    return op.in_float()(*reals, *(_real_bias(each, scale) for each in bias))


def _has_float32_product(x: Value, weights: Value) -> bool:
    left, right = qtype_of(x).scale, qtype_of(weights).scale
    return np.array_equal(np.float32(left) * np.float32(right), np.float32(left * right))


def _real_bias(bias: Value, scale: Any) -> Value:
    if bias.dtype == INT64:
        if bias.data is None or (np.abs(bias.data) >= 2**31).any():
            return b.cast(bias, FLOAT32) * np.float32(scale)
        bias = const(bias.data, INT32, name=bias.name)
    typed = retype(bias, QType(INT32, scale, 0, 0 if np.ndim(scale) else None))
    return Dequantize()(typed.named(bias.name) if bias.data is not None else typed)


def _qlinear(w: Writer, op: Layer, node: Node) -> FileTensor:
    (x, _, *bias), (result,), weights = node.inputs, node.outputs, _stored_weights(w, op, node)

    def triple(value: Value, order: Order | None = None) -> tuple[str, ...]:
        shifted = w.shifts(value) and (value is x or value.data is None)
        return w.get(value, order, shifted), *w.parameters(value, shifted)

    out, biases = w.parameters(result, w.shifts(result)), list(map(w.get, bias))
    if isinstance(op, Conv2d):
        inputs = *triple(x, CHANNELS_FIRST), *triple(weights, CHANNELS_FIRST), *out, *biases
        name = w.add("QLinearConv", *inputs, name=node.name, **conv_attributes(op, weights))
        return FileTensor(name, CHANNELS_FIRST, w.shifts(result))
    if bias:
        inputs = *triple(x), *triple(weights), *biases, *out
        name = w.add("com.microsoft.QGemm", *inputs, name=node.name, transB=1)
    else:
        columns = triple(weights, (1, 0) if isinstance(op, Dense) else None)
        name = w.add("QLinearMatMul", *triple(x), *columns, *out, name=node.name)
    return FileTensor(name, plain(result.rank), w.shifts(result))


@attrs.define(kw_only=True)
class _WithScales(Builder):
    """Rescales by a ratio that the file computes from the real scales, so that it holds them."""

    operands: tuple[Value, ...]
    result: str

    def rescale(
        self, x: Value, scale: ArrayLike, out: QType, rounding: Rounding = Rounding.HALF_AWAY
    ) -> Value:
        left, right = (qtype_of(operand).scale for operand in self.operands)
        if not np.array_equal(scale, left * right) or not _has_float32_product(*self.operands):
            return Builder.rescale(self, x, scale, out, rounding)

        def named(name: str, entries: Any) -> Value:
            return const(entries, FLOAT32, name=f"{name or 'unnamed'}_scale")

        product = nn.Mul()(*(named(each.name, qtype_of(each).scale) for each in self.operands))
        steps = nn.Mul()(self.cast(x, FLOAT32), nn.Div()(product, named(self.result, out.scale)))
        return retype(Quantize(QType(out.dtype, 1.0, out.zero_point), EVEN)(steps), out)


def _in_integers(op: Layer, node: Node) -> Answer:
    builder = _WithScales(operands=node.inputs[:2], result=node.name)
    outcome = Lowerer().step(node, node.inputs, rules_for(op, None)[-1:], builder)
    return None if isinstance(outcome, Declined) else outcome[1]

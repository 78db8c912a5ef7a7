"""`qnn.ptq.to_float`: the way back from a quantized graph."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32
from qnn.errors import UnsupportedError
from qnn.ir import Graph, Node, Op, State, Tensor, Value, const
from qnn.ir.rewrite import replay
from qnn.op import arithmetic, leaky, linear, lstm, nn, pooling, prim, sigmoids, table
from qnn.op.arrangement import Concatenate, Pad
from qnn.op.builder import qtype_of
from qnn.op.clipping import Clip
from qnn.op.conv_transpose import Conv2dTranspose
from qnn.op.matmul import BatchMatmul
from qnn.op.ort.activation import Squash
from qnn.op.probability import Softmax
from qnn.op.quantization import Dequantize, Quantize, Requantize
from qnn.op.resizing import Resize
from qnn.ptq.preparation import require_graph
from qnn.transform.integer_forms import TABLE_FUNCTIONS

_FUNCTIONS = {name: op for op, name in TABLE_FUNCTIONS.items()}
_FUNCTIONS |= {"sigmoid": nn.Sigmoid(), "tanh": nn.Tanh()}


def _upsampling(op: Conv2dTranspose) -> Op:
    ends = (cut - extra for cut, extra in zip(op.padding[2:], op.output_padding, strict=True))
    return nn.Conv2dTranspose(op.strides, (*op.padding[:2], *ends), op.dilation, op.groups)


def _average(op: pooling.AvgPool2d) -> Op:
    counted = op.padding if op.count_padding else (0, 0, 0, 0)
    return nn.AveragePool2d(op.size, op.strides, op.padding, op.dilation, counted)


#: For each quantized op and its subclasses, the float op that it approximates.
_FLOAT_OPS: dict[type[Op], Callable[[Any], Op]] = {
    linear.Dense: lambda op: nn.Dense(),
    linear.Conv2d: lambda op: nn.Conv2d(op.strides, op.padding, op.dilation, op.groups),
    Conv2dTranspose: _upsampling,
    BatchMatmul: lambda op: nn.MatMul(),
    arithmetic.Add: lambda op: nn.Add(),
    arithmetic.Sub: lambda op: nn.Sub(),
    arithmetic.Mul: lambda op: nn.Mul(),
    pooling.MaxPool2d: lambda op: nn.MaxPool2d(op.size, op.strides, op.padding, op.dilation),
    pooling.AvgPool2d: _average,
    pooling.Mean: lambda op: nn.Mean(op.axes, op.keepdims),
    Clip: lambda op: nn.Relu() if op == Clip(0.0) else nn.Clip(op.low, op.high),
    Concatenate: lambda op: prim.Concat(op.axis),
    Pad: lambda op: nn.Pad(op.widths, value=op.value),
    Softmax: lambda op: nn.Softmax(op.axis),
    Squash: lambda op: _FUNCTIONS[op.function],
    table.Unary: lambda op: _FUNCTIONS[op.function],
    sigmoids.Logistic: lambda op: nn.Sigmoid(),
    sigmoids.Tanh: lambda op: nn.Tanh(),
    leaky.LeakyRelu: lambda op: nn.LeakyRelu(op.alpha),
    leaky.PRelu: lambda op: nn.PRelu(),
    lstm.Lstm: lstm.Lstm.in_float,
}


def to_float(graph: Graph) -> Graph:
    """Return the float graph that a quantized one stands for, with the same tensor names.

    Weights and biases are dequantized, and nothing is rounded any more. Quantized inputs, outputs
    and state become float32.
    """
    require_graph("graph", graph)
    memo = {value: _as_float(value) for value in graph.values() if value.node is None}
    users, results = graph.users(), set(graph.results)

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(node.op, prim.Scan):
            return attrs.evolve(node.op, body=to_float(node.op.body)).apply(*operands)
        old = node.outputs[0]
        if not node.op.name.startswith("qnn.") and not any(x.qtype for x in (old, *node.inputs)):
            return None
        restored = _restored(node, list(operands))
        explicit = old not in results and all(isinstance(x.op, Clip) for x in users[old])
        if not explicit and _hides_activation(node):
            return [nn.Clip(*qtype_of(old).real_range)(*restored)]
        if not restored[0].name:
            restored[0].name = old.name  # an accumulator takes the name of its requantize
        return restored

    replay(graph.nodes, memo, rule)
    states = [
        State(memo[state.value], memo[state.update], _real(state.value, state.initial))
        for state in graph.states
    ]
    outputs = [memo[value].named(value.name) for value in graph.outputs]
    return Graph([memo[value] for value in graph.inputs], outputs, states)


def _hides_activation(node: Node) -> bool:
    """Files often leave a ReLU, or a clip to [-1, 1], to the saturation of a type."""
    converts = isinstance(node.op, Quantize | Requantize) and node.inputs[0].node is not None
    computes = isinstance(node.op, linear.Linear | BatchMatmul | arithmetic.Arithmetic)
    if not (converts or computes):
        return False
    low, high = qtype_of(node.outputs[0]).real_range
    return low == 0 or np.allclose((low, high), (-1, 1), atol=0.01)


def _real(value: Value, data: np.ndarray) -> np.ndarray:
    return value.qtype.to_real(data).astype(FLOAT32) if value.qtype else data


def _as_float(value: Value) -> Value:
    if value.qtype is None:
        return value
    if value.data is None:
        return Value(Tensor(value.shape, FLOAT32), value.name)
    return const(_real(value, value.data), name=value.name)


def _restored(node: Node, operands: list[Value]) -> Sequence[Value]:
    op, old = node.op, node.inputs
    same = isinstance(op, prim.Identity) and op.qtype == old[0].qtype
    if same or isinstance(op, Quantize | Dequantize | Requantize):
        return [x if x.dtype == FLOAT32 else prim.Cast(FLOAT32)(x) for x in operands]
    if isinstance(op, linear.Linear | lstm.Lstm):
        at = 2 if isinstance(op, linear.Linear) else 3
        if len(old) > at and old[at].qtype is None and (bias := old[at].data) is not None:
            scale = qtype_of(old[0]).scale * qtype_of(old[1]).scale
            operands[at] = const(bias * scale, FLOAT32, name=old[at].name)
    if isinstance(op, prim.Pad) and old[1].qtype is None and old[1].data is not None:
        operands[1] = const(_real(old[0], old[1].data))
    if isinstance(op, Softmax) and op.beta != 1:
        operands[0] = nn.Mul()(operands[0], const(op.beta, FLOAT32))
    if isinstance(op, Resize) and op.method != "nearest":
        centers = "half_pixel" if op.half_pixel_centers else "asymmetric"
        coordinates: Any = "align_corners" if op.align_corners else centers
        return nn.Resize(node.outputs[0].shape, coordinates).apply(*operands)
    for kind in type(op).__mro__:
        if kind in _FLOAT_OPS:
            return _FLOAT_OPS[kind](op).apply(*operands)
    if op.name.startswith("nn.") or (op.name.startswith("prim.") and op.shares_parameters):
        return op.apply(*operands)
    raise UnsupportedError(f"{node.label} has no float form")

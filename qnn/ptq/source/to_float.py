"""`qnn.ptq.to_float`: the way back from a quantized graph."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32
from qnn.errors import UnsupportedError
from qnn.ir import Graph, Node, State, Tensor, Value, const
from qnn.ir.graph import require_graph
from qnn.ir.rewrite import replay
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.quantized import arithmetic, linear, lstm
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.matmul import BatchMatmul
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.quantized.resizing import Resize
from qnn.op.quantized.softmax import Softmax
from qnn.ptq.source.hybrids import without_hybrids
from qnn.transform.float_forms import float_form, has_float_form


def to_float(graph: Graph) -> Graph:
    """Return the float graph that a quantized one stands for, with the same tensor names.

    Weights and biases are dequantized, and nothing is rounded any more. Quantized inputs, outputs
    and state become float32.
    """
    require_graph("graph", graph)
    graph = without_hybrids(graph)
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
    if isinstance(op, Resize) and op.method == "nearest":
        for axis, taps in enumerate(op.all_taps(old[0]), 1):
            operands[0] = prim.Gather(axis)(operands[0], const(taps.low))
        return operands
    if isinstance(op, Resize):
        centers = "half_pixel" if op.half_pixel_centers else "asymmetric"
        coordinates: Any = "align_corners" if op.align_corners else centers
        return nn.Resize(node.outputs[0].shape, coordinates).apply(*operands)
    if has_float_form(op):
        return float_form(op).apply(*operands)
    if op.name.startswith("nn.") or (op.name.startswith("prim.") and op.shares_parameters):
        return op.apply(*operands)
    raise UnsupportedError(f"{node.label} has no float form")

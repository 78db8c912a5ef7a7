"""`qnn.ptq.to_float`: the way back from a quantized graph."""

from typing import Any

import numpy as np

from qnn.dtypes import FLOAT32
from qnn.errors import UnsupportedError
from qnn.ir import Graph, Node, Op, State, Tensor, Value, const
from qnn.ir.graph import require_graph
from qnn.ir.rewrite import rebuild, replay
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.quantized import arithmetic
from qnn.op.quantized.clipping import Clip
from qnn.op.quantized.layers import linear, lstm
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.quantized.resizing import Resize
from qnn.op.quantized.softmax import Softmax
from qnn.ptq.source.hybrids import DEQUANTIZE_WEIGHTS
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pipeline import run


def to_float(graph: Graph) -> Graph:
    """Return the float graph that a quantized one stands for, with the same tensor names.

    Weights and biases are dequantized, and nothing is rounded any more. Quantized inputs, outputs
    and state become float32.
    """
    require_graph("graph", graph)
    restored = run([DEQUANTIZE_WEIGHTS, TO_FLOAT], graph, lossy=True)
    return restored.noting(half_ports=graph.notes.half_ports)


class _Restorer(Rewriter):
    """Its rules are handed float operands. `node` still has the quantized ones."""

    visits_all = True
    keeps_types = False

    def run(self, graph: Graph) -> Graph:
        memo = {value: _as_float(value) for value in graph.values() if value.node is None}
        replay(graph.nodes, memo, self.step)
        states = [
            State(memo[state.value], memo[state.update], _real(state.value, state.initial))
            for state in graph.states
        ]
        outputs = [memo[value].named(value.name) for value in graph.outputs]
        return Graph(
            [memo[value] for value in graph.inputs],
            outputs,
            states,
            definitions=list(memo.values()),
        )

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        old = node.outputs[0]
        if not node.op.name.startswith("qnn.") and not any(x.qtype for x in (old, *node.inputs)):
            return rebuild(node, operands)
        restored = self.fire(node, operands)
        if restored is None:
            raise UnsupportedError(f"{node.label} has no float form")
        explicit = old not in self.results and all(isinstance(x.op, Clip) for x in self.users[old])
        if not explicit and _hides_activation(node):
            return nn.Clip(*qtype_of(old).real_range).apply(*restored)
        if not restored[0].name:
            restored[0].name = old.name  # an accumulator takes the name of its requantize
        return restored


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


TO_FLOAT = Pass("to_float", _Restorer)


@TO_FLOAT.rule((Quantize, Dequantize, Requantize, prim.Identity), exact=False)
def drop_conversion(b: Rewriter, op: Op, x: Value) -> Answer:
    if isinstance(op, prim.Identity) and op.qtype != b.node.inputs[0].qtype:
        return b.decline("it reads the same bits under another type")
    return b.cast(x, FLOAT32)


@TO_FLOAT.rule((linear.Linear, lstm.Lstm), exact=False)
def scale_bias(b: Rewriter, op: Op, *operands: Value) -> Answer:
    old, at = b.node.inputs, 2 if isinstance(op, linear.Linear) else 3
    if len(old) <= at or old[at].qtype or (bias := old[at].data) is None:
        return b.decline("it has no bias of bare integers")
    real = const(bias * (qtype_of(old[0]).scale * qtype_of(old[1]).scale), FLOAT32)
    return float_op(b, op, *operands[:at], real.named(old[at].name), *operands[at + 1 :])


@TO_FLOAT.rule(prim.Pad, exact=False)
def scale_border(b: Rewriter, op: Op, x: Value, fill: Value) -> Answer:
    if fill.dtype == FLOAT32 or fill.data is None:
        return b.decline("its border is no bare integer")
    return op(x, const(_real(b.node.inputs[0], fill.data)))


@TO_FLOAT.rule(Softmax, exact=False)
def scale_by_beta(b: Rewriter, op: Softmax, x: Value) -> Answer:
    return float_op(b, op, x if op.beta == 1 else nn.Mul()(x, const(op.beta, FLOAT32)))


@TO_FLOAT.rule(Resize, exact=False)
def resize_floats(b: Rewriter, op: Resize, x: Value) -> Answer:
    if op.method == "nearest":
        for axis, taps in enumerate(op.all_taps(b.node.inputs[0]), 1):
            x = prim.Gather(axis)(x, const(taps.low))
        return x
    centers = "half_pixel" if op.half_pixel_centers else "asymmetric"
    coordinates: Any = "align_corners" if op.align_corners else centers
    return nn.Resize(b.node.outputs[0].shape, coordinates)(x)


@TO_FLOAT.rule(Op, exact=False)
def float_op(b: Rewriter, op: Op, *operands: Value) -> Answer:
    if (in_float := op.in_float()) is not None:
        return in_float.apply(*operands)
    if op.name.startswith("nn.") or (op.name.startswith("prim.") and op.shares_parameters):
        return op.apply(*operands)
    return b.decline("it has no float form")

"""What is done to a graph before it is written."""

import math
from typing import Any, ClassVar, TypeGuard

import attrs

from qnn.export.onnx.tables import survives_float_error, table_of
from qnn.export.onnx.writer import is_activation
from qnn.ir import Graph, Node, Op, Tensor, Value, const
from qnn.ir.rewrite import rebuild, rewrite
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.nn.base import Unary
from qnn.op.quantized.linear import Linear
from qnn.op.quantized.matmul import BatchMatmul
from qnn.op.quantized.quantization import Dequantize, Quantize, Requantize
from qnn.op.quantized.table import lookup
from qnn.transform.integer_forms import stored

#: ONNX Runtime swaps these for 8-bit kernels when it finds them between dequantize and quantize,
#: and quantizes a layer's float weights to do so.
_FUSED = (
    nn.Add,
    nn.AveragePool2d,
    nn.Conv2d,
    nn.Conv2dTranspose,
    nn.Dense,
    nn.MatMul,
    nn.Mean,
    nn.Mul,
    nn.Softmax,
)
#: Every runtime gives the same result for these.
_ROUNDED_ONCE = (nn.Abs, nn.Clip, nn.LeakyRelu, nn.Neg, nn.Relu, nn.Sqrt, nn.Square)


@attrs.frozen
class DequantizedLayer(Op):
    """A layer that returns its accumulator, together with the dequantize of that."""

    name: ClassVar[str] = "qnn.dequantize"
    layer: Linear | BatchMatmul

    def infer(self, *operands: Tensor) -> Tensor:
        layer: Any = self.layer
        return Dequantize().infer(layer.infer(*operands))


def prepare(graph: Graph, exact: bool) -> Graph:
    """Join each layer with what scales its sums. With `exact`, keep float ops from being fused."""
    users, results = graph.users(), set(graph.results)
    exposed = _between_pairs(graph) if exact else set()

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | tuple[Value, ...] | None:
        op = node.op
        if isinstance(op, prim.Scan):
            return attrs.evolve(op, body=prepare(op.body, exact)).apply(*operands)
        if exact and isinstance(op, Quantize) and (safer := _reproducible(op, *operands)):
            return safer
        result = None
        if isinstance(op, Requantize | Dequantize) and _accumulates(operands[0].node):
            (total,) = node.inputs
            if len(users[total]) == 1 and total not in results:
                result = _joined(op, operands[0].node)
        return _barrier(result or rebuild(node, operands)[0]) if node in exposed else result

    return rewrite(graph, rule)


def _reproducible(quantize: Quantize, x: Value) -> Value | None:
    """A table for a function between integers, if a runtime's own could round another way."""
    node = x.node
    source = stored(node.inputs[0]) if node and node.inputs else None
    if not (node and source and is_activation(source.qtype) and is_activation(quantize.out)):
        return None
    op, domain = node.op, qtype_of(source)
    if not isinstance(op, Unary) or isinstance(op, _ROUNDED_ONCE):
        return None
    table = table_of(lambda integers: quantize(op(Dequantize()(integers))), domain)
    return None if survives_float_error(op, domain, table) else lookup(source, table)


def _barrier(x: Value) -> Value:
    """x, behind an operator that changes nothing and that no optimizer looks through."""
    return nn.Maximum()(x, const(-math.inf, x.dtype))


def _accumulates(node: Node | None) -> TypeGuard[Node]:
    return node is not None and isinstance(node.op, Linear | BatchMatmul) and node.op.out is None


def _joined(op: Requantize | Dequantize, layer: Node) -> Value:
    first: Any = layer.op
    if isinstance(op, Dequantize):
        return DequantizedLayer(first)(*layer.inputs)
    fused: Op = attrs.evolve(first, out=op.out, rounding=op.rounding)
    return fused(*layer.inputs)


def _origin(value: Value) -> Node | None:
    """The node that computes a value, seen through those that only move or clip it."""
    node = value.node
    while node and (node.op.shares_parameters or isinstance(node.op, nn.Relu | nn.Clip)):
        node = node.inputs[0].node
    return node


def _between_pairs(graph: Graph) -> set[Node]:
    def is_dequantized(value: Value) -> bool:
        node = _origin(value)
        if node and isinstance(node.op, nn.Dense | nn.MatMul):  # It merges with a bias after it.
            node = _origin(node.inputs[0])
        return node is not None and isinstance(node.op, Dequantize)

    def would_fuse(node: Node) -> bool:
        if isinstance(node.op, Dequantize):
            return _accumulates(node.inputs[0].node)
        return isinstance(node.op, _FUSED) and is_dequantized(node.inputs[0])

    origins = (_origin(node.inputs[0]) for node in graph.nodes if isinstance(node.op, Quantize))
    return {node for node in origins if node and would_fuse(node)}

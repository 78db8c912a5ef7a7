"""What is done to a graph before it is written."""

import math
from typing import Any, ClassVar

import attrs

from qnn.export.onnx.tables import survives_float_error, table_of
from qnn.export.onnx.writer import is_activation
from qnn.ir import Node, Op, Tensor, Value, const
from qnn.ir.rewrite import rebuild
from qnn.op import nn
from qnn.op.builder import qtype_of
from qnn.op.nn.base import Unary
from qnn.op.quantized.layers.linear import Linear
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.op.quantized.table import lookup
from qnn.rewrite import match, once
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.transform.joining import SUMS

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


class _Guard(Rewriter):
    def analyze(self) -> None:
        quantized = (node.inputs[0] for node in self.nodes if isinstance(node.op, Quantize))
        #: The nodes that ONNX Runtime would find between a dequantize and a quantize.
        self.exposed = {node for node in map(origin, quantized) if node and _would_fuse(node)}


#: Keeps a runtime from computing float ops in a way of its own.
GUARD_FLOATS = Pass("guard_floats", _Guard)
#: Joins each layer that returns its sums with their dequantize.
JOIN_LAYERS = Pass("join_layers")


@GUARD_FLOATS.rule(match(Quantize, match(Unary, match(Dequantize, "x"), name="y")))
def tabulate_function(b: Rewriter, op: Quantize, x: Value, y: Any) -> Answer:
    """A table for a function between integers, if a runtime's own could round another way."""
    function, domain = y.node.op, qtype_of(x)
    if not (is_activation(domain) and is_activation(op.out)):
        return b.decline("it is not between 8- or 16-bit types with one scale")
    if not isinstance(function, _ROUNDED_ONCE):
        table = table_of(lambda integers: op(function(Dequantize()(integers))), domain)
        if not survives_float_error(function, domain, table):
            return lookup(x, table)
    return b.decline("every runtime gives the same integers")


@GUARD_FLOATS.rule((*_FUSED, Dequantize))
def bar_fusion(b: _Guard, op: Op, *operands: Value) -> Answer:
    """Put an operator after it that changes nothing, and that no optimizer looks through."""
    if b.node not in b.exposed:
        return b.decline("no runtime would fuse it")
    (result,) = rebuild(b.node, operands)
    return nn.Maximum()(result, const(-math.inf, result.dtype))


@JOIN_LAYERS.rule(match(Dequantize, once(SUMS)))
def join_dequantize(b: Rewriter, op: Op, sums: Any, operands: tuple[Value, ...]) -> Answer:
    return DequantizedLayer(sums.node.op)(*operands)


def origin(value: Value) -> Node | None:
    """The node that computes a value, seen through those that only move or clip it."""
    node = value.node
    while node and (node.op.shares_parameters or isinstance(node.op, nn.Relu | nn.Clip)):
        node = node.inputs[0].node
    return node


def _would_fuse(node: Node) -> bool:
    if isinstance(node.op, Dequantize):
        return SUMS.find(node.inputs[0]) is not None
    source = origin(node.inputs[0]) if isinstance(node.op, _FUSED) else None
    if source and isinstance(source.op, nn.Dense | nn.MatMul):  # It merges with a bias after it.
        source = origin(source.inputs[0])
    return source is not None and isinstance(source.op, Dequantize)

"""Turns dequantize -> float op -> quantize into integer ops, with ONNX Runtime's arithmetic.

Each rewrite is local. A float op whose operands are dequantized becomes an integer op followed by
a dequantize, which the next op absorbs in turn, until a quantize cancels it.
"""

import attrs

from qnn.errors import GraphError
from qnn.ir import Graph, Node, Op, Value, const, dims
from qnn.ir.node import next_serial
from qnn.ir.rewrite import rewrite
from qnn.op import nn, prim
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.quantized.linear import NARROW
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.transform import integer_forms
from qnn.transform.canonicalization import constant_value
from qnn.transform.integer_forms import stored
from qnn.transform.pairing import Moved, Pairing


def recognize_qdq(graph: Graph) -> Graph:
    """Return `graph` with integer ops between its dequantize and `FLOAT32_EVEN` quantize ops.

    The results are those of ONNX Runtime: where its optimizer would leave an op in float and that
    changes the result, the op stays as written.
    """
    ops = [node.op for node in graph.nodes]
    if not any(isinstance(op, Dequantize | Moved | prim.Scan) for op in ops):
        return graph
    graph = _join_biases(_merge_twin_quantizes(graph))
    return rewrite(graph, _Recognizer(graph).rule)


def _merge_twin_quantizes(graph: Graph) -> Graph:
    """Some quantizers give each reader of a tensor a quantize of its own."""
    seen: dict[tuple[Op, Value], Value] = {}

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Quantize):
            return None
        return seen.setdefault((node.op, operands[0]), node.op(*operands))

    return rewrite(graph, rule)


def _join_biases(graph: Graph) -> Graph:
    """ONNX Runtime makes one Gemm of a MatMul and an Add, if it can see the data as a matrix."""
    pairing = Pairing(graph)

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        for at in range(2) if isinstance(node.op, nn.Add) else ():
            old, layer, bias = node.inputs[at], operands[at].node, operands[1 - at]
            if layer and isinstance(layer.op, nn.Dense) and len(layer.inputs) == 2:
                private = pairing.sole_user(old) is node
                fits = bias.data is not None and bias.shape == old.shape[-1:]
                matrix = old.rank == 2 or dims.is_static(old.shape)
                if private and fits and matrix and old.node and pairing.follows_pair(old.node):
                    return layer.op(*layer.inputs, bias)
        return None

    return rewrite(graph, rule)


class _Recognizer:
    def __init__(self, graph: Graph) -> None:
        self.pairing = Pairing(graph)
        self.start = next_serial()
        #: New integers that bear a float's name, until a quantize gives them its own.
        self.stand_ins: set[Value] = set()

    def rule(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | Value | None:
        op = node.op
        if isinstance(op, Moved):
            return operands[0]
        if isinstance(op, prim.Scan):
            body = recognize_qdq(op.body)
            return attrs.evolve(op, body=body).apply(*operands)
        if isinstance(op, Quantize):
            return self._cancel(node, op, operands[0]) if op.rounding is EVEN else None
        if not any(stored(operand) for operand in operands):
            return None
        try:
            result = integer_forms.build(op, self.pairing.site(node), operands)
        except GraphError:
            return None  # The integer op does not take these operands.
        if result is None or result.qtype is None:
            return result
        if result.node is not None and all(x.data is not None for x in result.node.inputs):
            result = _folded(result, result.node.inputs[0].name)
        elif result.serial > self.start and not result.name and result.dtype in NARROW:
            self.stand_ins.add(result.named(node.name))
        return Dequantize()(result)

    def _cancel(self, node: Node, op: Quantize, x: Value) -> Value | None:
        if x.data is not None:
            return _folded(op(x), node.name)
        source = stored(x)
        if source is None or source.dtype not in NARROW or source.qtype != op.out:
            return None
        if source in self.stand_ins and node.name:
            self.stand_ins.remove(source)
            source.name = node.name
        return source


def _folded(value: Value, name: str) -> Value:
    data = constant_value(value)
    return value if data is None else const(data, value.qtype, name=name)

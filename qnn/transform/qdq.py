"""Turns dequantize -> float op -> quantize into integer ops, with ONNX Runtime's arithmetic.

Each rewrite is local. A float op whose operands are dequantized becomes an integer op followed by
a dequantize, which the next op absorbs in turn, until a quantize cancels it.
"""

import attrs

from qnn.dtypes import INT8
from qnn.errors import GraphError
from qnn.ir import Graph, Node, Op, QType, Value, const, dims
from qnn.ir.node import next_serial
from qnn.ir.rewrite import rewrite
from qnn.op import nn, prim
from qnn.op.linear import NARROW
from qnn.op.ort.steps import EVEN
from qnn.op.quantization import Dequantize, Quantize
from qnn.transform import integer_forms
from qnn.transform.canonicalization import constant_value
from qnn.transform.integer_forms import Site, stored

#: A quantize after one of these gives the same integers as a quantize before it.
_COMMUTING = (prim.Reshape, prim.Transpose, prim.Slice, nn.MaxPool2d, nn.Relu, nn.Clip)
#: ONNX Runtime keeps int8 constants signed if they lie within this of zero.
_SEVEN_BITS = 64


def recognize_qdq(graph: Graph) -> Graph:
    """Return `graph` with integer ops between its dequantize and `FLOAT32_EVEN` quantize ops.

    The results are those of ONNX Runtime: where its optimizer would leave an op in float and that
    changes the result, the op stays as written.
    """
    ops = [node.op for node in graph.nodes]
    if not any(isinstance(op, Dequantize | prim.Scan) for op in ops):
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
    users, results = graph.users(), set(graph.results)

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        for at in range(2) if isinstance(node.op, nn.Add) else ():
            old, layer, bias = node.inputs[at], operands[at].node, operands[1 - at]
            if layer and isinstance(layer.op, nn.Dense) and len(layer.inputs) == 2:
                private = len(users[old]) == 1 and old not in results
                fits = bias.data is not None and bias.shape == old.shape[-1:]
                matrix = old.rank == 2 or dims.is_static(old.shape)
                if private and fits and matrix and stored(layer.inputs[0]):
                    return layer.op(*layer.inputs, bias)
        return None

    return rewrite(graph, rule)


class _Recognizer:
    def __init__(self, graph: Graph) -> None:
        self.users = graph.users()
        self.results = set(graph.results)
        self.start = next_serial()
        #: For a float value, the quantize that all of it is headed for.
        self.goals: dict[Value, Node] = {}
        #: The values whose way to that quantize leads through a clip that does something.
        self.clipped: set[Value] = set()
        #: New integers that bear a float's name, until a quantize gives them its own.
        self.stand_ins: set[Value] = set()
        for node in reversed(graph.nodes):
            self._note_goal(node)

    def _sole_user(self, value: Value) -> Node | None:
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.results else None

    def _note_goal(self, node: Node) -> None:
        op, result = node.op, node.outputs[0]
        if not node.inputs or self._sole_user(node.inputs[0]) is not node:
            return
        if isinstance(op, Quantize):
            if op.rounding is EVEN and op.out.dtype in NARROW and not op.out.channels:
                self.goals[node.inputs[0]] = node
        elif isinstance(op, _COMMUTING) and result in self.goals:
            self.goals[node.inputs[0]] = self.goals[result]
            out = self._goal(result)
            if result in self.clipped or (out and integer_forms.integer_clip(op, out)):
                self.clipped.add(node.inputs[0])

    def _goal(self, value: Value) -> QType | None:
        return self.goals[value].outputs[0].qtype if value in self.goals else None

    def rule(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | Value | None:
        op = node.op
        if isinstance(op, prim.Scan):
            body = recognize_qdq(op.body)
            return attrs.evolve(op, body=body).apply(*operands)
        if isinstance(op, Quantize):
            return self._cancel(node, op, operands[0]) if op.rounding is EVEN else None
        if not any(stored(operand) for operand in operands):
            return None
        site = Site(self._goal(node.outputs[0]), False, *self._kernel(node))
        try:
            result = integer_forms.build(op, site, operands)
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

    def _kernel(self, node: Node) -> tuple[bool, bool]:
        """Whether ONNX Runtime would fuse the node's operands and result, and whether as int8."""
        result = node.outputs[0]
        if result not in self.goals:
            return True, False
        signs = {self._stays_signed(self.goals[result].outputs[0])}
        for operand in node.inputs:
            while operand.node is not None and operand.node.op.shares_parameters:
                operand = operand.node.inputs[0]
            if (source := stored(operand)) is not None:
                signs.add(self._stays_signed(source))
        return len(signs) == 1 and result not in self.clipped, signs == {True}

    def _stays_signed(self, x: Value) -> bool:
        """ONNX Runtime makes int8 unsigned between a quantize and a dequantize with one reader."""
        if x.dtype != INT8:
            return False
        if x.data is not None:
            return bool(
                x.data.min(initial=0) >= -_SEVEN_BITS and x.data.max(initial=0) <= _SEVEN_BITS
            )
        producer, user = x.node, self._sole_user(x)
        if not (producer and isinstance(producer.op, Quantize)) or user is None:
            return True
        if producer.inputs[0].data is not None:
            return self._stays_signed(_folded(x, ""))
        return not isinstance(user.op, Dequantize) or self._readers(user.outputs[0]) > 1

    def _readers(self, value: Value) -> int:
        """Transposes are looked through, since the importer adds its own."""
        count, pending = 0, [value]
        while pending and count < 2:
            value = pending.pop()
            count += value in self.results
            users = self.users[value]
            for user in users[:1] if _is_split(value, users) else users:
                if isinstance(user.op, prim.Transpose):
                    pending.append(user.outputs[0])
                else:
                    count += 1
        return count


def _is_split(value: Value, users: list[Node]) -> bool:
    """Whether the users are the slices that the importer makes of one Split."""
    if not all(isinstance(user.op, prim.Slice) and set(user.op.steps) == {1} for user in users):
        return False
    return sum(dims.product(user.outputs[0].shape) for user in users) == dims.product(value.shape)


def _folded(value: Value, name: str) -> Value:
    data = constant_value(value)
    return value if data is None else const(data, value.qtype, name=name)

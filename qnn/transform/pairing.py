"""Which float ops ONNX Runtime finds between a dequantize and a quantize.

Its optimizer copies a pair across a few moving operators, and across no others. Only an op that
then stands directly between pairs gets an 8-bit kernel, whose ties differ from the float op's.
"""

import attrs

from qnn.dtypes import INT8
from qnn.ir import Node, QType, Value, dims
from qnn.op import nn, prim
from qnn.op.compat.onnxruntime.forms import QdqBuilder, integer_clip
from qnn.op.compat.onnxruntime.steps import EVEN
from qnn.op.forms import stored
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.rewrite.driver import Rewriter
from qnn.transform.canonicalization import constant_value

#: The ONNX operators that a pair is copied across.
_CROSSED = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
#: ONNX Runtime keeps int8 constants signed if they lie within this of zero.
_SEVEN_BITS = 64


@attrs.frozen
class Moved(prim.Identity):
    """Marks the result of an ONNX operator that only moves floats, until the pass `qdq`.

    The ops do not tell a Flatten from a Reshape, nor the file's Transposes from the importer's.
    """

    shares_parameters = True
    operator: str = ""
    #: Top, left, bottom and right, if it is a Pad that only puts zeros around an image.
    padding: tuple[int, ...] | None = None


#: A quantize after one of these gives the same integers as a quantize before it.
_COMMUTING = (prim.Reshape, prim.Transpose, prim.Slice, nn.MaxPool2d, nn.Relu, nn.Clip, Moved)


@attrs.frozen
class _Goal:
    """The quantize that all of a float value is headed for, and what lies on the way."""

    quantized: Value
    moved: bool = False
    bounded: bool = False
    #: ONNX Runtime copies the pair up to the value, or up to a clip of it.
    paired: bool = True
    #: Nothing is left between the two when it picks kernels.
    adjacent: bool = True


class Pairing:
    def __init__(self, sweep: Rewriter) -> None:
        self.users, self.results, self.sole_user = sweep.users, sweep.results, sweep.sole_user
        self.goals: dict[Value, _Goal] = {}
        for node in reversed(sweep.nodes):
            if node.inputs and self.sole_user(node.inputs[0]) and (goal := self._goal_before(node)):
                self.goals[node.inputs[0]] = goal

    def _goal_before(self, node: Node) -> _Goal | None:
        op, result = node.op, node.outputs[0]
        if isinstance(op, Quantize):
            usable = op.rounding is EVEN and op.out.dtype in NARROW and not op.out.channels
            return _Goal(result) if usable else None
        if not isinstance(op, _COMMUTING) or (goal := self.goals.get(result)) is None:
            return None
        if isinstance(op, Moved):
            # Pairs are copied before idle clips are dropped, but a Transpose moves past them.
            copied = op.operator in _CROSSED and not goal.bounded
            adjacent = goal.adjacent and (copied or op.operator == "Transpose")
            return attrs.evolve(goal, moved=True, paired=goal.paired and copied, adjacent=adjacent)
        if isinstance(op, nn.Relu | nn.Clip):
            clips = (out := self._out(result)) is not None and integer_clip(op, out) is not None
            return attrs.evolve(goal, bounded=True, adjacent=goal.adjacent and not clips)
        return goal

    def _out(self, value: Value) -> QType | None:
        return self.goals[value].quantized.qtype if value in self.goals else None

    def site(self, node: Node) -> QdqBuilder:
        """What ONNX Runtime makes of the node."""
        if (goal := self.goals.get(node.outputs[0])) is None:
            return QdqBuilder(goal=None)
        signs = {self._signedness(node, operand) for operand in node.inputs}
        signs.add(not goal.moved and self._stays_signed(goal.quantized))
        fused = goal.adjacent and signs in ({False}, {True})
        out, paired = goal.quantized.qtype, goal.paired and self.follows_pair(node)
        return QdqBuilder(goal=out, fused=fused, signed=signs == {True}, paired=paired)

    def follows_pair(self, node: Node) -> bool:
        return self._signedness(node, node.inputs[0]) is not None

    def _signedness(self, reader: Node, operand: Value) -> bool | None:
        """Whether the pair just before an operand is int8, or None if there is no such pair."""
        marks: list[Value] = []
        folds = True
        while (source := stored(operand)) is None:
            node = operand.node
            if node is None or not node.op.shares_parameters:
                return None
            if isinstance(node.op, Moved):
                if node.op.operator in _CROSSED:
                    marks.append(operand)
                    folds &= node.op.operator == "Transpose"
                elif marks or self._readers(operand) > 1 or not self._absorbs(reader, node.op):
                    return None
            operand = node.inputs[0]
        # No pair is copied from a constant, though a Transpose is folded into it.
        if not marks or (folds and source.data is not None):
            return self._stays_signed(source)
        requantized = any(isinstance(u.op, Quantize) for mark in marks for u in self.users[mark])
        if requantized or source.data is not None:
            return None
        return source.dtype == INT8 and self._readers(marks[0]) > 1

    @staticmethod
    def _absorbs(reader: Node, mark: Moved) -> bool:
        """Whether the mark is of a Pad that becomes the reader's own padding."""
        op, padding = reader.op, mark.padding
        if padding is None or not isinstance(op, nn.AveragePool2d):
            return padding is not None and isinstance(op, nn.Conv2d)
        sides = zip(padding, op.padding, op.size * 2, strict=True)
        fits = all(isinstance(own, int) and added + own < size for added, own, size in sides)
        return fits and not any(op.uncounted)

    def _stays_signed(self, x: Value) -> bool:
        """ONNX Runtime makes int8 unsigned between a quantize and a dequantize with one reader."""
        if x.dtype != INT8:
            return False
        producer, user = x.node, self.sole_user(x)
        if x.data is None and not (producer and isinstance(producer.op, Quantize) and user):
            return True
        if x.data is not None or (producer and producer.inputs[0].data is not None):
            data = constant_value(x)
            return (
                data is None
                or max(-int(data.min(initial=0)), int(data.max(initial=0))) <= _SEVEN_BITS
            )
        return not (user and isinstance(user.op, Dequantize)) or self._readers(user.outputs[0]) > 1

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

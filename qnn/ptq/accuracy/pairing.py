"""Finds the tensors that two graphs have in common."""

import re
from collections.abc import Mapping

import attrs

from qnn.errors import InputError
from qnn.ir import Graph, Node, QType, Value, dims
from qnn.op import nn, prim
from qnn.op.compat.onnxruntime.activation import Squash
from qnn.op.forms import is_activation_function
from qnn.op.quantized import table
from qnn.op.quantized.quantization import Dequantize, Quantize
from qnn.ptq.source.naming import EQUALIZED, REARRANGING, kind_of

#: What ONNX's tools append to the name of a tensor when they quantize it.
_SUFFIX = re.compile(r"_(quantized|(Quantize|Dequantize)Linear(_Input|_Output)?)$")
#: These give about the same for all values beyond the range that is chosen for their operand.
_SATURATING = (Squash, table.Unary, nn.Relu, nn.Clip)


@attrs.frozen
class Pair:
    name: str
    #: The kind of op that makes the tensor in the first graph, or "input".
    kind: str
    first: Value
    second: Value
    #: Only ops that saturate anyway read it, so what its range cuts off shows after them.
    shielded: bool
    #: The second graph holds it with each channel scaled and shifted.
    equalized: bool = False

    @property
    def qtype(self) -> QType | None:
        return self.second.qtype or self.first.qtype


def pair_outputs(first: Graph, second: Graph) -> list[Pair]:
    for role in ("inputs", "outputs"):
        ours, theirs = getattr(first, role), getattr(second, role)
        if len(ours) != len(theirs) or not all(map(_alike, ours, theirs)):
            raise InputError(f"the models have different {role}: {list(ours)} and {list(theirs)}")
    named = {value.name: value for value in second.outputs}
    by_name = named.keys() == {value.name for value in first.outputs}
    others = [named[value.name] for value in first.outputs] if by_name else second.outputs
    return [
        Pair(one.name, _kind(one), _integers(one), _integers(other), False)
        for one, other in zip(first.outputs, others, strict=True)
    ]


def pair_tensors(first: Graph, second: Graph) -> list[Pair]:
    """The tensors of the same name and shape, and the outputs, in the first graph's order."""
    ours, theirs, users = _by_name(first), _by_name(second), second.users()
    readers = first.users()
    for name, one in ours.items():
        # A file that leaves a ReLU to saturation may name the result after the layer.
        ops = [type(node.op) for node in readers[one]]
        if ops in ([nn.Relu], [nn.Clip]) and name in theirs and one not in first.outputs:
            activated = readers[one][0].name
            if activated not in theirs and _is_clipped(theirs[name]):
                theirs[activated] = theirs.pop(name)
    pairs: dict[Value, Pair] = {}
    for name, one in ours.items():
        equalized = name + EQUALIZED in theirs and name + EQUALIZED not in ours
        other = theirs.get(name + EQUALIZED * equalized)
        if other is None or not _alike(one, other) or not _is_real(one) or not _is_real(other):
            continue
        if one.node and isinstance(one.node.op, REARRANGING) and one.node.inputs[0] in pairs:
            continue
        lossy = one.qtype is None and other.qtype is not None
        shielded = lossy and (_is_shielded(one, readers) or _is_shielded(other, users))
        pairs[one] = Pair(name, _kind(one), one, other, shielded, equalized)
    pairs |= {pair.first: pair for pair in pair_outputs(first, second)}
    return sorted(pairs.values(), key=lambda pair: pair.first.serial)


def _is_shielded(value: Value, users: Mapping[Value, list[Node]]) -> bool:
    pending = [value]
    while pending:
        readers = users[pending.pop()]
        if not readers:
            return False
        for node in readers:
            if isinstance(node.op, (Dequantize, *REARRANGING)):
                pending += node.outputs
            elif not (
                isinstance(node.op, _SATURATING)
                or node.op.shares_parameters
                or is_activation_function(node.op)
            ):
                return False
    return True


def _by_name(graph: Graph) -> dict[str, Value]:
    """Where a tensor exists as floats and as integers, the integers."""
    found: dict[str, Value] = {}
    for value in graph.values():
        if value.data is not None:
            continue
        converts = value.node is not None and isinstance(value.node.op, Quantize | prim.Identity)
        names = [value.name, value.node.inputs[0].name if converts and value.node else ""]
        for name in filter(None, (_SUFFIX.sub("", name) for name in names)):
            if name not in found or found[name].qtype is None:
                found[name] = _integers(value)
    return found


def _integers(value: Value) -> Value:
    node = value.node
    return node.inputs[0] if node and isinstance(node.op, Dequantize) else value


def _kind(value: Value) -> str:
    """A conversion, such as a layer's own requantize, is known by the op before it."""
    node = value.node
    while node and kind_of(node.op) in ("quantize", "dequantize", "requantize"):
        node = node.inputs[0].node
    return kind_of(node.op) if node else "input"


def _is_clipped(value: Value) -> bool:
    return value.qtype is not None and value.qtype.real_range[0] == 0


def _is_real(value: Value) -> bool:
    return value.qtype is not None or value.dtype.kind == "f"


def _alike(one: Value, other: Value) -> bool:
    return dims.may_match(one.shape, other.shape)

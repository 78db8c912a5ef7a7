"""What a graph's inputs and outputs keep of the file, beyond their dtypes."""

from collections.abc import Mapping

from qnn.frontend.onnx.file.constants import HALF_FLOATS, type_name
from qnn.frontend.onnx.file.protos import GraphProto
from qnn.ir import Graph, Node, QType, Tensor, Value
from qnn.ir.rewrite import rewrite
from qnn.op import prim


def half_ports(source: GraphProto) -> dict[str, str]:
    """The inputs and outputs that are 16-bit floats in the file, with the name of each's type."""
    ports = {x.name: x.type.tensor_type.elem_type for x in (*source.input, *source.output)}
    return {name: type_name(code) for name, code in ports.items() if code in HALF_FLOATS}


def with_typed_inputs(graph: Graph) -> Graph:
    """Give an integer input the scale and zero point under which all its readers take it.

    ONNX states them on those operators, and a caller needs them to quantize its data.
    """
    short = [x for x in graph.inputs if x.dtype.kind in "iu" and x.dtype.itemsize <= 2]
    users = graph.users() if short else {}
    typed = {
        x: Value(Tensor(x.shape, qtype), x.name)
        for x in short
        if (qtype := _read_as(x, users, graph.results))
    }

    def drop_retype(node: Node, operands: tuple[Value, ...]) -> Value | None:
        is_idle = isinstance(node.op, prim.Identity) and operands[0].qtype == node.op.qtype
        return operands[0] if is_idle and node.inputs[0].qtype != operands[0].qtype else None

    return rewrite(graph, drop_retype, typed) if typed else graph


def _read_as(
    x: Value, users: Mapping[Value, list[Node]], results: tuple[Value, ...]
) -> QType | None:
    found: set[QType | None] = set()
    pending = [x]
    while pending:
        if (value := pending.pop()) in results:
            return None
        for node in users[value]:
            if isinstance(node.op, prim.Reshape | prim.Transpose):
                pending += node.outputs
            else:
                found.add(node.op.qtype if isinstance(node.op, prim.Identity) else None)
    qtype = found.pop() if len(found) == 1 else None
    return qtype if qtype and not qtype.channels and qtype.bits >= 8 else None

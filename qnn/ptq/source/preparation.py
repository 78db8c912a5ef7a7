"""What is done to a float graph before it is profiled or quantized. Its meaning stays the same."""

import attrs

from qnn.errors import InputError
from qnn.ir import Dim, Graph, Node, Op, Value
from qnn.ir.graph import require_graph
from qnn.ir.rewrite import rewrite
from qnn.op import prim
from qnn.ptq.source.hybrids import without_hybrids
from qnn.ptq.source.naming import REARRANGING, name_tensors
from qnn.transform.canonicalization import constant_value
from qnn.transform.layer_folding import fold_into_layers
from qnn.transform.simplification import shared_const


def prepare(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Fold constants and batch norms, and name every tensor as `name_tensors` does."""
    require_graph("graph", graph)
    graph = without_hybrids(graph)
    is_float = any(node.op.name.startswith("nn.") for node in graph.nodes)
    if not is_float and any(value.qtype for value in graph.values()):
        raise InputError("the model is quantized already: it has no float op")
    return name_tensors(fold_into_layers(fold_constants(graph)))


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends on constants alone. Rearranged weights keep their name."""

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        op, known = node.op, all(operand.data is not None for operand in operands)
        if not known or len(node.outputs) > 1 or isinstance(op, prim.Scan):
            return None
        if node.outputs[0] in graph.results or _is_open(attrs.astuple(op, recurse=False)):  # type: ignore[arg-type]
            return None
        data = constant_value(op(*operands))
        if data is None:
            return None
        name = node.name or _inherited_name(op, operands)
        return Value(node.outputs[0].type, name, data=shared_const(data).data)

    return rewrite(graph, rule)


def _inherited_name(op: Op, operands: tuple[Value, ...]) -> str:
    name = operands[0].name if operands else ""
    if name and isinstance(op, prim.Slice):
        return f"{name}[{op.starts[0]}:{op.starts[0] + op.sizes[0]}]"
    return name if isinstance(op, REARRANGING) else ""


def _is_open(attr: object) -> bool:
    return isinstance(attr, Dim) or (isinstance(attr, tuple) and any(map(_is_open, attr)))

"""Finds what a graph of primitives takes from outside qnn."""

from qnn import plugins
from qnn.codegen.program import Import
from qnn.errors import GraphError, UnsupportedError
from qnn.ir import Graph
from qnn.ir.graph import all_nodes
from qnn.op import prim


def refuse_unknown_primitives(graph: Graph) -> None:
    """Even a subclass of a known primitive may mean something else."""
    for node in all_nodes(graph):
        if not plugins.is_built_in(type(node.op)):
            raise UnsupportedError(
                f"{node.label} is a primitive that the code generator does not know; "
                "make it a qnn.Op, with a lowering or an external kernel"
            )


def imports_of(graph: Graph) -> tuple[Import, ...]:
    """The C functions that the graph calls."""
    found: dict[str, Import] = {}
    for node in all_nodes(graph):
        if isinstance(op := node.op, prim.Call):
            operands = tuple(zip((x.dtype for x in node.inputs), op.by_value, strict=True))
            new = Import(op.function, operands, tuple(y.dtype for y in node.outputs))
            old = found.setdefault(op.function.name, new)
            if (old.operands, old.results) != (new.operands, new.results):
                raise GraphError(f"the C function {op.function} is called with two sets of types")
            if old.function.source != new.function.source:
                raise GraphError(f"two different C functions are named {op.function}")
    return tuple(found.values())

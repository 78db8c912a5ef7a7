"""Lowers every op to primitives, through the registered rules."""

from qnn import interpreter
from qnn.dtypes import Array
from qnn.ir import Graph, Value, retype
from qnn.ir.graph import nodes_behind, sizes_used
from qnn.ir.rewrite import rewrite
from qnn.rewrite.driver import Options, Pass
from qnn.rewrite.lowering import Lowerer, lower
from qnn.rewrite.outcome import Trace


def canonicalize(graph: Graph, *, target: str | None = None, trace: Trace | None = None) -> Graph:
    """Return a graph with only `prim.` ops. `trace` is called with each rule that is tried."""
    return lower(graph, target=target, trace=trace)


def _for_target(graph: Graph, options: Options) -> Graph:
    target = options.target.name if options.target else None
    lowerer = Lowerer(target=target, trace=options.trace, is_native=target is not None)
    return rewrite(graph, lowerer.visit)


CANONICALIZE = Pass("canonicalize", function=_for_target)


def constant_value(value: Value) -> Array | None:
    """Compute `value` now, if it depends on constants alone."""
    if value.data is not None:
        return value.data
    nodes = nodes_behind([value])
    operands = [operand for node in nodes for operand in node.inputs]
    if not nodes or any(each.node is None and each.data is None for each in operands):
        return None
    if any(map(sizes_used, nodes)):
        return None
    return interpreter.run(lower(Graph([], [retype(value, None).named("value")])), [])[0]

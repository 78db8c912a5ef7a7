"""Holds a graph to `qnn.limits`."""

import math

from qnn.ir.graph import Graph, bodies
from qnn.ir.node import Value
from qnn.resources import limits

#: Small tensors are not worth reading the limit for.
_ALWAYS_ALLOWED = 2**20
#: Past this many, as in a wide concatenation, each operand costs as much to compile as a node.
_FREE_OPERANDS = 32


def check_limits(graph: Graph) -> None:
    """Refuse a graph with too many nodes or levels, or with a tensor that is too large."""
    nodes = 0
    pending = [(graph, 0)]
    while pending:
        graph, depth = pending.pop()
        nodes += sum(max(1, len(node.inputs) - _FREE_OPERANDS) for node in graph.nodes)
        limits.check("nodes", nodes, "the graph")
        limits.check("nesting", depth, "the graph")
        values = list(graph.values())
        highest, largest = max(values, key=lambda value: value.rank), max(values, key=_bytes)
        limits.check("rank", highest.rank, f"the tensor {highest}")
        limits.check("arena_bytes", _bytes(largest), f"the tensor {largest}")
        pending.extend((body, depth + 1) for node in graph.nodes for body in bodies(node.op))


def check_elements(value: Value) -> None:
    """Refuse a tensor that a lowering or constant folding made, even at a byte an element."""
    if (count := _bytes(value) // value.dtype.itemsize) > _ALWAYS_ALLOWED:
        limits.check("arena_bytes", count, f"the tensor {value}")


def _bytes(value: Value) -> int:
    """Open and empty axes count as 1, so that neither hides a huge axis beside it."""
    sizes = (size for size in value.shape if isinstance(size, int) and size)
    return math.prod(sizes) * value.dtype.itemsize

"""Runs a graph of primitives in NumPy. Native code must give the same results."""

from collections.abc import Sequence

import numpy as np

from qnn.dtypes import Array
from qnn.errors import InputError, UnsupportedError
from qnn.ir import Graph, Node, Value, dims
from qnn.ir.measure import check_elements
from qnn.op import prim


def evaluate(node: Node, operands: Sequence[Array]) -> list[Array]:
    """Return the results of one primitive node."""
    for value in node.outputs:
        check_elements(value)
    if isinstance(node.op, prim.Scan):
        return _scan(node.op, operands)
    if not isinstance(node.op, prim.Primitive):
        raise UnsupportedError(f"{node.label} is not a primitive; canonicalize the graph first")
    if isinstance(node.op, prim.Conv | prim.MatMul | prim.Reduce):
        # The order in which NumPy adds floats follows their layout in memory.
        operands = [np.asarray(operand, order="C") for operand in operands]
    try:
        with np.errstate(all="ignore"):
            return [node.op.evaluate(*operands)]
    except InputError as error:
        raise InputError(f"{node.label}: {error}") from None


def run(graph: Graph, sources: Sequence[Array]) -> list[Array]:
    """Map `graph.sources` (inputs, then state) to `graph.results` (outputs, then next state)."""
    arrays: dict[Value, Array] = dict(zip(graph.sources, sources, strict=True))
    last_reader = {value: node for node in graph.nodes for value in node.inputs}
    kept = set(graph.results)

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        results = evaluate(node, [read(value) for value in node.inputs])
        arrays.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_reader[value] is node and value not in kept:
                arrays.pop(value, None)
    return [read(value) for value in graph.results]


def _scan(op: prim.Scan, operands: Sequence[Array]) -> list[Array]:
    (length,) = dims.static([op.length])
    carries = list(operands[: op.carries])
    sequences = operands[op.carries : op.carries + op.sequences]
    invariants = operands[op.carries + op.sequences :]
    stacks = [
        np.empty((length, *dims.static(value.shape)), value.dtype)
        for value in op.body.outputs[op.carries :]
    ]
    for step in reversed(range(length)) if op.reverse else range(length):
        entries = [sequence[step, ...] for sequence in sequences]
        results = run(op.body, [*carries, *entries, *invariants])
        carries = results[: op.carries]
        for stack, result in zip(stacks, results[op.carries :], strict=True):
            stack[step] = result
    return [*carries, *stacks]

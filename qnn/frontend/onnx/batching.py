"""Proves that a graph that was written for a batch of 1 treats each entry of a batch alone."""

import attrs

from qnn.errors import UnsupportedError
from qnn.frontend.onnx.file.inputs import BATCH
from qnn.ir import Graph, Node, Value
from qnn.op import nn, prim
from qnn.transform.canonicalization import canonicalize


def check_independent(graph: Graph) -> None:
    """Refuse unless `BATCH` stays the first axis, and no primitive works along it."""
    for node in graph.nodes:
        if isinstance(node.op, nn.Assume) and _mentions_batch(node.op.condition):
            raise UnsupportedError(f"what {node.name!r} does depends on the size of the batch")
    lowered = canonicalize(graph)
    for node in lowered.nodes:
        touched = any(_mentions_batch(value.shape) for value in (*node.inputs, *node.outputs))
        if (touched or _mentions_batch(attrs.astuple(node.op))) and not _keeps_apart(node):  # type: ignore[arg-type]
            raise UnsupportedError(f"{node.label} does not keep the entries of a batch apart")
    for value in lowered.outputs:
        if not _is_batched(value):
            raise UnsupportedError(f"the output {value.name!r} does not have the batch first")


def _mentions_batch(sizes: object) -> bool:
    return str(BATCH) in str(sizes)


def _is_batched(value: Value) -> bool:
    return value.shape[:1] == (BATCH,) and not _mentions_batch(value.shape[1:])


def _keeps_apart(node: Node) -> bool:
    op, result = node.op, node.outputs[0]
    batched = [value for value in node.inputs if _mentions_batch(value.shape)]
    if isinstance(op, prim.Scan | prim.If | prim.Iota) or not all(
        map(_is_batched, (result, *batched))
    ):
        return False
    if isinstance(op, prim.Slice):
        return op.steps[0] == 1 and op.starts[0] == 0 and not _mentions_batch(op.starts)
    if isinstance(op, prim.Gather):
        return len(batched) == 1 and (op.axis % node.inputs[0].rank > 0) == (
            batched[0] is node.inputs[0]
        )
    if isinstance(op, prim.Conv | prim.Lut):
        return batched == [node.inputs[0]]
    if isinstance(op, prim.Concat):
        return len(batched) == len(node.inputs)
    # A constant must not supply one row for each entry.
    others = [value for value in node.inputs if value not in batched and value.rank == result.rank]
    if isinstance(op, prim.MatMul) and result.rank == 2:
        return node.inputs[1] not in batched
    return all(value.shape[0] == 1 for value in others)

"""Splits float ops into their components, each named "<op's tensor>/<role>".

An op decomposes if its lowering names some float values, as in `total.named("matmul")`. So an op
from a plug-in takes part by naming its own.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

import attrs

from qnn.ir import Graph, Node, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.ir.node import next_serial
from qnn.ir.rewrite import replay, rewrite
from qnn.op import nn, prim
from qnn.op.builder import Builder, Declined
from qnn.op.nn.layers.linear import Convolution
from qnn.op.nn.layers.recurrent import Recurrent
from qnn.ptq.source.naming import is_activation, kind_of, name_tensors, tensor_keys
from qnn.ptq.source.preparation import FOLD_CONSTANTS
from qnn.rewrite.lowering import Lowerer


@attrs.frozen
class Recurrence(prim.Scan):
    """The loop that a recurrent layer decomposed into. It is quantized with what is around it."""

    def over(self, body: Graph) -> prim.Scan:
        return prim.Scan(body, self.length, self.carries, self.sequences, self.reverse)


def with_recurrences(graph: Graph) -> Iterator[Node]:
    """The nodes in execution order, with those of each recurrence before the loop itself."""
    for node in graph.nodes:
        if isinstance(node.op, Recurrence):
            yield from node.op.body.nodes
        yield node


def decompose(graph: Graph, chosen: Callable[[Node], bool], nested: Collection[str]) -> Graph:
    """Split the chosen nodes, and among their components those whose kind is in `nested`."""
    keys = tensor_keys(graph)

    def rule(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.outputs[0] not in keys or not chosen(node):
            return None
        return _split(node, operands, keys[node.outputs[0]], nested)

    return name_tensors(FOLD_CONSTANTS(rewrite(graph, rule)))[0]


def _split(
    node: Node, operands: Sequence[Value], key: str, nested: Collection[str]
) -> Sequence[Value] | None:
    mark = next_serial()
    results = _lowered(node, operands)
    fresh = nodes_behind(results, since=mark)
    parts = [value for each in fresh for value in each.outputs if value not in results]
    named = any(value.name and is_activation(value) for value in parts)
    if not named and not isinstance(node.op, nn.Dense):  # without a bias, a bare matmul
        return None
    for value in parts:
        value.name = f"{key}/{value.name}" if value.name else ""

    def rule(inner: Node, given: tuple[Value, ...]) -> Sequence[Value] | None:
        if isinstance(inner.op, prim.Scan) and isinstance(node.op, Recurrent):
            return _recurrence(inner.op, key, nested).apply(*given)
        if inner.name and kind_of(inner.op) in nested and type(inner.op) is not type(node.op):
            return _split(inner, given, inner.name, nested)
        return None

    memo: dict[Value, Value] = {}
    replay(fresh, memo, rule)
    replaced = [memo.get(value, value) for value in results]
    for value in replaced:
        if value.serial > mark:
            value.name = ""  # to take the name of the op's own result
    return replaced


def _lowered(node: Node, operands: Sequence[Value]) -> tuple[Value, ...]:
    op = node.op
    if isinstance(op, Convolution):
        # One node holds all the groups. They are told apart by their channels.
        x, w, *bias = operands
        if not bias and op.groups == 1:
            return ()
        return (nn.Add()(op(x, w).named("conv"), *bias or [Builder().const(0, x.dtype)]),)
    try:
        outcome = Lowerer().step(node, operands)
    except dims.OpenSizeError:  # the op stays whole, and is compiled for each value of the size
        return ()
    return () if isinstance(outcome, Declined) else outcome[1]


def _recurrence(op: prim.Scan, key: str, nested: Collection[str]) -> Recurrence:
    body = rewrite(op.body)
    for node in body.nodes:
        for value in node.outputs:
            value.name = f"{key}/{value.name}" if value.name else ""
    # Naming comes first, so that no name depends on what else is split.
    body, _ = name_tensors(FOLD_CONSTANTS(body))
    body = decompose(body, lambda node: kind_of(node.op) in nested, nested)
    for value in body.inputs:
        value.name = ""  # a step's inputs are measured where they are made
    return Recurrence(body, op.length, op.carries, op.sequences, op.reverse)

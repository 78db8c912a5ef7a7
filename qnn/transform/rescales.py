"""Rescale fusion: a requantize merges into the op that produces its input. It is lossy."""

from typing import Any

import attrs

from qnn.errors import GraphError
from qnn.ir import Graph, Node, QType, Value, const
from qnn.ir.graph import require_graph
from qnn.ir.rewrite import rebuild
from qnn.op import prim
from qnn.op.builder import qtype_of
from qnn.op.quantized.clipping import confine
from qnn.op.quantized.quantization import Requantize
from qnn.op.rounding import Rounding
from qnn.rewrite.driver import Options, Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pipeline import run


def merge_rescales(graph: Graph) -> Graph:
    """Return `graph` with each requantize merged into its producer, where that is possible.

    A requantize moves up through ops whose input and output share their parameters. One rounding
    takes the place of two, so results may change by a step; what saturated still saturates. The
    requantize of an accumulator is its layer's own last step, and stays.
    """
    require_graph("graph", graph)
    return run([MERGE_RESCALES], graph, lossy=True)


def free_standing_rescales(graph: Graph) -> dict[Node, str]:
    """Each requantize that is no layer's last step, and why it is there."""
    merger = _Merger(MERGE_RESCALES, Options(), graph.nodes, graph.results)
    notes = dict.fromkeys(merger.merged, "merge_rescales would merge it") | merger.obstacles
    return {node: notes[node] for node in graph.nodes if node in notes}


def _is_accumulator(value: Value) -> bool:
    op = value.node.op if value.node else None
    return op is not None and op.free_output and getattr(op, "out", None) is None


class _Merger(Rewriter):
    """Decides, from the outputs back, which values take another type."""

    keeps_types = False

    def analyze(self) -> None:
        self.types: dict[Value, QType] = {}
        self.roundings: dict[Value, Rounding] = {}
        self.merged: set[Node] = set()
        self.obstacles: dict[Node, str] = {}
        for node in reversed(self.nodes):
            if isinstance(node.op, Requantize) and not _is_accumulator(node.inputs[0]):
                self._plan(node, self.types.get(node.outputs[0], node.op.out), node.op.rounding)

    def _plan(self, rescale: Node, wanted: QType, rounding: Rounding) -> None:
        changed = []
        pending = [] if rescale.inputs[0].qtype == wanted else [rescale.inputs[0]]
        while pending:
            value = pending.pop()
            if value.data is None:
                if obstacle := self._obstacle(value, wanted):
                    subject = "its input" if value is rescale.inputs[0] else f"above it, {value}"
                    self.obstacles[rescale] = f"{subject} {obstacle}"
                    return
                changed.append(value)
                if value.node and not value.node.op.free_output:
                    pending += [x for x in set(value.node.inputs) if x.qtype not in (None, wanted)]
        self.merged.add(rescale)
        self.types.update(dict.fromkeys(changed, wanted))
        self.roundings.update(dict.fromkeys(changed, rounding))

    def _obstacle(self, value: Value, wanted: QType) -> str | None:
        """Why `value` cannot have the type `wanted`, if it cannot."""
        node = value.node
        if node is None:
            return "is a graph input"
        if value in self.results:
            return "is a graph output"
        if len(set(self.users[value])) > 1:
            return "has other users"
        if qtype_of(value).channels and value.dtype.itemsize < 4:
            return "saturates differently in each channel"
        op: Any = node.op
        if op.free_output and len(node.outputs) == 1:
            try:
                attrs.evolve(op, out=wanted).infer(*(x.type for x in node.inputs))
            except GraphError as error:
                return f"comes from {op.name}, which cannot give that type: {error}"
            return None
        renames = isinstance(op, prim.Identity) and node.inputs[0].qtype == op.qtype
        if not (op.shares_parameters or renames) or len(node.outputs) > 1:
            return f"comes from {op.name}, whose output parameters are fixed"
        if wanted.channels:
            return f"comes from {op.name}, through which per-axis parameters do not move"
        if isinstance(op, prim.Pad) and (node.inputs[1].data is None or qtype_of(value).channels):
            return f"comes from {op.name}, whose border has no single real value"
        return None

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        old, op = node.outputs[0], node.op
        results = self.fire(node, operands)
        if old not in self.types:
            return results or rebuild(node, operands)
        wanted = self.types[old]
        if results:
            (new,) = results
        elif _is_accumulator(old):
            return Requantize(wanted, self.roundings[old]).apply(*rebuild(node, operands))
        elif op.free_output:
            new = attrs.evolve(op, out=wanted)(*operands)  # type: ignore[misc]
        else:
            new = _moved(node, operands, wanted)
            if not hasattr(op, "out"):
                return (new,)
        return (confine(new, *qtype_of(old).real_range),)


MERGE_RESCALES = Pass("merge_rescales", _Merger)


@MERGE_RESCALES.rule(Requantize, exact=False)
def merge_into_producer(b: _Merger, op: Requantize, x: Value) -> Answer:
    old = b.node.outputs[0]
    if b.node not in b.merged:
        return b.decline(b.obstacles.get(b.node, "it is its layer's last step"))
    new = _converted(x, b.types.get(old, op.out))
    if b.node.inputs[0] in b.types and old.name:
        new.name = old.name
    return new


def _converted(value: Value, wanted: QType) -> Value:
    """`value`, which has the type already unless it is a constant."""
    if value.data is None or value.qtype in (None, wanted):
        return value
    return const(wanted.from_real(qtype_of(value).to_real(value.data)), wanted, name=value.name)


def _moved(node: Node, operands: tuple[Value, ...], wanted: QType) -> Value:
    """Apply an op that shares its parameters to operands of the type `wanted`."""
    op: Any = node.op
    if isinstance(op, prim.Identity):
        return prim.Identity(wanted)(*operands)
    converted = [_converted(operand, wanted) for operand in operands]
    if isinstance(op, prim.Pad) and (fill := operands[1].data) is not None:
        converted[1] = const(wanted.from_real(qtype_of(node.outputs[0]).to_real(fill)))
    result: Value = (attrs.evolve(op, out=wanted) if hasattr(op, "out") else op)(*converted)
    return result

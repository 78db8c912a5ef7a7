"""Lowers every op to primitives, through the registered rules."""

from collections.abc import Callable

import attrs

from qnn import interpreter
from qnn.dtypes import Array
from qnn.errors import GraphError, UnsupportedError
from qnn.ir import Graph, Node, Value, dims, retype
from qnn.ir.graph import nodes_behind, require_graph
from qnn.ir.measure import check_elements
from qnn.ir.node import next_serial
from qnn.ir.rewrite import as_tuple, replay, rewrite
from qnn.op import prim
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import Lowering, rules_for

_MAX_NESTING = 40


@attrs.frozen
class Attempt:
    """One line of a trace: a rule fired on a node, or declined for a reason."""

    node: str
    rule: str
    declined: str | None = None

    def __str__(self) -> str:
        outcome = "fired" if self.declined is None else f"declined: {self.declined}"
        return f"{self.node}: {self.rule} {outcome}"


Trace = Callable[[Attempt], object]


def canonicalize(graph: Graph, *, target: str | None = None, trace: Trace | None = None) -> Graph:
    """Return a graph with only `prim.` ops. `trace` is called with each rule that is tried."""
    require_graph("graph", graph)
    return rewrite(graph, _Lowerer(target, trace).lower)


def constant_value(value: Value) -> Array | None:
    """Compute `value` now, if it depends on constants alone."""
    if value.data is not None:
        return value.data
    nodes = nodes_behind([value])
    operands = [operand for node in nodes for operand in node.inputs]
    if not nodes or any(each.node is None and each.data is None for each in operands):
        return None
    return interpreter.run(canonicalize(Graph([], [retype(value, None)])), [])[0]


@attrs.define
class _Lowerer:
    target: str | None
    trace: Trace | None
    #: The rules whose output is being lowered. They sit out, so that a rule may emit its own op.
    active: list[Lowering] = attrs.Factory(list)

    def lower(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | None:
        op = node.op
        if isinstance(op, prim.Scan):
            return attrs.evolve(op, body=rewrite(op.body, self.lower)).apply(*operands)
        if isinstance(op, prim.Primitive):
            return None
        reasons = []
        rules = rules_for(op, self.target)
        for rule in sorted(rules, key=lambda rule: rule in self.active):
            mark = next_serial()
            answer = rule.function(Builder(self.target), op, *operands)
            reason = answer.reason if isinstance(answer, Declined) else None
            if self.trace:
                self.trace(Attempt(node.label, rule.name, reason))
            if reason is None:
                return self._finish(rule, _checked(node, rule, answer), mark)
            reasons.append(f"{rule.name} declined: {reason}")
        why = "; ".join(reasons) or "none is registered"
        raise UnsupportedError(f"no lowering applies to {node.label}: {why}")

    def _finish(self, rule: Lowering, results: tuple[Value, ...], mark: int) -> tuple[Value, ...]:
        """Lower whatever the rule emitted that is not yet primitive."""
        fresh = nodes_behind(results, since=mark)
        for node in fresh:
            check_elements(node.outputs[0])
        if all(isinstance(n.op, prim.Primitive) and not isinstance(n.op, prim.Scan) for n in fresh):
            return results
        if len(self.active) > _MAX_NESTING:
            raise GraphError(f"the lowering {rule.name} keeps emitting ops that lead back to it")
        memo: dict[Value, Value] = {}
        self.active.append(rule)
        replay(fresh, memo, self.lower)
        self.active.pop()
        return tuple(memo.get(value, value) for value in results)


def _checked(node: Node, rule: Lowering, answer: object) -> tuple[Value, ...]:
    """The rule's results, under the QTypes that the node's users expect."""
    results = as_tuple(answer) if isinstance(answer, Value | tuple | list) else ()
    fits = len(results) == len(node.outputs) and all(
        isinstance(new, Value)
        and (new.dtype, new.rank) == (old.dtype, old.rank)
        and all(map(dims.may_equal, new.shape, old.shape))
        for old, new in zip(node.outputs, results, strict=True)
    )
    if not fits:
        expected = ", ".join(str(value.type) for value in node.outputs)
        raise GraphError(f"{node.op.name}: {rule.name} returned {answer}; expected {expected}")
    return tuple(
        new if new.qtype == old.qtype else retype(new, old.qtype)
        for old, new in zip(node.outputs, results, strict=True)
    )

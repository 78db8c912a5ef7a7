"""The one driver of lowerings, for canonicalization, export and profiling."""

from collections.abc import Callable, Sequence

import attrs

from qnn.errors import GraphError, UnsupportedError
from qnn.ir import Graph, Node, Value
from qnn.ir.graph import bodies, nodes_behind, require_graph
from qnn.ir.measure import check_elements
from qnn.ir.node import next_serial
from qnn.ir.rewrite import map_bodies, replay, rewrite
from qnn.op import prim
from qnn.op.builder import Builder, Declined
from qnn.op.external import kernels_for
from qnn.op.lowering import Lowering, rules_for
from qnn.rewrite.outcome import Attempt, Trace, checked, retyped

_MAX_NESTING = 40


def is_primitive(node: Node) -> bool:
    return isinstance(node.op, prim.Primitive)


def lower(
    graph: Graph,
    *,
    until: Callable[[Node], bool] = is_primitive,
    target: str | None = None,
    trace: Trace | None = None,
) -> Graph:
    """Lower each node, in bodies too, until it is a primitive or `until` accepts it."""
    require_graph("graph", graph)
    return rewrite(graph, Lowerer(until, target, trace).visit)


@attrs.define
class Lowerer:
    until: Callable[[Node], bool] = is_primitive
    target: str | None = None
    trace: Trace | None = None
    #: Native code is being made, so external kernels are offered each op first.
    is_native: bool = False
    #: The rules whose output is being lowered. They sit out, so that a rule may emit its own op.
    active: list[Lowering] = attrs.Factory(list)

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if not self.stays(node):
            return self.expand(node, operands)
        if not bodies(node.op):
            return None
        return map_bodies(node.op, lambda body: rewrite(body, self.visit)).apply(*operands)

    def stays(self, node: Node) -> bool:
        return is_primitive(node) or self.until(node)

    def step(
        self,
        node: Node,
        operands: Sequence[Value],
        rules: Sequence[Lowering] | None = None,
        builder: Builder | None = None,
    ) -> tuple[Lowering, tuple[Value, ...]] | Declined:
        """The first of the node's rules that applies, and its checked results."""
        reasons = []
        if rules is None:
            kernels = kernels_for(node.op, self.target) if self.is_native else []
            rules = [*kernels, *rules_for(node.op, self.target)]
        builder = builder or Builder(self.target, is_native=self.is_native)
        for rule in sorted(rules, key=lambda rule: rule in self.active):
            answer = rule.function(builder, node.op, *operands)
            reason = answer.reason if isinstance(answer, Declined) else None
            if self.trace:
                self.trace(Attempt(node.label, rule.name, reason))
            if reason is None:
                return rule, checked(node, rule.name, answer)
            reasons.append(f"{rule.name} declined: {reason}")
        return Declined("; ".join(reasons) or "none is registered")

    def expand(self, node: Node, operands: Sequence[Value]) -> tuple[Value, ...]:
        """Lower a node, and then whatever its rule emitted."""
        mark = next_serial()
        outcome = self.step(node, operands)
        if isinstance(outcome, Declined):
            raise self.refusal(node, outcome.reason)
        rule, results = outcome
        if len(self.active) > _MAX_NESTING:
            raise GraphError(f"the lowering {rule.name} keeps emitting ops that lead back to it")
        self.active.append(rule)
        results = self.resume(node, results, mark)
        self.active.pop()
        return results

    def resume(self, node: Node, results: tuple[Value, ...], mark: int) -> tuple[Value, ...]:
        """Visit the nodes that were made since `mark` to take the place of `node`."""
        results = retyped(node, results)
        fresh = nodes_behind(results, since=mark)
        for each in fresh:
            check_elements(each.outputs[0])
            # An index that is out of range is reported under this name.
            can_fail = isinstance(each.op, prim.Gather | prim.Scatter)
            if can_fail and each.outputs[0] not in results and node.name and not each.name:
                each.outputs[0].name = f"{node.name}/{each.op.name.removeprefix('prim.')}"
        if all(self.stays(each) and not bodies(each.op) for each in fresh):
            return results
        memo: dict[Value, Value] = {}
        replay(fresh, memo, self.visit)
        return tuple(memo.get(value, value) for value in results)

    def refusal(self, node: Node, reasons: str) -> UnsupportedError:
        return UnsupportedError(f"no lowering applies to {node.label}: {reasons}")

"""The one driver of rewrite rules. It owns use counts, bodies, names and the trace.

A pass is one sweep from the inputs to the outputs. A pattern is matched against the graph as it
has been rewritten so far, so a chain collapses as the sweep goes, in time linear in its length.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import attrs

from qnn.errors import GraphError
from qnn.ir import Graph, Node, Op, Value
from qnn.ir.graph import bodies
from qnn.ir.rewrite import as_tuple, map_bodies, rebuild, rewrite
from qnn.op.builder import Builder, Declined
from qnn.rewrite.outcome import Attempt, Trace, checked, misfit, retyped
from qnn.rewrite.pattern import ONCE, Captures, Kind, Pattern, op_classes
from qnn.target import Target

Function = TypeVar("Function", bound=Callable[..., Any])

#: Every pass, by name.
PASSES: dict[str, Pass] = {}


@attrs.frozen
class Options:
    """What a run of passes is asked for."""

    target: Target | None = None
    #: Apply the rules that are not exact, too.
    lossy: bool = False
    trace: Trace | None = None


@attrs.frozen(eq=False)
class Rule:
    """`function(b, op, **captures)`, or without a pattern `function(b, op, *operands)`."""

    function: Callable[..., Any]
    roots: tuple[type[Op], ...]
    pattern: Pattern | None
    exact: bool
    #: The captures that the function takes.
    parameters: tuple[str, ...] = ()

    @staticmethod
    def of(function: Callable[..., Any], pattern: Pattern | Kind, exact: bool) -> Rule:
        if not isinstance(pattern, Pattern):
            return Rule(function, op_classes(pattern), None, exact)
        if not pattern.roots:
            raise GraphError("rule: the outermost pattern must match an op")
        parameters = list(inspect.signature(function).parameters.values())[2:]
        for each in parameters:
            if each.name not in pattern.names:
                raise GraphError(f"rule: the pattern does not capture the parameter {each.name!r}")
        return Rule(function, pattern.roots, pattern, exact, tuple(p.name for p in parameters))

    @functools.cached_property
    def name(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"


class Rewriter(Builder):
    """One sweep over one graph, and the `b` that its rules are handed.

    A pass whose rules share an analysis keeps it in a subclass.
    """

    #: Every node changes, so the sweep runs even where no pattern matches.
    visits_all: ClassVar[bool] = False
    #: Otherwise the pass changes types on purpose, and results are not held to the old ones.
    keeps_types: ClassVar[bool] = True

    #: The node that is being replaced, as it stands in the old graph.
    node: Node

    def __init__(
        self, stage: Pass, options: Options, nodes: Sequence[Node], results: Sequence[Value]
    ) -> None:
        super().__init__(options.target.name if options.target else None)
        self.stage, self.options, self.nodes, self.results = stage, options, nodes, set(results)
        self._uses: _UseCounts | None = None
        self.analyze()

    def analyze(self) -> None:
        """Look at the old graph, before the sweep."""

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        """The nodes of the old graph that read each of its values, once per operand."""
        users = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def sole_user(self, old: Value) -> Node | None:
        """The one node that reads a value of the old graph, which is no result either."""
        users = self.users[old]
        return users[0] if len(users) == 1 and old not in self.results else None

    def use_count(self, new: Value) -> int:
        """How often a value of the new graph is read. Only for a pass with a `once` pattern."""
        assert self._uses is not None
        return self._uses.counts[new]

    def run(self, graph: Graph) -> Graph:
        """Return the rewritten graph, or `graph` itself if no rule matches anywhere."""
        if not (self.visits_all or any(map(self._may_change, self.nodes))):
            return graph
        if self.stage.counts_uses:
            self._uses = _UseCounts(graph)
        return rewrite(graph, self.step)

    def step(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        """What becomes of a node of the old graph, given what became of its operands."""
        op = map_bodies(node.op, lambda body: self.stage.sweep(body, self.options))
        if op is node.op:
            results = self.visit(node, operands)
        else:
            # The rules see the node with its bodies as they have become.
            node, kept = copy.copy(node), op.apply(*operands)
            node.op = op
            results = self.fire(node, operands, kept[0]) or kept
        if self._uses is not None:
            self._uses.replace(node, operands, results)
        return results

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        kept = rebuild(node, operands)
        return self.fire(node, operands, kept[0]) or kept

    def fire(
        self, node: Node, operands: tuple[Value, ...], kept: Value | None = None
    ) -> tuple[Value, ...] | None:
        """The results of the first rule that matches and does not decline.

        Patterns are matched against `kept`: the first result of the node's op on these operands.
        """
        for rule in self.stage.rules_for(type(node.op)):
            if rule.pattern is None:
                if results := self._attempt(rule, node, operands, {}):
                    return results
            elif kept is not None:
                for captures in rule.pattern.bind(kept, {}):
                    if results := self._attempt(rule, node, (), captures):
                        return results
        return None

    def _may_change(self, node: Node) -> bool:
        return bool(bodies(node.op)) or any(
            rule.pattern is None or rule.pattern.find(node.outputs[0]) is not None
            for rule in self.stage.rules_for(type(node.op))
        )

    def _attempt(
        self, rule: Rule, node: Node, operands: tuple[Value, ...], captures: Captures
    ) -> tuple[Value, ...] | None:
        uses = self._uses
        shared = [value for value in captures.get(ONCE, ()) if uses and uses.counts[value] > 1]
        if shared:
            answer: Any = Declined(f"{shared[0]} has other users")
        elif not (rule.exact or self.options.lossy):
            answer = Declined("it is lossy, and only exact rules were asked for")
        else:
            self.node = node
            taken = {name: captures[name] for name in rule.parameters if name in captures}
            answer = rule.function(self, node.op, *operands, **taken)
        reason = answer.reason if isinstance(answer, Declined) else None
        if self.options.trace:
            self.options.trace(Attempt(node.label, rule.name, reason, self.stage.name))
        if reason is not None:
            return None
        alike = isinstance(answer, Value) and [answer.type] == [x.type for x in node.outputs]
        if alike or not self.keeps_types:
            return as_tuple(answer)
        results = checked(node, rule.name, answer)
        pairs = zip(node.outputs, results, strict=True)
        if any(old.qtype and new.qtype not in (None, old.qtype) for old, new in pairs):
            raise misfit(node, rule.name, answer)
        return retyped(node, results)


class _UseCounts:
    """How often each value of the new graph is read, or will be by nodes still to be visited."""

    def __init__(self, graph: Graph) -> None:
        self.old = Counter(value for node in graph.nodes for value in node.inputs)
        self.old.update(graph.results)
        self.counts = Counter({value: n for value, n in self.old.items() if value.node is None})
        self.of_nodes: Counter[Node] = Counter()

    def replace(self, node: Node, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """The results inherit the node's readers, and the node lets go of its operands."""
        pending = [(value, -1) for value in operands]
        pending += zip(results, [self.old[value] for value in node.outputs], strict=True)
        while pending:
            value, change = pending.pop()
            self.counts[value] += change
            if value.node is not None:
                before = self.of_nodes[value.node]
                self.of_nodes[value.node] = after = before + change
                if bool(before) != bool(after):
                    pending += [(each, 1 if after else -1) for each in value.node.inputs]


class Pass:
    """A named step of a pipeline: rules and the rewriter that sweeps with them, or a function.

    Either way, it is applied to the bodies of a graph's nodes too.
    """

    def __init__(
        self,
        name: str,
        rewriter: type[Rewriter] = Rewriter,
        *,
        function: Callable[[Graph, Options], Graph] | None = None,
        then: Sequence[Pass] = (),
        is_open: bool = False,
    ) -> None:
        self.name, self.rewriter, self.function = name, rewriter, function
        #: The passes that tidy up after it, if it changes the graph.
        self.then = then
        #: Plug-ins may add rules to it.
        self.is_open = is_open
        self.set_rules(())
        PASSES[name] = self

    def set_rules(self, rules: Sequence[Rule]) -> None:
        self.rules = tuple(rules)
        self.counts_uses = any(rule.pattern and ONCE in rule.pattern.names for rule in rules)
        self._by_op: dict[type[Op], list[Rule]] = {}

    def rules_for(self, op: type[Op]) -> list[Rule]:
        if op not in self._by_op:
            self._by_op[op] = [rule for rule in self.rules if issubclass(op, rule.roots)]
        return self._by_op[op]

    def rule(
        self, pattern: Pattern | Kind, *, exact: bool = True
    ) -> Callable[[Function], Function]:
        """Add a built-in rule. These are tried in the order in which they are written."""

        def register(function: Function) -> Function:
            self.set_rules((*self.rules, Rule.of(function, pattern, exact)))
            return function

        return register

    def __call__(self, graph: Graph, options: Options | None = None) -> Graph:
        options = options or Options()
        result = self.sweep(graph, options)
        for each in () if result is graph else self.then:
            result = each(result, options)
        return result

    def sweep(self, graph: Graph, options: Options) -> Graph:
        if self.function:
            if any(bodies(node.op) for node in graph.nodes):
                graph = Rewriter(self, options, graph.nodes, graph.results).run(graph)
            return self.function(graph, options)
        if not (self.rules or self.rewriter.visits_all):
            return graph
        return self.rewriter(self, options, graph.nodes, graph.results).run(graph)

"""Pipelines, which are lists of passes, and the way in for a plug-in's rules."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from qnn import plugins
from qnn.errors import GraphError
from qnn.ir import Graph
from qnn.ir.graph import require_graph
from qnn.rewrite.driver import PASSES, Function, Options, Pass, Rule
from qnn.rewrite.outcome import Trace
from qnn.rewrite.pattern import Kind, Pattern
from qnn.target import Target, find_target

_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def rule(
    pattern: Pattern | Kind, *, exact: bool, stage: str = "optimize"
) -> Callable[[Function], Function]:
    """Add `function(b, op, **captures)` to the pass named `stage`, ahead of its other rules.

    It returns what replaces the matched node's results, or `b.decline(reason)`. Given an op class
    or name in place of a pattern, it takes the operands, as a lowering does. A rule is `exact` if
    it changes no integer, and floats only by their rounding.
    """
    chosen = _open_pass(stage)
    if not isinstance(exact, bool):
        raise GraphError(f"rule: exact is {exact!r}; expected True or False")

    def register(function: Function) -> Function:
        added = Rule.of(function, pattern, exact)
        chosen.set_rules((added, *chosen.rules))
        for root in added.roots:
            plugins.declare(root, function)
        return function

    return register


def remove_rule(function: Callable[..., Any]) -> None:
    """Undo every registration of a rule."""
    for each in PASSES.values():
        each.set_rules([rule for rule in each.rules if rule.function is not function])
    plugins.withdraw(function)


def apply(
    graph: Graph,
    stage: str = "optimize",
    *,
    lossy: bool = False,
    target: str | None = None,
    trace: Trace | None = None,
) -> Graph:
    """Run the pass named `stage`, with its lossy rules too if asked."""
    require_graph("graph", graph)
    with tracing(trace):
        found = None if target is None else find_target(target)
        return run([_open_pass(stage)], graph, found, lossy=lossy)


def stages(
    pipeline: Sequence[Pass], graph: Graph, target: Target | None = None, *, lossy: bool = False
) -> Iterator[tuple[str, Graph]]:
    """Run the passes, yielding each one's name and result."""
    plugins.load()
    options = Options(target, lossy, _trace.get())
    for each in pipeline:
        graph = each(graph, options)
        yield each.name, graph


def run(
    pipeline: Sequence[Pass], graph: Graph, target: Target | None = None, *, lossy: bool = False
) -> Graph:
    for _, graph in stages(pipeline, graph, target, lossy=lossy):  # noqa: B007, B020
        pass
    return graph


@contextlib.contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Tell `trace` of each rule that a pipeline tries meanwhile."""
    token = _trace.set(trace)
    try:
        yield
    finally:
        _trace.reset(token)


def _open_pass(name: str) -> Pass:
    names = sorted(name for name, each in PASSES.items() if each.is_open)
    if name not in names:
        raise GraphError(f"the stage {name!r} takes no rules; expected one of {', '.join(names)}")
    return PASSES[name]

"""Rebuilds a graph once, node by node. The drivers in `qnn.rewrite` stand on this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from qnn.errors import GraphError
from qnn.ir.dims import Dim, Formula, Size, Substitution
from qnn.ir.graph import Graph, body_fields
from qnn.ir.node import Node, Op, Value, next_serial, retype

Results: TypeAlias = Value | Sequence[Value]
#: Takes an old node and its new operands. Returns its replacement, or None to keep the op.
Rule: TypeAlias = Callable[[Node, tuple[Value, ...]], Results | None]


def as_tuple(results: Results) -> tuple[Value, ...]:
    return (results,) if isinstance(results, Value) else tuple(results)


def rebuild(node: Node, operands: Sequence[Value]) -> tuple[Value, ...]:
    """Apply the node's op to other operands."""
    for old, new in zip(node.inputs, operands, strict=True):
        if old.type is not new.type:
            return node.op.apply(*operands)
    return Node(node.op, operands, [value.type for value in node.outputs]).outputs


def map_bodies(op: Op, change: Callable[[Graph], Graph]) -> Op:
    """The op with `change` applied to each of its bodies, or the op itself if none changes."""
    if not body_fields(type(op)):
        return op

    def changed(attr: object) -> object:
        if type(attr) is tuple:
            return tuple(map(changed, attr))
        return change(attr) if isinstance(attr, Graph) else attr

    changes: dict[Any, object] = {}
    for field in body_fields(type(op)):
        old = getattr(op, field.name)
        if (new := changed(old)) is not old and new != old:
            changes[field.alias] = new
    return attrs.evolve(op, **changes) if changes else op  # type: ignore[misc]


def with_sizes(op: Op, sizes: Mapping[str, Size] | Substitution) -> Op:
    """The op with these open sizes replaced in its attrs, though not in its bodies."""
    substitution = sizes if isinstance(sizes, Substitution) else Substitution(sizes)

    def changed(attr: object) -> object:
        if isinstance(attr, Dim | Formula):
            return substitution.real(attr)
        return tuple(map(changed, attr)) if type(attr) is tuple else attr

    fields = [field for field in attrs.fields(type(op)) if field.init]  # type: ignore[arg-type]
    old = {field.alias: getattr(op, field.name) for field in fields}
    new = {name: changed(attr) for name, attr in old.items() if _is_open(attr)}
    return attrs.evolve(op, **new) if new else op  # type: ignore[misc]


def _is_open(attr: object) -> bool:
    return any(map(_is_open, attr)) if type(attr) is tuple else isinstance(attr, Dim | Formula)


def replay(nodes: Iterable[Node], memo: dict[Value, Value], rule: Rule | None = None) -> None:
    """Rebuild `nodes` through `rule`, recording in `memo` what each value became.

    A replacement that was just made, and has no name, takes the name of the value it replaces.
    """
    for node in nodes:
        operands = tuple([memo.get(value, value) for value in node.inputs])
        mark = next_serial()
        try:
            replacement = rule(node, operands) if rule else None
            results = rebuild(node, operands) if replacement is None else as_tuple(replacement)
        except GraphError as error:
            if not node.name:
                raise
            error.args = (f"at {node.name!r}: {error}",)
            raise
        for old, new in zip(node.outputs, results, strict=True):
            if new.serial > mark and not new.name:
                new.name = old.name
            memo[old] = new


def rewrite(
    graph: Graph,
    rule: Rule | None = None,
    replace: Mapping[Value, Value] | None = None,
    definitions: Sequence[Value] = (),
) -> Graph:
    """Return `graph` with `rule` applied to each node. Outputs keep their names and QTypes.

    `replace` swaps inputs, state or constants for other values beforehand. A rule that makes
    nodes which define sizes adds them to `definitions` as it goes.
    """
    memo = dict(replace or {})
    mark = next_serial()
    replay(graph.nodes, memo, rule)
    results = [memo.get(value, value) for value in graph.results]
    restored: dict[Value, Value] = {}
    for index, old in enumerate(graph.outputs):
        if old not in restored:
            new = results[index]
            lost_qtype = new.qtype is None and old.qtype is not None and new.dtype == old.dtype
            if lost_qtype or (new.serial < mark and new.name != old.name):
                new = retype(new, new.qtype or (old.qtype if lost_qtype else None))
            restored[old] = new.named(old.name)
        results[index] = restored[old]
    sources = [memo.get(value, value) for value in graph.sources]
    return graph.with_results(
        sources, results, [*map(memo.__getitem__, graph.definitions), *definitions]
    )


def inline(
    graph: Graph, operands: Sequence[Value], definitions: list[Value] | None = None
) -> tuple[Value, ...]:
    """Copy the graph's nodes onto `operands`, which stand for its sources; return its results."""
    memo = dict(zip(graph.sources, operands, strict=True))
    replay(graph.nodes, memo)
    if definitions is not None:
        definitions += map(memo.__getitem__, graph.definitions)
    return tuple(memo.get(value, value) for value in graph.results)

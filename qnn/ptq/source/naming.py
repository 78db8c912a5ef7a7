"""Stable names for the tensors of a float graph, op kinds, and the arguments that list them."""

import itertools
from collections.abc import Iterable

from qnn.dtypes import FLOAT32
from qnn.errors import InputError
from qnn.ir import Graph, Node, Op, Value
from qnn.ir.graph import all_nodes, bodies
from qnn.ir.registry import registered_ops
from qnn.ir.rewrite import map_bodies, rewrite
from qnn.op import prim

#: The result of one of these holds the same numbers as its operand, so both are one tensor.
REARRANGING = (prim.Reshape, prim.Transpose, prim.Identity)
#: Ends the name of a tensor whose channels have been rescaled since the source.
EQUALIZED = "/equalized"
_SHORT = 48


def short_name(name: str) -> str:
    """A name that fits a line. TFLite's converter joins those of all the ops that it fused."""
    name = name.partition(";")[0] or name
    while len(name) > _SHORT and "/" in name[1:-1]:
        name = name[name.index("/", 1) + 1 :]
    return name


def kind_of(op: Op | type[Op]) -> str:
    return op.name.partition(".")[2].lower()


def known_kinds(graph: Graph) -> set[str]:
    floats = {kind_of(op) for name, op in registered_ops().items() if name.startswith("nn.")}
    return floats | {kind_of(node.op) for node in graph.nodes}


def as_names(option: str, given: Iterable[str] | None) -> list[str]:
    if isinstance(given, str):
        return [given]
    names = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} is {given!r}; expected a list of strings")
    return names


def as_kinds(option: str, given: Iterable[str] | None, graph: Graph) -> set[str]:
    known, names = known_kinds(graph), as_names(option, given)
    for name in names:
        if name.lower() not in known:
            listed = ", ".join(sorted(known))
            raise InputError(f"{option}: {name!r} is no op kind; the kinds are {listed}")
    return {name.lower() for name in names}


def is_activation(value: Value) -> bool:
    return value.dtype == FLOAT32 and value.data is None


def origins(graph: Graph) -> dict[Value, Value]:
    """For each activation, the value that it was rearranged from, or itself."""
    found = {value: value for value in graph.values() if is_activation(value)}
    for node in graph.nodes:
        if isinstance(node.op, REARRANGING) and node.inputs[0] in found:
            found[node.outputs[0]] = found[node.inputs[0]]
    return found


def tensor_keys(graph: Graph) -> dict[Value, str]:
    """What a profile calls each activation: the first name that its numbers go by."""
    roots = origins(graph)
    names: dict[Value, str] = {}
    for value, root in roots.items():
        if value.name:
            names.setdefault(root, value.name)
    return {value: names[root] for value, root in roots.items() if root in names}


def name_tensors(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """Copy `graph`, giving every tensor a key of its own.

    A nameless tensor is called after the next named one and its own op, as in "block1/conv2d", so
    no key depends on a distant part of the graph. Also return, for each such key, that next name.
    """
    graph = rewrite(graph, replace={x: Value(x.type, x.name) for x in graph.sources})
    owners: dict[Value, str] = {}
    for node in reversed(graph.nodes):
        following = (value.name or owners.get(value) for value in node.outputs)
        owners.update(dict.fromkeys(node.inputs, next(filter(None, following), "state")))
    keys, taken = tensor_keys(graph), {value.name for value in graph.values()}
    seen: set[str] = set()
    invented: dict[str, str] = {}
    for value, root in origins(graph).items():
        if value is not root:
            continue
        if value in keys and (keys[value] not in seen or value in graph.results):
            seen.add(keys[value])
            continue
        owner = keys.get(value) or owners.get(value) or _sibling_name(value)
        stem = name = f"{owner}/{kind_of(value.node.op) if value.node else 'source'}"
        count = 1
        while name in taken:
            name = f"{stem}#{(count := count + 1)}"
        taken.add(name)
        value.name, invented[name] = name, owner
    return graph, invented


def name_bodies(graph: Graph, taken: set[str]) -> Graph:
    """Name the tensors of branches and loops too, each with a key that is not yet `taken`."""
    taken.update(value.name for value in graph.values())

    def named(body: Graph) -> Graph:
        body, _ = name_tensors(body)
        own = {value.name for value in body.values()}
        for value in filter(is_activation, dict.fromkeys(body.values())):
            if value.name and value.name in taken:
                names = (f"{value.name}#{count}" for count in itertools.count(2))
                value.name = next(name for name in names if name not in taken and name not in own)
                own.add(value.name)
        return name_bodies(body, taken)

    def rule(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | None:
        return map_bodies(node.op, named).apply(*operands) if bodies(node.op) else None

    return rewrite(graph, rule) if any(bodies(node.op) for node in graph.nodes) else graph


def all_keys(graph: Graph) -> dict[Value, str]:
    """`tensor_keys`, with those of every body."""
    keys = tensor_keys(graph)
    for node in all_nodes(graph):
        for body in bodies(node.op):
            keys |= tensor_keys(body)
    return keys


def _sibling_name(value: Value) -> str:
    siblings = value.node.outputs if value.node else ()
    return next((each.name for each in siblings if each.name), "state")

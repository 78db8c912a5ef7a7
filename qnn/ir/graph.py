"""An immutable graph: inputs, outputs, state, and the nodes between them."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from qnn import plugins
from qnn.dtypes import Array
from qnn.errors import GraphError, InputError
from qnn.ir import dims, text
from qnn.ir.flat import FlatGraph
from qnn.ir.node import Node, Op, Value
from qnn.ir.types import QType

_SERIAL = operator.attrgetter("serial")


@attrs.frozen(eq=False)
class State:
    """A tensor kept between calls: read as `value`, then replaced by `update`."""

    value: Value
    update: Value
    initial: Array


@attrs.frozen
class Notes:
    """What a graph knows of its source, which does not change what it computes."""

    #: The float32 inputs and outputs that the source has as "float16" or "bfloat16".
    half_ports: Mapping[str, str] = attrs.Factory(dict)
    #: The type that each tensor's range calls for, if quantization spared it rounding.
    unrounded: Mapping[str, QType] = attrs.Factory(dict)


def nodes_behind(values: Iterable[Value], since: int = -1) -> list[Node]:
    """The nodes that `values` depend on, in execution order, back to the serial `since`."""
    found: set[Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().node
        if node is not None and node.serial > since and node not in found:
            found.add(node)
            pending.extend(node.inputs)
    return sorted(found, key=_SERIAL)


def nodes_needed(
    values: Sequence[Value], definitions: Sequence[Value], since: int = -1
) -> list[Node]:
    """`nodes_behind`, with those nodes of the `definitions` whose sizes the others use."""
    defining = {x.node for x in definitions if x.node and x.node.op.defines}
    nodes = nodes_behind(values, since)
    if not defining:
        return nodes
    found, used = set(nodes), set[str]().union(*map(sizes_used, nodes))
    for node in sorted(defining, key=lambda node: -node.serial):
        if node not in found and used.intersection(node.op.defines):
            further = [each for each in nodes_behind(node.outputs, since) if each not in found]
            found.update(further)
            used.update(*map(sizes_used, further))
    return sorted(found, key=_SERIAL)


def sizes_used(node: Node) -> set[str]:
    """The open sizes that must be known before a node runs."""
    op: Any = node.op
    used = set[str]().union(*(_names_in(value.shape) for value in (*node.inputs, *node.outputs)))
    for field in attrs.fields(type(op)):
        used |= _sizes_in(getattr(op, field.name))
    return used.difference(op.defines)


@functools.lru_cache(4096)
def _names_in(shape: dims.Shape) -> frozenset[str]:
    return frozenset().union(*map(dims.names, shape))


def _sizes_in(attr: object) -> set[str]:
    if isinstance(attr, dims.Dim | dims.Formula):
        return dims.names(attr)
    if isinstance(attr, Graph):
        return set[str]().union(*map(sizes_used, attr.nodes)) - attr.defined_sizes
    if type(attr) is tuple:
        return set[str]().union(*(_sizes_in(item) for item in attr if type(item) is not int))
    return set()


class Graph:
    """A function from `inputs` to `outputs`. Nodes that no output needs are not part of it.

    A node that defines a size may be needed for that alone. No value then leads to it, so one of
    its results must be among the `definitions`, which may hold any other values too.
    """

    __slots__ = (
        "__weakref__",
        "aliases",
        "definitions",
        "inputs",
        "nodes",
        "notes",
        "outputs",
        "states",
    )

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        states: Sequence[State] = (),
        *,
        aliases: Mapping[str, Sequence[str]] | None = None,
        definitions: Sequence[Value] = (),
    ) -> None:
        self.inputs = _values("inputs", inputs)
        self.outputs, unnamed = _named_outputs(_values("outputs", outputs), self.inputs)
        self.states = _states(states, self.inputs)
        self.definitions = tuple(definitions)
        if unnamed:
            self._name_copies(unnamed)
        #: The nodes that each of the source file's names stands for. Passes and saving drop them.
        self.aliases = dict(aliases or {})
        self.notes = Notes()
        self.nodes = tuple(nodes_needed(self.results, self.definitions))
        self.definitions = tuple(node.outputs[0] for node in self.nodes if node.op.defines)
        self._check()

    @property
    def sources(self) -> tuple[Value, ...]:
        """The inputs, then the values that state is read as."""
        return (*self.inputs, *(state.value for state in self.states))

    @property
    def results(self) -> tuple[Value, ...]:
        """The outputs, then the updates of state."""
        return (*self.outputs, *(state.update for state in self.states))

    @property
    def is_static(self) -> bool:
        """Whether every input's shape is known."""
        return all(dims.is_static(value.shape) for value in self.inputs)

    @property
    def defined_sizes(self) -> set[str]:
        """The open sizes that the graph's own nodes define."""
        return {name for x in self.definitions if x.node for name in x.node.op.defines}

    def with_results(
        self, sources: Sequence[Value], results: Sequence[Value], definitions: Sequence[Value] = ()
    ) -> Graph:
        """A graph with the same split into inputs, outputs and state, over other values."""
        inputs, outputs = len(self.inputs), len(self.outputs)
        states = zip(sources[inputs:], results[outputs:], self.states, strict=True)
        graph = Graph(
            sources[:inputs],
            results[:outputs],
            [State(value, update, state.initial) for value, update, state in states],
            definitions=definitions,
        )
        graph.notes = self.notes
        return graph

    def noting(self, **notes: Any) -> Graph:
        """The same graph, with these fields of its `Notes`."""
        twin = object.__new__(Graph)
        for name in self.__slots__[1:]:
            setattr(twin, name, getattr(self, name))
        twin.notes = attrs.evolve(self.notes, **notes)
        return twin

    def values(self) -> Iterator[Value]:
        """Every value once, constants included, each before its first use."""
        yield from self.sources
        seen: set[Value] = set()
        for node in (*self.nodes, None):
            for value in node.inputs if node else self.results:
                if value.data is not None and value not in seen:
                    seen.add(value)
                    yield value
            yield from node.outputs if node else ()

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once per operand."""
        users: dict[Value, list[Node]] = {value: [] for value in self.values()}
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    def _name_copies(self, names: Mapping[Value, str]) -> None:
        """The values are the caller's, so they are copied, with all that depends on them."""
        copies = {value: copy.copy(value) for value in names if value.node is None}
        since = min((x.node or x).serial for x in names) - 1
        for node in nodes_behind((*self.results, *self.definitions), since):
            if any(x in names for x in node.outputs) or any(x in copies for x in node.inputs):
                twin = copy.copy(node)  # with the same serial, and so the same place in the order
                twin.inputs = tuple(copies.get(x, x) for x in node.inputs)
                twin.outputs = tuple(map(copy.copy, node.outputs))
                for old, new in zip(node.outputs, twin.outputs, strict=True):
                    copies[old], new.node = new, twin
        for value, name in names.items():
            copies[value].name = name
        self.inputs = tuple(copies.get(x, x) for x in self.inputs)
        self.outputs = tuple(copies.get(x, x) for x in self.outputs)
        self.definitions = tuple(copies.get(x, x) for x in self.definitions)
        self.states = tuple(
            State(copies.get(s.value, s.value), copies.get(s.update, s.update), s.initial)
            for s in self.states
        )

    def _check(self) -> None:
        if not self.outputs:
            raise GraphError("Graph: there are no outputs")
        names: set[str] = set()
        for value in self.inputs:
            if value.node is not None or value.data is not None:
                raise GraphError(f"Graph: the input {value} does not come from qnn.input")
            if value.name and value.name in names:
                raise GraphError(f"Graph: two inputs are named {value.name!r}")
            names.add(value.name)
        sources = set(self.sources)
        for value in (*(v for node in self.nodes for v in node.inputs), *self.results):
            if value.node is None and value.data is None and value not in sources:
                raise GraphError(f"Graph: the outputs need {value}, which is not among the inputs")
        for state in self.states:
            kinds = {(each.shape, each.dtype) for each in (state.value, state.update)}
            if kinds != {(state.initial.shape, state.initial.dtype)}:
                raise GraphError(
                    f"Graph: the state {state.value} is updated by {state.update}, "
                    f"and starts as {state.initial.dtype}{list(state.initial.shape)}"
                )

    def __reduce__(self) -> tuple[object, ...]:
        return _from_flat, (FlatGraph.of(self), self.notes)

    def __str__(self) -> str:
        return text.format_graph(self)

    def __repr__(self) -> str:
        return f"<Graph {list(self.inputs)} -> {list(self.outputs)}, {len(self.nodes)} nodes>"


_BODY_FIELDS: dict[type[Op], list[attrs.Attribute[object]]] = {}


def body_fields(op: type[Op]) -> list[attrs.Attribute[object]]:
    """The attrs of an op class that may hold a graph or a tuple of graphs, by their annotations."""
    if op not in _BODY_FIELDS:
        fields = attrs.fields(op)  # type: ignore[arg-type]
        _BODY_FIELDS[op] = [f for f in fields if f.type is None or "Graph" in str(f.type)]
    return _BODY_FIELDS[op]


def bodies(op: Op) -> list[Graph]:
    """The graphs among an op's attrs, such as the body of a loop."""
    found = []
    for field in body_fields(type(op)):
        attr = getattr(op, field.name)
        found += [x for x in (attr if type(attr) is tuple else [attr]) if isinstance(x, Graph)]
    return found


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, and those of their bodies."""
    for node in graph.nodes:
        yield node
        for body in bodies(node.op):
            yield from all_nodes(body)


def require_graph(role: str, graph: object) -> None:
    """What each public function does first with a graph, which is when plug-ins must be in."""
    plugins.load()
    if not isinstance(graph, Graph):
        raise InputError(f"{role} is a {type(graph).__name__}; expected a Graph, as from qnn.load")


def _from_flat(flat: FlatGraph, notes: Notes | None = None) -> Graph:
    values = flat.link()
    graph = Graph(
        [values[place] for place in flat.inputs],
        [values[place] for place in flat.outputs],
        [State(values[value], values[update], initial) for value, update, initial in flat.states],
        definitions=values,
    )
    graph.notes = notes or Notes()
    return graph


def _states(states: Sequence[State], inputs: Sequence[Value]) -> tuple[State, ...]:
    if not isinstance(states, Iterable):
        raise GraphError(f"Graph: states is a {type(states).__name__}; takes a list of qnn.State")
    states, taken = tuple(states), set(inputs)
    for state in states:
        parts = attrs.astuple(state, recurse=False) if isinstance(state, State) else ()
        if not (parts and all(map(isinstance, parts, (Value, Value, np.ndarray | np.generic)))):
            raise GraphError("Graph: each state must be a qnn.State of two values and an array")
        if state.value.node is not None or state.value.data is not None or state.value in taken:
            raise GraphError(f"Graph: the state {state.value} needs a qnn.input of its own")
        taken.add(state.value)
    return states


def _values(role: str, values: Sequence[Value]) -> tuple[Value, ...]:
    if not isinstance(values, Iterable):
        raise GraphError(f"Graph: {role} is a {type(values).__name__}; expected a list of values")
    listed = tuple(values)
    for value in listed:
        if not isinstance(value, Value):
            raise GraphError(f"Graph: {role} holds a {type(value).__name__}; expected values")
    return listed


def _named_outputs(
    outputs: tuple[Value, ...], inputs: tuple[Value, ...]
) -> tuple[tuple[Value, ...], dict[Value, str]]:
    """Give each output a name that no different output has, since `run` returns them by name.

    Those that have no name are left alone, and returned with the names that they are due.
    """
    taken = {value.name for value in (*inputs, *outputs)}
    owners: dict[str, Value] = {}
    due: dict[Value, str] = {}
    named = []
    for index, value in enumerate(outputs):
        name = f"output_{index}"
        while name in taken:
            name += "_"
        if not value.name:
            due.setdefault(value, name)
        elif owners.setdefault(value.name, value) is not value:
            value = value.named(name)
        named.append(value)
    return tuple(named), due

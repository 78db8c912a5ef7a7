"""A graph as flat lists, so that pickling or hashing it takes no recursion, however deep it is."""

from __future__ import annotations

import hashlib
import pickle
from types import SimpleNamespace
from typing import TYPE_CHECKING

import attrs

from qnn.dtypes import Array
from qnn.ir.node import Node, Op, Value
from qnn.ir.ownership import adopt
from qnn.ir.types import Tensor

if TYPE_CHECKING:
    from qnn.ir.graph import Graph


@attrs.frozen(eq=False)
class FlatGraph:
    """Values are referred to by their place in `values`."""

    values: list[tuple[Tensor, str, Array | None]]
    #: Each node's op, operands and results.
    nodes: list[tuple[Op, list[int], list[int]]]
    inputs: list[int]
    outputs: list[int]
    #: Each state's value, update and initial contents.
    states: list[tuple[int, int, Array]]

    @staticmethod
    def of(graph: Graph) -> FlatGraph:
        places = {value: place for place, value in enumerate(dict.fromkeys(graph.values()))}
        return FlatGraph(
            [(value.type, value.name, value.data) for value in places],
            [
                (node.op, [places[v] for v in node.inputs], [places[v] for v in node.outputs])
                for node in graph.nodes
            ],
            [places[value] for value in graph.inputs],
            [places[value] for value in graph.outputs],
            [(places[each.value], places[each.update], each.initial) for each in graph.states],
        )

    def link(self) -> list[Value]:
        """Return new values, joined by new nodes."""
        values = [Value(type_, name, data=data) for type_, name, data in self.values]
        for value in values:
            if value.data is not None:
                value.data = adopt(value.data)
        for op, operands, results in self.nodes:
            node = Node(op, [values[i] for i in operands], [values[i].type for i in results])
            for place, value in zip(results, node.outputs, strict=True):
                value.name = values[place].name
                values[place] = value
        return values


def fingerprint(graph: Graph) -> str | None:
    """A digest of everything in a graph, or None if one of its ops cannot be pickled."""
    digest = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=5)
    pickler.fast = True  # so that it does not matter which equal objects are the same object
    try:
        pickler.dump(graph)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):
        return None
    return digest.hexdigest()

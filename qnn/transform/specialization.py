"""Gives open dimensions their sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from qnn.errors import GraphError, InputError
from qnn.ir import Dim, Graph, Node, Size, Tensor, Value, dims
from qnn.ir.rewrite import rewrite


def bind_sizes(graph: Graph, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the size of each open dimension, given the shapes of the graph's inputs."""
    sizes: dict[str, int] = {}
    for value, shape in zip(graph.inputs, shapes, strict=True):
        for declared, size in zip(value.shape, shape, strict=False):
            if isinstance(declared, Dim) and declared.name is not None:
                sizes.setdefault(declared.name, size)
    for value, shape in zip(graph.inputs, shapes, strict=True):
        expected = tuple(dims.substitute(size, sizes) for size in value.shape)
        if expected != tuple(shape):
            bound = f", here {expected}" if expected != value.shape else ""
            raise InputError(
                f"input {value.name!r} has the shape {tuple(shape)}; expected {value.shape}{bound}"
            )
    return sizes


def specialize(graph: Graph, sizes: Mapping[str, Size]) -> Graph:
    """Return `graph` with named dimensions replaced. Every type rule runs again."""
    if not sizes:
        return graph
    try:
        return _substitute_graph(graph, sizes)
    except GraphError as error:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise InputError(
            f"the model does not take {given}: {error}{_inputs(graph, sizes)}"
        ) from None


def _inputs(graph: Graph, sizes: Mapping[str, Size]) -> str:
    """The shapes of the open inputs, if there are several that may be at odds."""
    shapes = [
        f"input {x.name!r} is {_substitute(x.shape, sizes)}"
        for x in graph.inputs
        if not dims.is_static(x.shape)
    ]
    return f" ({', '.join(shapes)})" if len(shapes) > 1 else ""


def pin_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Return `graph` with the named inputs at these shapes."""
    inputs = {value.name: value for value in graph.inputs}
    for name in shapes.keys() - inputs.keys():
        raise InputError(f"shapes names {name!r}, but the model's inputs are {list(inputs)}")
    if not shapes:
        return graph
    pinned = [inputs[name] for name in shapes]
    return specialize(graph, bind_sizes(Graph(pinned, pinned), list(shapes.values())))


def _substitute_graph(graph: Graph, sizes: Mapping[str, Size]) -> Graph:
    def rule(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        op: Any = node.op
        fields = [field for field in attrs.fields(type(op)) if field.init]
        changes = {field.alias: _substitute(getattr(op, field.name), sizes) for field in fields}
        results: tuple[Value, ...] = attrs.evolve(op, **changes).apply(*operands)
        return results

    sources = {
        value: Value(Tensor(_substitute(value.shape, sizes), value.type.element), value.name)
        for value in graph.sources
    }
    return rewrite(graph, rule, sources)


def _substitute(attr: Any, sizes: Mapping[str, Size]) -> Any:
    if isinstance(attr, Dim | dims.Formula):
        return dims.substitute_real(attr, sizes)
    if isinstance(attr, Graph):
        return _substitute_graph(attr, sizes)
    if type(attr) is tuple:
        return tuple(_substitute(item, sizes) for item in attr)
    return attr

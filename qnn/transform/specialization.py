"""Gives open dimensions their sizes."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

import attrs

from qnn.errors import GraphError, InputError
from qnn.ir import Dim, Graph, Node, Shape, Size, Tensor, Value, const, dims
from qnn.ir.rewrite import inline, map_bodies, rewrite, with_sizes
from qnn.op import prim
from qnn.transform.canonicalization import constant_value
from qnn.transform.counting import counted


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
    except (GraphError, InputError) as error:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items())
        raise InputError(
            f"the model does not take {given}: {error}{_inputs(graph, sizes)}"
        ) from None


def _inputs(graph: Graph, sizes: Mapping[str, Size]) -> str:
    """The shapes of the open inputs, if there are several that may be at odds."""
    shapes = [
        f"input {x.name!r} is {_shape(x.shape, sizes)}"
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


def _shape(shape: Shape, sizes: Mapping[str, Size]) -> Shape:
    return tuple(dims.substitute(size, sizes) for size in shape)


def with_batch_of_one(graph: Graph, bounded: Collection[str] | None = None) -> Graph:
    """Pin each open first dimension at 1, and refuse any other. Those `bounded` stay open."""
    sizes, kept = {}, set(bounded or ())
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            if (names := dims.names(size) - kept) and axis:
                bound = f", or bound it, as with --bound {min(names)}=128" * (bounded is not None)
                raise InputError(
                    f"input {value.name!r} has the open shape {value.shape}; "
                    f"pin it with --shape, or with load(..., shapes=...){bound}"
                )
            sizes.update(dict.fromkeys(names, 1))
    return specialize(graph, sizes)


def _substitute_graph(graph: Graph, sizes: Mapping[str, Size]) -> Graph:
    sources = {
        x: Value(Tensor(_shape(x.shape, sizes), x.type.element), x.name) for x in graph.sources
    }
    specializer = _Specializer(dict(sizes))
    return rewrite(graph, specializer.visit, sources, specializer.definitions)


@attrs.define
class _Specializer:
    """Sizes and conditions that data decides are settled too, if that data becomes constant."""

    sizes: dict[str, Size]
    definitions: list[Value] = attrs.Factory(list)

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        op = with_sizes(node.op, self.sizes)
        if isinstance(op, prim.If):
            return self._branch(op, operands[0], operands[1:])
        if isinstance(op, prim.Scan) and op.growing:
            op = self._steadied(op, operands)
        op = map_bodies(op, lambda body: _substitute_graph(body, self.sizes))
        results = op.apply(*operands)
        if isinstance(op, prim.Scan) and op.steps and (known := counted(op, operands)):
            self.sizes[op.steps], last = known
            self.definitions += last
            return last
        if isinstance(op, prim.DefineSize) and (size := constant_value(results[0])) is not None:
            self.sizes[op.size] = int(size)
            return [const(size)]
        if isinstance(op, prim.Check) and (holds := constant_value(operands[1])) is not None:
            if not holds:
                raise GraphError(op.complaint)
            return operands[:1]
        return results

    def _steadied(self, op: prim.Scan, operands: Sequence[Value]) -> prim.Scan:
        """The loop without `growing`, if for these sizes each step keeps the carries' shapes."""
        shapes = [x.shape for x in op.body.inputs[: op.carries]]
        first = _axes(op.growing, shapes, operands[: op.carries])
        with contextlib.suppress(GraphError, InputError):
            body = _substitute_graph(op.body, self.sizes | first)
            if _axes(op.growing, shapes, body.outputs[: op.carries]) == first:
                self.sizes |= first
                return attrs.evolve(op, growing=())
        return op

    def _branch(self, op: prim.If, condition: Value, operands: Sequence[Value]) -> Sequence[Value]:
        branches = {True: op.then, False: op.otherwise}
        if (known := constant_value(condition)) is not None:
            return self._inlined(op, _substitute_graph(branches[bool(known)], self.sizes), operands)
        complaint = None
        for taken, branch in list(branches.items()):
            try:
                branches[taken] = _substitute_graph(branch, self.sizes)
            except (GraphError, InputError) as error:
                if complaint:
                    raise
                complaint = f"the branch that was taken does not fit the sizes: {error}"
                del branches[taken]
        if complaint:
            ((taken, branch),) = branches.items()
            check, holds = prim.Check(complaint), condition if taken else condition ^ True
            return [check(x, holds) for x in self._inlined(op, branch, operands)]
        then, otherwise = branches.values()
        inner = then.defined_sizes | otherwise.defined_sizes
        others = _axes(op.varying, op.shapes, otherwise.outputs)
        for name, size in _axes(op.varying, op.shapes, then.outputs).items():
            if size == others[name] and inner.isdisjoint(dims.names(size)):
                self.sizes[name] = size
        shapes = tuple(_shape(shape, self.sizes) for shape in op.shapes)
        varying = tuple(name for name in op.varying if name not in self.sizes)
        return prim.If(then, otherwise, shapes, varying).apply(condition, *operands)

    def _inlined(self, op: prim.If, branch: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        results = inline(branch, operands, self.definitions)
        self.sizes.update(_axes(op.varying, op.shapes, results))
        return results


def _axes(
    names: Sequence[str], shapes: Sequence[Shape], results: Sequence[Value]
) -> dict[str, Size]:
    """What each of these names in `shapes` stands for in the values."""
    return {
        size.name: actual
        for shape, result in zip(shapes, results, strict=True)
        for size, actual in zip(shape, result.shape, strict=True)
        if isinstance(size, Dim) and size.name is not None and size.name in names
    }

"""A group's arithmetic, cut loose from the graph: a value over leaves that read memory."""

from __future__ import annotations

import math
from collections.abc import Callable

import attrs

from qnn.codegen.passes.ranges import Ranges
from qnn.codegen.passes.refinement import refine
from qnn.codegen.plan.fusion import Group, is_row_reduction
from qnn.codegen.plan.views import View
from qnn.codegen.target import Isa
from qnn.errors import InputError
from qnn.ir import Node, Tensor, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.op import prim
from qnn.op.prim.anchor import Reduction


@attrs.frozen
class Read:
    """Elements in memory. Leaves refer to views by their index in `Epilogue.views`."""

    view: int


@attrs.frozen
class Indexed:
    """A gather: `view`, moved by `stride` elements for each unit of `indices`."""

    view: int
    indices: int
    stride: int
    size: int
    #: The error for an index out of range, or None if there can be none.
    error: str | None


@attrs.frozen
class Pooled:
    """A reduction over `taps`, each a count and a stride, at every element of `view`."""

    view: int
    kind: Reduction
    taps: tuple[tuple[int, int], ...]


Leaf = Read | Indexed | Pooled


@attrs.frozen(eq=False)
class Epilogue:
    root: Value
    nodes: list[Node]
    leaves: dict[Value, Leaf]
    #: All of one shape, which the kernel iterates over. The first is the output.
    views: list[View]
    tables: dict[Value, View]
    ranges: Ranges
    #: The result of the group's conv or matmul, and a leaf that it should start its sum from.
    accumulator: Value | None = None
    start: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views[0].shape

    @property
    def cost(self) -> int:
        """Roughly, the instructions per vector."""
        pooled = [leaf for leaf in self.leaves.values() if isinstance(leaf, Pooled)]
        taps = sum(math.prod(count for count, _ in leaf.taps) for leaf in pooled)
        return len(self.nodes) + 2 * taps + 1

    def over(self, views: list[View]) -> Epilogue:
        return attrs.evolve(self, views=views)

    def map_views(self, change: Callable[[View], View]) -> Epilogue:
        return self.over([change(view) for view in self.views])


def copy_epilogue(source: View, destination: View) -> Epilogue:
    value = Value(Tensor(source.shape, source.dtype))
    return Epilogue(value, [], {value: Read(1)}, [destination, source], {}, Ranges())


def build_epilogue(
    group: Group, output: View, view_of: Callable[[Value], View], outer: Ranges, isa: Isa
) -> Epilogue:
    shape = dims.static(group.shape)
    views, ranges = [output.broadcast(shape)], Ranges()
    leaves: dict[Value, Leaf] = {}
    tables: dict[Value, View] = {}
    inner: dict[Value, Value] = {}

    def add_view(view: View) -> int:
        views.append(view.broadcast(shape))
        return len(views) - 1

    def stand_in(value: Value) -> Value:
        inner[value] = Value(Tensor(value.shape, value.dtype))
        ranges[inner[value]] = outer[value]
        return inner[value]

    def operand(value: Value, is_table: bool) -> Value:
        if is_table:
            table = Value(value.type)
            tables[table], ranges[table] = view_of(value), outer[value]
            return table
        if value not in inner and value.data is None:
            leaves[stand_in(value)] = Read(add_view(view_of(value)))
        return inner.get(value, value)

    for node in group.nodes:
        result = node.outputs[0]
        if isinstance(node.op, prim.Elementwise) or is_row_reduction(node):
            is_lut = isinstance(node.op, prim.Lut)
            operands = [operand(v, is_lut and at == 1) for at, v in enumerate(node.inputs)]
            inner[result] = node.op(*operands)
        elif node is group.anchor:
            stand_in(result)
        else:
            leaves[stand_in(result)] = _leaf(node, view_of, add_view, outer)

    root = refine(inner[group.root], ranges, isa)
    accumulator = start = None
    if group.anchor is not None:
        accumulator, start = _absorb_bias(inner[group.anchor.outputs[0]], root)
    nodes = [node for node in nodes_behind([root]) if node.outputs[0] is not accumulator]
    for value in (root, *filter(None, [start]), *(v for node in nodes for v in node.inputs)):
        if value.data is not None and value.rank and value not in leaves:
            leaves[value] = Read(add_view(View.of(value.data)))
    return Epilogue(root, nodes, leaves, views, tables, ranges, accumulator, start)


def _absorb_bias(accumulator: Value, root: Value) -> tuple[Value, Value | None]:
    """If a constant is all that is added to the sum, the sum can start from it."""
    readers = [node for node in nodes_behind([root]) if accumulator in node.inputs]
    if len(readers) == 1 and isinstance(readers[0].op, prim.Add) and accumulator is not root:
        bias = readers[0].inputs[1]
        if bias.data is not None:
            return readers[0].outputs[0], bias
    return accumulator, None


def _leaf(
    node: Node, view_of: Callable[[Value], View], add_view: Callable[[View], int], ranges: Ranges
) -> Leaf:
    op, x = node.op, view_of(node.inputs[0])
    shape = dims.static(node.outputs[0].shape)
    if isinstance(op, prim.Reduce):
        taps = tuple((x.shape[axis], x.strides[axis]) for axis in op.axes)
        return Pooled(add_view(x.restride(shape, x.strides)), op.kind, taps)
    if isinstance(op, prim.ReduceWindow):
        batch, down, across, channel = x.strides
        taps = ((op.size[0], down * op.dilation[0]), (op.size[1], across * op.dilation[1]))
        strides = (batch, down * op.strides[0], across * op.strides[1], channel)
        return Pooled(add_view(x.restride(shape, strides)), op.kind, taps)
    assert isinstance(op, prim.Gather)
    indices, axis = view_of(node.inputs[1]), op.axis % len(x.shape)
    before, after, size = x.strides[:axis], x.strides[axis + 1 :], x.shape[axis]
    data = x.restride(shape, (*before, *[0] * len(indices.shape), *after))
    spread = indices.restride(shape, (*[0] * axis, *indices.strides, *[0] * len(after)))
    error = None
    if not ranges[node.inputs[1]].within(0, size - 1):
        error = f"{node.label}: an index is out of range for {size} entries"
        if node.inputs[1].data is not None:
            raise InputError(error)
    return Indexed(add_view(data), add_view(spread), x.strides[axis], size, error)


def fold_pixels(epilogue: Epilogue, factor: int) -> Epilogue | None:
    """Treat each `factor` neighbouring pixels as one, with that many times the channels."""
    *outer, width, channels = epilogue.shape
    shape = (*outer, width // factor, channels * factor)
    if width % factor:
        return None
    views = []
    for view in epilogue.views:
        folded = view.reshape(shape)
        if folded is None and view.buffer.data is not None and not any(view.strides[:-1]):
            row = view.array()[(0,) * (len(shape) - 1)]
            folded = View.of(row.reshape(1, -1).repeat(factor, 0).reshape(-1)).broadcast(shape)
        if folded is None:
            return None
        views.append(folded)
    return epilogue.over(views)

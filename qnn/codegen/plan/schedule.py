"""Turns a legalized graph into kernel calls on buffers.

Movement costs nothing where a view can express it. A producer writes straight into the output,
the padded buffer or the concatenation that its result ends up in.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.codegen.emit.frame import Frame, Kernel, Status
from qnn.codegen.kernel import product
from qnn.codegen.kernel.border import emit_border
from qnn.codegen.kernel.depthwise import emit_depthwise
from qnn.codegen.kernel.elementwise import emit_elementwise
from qnn.codegen.kernel.row import emit_rows
from qnn.codegen.kernel.selection import WinogradConv, emit_product
from qnn.codegen.kernel.winograd import emit_winograd
from qnn.codegen.passes.legalize import is_depthwise
from qnn.codegen.passes.ranges import Ranges
from qnn.codegen.plan.epilogue import build_epilogue, copy_epilogue
from qnn.codegen.plan.fusion import Group, fuse
from qnn.codegen.plan.views import Buffer, View
from qnn.codegen.target import Isa
from qnn.ir import Graph, Node, Value, dims
from qnn.op import prim


@attrs.define(eq=False)
class Call:
    kernel: Kernel
    name: str


@attrs.define(eq=False)
class Repeat:
    length: int
    reverse: bool
    steps: list[Call | Repeat] = attrs.Factory(list)
    #: The buffers whose contents must outlast an iteration.
    lasting: list[Buffer] = attrs.Factory(list)


def _new(value: Value) -> View:
    return View.dense(dims.static(value.shape), value.dtype)


class Scheduler:
    """Schedules one graph, or one loop's body."""

    def __init__(self, graph: Graph, isa: Isa, status: Status, steps: list[Call | Repeat]) -> None:
        self.graph, self.isa, self.status, self.steps = graph, isa, status, steps
        self.groups = fuse(graph)
        self.ranges = Ranges().visit(graph.nodes)
        self.views: dict[Value, View] = {}
        #: Where a value that is yet to be computed should go.
        self.destinations: dict[Value, View] = {}
        self.name = ""

    def run(self, sources: Sequence[View], results: Sequence[View]) -> None:
        """Compute the graph's results into `results`, which must not overlap `sources`."""
        self.views.update(zip(self.graph.sources, sources, strict=True))
        for value, view in zip(self.graph.results, results, strict=True):
            self._offer(value, view)
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, prim.Pad | prim.Concat):
                for part, view in self._parts(node):
                    self._offer(part, view)
        for node in self.graph.nodes:
            self.name = node.name or self.name
            self._schedule(node)
        for value, view in zip(self.graph.results, results, strict=True):
            self.name = value.name
            self.move(self._view(value), view)

    def move(self, source: View, destination: View) -> None:
        if 0 not in source.shape and not source.same_elements(destination):
            self._call(emit_elementwise(self._frame(), copy_epilogue(source, destination)))

    def _frame(self) -> Frame:
        return Frame(self.isa, self.status)

    def _call(self, kernel: Kernel) -> None:
        self.steps.append(Call(kernel, self.name))

    def _copy(self, source: View) -> View:
        destination = View.dense(source.shape, source.dtype)
        self.move(source, destination)
        return destination

    def _view(self, value: Value) -> View:
        if value not in self.views:
            assert value.data is not None
            self.views[value] = View.of(value.data)
        return self.views[value]

    def _destination(self, value: Value) -> View:
        if value not in self.destinations:
            self.destinations[value] = _new(value)
        return self.destinations[value]

    def _offer(self, value: Value, view: View | None) -> None:
        """Suggest that `value` be computed in `view`, passing the suggestion back through views."""
        while view is not None and value.node is not None and value not in self.destinations:
            op, group = value.node.op, self.groups.get(value)
            if group is not None or isinstance(op, prim.Pad | prim.Concat):
                any_order = group is not None and group.anchor is None and not group.reduces_rows
                if any_order or view.has_dense_rows:
                    self.destinations[value] = view
                return
            if not isinstance(op, prim.Transpose | prim.Reshape | prim.Identity):
                return
            value = value.node.inputs[0]
            if isinstance(op, prim.Transpose):
                view = view.transpose(np.argsort(op.axes).tolist())
            else:
                view = view.reshape(dims.static(value.shape))

    def _parts(self, node: Node) -> list[tuple[Value, View]]:
        """Where each operand of a pad or a concatenation lies in its result."""
        op, whole = node.op, self._destination(node.outputs[0])
        if isinstance(op, prim.Pad):
            starts = dims.static(before for before, _ in op.widths)
            return [(node.inputs[0], whole.slice(starts, dims.static(node.inputs[0].shape)))]
        assert isinstance(op, prim.Concat)
        parts, start, axis = [], 0, op.axis % len(whole.shape)
        for part in node.inputs:
            size = dims.static(part.shape)[axis]
            parts.append((part, whole.along(axis, start, size)))
            start += size
        return parts

    def _schedule(self, node: Node) -> None:
        op, result = node.op, node.outputs[0]
        if result in self.groups:
            self.views[result] = self._destination(result)
            self._compute(self.groups[result])
        elif isinstance(op, prim.Scan):
            self._scan(node, op)
        elif isinstance(op, prim.Pad | prim.Concat):
            whole = self.views[result] = self._destination(result)
            for part, view in self._parts(node):
                self.move(self._view(part), view)
            if isinstance(op, prim.Pad):
                widths = [dims.static(pair) for pair in op.widths]
                self._call(emit_border(self._frame(), whole, widths, self._view(node.inputs[1])))
        elif isinstance(
            op, prim.Identity | prim.Reshape | prim.Transpose | prim.Broadcast | prim.Slice
        ):
            self.views[result] = self._moved(
                op, self._view(node.inputs[0]), dims.static(result.shape)
            )

    def _moved(self, op: prim.Primitive, x: View, shape: tuple[int, ...]) -> View:
        if isinstance(op, prim.Transpose):
            return x.transpose(op.axes)
        if isinstance(op, prim.Broadcast):
            return x.broadcast(shape)
        if isinstance(op, prim.Slice):
            return x.slice(dims.static(op.starts), shape, op.steps)
        return x.reshape(shape) or self._copy(x).split(shape)

    def _compute(self, group: Group) -> None:
        frame, anchor = self._frame(), group.anchor
        output = self.views[group.root]
        epilogue = build_epilogue(group, output, self._view, self.ranges, self.isa)
        if anchor is None:
            emit = emit_rows if group.reduces_rows else emit_elementwise
            self._call(emit(frame, epilogue))
            return
        op, (x, w) = anchor.op, map(self._view, anchor.inputs[:2])
        isa, copy = self.isa, self._copy
        if isinstance(op, WinogradConv):
            for kernel in emit_winograd(self._frame, epilogue, op.plan, x, w.array(), copy):
                self._call(kernel)
            return
        step = isa.step_for(w.dtype)
        if isinstance(op, prim.Conv) and is_depthwise(op, anchor.inputs[1]):
            self._call(emit_depthwise(frame, epilogue, op, x, w.array(), step, copy))
            return
        step = isa.matrix_steps[-1] if x.dtype.itemsize == 1 else step
        if isinstance(op, prim.Conv):
            problem = product.from_conv(epilogue, op, x, w, step, copy, isa.lanes)
        else:
            problem = product.from_matmul(epilogue, x, w, step, copy)
        self._call(emit_product(frame, problem, step))

    def _scan(self, node: Node, op: prim.Scan) -> None:
        loop = Repeat(dims.static([op.length])[0], op.reverse)
        operands = [self._view(value) for value in node.inputs]
        carries = [self._copy(view) for view in operands[: op.carries]]
        stacks = [_new(value) for value in node.outputs[op.carries :]]
        self.views.update(zip(node.outputs, (*carries, *stacks), strict=True))
        if loop.length == 0:
            return

        def entry(view: View) -> View:
            outer, stride = view.buffer, view.strides[0] * view.dtype.itemsize
            moving = Buffer(outer.space, 0, parent=outer, loop=loop, stride=stride)
            return View(moving, view.dtype, view.shape[1:], view.strides[1:], view.offset)

        rest = operands[op.carries :]
        # Constants are laid out per kernel, so a constant sequence moves to the arena first.
        sequences = [v if v.buffer.data is None else self._copy(v) for v in rest[: op.sequences]]
        following = [View.dense(view.shape, view.dtype) for view in carries]
        body = Scheduler(op.body, self.isa, self.status, loop.steps)
        body.name = self.name
        body.run(
            [*carries, *map(entry, sequences), *rest[op.sequences :]],
            [*following, *map(entry, stacks)],
        )
        for source, destination in zip(following, carries, strict=True):
            body.move(source, destination)
        loop.lasting = [view.buffer.root for view in (*carries, *sequences, *rest, *stacks)]
        self.steps.append(loop)

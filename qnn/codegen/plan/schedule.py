"""Turns a legalized graph into tasks on buffers, in the order that they run.

Movement costs nothing where a view can express it. A producer writes straight into the output,
the padded buffer or the concatenation that its result ends up in.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from qnn.codegen.passes.attention import Attend, joins_heads
from qnn.codegen.passes.ops import Centered, Require
from qnn.codegen.passes.ranges import Ranges
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.fusion import FUSABLE, fuse
from qnn.codegen.plan.outlining import Status, build_epilogue
from qnn.codegen.plan.task import (
    Branch,
    Control,
    Define,
    Guard,
    Repeat,
    SizeGuard,
    Task,
    copy_tasks,
)
from qnn.codegen.plan.views import Buffer, Counter, View
from qnn.codegen.target import Isa
from qnn.ir import Dim, Graph, Node, Shape, Size, Value, dims
from qnn.ir.dims import Condition
from qnn.ir.graph import sizes_used
from qnn.op import prim
from qnn.transform.simplification import producer

_UNFIT_BRANCH = "the branch that was taken does not fit the sizes"

_WRITE_ANYWHERE = (prim.Pad, prim.Concat, prim.If, prim.Scatter, Attend)


def _new(value: Value) -> View:
    return View.dense(value.shape, value.dtype)


def counted_steps(graph: Graph) -> set[str]:
    """The names of those counts of the graph's loops that anything needs."""
    loops = [node.op for node in graph.nodes if isinstance(node.op, prim.Scan)]
    stacks = {op.steps: len(op.body.outputs) > op.carries for op in loops if op.steps}
    used = set[str]().union(*map(sizes_used, graph.nodes if stacks else ()))
    return {name for name, is_stacked in stacks.items() if is_stacked or name in used}


class Scheduler:
    """Schedules one graph, one branch or one loop's body."""

    def __init__(self, graph: Graph, isa: Isa, status: Status) -> None:
        self.graph, self.isa, self.status = graph, isa, status
        self.steps: list[Task | Control[Task]] = []
        self.groups = fuse(graph)
        self.ranges = Ranges().visit(graph.nodes)
        self.views: dict[Value, View] = {}
        #: Where a value that is yet to be computed should go.
        self.destinations: dict[Value, View] = {}
        #: A scatter waits until its result is needed, so that its operand's readers come first.
        self.waiting: dict[Value, list[Task]] = {}
        self.name = ""
        #: What a complaint about sizes starts with.
        self.preamble = "the model does not take these sizes"
        #: The node that defines each size, of those that are not known at the start.
        self.definers = {name: node for node in graph.nodes for name in node.op.defines}
        self.counted = counted_steps(graph)
        self.unchecked: dict[Condition, str] = {}
        for node in graph.nodes:
            self.unchecked |= node.op.conditions if isinstance(node.op, Require) else {}

    def run(self, sources: Sequence[View], results: Sequence[View]) -> None:
        """Compute the graph's results into `results`, which must not overlap `sources`."""
        for value, view in zip(self.graph.sources, sources, strict=True):
            self.views[value] = self._fitted(view, value.shape)
        self._check_known(None)
        for value, view in zip(self.graph.results, results, strict=True):
            if view.shape == value.shape:
                self._offer(value, view)
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, prim.Pad | prim.Concat):
                for part, view in self._parts(node):
                    self._offer(part, view)
            elif joins_heads(node):
                self._offer(node.inputs[0], _new(node.inputs[0]))
        for node in self.graph.nodes:
            self.name = node.name or self.name
            self._schedule(node)
            if node.op.defines:
                self._check_known(node)
        for value, view in zip(self.graph.results, results, strict=True):
            self.name = value.name
            self.move(self._fitted(self._view(value), view.shape), view)

    def move(self, source: View, destination: View) -> None:
        self.steps += copy_tasks(self.name, self.isa, source, destination)

    def _is_known(self, names: Iterable[str], node: Node | None) -> bool:
        """Whether these sizes have their values once `node` has run."""
        definers = (self.definers[name] for name in names if name in self.definers)
        return all(node is not None and each.serial <= node.serial for each in definers)

    def _check_known(self, node: Node | None) -> None:
        ready = [each for each in self.unchecked if self._is_known(each.names, node)]
        self._check({each: self.unchecked.pop(each) for each in ready})

    def _check(self, conditions: Mapping[Condition, str]) -> None:
        if conditions:
            statuses = {
                each: self.status.number(f"{self.preamble}: {text}")
                for each, text in conditions.items()
            }
            self.steps.append(SizeGuard(statuses))

    def _no_room(self) -> int:
        return self.status.number("a size that the data defines is above its bound")

    def _fitted(self, view: View, shape: Shape) -> View:
        """The view under a shape that is written otherwise, once that is checked to be equal."""
        pairs = [Condition(a, "==", b) for a, b in zip(view.shape, shape, strict=True) if a != b]
        self._check({each: f"{self.name!r} needs {each}" for each in pairs})
        return view.restride(shape, view.strides)

    def _add(
        self,
        node: Node | None,
        results: Sequence[Value],
        epilogue: Epilogue | None,
        extras: Sequence[View] = (),
    ) -> None:
        self.views.update((value, self._destination(value)) for value in results)
        op, inputs = (node.op, node.inputs) if node else (None, ())
        operands, written = (tuple(map(self._view, each)) for each in (inputs, results))
        self.steps.append(Task(self.name, self.isa, op, (*operands, *extras), written, epilogue))

    def _copy(self, source: View) -> View:
        destination = View.dense(source.shape, source.dtype)
        self.move(source, destination)
        return destination

    def _view(self, value: Value) -> View:
        self.steps += self.waiting.pop(value, [])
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
            if group is not None or isinstance(op, _WRITE_ANYWHERE):
                any_order = group is not None and group.anchor is None and not group.reduces_rows
                if (any_order or view.has_dense_rows) and self._is_placed(view, value.node):
                    self.destinations[value] = view
                return
            if not isinstance(op, prim.Transpose | prim.Reshape | prim.Identity | Require):
                return
            value = value.node.inputs[0]
            if isinstance(op, prim.Transpose):
                view = view.transpose(np.argsort(op.axes).tolist())
            else:
                view = view.reshape(value.shape)

    def _is_placed(self, view: View, node: Node) -> bool:
        """Whether the sizes that lay a view out are known before `node` runs."""
        if not self.definers:
            return True
        names = set[str]().union(*map(dims.names, (*view.shape, *view.strides, view.offset)))
        return names.isdisjoint(node.op.defines) and self._is_known(names, node)

    def _parts(self, node: Node) -> list[tuple[Value, View]]:
        """Where each operand of a pad or a concatenation lies in its result."""
        op, whole = node.op, self._destination(node.outputs[0])
        if isinstance(op, prim.Pad):
            starts = [before for before, _ in op.widths]
            return [(node.inputs[0], whole.slice(starts, node.inputs[0].shape))]
        assert isinstance(op, prim.Concat)
        parts, axis = [], op.axis % len(whole.shape)
        start: Size = 0
        for part in node.inputs:
            size = part.shape[axis]
            parts.append((part, whole.along(axis, start, size)))
            start += size
        return parts

    def _schedule(self, node: Node) -> None:
        op, result = node.op, node.outputs[0]
        if result in self.groups:
            group, output = self.groups[result], self._destination(result)
            epilogue = build_epilogue(group, output, self._view, self.ranges, self.isa, self.status)
            hint = group.anchor and producer(group.anchor.inputs[0], Centered)
            self._add(
                group.anchor, [result], epilogue, [self._view(hint.inputs[1])] if hint else []
            )
        elif isinstance(op, prim.Scan):
            self._scan(node, op)
        elif isinstance(op, prim.If):
            self._branch(node, op)
        elif isinstance(op, prim.DefineSize):
            self.views[result] = view = self._flag(node.inputs[0])
            expected = "negative" if op.most is None else f"outside 0 to {op.most}"
            status = self.status.number(f"{node.label}: a size is {expected}")
            self.steps.append(
                Define({op.size: None}, self._no_room(), True, op.most, status, condition=view)
            )
        elif isinstance(op, Require | Centered):
            self.views[result] = self._view(node.inputs[0])
        elif isinstance(op, prim.Check):
            status = self.status.number(f"{node.label}: {op.complaint}")
            self.steps.append(Guard(status, condition=self._flag(node.inputs[1])))
            self.views[result] = self._view(node.inputs[0])
        elif isinstance(op, prim.Pad | prim.Concat):
            self.views[result] = self._destination(result)
            for part, view in self._parts(node):
                self.move(self._view(part), view)
            if isinstance(op, prim.Pad):
                self._add(node, [result], None)
        elif isinstance(
            op, prim.Identity | prim.Reshape | prim.Transpose | prim.Broadcast | prim.Slice
        ):
            self.views[result] = self._moved(op, self._view(node.inputs[0]), result.shape)
        elif isinstance(op, prim.Scatter):
            self._scatter(node)
        elif isinstance(op, prim.Call):
            failure = self.status.code(f"the C function {op.function} failed at {self.name!r}")
            self._add(node, node.outputs, None, (self.status.view, failure))
        elif not isinstance(op, FUSABLE):
            self._add(node, node.outputs, None)

    def _moved(self, op: prim.Primitive, x: View, shape: Shape) -> View:
        if isinstance(op, prim.Transpose):
            return x.transpose(op.axes)
        if isinstance(op, prim.Broadcast):
            return x.broadcast(shape)
        if isinstance(op, prim.Slice):
            return x.slice(op.starts, shape, op.steps)
        return x.reshape(shape) or self._copy(x).split(shape)

    def _scatter(self, node: Node) -> None:
        """Store into a copy, which aliasing drops if nothing else needs the operand."""
        x, indices, updates = map(self._view, node.inputs)
        whole = self.views[node.outputs[0]] = self._destination(node.outputs[0])
        tasks = self.waiting[node.outputs[0]] = copy_tasks(self.name, self.isa, x, whole)
        if 0 not in updates.shape:
            operands = (whole, indices, updates)
            tasks.append(Task(self.name, self.isa, node.op, operands, (whole,), None))

    def _flag(self, condition: Value) -> View:
        """Where the entry point can read a scalar. Constants are laid out only for kernels."""
        view = self._view(condition)
        return view if view.buffer.data is None else self._copy(view)

    def _within(
        self, body: Graph, sources: Sequence[View], results: Sequence[View], preamble: str = ""
    ) -> Scheduler:
        inner = Scheduler(body, self.isa, self.status)
        inner.name, inner.preamble = self.name, preamble or self.preamble
        inner.run(sources, results)
        return inner

    def _resize(
        self, names: Sequence[str], sources: Sequence[View], places: Sequence[View]
    ) -> None:
        """Move each source to its place, whose axes of these names take the source's sizes."""
        sizes: dict[str, Size] = {}
        for source, place in zip(sources, places, strict=True):
            for size, axis in zip(source.shape, place.shape, strict=True):
                if isinstance(axis, Dim) and axis.name is not None and axis.name in names:
                    sizes.setdefault(axis.name, size)
        # The sources may be laid out by the sizes that the names had so far.
        self.steps += [Define(sizes, self._no_room(), takes_effect=False)] if sizes else []
        new = dims.Substitution(sizes)
        for source, place in zip(sources, places, strict=True):
            place = place.restride([*map(new, place.shape)], [*map(new, place.strides)])
            self.move(self._fitted(source, place.shape), place)
        self.steps += [Define(sizes, self._no_room())] if sizes else []

    def _branch(self, node: Node, op: prim.If) -> None:
        condition, operands = self._flag(node.inputs[0]), list(map(self._view, node.inputs[1:]))
        results = list(map(self._destination, node.outputs))
        self.views.update(zip(node.outputs, results, strict=True))
        blocks = []
        for body in (op.then, op.otherwise):
            pairs = zip(results, body.outputs, strict=True)
            own = [view if self._is_placed(view, node) else _new(x) for view, x in pairs]
            inner = self._within(body, operands, own, _UNFIT_BRANCH)
            inner._resize(op.varying, own, results)
            blocks.append(inner.steps)
        self.steps.append(Branch(blocks=tuple(blocks), condition=condition))

    def _scan(self, node: Node, op: prim.Scan) -> None:
        counter = Counter(op.length, op.reverse)
        operands = [self._view(value) for value in node.inputs]
        carries = [_new(value) for value in node.outputs[: op.carries]]
        stacks = [_new(value) for value in node.outputs[op.carries :]]
        self.views.update(zip(node.outputs, (*carries, *stacks), strict=True))
        self._resize(op.growing, operands[: op.carries], carries)
        counting: list[Task | Control[Task]] = []
        if op.steps and op.steps in self.counted:
            self.steps.append(Define({op.steps: 0}, self._no_room()))
            counting.append(Define({op.steps: Dim.named(op.steps) + 1}, self._no_room()))
        if counter.length == 0:
            return

        def entry(view: View) -> View:
            outer, stride = view.buffer, view.strides[0] * view.dtype.itemsize
            moving = Buffer(outer.space, 0, parent=outer, counter=counter, stride=stride)
            return View(moving, view.dtype, view.shape[1:], view.strides[1:], view.offset)

        rest = operands[op.carries :]
        # Constants are laid out per kernel, so a constant sequence moves to the arena first.
        sequences = [v if v.buffer.data is None else self._copy(v) for v in rest[: op.sequences]]
        for view in sequences if op.length is not None else ():
            self._fitted(view, (op.length or 0, *view.shape[1:]))
        following = [_new(value) for value in op.body.outputs[: op.carries]]
        body = self._within(
            op.body,
            [*carries, *map(entry, sequences), *rest[op.sequences :]],
            [*following, *map(entry, stacks)],
        )
        body._resize(op.growing, following, carries)
        lasting = [view.buffer.root for view in (*carries, *sequences, *rest, *stacks)]
        going, steps = carries[0] if op.steps else None, [*counting, *body.steps]
        self.steps.append(Repeat(counter, blocks=(steps,), condition=going, lasting=lasting))

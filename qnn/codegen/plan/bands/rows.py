"""Cuts a task into bands of its result's rows, and says which bytes each row touches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import attrs

from qnn.codegen.plan.epilogue import Indexed, Pooled
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import Buffer, Space, View
from qnn.ir import dims
from qnn.op import prim


class Access(NamedTuple):
    """Row `y` of a result touches `span` bytes of the buffer at most, from `first + y * step`."""

    buffer: Buffer
    first: int
    step: int
    span: int

    def end(self, row: int) -> int:
        return self.first + row * self.step + self.span


class _Window(NamedTuple):
    """A row of the result reads `size` rows of `view`, and the next starts `stride` further."""

    view: View
    stride: int = 1
    size: int = 1
    #: The counts and strides of a pool's loops around each element.
    taps: tuple[tuple[int, ...], ...] = ()

    def rows(self, axis: int, count: int) -> View:
        return self.view.along(axis, 0, (count - 1) * self.stride + self.size)

    def access(self, axis: int) -> Access:
        view, width = self.rows(axis, 1), self.view.dtype.itemsize
        (offset,), shape, strides = map(dims.static, ([view.offset], view.shape, view.strides))
        reaches = [(n - 1) * by for n, by in (*zip(shape, strides, strict=True), *self.taps)]
        first, span = offset + sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + 1
        return Access(view.buffer, first * width, strides[axis] * self.stride * width, span * width)


@attrs.frozen(eq=False)
class RowTask:
    """A task whose rows, along the first axis that has several, can be computed apart."""

    task: Task
    axis: int
    height: int
    #: Of the product's x, if there is one, and then of the epilogue's views.
    windows: tuple[_Window, ...]
    write: Access
    #: Of all but constants. What every row reads whole has a step of 0.
    reads: tuple[Access, ...]

    @staticmethod
    def of(task: Task) -> RowTask | None:
        if (epilogue := task.epilogue) is None or not task.is_static:
            return None
        shape = dims.static(epilogue.shape)
        axis = next((axis for axis, size in enumerate(shape[:-1]) if size != 1), None)
        if axis is None or 0 in shape or (product := _product_windows(task, axis)) is None:
            return None
        own = [_Window(view) for view in epilogue.views]
        for leaf in epilogue.leaves.values():
            if isinstance(leaf, Indexed) and epilogue.views[leaf.view].buffer.data is None:
                return None
            if isinstance(leaf, Pooled):
                own[leaf.view] = own[leaf.view]._replace(taps=tuple(map(dims.static, leaf.taps)))
        write, *reads = (window.access(axis) for window in (*own, *product))
        reads += [Access(x.buffer, 0, 0, 0) for x in (*task.operands[1:], *epilogue.extras)]
        if (
            write.buffer.space is Space.STATE
            or write.step <= 0
            or write.first % write.step + write.span > write.step
            or any(x.step < 0 or (x.step and x.buffer.data is not None) for x in reads)
            or any(x.buffer is write.buffer for x in reads)
        ):
            return None
        variable = tuple(each for each in reads if each.buffer.data is None)
        return RowTask(task, axis, shape[axis], (*product, *own), write, variable)

    def band(self, rows: int, moved: Callable[[View, int], View]) -> Task:
        """The task for the first rows. `moved` takes each view, and its bytes from row to row."""
        task, views = self.task, []
        for window in self.windows:
            view, step = window.rows(self.axis, rows), window.access(self.axis).step
            views.append(moved(view, step) if step else view)
        operands = (views.pop(0), *task.operands[1:]) if task.op else ()
        assert task.epilogue is not None
        epilogue = task.epilogue.over(views)
        return attrs.evolve(task, operands=operands, results=(views[0],), epilogue=epilogue)


def _product_windows(task: Task, axis: int) -> list[_Window] | None:
    """None if the op is not one that bands can cut."""
    if (op := task.op) is None:
        return []
    if not isinstance(op, prim.Conv | prim.MatMul):
        return None
    x, w = task.operands[:2]
    if isinstance(op, prim.MatMul):
        assert task.epilogue is not None
        alike = x.shape[:-1] == task.epilogue.shape[:-1] and len(w.shape) == 2
        return [_Window(x)] if alike else None
    if axis == 0:
        return [_Window(x)]
    size = (dims.static(w.shape)[axis] - 1) * op.dilation[axis - 1] + 1
    return [_Window(x, op.strides[axis - 1], size)]

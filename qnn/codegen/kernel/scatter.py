"""Stores entries at run-time indices, into a buffer that already holds the rest."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit import access
from qnn.codegen.emit.access import Point
from qnn.codegen.emit.arithmetic import combine
from qnn.codegen.emit.frame import Frame
from qnn.codegen.llvm.text import Index
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, merge_axes
from qnn.ir import dims
from qnn.op import prim


@attrs.frozen
class Scatter(KernelPlan):
    """The views' axes are those of the work items, the indexed one, and those of an entry."""

    takes_open_sizes = True

    target: View
    updates: View
    indices: View
    axis: int
    combine: str

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(op := task.op, prim.Scatter):
            (_, indices, updates), (target,) = task.operands, task.results
            axis = op.axis % len(target.shape)
            target, updates = _with_merged_entries([target, updates], axis + 1)
            plan = cls(target, updates, indices, axis, op.combine)
            yield Candidate.only(Call.of(plan, dims.product(updates.shape), 0))

    @property
    def algorithm(self) -> str:
        return "scatter"

    def emit(self, frame: Frame) -> None:
        fn, shape = frame.fn, self.updates.shape
        with frame.items(shape[: self.axis]) as outer, fn.loop(shape[self.axis]) as entry:
            index = fn.load(frame.pointer(self.indices, [entry.index]), self.indices.dtype, 1)
            place = fn.extract(fn.resize(index, fn.index_dtype), 0)
            self._entry(frame, [*outer, place], [*outer, entry.index])

    def _entry(self, frame: Frame, to: list[Index], of: list[Index]) -> None:
        fn, size = frame.fn, self.updates.shape[len(of)]
        if len(of) < len(self.updates.shape) - 1:
            with fn.loop(size) as loop:
                self._entry(frame, [*to, loop.index], [*of, loop.index])
            return
        # A last vector that stepped back would combine some elements twice.
        lanes = frame.isa.target.vector_bytes // self.target.dtype.itemsize
        whole, rest = size // lanes, size % lanes
        tail = (1, rest) if isinstance(rest, int) else (rest, 1)
        for start, (count, width) in ((0, (whole, lanes)), (whole * lanes, tail)):
            if count != 0 and width != 0:
                with fn.loop(count) as loop:
                    column = fn.add(fn.times(loop.index, width), start)
                    self._vector(frame, [*to, column], [*of, column], width, lanes)

    def _vector(
        self, frame: Frame, to: list[Index], of: list[Index], count: int, lanes: int
    ) -> None:
        fn, place, lanes = frame.fn, frame.pointer(self.target, to), lanes if count > 1 else 1
        x = access.load(fn, self.updates, frame.pointer(self.updates, of), count, lanes)
        if self.combine != "none":
            old = access.load(fn, self.target, place, count, lanes, fixed=False)
            x = combine(fn, self.combine, old, x)
        access.store(fn, self.target, place, [Point((0,) * len(to), count)], x, lanes)


def _with_merged_entries(views: list[View], first: int) -> list[View]:
    """The axes from `first` on become as few as they can, but at least one."""
    entries = [view.restride(view.shape[first:], view.strides[first:]) for view in views]
    merged = merge_axes(entries, len(entries[0].shape))
    return [
        view.restride(
            (*view.shape[:first], *(entry.shape or [1])),
            (*view.strides[:first], *(entry.strides or [1])),
        )
        for view, entry in zip(views, merged, strict=True)
    ]

"""Fills the border of a padded buffer, whose inside its producer writes."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit import access
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, least_length
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, merge_axes
from qnn.dtypes import BOOL, UINT8
from qnn.ir import Shape, dims
from qnn.op import prim

_UNROLLED = 4


@attrs.frozen
class Border(KernelPlan):
    takes_open_sizes = True

    whole: View
    widths: tuple[Shape, ...]
    fill: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, prim.Pad):
            (inside, fill), (whole,) = task.operands, task.results
            plan = cls(whole, task.op.widths, fill)
            yield Candidate.only(
                Call.of(plan, dims.product(whole.shape) - dims.product(inside.shape), 0)
            )

    @property
    def algorithm(self) -> str:
        return "border"

    def emit(self, frame: Frame) -> None:
        whole, fill = self.whole, self.fill
        lanes = frame.isa.target.vector_bytes // whole.dtype.itemsize
        value = access.load(frame.fn, fill.broadcast((1,)), frame.pointer(fill), 1, lanes)
        value = frame.fn.resize(value, UINT8) if value.dtype == BOOL else value
        rest = whole
        for axis, (before, after) in enumerate(self.widths):
            size = whole.shape[axis]
            for start, count in ((0, before), (size - after, after)):
                if count:
                    slab = rest.along(axis, start, count)
                    (slab,) = merge_axes([slab], len(slab.shape))
                    if not slab.shape or not slab.has_dense_rows:
                        slab = slab.split((*slab.shape, 1))
                    shift = (slab.offset - whole.offset) * whole.dtype.itemsize
                    _fill(frame, slab, 0, frame.pointer(whole).plus(shift), value)
            rest = rest.along(axis, before, size - before - after)


def _fill(frame: Frame, slab: View, axis: int, base: Pointer, value: Vec) -> None:
    fn, size, stride = frame.fn, slab.shape[axis], slab.strides[axis] * slab.dtype.itemsize
    if axis < len(slab.shape) - 1:
        with fn.loop(size) as loop:
            _fill(frame, slab, axis + 1, fn.advance(base, loop.index, stride), value)
        return
    least = least_length(size)
    tiling = Tiling(size, min(value.lanes, 1 << least.bit_length() - 1))
    piece = fn.shuffle(value, range(tiling.tile))

    def put(index: Index) -> None:
        fn.store(fn.advance(base, tiling.start(fn, index), stride), piece)

    if isinstance(tiling.count, int) and tiling.count <= _UNROLLED:
        for index in range(tiling.count):
            put(index)
        return
    with fn.loop(tiling.count) as loop:
        put(loop.index)

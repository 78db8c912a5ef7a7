"""Reads rows of a blocked matrix as floats, from the packing that its products read."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.blocked.layout import Layout
from qnn.codegen.kernel.blocked.unpacking import Place, Stretch, each_stretch
from qnn.codegen.llvm.text import Vec
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View
from qnn.dtypes import INT32
from qnn.ir import dims
from qnn.op import prim
from qnn.op.support.blocks import RUN

_CYCLES_PER_WEIGHT = 2


@attrs.frozen
class BlockedRows(KernelPlan):
    takes_open_sizes = True

    layout: Layout
    w: View
    indices: View
    rows: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, prim.BlockedGather):
            (indices,), (rows,), weights = task.operands, task.results, task.op.weights
            layout, count = Layout.of(weights, task.isa)[0], dims.product(rows.shape)
            plan = cls(layout, layout.view(weights), indices, rows)
            yield Candidate.only(Call.of(plan, count, typical(count) * _CYCLES_PER_WEIGHT))

    @property
    def algorithm(self) -> str:
        return f"blocked rows {self.layout.encoding}"

    def emit(self, frame: Frame) -> None:
        fn, layout, panels = frame.fn, self.layout, self.layout.panels
        with frame.items(self.indices.shape) as item:
            index = fn.load(frame.pointer(self.indices, item), INT32, 1)
            row = fn.as_index(fn.extract(fn.clamp(index, 0, layout.filters - 1), 0))
            panel, _ = fn.unravel(row, [panels.count, panels.tile])
            lane = fn.add(row, fn.times(panels.start(fn, panel), -1))
            source = frame.pointer(self.w, [panel])

            def copy(place: Place, nothing: list[Vec]) -> list[Vec]:
                stretch = Stretch(frame, layout, source, place, lane)
                into = frame.pointer(self.rows, [*item, fn.times(place.index, RUN)])
                for at in range(RUN):
                    fn.store(into.plus(at * 4 * self.rows.strides[-1]), stretch.real(at))
                return nothing

            each_stretch(fn, layout, RUN, [], copy)

"""The least and the greatest entry of each of a few parts of a list."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.llvm.text import Index, Vec, splat
from qnn.codegen.passes import extremes
from qnn.codegen.passes.extremes import PARTS
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, ceil_div
from qnn.dtypes import FLOAT32

_VECTORS = 4


@attrs.frozen
class Extremes(KernelPlan):
    takes_open_sizes = True

    x: View
    ends: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, extremes.Extremes):
            (x,), copies = task.operands, Copies()
            plan = cls(x if x.has_dense_rows else copies.dense(x), *task.results)
            call = Call.of(plan, x.shape[0], typical(x.shape[0]) / task.isa.lanes)
            yield Candidate(call.cycles, lambda: [call], copies)

    @property
    def algorithm(self) -> str:
        return "extremes"

    def emit(self, frame: Frame) -> None:
        fn, (length,), width = frame.fn, self.x.shape, _VECTORS * frame.isa.lanes
        steps = (fn.minimum, fn.maximum)

        def widened(ends: list[Vec], stop: Index, start: Index) -> list[Vec]:
            lanes = ends[0].lanes
            with fn.loop_if_any(stop, ends, start) as loop:
                x = fn.load(frame.pointer(self.x, [fn.times(loop.index, lanes)]), FLOAT32, lanes)
                loop.values = [step(end, x) for step, end in zip(steps, loop.values, strict=True)]
            return loop.values

        with frame.items([PARTS]) as (part,):
            whole = length // width
            share = ceil_div(whole, PARTS)
            stop = fn.at_most(fn.times(fn.add(part, 1), share), whole)
            ends = widened([splat(0, FLOAT32, width)] * 2, stop, fn.times(part, share))
            ends = [fn.fold(end, step) for step, end in zip(steps, ends, strict=True)]
            # Every part takes the few last entries, which does no harm.
            ends = widened(ends, fn.index(length), fn.index(whole * width))
            for row, end in enumerate(ends):
                fn.store(frame.pointer(self.ends, [row, part]), end)

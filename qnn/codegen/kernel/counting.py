"""The kernels that turn open sizes into data. With known sizes, both results are constants."""

from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View
from qnn.dtypes import BOOL, INT64, UINT8
from qnn.ir import Shape
from qnn.op import prim


@attrs.frozen
class Iota(KernelPlan):
    takes_open_sizes = True

    result: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, prim.Iota):
            yield Candidate.only(Call.of(cls(*task.results), task.op.length, 0))

    @property
    def algorithm(self) -> str:
        return "iota"

    def emit(self, frame: Frame) -> None:
        fn, dtype = frame.fn, self.result.dtype
        with frame.items(self.result.shape) as (index,):
            x = fn.spread_index(index, fn.index_dtype, 1)
            if dtype == BOOL:
                x = fn.resize(fn.compare("ne", x, 0), UINT8)
            else:
                x = fn.convert("sitofp", x, dtype) if dtype.kind == "f" else fn.resize(x, dtype)
            fn.store(frame.pointer(self.result, [index]), x)


@attrs.frozen
class Sizes(KernelPlan):
    takes_open_sizes = True

    sizes: Shape
    result: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, prim.Sizes):
            yield Candidate.only(Call.of(cls(task.op.sizes, *task.results), len(task.op.sizes), 0))

    @property
    def algorithm(self) -> str:
        return "sizes"

    def emit(self, frame: Frame) -> None:
        for at, size in enumerate(self.sizes):
            frame.fn.store(frame.pointer(self.result, [at]), frame.fn.spread_index(size, INT64, 1))

"""Calls a C function from outside, on dense operands."""

import math
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.llvm.text import scalar_type
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, dense_strides
from qnn.dtypes import INT32
from qnn.op import prim


@attrs.frozen
class External(KernelPlan):
    symbol: str
    #: The operands, then the results.
    arguments: tuple[View, ...]
    by_value: tuple[bool, ...]
    status: View
    #: What goes into `status` if the function fails.
    failure: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if isinstance(task.op, prim.Call):
            *operands, status, failure = task.operands
            copies = Copies()
            dense = [view if _is_dense(view) else copies.dense(view) for view in operands]
            by_value = (*task.op.by_value, *[False] * len(task.results))
            plan = cls(task.op.function.name, (*dense, *task.results), by_value, status, failure)
            call = Call.of(plan, math.prod(task.results[0].shape), 0)
            yield Candidate(0, lambda: [call], copies)

    @property
    def algorithm(self) -> str:
        return f"external {self.symbol}"

    def emit(self, frame: Frame) -> None:
        fn, types, given = frame.fn, [], []
        for view, by_value in zip(self.arguments, self.by_value, strict=True):
            pointer, type_ = frame.pointer(view), scalar_type(view.dtype) if by_value else "ptr"
            given.append(fn.load_scalar(pointer, type_) if by_value else fn.address(pointer))
            # 64-bit RISC-V passes 32-bit integers so extended, and others do not mind.
            types.append("i32 signext" if type_ == "i32" else type_)
        fn.declarations.add(f"declare i32 @{self.symbol}({', '.join(types)})")
        arguments = ", ".join(f"{type_} {each}" for type_, each in zip(types, given, strict=True))
        outcome = fn.emit(f"call i32 @{self.symbol}({arguments})")
        with fn.when(fn.emit(f"icmp ne i32 {outcome}, 0")):
            fn.store(frame.pointer(self.status), fn.load(frame.pointer(self.failure), INT32, 1))


def _is_dense(view: View) -> bool:
    return view.same_elements(view.restride(view.shape, dense_strides(view.shape)))

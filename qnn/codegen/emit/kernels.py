"""The functions of a model's kernels. Each distinct plan is emitted once."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import attrs

from qnn.codegen.emit.frame import Code, Frame
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.selection import Choose
from qnn.codegen.plan.task import Task
from qnn.codegen.target import Isa

ARGUMENTS = "(ptr %args, i32 %begin, i32 %end, ptr %scratch)"

#: Takes each kernel's text, with all that it calls, as soon as it is written.
Listener: TypeAlias = Callable[[Iterable[str]], None]


class Kernels:
    def __init__(self, isa: Isa, listener: Listener | None = None) -> None:
        #: By body, since plans whose code came out equal share one function.
        self.names: dict[str, str] = {}
        self._isa, self._listener, self._codes = isa, listener, dict[KernelPlan, Code]()
        # Code depends on its plan alone, and not on the typical sizes that selection sets.
        self._context = contextvars.copy_context()

    def code_of(self, plan: KernelPlan) -> Code:
        if (code := self._codes.get(plan)) is None:
            self._context.run(plan.emit, frame := Frame(self._isa))
            code = self._codes[plan] = frame.finish()
            kind = plan.algorithm.split()[0]
            name = self.names.setdefault(code.body, f"@{kind}{len(self.names)}")
            if self._listener:
                self._listener([*sorted(code.declarations), self._function(name, code.body)])
        return code

    def functions(self) -> list[str]:
        return [self._function(name, body) for body, name in self.names.items()]

    def emitting(self, choose: Choose) -> Choose:
        """The same choices, each emitted at once, so that a listener need not wait for the rest."""
        if self._listener is None or self._isa.target.small:  # whose bands try many choices
            return choose

        def choose_and_emit(task: Task, candidates: Sequence[Candidate]) -> Candidate:
            chosen = choose(task, candidates)
            return attrs.evolve(chosen, build=lambda: self._emitted(chosen.build()))

        return choose_and_emit

    def _emitted(self, calls: Sequence[Call]) -> Sequence[Call]:
        for call in calls:
            self.code_of(call.plan)
        return calls

    def _function(self, name: str, body: str) -> str:
        attributes = " ".join(["nounwind", "noinline", *self._isa.kernel_attributes])
        return f"define internal void {name}{ARGUMENTS} {attributes} {{\n{body}\n}}"

"""Chooses the kernel, the dot step and the tile of every task."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import attrs

from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Control, Task, copy_tasks
from qnn.errors import UnsupportedError

Choose = Callable[[Task, Sequence[Candidate]], Candidate]


def cheapest(task: Task, candidates: Sequence[Candidate]) -> Candidate:
    """Of equals, the first."""
    return min(candidates, key=lambda candidate: candidate.cost)


def candidates_for(task: Task, kernels: Sequence[type[KernelPlan]]) -> list[Candidate]:
    able = [kernel for kernel in kernels if kernel.takes_open_sizes or task.is_static]
    candidates = [candidate for kernel in able for candidate in kernel.candidates(task)]
    if not candidates:
        what = f"{task.op.name} {task.name!r}" if task.op else repr(task.name)
        kernel = "kernel" if task.is_static else "kernel for open sizes"
        raise UnsupportedError(f"{what} has no {kernel} on the target {task.isa.target.name!r}")
    return candidates


def select(
    steps: Sequence[Task | Control[Task]], kernels: Sequence[type[KernelPlan]], choose: Choose
) -> Iterator[Call | Control[Call]]:
    for task in steps:
        if isinstance(task, Control):
            blocks = tuple(list(select(block, kernels, choose)) for block in task.blocks)
            yield attrs.evolve(cast(Control[Call], task), blocks=blocks)
            continue
        chosen = choose(task, candidates_for(task, kernels))
        for source, destination in chosen.copies:
            yield from select(copy_tasks(task.name, task.isa, source, destination), kernels, choose)
        for call in chosen.build():
            yield attrs.evolve(call, name=task.name)

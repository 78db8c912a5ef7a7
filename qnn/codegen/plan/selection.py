"""Chooses the kernel, the dot step and the tile of every task."""

from collections.abc import Callable, Iterator, Sequence

import attrs

from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.task import Repeat, Task, copy_tasks
from qnn.errors import UnsupportedError

Choose = Callable[[Task, Sequence[Candidate]], Candidate]


def cheapest(task: Task, candidates: Sequence[Candidate]) -> Candidate:
    """Of equals, the first."""
    return min(candidates, key=lambda candidate: candidate.cost)


def select(
    steps: Sequence[Task | Repeat[Task]], kernels: Sequence[type[KernelPlan]], choose: Choose
) -> Iterator[Call | Repeat[Call]]:
    for task in steps:
        if isinstance(task, Repeat):
            yield Repeat(task.counter, list(select(task.steps, kernels, choose)), task.lasting)
            continue
        candidates = [candidate for kernel in kernels for candidate in kernel.candidates(task)]
        if not candidates:
            what = f"{task.op.name} {task.name!r}" if task.op else repr(task.name)
            raise UnsupportedError(f"{what} has no kernel on the target {task.isa.target.name!r}")
        chosen = choose(task, candidates)
        for source, destination in chosen.copies:
            yield from select(copy_tasks(task.name, task.isa, source, destination), kernels, choose)
        for call in chosen.build():
            yield attrs.evolve(call, name=task.name)

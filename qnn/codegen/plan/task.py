"""The work of one kernel, before it is known which kernel does it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import attrs

from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.outlining import copy_epilogue
from qnn.codegen.plan.views import Buffer, Counter, View
from qnn.codegen.target import Isa
from qnn.ir import Op

Step = TypeVar("Step")


@attrs.frozen(eq=False)
class Task:
    """A fused group, a copy, or a node that fuses with nothing."""

    name: str
    isa: Isa
    #: The group's product or the lone node's op. None if the epilogue is all that there is to do.
    op: Op | None
    operands: tuple[View, ...]
    results: tuple[View, ...]
    #: None for a lone node.
    epilogue: Epilogue | None


def copy_tasks(name: str, isa: Isa, source: View, destination: View) -> list[Task]:
    """One task, or none if there is nothing to move."""
    if 0 in source.shape or source.same_elements(destination):
        return []
    return [Task(name, isa, None, (), (destination,), copy_epilogue(source, destination))]


@attrs.frozen(eq=False)
class Repeat(Generic[Step]):
    """A loop over tasks, or over the calls that they become."""

    counter: Counter
    steps: list[Step | Repeat[Step]]
    #: The buffers whose contents must outlast an iteration.
    lasting: list[Buffer]


def flatten(steps: Sequence[Step | Repeat[Step]]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Repeat):
            inner: Sequence[Step | Repeat[Step]] = step.steps
            yield from flatten(inner)
        else:
            yield step

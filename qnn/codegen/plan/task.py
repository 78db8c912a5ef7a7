"""The work of one kernel, before it is known which kernel does it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import attrs

from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.outlining import copy_epilogue
from qnn.codegen.plan.views import Beat, Buffer, Counter, View
from qnn.codegen.target import Isa
from qnn.ir import Op, Size
from qnn.ir.dims import Condition
from qnn.op import prim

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

    @property
    def center(self) -> View | None:
        """What most of a product's x, or of each row, is near. It follows the op's operands."""
        is_product = isinstance(self.op, prim.Conv | prim.MatMul)
        return self.operands[4] if is_product and len(self.operands) > 4 else None

    @property
    def is_static(self) -> bool:
        inner = (*self.epilogue.views, *self.epilogue.extras) if self.epilogue else ()
        return all(view.is_static for view in (*self.operands, *self.results, *inner))


def copy_tasks(name: str, isa: Isa, source: View, destination: View) -> list[Task]:
    """One task, or none if there is nothing to move."""
    if 0 in source.shape or source.same_elements(destination):
        return []
    return [Task(name, isa, None, (), (destination,), copy_epilogue(source, destination))]


@attrs.frozen(eq=False, kw_only=True)
class Control(Generic[Step]):
    """A step that decides which others run. Those are tasks, or the calls that they become."""

    blocks: tuple[list[Step | Control[Step]], ...] = ()
    #: The bool that it tests, or the other scalar that it reads.
    condition: View | None = None
    #: The buffers whose contents must last from its start to its end.
    lasting: Sequence[Buffer] = ()


@attrs.frozen(eq=False)
class Repeat(Control[Step]):
    """A loop over one block, which ends early once its condition, if it has one, is false."""

    counter: Counter


@attrs.frozen(eq=False)
class Every(Control[Step]):
    """Inside a loop, runs its block at the steps at which the beat takes each of its values."""

    beat: Beat


@attrs.frozen(eq=False)
class Branch(Control[Step]):
    """Runs the first of two blocks if the condition holds, or else the second."""


@attrs.frozen(eq=False)
class Guard(Control[Step]):
    """Ends the call with this status, unless the condition holds."""

    status: int


@attrs.frozen(eq=False)
class SizeGuard(Control[Step]):
    """Ends the call with the status of the first condition that does not hold."""

    statuses: Mapping[Condition, int]


@attrs.frozen(eq=False)
class Define(Control[Step]):
    """Gives open sizes their values, all at once. None stands for the int64 at `condition`.

    The call ends if a value is outside the range that the caller has provided memory for.
    """

    sizes: Mapping[str, Size | None]
    #: The status for a value outside its range.
    no_room: int
    #: Unless set, it only sees that there is memory for the values.
    takes_effect: bool = True
    #: For a value in memory: the most that it may be, and the status if it is more or negative.
    most: Size | None = None
    status: int = 0


def flatten(steps: Sequence[Step | Control[Step]]) -> Iterator[Step]:
    for step in steps:
        if isinstance(step, Control):
            blocks: Sequence[Sequence[Step | Control[Step]]] = step.blocks
            for block in blocks:
                yield from flatten(block)
        else:
            yield step

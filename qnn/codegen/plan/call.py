"""Kernel plans, which decide all of a kernel's code, and calls, which give a plan its data."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs
import numpy as np

from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import Buffer, Slot, Space, View
from qnn.ir import Size
from qnn.ir.dims import Condition

if TYPE_CHECKING:
    from qnn.codegen.emit.frame import Frame

#: Constants up to this size lie in their call's block of parameters. Larger ones are weights.
_MAX_PARAMETER_BYTES = 32 << 10


class KernelPlan(abc.ABC):
    """The base of every kernel. A subclass is a frozen attrs class, whose fields are its choices.

    Data may enter only through fields that are views, epilogues or tuples of them. `Call.of` swaps
    their buffers for slots, so layers that differ only in their data have equal plans.
    """

    __slots__ = ()
    #: Unless this is set, `candidates` sees only tasks whose views hold no open size.
    takes_open_sizes: ClassVar[bool] = False

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        """The ways in which this kernel can do the task: none, if it does not support it."""
        return iter(())

    @property
    @abc.abstractmethod
    def algorithm(self) -> str:
        """A few words for reports. The first one names the function."""

    @property
    def family(self) -> object:
        """Equal for those plans of a task that differ only in their tiles, and so sum alike."""
        return type(self)

    @property
    def scratch_estimate(self) -> int:
        """The bytes of scratch memory that planning should leave a microcontroller for it."""
        return 0

    @abc.abstractmethod
    def emit(self, frame: Frame) -> None:
        """Write the code, once for all calls with an equal plan."""


class Operand(NamedTuple):
    buffer: Buffer
    #: In bytes.
    offset: Size


@attrs.frozen(eq=False)
class Call:
    plan: KernelPlan
    #: What each of the plan's slots stands for.
    operands: tuple[Operand, ...]
    #: Multiplies plus adds of the direct algorithm, or elements for a kernel without products.
    operations: Size
    #: A rough estimate, which decides whether threads are worth waking.
    cycles: float
    #: The operations at the typical sizes, for which the cycles were estimated.
    typical_operations: int
    #: The call is made only for sizes that meet these.
    when: tuple[Condition, ...] = ()
    name: str = ""

    @staticmethod
    def of(
        plan: KernelPlan, operations: Size, cycles: float, when: Sequence[Condition] = ()
    ) -> Call:
        """Split a plan whose views are of real buffers into a plan without data, and its data."""
        slots: dict[Operand, Slot] = {}

        def in_slot(view: View) -> View:
            buffer, offset = view.buffer, view.offset
            if buffer.data is not None and buffer.data.nbytes <= _MAX_PARAMETER_BYTES:
                operand, slot = Operand(buffer, 0), Slot(Space.CONSTANT, buffer.size, len(slots))
            else:
                operand, offset = Operand(buffer, offset * view.dtype.itemsize), 0
                slot = Slot(Space.ARENA if view.may_overread else Space.CALLER, 0, len(slots))
            return View(
                slots.setdefault(operand, slot), view.dtype, view.shape, view.strides, offset
            )

        plan = _with_views(plan, in_slot)
        operands = (
            Operand(buffer if slot.is_parameter else _as_weights(buffer), offset)
            for (buffer, offset), slot in slots.items()
        )
        return Call(plan, tuple(operands), operations, cycles, typical(operations), tuple(when))


def _with_views(value: Any, change: Callable[[View], View]) -> Any:
    if isinstance(value, View):
        return change(value)
    if isinstance(value, KernelPlan | Epilogue):
        names = (field.name for field in attrs.fields(type(value)) if field.eq)  # type: ignore[arg-type]
        changes = {name: _with_views(getattr(value, name), change) for name in names}
        return attrs.evolve(value, **changes)  # type: ignore[misc]
    return tuple(_with_views(each, change) for each in value) if type(value) is tuple else value


def _as_weights(buffer: Buffer) -> Buffer:
    if (data := buffer.data) is None:
        return buffer
    return Packing(np.asarray, View.of(data)).view(data.shape, data.dtype).buffer


@attrs.frozen(eq=False)
class Candidate:
    """One way to do a task. It costs little until it is built."""

    #: Estimated cycles, leaving out work that all the candidates for a task share.
    cost: float
    build: Callable[[], Sequence[Call]]
    #: The sources and destinations of the copies that must come first.
    copies: Sequence[tuple[View, View]] = ()

    @staticmethod
    def only(*calls: Call) -> Candidate:
        """Several calls are for different sizes, and the first is for the usual ones."""
        return Candidate(calls[0].cycles, lambda: calls)


class Copies(list[tuple[View, View]]):
    """Collects the copies that give a kernel its operands in a layout that it takes."""

    def dense(self, source: View) -> View:
        self.append((source, View.dense(source.shape, source.dtype)))
        return self[-1][1]

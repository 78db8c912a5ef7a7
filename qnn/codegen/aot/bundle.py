"""What the object file, the header and the example must agree on."""

import itertools

import attrs

from qnn.codegen.aot.bounds import OUT_OF_BOUNDS, Bounds
from qnn.codegen.open_sizes import Layout
from qnn.codegen.plan.views import aligned
from qnn.codegen.program import Program
from qnn.codegen.target.machine import Machine
from qnn.ir import Shape, Size, Tensor, Value, dims
from qnn.target import Target

MISPLACED = "an input or output is not at its offset in the arena"


@attrs.frozen(eq=False)
class Bundle:
    #: A C identifier, which starts every symbol and macro.
    name: str
    program: Program
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    target: Target
    machine: Machine
    #: None unless sizes are open.
    bounds: Bounds | None = None
    #: Whether the inputs and outputs lie in the arena.
    inside: bool = False

    @property
    def memory(self) -> Program | Layout:
        return self.bounds.layout if self.bounds else self.program

    @property
    def offsets(self) -> tuple[int, ...]:
        """Of the inputs and outputs in the arena, if they lie there."""
        return self.program.offsets or self._front[:-1]

    @property
    def front_bytes(self) -> int:
        """With open sizes the program places no input or output, so they precede its part."""
        return self._front[-1]

    @property
    def _front(self) -> tuple[int, ...]:
        ports = self.ports.values() if self.inside and self.bounds else ()
        return (0, *itertools.accumulate(aligned(self.size_in_bytes(value)) for value in ports))

    @property
    def arena_bytes(self) -> int:
        """On one thread."""
        return self.front_bytes + self.memory.arena_bytes(1)

    @property
    def errors(self) -> tuple[str, ...]:
        """The messages of the statuses from 1 on."""
        own = [MISPLACED] * self.inside + [OUT_OF_BOUNDS] * bool(self.bounds)
        return (*self.program.errors, *own)

    @property
    def shapes(self) -> list[Shape]:
        """Of the inputs, then of the outputs."""
        outputs = self.bounds.sizes.outputs if self.bounds else [y.shape for y in self.outputs]
        return [*(x.shape for x in self.inputs), *outputs]

    def most(self, size: Size) -> int:
        return self.bounds.most(size) if self.bounds else dims.static([size])[0]

    def size_in_bytes(self, value: Value) -> int:
        return self.most(dims.product(value.shape)) * value.dtype.itemsize

    @property
    def ports(self) -> dict[str, Value]:
        """The tensors by their names in C, which owe nothing to the names in the model."""
        shapes = iter(self.shapes)
        return {
            f"{role}_{index}": Value(Tensor(next(shapes), value.type.element), value.name)
            for role, values in (("input", self.inputs), ("output", self.outputs))
            for index, value in enumerate(values)
        }

"""What the object file, the header and the example must agree on."""

import attrs

from qnn.codegen.aot.bounds import OUT_OF_BOUNDS, Bounds
from qnn.codegen.open_sizes import Layout
from qnn.codegen.program import Program
from qnn.codegen.target.machine import Machine
from qnn.ir import Shape, Size, Tensor, Value, dims
from qnn.target import Target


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

    @property
    def memory(self) -> Program | Layout:
        return self.bounds.layout if self.bounds else self.program

    @property
    def errors(self) -> tuple[str, ...]:
        """The messages of the statuses from 1 on."""
        return (*self.program.errors, OUT_OF_BOUNDS) if self.bounds else self.program.errors

    @property
    def shapes(self) -> list[Shape]:
        """Of the inputs, then of the outputs."""
        outputs = self.bounds.sizes.outputs if self.bounds else [y.shape for y in self.outputs]
        return [*(x.shape for x in self.inputs), *outputs]

    def most(self, size: Size) -> int:
        return self.bounds.most(size) if self.bounds else dims.static([size])[0]

    @property
    def ports(self) -> dict[str, Value]:
        """The tensors by their names in C, which owe nothing to the names in the model."""
        shapes = iter(self.shapes)
        return {
            f"{role}_{index}": Value(Tensor(next(shapes), value.type.element), value.name)
            for role, values in (("input", self.inputs), ("output", self.outputs))
            for index, value in enumerate(values)
        }

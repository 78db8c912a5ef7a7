"""What the object file, the header and the example must agree on."""

import attrs

from qnn.codegen.program import Program
from qnn.codegen.target.machine import Machine
from qnn.ir import Value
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

    @property
    def ports(self) -> dict[str, Value]:
        """The tensors by their names in C, which owe nothing to the names in the model."""
        return {
            f"{role}_{index}": value
            for role, values in (("input", self.inputs), ("output", self.outputs))
            for index, value in enumerate(values)
        }

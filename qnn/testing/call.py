"""One op with the data to run it on."""

from typing import TypeAlias

import attrs
import numpy as np

from qnn import ir
from qnn.dtypes import Array
from qnn.ir import Graph, Op, QType, Value

Argument: TypeAlias = Array | tuple[Array, QType] | Value


@attrs.frozen(eq=False)
class Call:
    """An op, its operands, and an array for each operand that is not a constant."""

    op: Op
    operands: tuple[Value, ...]
    inputs: tuple[Array, ...]

    @staticmethod
    def of(op: Op, *arguments: Argument) -> "Call":
        """Each argument is an array, a pair of integers and their `QType`, or a `qnn.const`."""
        operands, inputs = [], []
        for index, argument in enumerate(arguments):
            if isinstance(argument, Value):
                operands.append(argument)
                continue
            data = ir.const(*argument) if isinstance(argument, tuple) else ir.const(argument)
            operands.append(Value(data.type, f"x{index}"))
            inputs.append(np.asarray(data.data))
        return Call(op, tuple(operands), tuple(inputs))

    @property
    def graph(self) -> Graph:
        inputs = [value for value in self.operands if value.data is None]
        return Graph(inputs, self.op.apply(*self.operands))

    def reference(self) -> tuple[Array, ...]:
        """The op's reference, on the real numbers that the operands stand for."""
        fed = iter(self.inputs)
        reals = []
        for value in self.operands:
            stored = next(fed) if value.data is None else value.data
            reals.append(value.qtype.to_real(stored) if value.qtype else stored)
        with np.errstate(all="ignore"):
            results = self.op.reference(*reals)
        return tuple(map(np.asarray, results if isinstance(results, tuple) else [results]))

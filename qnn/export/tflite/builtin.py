"""The op that stands for one operator of the file, and the rules that lower other ops to it."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import INT32
from qnn.errors import GraphError
from qnn.ir import Op, Tensor, Value, const
from qnn.op.lowering import Function, Lowering

#: Each op's rules, in the order in which they are tried.
RULES: dict[type[Op], list[Lowering]] = {}


@attrs.frozen
class Builtin(Op):
    name: ClassVar[str] = "tflite.builtin"
    operator: str
    result: Tensor
    #: The fields of its options table, by the schema's names.
    options: Mapping[str, Any] = attrs.field(hash=False)

    def infer(self, *operands: Tensor) -> Tensor:
        return self.result


def builtin(operator: str, like: Value | Tensor, *operands: Value, **options: Any) -> Value:
    """An operator whose result has the type of `like`."""
    return Builtin(operator, like.type if isinstance(like, Value) else like, options)(*operands)


def writes(*ops: type[Op]) -> Callable[[Function], Function]:
    """Register `function(b, op, y, *operands)`, where `y` is the type of the result.

    It returns a `builtin`, other ops to write in its place, or `b.decline(reason)`.
    """

    def register(function: Function) -> Function:
        def rule(b: Any, op: Op, *operands: Value) -> Any:
            try:
                return function(b, op, op.infer(*(x.type for x in operands)), *operands)
            except GraphError as error:
                return b.decline(str(error))

        rule.__qualname__ = function.__qualname__
        for op in ops:
            RULES.setdefault(op, []).append(Lowering(rule, None))
        return function

    return register


def ints(numbers: ArrayLike | tuple[Any, ...]) -> Value:
    return const(np.asarray(numbers, INT32))


def need(condition: object, what: str) -> None:
    """Give up on the op unless its operator's kernel can compute it."""
    if not condition:
        raise GraphError(f"the operator takes {what}")

"""Converters by operator name."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from qnn import plugins
from qnn.errors import GraphError
from qnn.frontend.tflite.call import TfliteOperator
from qnn.frontend.tflite.file.schema import OPERATORS
from qnn.ir import Value
from qnn.op.builder import Declined

#: Returns one value for each output. The importer gives each its name and the file's QType.
Converter: TypeAlias = Callable[[TfliteOperator], Value | Sequence[Value] | Declined]
Function = TypeVar("Function", bound=Converter)

CONVERTERS: plugins.Registry[Converter] = plugins.Registry("tflite")


def converter(*names: str) -> Callable[[Function], Function]:
    """Register `function(call)` for builtins such as `ADD`, or for `CUSTOM:<code>`.

    A later converter is tried first, and falls back on an earlier one by declining.
    """
    for name in names:
        if not (name in OPERATORS.values() or str(name).startswith("CUSTOM:")):
            raise GraphError(
                f"converter: {name!r} is no TFLite builtin; a custom operator is 'CUSTOM:<code>'"
            )

    def register(function: Function) -> Function:
        for name in names:
            CONVERTERS.add(name, function, function)
        return function

    return register


def supported_operators() -> list[str]:
    """The names of the operators that the importer takes."""
    return CONVERTERS.names()

"""Converters by operator name."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from qnn.frontend.tflite.call import TfliteOperator
from qnn.ir import Value

#: Returns one value for each output. The importer gives each its name and the file's QType.
Converter: TypeAlias = Callable[[TfliteOperator], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Register a converter for builtins such as `ADD`, or for `CUSTOM:<code>`."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def supported_operators() -> list[str]:
    """The names of the operators that the importer takes."""
    return sorted(CONVERTERS)

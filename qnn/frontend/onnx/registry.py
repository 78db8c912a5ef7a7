"""The converters, by operator name. An operator outside the default domain has it as a prefix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import attrs

from qnn import plugins
from qnn.errors import GraphError
from qnn.frontend.onnx.layout import Bound, Permuted
from qnn.ir import Value
from qnn.op.builder import Declined

if TYPE_CHECKING:
    from qnn.frontend.onnx.call import OnnxNode

#: A node's outputs. A bare value has its axes in the file's order; None is a missing output.
Results: TypeAlias = Value | Permuted | Sequence[Value | Bound | None]
Function = TypeVar("Function", bound="Callable[[OnnxNode], Results | Declined]")


@attrs.frozen
class Converter:
    function: Callable[[OnnxNode], Results | Declined]
    ignores: tuple[str, ...]
    folds: bool
    four_bit: bool


CONVERTERS: plugins.Registry[Converter] = plugins.Registry("onnx")


def converter(
    *names: str,
    ignores: tuple[str, ...] = (),
    folds: bool = True,
    four_bit: bool = False,
) -> Callable[[Function], Function]:
    """Register `function(call)` for operators such as `Conv` or `com.microsoft.Gelu`.

    A node is refused if the function leaves an input unread, or an attribute that is neither
    at its default nor among `ignores`. Unless `folds` is off, a node whose inputs are constants
    becomes a constant. With `four_bit`, 4-bit and 2-bit tensors are accepted, and arrive as bytes.
    A later converter is tried first, and falls back on an earlier one by declining.
    """
    if not (names and all(isinstance(name, str) for name in names)):
        raise GraphError(f"converter: got {names!r}; expected names such as 'com.acme.Swish'")

    def register(function: Function) -> Function:
        entry = Converter(function, ignores, folds, four_bit)
        for name in names:
            CONVERTERS.add(name, entry, function)
        return function

    return register

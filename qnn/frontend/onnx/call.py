"""One node of the file, as its converter sees it."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qnn.dtypes import Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common import operands
from qnn.frontend.onnx.file.constants import read_tensor
from qnn.frontend.onnx.file.protos import AttributeProto, GraphProto, NodeProto, attribute_value
from qnn.frontend.onnx.layout import Bound, Permuted, Stack
from qnn.ir import Shape, Value, dims
from qnn.op.builder import Declined
from qnn.transform.canonicalization import constant_value

if TYPE_CHECKING:
    from qnn.frontend.onnx.scope import Scope


class OnnxNode:
    """Hands out a node's inputs and attributes, checked, and notes which of them were read.

    An attribute without a default is required. docs/extending.md lists the public members.
    """

    def __init__(
        self, node: NodeProto, attributes: Mapping[str, AttributeProto], opset: int, scope: Scope
    ) -> None:
        self.node = node
        self.attributes = attributes
        #: The version of the node's own domain.
        self.opset = opset
        self.scope = scope
        self.unread_inputs = {index for index in range(self.count) if self.has(index)}
        self.unread_attributes = set(attributes)

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def count(self) -> int:
        """The number of inputs, those left empty included."""
        return len(self.node.input)

    def has(self, index: int) -> bool:
        return index < self.count and bool(self.node.input[index])

    def decline(self, reason: str) -> Declined:
        """Return this from a converter to let the next one try."""
        return Declined(reason)

    def with_attributes(self, attributes: Mapping[str, AttributeProto]) -> OnnxNode:
        """The same node with other attributes. What is read there counts as read here."""
        other = copy.copy(self)
        other.attributes = attributes
        return other

    def bound(self, index: int) -> Bound:
        if not self.has(index):
            raise ModelError(f"input {index} is missing")
        self.unread_inputs.discard(index)
        return self.scope.lookup(self.node.input[index])

    def laid(self, index: int) -> Permuted:
        """An input, in whatever order it is stored."""
        found = self.bound(index)
        if not isinstance(found, Permuted):
            raise ModelError(f"input {index} is a sequence; expected a tensor")
        return found

    def sequence(self, index: int) -> list[Permuted]:
        found = self.bound(index)
        if isinstance(found, Permuted):
            raise ModelError(f"input {index} is a tensor; expected a sequence")
        if isinstance(found, Stack):
            raise UnsupportedError(f"the length of input {index} is known only at run time")
        return found

    def all_laid(self) -> list[Permuted]:
        return [self.laid(index) for index in range(max(self.count, 1))]

    def value(self, index: int) -> Value:
        """An input, with its axes in the file's order."""
        return self.laid(index).plain

    def optional(self, index: int) -> Value | None:
        return self.value(index) if self.has(index) else None

    def stored_type(self, index: int) -> int:
        """The ONNX element type of an input that the file stores or that is narrow, or else 0."""
        return self.scope.stored_type(self.node.input[index]) if self.has(index) else 0

    def array(self, index: int) -> Array:
        """An input that must be a constant."""
        data = constant_value(self.value(index))
        if data is None:
            raise self._not_constant(index)
        return data

    def scalar(self, index: int, default: float | None = None) -> float:
        """An input that must be one constant number."""
        if default is not None and not self.has(index):
            return default
        data = self.array(index)
        if data.size != 1:
            raise ModelError(f"input {index} has the shape {data.shape}; expected one number")
        number: float = data.item()
        return number

    def symbols(self, index: int) -> list[Any]:
        """The entries of a short input that depends on constants and shapes alone."""
        entries = self.scope.folder.entries(self.value(index))
        if entries is None:
            raise self._not_constant(index)
        return list(entries.ravel())

    def sizes(self, index: int) -> Shape:
        """Like `symbols`, for integers."""
        value = self.value(index)
        if value.dtype.kind not in "iu":
            raise ModelError(f"input {index} is {value.type}; expected integers")
        return dims.as_shape(self.symbols(index))

    def entries(self, index: int) -> list[operands.Entry]:
        """The integers of a short input. Those that are known only at run time are scalars."""
        return operands.entries_of(self.value(index), self.scope.folder.entries)

    def entry(self, index: int) -> operands.Entry:
        """The same for an input that holds one integer."""
        if len(entries := self.entries(index)) != 1:
            raise ModelError(f"input {index} has {len(entries)} numbers; expected one")
        return entries[0]

    def counts(self, index: int) -> Shape:
        """An input of sizes. One that is known only at run time becomes an open size."""
        return operands.counts(self.scope.sizes, self.entries(index))

    def listed(self, name: str, index: int) -> tuple[int, ...] | None:
        """Integers that older opsets give as an attribute and newer ones as an input."""
        if self.has(index):
            return dims.static(self.sizes(index))
        return self.integers(name) if name in self.attributes else None

    def _not_constant(self, index: int) -> UnsupportedError:
        return UnsupportedError(
            f"input {index} ({self.node.input[index]!r}) is known only at run time; it must be "
            "a constant, or follow from shapes (which load(..., shapes=...) can pin)"
        )

    def _attribute(self, name: str, kind: int, default: object) -> Any:
        self.unread_attributes.discard(name)
        attribute = self.attributes.get(name)
        if attribute is None:
            if default is None:
                raise ModelError(f"the attribute {name!r} is missing")
            return default
        if attribute.type != kind:
            expected = AttributeProto.AttributeType.Name(kind).lower()
            raise ModelError(f"the attribute {name!r} is not of the type {expected}")
        return attribute_value(attribute)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def number(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self._attribute(name, AttributeProto.INTS, default))

    def numbers(self, name: str, default: Sequence[float] | None = None) -> tuple[float, ...]:
        return tuple(self._attribute(name, AttributeProto.FLOATS, default))

    def text(self, name: str, default: str | None = None) -> str:
        return _decoded(self._attribute(name, AttributeProto.STRING, default))

    def texts(self, name: str, default: Sequence[str] | None = None) -> tuple[str, ...]:
        return tuple(map(_decoded, self._attribute(name, AttributeProto.STRINGS, default)))

    def choice(self, name: str, *options: str) -> Any:
        """A string among `options`, of which the first is the default."""
        chosen = self.text(name, options[0])
        if chosen not in options:
            raise UnsupportedError(f"{name} is {chosen!r}; supported are {', '.join(options)}")
        return chosen

    def tensor(self, name: str) -> Array:
        return read_tensor(
            self._attribute(name, AttributeProto.TENSOR, None), self.scope.source.files
        )

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._attribute(name, AttributeProto.GRAPH, None)
        return graph


def _decoded(text: bytes | str) -> str:
    return text.decode(errors="replace") if isinstance(text, bytes) else text

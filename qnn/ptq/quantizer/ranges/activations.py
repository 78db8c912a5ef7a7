"""Chooses the type of each activation.

Tensors that must share parameters form a family. Saturation commutes with the ops that join a
family, so its range need cover only the members that something else reads. That is how the
range of a convolution comes to be that of the ReLU after it.
"""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from qnn.dtypes import DType
from qnn.ir import Node, Op, QType, Value
from qnn.op import nn
from qnn.op.forms import is_activation_function
from qnn.ptq.quantizer.parts import Parts
from qnn.ptq.quantizer.ranges import calibration
from qnn.ptq.quantizer.ranges.calibration import Range
from qnn.ptq.quantizer.ranges.schema import Schema
from qnn.ptq.quantizer.settings import Settings
from qnn.ptq.quantizer.unrounded import head
from qnn.ptq.source.decomposition import Recurrence
from qnn.ptq.source.layers import is_embedding, is_grouped, is_layer
from qnn.ptq.source.naming import is_activation

#: 16 bits have steps to spare for values beyond those that the profile saw.
_HEADROOM = 2


class ActivationTypes:
    def __init__(self, parts: Parts, placed: Mapping[Node, DType], settings: Settings) -> None:
        self._parts, self._placed, self._settings = parts, placed, settings
        self._results = set(parts.graph.results)
        self._head = {x for node in head(parts) if is_layer(node) for x in node.inputs}
        self._families: dict[Value, list[Value]] = {}
        self._types: dict[tuple[Value, DType | None], QType] = {}
        for one, other in self._ties():
            if is_activation(one) and is_activation(other):
                small, large = sorted(map(self._family, (one, other)), key=len)
                if small is not large:
                    large += small
                    self._families.update(dict.fromkeys(small, large))

    def of(self, value: Value, dtype: DType | None = None) -> QType:
        """The type that `value` is stored in, or its type in the precision `dtype`."""
        family = self._family(value)
        if (family[0], dtype) not in self._types:
            schema = attrs.evolve(self._settings.schema, dtype=dtype or self._precision(family))
            self._types[family[0], dtype] = self._choose(family, schema)
        return self._types[family[0], dtype]

    def leaves(self, value: Value) -> bool:
        """Whether the integers of `value`, or of its family, are turned back into floats."""
        return any(reader is None for _, reader in self._reads(self._family(value)))

    def _ties(self) -> Iterator[tuple[Value, Value]]:
        for node in self._placed:
            if isinstance(node.op, Recurrence):
                body = node.op.body
                yield from zip(node.inputs, body.inputs, strict=True)
                yield from zip(node.outputs, body.outputs, strict=True)
                yield from zip(body.inputs[: node.op.carries], body.outputs, strict=False)
            elif self._shares(node):
                yield from ((operand, node.outputs[0]) for operand in node.inputs)

    def _shares(self, node: Node) -> bool:
        joins = isinstance(node.op, Recurrence) or self._settings.role(node.op) == "shared"
        return joins and not is_embedding(node) and node in self._placed

    def _family(self, value: Value) -> list[Value]:
        return self._families.setdefault(value, [value])

    def _reads(self, family: list[Value]) -> Iterator[tuple[Value, Node | None]]:
        """Each member that is read, with the integer node that reads it, or None for a float."""
        for value in family:
            # What was made in float is read in float from there.
            is_stored = value.node in self._placed or value in self._parts.feeders
            if is_stored and value in self._results:
                yield value, None
            for user in self._parts.users[value]:
                if user not in self._placed:
                    yield from [(value, None)] if is_stored else []
                elif not self._shares(user):
                    yield value, user

    def _makers(self, family: list[Value]) -> list[Node]:
        nodes = (value.node for value in family if value.node)
        return [node for node in nodes if node in self._placed and not self._shares(node)]

    def _precision(self, family: list[Value]) -> DType:
        """Layers have the say, since the other ops take operands of either width."""
        readers = [reader for _, reader in self._reads(family) if reader]
        deciding = list(filter(is_layer, readers)) or readers or self._makers(family)
        widths = (self._placed[node] for node in deciding)
        return max(widths, key=lambda dtype: dtype.itemsize, default=self._settings.schema.dtype)

    def _choose(self, family: list[Value], schema: Schema) -> QType:
        makers = self._makers(family)
        from_softmax = makers and all(isinstance(node.op, nn.Softmax) for node in makers)
        if from_softmax and all(value.node in self._placed for value in family):
            return schema.probabilities()
        if len(family) == len(makers) == 1 and self._is_split_by_group(makers[0]):
            return self._by_group(makers[0], schema)
        reads = dict.fromkeys(
            (value, reader.op if reader else None) for value, reader in self._reads(family)
        )
        ranges = [self._range(*read, schema) for read in reads or [(family[0], None)]]
        return schema.activation(min(low for low, _ in ranges), max(high for _, high in ranges))

    def _range(self, value: Value, reader: Op | None, schema: Schema) -> Range:
        # Among scores, the rare large ones are the answer.
        scores = value in self._results or value in self._head or isinstance(reader, nn.Softmax)
        method = calibration.CALIBRATIONS["minmax" if scores else self._settings.calibration]
        low, high = method(self._parts.histogram(value), schema)
        if _is_bounded(value):
            low, high = (-1.0 * (low < 0), 1.0) if value in self._head else (low, high)
        elif schema.dtype.itemsize > 1:
            low, high = low * _HEADROOM, high * _HEADROOM
        if reader and is_activation_function(reader):
            return _without_flat_ends(reader, low, high, schema)
        return low, high

    def _is_split_by_group(self, node: Node) -> bool:
        key = self._parts.keys[node.outputs[0]]
        return (
            not self._settings.integers_only
            and is_grouped(node)
            and key != self._parts.owners[node]
        )

    def _by_group(self, node: Node, schema: Schema) -> QType:
        result, groups = node.outputs[0], attrs.asdict(node.op)["groups"]  # type: ignore[arg-type]
        assert isinstance(width := result.shape[-1], int)
        channels = self._parts.profile.by_channel(self._parts.keys[result], width)
        low, high = (
            channels.low.reshape(groups, -1).min(1),
            channels.high.reshape(groups, -1).max(1),
        )
        each = width // groups
        return schema.activation(low.repeat(each), high.repeat(each), result.rank - 1)


def _is_bounded(value: Value) -> bool:
    return value.node is not None and isinstance(value.node.op, nn.Sigmoid | nn.Tanh | nn.Softmax)


def _without_flat_ends(function: Op, low: float, high: float, schema: Schema) -> Range:
    """Narrow a function's domain to where its result moves by more than a quarter of a step."""
    points = np.linspace(low, high, 4097)
    with np.errstate(all="ignore"):
        results = np.asarray(function.reference(points))
    tolerance = np.ptp(results) / 256**schema.dtype.itemsize / 4
    first = int(np.argmax(np.abs(results - results[0]) > tolerance))
    last = int(np.argmax(np.abs(results[::-1] - results[-1]) > tolerance))
    return float(points[max(first - 1, 0)]), float(points[-max(last, 1)])

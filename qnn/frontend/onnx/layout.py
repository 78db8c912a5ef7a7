"""Tensors whose axes are stored in another order than the file's.

A convolution leaves its result channels-last, a Transpose only relabels axes, and most other ops
work in whatever order they find. Data moves only when an op asks for an order that differs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import attrs

from qnn import interpreter
from qnn.errors import GraphError, UnsupportedError
from qnn.ir import Shape, Value, dims
from qnn.op.builder import Builder

#: For each stored axis, the file's axis that it is, or None for an extra axis of size 1.
Order: TypeAlias = tuple[int | None, ...]
Entry = TypeVar("Entry")

b = Builder()


def channels_last(rank: int) -> Order:
    """The order in which an NCHW or NCW tensor is NHWC."""
    if rank < 3:
        raise GraphError(f"the data has rank {rank}; expected batch, channel and spatial axes")
    if rank > 4:
        raise UnsupportedError(f"{rank - 2} spatial axes are not supported for this operator")
    return (0, 2, 3, 1) if rank == 4 else (0, None, 2, 1)


def folded(value: Value) -> Value:
    """The result of a primitive as a constant, if its operands are constants."""
    node = value.node
    arrays = [each.data for each in node.inputs if each.data is not None] if node else []
    if node is None or not arrays or len(arrays) < len(node.inputs):
        return value
    (data,) = interpreter.evaluate(node, arrays)
    data.flags.writeable = False
    return Value(value.type, node.inputs[0].name, data=data)


def reshaped(value: Value, shape: Sequence[dims.Size]) -> Value:
    return value if tuple(shape) == value.shape else folded(b.reshape(value, shape))


@attrs.frozen(eq=False)
class Permuted:
    """A tensor of the file: `stored`, whose axes are the file's in this `order`."""

    stored: Value
    order: Order
    _arrangements: dict[Order, Value] = attrs.field(factory=dict, init=False)

    @staticmethod
    def of(value: Value | Permuted) -> Permuted:
        """A value whose axes are in the file's order."""
        return value if isinstance(value, Permuted) else Permuted(value, tuple(range(value.rank)))

    @property
    def rank(self) -> int:
        return len(self.order) - self.order.count(None)

    @property
    def shape(self) -> Shape:
        """The shape as the file sees it."""
        return tuple(self.stored.shape[self.order.index(axis)] for axis in range(self.rank))

    @property
    def is_plain(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    @property
    def plain(self) -> Value:
        """The tensor with its axes in the file's order."""
        return self.arranged(range(self.rank))

    @property
    def nhwc(self) -> Value:
        """NCHW or NCW data as NHWC, or OIHW or OIW weights as OHWI."""
        return self.arranged(channels_last(self.rank))

    def position(self, axis: int) -> int:
        """Where an axis of the file, which may count from the back, is stored."""
        return self.order.index(dims.normalize_axis(axis, self.rank))

    def by_position(self, entries: Sequence[Entry], extra: Entry) -> list[Entry]:
        """Turn one entry per axis of the file into one per stored axis."""
        if len(entries) != self.rank:
            raise GraphError(f"{list(entries)} needs one entry for each of {self.rank} axes")
        return [extra if axis is None else entries[axis] for axis in self.order]

    def like(self, value: Value) -> Permuted:
        """Another value that is stored in this order."""
        return Permuted(value, self.order)

    def transposed(self, axes: Sequence[int]) -> Permuted:
        if sorted(axes) != list(range(self.rank)):
            raise GraphError(f"{list(axes)} is not a permutation of {self.rank} axes")
        return Permuted(
            self.stored, tuple(at if at is None else axes.index(at) for at in self.order)
        )

    def without(self, axes: Sequence[int]) -> Order:
        """The order of what is left when these axes of the file are dropped."""
        gone = {dims.normalize_axis(axis, self.rank) for axis in axes}
        kept = [axis for axis in range(self.rank) if axis not in gone]
        return tuple(at if at is None else kept.index(at) for at in self.order if at not in gone)

    def arranged(self, wanted: Sequence[int | None]) -> Value:
        """The tensor, stored in the order `wanted`."""
        order = tuple(wanted)
        if sorted(axis for axis in order if axis is not None) != list(range(self.rank)):
            raise GraphError(f"a tensor of shape {self.shape} has the wrong rank")
        if order not in self._arrangements:
            self._arrangements[order] = self._arrange(order)
        return self._arrangements[order]

    def _arrange(self, order: Order) -> Value:
        shape, value = self.shape, self.stored
        old, new = ([axis for axis in each if axis is not None] for each in (self.order, order))
        if [axis for axis in old if shape[axis] != 1] != [axis for axis in new if shape[axis] != 1]:
            value = reshaped(value, [shape[axis] for axis in old])
            value = folded(b.transpose(value, [old.index(axis) for axis in new]))
        return reshaped(value, [1 if axis is None else shape[axis] for axis in order])

    def reshaped(self, shape: Shape) -> Permuted:
        """Reshape as the file would, keeping the stored order of what is not split or merged."""
        groups = _matching_axes(self.shape, shape)
        if self.is_plain or groups is None:
            return Permuted.of(reshaped(self.plain, shape))
        groups.sort(key=lambda group: max(map(self.order.index, group[0])))
        order = tuple(axis for _, new in groups for axis in new)
        source = self.arranged([axis for old, _ in groups for axis in old])
        return Permuted(reshaped(source, [shape[axis] for axis in order]), order)


@attrs.frozen
class Stack:
    """A sequence whose length is open. Its items, all of one shape, lie along a first axis."""

    items: Value


#: What a name of the file stands for: a tensor, or a sequence of them.
Bound: TypeAlias = Permuted | list[Permuted] | Stack


def _matching_axes(old: Shape, new: Shape) -> list[tuple[range, range]] | None:
    """Split two shapes into the shortest runs of axes that hold equally many elements."""
    if 0 in old or not old or not new:
        return None
    counts = [dims.product(new[:end]) for end in range(len(new))]
    cuts = [(0, 0)]
    for end in range(1, len(old)):
        count, start = dims.product(old[:end]), cuts[-1][1] + 1
        if count in counts[start:]:
            cuts.append((end, counts.index(count, start)))
    ends = [*cuts[1:], (len(old), len(new))]
    return [(range(i, k), range(j, m)) for (i, j), (k, m) in zip(cuts, ends, strict=True)]


def common_order(operands: Sequence[Permuted]) -> Order:
    """The order to combine operands in: that of the one that would cost most to move."""
    rank = max(operand.rank for operand in operands)

    def weight(operand: Permuted) -> tuple[bool, int, bool]:
        long_axes = operand.rank - operand.shape.count(1)
        return operand.stored.data is None, long_axes, not operand.is_plain

    return max((operand for operand in operands if operand.rank == rank), key=weight).order


def spread(operand: Permuted, order: Order) -> Value:
    """The operand, ready to broadcast against a tensor that is stored in `order`."""
    missing = len(order) - order.count(None) - operand.rank
    if missing < 0:
        raise GraphError(f"an operand of shape {operand.shape} has too many axes")
    own = [None if axis is None or axis < missing else axis - missing for axis in order]
    while own and own[0] is None:
        own.pop(0)
    return operand.arranged(own)


def aligned(operands: Sequence[Permuted]) -> tuple[list[Value], Order]:
    """The operands of an elementwise op, stored so that they broadcast, and its result's order."""
    order = common_order(operands)
    rank = len(order) - order.count(None)
    return [x.arranged(order) if x.rank == rank else spread(x, order) for x in operands], order


def joined(parts: Sequence[Permuted], axis: int) -> Permuted:
    """Concatenate along an axis of the file."""
    order = common_order(parts)
    values = [part.arranged(order) for part in parts]
    at = order.index(dims.normalize_axis(axis, parts[0].rank))
    filled = [value for value in values if value.shape[at] != 0] or values
    return Permuted(filled[0] if len(filled) == 1 else b.concat(filled, at), order)


def stacked(parts: Sequence[Value], axis: int) -> Value:
    """Join along a new axis."""
    raised = [b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    return raised[0] if len(parts) == 1 else b.concat(raised, axis)

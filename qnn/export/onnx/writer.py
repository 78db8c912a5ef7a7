"""Writes nodes into a scope, and keeps track of how the file holds each value.

Two things can differ from the graph. Axes may be in another order, since ONNX wants channels
first: a transpose only relabels them, and data moves when an op asks for an order that it is not
in. And int8 may be held as uint8, 128 higher, which is what ONNX Runtime's kernels work on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, UINT8
from qnn.export.onnx.scope import Scope
from qnn.ir import Node, QType, Tensor, Value, const
from qnn.op.builder import qtype_of
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import Dequantize

#: For each axis of the file's tensor, the axis of the value that it is.
Order: TypeAlias = tuple[int, ...]
CHANNELS_FIRST: Order = (0, 3, 1, 2)


def plain(rank: int) -> Order:
    return tuple(range(rank))


def as_unsigned(qtype: QType) -> QType:
    if qtype.dtype != INT8:
        return qtype
    return QType(UINT8, qtype.scale, qtype.zero_point + 128, qtype.axis)


def unsigned_constant(x: Value) -> Value:
    """The same real numbers as uint8, if x is a quantized int8 constant."""
    if x.data is None or x.dtype != INT8:
        return x
    return const(x.data.view(UINT8) ^ 128, as_unsigned(qtype_of(x)), name=x.name)


def is_linear(qtype: QType | None) -> bool:
    """Whether QuantizeLinear and DequantizeLinear take this type."""
    if qtype is None or qtype.dtype not in NARROW or qtype.block:
        return False
    return bool(np.min(qtype.scale) >= 2.0**-126 and np.max(qtype.scale) < 2.0**110)


def is_activation(qtype: QType | None) -> bool:
    return qtype is not None and is_linear(qtype) and not qtype.channels and qtype.bits >= 8


@attrs.frozen
class FileTensor:
    """A tensor of the file that holds a value."""

    name: str
    order: Order
    #: The value is int8, and the tensor is uint8.
    shifted: bool = False


@attrs.define
class Job:
    """What all the scopes of one export share."""

    qoperator: bool
    exact: bool
    opset: int
    #: int8 activations are held as uint8.
    unsigned: bool
    #: For each reason why ONNX Runtime's results may differ, the nodes that it applies to.
    caveats: dict[str, list[str]] = attrs.Factory(dict)
    #: Some int8 tensor stands where ONNX Runtime would not use its integer kernels on it.
    stays_signed: bool = False
    #: The int8 weights that a layer has read, and the uint8 copy that later layers read.
    weights: dict[Value, Value | None] = attrs.Factory(dict)
    #: The bytes of constants as uint8, by their place, so that each is stored once.
    planes: dict[tuple[Value, int], Value] = attrs.Factory(dict)

    def note(self, caveat: str, node: Node) -> None:
        self.caveats.setdefault(caveat, []).append(node.label)


@attrs.define
class Writer:
    job: Job
    add: Scope
    held: dict[Value, FileTensor] = attrs.Factory(dict)

    def order(self, x: Value) -> Order:
        """The order in which x can be had for free. For a constant, any would do."""
        x = _behind_dequantize(x, self.held) or x
        return self.held[x].order if x in self.held else plain(x.rank)

    def is_constant(self, x: Value) -> bool:
        return (_behind_dequantize(x, self.held) or x).data is not None

    def get(self, x: Value, order: Order | None = None, shifted: bool = False) -> str:
        """The tensor that has x in this order, which by default is its own."""
        wanted = plain(x.rank) if order is None else order
        return self.add.once((x, wanted, shifted), lambda: self._arrange(x, wanted, shifted))

    def _arrange(self, x: Value, order: Order, shifted: bool) -> str:
        if x.data is not None:
            data = x.data.view(UINT8) ^ 128 if shifted else x.data
            return self.add.constant(np.transpose(data, order), name=x.name)
        if source := _behind_dequantize(x, self.held):
            # Written only now, so that weights are stored in the order that their layer wants.
            shift = source.data is None and self.shifts(source)
            return self.dequantize(source, order, shift, x.name)
        held = self.held[x]
        if held.order != order and held.shifted == shifted:
            perm = [held.order.index(axis) for axis in order]
            return self._move("Transpose", [x], [], held.order, shifted, x, "", perm=perm)
        if held.shifted != shifted:
            real = self.dequantize(x, order, held.shifted)
            return self.add("QuantizeLinear", real, *self.parameters(x, shifted))
        return held.name

    def shifts(self, x: Value) -> bool:
        return self.job.unsigned and x.dtype == INT8 and is_activation(x.qtype)

    def unsigned(self, x: Value) -> Value:
        """The uint8 that the file holds for an int8 x that it shifts."""
        view, order = Value(Tensor(x.shape, UINT8)), self.order(x)
        self.held[view] = FileTensor(self.get(x, order, shifted=True), order)
        return view

    def can_convert(self, weights: Value) -> bool:
        """Whether ONNX Runtime can make these int8 weights uint8, for one more layer.

        Without VNNI its uint8 x int8 sums saturate, unless an option has it do so.
        """
        is_first = weights not in self.job.weights
        self.job.weights.setdefault(weights)
        return is_first and weights.data is not None and not self.add.is_loop

    def parameters(self, x: Value, shifted: bool = False) -> tuple[str, str]:
        """The scale and the zero point of x."""
        qtype = as_unsigned(qtype_of(x)) if shifted else qtype_of(x)
        scale, zero = np.broadcast_arrays(qtype.scale, qtype.zero_point)
        stem = x.name or (self.add.hint if x.data is None else "") or "constant"
        # ONNX Runtime rewrites the zero point of weights in place, so constants share none.
        key = qtype if x.data is None else (x, shifted)

        def stored(role: str, entries: Any, dtype: Any) -> str:
            name = f"{stem}_{role}"
            return self.add.once((role, key), lambda: self.add.constant(entries, dtype, name))

        return stored("scale", scale, FLOAT32), stored("zero_point", zero, qtype.dtype)

    def dequantize(self, x: Value, order: Order, shifted: bool, name: str = "") -> str:
        inputs = self.get(x, order, shifted), *self.parameters(x, shifted)
        name = name or f"{inputs[0]}_dequantized"
        return self.add("DequantizeLinear", *inputs, name=name, **channel_axis(x, order))

    def move(
        self, op_type: str, node: Node, order: Order, *extra: str, count: int = 1, **attributes: Any
    ) -> FileTensor:
        """Write an operator that picks or moves the elements of a node's first `count` operands."""
        result, data = node.outputs[0], node.inputs[:count]
        shifted = self.shifts(result)
        if result.dtype == INT8 and self.moves_as_real(result):
            self.job.stays_signed |= any(x.data is not None for x in data)
        name = self._move(op_type, data, extra, order, shifted, result, result.name, **attributes)
        return FileTensor(name, order, shifted)

    def moves_as_real(self, x: Value) -> bool:
        """Whether a move stands between DequantizeLinear and QuantizeLinear."""
        return is_activation(x.qtype) and (not self.job.qoperator or x.dtype.itemsize > 1)

    def _move(
        self,
        op_type: str,
        data: Sequence[Value],
        extra: Sequence[str],
        order: Order,
        shifted: bool,
        result: Value,
        name: str,
        **attributes: Any,
    ) -> str:
        if not self.moves_as_real(result):
            inputs = [self.get(x, order, shifted) for x in data]
            return self.add(op_type, *inputs, *extra, name=name, **attributes)
        reals = [self.dequantize(x, order, shifted) for x in data]
        moved = self.add(op_type, *reals, *extra, **attributes)
        return self.add("QuantizeLinear", moved, *self.parameters(result, shifted), name=name)

    def aligned(self, *operands: Value) -> tuple[list[str], Order]:
        """The operands of an elementwise op, so that they broadcast, and its result's order."""
        order = self.common_order(*operands)
        return [self.spread(x, order) for x in operands], order

    def common_order(self, *operands: Value) -> Order:
        rank = max(x.rank for x in operands)
        full = [x for x in operands if x.rank == rank]
        return self.order(max(full, key=lambda x: (not self.is_constant(x), -x.shape.count(1))))

    def spread(self, x: Value, order: Order, shifted: bool = False) -> str:
        """x, ready to broadcast against a tensor in `order`."""
        missing = len(order) - x.rank
        own = tuple(axis - missing for axis in order if axis >= missing)
        gaps = [at for at, axis in enumerate(order) if axis < missing]
        if gaps == list(range(missing)):
            return self.get(x, own, shifted)
        return self.add("Unsqueeze", self.get(x, own, shifted), self.add.sizes(gaps))


def _behind_dequantize(x: Value, held: dict[Value, FileTensor]) -> Value | None:
    lazy = x.node is not None and isinstance(x.node.op, Dequantize) and x not in held
    return x.node.inputs[0] if lazy and x.node else None


def channel_axis(x: Value, order: Order) -> dict[str, Any]:
    axis = x.type.channel_axis
    return {} if axis is None else {"axis": order.index(axis)}


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order of what is left when these axes of a value are dropped."""
    kept = [axis for axis in order if axis not in axes]
    return tuple(sorted(kept).index(axis) for axis in kept)

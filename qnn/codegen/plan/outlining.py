"""Turns a fused group into an epilogue: refined, proved, and with its constants moved to views."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.passes.ranges import Ranges
from qnn.codegen.passes.refinement import refine, split_clamp
from qnn.codegen.plan.epilogue import (
    Epilogue,
    Indexed,
    Leaf,
    Narrowing,
    Pooled,
    Read,
    Scalar,
    Table,
)
from qnn.codegen.plan.fusion import Group, is_row_reduction
from qnn.codegen.plan.proofs import Proof, prove
from qnn.codegen.plan.views import View
from qnn.codegen.target import Isa
from qnn.dtypes import INT32, Array
from qnn.ir import Node, Tensor, Value, const, dims
from qnn.ir.graph import nodes_behind
from qnn.ir.text import format_attrs
from qnn.op import prim
from qnn.transform.simplification import producer

#: These are much cheaper if their second operand is an immediate.
_BY_IMMEDIATE = (prim.Shl, prim.Shr, prim.ShrRound, prim.Div)


@attrs.define
class Status:
    """The word in which kernels report an error, and the messages that its values stand for."""

    view: View = attrs.Factory(lambda: View.dense((), INT32))
    messages: list[str] = attrs.Factory(list)

    def number(self, message: str) -> int:
        if message not in self.messages:
            self.messages.append(message)
        return self.messages.index(message) + 1

    def code(self, message: str) -> View:
        return View.of(np.array(self.number(message), INT32))


def copy_epilogue(source: View, destination: View) -> Epilogue:
    outline, value = _Outline(destination), Value(Tensor((), source.dtype))
    outline.leaves[value] = Read(outline.add_view(source))
    return outline.finish(value)


def build_epilogue(
    group: Group,
    output: View,
    view_of: Callable[[Value], View],
    outer: Ranges,
    isa: Isa,
    status: Status,
) -> Epilogue:
    outline = _Outline(output.broadcast(group.shape))
    inner: dict[Value, Value] = {}

    def stand_in(value: Value, leaf: Leaf | None) -> Value:
        new = Value(Tensor(value.shape, value.dtype))
        outline.ranges[new] = outer[value]
        if leaf is not None:
            outline.leaves[new] = leaf
        return new

    def operand(value: Value, is_table: bool) -> Value:
        if is_table:
            return stand_in(value, Table(outline.add_extra(view_of(value))))
        if value not in inner and value.data is None:
            inner[value] = stand_in(value, Read(outline.add_view(view_of(value))))
        return inner.get(value, value)

    for node in group.nodes:
        result = node.outputs[0]
        if isinstance(node.op, prim.Elementwise) or is_row_reduction(node):
            is_lut = isinstance(node.op, prim.Lut)
            operands = [operand(v, is_lut and at == 1) for at, v in enumerate(node.inputs)]
            inner[result] = node.op(*operands)
        elif node is group.anchor:
            inner[result] = stand_in(result, None)
        else:
            inner[result] = stand_in(result, _leaf(node, view_of, outline, outer, status))

    root = refine(inner[group.root], outline.ranges, isa)
    if group.anchor is None:
        return outline.finish(root)
    return outline.finish(root, *_absorb_bias(inner[group.anchor.outputs[0]], root))


def _absorb_bias(accumulator: Value, root: Value) -> tuple[Value, Value | None]:
    """If a constant is all that is added to the sum, the sum can start from it."""
    readers = [node for node in nodes_behind([root]) if accumulator in node.inputs]
    if len(readers) == 1 and isinstance(readers[0].op, prim.Add) and accumulator is not root:
        bias = readers[0].inputs[1]
        if bias.data is not None:
            return readers[0].outputs[0], bias
    return accumulator, None


def _leaf(
    node: Node, view_of: Callable[[Value], View], outline: _Outline, ranges: Ranges, status: Status
) -> Leaf:
    op, x = node.op, view_of(node.inputs[0])
    shape = node.outputs[0].shape
    if isinstance(op, prim.Reduce):
        taps = tuple((x.shape[axis], x.strides[axis]) for axis in op.axes)
        return Pooled(outline.add_view(x.restride(shape, x.strides)), op.kind, taps)
    if isinstance(op, prim.ReduceWindow):
        batch, down, across, channel = x.strides
        taps = ((op.size[0], down * op.dilation[0]), (op.size[1], across * op.dilation[1]))
        strides = (batch, down * op.strides[0], across * op.strides[1], channel)
        return Pooled(outline.add_view(x.restride(shape, strides)), op.kind, taps)
    assert isinstance(op, prim.Gather)
    indices, axis = view_of(node.inputs[1]), op.axis % len(x.shape)
    before, after, size = x.strides[:axis], x.strides[axis + 1 :], x.shape[axis]
    data = x.restride(shape, (*before, *[0] * len(indices.shape), *after))
    spread = indices.restride(shape, (*[0] * axis, *indices.strides, *[0] * len(after)))
    error = None
    if not ranges[node.inputs[1]].within(0, dims.bounds(size)[0] - 1):
        message = f"{node.label}: an index is out of range for {size} entries"
        error = (outline.add_extra(status.view), outline.add_extra(status.code(message)))
    return Indexed(outline.add_view(data), outline.add_view(spread), x.strides[axis], size, error)


def _is_plain(data: Array) -> bool:
    """Whether a scalar is worth an immediate. The rest are loaded, so that layers share code."""
    size = abs(data.item())
    if data.dtype.kind == "f":
        return size in (0, 0.5, 1)
    return bool(size & (size - 1) == 0 or size & (size + 1) == 0)


class _Outline:
    """Copies arithmetic into an epilogue, and lists all that it copies."""

    def __init__(self, output: View) -> None:
        self.leaves: dict[Value, Leaf] = {}
        self.ranges = Ranges()
        self._views, self._extras = [output], list[View]()
        self._copies: dict[object, Value] = {}
        self._copied_leaves: dict[Value, Leaf] = {}
        self._lines: list[str] = []

    def add_view(self, view: View) -> int:
        self._views.append(view.broadcast(self._views[0].shape))
        return len(self._views) - 1

    def add_extra(self, view: View) -> int:
        self._extras.append(view)
        return len(self._extras) - 1

    def finish(
        self, root: Value, accumulator: Value | None = None, start: Value | None = None
    ) -> Epilogue:
        start = start and self._use(start)
        if accumulator is not None:
            new = self._copies[accumulator] = Value(_row_type(accumulator))
            accumulator = self._define(new, f"accumulator from {start.name if start else 0}")
        proofs = dict(
            self._copy(n) for n in nodes_behind([root]) if n.outputs[0] not in self._copies
        )
        narrowing, root = self._narrowing(root), self._use(root)
        self._lines.append(f"store {root.name}")
        views, extras, listing = tuple(self._views), tuple(self._extras), "\n".join(self._lines)
        arithmetic = (root, list(proofs), self._copied_leaves, proofs, narrowing)
        return Epilogue(views, extras, listing, *arithmetic, accumulator, start)

    def _define(self, value: Value, text: str) -> Value:
        value.name = f"%{len(self._lines)}"
        self._lines.append(f"{value.name}: {value.type} = {text}")
        return value

    def _copy(self, node: Node) -> tuple[Node, Proof]:
        op, proof = node.op, prove(node, self.ranges)
        immediate = isinstance(op, _BY_IMMEDIATE) and node.outputs[0].dtype.kind != "f"
        operands = [self._use(v, immediate and at > 0) for at, v in enumerate(node.inputs)]
        new = Node(op, operands, [_row_type(node.outputs[0])])
        text = f"{op.name}({', '.join(value.name for value in operands)}){format_attrs(op)}"
        text += f" [{proof.name}]" if proof else ""
        self._copies[node.outputs[0]] = self._define(new.outputs[0], text)
        return new, proof

    def _use(self, value: Value, immediate: bool = False) -> Value:
        data = value.data
        key: object = value
        if data is not None and value.rank == 0:
            if immediate or _is_plain(data):
                return Value(
                    value.type, f"{dtypes.name_of(value.dtype)}({data.item()!r})", data=data
                )
            key = (data.dtype, data.tobytes())
        if key not in self._copies:
            if data is None:
                leaf = self.leaves[value]
            elif value.rank:
                leaf = Read(self.add_view(View.of(data)))
            else:
                leaf = Scalar(self.add_extra(View.of(data)))
            self._copies[key] = self._define(Value(_row_type(value)), repr(leaf))
            self._copied_leaves[self._copies[key]] = leaf
        return self._copies[key]

    def _narrowing(self, root: Value) -> Narrowing | None:
        node = producer(root, prim.Cast)
        if node is None or root.dtype.kind not in "iu" or root.dtype.itemsize > 2:
            return None
        wide = node.inputs[0]
        if wide.dtype != INT32 or not self.ranges[wide].fit(root.dtype):
            return None
        least, most = dtypes.int_range(root.dtype)
        unclamped, low, high = split_clamp(wide)
        narrowing = Narrowing(
            self._use(wide),
            self._use(unclamped),
            self._use(const(min(low, most), root.dtype)) if low > least else None,
            self._use(const(max(high, least), root.dtype)) if high < most else None,
        )
        names = (value.name if value else "none" for value in narrowing)
        self._lines.append("narrow {} as {} with limits {} and {}".format(*names))
        return narrowing


def _row_type(value: Value) -> Tensor:
    return Tensor(value.shape[-1:], value.dtype)

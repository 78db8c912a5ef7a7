"""Computes, while importing, whatever depends on constants and shapes alone."""

import contextlib
import functools

import numpy as np

from qnn.dtypes import Array
from qnn.frontend.common import symbolic
from qnn.ir import Node, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.op import nn, prim
from qnn.op.builder import Builder
from qnn.op.nn.movement.indices import Indexed
from qnn.transform.canonicalization import constant_value

#: A constant may grow to this many elements by folding. Larger ones stay as the ops that make them.
_MAX_GROWTH = 1 << 16
#: The longest list of sizes that is followed symbolically.
_MAX_SYMBOLS = 256
_MOVES = (prim.Reshape, prim.Transpose, prim.Broadcast, prim.Slice, prim.Concat, prim.Identity)
_STEPS = {"sum": prim.Add(), "prod": prim.Mul(), "max": prim.Max(), "min": prim.Min()}

b = Builder()


def _count(value: Value) -> float:
    count = dims.product(value.shape)
    return count if isinstance(count, int) and dims.is_static(value.shape) else np.inf


def _as_entries(data: Array) -> Array:
    return (data.astype(int) if data.dtype.kind == "b" else data).astype(object)


class Folder:
    """Knows the entries of the values that hold open sizes."""

    def __init__(self) -> None:
        self._symbols: dict[Value, Array] = {}

    def knows(self, value: Value) -> bool:
        return value.data is not None or self.entries(value) is not None

    def entries(self, value: Value) -> Array | None:
        """An array of Python numbers and symbolic ones, if the value is short and known."""
        if value.data is not None and value.data.size <= _MAX_GROWTH:
            return _as_entries(value.data)
        return self._symbols.get(value)

    def fold(self, value: Value, since: int) -> Value:
        """Simplify a value that the nodes made after `since` compute from known values."""
        nodes = nodes_behind([value], since)
        if not nodes:
            return value
        sources = [v for node in nodes for v in node.inputs if not v.node or v.serial < since]
        counts = [_count(result) for node in nodes for result in node.outputs]
        is_open = any(isinstance(node.op, prim.Sizes) or _has_open_attrs(node) for node in nodes)
        if not is_open and all(source.data is not None for source in sources):
            small = max(counts) <= max(sum(map(_count, sources)), _MAX_GROWTH)
            return _constant(value, constant_value(value)) if small else value
        if max(counts) > _MAX_SYMBOLS:
            return value
        try:
            for node in nodes:
                self._symbols[node.outputs[0]] = np.asarray(self._evaluate(node), object)
        except symbolic.Inexpressible:
            return value
        return self._rebuilt(value, self._symbols[value])

    def follow(self, value: Value) -> Array | None:
        """Like `entries`, for a value whose nodes have not been folded one by one."""
        if _count(value) <= _MAX_GROWTH and (data := constant_value(value)) is not None:
            return _as_entries(data)
        for node in nodes_behind([value]):
            result = node.outputs[0]
            is_open = isinstance(node.op, prim.Sizes) or any(
                x in self._symbols for x in node.inputs
            )
            if not is_open or _count(result) > _MAX_SYMBOLS:
                continue
            for x in node.inputs:
                small = not self.knows(x) and _count(x) <= _MAX_SYMBOLS
                if small and (data := constant_value(x)) is not None:
                    self._symbols[x] = _as_entries(data)
            with contextlib.suppress(symbolic.Inexpressible):
                self._symbols[result] = np.asarray(self._evaluate(node), object)
        return self.entries(value)

    def _rebuilt(self, value: Value, entries: Array) -> Value:
        """The value, cut loose from the nodes that it came from."""
        flat = list(entries.ravel())
        if not any(map(symbolic.is_open, flat)):
            return _constant(value, _numbers(flat, value).reshape(entries.shape))
        if value.dtype.kind == "f":
            return value
        listed = b.cast(b.reshape(prim.Sizes(flat)(), value.shape), value.dtype)
        self._symbols[listed] = entries
        return listed

    def _evaluate(self, node: Node) -> object:
        op = node.op
        if isinstance(op, prim.Sizes):
            return op.sizes
        operands = [each for each in map(self.entries, node.inputs) if each is not None]
        if len(operands) < len(node.inputs) or not operands or _has_open_attrs(node):
            raise symbolic.Inexpressible
        if isinstance(op, _MOVES):
            return op.evaluate(*operands)
        if isinstance(op, nn.Cumulative | nn.Tile) and dims.is_static(node.outputs[0].shape):
            return op.reference(*operands)
        if isinstance(op, prim.Gather | Indexed):
            is_ordered = getattr(op, "reduction", None) in ("max", "min")
            if is_ordered or any(map(symbolic.is_open, operands[1].ravel())):
                raise symbolic.Inexpressible
            operands[1] = operands[1].astype(np.int64)
            return (
                op.evaluate(*operands) if isinstance(op, prim.Gather) else op.reference(*operands)
            )
        dtype = node.inputs[-1].dtype
        if isinstance(op, prim.Reduce) and operands[0].ndim == 1 and operands[0].size and op.axes:
            step = functools.partial(symbolic.apply, _STEPS[op.kind], dtype)
            return [functools.reduce(step, operands[0])]
        if not isinstance(op, symbolic.ELEMENTWISE):
            raise symbolic.Inexpressible
        function = functools.partial(symbolic.apply, op, dtype)
        return np.frompyfunc(function, len(operands), 1)(*operands)


def _has_open_attrs(node: Node) -> bool:
    return isinstance(node.op, prim.Slice) and not dims.is_static(node.op.starts)


def _numbers(entries: list[object], like: Value) -> Array:
    """Entries without open sizes, in a value's dtype. Integers wrap, as they would at run time."""
    if like.dtype.kind == "f":
        return np.array([float(entry) for entry in entries]).astype(like.dtype)  # type: ignore[arg-type]
    return np.array([size % 2**64 for size in dims.as_ints(entries)], np.uint64).astype(like.dtype)


def _constant(like: Value, data: Array | None) -> Value:
    if data is None:
        return like
    data.flags.writeable = False
    return Value(like.type, data=data)

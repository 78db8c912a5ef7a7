"""Bounds on the values of a tensor, for each index of its last axis where that is known."""

import functools
from typing import NamedTuple

import numpy as np

from qnn import dtypes
from qnn.codegen.passes.ops import Centered, Flip
from qnn.dtypes import Array, DType
from qnn.ir import Node, Value, dims
from qnn.op import prim
from qnn.op.prim.movement import Movement

#: From here on, float64 rounds integers.
_INEXACT = 2.0**53
#: Rounded bounds cannot tell whether a value this large wraps, so it counts as unknown.
_TRUSTED = 2.0**62.9


class Bounds(NamedTuple):
    """float64 scalars or vectors. For floats, a finite bound also rules out NaN."""

    low: Array
    high: Array

    def within(self, low: float, high: float) -> bool:
        return bool(_least(self.low) >= low and _most(self.high) <= high)

    def fit(self, dtype: DType) -> bool:
        low, high = dtypes.int_range(dtype)
        return self.within(max(low, -_TRUSTED), min(high, _TRUSTED))

    def overall(self) -> "Bounds":
        return _bounds(_least(self.low), _most(self.high))


def _least(values: Array) -> float:
    """NaN if any is. On short vectors, this is several times as fast as a reduction."""
    return float(values.item(values.argmin() if values.ndim else 0) if values.size else np.inf)


def _most(values: Array) -> float:
    return float(values.item(values.argmax() if values.ndim else 0) if values.size else -np.inf)


def _bounds(low: float | Array, high: float | Array) -> Bounds:
    return Bounds(np.asarray(low, np.float64), np.asarray(high, np.float64))


@functools.cache
def _anything(dtype: DType) -> Bounds:
    if dtype.kind == "f":
        return _bounds(np.nan, np.nan)
    return _bounds(0, 1) if dtype.kind == "b" else _bounds(*dtypes.int_range(dtype))


def _of_data(data: Array) -> Bounds:
    if data.ndim <= 1:
        return Bounds(wide := np.asarray(data, np.float64), wide)
    leading = tuple(range(data.ndim - 1))
    return _bounds(data.min(leading), data.max(leading))


def _outward(bounds: Bounds, dtype: DType) -> Bounds:
    """Allow for the rounding of large integers, which a later difference would lay bare."""
    if dtype.kind == "f" or dtype.itemsize < 8 or bounds.within(1 - _INEXACT, _INEXACT - 1):
        return bounds
    low, high = (
        np.where(abs(end) < _INEXACT, end, np.nextafter(end, away))
        for end, away in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    return Bounds(low, high)


def _corners(*values: Array) -> Bounds:
    return _bounds(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def sum_bounds(weights: Array, x: Bounds) -> Bounds:
    """Bounds on x @ weights, for weights shaped (terms, filters)."""
    wide = np.int32 if weights.itemsize <= 2 and len(weights) < 2**15 else np.float64
    total = weights.sum(0, dtype=wide).astype(np.float64)
    positive = np.maximum(weights, np.zeros_like(weights))  # much faster than with a scalar
    positive = positive.sum(0, dtype=wide).astype(np.float64)
    low, high = x.overall()
    negative = total - positive
    size = (positive - negative) * max(-low, high, 1)
    error = np.where(size < _INEXACT, 0, size * (len(weights) + 2) * 2.0**-50)
    least, most = positive * low + negative * high, positive * high + negative * low
    return _bounds(least - error, most + error)


class Ranges:
    """Computes bounds on demand. Ask in execution order, so that it never recurses far."""

    def __init__(self) -> None:
        self._known: dict[Value, Bounds] = {}

    def __setitem__(self, value: Value, bounds: Bounds) -> None:
        self._known[value] = bounds

    def __getitem__(self, value: Value) -> Bounds:
        if (bounds := self._known.get(value)) is None:
            bounds = self._known[value] = self._compute(value)
        return bounds

    def visit(self, nodes: tuple[Node, ...]) -> "Ranges":
        for node in nodes:
            for value in node.outputs:
                self[value]
        return self

    def _compute(self, value: Value) -> Bounds:
        if value.data is not None and value.data.size:
            return _outward(_of_data(value.data), value.dtype)
        with np.errstate(all="ignore"):
            bounds = None if value.node is None else self._of_node(value.node)
        if bounds is None or (value.dtype.kind in "iu" and not bounds.fit(value.dtype)):
            return _anything(value.dtype)
        return _outward(bounds, value.dtype)

    def _of_node(self, node: Node) -> Bounds | None:
        op, dtype = node.op, node.outputs[0].dtype
        if dtype.kind == "b" or dtype == dtypes.FLOAT16:
            return None
        if isinstance(op, Centered):
            return self[node.inputs[0]]
        if isinstance(op, prim.Lut):
            return self[node.inputs[1]].overall()
        if isinstance(op, prim.Elementwise):
            operands = [self[value] for value in node.inputs]
            if dtype.kind == "f":
                return _of_float(node, operands)
            return _of_integer(node, operands)
        if dtype.kind == "f" or not node.inputs:
            return None
        x = self[node.inputs[0]].overall()
        if isinstance(op, prim.Conv | prim.MatMul):
            return _of_product(node, x)
        if isinstance(op, prim.Reduce | prim.ReduceWindow):
            axes = op.axes if isinstance(op, prim.Reduce) else ()
            sizes = getattr(op, "size", [node.inputs[0].shape[axis] for axis in axes])
            if not isinstance(count := dims.product(sizes), int):
                return None  # there may be no terms, or any number
            by_kind = {"sum": _bounds(x.low * count, x.high * count), "max": x, "min": x}
            return by_kind.get(op.kind)
        if not isinstance(op, Movement | prim.Identity):
            return None
        data = node.inputs[:1] if isinstance(op, prim.Gather) else node.inputs
        return _corners(*(end for value in data for end in self[value].overall()))


def _of_product(node: Node, x: Bounds) -> Bounds | None:
    w, x_zero, w_zero = (value.data for value in node.inputs[1:])
    if w is None or x_zero is None or w_zero is None or x_zero.any() or w_zero.any():
        return None
    if isinstance(node.op, prim.Conv):
        return sum_bounds(w.reshape(len(w), -1).T, _corners(*x, np.zeros(())))
    return sum_bounds(w, x) if w.ndim == 2 else None


def _of_float(node: Node, operands: list[Bounds]) -> Bounds | None:
    op, x, y = node.op, operands[0], operands[-1]
    if isinstance(op, prim.Max):  # a NaN in y never passes
        unknown = np.where(np.isnan(x.low), np.nan, np.inf)
        high = np.where(np.isnan(y.high), unknown, np.maximum(x.high, y.high))
        return _bounds(np.where(np.isnan(x.low), np.nan, np.fmax(x.low, y.low)), high)
    if isinstance(op, prim.Min):
        unknown = np.where(np.isnan(x.low), np.nan, -np.inf)
        low = np.where(np.isnan(y.low), unknown, np.minimum(x.low, y.low))
        return _bounds(low, np.where(np.isnan(x.low), np.nan, np.fmin(x.high, y.high)))
    if isinstance(op, prim.Round):
        return _bounds(np.floor(x.low), np.ceil(x.high))
    if isinstance(op, prim.Select):
        return _corners(*operands[1], *y)
    if isinstance(op, prim.Cast | prim.Add | prim.Sub | prim.Mul | prim.Fma):
        exact = x if isinstance(op, prim.Cast) else _of_integer(node, operands)
        assert exact is not None
        # Leave room for rounding, and give up well short of overflow.
        margin = (abs(exact.low) + abs(exact.high)) * 2.0**-22
        margin = np.where(margin < 2.0**80, margin + 2.0**-120, np.nan)
        return _bounds(exact.low - margin, exact.high + margin)
    return None


def _of_integer(node: Node, operands: list[Bounds]) -> Bounds | None:
    """The bounds that the result would have if it did not wrap."""
    op, x, y = node.op, operands[0], operands[-1]
    bits = 8 * node.outputs[0].dtype.itemsize
    match op:
        case prim.Add():
            return _bounds(x.low + y.low, x.high + y.high)
        case prim.Sub():
            return _bounds(x.low - y.high, x.high - y.low)
        case prim.Mul():
            return _corners(*(a * b for a in x for b in y))
        case prim.Fma():
            return _corners(*(a * b + c for a in x for b in operands[1] for c in y))
        case prim.MulhRound():
            low, high = _corners(*(a * b / 2.0 ** (bits - 1) for a in x for b in y))
            return _bounds(np.floor(low), np.minimum(np.ceil(high), 2.0 ** (bits - 1) - 1))
        case prim.Min():
            return _bounds(np.minimum(x.low, y.low), np.minimum(x.high, y.high))
        case prim.Max():
            return _bounds(np.maximum(x.low, y.low), np.maximum(x.high, y.high))
        case prim.Select():
            return _corners(*operands[1], *y)
        case prim.Cast():
            return _bounds(np.trunc(x.low), np.trunc(x.high))
        case prim.Abs():
            return _bounds(0, np.maximum(-x.low, x.high))
        case prim.Clz():
            return _bounds(0, bits)
        case Flip():
            offset = 128 if node.inputs[0].dtype.kind == "i" else -128
            return _bounds(x.low + offset, x.high + offset)
        case prim.And() if (y.low >= 0).all():
            return _bounds(0, y.high)
        case prim.Div() if (y.low > 0).all():
            low, high = _corners(*(a / b for a in x for b in y))
            return _bounds(np.floor(low), np.ceil(high))
        case prim.Shl() if y.within(0, bits - 1):
            return _corners(*(a * 2.0**b for a in x for b in y))
        case prim.Shr() | prim.ShrRound() if y.within(0, bits - 1):
            low, high = _corners(*(a / 2.0**b for a in x for b in y))
            top = np.floor(high) if isinstance(op, prim.Shr) else np.ceil(high)
            return _bounds(np.floor(low), top)
    return None

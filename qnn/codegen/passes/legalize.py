"""Rewrites anchors into the forms that the kernels take.

Afterwards a convolution or matmul has no padding and no zero points, and its operands have dtypes
that a dot step takes. A reduction is along the last axis alone, or leaves that axis be.
"""

import functools
import operator
from collections.abc import Callable

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.passes.attention import Attend, with_plain_operands
from qnn.codegen.passes.ops import Centered
from qnn.codegen.passes.phases import by_phases, is_wide_stem
from qnn.codegen.passes.ranges import Bounds, sum_bounds
from qnn.codegen.passes.scatters import with_checked_indices
from qnn.codegen.passes.signs import flip
from qnn.codegen.target import Isa
from qnn.dtypes import FLOAT64, INT8, INT16, INT32, INT64, UINT8, UINT16, Array, DType
from qnn.ir import Graph, Node, Shape, Size, Value, const, dims
from qnn.ir.rewrite import rewrite
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.support import window
from qnn.transform.simplification import shared_const

_b = Builder()

#: Whether 8-bit x is better left so than widened to 16 bits. It takes the op, the dtype that x
#: would have, its centre if it has one, the weights less their zero point, and the result's shape.
KeepsBytes = Callable[[prim.Conv | prim.MatMul, DType, Value | None, Array, Shape, Isa], bool]
#: With fewer channels, x is an image or a signal, whose values fill their range.
_FEATURE_CHANNELS = 8


def legalize(graph: Graph, isa: Isa, keeps_bytes: KeepsBytes) -> Graph:
    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        if isinstance(node.op, prim.Conv | prim.MatMul):
            return _Product(node.op, isa, keeps_bytes).legalize(*operands)
        if isinstance(node.op, prim.Reduce):
            return _reduce(node.op, operands[0])
        if isinstance(node.op, Attend):
            return with_plain_operands(node.op, *operands)
        if isinstance(node.op, prim.Scatter):
            return with_checked_indices(node, *operands)
        return None

    return rewrite(graph, rule)


def is_depthwise(op: object, w: Shape, dtype: DType) -> bool:
    """Whether a product with constant weights of this shape runs on the depthwise kernel."""
    grouped = isinstance(op, prim.Conv) and op.groups > 1 and op.groups == w[0]
    return grouped and w[3] == 1 and dtype.itemsize <= 4


def _reduce(op: prim.Reduce, x: Value) -> Value:
    shape = x.shape
    axes = [axis for axis in op.axes if shape[axis] != 1]
    if not axes:
        return _b.cast(x, op.dtype)
    result = [1 if axis in axes else size for axis, size in enumerate(shape)]
    last = max(axis for axis, size in enumerate(shape) if size != 1)
    if last not in axes:
        return _b.reduce(op.kind, x, axes, op.dtype)
    first = last
    while first > 0 and result[first - 1] == 1:
        first -= 1
    if shape[first:] != (*[1] * (len(shape) - first - 1), shape[-1]):
        x = _b.reshape(x, (*shape[:first], dims.product(shape[first:])))
    rows = _b.reshape(_b.reduce(op.kind, x, [-1], op.dtype), (*shape[:first], *result[first:]))
    rest = [axis for axis in axes if axis < first]
    return _b.reduce(op.kind, rows, rest) if rest else rows


def _fits(values: Array, dtype: DType) -> bool:
    return values.dtype == dtype or Bounds(values.min(), values.max()).fit(dtype)


@attrs.frozen
class _Product:
    op: prim.Conv | prim.MatMul
    isa: Isa
    keeps_bytes: KeepsBytes

    def legalize(self, x: Value, w: Value, x_zero: Value, w_zero: Value) -> Value:
        op = self.op
        if isinstance(op, prim.Conv):
            if w_zero.data is None:
                w_zero = _b.reshape(w_zero, (-1, 1, 1, 1))
            else:
                w_zero = const(w_zero.data.reshape(-1, 1, 1, 1))
            # Strips take each channel as a group, which spares a microcontroller the repeats.
            multiplies = op.groups > 1 and w.shape[3] == 1 and w.shape[0] != op.groups
            known = w.data is not None and w.dtype.itemsize == 1 and dims.is_static(x.shape)
            if multiplies and not (self.isa.strip_dots and known):
                return self._without_multiplier(op, x, w, x_zero, w_zero)
        narrow = max(x.dtype.itemsize, w.dtype.itemsize) <= 2
        if narrow and w.data is not None and w_zero.data is not None:
            weights = w.data
            if w_zero.data.any() or w.dtype.kind == "u":
                weights = weights.astype(INT16 if w.dtype.itemsize == 1 else INT32) - w_zero.data
            total = self._with_constant_weights(x, x_zero, weights)
            if total is not None:
                return total
        bytes_only = x.dtype.itemsize == w.dtype.itemsize == 1 and op.dtype == INT32
        dtype = INT16 if bytes_only else op.dtype
        terms = dims.product(w.shape[1:] if isinstance(op, prim.Conv) else x.shape[-1:])
        short = dims.bounds(terms)[1] <= 2**21
        if narrow and dtype == INT64 and short and not self.isa.target.small:
            # Vector units multiply float64 faster than int64, and these sums stay under 2^53.
            x, w = _centered(x, x_zero, FLOAT64), _centered(w, w_zero, FLOAT64)
            return _b.cast(self._plain(x, const(0, FLOAT64), w, FLOAT64), INT64)
        x, w = _centered(x, x_zero, dtype), _centered(w, w_zero, dtype)
        depth = x.shape[-1] // getattr(op, "groups", 1)
        if bytes_only and depth % self.isa.word_step.depth:
            x, w = self._with_even_depth(x, w, depth)
        return self._plain(x, const(0, dtype), w, op.dtype)

    def _without_multiplier(
        self, op: prim.Conv, x: Value, w: Value, x_zero: Value, w_zero: Value
    ) -> Value:
        """Repeat each channel once for every filter that reads it."""
        (filters,) = dims.static(w.shape[:1])
        repeated = _b.broadcast(_b.reshape(x, (*x.shape, 1)), (*x.shape, filters // op.groups))
        x = _b.reshape(repeated, (*x.shape[:3], filters))
        return attrs.evolve(self, op=attrs.evolve(op, groups=filters)).legalize(
            x, w, x_zero, w_zero
        )

    def _with_even_depth(self, x: Value, w: Value, depth: Size) -> tuple[Value, Value]:
        """Add a zero term, since weights that are packed at run time come in whole pairs."""

        def longer(value: Value, axis: int) -> Value:
            return _b.pad(value, [(0, depth % 2 * (at == axis)) for at in range(value.rank)], 0)

        count = getattr(self.op, "groups", 1)
        groups = longer(_b.reshape(x, (*x.shape[:-1], count, depth)), x.rank)
        x = _b.reshape(groups, (*x.shape[:-1], count * groups.shape[-1]))
        return x, longer(w, 3 if isinstance(self.op, prim.Conv) else w.rank - 2)

    def _with_constant_weights(self, x: Value, x_zero: Value, weights: Array) -> Value | None:
        """`weights` are already less their zero point. None if only 64-bit products will do."""
        if not _fits(weights, INT16):
            return None
        if x.dtype == UINT16:
            x, x_zero = (_b.bitcast(value ^ 0x8000, INT16) for value in (x, x_zero))
        if self.op.dtype == INT32:
            return self._in_32_bits(x, x_zero, weights, clustered=x.dtype.itemsize == 1)
        low, high = dtypes.int_range(x.dtype)
        known = x_zero.data
        zeros = (low, high) if known is None else (int(known.min()), int(known.max()))
        if self._sums_fit(weights, low - zeros[1], high - zeros[0]):
            return _b.cast(self._in_32_bits(x, x_zero, weights), INT64)
        if x.dtype != INT16:
            return None
        # Cut x into digits short enough that the products of each add up in 32 bits.
        for bits in (8, 6, 4):
            if self._sums_fit(weights, 1 - 2**bits, 2**bits - 1):
                return self._by_digits(x, x_zero, weights, bits)
        return None

    def _by_digits(self, x: Value, x_zero: Value, weights: Array, bits: int) -> Value:
        def part(shift: int) -> Value:
            top = shift + bits >= 16
            digits = (
                _b.cast(v >> shift, INT8) if top else _b.cast((v >> shift) & (2**bits - 1), UINT8)
                for v in (x, x_zero)
            )
            digit, zero = digits
            return _b.cast(self._in_32_bits(digit, zero, weights), INT64) << shift

        return functools.reduce(operator.add, map(part, range(0, 16, bits)))

    def _sums_fit(self, weights: Array, low: int, high: int) -> bool:
        if isinstance(self.op, prim.Conv):
            columns = weights.reshape(len(weights), -1).T
        else:
            columns = np.moveaxis(weights, -2, 0).reshape(weights.shape[-2], -1)
        return sum_bounds(columns, Bounds(np.array(low, float), np.array(high, float))).fit(INT32)

    def _in_32_bits(
        self, x: Value, x_zero: Value, weights: Array, clustered: bool = False
    ) -> Value:
        """`clustered` says that x is an activation, and so mostly near its zero point."""
        isa, op = self.isa, self.op
        narrow = weights.astype(INT8 if _fits(weights, INT8) else INT16, copy=False)
        stored = (x, x_zero)
        if x.dtype.itemsize == 1 and isa.stored_bytes not in (None, x.dtype):
            stored = (flip(x), flip(x_zero))
        if is_depthwise(op, narrow.shape, narrow.dtype):
            by_bytes = isa.byte_step is not None and x.dtype.itemsize == 1
            return self._corrected(*stored, narrow if by_bytes else weights.astype(INT16))
        if isinstance(op, prim.Conv) and isa.saturating_step and is_wide_stem(op, x, narrow):
            stem = attrs.evolve(self, op=attrs.evolve(op, strides=(1, 1), padding=(0, 0, 0, 0)))
            phases, filters = by_phases(op, *stored, narrow)
            return stem._in_32_bits(phases, stored[1], filters)
        if x.dtype.itemsize == 1:
            shape = self._plain(*stored, shared_const(narrow), INT32).shape
            center = self._center(*stored) if clustered else None
            if self.keeps_bytes(op, stored[0].dtype, center, narrow, shape, isa):
                return self._corrected(*stored, narrow, center)
        x, x_zero = (_b.cast(value, INT16) for value in stored)
        return self._corrected(x, x_zero, weights.astype(INT16, copy=False))

    def _center(self, x: Value, x_zero: Value) -> Value | None:
        """The zero point as a hint, where the target has a use for one."""
        if self.isa.saturating_step is None or getattr(self.op, "groups", 1) > 1:
            return None
        if dims.bounds(x.shape[-1])[0] < _FEATURE_CHANNELS:
            return None
        if dims.product(x_zero.shape) == 1:
            return _b.reshape(x_zero, ())
        by_row = x.rank == 2 and x_zero.shape == (x.shape[0], 1) and x_zero.data is None
        return _b.reshape(x_zero, x.shape[:1]) if by_row else None

    def _corrected(
        self, x: Value, x_zero: Value, weights: Array, center: Value | None = None
    ) -> Value:
        """Sum x * w, then take off x_zero times the sum of the weights."""
        total = self._plain(x, x_zero, shared_const(weights), INT32, center)
        if x_zero.data is not None and not x_zero.data.any():
            return total
        if isinstance(self.op, prim.Conv):
            sums = weights.sum((1, 2, 3), dtype=INT32)
        else:
            sums = weights.sum(-2, dtype=INT32, keepdims=True)
        return total - _b.cast(x_zero, INT32) * const(sums)

    def _plain(
        self, x: Value, fill: Value, w: Value, dtype: DType, center: Value | None = None
    ) -> Value:
        op = self.op
        if isinstance(op, prim.Conv):
            x = _b.pad(x, window.pad_widths(op.padding), fill)
        if center is not None:
            x = Centered()(x, center)
        if isinstance(op, prim.MatMul):
            return _b.matmul(x, w, dtype=dtype)
        return _b.conv(
            x, w, strides=op.strides, dilation=op.dilation, groups=op.groups, dtype=dtype
        )


def _centered(x: Value, zero: Value, dtype: DType) -> Value:
    x = _b.cast(x, dtype)
    return x if zero.data is not None and not zero.data.any() else x - _b.cast(zero, dtype)

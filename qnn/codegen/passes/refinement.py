"""Exact rewrites of one kernel's arithmetic, which lean on the ranges of its values.

They run after fusion because they remove the narrow values at which fusion cuts.
"""

import attrs
import numpy as np

from qnn import dtypes
from qnn.codegen.passes.ops import Flip
from qnn.codegen.passes.ranges import Bounds, Ranges
from qnn.codegen.passes.rescale import cheaper_form, match_rescale
from qnn.codegen.target import Isa, TowardZero
from qnn.dtypes import INT32, INT64, Array, DType
from qnn.ir import Node, Op, Value, const
from qnn.ir.graph import nodes_behind
from qnn.ir.rewrite import replay
from qnn.op import prim
from qnn.transform.simplification import producer


def refine(root: Value, ranges: Ranges, isa: Isa) -> Value:
    """Return a cheaper value that equals `root`."""
    algebra = _Algebra(ranges)
    memo: dict[Value, Value] = {}
    replay(nodes_behind([root]), memo, lambda node, operands: algebra.apply(node.op, *operands))
    root = memo.get(root, root)
    return root if isa.rounds_integers else _with_cheaper_rescales(root, ranges, isa.toward_zero)


def _with_cheaper_rescales(root: Value, ranges: Ranges, rounding: TowardZero) -> Value:
    nodes = nodes_behind([root])
    has_floats = any(v.dtype.kind == "f" for node in nodes for v in (*node.inputs, *node.outputs))
    if has_floats and rounding is TowardZero.BY_MODE:
        rounding = TowardZero.UNAVAILABLE
    readers: dict[Value, list[Node]] = {}
    for node in nodes:
        for value in node.inputs:
            readers.setdefault(value, []).append(node)

    def rescales(node: Node, operands: tuple[Value, ...]) -> Value:
        # Wait for the end of a chain of offset and clamps, which says what must be exact.
        following = readers.get(node.outputs[0], [])
        value = node.op(*operands)
        ranges[value] = ranges[node.outputs[0]]
        if len(following) == 1 and _scalar_operand(following[0].outputs[0], _CHAIN) is not None:
            return value
        return _with_cheaper_rescale(value, ranges, rounding) or value

    memo: dict[Value, Value] = {}
    replay(nodes, memo, rescales)
    return memo.get(root, root)


_CHAIN = (prim.Add, prim.Min, prim.Max)


def _constant_operand(value: Value, kind: type[Op] | tuple[type[Op], ...]) -> Array | None:
    node = producer(value, kind)
    if node is None or value.dtype.kind == "f" or node.inputs[0].shape != value.shape:
        return None
    return node.inputs[1].data


def _scalar_operand(value: Value, kind: type[Op] | tuple[type[Op], ...]) -> int | None:
    data = _constant_operand(value, kind)
    return None if data is None or data.ndim else int(data)


def _inner(value: Value) -> Value:
    assert value.node is not None
    return value.node.inputs[0]


def split_clamp(value: Value) -> tuple[Value, int, int]:
    """Write an integer value as min(max(x, low), high)."""
    low, high = dtypes.int_range(value.dtype)
    if (limit := _scalar_operand(value, prim.Min)) is not None:
        value, high = _inner(value), limit
    if (limit := _scalar_operand(value, prim.Max)) is not None and limit <= high:
        value, low = _inner(value), limit
    return value, low, high


def _with_cheaper_rescale(value: Value, ranges: Ranges, rounding: TowardZero) -> Value | None:
    if value.dtype != INT32:
        return None
    inner, low, high = split_clamp(value)
    unclamped = ranges[inner]
    offset = _scalar_operand(inner, prim.Add)
    scaled = inner if offset is None else _inner(inner)
    rescale = match_rescale(scaled)
    if rescale is None or not ranges[scaled].within(-(2**30) - 1, 2**30 + 1):
        return None
    if abs(offset or 0) >= 2**20:
        return None
    # Where no clamp is needed, one just outside the range changes nothing.
    least = int(np.clip(unclamped.low.min() - 1, low, high))
    most = int(np.clip(unclamped.high.max() + 1, low, high))
    form = cheaper_form(rescale, offset or 0, least, most, ranges, rounding)
    if form is None:
        return None
    ranges[form] = Bounds(np.array(-(2.0**31)), np.array(2.0**31 - 1))
    if low > dtypes.qmin(INT32):
        form = prim.Max()(form, const(low, INT32))
    if high < dtypes.qmax(INT32):
        form = prim.Min()(form, const(high, INT32))
    ranges[form] = ranges[value]
    return form


@attrs.frozen
class _Algebra:
    """Builds integer arithmetic in a normal form: narrow(min(max(x + offset, low), high))."""

    ranges: Ranges

    def apply(self, op: Op, *operands: Value) -> Value:
        x, y = operands[0], operands[-1]
        better = None
        if isinstance(op, prim.Cast):
            better = self._cast(x, op.dtype)
        elif isinstance(op, Flip) and (wide := self._before_narrowing(x)):
            offset = const(128 if x.dtype.kind == "i" else -128, wide.dtype)
            better = self.apply(prim.Cast(op(x).dtype), self.apply(prim.Add(), wide, offset))
        elif x.dtype.kind in "iu" and len(operands) == 2 and not isinstance(op, prim.Lut):
            better = self._in_32_bits(op, x, y)
            if better is None and y.data is not None and op(x, y).shape == x.shape:
                better = self._with_constant(op, x, y.data)
        result = better or op(*operands)
        self.ranges[result]
        return result

    def _before_narrowing(self, x: Value) -> Value | None:
        """The wider signed integer that `x` holds without loss."""
        node = producer(x, prim.Cast)
        if node is None or x.dtype.kind not in "iu":
            return None
        wide = node.inputs[0]
        wider = wide.dtype.kind == "i" and wide.dtype.itemsize > x.dtype.itemsize
        return wide if wider and self.ranges[wide].fit(x.dtype) else None

    def _cast(self, x: Value, dtype: DType) -> Value | None:
        if x.dtype == dtype:
            return x
        if dtype == INT32 and producer(x, prim.Round):
            return self._clamped_as_integers(x)
        node = producer(x, prim.Cast)
        if node is None or x.dtype.kind not in "iu":
            return None
        source = node.inputs[0]
        if source.dtype.kind == "f":
            narrows = x.dtype == INT64 and dtype == INT32 and self.ranges[source].fit(INT32)
            return prim.Cast(INT32)(source) if narrows else None
        # int32 is the one step that every conversion to float is fast from.
        to_float = dtype.kind == "f" and source.dtype != INT32
        if source.dtype.kind == "b" or to_float or not self.ranges[source].fit(x.dtype):
            return None
        return self.apply(prim.Cast(dtype), source)

    def _clamped_as_integers(self, rounded: Value) -> Value | None:
        """Move a clamp past a conversion to int32, where narrowing may do it for free."""
        assert rounded.node is not None
        limited = producer(_inner(rounded), (prim.Min, prim.Max))
        if limited is None or (limit := limited.inputs[1].data) is None or limit.ndim:
            return None
        x = limited.inputs[0]
        if not self.ranges[x].within(-(2**30), 2**30) or abs(limit) > 2**30 or limit % 1:
            return None
        whole = self.apply(prim.Cast(INT32), self.apply(rounded.node.op, x))
        return self.apply(limited.op, whole, const(int(limit), INT32))

    def _in_32_bits(self, op: Op, x: Value, y: Value) -> Value | None:
        """Do a 64-bit step in 32 bits when its operands and result fit."""
        if x.dtype != INT64 or not isinstance(op, _CHAIN + (prim.Sub,)):
            return None
        if (
            isinstance(op, prim.Min | prim.Max)
            and y.data is not None
            and self._is_idle(op, x, y.data)
        ):
            return None
        if not all(v.data is not None or producer(v, (prim.Cast, prim.Shr)) for v in (x, y)):
            return None
        if not all(self.ranges[value].fit(INT32) for value in (x, y, op(x, y))):
            return None
        x, y = (
            self.apply(prim.Cast(INT32), v) if v.data is None else const(v.data, INT32)
            for v in (x, y)
        )
        return prim.Cast(INT64)(self.apply(op, x, y))

    def _is_idle(self, op: Op, x: Value, limit: Array) -> bool:
        if limit.ndim > 1:
            return False
        bounds = self.ranges[x]
        if x.dtype.itemsize == 8 and not bounds.within(-(2.0**53), 2.0**53):
            return False
        return bool(
            (bounds.high <= limit if isinstance(op, prim.Min) else bounds.low >= limit).all()
        )

    def _with_constant(self, op: Op, x: Value, y: Array) -> Value | None:
        if isinstance(op, prim.Sub):
            return self.apply(prim.Add(), x, const(np.negative(y)))
        if isinstance(op, prim.Add):
            return self._add(x, y)
        if isinstance(op, prim.Min | prim.Max):
            return self._limit(op, x, y)
        if isinstance(op, prim.MulhRound) and x.dtype == INT32 and (y == 2**30).all():
            return self._halved(x)
        return None

    def _halved(self, x: Value) -> Value | None:
        """Half of a left shift needs no rounding."""
        count = _scalar_operand(x, prim.Shl) or 0
        if not 0 < count < 31:
            return None
        limit = 2 ** (31 - count)
        fits = self.ranges[_inner(x)].within(-limit, limit - 1)
        return prim.Shl()(_inner(x), const(count - 1, INT32)) if fits else None

    def _add(self, x: Value, y: Array) -> Value | None:
        if not y.any():
            return x
        if (earlier := _constant_operand(x, prim.Add)) is not None:
            return self.apply(prim.Add(), _inner(x), const(np.add(earlier, y)))
        limit = _scalar_operand(x, (prim.Min, prim.Max))
        if limit is not None and y.ndim == 0 and x.node is not None:
            low, high = self.ranges[split_clamp(x)[0]].overall()
            ends = np.array([low, high, limit], np.float64) + int(y)
            shifted = self.ranges[prim.Add()(_inner(x), const(y))]
            if Bounds(ends, ends).fit(x.dtype) and shifted.fit(x.dtype):
                moved = self.apply(prim.Add(), _inner(x), const(y))
                return self.apply(x.node.op, moved, const(limit + int(y), x.dtype))
        node = producer(x, prim.Add)
        if node and y.ndim <= 1 and node.inputs[0].shape == x.shape and node.inputs[1].data is None:
            # Toward the accumulator, which starts from a constant for free.
            return prim.Add()(self.apply(prim.Add(), node.inputs[0], const(y)), node.inputs[1])
        return None

    def _limit(self, op: Op, x: Value, y: Array) -> Value | None:
        if self._is_idle(op, x, y):
            return x
        if x.dtype.itemsize < 4 and (wide := self._before_narrowing(x)):
            return prim.Cast(x.dtype)(self.apply(op, wide, const(y, wide.dtype)))
        if y.ndim:
            return None
        if _scalar_operand(x, type(op)) is not None and x.node is not None:
            assert isinstance(op, prim.Elementwise) and x.node.inputs[1].data is not None
            return self.apply(op, _inner(x), const(op.evaluate(x.node.inputs[1].data, y)))
        high = _scalar_operand(x, prim.Min)
        if high is not None and high >= y:
            raised = self.apply(op, _inner(x), const(y))
            return self.apply(prim.Min(), raised, const(high, x.dtype))
        return None

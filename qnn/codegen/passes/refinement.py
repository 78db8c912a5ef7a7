"""Exact rewrites of one kernel's arithmetic, which lean on the ranges of its values.

They run after fusion because they remove the narrow values at which fusion cuts.
"""

from typing import Any

import numpy as np

from qnn import dtypes
from qnn.codegen.passes.ops import Flip
from qnn.codegen.passes.ranges import Bounds, Ranges
from qnn.codegen.passes.rescale import (
    IN_FLOAT64,
    cheaper_form,
    float32_form,
    match_rescale,
    of_dtype,
    with_constant,
)
from qnn.codegen.target import Isa, TowardZero
from qnn.dtypes import INT32, INT64
from qnn.ir import Node, Op, Value, const
from qnn.ir.graph import nodes_behind
from qnn.ir.rewrite import rebuild, replay
from qnn.op import prim
from qnn.rewrite import Pattern, constant, either, match, where
from qnn.rewrite.driver import Options, Pass, Rewriter
from qnn.rewrite.outcome import Answer


class _Refiner(Rewriter):
    ranges: Ranges
    rounding: TowardZero

    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        (kept,), user = rebuild(node, operands), self.sole_user(node.outputs[0])
        if user and isinstance(user.op, prim.Add) and _TWO_OFFSETS.find(user.outputs[0]):
            return (kept,)  # they merge, and then pass a clamp together or cancel out
        return (self._refined(kept),)

    def apply(self, op: Op, *operands: Value) -> Value:
        """Build a node through the rules."""
        return self._refined(op(*operands))

    def _refined(self, kept: Value) -> Value:
        assert kept.node is not None
        (result,) = self.fire(kept.node, kept.node.inputs, kept) or (kept,)
        self.ranges[result]  # now, while those of its operands are known, so that none recurses
        return result


class _Rescaler(_Refiner):
    def visit(self, node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        (kept,) = rebuild(node, operands)
        self.ranges[kept] = self.ranges[node.outputs[0]]
        return self.fire(node, operands, kept) or (kept,)


#: Brings integer arithmetic to a normal form: narrow(min(max(x + offset, low), high)).
NORMALIZE = Pass("normalize_integers", _Refiner)
CHEAPEN_RESCALES = Pass("cheapen_rescales", _Rescaler)
_SHIFTS = (prim.Shr, prim.ShrRound)
_FLOAT64_RESCALE_NODES = 4


def refine(root: Value, ranges: Ranges, isa: Isa) -> Value:
    """Return a cheaper value that equals `root`."""
    for stage in (NORMALIZE,) if isa.rounds_integers else (NORMALIZE, CHEAPEN_RESCALES):
        root = sweep(stage, root, ranges, isa.toward_zero, Options())
    return root


def sweep(
    stage: Pass, root: Value, ranges: Ranges, rounding: TowardZero, options: Options
) -> Value:
    nodes = nodes_behind([root])
    floats = sum(any(v.dtype.kind == "f" for v in (*n.inputs, *n.outputs)) for n in nodes)
    in_float64 = False
    if stage is CHEAPEN_RESCALES and not any(isinstance(n.op, _SHIFTS) for n in nodes):
        if not (in_float64 := floats > 0 and any(IN_FLOAT64.find(n.outputs[0]) for n in nodes)):
            return root
        floats -= _FLOAT64_RESCALE_NODES
    if floats and rounding is TowardZero.BY_MODE:
        rounding = TowardZero.UNAVAILABLE
    refiner: Any = stage.rewriter(stage, options, nodes, [root])
    refiner.ranges, refiner.rounding = ranges, rounding
    memo: dict[Value, Value] = {}
    replay(nodes, memo, refiner.visit)
    result = memo.get(root, root)
    # A float64 product that something else needs too would be rounded in the changed mode.
    is_mixed = in_float64 and any(IN_FLOAT64.find(n.outputs[0]) for n in nodes_behind([result]))
    return root if is_mixed else result


_LIMITS = (prim.Min, prim.Max)
_OFFSET, _FLOOR, _CEILING = (
    with_constant(op, "x", "c", 0) for op in (prim.Add, prim.Max, prim.Min)
)
_TWO_OFFSETS = with_constant(prim.Add, _OFFSET, "second", 0)
_LINK = either(_OFFSET, _FLOOR, _CEILING)


def split_clamp(value: Value) -> tuple[Value, int, int]:
    """Write an integer value as min(max(x, low), high)."""
    low, high = dtypes.int_range(value.dtype)
    if found := _CEILING.find(value):
        value, high = found["x"], int(found["c"].data)
    if (found := _FLOOR.find(value)) and found["c"].data <= high:
        value, low = found["x"], int(found["c"].data)
    return value, low, high


_CHAIN_ENDS = (prim.Add, *_LIMITS, prim.ShrRound, prim.Cast)


@CHEAPEN_RESCALES.rule(of_dtype(match(_CHAIN_ENDS, "*operands", name="value"), INT32))
def cheapen_rescale(b: _Refiner, op: Op, value: Value) -> Answer:
    ranges, following = b.ranges, b.sole_user(b.node.outputs[0])
    if following and _LINK.find(following.outputs[0]):
        return b.decline("the last offset or clamp after it says what must be exact")
    inner, low, high = split_clamp(value)
    unclamped, found = ranges[inner], _OFFSET.find(inner)
    scaled, offset = (found["x"], int(found["c"].data)) if found else (inner, 0)
    rescale, product = match_rescale(scaled), IN_FLOAT64.find(scaled)
    if rescale is None and product is None:
        return b.decline("it is no rescale")
    if abs(offset) >= 2**20 or not ranges[scaled].within(-(2**30) - 1, 2**30 + 1):
        return b.decline("it may overflow")
    # Where no clamp is needed, one just outside the range changes nothing.
    least = int(np.clip(unclamped.low.min() - 1, low, high))
    most = int(np.clip(unclamped.high.max() + 1, low, high))
    wanted = offset, least, most, ranges, b.rounding
    form = cheaper_form(rescale, *wanted) if rescale else None
    form = float32_form(product["x"], product["ratio"].data, *wanted) if product else form
    if form is None:
        return b.decline("no cheaper form is exact")
    ranges[form] = Bounds(np.array(-(2.0**31)), np.array(2.0**31 - 1))
    if low > dtypes.qmin(INT32):
        form = prim.Max()(form, const(low, INT32))
    if high < dtypes.qmax(INT32):
        form = prim.Min()(form, const(high, INT32))
    ranges[form] = ranges[value]
    return form


def _is_narrowed(x: Any) -> bool:
    wide = x.node.inputs[0].dtype
    return bool(x.dtype.kind in "iu" and wide.kind == "i" and wide.itemsize > x.dtype.itemsize)


_NARROWED = where(match(prim.Cast, "wide", name="x"), _is_narrowed)
_LOSES_BITS = "the narrowing may lose bits"


@NORMALIZE.rule(prim.Cast)
def drop_cast(b: _Refiner, op: prim.Cast, x: Value) -> Answer:
    return x if x.dtype == op.dtype else b.decline("it converts")


_FLOAT_LIMIT = match(_LIMITS, "x", constant("c", max_rank=0), name="limited")


@NORMALIZE.rule(match(prim.Cast, match(prim.Round, _FLOAT_LIMIT, name="rounded"), dtype=INT32))
def clamp_as_integers(b: _Refiner, op: Op, x: Value, c: Any, limited: Any, rounded: Any) -> Answer:
    """Move a clamp past a conversion to int32, where narrowing may do it for free."""
    if not b.ranges[x].within(-(2**30), 2**30) or abs(c.data) > 2**30 or c.data % 1:
        return b.decline("the data or the limit may be no int32")
    whole = b.apply(op, b.apply(rounded.node.op, x))
    return b.apply(limited.node.op, whole, const(int(c.data), INT32))


@NORMALIZE.rule(match(prim.Cast, match(prim.Cast, "source", name="x")))
def merge_casts(b: _Refiner, op: prim.Cast, source: Value, x: Value) -> Answer:
    if x.dtype.kind not in "iu" or source.dtype.kind == "b":
        return b.decline("the first cast is not from numbers to integers")
    if source.dtype.kind == "f":
        narrows = x.dtype == INT64 and op.dtype == INT32 and b.ranges[source].fit(INT32)
        return op(source) if narrows else b.decline("the first cast rounds")
    if op.dtype.kind == "f" and source.dtype != INT32:
        return b.decline("only int32 converts to float quickly")
    return b.apply(op, source) if b.ranges[source].fit(x.dtype) else b.decline(_LOSES_BITS)


@NORMALIZE.rule(match(Flip, _NARROWED, name="flipped"))
def flip_before_narrowing(b: _Refiner, op: Op, wide: Value, x: Value, flipped: Value) -> Answer:
    if not b.ranges[wide].fit(x.dtype):
        return b.decline(_LOSES_BITS)
    offset = const(128 if x.dtype.kind == "i" else -128, wide.dtype)
    return b.apply(prim.Cast(flipped.dtype), b.apply(prim.Add(), wide, offset))


@NORMALIZE.rule(with_constant(_LIMITS, "x", "c", 1))
def drop_idle_limit(b: _Refiner, op: Op, x: Value, c: Value) -> Answer:
    bounds = b.ranges[x]
    if x.dtype.itemsize == 8 and not bounds.within(-(2.0**53), 2.0**53):
        return b.decline("the range is not known exactly")
    limit = np.asarray(c.data)
    idle = bounds.high <= limit if isinstance(op, prim.Min) else bounds.low >= limit
    return x if idle.all() else b.decline("the limit may be reached")


def _from_32_bits(name: str) -> Pattern:
    return either(constant(name), match((prim.Cast, prim.Shr), "*operands", name=name))


_STEP = match((prim.Add, prim.Sub, *_LIMITS), _from_32_bits("x"), _from_32_bits("y"), name="result")


@NORMALIZE.rule(of_dtype(_STEP, INT64))
def compute_in_32_bits(b: _Refiner, op: Op, x: Value, y: Value, result: Value) -> Answer:
    if not all(b.ranges[value].fit(INT32) for value in (x, y, result)):
        return b.decline("it needs 64 bits")
    x, y = (
        b.apply(prim.Cast(INT32), v) if v.data is None else const(v.data, INT32) for v in (x, y)
    )
    return prim.Cast(INT64)(b.apply(op, x, y))


@NORMALIZE.rule(with_constant(prim.Sub, "x", "c"))
def subtract_by_adding(b: _Refiner, op: Op, x: Value, c: Any) -> Answer:
    return b.apply(prim.Add(), x, const(np.negative(c.data)))


@NORMALIZE.rule(with_constant(prim.Add, "x", "c"))
def drop_zero(b: _Refiner, op: Op, x: Value, c: Any) -> Answer:
    return b.decline("the constant is not zero") if c.data.any() else x


@NORMALIZE.rule(with_constant(prim.Add, with_constant(prim.Add, "x", "first"), "c"))
def merge_offsets(b: _Refiner, op: Op, x: Value, first: Any, c: Any) -> Answer:
    return b.apply(op, x, const(np.add(first.data, c.data)))


@NORMALIZE.rule(with_constant(prim.Add, with_constant(_LIMITS, "x", "limit", 0, "limited"), "c", 0))
def add_before_limit(b: _Refiner, op: Op, x: Value, limit: Any, limited: Any, c: Any) -> Answer:
    low, high = b.ranges[split_clamp(limited)[0]].overall()
    ends = np.array([low, high, int(limit.data)], np.float64) + int(c.data)
    if not (Bounds(ends, ends).fit(x.dtype) and b.ranges[op(x, c)].fit(x.dtype)):
        return b.decline("the sum may wrap")
    moved = const(int(limit.data) + int(c.data), x.dtype)
    return b.apply(limited.node.op, b.apply(op, x, c), moved)


@NORMALIZE.rule(with_constant(prim.Add, match(prim.Add, "x", "y", name="total"), "c", 1))
def add_to_accumulator(b: _Refiner, op: Op, x: Value, y: Value, total: Value, c: Value) -> Answer:
    """An accumulator starts from a constant for free."""
    if x.shape != total.shape:
        return b.decline("the first term is broadcast")
    return op(b.apply(op, x, c), y)


@NORMALIZE.rule(with_constant(_LIMITS, where(_NARROWED, lambda x: x.dtype.itemsize < 4), "c"))
def limit_before_narrowing(b: _Refiner, op: Op, wide: Value, x: Value, c: Any) -> Answer:
    if not b.ranges[wide].fit(x.dtype):
        return b.decline(_LOSES_BITS)
    return prim.Cast(x.dtype)(b.apply(op, wide, const(c.data, wide.dtype)))


@NORMALIZE.rule(with_constant(prim.Min, _CEILING, "limit", 0))
@NORMALIZE.rule(with_constant(prim.Max, _FLOOR, "limit", 0))
def merge_limits(b: _Refiner, op: prim.Elementwise, x: Value, c: Any, limit: Any) -> Answer:
    return b.apply(op, x, const(op.evaluate(c.data, limit.data)))


@NORMALIZE.rule(with_constant(prim.Max, _CEILING, "low", 0))
def floor_before_ceiling(b: _Refiner, op: Op, x: Value, c: Any, low: Any) -> Answer:
    if c.data < low.data:
        return b.decline("the limits cross")
    return b.apply(prim.Min(), b.apply(op, x, low), c)


@NORMALIZE.rule(with_constant(prim.MulhRound, with_constant(prim.Shl, "x", "count", 0), "c"))
def halve_shift(b: _Refiner, op: Op, x: Value, count: Any, c: Any) -> Answer:
    """Half of a left shift needs no rounding."""
    bits = int(count.data)
    if x.dtype != INT32 or not 0 < bits < 31 or (c.data != 2**30).any():
        return b.decline("it does not halve a shifted int32")
    if not b.ranges[x].within(-(2 ** (31 - bits)), 2 ** (31 - bits) - 1):
        return b.decline("the shift may wrap")
    return prim.Shl()(x, const(bits - 1, INT32))


_PRODUCT = with_constant(prim.Mul, of_dtype(match(prim.Cast, of_dtype("x", INT32)), INT64), "c", 1)
_ROUNDED_ONCE = with_constant(prim.Shr, with_constant(prim.Add, _PRODUCT, "half", 1), "shift", 1)


@NORMALIZE.rule(with_constant(prim.ShrRound, _ROUNDED_ONCE, "count", 1))
def round_twice_in_32_bits(
    b: _Refiner, op: Op, x: Value, c: Any, half: Any, shift: Any, count: Any
) -> Answer:
    """A rescale is lowered to 64 bits if any channel's ratio is 1 or more, lest its shift wrap."""
    left, counts = 31 - shift.data, count.data
    if not all(((each >= 0) & (each <= 30)).all() for each in (left, counts)):
        return b.decline("a constant is out of range")
    if (half.data != 2**30 >> left).any() or (c.data >> 31).any():
        return b.decline("it is no rounded product with 31 bits")
    if not Bounds(*(end * 2.0**left for end in b.ranges[x])).fit(INT32):
        return b.decline("the shift may wrap")
    shifted = b.apply(prim.Shl(), x, const(left, INT32))
    high = b.apply(prim.MulhRound(), shifted, const(c.data, INT32))
    return prim.Cast(INT64)(b.apply(op, high, const(counts, INT32)))

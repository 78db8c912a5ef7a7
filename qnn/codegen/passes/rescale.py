"""Cheaper forms of a clamped fixed-point rescale, each used only where it is proved equal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from qnn.codegen.passes.float_bits import lifted
from qnn.codegen.passes.ops import ScaleFloor, ScaleTrunc, ScaleWide, ScaleWord
from qnn.codegen.passes.ranges import Bounds, Ranges
from qnn.codegen.target import TowardZero
from qnn.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, Array, DType
from qnn.ir import Value, const
from qnn.op import prim
from qnn.rewrite import Pattern, constant, either, match, where
from qnn.rewrite.pattern import Kind, PatternLike

#: Proving a float form takes time in proportion to the number of distinct results.
_MAX_LEVELS = 256
#: Neither float form errs by more than this, so thresholds further from an integer are safe.
_FLOAT_ERROR = 2.0**-22
#: The steps that are checked at once, which then stay in cache.
_STEPS_AT_ONCE = 12_000


@attrs.frozen(eq=False)
class Rescale:
    """(x * multiplier + addend - (2^31 if signed and x < 0 else 0)) >> shift, by channel.

    A channel that shifts by 31 rounds only once, and has no term for the sign.
    """

    x: Value
    multiplier: Array
    addend: Array
    shift: Array
    signed: bool

    def at(self, x: Array) -> Array:
        total = x * self.multiplier + self.addend - (self.signed & (x < 0)) * 2**31
        return np.asarray(total >> self.shift)


def with_constant(
    kind: Kind, x: PatternLike, c: str, max_rank: int | None = None, name: str = ""
) -> Pattern:
    """Integer `kind(x, constant)`, of the shape of x."""

    def keeps_shape(value: Any) -> bool:
        return bool(value.dtype.kind in "iu" and value.node.inputs[0].shape == value.shape)

    return where(match(kind, x, constant(c, max_rank=max_rank), name=name), keeps_shape)


def of_dtype(pattern: PatternLike, dtype: DType) -> Pattern:
    return where(pattern, lambda value: value.dtype == dtype)


# Their constants vary along the last axis at most.
_HIGH_PRODUCT = with_constant(prim.MulhRound, of_dtype("x", INT32), "multiplier", 1)
_DOUBLE_ROUNDING = with_constant(prim.ShrRound, _HIGH_PRODUCT, "shift", 1)
_WIDENED = of_dtype(match(prim.Cast, of_dtype("x", INT32)), INT64)
_BIASED = with_constant(prim.Add, with_constant(prim.Mul, _WIDENED, "multiplier", 1), "addend", 1)
_SINGLE_ROUNDING = match(prim.Cast, with_constant(prim.Shr, _BIASED, "shift", 1), dtype=INT32)
_RESCALE = either(_DOUBLE_ROUNDING, _SINGLE_ROUNDING)
_BIASED_SUM = with_constant(prim.Add, "sum", "bias", 1)


def match_rescale(value: Value) -> Rescale | None:
    """Recognise TFLite's double rounding, or a single rounding in 64 bits, of an int32."""
    if (found := _RESCALE.find(value)) is None:
        return None
    multiplier, shift = (found[name].data.astype(INT64) for name in ("multiplier", "shift"))
    if "addend" not in found:
        count = np.where(multiplier == 0, 2, shift)
        if not ((multiplier >= 0) & (count >= 0) & (count <= 31)).all():
            return None
        halves = 2**30 + (count > 0) * (1 << (30 + count))
        return Rescale(found["x"], multiplier, halves, 31 + count, True)
    addend, lift = found["addend"].data, np.clip(32 - shift, 0, 31)
    usable = (multiplier >= 0) & (multiplier < 2**31 >> lift) & (shift > 0) & (shift < 63)
    if not (usable & (addend >= 0) & (addend < 1 << shift)).all():
        return None
    return Rescale(found["x"], multiplier << lift, addend << lift, shift + lift, False)


#: LiteRT's fully connected layer rescales so.
_DOUBLE = of_dtype(match(prim.Cast, of_dtype("x", INT32)), FLOAT64)
_DOUBLE_PRODUCT = match(prim.Mul, _DOUBLE, constant("ratio", max_rank=1))
IN_FLOAT64 = match(prim.Cast, match(prim.Round, _DOUBLE_PRODUCT, mode="away"), dtype=INT32)


def float32_form(
    x: Value, ratio: Array, offset: int, low: int, high: int, ranges: Ranges, rounding: TowardZero
) -> Value | None:
    """Like `cheaper_form`, for x times a float64 ratio, rounded with ties away from zero."""
    if rounding not in (TowardZero.BY_INSTRUCTION, TowardZero.BY_MODE):
        return None
    low, high = low - offset, high - offset
    if not (0 < high - low < _MAX_LEVELS and ((ratio > 2.0**-24) & (ratio < 1)).all()):
        return None
    op = ScaleTrunc(low < 0, rounding is TowardZero.BY_MODE)
    ratios, every = np.atleast_1d(ratio), np.arange(low + 1.0, high + 1)
    slopes, levels = np.broadcast_arrays(ratios[:, None], every)
    steps = np.floor((levels - 0.5) / slopes) - 1
    for _ in range(3):  # the estimate is short by less than that
        steps += prim.Round("away").evaluate(steps * slopes) < levels
    if (
        single := _fit_single(iter([_Steps(slice(None), steps, levels)]), ratios, op.signed)
    ) is None:
        return None
    *fitted, least, most = np.broadcast_arrays(*single, *ranges[x])
    form = _single_form(op, x, Bounds(least, most), *fitted)
    return form + offset if offset else form


def cheaper_form(
    rescale: Rescale, offset: int, low: int, high: int, ranges: Ranges, rounding: TowardZero
) -> Value | None:
    """A value that equals `rescale + offset` once both are clamped to [low, high]."""
    low, high = low - offset, high - offset
    least, most = (bound.astype(INT64) for bound in ranges[rescale.x])
    rounds_once = bool((rescale.shift == 31).any())
    if rounds_once and low < 0:
        return None
    first, last = (np.clip(rescale.at(x), low, high) for x in (least, most))
    # Negative inputs give at most 0 with or without the sign term.
    rescale = attrs.evolve(rescale, signed=rescale.signed and low < 0)
    few = high - low < _MAX_LEVELS and max(-low, high) <= _MAX_LEVELS
    if few and rounding is TowardZero.IN_FLOAT64:
        reached = range(low + 1, high + 1)
        form = _wide_form(rescale, first, last, reached, Bounds(least, most))
        if form is not None:
            return form + offset if offset else form
    elif few and rounding in (TowardZero.BY_INSTRUCTION, TowardZero.BY_MODE):
        op = ScaleTrunc(low < 0, rounding is TowardZero.BY_MODE)
        form = _float_form(op, rescale, first, last, range(low + 1, high + 1), Bounds(least, most))
        if form is not None:
            return form + offset if offset else form
    if rounds_once:
        return None
    return _integer_form(rescale, offset, first, last, Bounds(least, most), rounding)


def _constant(values: Array, dtype: DType) -> Value:
    values = np.asarray(values)
    return const((values.flat[0] if (values == values.flat[0]).all() else values).astype(dtype))


def _integer_form(
    rescale: Rescale, offset: int, first: Array, last: Array, x: Bounds, rounding: TowardZero
) -> Value | None:
    # Dead channels have huge biases and shifts, but only one result.
    dead = (first == last) & (np.abs(first) < 2**20)
    multiplier = np.where(dead, 0, rescale.multiplier)
    shift = np.where(dead, 34, rescale.shift)
    addend = np.where(dead, (first << 34) + 2**33, rescale.addend)
    may_double = (dead | ((x.low > -(2**30)) & (x.high < 2**30))).all()
    if rescale.signed and not may_double:
        return None
    folded = offset if (abs(offset) * 2.0**shift <= 2.0**59).all() else 0
    addend = addend + (folded << shift)
    if rescale.signed and (shift > 61).any():
        return None
    in_words = rounding is TowardZero.IN_WORDS
    quarters = in_words and (addend % 2**31 != 0).any() and may_double and (shift <= 61).all()
    if doubled := bool(rescale.signed or (quarters and _low_word(2 * addend, dead) is not None)):
        addend, shift = 2 * addend, shift + 1
    factor = _constant(multiplier, INT32)
    if in_words and (low := _low_word(addend, dead)) is not None:
        op = ScaleWord(rescale.signed, doubled, rounded=low != 0)
        count = _constant(shift - 32, INT8 if np.ptp(shift) else INT32)
        form = op(rescale.x, factor, _constant(addend >> 32, INT32), count)
    else:
        operands = factor, _constant(addend, INT64), _constant(shift - 32, INT32)
        form = ScaleFloor(rescale.signed)(rescale.x, *operands)
    return form if folded == offset else form + offset


def _low_word(addend: Array, dead: Array) -> int | None:
    """That of every live channel's addend, if it is 0 or one half."""
    return next((low for low in (0, 2**31) if (dead | (addend % 2**32 == low)).all()), None)


def _float_form(
    op: ScaleTrunc, rescale: Rescale, first: Array, last: Array, reached: range, x: Bounds
) -> Value | None:
    """Both forms are monotone, so they are equal if they agree around each exact step."""
    multiplier, addend, shift, first, last, *ends = _by_channel(rescale, first, last, x)
    live, signed = first != last, op.signed
    if (shift[live] > 53).any() or (only := _only_results(signed, live, first, ends)) is None:
        return None
    exact = Rescale(rescale.x, multiplier[live], addend[live], shift[live], rescale.signed)
    ratio = np.where(live, multiplier / 2.0**shift, 0)
    offset = np.where(live, addend / 2.0**shift, only + 0.5)
    high = ratio.astype(FLOAT32)
    high = np.where(high > ratio, np.nextafter(high, np.float32(0)), high)
    low, offset = (ratio - high).astype(FLOAT32), offset.astype(FLOAT32)
    if live.any():
        single = _fit_single(_steps(exact, reached, first[live], last[live]), ratio[live], signed)
        if single is not None:
            floor, ceiling = only + 0.5, only + 1.0
            high[live], floor[live], ceiling[live] = single
            return _single_form(op, rescale.x, Bounds(*ends), high, floor, ceiling)
        steps = _steps(exact, reached, first[live], last[live])
        mended = _fit_double(op, steps, ratio[live], high[live], low[live], offset[live])
        if mended is None:
            return None
        offset[live] = mended
    return op(rescale.x, *(_constant(each, FLOAT32) for each in (high, offset, low)))


def _single_form(
    op: ScaleTrunc, x: Value, bounds: Bounds, factor: Array, floor: Array, ceiling: Array
) -> Value:
    biased, offset = _BIASED_SUM.find(x), (floor + ceiling) / 2
    if biased and not op.signed and (found := lifted(bounds, factor, floor, ceiling)):
        op, offset = attrs.evolve(op, as_bits=True), found[1]
        x = biased["sum"] + _constant(biased["bias"].data + found[0], INT32)
    return op(x, _constant(factor, FLOAT32), _constant(offset, FLOAT32))


def _by_channel(rescale: Rescale, first: Array, last: Array, x: Bounds) -> list[Array]:
    fields = (rescale.multiplier, rescale.addend, rescale.shift, first, last, x.low, x.high)
    return list(map(np.atleast_1d, np.broadcast_arrays(*fields)))


def _only_results(signed: bool, live: Array, first: Array, ends: list[Array]) -> Array | None:
    """What a dead channel must give before the sign of x is applied. None if that sign varies."""
    if signed and (~live & (first != 0) & (ends[0] < 0) & (ends[1] >= 0)).any():
        return None
    return np.where(signed & (ends[1] < 0), -first, first)


def _wide_form(
    rescale: Rescale, first: Array, last: Array, reached: range, x: Bounds
) -> Value | None:
    """Proved as the float32 forms are."""
    multiplier, addend, shift, first, last, *ends = _by_channel(rescale, first, last, x)
    live, op = first != last, ScaleWide(rescale.signed)
    ratio = np.where(live, multiplier / 2.0**shift, 0)
    if (only := _only_results(op.signed, live, first, ends)) is None:
        return None
    offset = np.where(live, addend / 2.0**shift, only + 0.5) + op.BIAS
    size = np.maximum(*map(np.abs, ends))
    if (shift[live] > 53).any() or (size * ratio >= 2**18).any() or (size >= 2**31).any():
        return None
    exact = Rescale(rescale.x, multiplier[live], addend[live], shift[live], rescale.signed)
    for channels, steps, levels in _steps(exact, reached, first[live], last[live]):
        operands = ratio[live][channels, None], offset[live][channels, None]
        below, at = (op.evaluate(each, *operands) for each in (steps - 1, steps))
        if (at < levels).any() or (below >= levels).any():
            return None
    return op(rescale.x, _constant(ratio, FLOAT64), _constant(offset, FLOAT64))


class _Steps(NamedTuple):
    """For some channels and each level, the least x that reaches it, as whole float64 numbers."""

    channels: slice
    x: Array
    levels: Array


def _steps(exact: Rescale, reached: range, first: Array, last: Array) -> Iterator[_Steps]:
    """x is the ceiling of (level * 2^shift - addend) / multiplier, with the sign term if any.

    Whole multiples are divided out first. What remains is under 2^42, so float64 gives its ceiling.
    """
    multiplier, sign_term = exact.multiplier, exact.signed * 2**31
    parts = [
        part.astype(FLOAT64)[:, None]
        for term in (1 << exact.shift, -exact.addend)
        for part in np.divmod(term, multiplier)
    ]
    columns = [*parts, *(each.astype(FLOAT64)[:, None] for each in (multiplier, first, last + 1))]
    every, count = np.array(reached, FLOAT64), _STEPS_AT_ONCE // max(len(reached), 1)
    for start in range(0, len(multiplier), count):
        channels = slice(start, start + count)
        slope, slope_rest, base, base_rest, divisor, least, most = (x[channels] for x in columns)
        levels = np.minimum(np.maximum(every, least), most)
        rest = levels * slope_rest + base_rest
        if sign_term:
            rest += np.where(levels <= 0, float(sign_term), 0.0)
        yield _Steps(channels, levels * slope + base + np.ceil(rest / divisor), levels)


def _fit_single(
    all_steps: Iterator[_Steps], ratio: Array, signed: bool
) -> tuple[Array, Array, Array] | None:
    """Search for a float32 factor that makes one multiply-add exact, and its window of offsets."""
    nearest = ratio.astype(FLOAT32)
    factors, floors, ceilings = nearest.copy(), np.zeros_like(ratio), np.zeros_like(ratio)
    for channels, steps, levels in all_steps:
        if np.abs(steps).max() >= 2**24:
            return None
        if signed:
            # Below zero the form is mirrored, and so are the thresholds.
            steps, levels = (np.where(levels <= 0, 1 - each, each) for each in (steps, levels))
        pending = np.arange(len(ratio))[channels]
        for ulps in (0, 1, -1, 2, -2, 3, -3, 4, -4):
            factor = (nearest[pending].view(INT32) + np.int32(ulps)).view(FLOAT32)
            gaps = levels - steps * factor.astype(FLOAT64)[:, None]
            floor, ceiling = np.maximum(gaps.max(1), 0), np.minimum(gaps.min(1) + factor, 1)
            offset = ((floor + ceiling) / 2).astype(FLOAT32)
            factors[pending], floors[pending], ceilings[pending] = factor, floor, ceiling
            if not (left := ~((floor <= offset) & (offset < ceiling))).any():
                break
            pending, steps, levels = pending[left], steps[left], levels[left]
        else:
            return None
    return factors, floors, ceilings


def _fit_double(
    op: ScaleTrunc,
    all_steps: Iterator[_Steps],
    ratio: Array,
    high: Array,
    low: Array,
    offset: Array,
) -> Array | None:
    """Check the steps that lie near an integer, nudging the offset of a channel that fails."""
    found = []
    for some, steps, levels in all_steps:
        slope, start = ratio[some, None], offset[some, None].astype(FLOAT64)
        past = steps * slope + (np.where(levels <= 0, 1 - start, start) if op.signed else start)
        past -= levels
        near = (past < _FLOAT_ERROR) | (slope - past < _FLOAT_ERROR) | (np.abs(steps) >= 2**24)
        at = np.flatnonzero(near)
        found.append((some.start + at // near.shape[1], steps.flat[at], levels.flat[at]))
    channels, steps, levels = map(np.concatenate, zip(*found, strict=True))
    steps = steps.astype(INT64)
    mended = offset.copy()
    for ulps in (1, -1, 0):
        operands = high[channels], mended[channels], low[channels]
        wrong = (op.evaluate(steps, *operands) < levels) | (
            op.evaluate(steps - 1, *operands) >= levels
        )
        if not wrong.any():
            return mended
        failing = channels[wrong]
        mended[failing] = (offset[failing].view(INT32) + np.int32(ulps)).view(FLOAT32)
    return None

"""Operators whose integer operands decide a shape, and may be known only at run time."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from qnn.dtypes import FLOAT64, INT64, Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common.data_sizes import DataSizes, b
from qnn.frontend.common.symbolic import is_natural, less
from qnn.ir import Shape, Size, Value, dims
from qnn.op import prim

#: One integer of an operand: a size if it follows from constants and shapes, or an int64 scalar.
Entry: TypeAlias = Size | Value

#: Exporters write "to the end" as a number at least this large.
_ENDLESS = 2**31 - 1
#: Two numbers of at most this size add up without overflow.
_HUGE = 2**61
#: How many moves are looked through, to find the entries of an operand that are known.
_MOST_MOVES = 8
_MOST_ENTRIES = 1024


def entries_of(value: Value, known: Callable[[Value], Array | None]) -> list[Entry]:
    """An operand's integers. `known` gives those of a value that no data decides."""

    def follow(x: Value, moves: int) -> Array | None:
        if (entries := known(x)) is not None:
            return entries
        if not dims.is_static(x.shape) or dims.static([dims.product(x.shape)])[0] > _MOST_ENTRIES:
            return None
        if moves and x.node and isinstance(op := x.node.op, prim.Concat | prim.Reshape | prim.Cast):
            widens = all(np.can_cast(each.dtype, x.dtype) for each in x.node.inputs)
            parts = [follow(each, moves - 1) for each in x.node.inputs if widens]
            if parts and len(found := [p for p in parts if p is not None]) == len(parts):
                return found[0] if isinstance(op, prim.Cast) else op.evaluate(*found)
        flat = b.cast(b.reshape(x, (dims.product(x.shape),)), INT64)
        scalars = [b.reshape(b.slice(flat, 0, at, 1), ()) for at in range(*dims.static(flat.shape))]
        return np.array(scalars, object).reshape(dims.static(x.shape))

    if value.dtype.kind not in "iu":
        raise ModelError(f"an operand is {value.type}; expected integers")
    if (entries := follow(value, _MOST_MOVES)) is None:
        raise UnsupportedError(f"an operand is {value.type}; expected a few, fixed in number")
    return [x if isinstance(x, Value) else dims.as_size(x) for x in entries.ravel()]


def as_scalar(entry: Entry) -> Value:
    return entry if isinstance(entry, Value) else b.size(entry, INT64)


def counts(sizes: DataSizes, entries: Sequence[Entry], most: Size | None = None) -> Shape:
    """The entries as sizes. It is an error at run time for one to be negative, or over `most`."""
    return tuple(sizes.define(x, most) if isinstance(x, Value) else x for x in entries)


def reshape_target(sizes: DataSizes, x: Value, entries: Sequence[Entry]) -> tuple[Value, Shape]:
    """x, checked to fit, and the shape that it is given. One entry may be -1."""
    fixed = tuple(each for each in entries if not isinstance(each, Value))
    if len(fixed) == len(entries):
        return x, fixed
    total, rest = dims.product(x.shape), dims.product(size for size in fixed if size != -1)
    if len(entries) - len(fixed) == 1 and -1 not in fixed and dims.bounds(rest)[0] > 0:
        # The count of elements leaves only one choice.
        (given,) = (each for each in entries if isinstance(each, Value))
        fits = b.eq(given, as_scalar(total // rest)) | b.eq(given, -1)
        checked = prim.Check("a reshape's target does not hold the elements")(x, fits)
        return checked, tuple(
            total // rest if isinstance(each, Value) else each for each in entries
        )
    scalars = list(map(as_scalar, entries))
    others = functools.reduce(Value.__mul__, map(b.abs, scalars))
    missing = as_scalar(total) / b.max(others, 1)
    chosen = [
        b.select(b.eq(scalar, -1), missing, scalar)
        if isinstance(each, Value) or each == -1
        else each
        for each, scalar in zip(entries, scalars, strict=True)
    ]
    return x, counts(sizes, chosen)


def _bound(index: Size, size: Size, low: int, high: Size) -> Size:
    """An index counted from the front, and clamped."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else low
    if not is_natural(index):
        index = dims.maximum(index + size * less(index, 0), low)
    return high if index == size else dims.minimum(index, high)


def sliced(
    sizes: DataSizes, x: Value, axis: int, start: Entry, end: Entry, step: Entry, lowest: int = -1
) -> Value:
    """Python's `x[start:end:step]` along an axis. Going down, `start` is at least `lowest`."""
    size = x.shape[axis]
    if step == 0:
        raise ModelError("a step is 0")
    if isinstance(start, Value) or isinstance(end, Value) or not isinstance(step, int):
        return _sliced_at_run_time(sizes, x, axis, (start, end, step), lowest)
    if step > 0:
        first = _bound(start, size, 0, size)
        length = _bound(end, size, 0, size) - first
    else:
        first = _bound(start, size, lowest, size - 1)
        length = first - _bound(end, size, -1, size - 1)
    count = (dims.maximum(length, 0) + abs(step) - 1) // abs(step) if size != 0 else 0
    if count == size and step == 1:
        return x
    return b.slice(x, axis, first if count != 0 else 0, count, 1 if count in (0, 1) else step)


def _sliced_at_run_time(
    sizes: DataSizes, x: Value, axis: int, bounds: Sequence[Entry], lowest: int
) -> Value:
    start, end, step = (b.clamp(as_scalar(each), -_HUGE, _HUGE) for each in bounds)
    size, down = as_scalar(x.shape[axis]), b.cast(b.lt(step, 0), INT64)
    first, last = (
        b.clamp(b.select(b.lt(index, 0), index + size, index), down * low, size - down)
        for index, low in ((start, lowest), (end, -1))
    )
    count = sizes.define(_steps(first, last, step, bounds[2]), x.shape[axis])
    if bounds[0] == 0 and isinstance(bounds[2], int) and 0 < bounds[2] < _ENDLESS:
        return b.slice(x, axis, 0, count, bounds[2])
    return b.gather(x, b.iota(count, INT64) * step + first, axis)


def _steps(start: Value, end: Value, step: Value, given: object) -> Value:
    """How many steps there are from one int64 to before another."""
    if not isinstance(given, int):
        step = prim.Check("a step is 0")(step, b.ne(step, 0))
    length = b.max(b.select(b.lt(step, 0), start - end, end - start), 0)
    return (length + b.abs(step) - 1) / b.abs(step)


def range_length(sizes: DataSizes, bounds: Sequence[Value], dtype: np.dtype = FLOAT64) -> Size:
    """The length of a range, from its start, limit and step. Floats are divided in `dtype`."""
    if bounds[0].dtype.kind != "f":
        start, limit, step = (b.cast(b.reshape(each, ()), INT64) for each in bounds)
        return sizes.define(_steps(start, limit, step, int(step.data) if step.data else None))
    start, limit, step = (b.cast(b.reshape(each, ()), dtype) for each in bounds)
    steps = b.round((limit - start) / step, "ceil")
    steps = prim.Check("a range is not finite")(steps, b.lt(b.abs(steps), np.inf))
    return sizes.define(b.cast(b.max(steps, 0), INT64))

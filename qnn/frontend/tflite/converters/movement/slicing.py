"""Operators that cut tensors apart, stack them, or add and drop axes."""

import itertools
from collections.abc import Sequence

from qnn.dtypes import INT64
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Size, Value, dims
from qnn.op import prim
from qnn.transform.canonicalization import constant_value


def _with_new_axis(x: Value, axis: int) -> Value:
    return b.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converter("EXPAND_DIMS")
def expand_dims(call: TfliteOperator) -> Value:
    x = call.input()
    return _with_new_axis(x, dims.normalize_axis(call.integer(1), x.rank + 1))


@converter("SQUEEZE")
def squeeze(call: TfliteOperator) -> Value:
    x = call.input()
    axes = {dims.normalize_axis(axis, x.rank) for axis in call.option("squeeze_dims", ())}
    axes = axes or {axis for axis, size in enumerate(dims.static(x.shape)) if size == 1}
    return b.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converter("PACK")
def pack(call: TfliteOperator) -> Value:
    axis = dims.normalize_axis(call.option("axis"), call.input().rank + 1)
    return b.concat([_with_new_axis(part, axis) for part in call.inputs()], axis)


def _pieces(call: TfliteOperator, x: Value, axis: int, sizes: Sequence[Size]) -> list[Value]:
    problem = f"pieces of {tuple(sizes)} do not make up axis {axis} of {x.type}"
    call.require(dims.may_equal(sum(sizes), x.shape[axis]), problem)
    starts = itertools.accumulate(sizes, initial=0)
    return [b.slice(x, axis, start, size) for size, start in zip(sizes, starts, strict=False)]


@converter("UNPACK")
def unpack(call: TfliteOperator) -> list[Value]:
    x = call.input()
    axis = dims.normalize_axis(call.option("axis"), x.rank)
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    pieces = _pieces(call, x, axis, [1] * len(call.operator.outputs))
    return [b.reshape(piece, shape) for piece in pieces]


@converter("SPLIT")
def split(call: TfliteOperator) -> list[Value]:
    x, count = call.input(1), len(call.operator.outputs)
    axis = dims.normalize_axis(call.integer(0), x.rank)
    return _pieces(call, x, axis, [x.shape[axis] // count for _ in range(count)])


@converter("SPLIT_V")
def split_by_sizes(call: TfliteOperator) -> list[Value]:
    x, sizes = call.input(), call.ints(1)
    axis = dims.normalize_axis(call.integer(2), x.rank)
    rest = x.shape[axis] - sum(size for size in sizes if size != -1)
    return _pieces(call, x, axis, [rest if size == -1 else size for size in sizes])


@converter("REVERSE_V2")
def reverse(call: TfliteOperator) -> Value:
    x = call.input()
    for axis in call.ints(1):
        size = x.shape[dims.normalize_axis(axis, x.rank)]
        x = b.slice(x, axis, size - 1, size, -1)
    return x


@converter("SLICE")
def slice_(call: TfliteOperator) -> Value:
    x, begin, sizes = call.input(0), call.input(1), call.ints(2)
    fits = begin.shape == (len(sizes),) == (x.rank,)
    call.require(fits, f"expected a start and a size for each axis of {x.type}")
    if constant_value(begin) is None:
        return _slice_at_run_time(x, b.cast(begin, INT64), sizes)
    starts = call.ints(1)
    axes = zip(x.shape, starts, sizes, strict=True)
    shape = [whole - start if size == -1 else size for whole, start, size in axes]
    return prim.Slice(starts, shape, [1] * x.rank)(x)


def _slice_at_run_time(x: Value, begin: Value, sizes: Sequence[int]) -> Value:
    """A size of -1 must mean the whole axis: a later start then fails as an index out of range."""
    for axis, size in enumerate(sizes):
        positions = b.iota(x.shape[axis] if size == -1 else size, INT64)
        x = b.gather(x, positions + b.slice(begin, 0, axis, 1), axis)
    return x


def _range(
    call: TfliteOperator, entry: int, size: Size, bounds: Sequence[int]
) -> tuple[Size, Size, int]:
    """The start, the length and the step that one entry of a strided slice takes of an axis."""
    begin, end, step = bounds
    call.require(step != 0, f"stride {entry} is zero")
    end += begin if call.option("offset") else 0
    first = None if call.option("begin_mask") >> entry & 1 else begin
    last = None if call.option("end_mask") >> entry & 1 else end
    shrinks = call.option("shrink_axis_mask") >> entry & 1
    if not first and last is None and step == 1 and not shrinks:
        return 0, size, 1
    taken = range(*dims.static([size]))[first:last:step]
    return (taken.start, 1, 1) if shrinks else (max(taken.start, 0), len(taken), step)


@converter("STRIDED_SLICE")
def strided_slice(call: TfliteOperator) -> Value:
    x, bounds = call.input(), [call.ints(index) for index in (1, 2, 3)]
    count = len(bounds[0])
    # These have no say over an ellipsis or a new axis, and there may be no other entry.
    call.ignore("begin_mask", "end_mask", "shrink_axis_mask", "offset")
    call.require({len(each) for each in bounds} == {count}, "begin, end and strides differ in size")
    ellipses = [entry for entry in range(count) if call.option("ellipsis_mask") >> entry & 1]
    call.require(len(ellipses) < 2, "has more than one ellipsis")
    new = {at for at in range(count) if call.option("new_axis_mask") >> at & 1} - set(ellipses)
    skipped = x.rank - (count - len(new) - len(ellipses))
    call.require(skipped >= 0, f"slices more axes than {x.type} has")

    ranges: list[tuple[Size, Size, int]] = []
    shape: Shape = ()
    # Without an ellipsis, one is understood at the end.
    for entry in range(count + (not ellipses)):
        if entry in (*ellipses, count):
            whole = x.shape[len(ranges) :][:skipped]
            ranges += [(0, size, 1) for size in whole]
            shape += whole
        elif entry in new:
            shape += (1,)
        else:
            ranges.append(_range(call, entry, x.shape[len(ranges)], [v[entry] for v in bounds]))
            shape += () if call.option("shrink_axis_mask") >> entry & 1 else (ranges[-1][1],)
    return b.reshape(prim.Slice(*zip(*ranges, strict=True))(x) if ranges else x, shape)

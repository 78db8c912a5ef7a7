"""Operators that cut tensors apart, stack them, or add and drop axes."""

import functools
import itertools
from collections.abc import Sequence

from qnn.dtypes import INT64
from qnn.frontend.common import operands
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Size, Value, dims
from qnn.op.nn.movement.indices import from_front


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
    x, entries = call.input(), call.entries(1)
    axis = dims.normalize_axis(call.integer(2), x.rank)
    if any(isinstance(each, Value) for each in entries):
        given = list(map(operands.as_scalar, entries))
        spare = operands.as_scalar(x.shape[axis] - 1) - functools.reduce(Value.__add__, given)
        entries = [b.select(b.eq(each, -1), spare, each) for each in given]
    sizes = operands.counts(call.data_sizes, entries, x.shape[axis])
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
    x, starts, sizes = call.input(), call.entries(1), call.entries(2)
    fits = len(starts) == len(sizes) == x.rank
    call.require(fits, f"expected a start and a size for each axis of {x.type}")
    for axis, (start, size, whole) in enumerate(zip(starts, sizes, x.shape, strict=True)):
        if isinstance(size, Value) or (size == -1 and isinstance(start, Value)):
            given, rest = operands.as_scalar(size), b.size(whole, INT64) - operands.as_scalar(start)
            size = call.data_sizes.define(b.select(b.eq(given, -1), rest, given), whole)
        if isinstance(start, Value):
            x = b.gather(x, b.iota(size, INT64) + start, axis)
        elif (start, size) not in ((0, -1), (0, whole)):
            x = b.slice(x, axis, start, whole - start if size == -1 else size)
    return x


def _taken(
    call: TfliteOperator, entry: int, x: Value, axis: int, bounds: Sequence[operands.Entry]
) -> Value:
    """What one entry of a strided slice takes of an axis."""
    (begin, end, step), size = bounds, x.shape[axis]
    call.require(step != 0, f"stride {entry} is zero")
    if call.option("offset") and (isinstance(begin, Value) or isinstance(end, Value)):
        end = operands.as_scalar(begin) + operands.as_scalar(end)
    elif call.option("offset"):
        end = dims.as_size(begin) + dims.as_size(end)
    far: operands.Entry
    if isinstance(step, int):
        far = 2**62 if step > 0 else -(2**62)
    else:
        far = b.select(b.lt(operands.as_scalar(step), 0), b.const(-(2**62), INT64), 2**62)
    if call.option("begin_mask") >> entry & 1:
        begin = 0 if far == 2**62 else -far
    if not call.option("shrink_axis_mask") >> entry & 1:
        end = far if call.option("end_mask") >> entry & 1 else end
        return operands.sliced(call.data_sizes, x, axis, begin, end, step)
    if isinstance(begin, int):
        first = dims.maximum(begin + size, 0) if begin < 0 else begin
        first = dims.minimum(first, size - 1) if far == -(2**62) else first
        return b.slice(x, axis, first, 1)
    return b.gather(x, b.reshape(from_front(b, operands.as_scalar(begin), size), (1,)), axis)


@converter("STRIDED_SLICE")
def strided_slice(call: TfliteOperator) -> Value:
    x, bounds = call.input(), [call.entries(index) for index in (1, 2, 3)]
    count = len(bounds[0])
    # These have no say over an ellipsis or a new axis, and there may be no other entry.
    call.ignore("begin_mask", "end_mask", "shrink_axis_mask", "offset")
    call.require({len(each) for each in bounds} == {count}, "begin, end and strides differ in size")
    ellipses = [entry for entry in range(count) if call.option("ellipsis_mask") >> entry & 1]
    call.require(len(ellipses) < 2, "has more than one ellipsis")
    new = {at for at in range(count) if call.option("new_axis_mask") >> at & 1} - set(ellipses)
    skipped = x.rank - (count - len(new) - len(ellipses))
    call.require(skipped >= 0, f"slices more axes than {x.type} has")

    axis = 0
    shape: Shape = ()
    # Without an ellipsis, one is understood at the end.
    for entry in range(count + (not ellipses)):
        if entry in (*ellipses, count):
            shape += x.shape[axis : axis + skipped]
            axis += skipped
        elif entry in new:
            shape += (1,)
        else:
            x = _taken(call, entry, x, axis, [each[entry] for each in bounds])
            shape += () if call.option("shrink_axis_mask") >> entry & 1 else (x.shape[axis],)
            axis += 1
    return b.reshape(x, shape)

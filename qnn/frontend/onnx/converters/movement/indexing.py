"""Gathers and scatters. Every index is checked when the model runs."""

import functools
from collections.abc import Sequence

import numpy as np

from qnn.dtypes import INT32, INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Laid, b, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Shape, Size, Value, const, dims
from qnn.ir.graph import nodes_behind
from qnn.op import prim
from qnn.transform.canonicalization import constant_value

#: The most rows for which a scatter's constant indices are inverted ahead of time.
_MAX_TABLE = 1 << 24


def from_front(indices: Value, size: Size) -> Value:
    """Indices that may count from the back. One that is out of range stays as it is."""
    if indices.dtype not in (INT32, INT64):
        raise ModelError(f"the indices are {indices.type}; expected int32 or int64")
    if indices.data is not None and isinstance(size, int):
        outside = (indices.data < -size) | (indices.data >= size)
        if outside.any():
            index = indices.data[outside][0]
            raise ModelError(f"the index {index} is out of range for {size} entries")
        return const(indices.data.astype(INT64) % max(size, 1))
    if indices.data is not None and (indices.data >= 0).all():
        return indices
    wrapped = indices + b.size(size, indices.dtype)
    return b.select(b.lt(indices, 0) & b.ge(wrapped, 0), wrapped, indices)


@converter("Gather")
def gather(call: OnnxNode) -> Laid:
    x, indices = call.laid(0), call.value(1)
    axis = dims.normalize_axis(call.integer("axis", 0), x.rank)
    at, size = x.position(axis), x.shape[axis]
    checked = from_front(indices, size)
    if indices.rank == 0 and indices.data is not None:
        index = int(indices.data)
        entry = b.slice(x.stored, at, index + size * (index < 0), 1)
        return Laid(b.reshape(entry, entry.shape[:at] + entry.shape[at + 1 :]), x.without([axis]))
    shifted = [n if n is None or n < axis else n + indices.rank - 1 for n in x.order]
    order = (*shifted[:at], *range(axis, axis + indices.rank), *shifted[at + 1 :])
    return Laid(b.gather(x.stored, checked, at), order)


def _coordinate(shape: Shape, axis: int) -> Value:
    """Each element's own index along an axis, ready to broadcast."""
    return b.reshape(b.iota(shape[axis], INT64), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def _checked(indices: Value, size: Size) -> Value:
    """Indices from the front. Passing them through a gather refuses those out of range."""
    return b.gather(b.iota(size, INT64), from_front(indices, size), 0)


def _offsets(coordinates: Sequence[Value], sizes: Shape) -> Value:
    """Row-major positions within a block of these sizes."""
    return functools.reduce(
        lambda total, pair: total * b.size(pair[1], INT64) + pair[0],
        zip(coordinates[1:], sizes[1:], strict=True),
        coordinates[0],
    )


def _element_offsets(call: OnnxNode, shape: Shape, indices: Value) -> Value:
    axis = dims.normalize_axis(call.integer("axis", 0), len(shape))
    if indices.rank != len(shape):
        raise ModelError(f"the indices have the shape {indices.shape}, but the data {shape}")
    coordinates = [
        _checked(indices, size)
        if at == axis
        # Slicing refuses indices that have more entries along this axis than the data.
        else b.slice(_coordinate(shape, at), 0, 0, indices.shape[at])
        for at, size in enumerate(shape)
    ]
    return _offsets(coordinates, shape)


def _tuple_offsets(shape: Shape, indices: Value, batch: int) -> tuple[Value, Shape]:
    """For index tuples along the last axis: their flat positions, and the shape they index."""
    (depth,) = dims.static(indices.shape[-1:] or (0,))
    outer = indices.shape[:-1]
    fits = 0 <= batch <= len(outer) and 0 < depth <= len(shape) - batch
    if not fits or not all(map(dims.may_equal, outer[:batch], shape)):
        raise ModelError(f"indices of the shape {indices.shape} do not fit data of {shape}")
    coordinates = [_coordinate(outer, at) for at in range(batch)]
    for at in range(depth):
        column = b.reshape(b.slice(indices, -1, at, 1), outer)
        coordinates.append(_checked(column, shape[batch + at]))
    count = batch + depth
    return _offsets(coordinates, shape[:count]), (dims.product(shape[:count]), *shape[count:])


@converter("GatherElements")
def gather_elements(call: OnnxNode) -> Value:
    x = call.value(0)
    offsets = _element_offsets(call, x.shape, call.value(1))
    return b.gather(b.reshape(x, (dims.product(x.shape),)), offsets, 0)


@converter("GatherND")
def gather_tuples(call: OnnxNode) -> Value:
    x = call.value(0)
    offsets, flat = _tuple_offsets(x.shape, call.value(1), call.integer("batch_dims", 0))
    return b.gather(b.reshape(x, flat), offsets, 0)


def _scatter(call: OnnxNode, rows: Value, offsets: Value, updates: Value) -> Value:
    """Write `updates` to these rows. With no store primitive, each row looks for its update."""
    mode = call.choice("reduction", "none", "add", "mul", "max", "min")
    wanted = (*offsets.shape, *rows.shape[1:])
    if updates.rank != len(wanted) or not all(map(dims.may_equal, updates.shape, wanted)):
        raise ModelError(f"the updates have the shape {updates.shape}; expected {wanted}")
    count = dims.product(offsets.shape)
    if count == 0:
        return rows
    offsets, updates = b.reshape(offsets, (count,)), b.reshape(updates, (count, *rows.shape[1:]))
    own = _coordinate(rows.shape, 0)
    if mode == "none":
        writer = b.reshape(_last_writers(offsets, rows.shape[0]), own.shape)
        written = b.gather(updates, b.reshape(b.max(writer, 0), rows.shape[:1]), 0)
        return b.select(b.ge(writer, 0), written, rows)
    combine = {"add": Value.__add__, "mul": Value.__mul__, "max": b.max, "min": b.min}[mode]

    def step(
        state: list[Value], entry: list[Value], fixed: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        return [b.select(b.eq(fixed[0], entry[0]), combine(state[0], entry[1]), state[0])], []

    return b.scan(step, [rows], [offsets, updates], [own])[0][0]


def _last_writers(offsets: Value, size: Size) -> Value:
    """For each of `size` rows, the last update that goes to it, or -1."""
    known = constant_value(offsets) if isinstance(size, int) and _is_static(offsets) else None
    if known is not None and isinstance(size, int) and size <= _MAX_TABLE:
        writers = np.full(size, -1, INT32)
        np.maximum.at(writers, known, np.arange(len(known), dtype=INT32))
        return const(writers)
    hits = b.eq(_coordinate((size, 1), 0), offsets)
    return b.reduce("max", b.select(hits, b.iota(offsets.shape[0]), -1), [1])


def _is_static(value: Value) -> bool:
    """Whether computing the value needs no open size, and little memory."""
    nodes = nodes_behind([value])
    counts = [dims.product(node.outputs[0].shape) for node in nodes]
    small = all(isinstance(count, int) and count <= _MAX_TABLE for count in counts)
    return small and not any(isinstance(node.op, prim.Sizes) for node in nodes)


@converter("ScatterElements", "Scatter")
def scatter_elements(call: OnnxNode) -> Value:
    x, indices = call.value(0), call.value(1)
    offsets = b.broadcast(_element_offsets(call, x.shape, indices), indices.shape)
    rows = b.reshape(x, (dims.product(x.shape),))
    return b.reshape(_scatter(call, rows, offsets, call.value(2)), x.shape)


@converter("ScatterND")
def scatter_tuples(call: OnnxNode) -> Value:
    x = call.value(0)
    offsets, flat = _tuple_offsets(x.shape, call.value(1), 0)
    return b.reshape(_scatter(call, b.reshape(x, flat), offsets, call.value(2)), x.shape)


def overwritten(cache: Value, update: Value, axis: int, starts: Value, circular: bool) -> Value:
    """`cache`, with `update` written along `axis` from one start for each entry of the batch."""
    if axis == 0 or update.rank != cache.rank or starts.dtype.kind != "i":
        raise ModelError(f"cannot write {update.type} into {cache.type} along axis {axis}")
    outer, size, count = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    starts = b.cast(b.reshape(starts, (outer[0], *[1] * axis)), INT64)
    if not circular:
        starts = b.gather(b.iota(size - count + 1, INT64), starts, 0)
    sources = b.iota(size, INT64) - starts
    if circular:
        period = b.size(size, INT64)
        sources = sources - sources / period * period
        sources = b.select(b.lt(sources, 0), sources + period, sources)
    lines, rest = dims.product(outer), cache.shape[axis + 1 :]
    inside = b.ge(sources, 0) & b.lt(sources, b.size(count, INT64))
    first = b.reshape(b.iota(lines, INT64), (*outer, 1)) * b.size(count, INT64)
    rows = b.reshape(b.reshape(update, (*outer, count, *rest)), (lines * count, *rest))
    written = b.gather(rows, first + b.select(inside, sources, 0), 0)
    return b.select(b.reshape(inside, (*inside.shape, *[1] * len(rest))), written, cache)


@converter("OneHot")
def one_hot(call: OnnxNode) -> Value:
    indices, values = b.cast(call.value(0), INT64), reshaped(call.value(2), (2,))
    if call.value(1).dtype.kind != "f":
        depths = call.sizes(1)
    else:
        depths = dims.as_shape(prim.Cast(INT64).evaluate(call.array(1).ravel()))
    if len(depths) != 1:
        raise ModelError(f"the depth is {list(depths)}; expected one number")
    axis = dims.normalize_axis(call.integer("axis", -1), indices.rank + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    indices = b.reshape(indices, (*before, 1, *after))
    indices = b.select(b.lt(indices, 0), indices + b.size(depths[0], INT64), indices)
    hits = b.eq(indices, _coordinate((*depths, *after), 0))
    return b.select(hits, b.slice(values, 0, 1, 1), b.slice(values, 0, 0, 1))


@converter("ReverseSequence")
def reverse_sequence(call: OnnxNode) -> Laid:
    x = call.laid(0)
    order = (call.integer("time_axis", 0), call.integer("batch_axis", 1), *range(2, x.rank))
    data, lengths = x.arranged(order), call.value(1)
    steps, batch, *rest = data.shape
    time, lengths = _coordinate((steps, batch), 0), b.cast(reshaped(lengths, (batch,)), INT64)
    source = b.select(b.lt(time, lengths), lengths - 1 - time, time)
    offsets = _offsets([_checked(source, steps), b.iota(batch, INT64)], (steps, batch))
    return Laid(b.gather(b.reshape(data, (steps * batch, *rest)), offsets, 0), order)

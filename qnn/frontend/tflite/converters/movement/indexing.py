"""Operators that pick or place elements by index. An index out of range is an error."""

import math
from collections.abc import Sequence

import numpy as np

from qnn.dtypes import BOOL, FLOAT32, INT8, INT32, UINT8
from qnn.frontend.tflite.call import TfliteOperator, b
from qnn.frontend.tflite.registry import converter
from qnn.ir import Shape, Size, Value, dims
from qnn.op.support.checks import require_rank
from qnn.resources import limits
from qnn.transform.canonicalization import constant_value


def _indices(call: TfliteOperator, index: int) -> Value:
    """An input of indices, as int32. Saturating keeps a wider index out of range."""
    indices = call.input(index)
    call.require(indices.dtype.kind == "i", f"the indices are {indices.type}; expected integers")
    return b.saturate(indices, INT32)


def _positions(size: Size, axis: int, rank: int) -> Value:
    """0, 1, ... along one axis of a tensor of this rank."""
    return b.reshape(b.iota(size), (size, *[1] * (rank - 1 - axis)))


def _flat_index(coordinates: Sequence[Value], shape: Shape) -> Value:
    """The row-major index into `shape`, or -1 if any coordinate is out of its own range."""
    flat, inside = b.const(0, INT32), b.const(True, bool)
    for coordinate, size in zip(coordinates, shape, strict=True):
        limit = b.size(size, INT32)
        flat = flat * limit + coordinate
        inside = inside & b.ge(coordinate, 0) & b.lt(coordinate, limit)
    return b.select(inside, flat, -1)


def _gather_at(x: Value, coordinates: Sequence[Value]) -> Value:
    """x indexed along its first axes by coordinates that broadcast."""
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = b.reshape(x, (dims.product(indexed), *rest))
    return b.gather(rows, _flat_index(coordinates, indexed), 0)


def _columns(call: TfliteOperator, indices: Value, rank: int) -> list[Value]:
    """The coordinates that lie along the last axis of `indices`."""
    usable = indices.rank > 0 and indices.shape[-1] in range(1, rank + 1)
    call.require(usable, f"the indices are {indices.type}; expected rows of 1 to {rank}")
    columns = [b.slice(indices, -1, at, 1) for at in range(*dims.static(indices.shape[-1:]))]
    return [b.reshape(column, indices.shape[:-1]) for column in columns]


@converter("GATHER")
def gather(call: TfliteOperator) -> Value:
    x, indices = call.input(), _indices(call, 1)
    x = x if x.type.channel_axis is None else b.raw(x)
    axis, shared = dims.normalize_axis(call.option("axis"), x.rank), call.option("batch_dims")
    shared += indices.rank if shared < 0 else 0
    if shared == 0:
        return b.gather(x, indices, axis)
    usable = 0 < shared <= min(axis, indices.rank) and x.shape[:shared] == indices.shape[:shared]
    call.require(usable, f"{x.type} and {indices.type} do not share {shared} batch axes")
    spread = (*x.shape[:shared], *[1] * (axis - shared), *indices.shape[shared:])
    outer = [_positions(x.shape[at], at, len(spread)) for at in range(axis)]
    return _gather_at(x, [*outer, b.reshape(indices, spread)])


@converter("GATHER_ND")
def gather_nd(call: TfliteOperator) -> Value:
    x = call.input()
    return _gather_at(x, _columns(call, _indices(call, 1), x.rank))


@converter("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfliteOperator) -> Value:
    ids, table = _indices(call, 0), call.input(1)
    rows = b.gather(b.raw(table), ids, 0)
    if table.qtype is None or call.out_dtype() != FLOAT32:
        return rows
    if table.type.channel_axis not in (None, 0):
        call.unsupported("the table has several scales in a row")
    scales = b.const(table.qtype.scales(table.rank), FLOAT32)
    # The kernel takes the table to be symmetric int8, even if the file calls it uint8.
    rows = b.bitcast(rows, INT8) if rows.dtype == UINT8 else rows
    return b.cast(rows, FLOAT32) * (b.gather(scales, ids, 0) if scales.rank else scales)


@converter("ONE_HOT")
def one_hot(call: TfliteOperator) -> Value:
    indices, depth = _indices(call, 0), call.integer(1)
    axis = dims.normalize_axis(call.option("axis"), indices.rank + 1)
    indices = b.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    on, off = (b.reshape(call.input(index), ()) for index in (2, 3))
    return b.select(b.eq(indices, _positions(depth, axis, indices.rank)), on, off)


@converter("SELECT", "SELECT_V2")
def select(call: TfliteOperator) -> Value:
    condition, x, y = map(call.input, range(3))
    if call.name == "SELECT" and condition.rank == 1 and x.rank > 1:
        condition = b.reshape(condition, (*condition.shape, *[1] * (x.rank - 1)))
    return b.select(condition, x, y)


@converter("REVERSE_SEQUENCE")
def reverse_sequence(call: TfliteOperator) -> Value:
    x, lengths = call.input(), _indices(call, 1)
    time, batch = (dims.normalize_axis(call.option(n), x.rank) for n in ("seq_dim", "batch_dim"))
    usable = time != batch and lengths.shape == (x.shape[batch],)
    call.require(usable, f"expected a length for each index of axis {batch} of {x.type}")
    rank = max(time, batch) + 1
    coordinates = [_positions(x.shape[axis], axis, rank) for axis in range(rank)]
    lengths, step = b.reshape(lengths, coordinates[batch].shape), coordinates[time]
    coordinates[time] = b.select(b.lt(step, lengths), lengths - 1 - step, step)
    return _gather_at(x, coordinates)


@converter("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: TfliteOperator) -> Value:
    """Starts are moved as far as it takes to make the update fit."""
    x, update, starts = call.input(0), b.raw(call.input(1)), _indices(call, 2)
    require_rank("the update", update.type, x.rank)
    call.require(starts.shape == (x.rank,), f"expected a start for each axis of {x.type}")
    inside = b.const(True, bool)
    for axis, (whole, size) in enumerate(zip(x.shape, dims.static(update.shape), strict=True)):
        if size != whole:
            (room,) = dims.static([whole - size])
            call.require(room > 0, f"the update {update.type} does not fit into {x.type}")
            offsets = b.iota(whole) - b.clamp(b.slice(starts, 0, axis, 1), 0, room)
            sources = b.clamp(offsets, 0, size - 1)
            update = b.gather(update, sources, axis)
            covered = b.reshape(b.eq(sources, offsets), (whole, *[1] * (x.rank - 1 - axis)))
            inside = inside & covered
    return b.select(inside, update, x)


@converter("SCATTER_ND")
def scatter_nd(call: TfliteOperator) -> Value:
    """Each place gets the sum of the updates that point at it."""
    shape, updates = call.ints(2), b.raw(call.input(1))
    coordinates = _columns(call, _indices(call, 0), len(shape))
    indexed, rest = shape[: len(coordinates)], shape[len(coordinates) :]
    flat = _flat_index(coordinates, indexed)
    call.require(updates.shape == (*flat.shape, *rest), f"the updates are {updates.type}")
    (count,), places = dims.static([dims.product(flat.shape)]), math.prod(indexed)
    flat, rows = b.reshape(flat, (count,)), b.reshape(updates, (count, math.prod(rest)))
    known = constant_value(flat)
    if known is not None and len(np.unique(known)) == count:
        call.require((known >= 0).all(), f"an index is outside the shape {shape}")
        limits.check("arena_bytes", 4 * places, "the result of SCATTER_ND")
        origins = np.full(places, count, INT32)
        origins[known] = np.arange(count)
        return b.reshape(b.gather(b.pad(rows, [(0, 1), (0, 0)], 0), origins, 0), shape)
    positions = b.iota(places)
    # Gathering the positions is what checks the indices.
    hits = b.eq(
        b.reshape(b.gather(positions, flat, 0), (count, 1, 1)), b.reshape(positions, (places, 1))
    )
    terms = b.select(hits, b.reshape(rows, (count, 1, rows.shape[1])), b.const(0, rows.dtype))
    sums = b.reduce("sum", b.cast(terms, INT32) if rows.dtype == BOOL else terms, [0])
    return b.reshape(b.ne(sums, 0) if rows.dtype == BOOL else sums, shape)

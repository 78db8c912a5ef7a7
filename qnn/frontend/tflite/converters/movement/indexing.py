"""Operators that pick or place elements by index. An index out of range is an error."""

from qnn.dtypes import FLOAT32, INT8, INT32, UINT8
from qnn.frontend.tflite.call import TfliteOperator, b, symmetric
from qnn.frontend.tflite.registry import converter
from qnn.ir import Value, dims
from qnn.op import nn
from qnn.op.quantized.layers.blocked import BlockedGather
from qnn.op.support.blocks import fits_blocks
from qnn.op.support.checks import require_rank


def _indices(call: TfliteOperator, index: int) -> Value:
    """An input of indices, as int32. Saturating keeps a wider index out of range."""
    indices = call.input(index)
    call.require(indices.dtype.kind == "i", f"the indices are {indices.type}; expected integers")
    return b.saturate(indices, INT32)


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
    # Each index gets the axes between as coordinates of its own.
    spread = (*x.shape[:shared], *[1] * (axis - shared), *indices.shape[shared:], 1)
    indices = b.broadcast(b.reshape(indices, spread), (*x.shape[:axis], *spread[axis:]))
    return nn.GatherND(batch_dims=axis)(x, indices)


@converter("GATHER_ND")
def gather_nd(call: TfliteOperator) -> Value:
    return nn.GatherND()(call.input(), _indices(call, 1))


@converter("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfliteOperator) -> Value:
    ids, table = _indices(call, 0), call.input(1)
    rows = b.gather(b.raw(table), ids, 0)
    if table.qtype is None or call.out_dtype() != FLOAT32:
        return rows
    if table.type.channel_axis not in (None, 0):
        call.unsupported("the table has several scales in a row")
    is_narrow = table.qtype.bits < 8 and table.dtype == INT8 and table.data is not None
    if is_narrow and fits_blocks(dims.static(table.shape), table.qtype):
        return BlockedGather()(symmetric(table), ids)
    scales = b.const(table.qtype.scales(table.rank), FLOAT32)
    # The kernel takes the table to be symmetric int8, even if the file calls it uint8.
    rows = b.bitcast(rows, INT8) if rows.dtype == UINT8 else rows
    return b.cast(rows, FLOAT32) * (b.gather(scales, ids, 0) if scales.rank else scales)


@converter("ONE_HOT")
def one_hot(call: TfliteOperator) -> Value:
    on, off = (b.reshape(b.raw(call.input(index)), ()) for index in (2, 3))
    return nn.OneHot(dims.product(call.sizes(1)), call.option("axis"))(_indices(call, 0), on, off)


@converter("SELECT", "SELECT_V2")
def select(call: TfliteOperator) -> Value:
    condition, x, y = map(call.input, range(3))
    if call.name == "SELECT" and condition.rank == 1 and x.rank > 1:
        condition = b.reshape(condition, (*condition.shape, *[1] * (x.rank - 1)))
    return b.select(condition, x, y)


@converter("REVERSE_SEQUENCE")
def reverse_sequence(call: TfliteOperator) -> Value:
    op = nn.ReverseSequence(call.option("seq_dim"), call.option("batch_dim"))
    return op(call.input(), _indices(call, 1))


@converter("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: TfliteOperator) -> Value:
    """Starts are moved as far as it takes to make the update fit."""
    x, update, starts = b.raw(call.input(0)), b.raw(call.input(1)), _indices(call, 2)
    require_rank("the update", update.type, x.rank)
    call.require(starts.shape == (x.rank,), f"expected a start for each axis of {x.type}")

    def written(x: Value, axes: list[int]) -> Value:
        if not axes:
            return update
        axis, size = axes[0], update.shape[axes[0]]
        fits = dims.bounds(x.shape[axis] - size)[1] >= 0
        call.require(fits, f"the update {update.type} does not fit into {call.input(0).type}")
        start = b.clamp(b.gather(starts, axis, 0), 0, b.size(x.shape[axis] - size, INT32))
        part = written(b.gather(x, b.iota(size) + start, axis), axes[1:])
        return nn.UpdateCache(axis)(x, part, start)

    return written(x, [axis for axis in range(x.rank) if x.shape[axis] != update.shape[axis]])


@converter("SCATTER_ND")
def scatter_nd(call: TfliteOperator) -> Value:
    """Each place gets the sum of the updates that point at it."""
    updates = b.raw(call.input(1))
    zeros = b.broadcast(b.const(0, updates.dtype), call.sizes(2))
    return nn.ScatterND("sum")(zeros, _indices(call, 0), updates)

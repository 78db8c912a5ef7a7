"""Ops that pick elements by index. An index that is out of range is an error."""

import attrs
import numpy as np

from qnn.dtypes import INT64, Array
from qnn.ir import Op, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Composite
from qnn.op.nn.movement.indices import (
    ByElements,
    ByTuples,
    Indexed,
    checked,
    coordinate,
    flat_positions,
    from_front,
    require_integers,
    require_movable,
)
from qnn.op.support.checks import require


class Gathering(Indexed, Composite):
    __slots__ = ()
    shares_parameters = True

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        return Tensor(self.picked_shape(x, indices), x.element)

    def reference(self, x: Array, indices: Array) -> Array:
        return np.asarray(x[self.key(x.shape, indices)], x.dtype)


@define_op("nn.gather_nd")
@attrs.frozen
class GatherND(ByTuples, Gathering):
    """The parts of x at the coordinates that lie along the last axis of `indices`.

    The first `batch_dims` axes are common to both. With `from_back`, an index may be negative.
    """


@define_op("nn.gather_elements")
@attrs.frozen
class GatherElements(ByElements, Gathering):
    """`numpy.take_along_axis`, without broadcasting. With `from_back`, an index may be negative."""


@lowering(GatherND)
@lowering(GatherElements)
def gather_rows(b: Builder, op: Gathering, x: Value, indices: Value) -> Value:
    positions, rows = op.positions(b, x.shape, indices)
    return b.gather(b.reshape(x, rows), positions, 0)


@define_op("nn.reverse_sequence")
@attrs.frozen
class ReverseSequence(Composite):
    """Reverses the first `lengths[i]` steps along `time_axis`, for each i along `batch_axis`."""

    shares_parameters = True
    time_axis: int
    batch_axis: int

    def infer(self, x: Tensor, lengths: Tensor) -> Tensor:
        require_movable(x)
        require_integers("lengths", lengths)
        time, batch = (dims.normalize_axis(at, x.rank) for at in (self.time_axis, self.batch_axis))
        require(time != batch, "batch_axis", batch, "another axis than time_axis")
        takes = f"a length for each index of axis {batch} of {x}"
        require(dims.may_match(lengths.shape, (x.shape[batch],)), "lengths", lengths, takes)
        return x

    def reference(self, x: Array, lengths: Array) -> Array:
        result = x.copy()
        entries = np.moveaxis(result, (self.batch_axis, self.time_axis), (0, 1))
        for steps, length in zip(entries, lengths.clip(0), strict=True):
            steps[:length] = steps[:length][::-1]
        return result


@lowering(ReverseSequence)
def gather_mirrored_steps(b: Builder, op: ReverseSequence, x: Value, lengths: Value) -> Value:
    time, batch = op.time_axis % x.rank, op.batch_axis % x.rank
    outer, rest = x.shape[: max(time, batch) + 1], x.shape[max(time, batch) + 1 :]
    coordinates = [coordinate(b, outer, axis) for axis in range(len(outer))]
    ends, step = b.reshape(b.cast(lengths, INT64), coordinates[batch].shape), coordinates[time]
    coordinates[time] = checked(b, b.select(b.lt(step, ends), ends - 1 - step, step), outer[time])
    rows = b.reshape(x, (dims.product(outer), *rest))
    return b.gather(rows, flat_positions(b, coordinates, outer), 0)


@define_op("nn.one_hot")
@attrs.frozen
class OneHot(Op):
    """A new `axis` of `depth` entries: the scalar `on` at each index, and `off` elsewhere.

    An index that is out of range is on nowhere. With `from_back`, it may be negative.
    """

    depth: Size
    axis: int = -1
    from_back: bool = False

    def infer(self, indices: Tensor, on: Tensor, off: Tensor) -> Tensor:
        require_integers("indices", indices)
        require(on.rank == 0, "on", on, "a scalar")
        require(off == on, "off", off, str(on))
        axis = dims.normalize_axis(self.axis, indices.rank + 1)
        return Tensor((*indices.shape[:axis], self.depth, *indices.shape[axis:]), on.element)

    def reference(self, indices: Array, on: Array, off: Array) -> Array:
        (depth,) = dims.static([self.depth])
        hits = (indices + depth * (self.from_back & (indices < 0)))[..., None] == np.arange(depth)
        return np.moveaxis(np.where(hits, on, off), -1, self.axis)


@lowering(OneHot)
def compare_with_positions(b: Builder, op: OneHot, indices: Value, on: Value, off: Value) -> Value:
    axis = op.axis % (indices.rank + 1)
    before, after = indices.shape[:axis], indices.shape[axis:]
    indices = b.reshape(b.cast(indices, INT64), (*before, 1, *after))
    indices = from_front(b, indices, op.depth) if op.from_back else indices
    return b.select(b.eq(indices, coordinate(b, (op.depth, *after), 0)), on, off)

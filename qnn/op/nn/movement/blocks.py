"""Ops that repeat elements, or trade blocks of them between axes."""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ir import Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.base import Composite
from qnn.op.nn.movement.indices import require_movable
from qnn.op.support.checks import require, require_rank


@define_op("nn.tile")
@attrs.frozen
class Tile(Composite):
    """`numpy.tile`, with a count for each axis."""

    shares_parameters = True
    repeats: Shape = attrs.field(converter=dims.as_shape)

    def infer(self, x: Tensor) -> Tensor:
        require_movable(x)
        usable = len(self.repeats) == x.rank and all(dims.bounds(n)[1] >= 0 for n in self.repeats)
        require(usable, "repeats", self.repeats, f"a count for each of the {x.rank} axes of x")
        return Tensor(tuple(map(dims.product, zip(x.shape, self.repeats, strict=True))), x.element)

    def reference(self, x: Array) -> Array:
        return np.tile(x, dims.static(self.repeats))


@lowering(Tile)
def broadcast_each_axis(b: Builder, op: Tile, x: Value) -> Value:
    for axis, count in enumerate(op.repeats):
        if count != 1:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            x = b.reshape(x, (*before, 1, size, *after))
            x = b.broadcast(x, (*before, count, size, *after))
            x = b.reshape(x, (*before, count * size, *after))
    return x


@attrs.frozen
class BlockMove(Composite):
    """Trades squares of `block` pixels of an NHWC tensor for channels, or the other way."""

    shares_parameters = True
    block: int
    #: The deep tensor's channels run by row, column and then channel. Otherwise channel is first.
    channel_last: bool = True

    def steps(self, shape: Shape) -> tuple[Shape, tuple[int, ...], Shape]:
        """The shape to split x into, the transpose of that, and the result's shape."""
        raise NotImplementedError

    def infer(self, x: Tensor) -> Tensor:
        require_movable(x)
        require_rank("x", x, 4, "NHWC")
        require(self.block > 0, "block", self.block, "a positive integer")
        shape = self.steps(x.shape)[2]
        whole = dims.may_equal(dims.product(shape), dims.product(x.shape))
        require(whole, "x", x, f"whole blocks of {self.block} by {self.block}")
        return Tensor(shape, x.element)

    def reference(self, x: Array) -> Array:
        split, axes, shape = self.steps(x.shape)
        return x.reshape(dims.static(split)).transpose(axes).reshape(dims.static(shape))


@define_op("nn.depth_to_space")
@attrs.frozen
class DepthToSpace(BlockMove):
    """Spreads the channels of each NHWC pixel over a square of `block` pixels.

    They run by row, column and channel; without `channel_last`, by channel, row and column.
    """

    def steps(self, shape: Shape) -> tuple[Shape, tuple[int, ...], Shape]:
        (batch, height, width), side = shape[:3], self.block
        depth = shape[3] // side**2
        cell = (side, side, depth) if self.channel_last else (depth, side, side)
        axes = (0, 1, 3, 2, 4, 5) if self.channel_last else (0, 1, 4, 2, 5, 3)
        return (*shape[:3], *cell), axes, (batch, height * side, width * side, depth)


@define_op("nn.space_to_depth")
@attrs.frozen
class SpaceToDepth(BlockMove):
    """The inverse of `nn.depth_to_space`."""

    def steps(self, shape: Shape) -> tuple[Shape, tuple[int, ...], Shape]:
        side = self.block
        batch, height, width, depth = shape[0], shape[1] // side, shape[2] // side, shape[3]
        axes = (0, 1, 3, 2, 4, 5) if self.channel_last else (0, 1, 3, 5, 2, 4)
        split = (batch, height, side, width, side, depth)
        return split, axes, (batch, height, width, depth * side**2)


@lowering(DepthToSpace)
@lowering(SpaceToDepth)
def transpose_blocks(b: Builder, op: BlockMove, x: Value) -> Value:
    split, axes, shape = op.steps(x.shape)
    return b.reshape(b.transpose(b.reshape(x, split), axes), shape)

"""What the gathers and scatters share: from coordinates to checked positions in a list of rows."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from qnn.dtypes import INT64, Array
from qnn.ir import Op, Shape, Size, Tensor, Value, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.support.checks import require


def require_movable(x: Tensor) -> None:
    require(x.channel_axis is None, "x", x, "at most one scale")


def require_integers(role: str, operand: Tensor) -> None:
    require(operand.dtype.kind in "iu", role, operand, "integers")


def coordinate(b: Builder, shape: Shape, axis: int) -> Value:
    """Each element's own index along an axis, ready to broadcast."""
    return b.reshape(b.iota(shape[axis], INT64), (shape[axis], *[1] * (len(shape) - 1 - axis)))


def from_front(b: Builder, indices: Value, size: Size) -> Value:
    """Indices that may count from the back. One that is out of range stays as it is."""
    wrapped = indices + b.size(size, indices.dtype)
    return b.select(b.lt(indices, 0) & b.ge(wrapped, 0), wrapped, indices)


def checked(b: Builder, indices: Value, size: Size) -> Value:
    """The indices as int64. Passing them through a gather refuses those out of range."""
    return b.gather(b.iota(size, INT64), indices, 0)


def flat_positions(b: Builder, coordinates: Sequence[Value], sizes: Shape) -> Value:
    """Row-major positions within a block of these sizes."""
    return functools.reduce(
        lambda total, pair: total * b.size(pair[1], INT64) + pair[0],
        zip(coordinates[1:], sizes[1:], strict=True),
        coordinates[0],
    )


@attrs.frozen
class Indexed(Op):
    """Addresses x by `indices`. With `from_back`, a negative index counts from the end."""

    from_back: bool = attrs.field(default=False, kw_only=True)

    def picked_shape(self, x: Tensor, indices: Tensor) -> Shape:
        """The shape of what the indices point at."""
        raise NotImplementedError

    def key(self, shape: tuple[int, ...], indices: Array) -> tuple[Array, ...]:
        """The indices as NumPy takes them."""
        raise NotImplementedError

    def positions(self, b: Builder, shape: Shape, indices: Value) -> tuple[Value, Shape]:
        """The rows that the indices point at, and the shape of x as a list of rows."""
        raise NotImplementedError

    def _entries(self, indices: Array, size: int) -> Array:
        wraps = self.from_back & (indices < 0) & (indices >= -size)
        return prim.Gather(0).evaluate(np.arange(size), indices + size * wraps)

    def _column(self, b: Builder, indices: Value, size: Size, check: bool) -> Value:
        indices = b.cast(indices, INT64)
        indices = from_front(b, indices, size) if self.from_back else indices
        return checked(b, indices, size) if check else indices


@attrs.frozen
class ByTuples(Indexed):
    """The last axis of `indices` holds coordinates along the axes of x after its `batch_dims`."""

    batch_dims: int = attrs.field(default=0, kw_only=True)

    def picked_shape(self, x: Tensor, indices: Tensor) -> Shape:
        require_movable(x)
        require_integers("indices", indices)
        (depth,), outer = dims.static(indices.shape[-1:] or (0,)), indices.shape[:-1]
        batch = self.batch_dims
        usable = 0 <= batch <= len(outer) and 0 < depth <= x.rank - batch
        takes = f"rows of coordinates into {x}, with {batch} axes in common"
        usable = usable and dims.may_match(outer[:batch], x.shape[:batch])
        require(usable, "indices", indices, takes)
        return (*outer, *x.shape[batch + depth :])

    def key(self, shape: tuple[int, ...], indices: Array) -> tuple[Array, ...]:
        own = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        return (*own, *map(self._entries, np.moveaxis(indices, -1, 0), shape[self.batch_dims :]))

    def positions(self, b: Builder, shape: Shape, indices: Value) -> tuple[Value, Shape]:
        outer, batch = indices.shape[:-1], self.batch_dims
        count = batch + dims.static(indices.shape[-1:])[0]
        coordinates = [coordinate(b, outer, at) for at in range(batch)]
        for at, size in enumerate(shape[batch:count]):
            column = b.reshape(b.slice(indices, -1, at, 1), outer)
            coordinates.append(self._column(b, column, size, check=count > 1))
        rows = (dims.product(shape[:count]), *shape[count:])
        return flat_positions(b, coordinates, shape[:count]), rows


@attrs.frozen
class ByElements(Indexed):
    """Each of the `indices` replaces its own coordinate along `axis`."""

    axis: int = 0

    def picked_shape(self, x: Tensor, indices: Tensor) -> Shape:
        require_movable(x)
        require_integers("indices", indices)
        axis = dims.normalize_axis(self.axis, x.rank)
        room = [size - count for size, count in zip(x.shape, indices.shape, strict=False)]
        inside = all(at == axis or dims.bounds(each)[1] >= 0 for at, each in enumerate(room))
        takes = f"a shape within {x.shape}, but for axis {axis}"
        require(indices.rank == x.rank and inside, "indices", indices, takes)
        return indices.shape

    def key(self, shape: tuple[int, ...], indices: Array) -> tuple[Array, ...]:
        coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
        coordinates[self.axis] = self._entries(indices, shape[self.axis])
        return tuple(coordinates)

    def positions(self, b: Builder, shape: Shape, indices: Value) -> tuple[Value, Shape]:
        coordinates = [coordinate(b, indices.shape, at) for at in range(len(shape))]
        coordinates[self.axis] = self._column(b, indices, shape[self.axis], check=len(shape) > 1)
        return flat_positions(b, coordinates, shape), (dims.product(shape),)

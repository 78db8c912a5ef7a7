"""Primitives that make or move elements. Those that move them keep the operand's QType."""

from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import INT64, Array, DType
from qnn.errors import GraphError, InputError
from qnn.ir import QType, Shape, Size, Tensor, broadcast, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.support.checks import require


class Movement(Primitive):
    __slots__ = ()
    shares_parameters = True


def _moved(x: Tensor, shape: Sequence[Size], new_axis: Callable[[int], int | None]) -> Tensor:
    """The result type. `new_axis` says where an axis went, or None if it did not stay whole."""
    if x.qtype is None:
        return Tensor(shape, x.dtype)
    if x.qtype.block:
        raise GraphError(f"x is {x}; takes no blocks, so dequantize it first")
    axis = None if x.channel_axis is None else new_axis(x.channel_axis)
    if axis is None and x.channel_axis is not None:
        raise GraphError(f"x is {x}; takes per-axis parameters only on an axis that stays whole")
    same = axis == x.qtype.axis
    return Tensor(shape, x.qtype if same else attrs.evolve(x.qtype, axis=axis))


@define_op("prim.identity")
@attrs.frozen
class Identity(Primitive):
    """The same bits, under the given QType or under none."""

    qtype: QType | None = None

    def infer(self, x: Tensor) -> Tensor:
        if self.qtype is not None:
            require(self.qtype.dtype == x.dtype, "x", x, self.qtype.dtype.name)
        return Tensor(x.shape, self.qtype or x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x


@define_op("prim.iota")
@attrs.frozen
class Iota(Primitive):
    """0, 1, ..., length - 1."""

    length: Size
    dtype: DType = attrs.field(converter=dtypes.as_dtype)

    def infer(self) -> Tensor:
        return Tensor((self.length,), self.dtype)

    def evaluate(self) -> Array:
        return np.arange(*dims.static([self.length])).astype(self.dtype)


@define_op("prim.sizes")
@attrs.frozen
class Sizes(Primitive):
    """A list of sizes as int64, which is a constant once open dimensions are known."""

    sizes: Shape = attrs.field(converter=dims.as_shape)

    def infer(self) -> Tensor:
        return Tensor((len(self.sizes),), INT64)

    def evaluate(self) -> Array:
        return np.array(dims.static(self.sizes), INT64)


@define_op("prim.reshape")
@attrs.frozen
class Reshape(Movement):
    """The same elements, in row-major order, under another shape. One size may be -1."""

    shape: Shape = attrs.field(converter=dims.as_shape)

    def infer(self, x: Tensor) -> Tensor:
        count = dims.product(x.shape)
        shape = self.shape
        if shape.count(-1) == 1 and 0 not in shape:
            rest = count // dims.product(size for size in shape if size != -1)
            shape = tuple(rest if size == -1 else size for size in shape)
        if not dims.may_equal(dims.product(shape), count):
            raise GraphError(f"x is {x}, whose {count} elements do not fill the shape {self.shape}")

        def new_axis(axis: int) -> int | None:
            wanted = (dims.product(x.shape[:axis]), x.shape[axis])
            found = [(dims.product(shape[:at]), size) for at, size in enumerate(shape)]
            return found.index(wanted) if wanted in found else None

        return _moved(x, shape, new_axis)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(dims.static(self.shape))


@define_op("prim.transpose")
@attrs.frozen
class Transpose(Movement):
    """Axis i of the result is axis `axes[i]` of x."""

    axes: tuple[int, ...] = attrs.field(converter=dims.as_ints)

    def infer(self, x: Tensor) -> Tensor:
        is_permutation = sorted(self.axes) == list(range(x.rank))
        require(is_permutation, "axes", self.axes, f"a permutation of the {x.rank} axes of x")
        return _moved(x, [x.shape[axis] for axis in self.axes], self.axes.index)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)


@define_op("prim.broadcast")
@attrs.frozen
class Broadcast(Movement):
    """x repeated to `shape`, as NumPy broadcasts."""

    shape: Shape = attrs.field(converter=dims.as_shape)

    def infer(self, x: Tensor) -> Tensor:
        joined = broadcast(self.shape, x.shape)
        fits = dims.may_match(joined, self.shape)
        require(fits, "x", x, f"a shape that broadcasts to {self.shape}")
        return _moved(x, self.shape, lambda axis: axis + len(self.shape) - x.rank)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, dims.static(self.shape))


@define_op("prim.slice")
@attrs.frozen
class Slice(Movement):
    """Along each axis, `sizes` elements from `starts`, `steps` apart. A step may be negative."""

    starts: Shape = attrs.field(converter=dims.as_shape)
    sizes: Shape = attrs.field(converter=dims.as_shape)
    steps: tuple[int, ...] = attrs.field(converter=dims.as_ints)

    def infer(self, x: Tensor) -> Tensor:
        ranks = {len(self.starts), len(self.sizes), len(self.steps)}
        require(ranks == {x.rank}, "x", x, "as many axes as starts, sizes and steps")
        require(0 not in self.steps, "steps", self.steps, "no zero")
        for axis, (start, size, step, whole) in enumerate(self._axes(x.shape)):
            first, last = start, start + (size - 1) * step
            low, high = (first, last) if step > 0 else (last, first)
            # An empty slice may start anywhere.
            any_ = dims.minimum(size, 1)
            if not all(dims.may_be_at_most(0, any_ * room) for room in (low, whole - 1 - high)):
                raise GraphError(f"x is {x}, so axis {axis} lacks elements {first} to {last}")

        def new_axis(axis: int) -> int | None:
            return axis if (self.sizes[axis], self.steps[axis]) == (x.shape[axis], 1) else None

        return _moved(x, self.sizes, new_axis)

    def _axes(self, shape: Shape) -> Iterable[tuple[Size, Size, int, Size]]:
        return zip(self.starts, self.sizes, self.steps, shape, strict=True)

    def evaluate(self, x: Array) -> Array:
        starts = zip(dims.static(self.starts), self.steps, strict=True)
        stepped = x[tuple(slice(start, None, step) for start, step in starts)]
        return np.asarray(stepped[tuple(slice(size) for size in dims.static(self.sizes))])


def as_widths(widths: Iterable[Iterable[object]]) -> tuple[Shape, ...]:
    if not isinstance(widths, Iterable):
        raise GraphError(f"{widths!r} is not a list of (before, after) pairs")
    return tuple(dims.as_shape(pair) for pair in widths)


def padded_shape(x: Tensor, widths: Sequence[Shape]) -> Shape:
    usable = len(widths) == x.rank and all(
        len(pair) == 2 and all(dims.may_be_at_most(0, width) for width in pair) for pair in widths
    )
    takes = f"a (before, after) pair for each of the {x.rank} axes of x, none negative"
    require(usable, "widths", tuple(widths), takes)
    return tuple(size + pair[0] + pair[1] for size, pair in zip(x.shape, widths, strict=True))


@define_op("prim.pad")
@attrs.frozen
class Pad(Movement):
    """x inside a border of the scalar `fill`. `widths` has a (before, after) pair per axis."""

    widths: tuple[Shape, ...] = attrs.field(converter=as_widths)

    def infer(self, x: Tensor, fill: Tensor) -> Tensor:
        require(fill.rank == 0 and fill.dtype == x.dtype, "fill", fill, f"one {x.dtype}")
        shape = padded_shape(x, self.widths)
        return _moved(x, shape, lambda axis: axis if shape[axis] == x.shape[axis] else None)

    def evaluate(self, x: Array, fill: Array) -> Array:
        widths = [dims.static(pair) for pair in self.widths]
        return np.pad(x, widths, constant_values=fill) if widths else x


def joined_shape(parts: Sequence[Tensor], axis: int) -> Shape:
    require(parts, "the list of operands", "empty", "one or more")
    first = parts[0]
    axis = dims.normalize_axis(axis, first.rank)
    for index, part in enumerate(parts):
        fits = part.rank == first.rank and all(
            at == axis or dims.may_equal(size, first.shape[at])
            for at, size in enumerate(part.shape)
        )
        require(fits, f"operand {index}", part, f"the shape {first.shape} but for axis {axis}")
    length = sum(part.shape[axis] for part in parts)
    return (*first.shape[:axis], length, *first.shape[axis + 1 :])


@define_op("prim.concat")
@attrs.frozen
class Concat(Movement):
    """The operands joined along `axis`. The result has a QType if they all have the same."""

    axis: int

    def infer(self, *parts: Tensor) -> Tensor:
        shape, first = joined_shape(parts, self.axis), parts[0]
        for index, part in enumerate(parts):
            require(part.dtype == first.dtype, f"operand {index}", part, first.dtype.name)
        if any(part.qtype != first.qtype for part in parts):
            return Tensor(shape, first.dtype)
        return _moved(first, shape, lambda axis: None if axis == self.axis % first.rank else axis)

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


def require_in_range(indices: Array, size: int) -> None:
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise InputError(f"the index {indices[outside][0]} is out of range for {size} entries")


@define_op("prim.gather")
@attrs.frozen
class Gather(Movement):
    """`numpy.take`: the indices' shape replaces `axis`. An index outside [0, size) is an error."""

    axis: int

    def infer(self, x: Tensor, indices: Tensor) -> Tensor:
        require(indices.dtype.kind in "iu", "indices", indices, "integers")
        at = dims.normalize_axis(self.axis, x.rank)
        needed = dims.minimum(dims.product(indices.shape), 1)
        require(dims.may_be_at_most(needed, x.shape[at]), "x", x, f"entries along axis {at}")

        def new_axis(axis: int) -> int | None:
            return None if axis == at else axis + (indices.rank - 1) * (axis > at)

        return _moved(x, (*x.shape[:at], *indices.shape, *x.shape[at + 1 :]), new_axis)

    def evaluate(self, x: Array, indices: Array) -> Array:
        require_in_range(indices, x.shape[self.axis])
        return np.asarray(np.take(x, indices.astype(np.intp), self.axis))

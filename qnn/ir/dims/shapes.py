"""Shapes and axes whose sizes may be open."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

from qnn.errors import GraphError
from qnn.ir.dims.conditions import note_broadcast
from qnn.ir.dims.expressions import (
    Dim,
    Piecewise,
    Shape,
    Size,
    maximum,
    minimum,
    names,
    piecewise,
    remembered,
)

#: Importers put this in the name of each size that data defines.
FROM_DATA = "#"


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def is_static(shape: Iterable[Size]) -> bool:
    return Dim not in map(type, shape)


class OpenSizeError(GraphError):
    """A number is needed where there is an open size."""

    size: Size = 0

    @classmethod
    def of(cls, size: Dim) -> OpenSizeError:
        error = cls(f"the size {size} is open; pin it with load(..., shapes=...)")
        error.size = size
        return error


def static(shape: Iterable[Size]) -> tuple[int, ...]:
    """Return `shape` as integers, or refuse if one of its sizes is open."""
    sizes = []
    for size in shape:
        if isinstance(size, Dim):
            raise OpenSizeError.of(size)
        sizes.append(size)
    return tuple(sizes)


def as_size(size: object) -> Size:
    """Accept an integer, a `Dim`, or the name of an open dimension."""
    if isinstance(size, Dim):
        return size
    if isinstance(size, str):
        return Dim.named(size)
    try:
        return operator.index(size)  # type: ignore[arg-type]
    except TypeError:
        raise GraphError(f"{size!r} is not a size; expected an integer or a name") from None


def as_shape(shape: Iterable[object]) -> Shape:
    if type(shape) is not tuple and (isinstance(shape, str) or not isinstance(shape, Iterable)):
        raise GraphError(f"{shape!r} is not a sequence of sizes")
    return tuple([size if type(size) is int else as_size(size) for size in shape])


def as_ints(values: Iterable[object]) -> tuple[int, ...]:
    sizes = as_shape(values)
    if not is_static(sizes):
        raise GraphError(f"{sizes} is not a sequence of integers")
    return static(sizes)


def _broadcast_parts(size: Size) -> set[Size]:
    """The sizes whose broadcast this is."""
    match size:
        case Dim((((Piecewise("min", Dim((((Piecewise("max", a, b),), 1),)), both),), 1),)) if (
            both == a * b
        ):
            return _broadcast_parts(a) | _broadcast_parts(b)
    return {size}


@remembered
def _broadcast_open(left: Dim, right: Dim) -> Size:
    """The greater of two sizes, but 0 if either is.

    For the sizes of inputs it is just the greater, which keeps expressions short: a call in which
    a 0 meets a 1 is compiled for its own sizes. That cannot be done for a size that data defines.
    """
    ours, theirs = _broadcast_parts(left), _broadcast_parts(right)
    if ours >= theirs or theirs >= ours:
        return left if ours >= theirs else right
    if not any(FROM_DATA in name for name in names(left) | names(right)):
        return maximum(left, right)
    return minimum(piecewise("max", left, right), left * right)


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape that NumPy's broadcasting gives."""
    if len(shapes) == 1 or (len(shapes) == 2 and shapes[1] in ((), shapes[0])):
        return tuple(shapes[0])  # as for most nodes
    rank = max(map(len, shapes), default=0)
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            known = result[axis]
            if size == 1 or size == known:
                continue
            if known == 1 or (isinstance(known, Dim) and isinstance(size, int)):
                result[axis] = size
            elif isinstance(known, Dim) and isinstance(size, Dim):
                result[axis] = _broadcast_open(known, size)
            elif isinstance(size, int):
                raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    note_broadcast(shapes, result)
    return tuple(result)


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front."""
    if not -rank <= axis < rank:
        raise GraphError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank

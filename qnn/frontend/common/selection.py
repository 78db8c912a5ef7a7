"""Operators whose data decides how many results they have."""

from qnn.dtypes import INT64
from qnn.frontend.common.data_sizes import DataSizes, b
from qnn.ir import Size, Value, const, dims
from qnn.op import nn
from qnn.transform.canonicalization import constant_value


def _results(sizes: DataSizes, results: tuple[Value, ...]) -> tuple[list[Value], Size]:
    """An op's lists, and the count that comes after them as a size."""
    *lists, count = results
    known = constant_value(count)
    return lists, sizes.define(count if known is None else const(known), lists[0].shape[0])


def true_positions(sizes: DataSizes, x: Value) -> Value:
    """The row-major positions of the elements that are not 0."""
    flat = b.reshape(b.raw(x), (dims.product(x.shape),))
    (positions,), count = _results(sizes, nn.NonZero().apply(flat))
    return b.slice(positions, 0, 0, count)


def true_coordinates(sizes: DataSizes, x: Value) -> Value:
    """`numpy.argwhere`."""
    rest, columns = b.reshape(true_positions(sizes, x), (-1, 1)), list[Value]()
    for size in reversed(x.shape[1:]):
        length = b.size(dims.maximum(size, 1), INT64)
        quotient = rest / length
        rest, columns = quotient, [rest - quotient * length, *columns]
    return b.concat([rest, *columns], 1) if x.rank else b.slice(rest, 1, 0, 0)


def unique(sizes: DataSizes, x: Value, axis: int, ordered: bool) -> list[Value]:
    """The distinct entries along an axis, where they first stand, the inverse and the counts."""
    moved = b.transpose(x, (axis, *(at for at in range(x.rank) if at != axis)))
    rows = b.reshape(moved, (moved.shape[0], dims.product(moved.shape[1:])))
    (firsts, inverse, counts), count = _results(sizes, nn.Unique(ordered).apply(rows))
    firsts, counts = (b.slice(each, 0, 0, count) for each in (firsts, counts))
    return [b.gather(x, firsts, axis), firsts, inverse, counts]

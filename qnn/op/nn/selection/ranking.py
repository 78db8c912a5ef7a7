"""The greatest or least few elements of each row."""

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import BOOL, INT32, Array
from qnn.ir import Op, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.selection.sorting import along_rows, ordered_keys, sorting_order
from qnn.op.support.checks import require

#: Up to this many picks, a sweep of the row for each costs less than a sort.
_MOST_SWEEPS = 16


def first_where(b: Builder, found: Value) -> Value:
    """The index of each row's first true element, or of its last if there is none. Keeps rank."""
    size = found.shape[-1]
    return b.reduce("min", b.select(found, b.iota(size), b.size(size - 1, INT32)), [-1])


@define_op("nn.top_k")
@attrs.frozen
class TopK(Op):
    """The `k` greatest elements along the last axis, in falling order, and their int32 indices.

    Without `largest`, the least in rising order. Of equal elements the first comes first, and a
    NaN is greater than every number. x may hold integers too, quantized or not.
    """

    k: Size
    largest: bool = True

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        usable = x.rank > 0 and x.dtype != BOOL and x.channel_axis is None
        require(usable, "x", x, "rows of numbers of one scale")
        size = x.shape[-1]
        fits = dims.bounds(self.k)[1] >= 0 and dims.bounds(size - self.k)[1] >= 0
        require(fits, "k", self.k, f"from 0 to the {size} elements of a row")
        shape = (*x.shape[:-1], self.k)
        return Tensor(shape, x.element), Tensor(shape, INT32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        order = np.argsort(x[..., ::-1] if self.largest else x, -1, kind="stable")
        order = x.shape[-1] - 1 - order[..., ::-1] if self.largest else order
        indices = order[..., : dims.static([self.k])[0]].astype(INT32)
        return np.take_along_axis(x, indices, -1), indices


def _one_after_another(b: Builder, keys: Value, count: int) -> Value:
    """The indices of the least keys of each row."""

    def step(
        carries: list[Value], _: list[Value], invariants: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        (last, at), (rows,) = carries, invariants
        left = b.gt(rows, last) | (b.eq(rows, last) & b.gt(b.iota(rows.shape[-1]), at))
        least = b.reduce("min", b.select(left, rows, high), [-1])
        index = first_where(b, left & b.eq(rows, least))
        return [least, index], [index]

    (low, high), rows = dtypes.int_range(keys.dtype), keys.shape[0]
    start = [
        b.broadcast(each, (rows, 1)) for each in (b.const(low, keys.dtype), b.const(-1, INT32))
    ]
    _, (indices,) = b.scan(step, start, invariants=[keys], length=count)
    return b.transpose(b.reshape(indices, (count, rows)), (1, 0))


@lowering(TopK)
def rank_by_keys(b: Builder, op: TopK, x: Value) -> list[Value]:
    shape = (*x.shape[:-1], op.k)
    if 0 in shape:
        return [b.broadcast(b.const(0, dtype), shape) for dtype in (x.dtype, INT32)]
    rows = b.reshape(b.raw(x), (dims.product(x.shape[:-1]), x.shape[-1]))
    keys = ordered_keys(b, rows) ^ -1 if op.largest else ordered_keys(b, rows)
    if (
        isinstance(op.k, int)
        and dims.bounds(dims.minimum(x.shape[-1] // 4, _MOST_SWEEPS))[1] >= op.k
    ):
        indices = _one_after_another(b, keys, op.k)
    else:
        indices = sorting_order(b, keys, op.k)
    return [b.reshape(each, shape) for each in (along_rows(b, rows, indices), indices)]

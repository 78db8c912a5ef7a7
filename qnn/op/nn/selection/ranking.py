"""The greatest few elements of each row."""

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT32, Array
from qnn.ir import Op, Tensor, Value, define_op
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.prim.anchor import neutral
from qnn.op.support.checks import require


def first_where(b: Builder, found: Value) -> Value:
    """The index of each row's first true element, or of its last if there is none. Keeps rank."""
    size = found.shape[-1]
    return b.reduce("min", b.select(found, b.iota(size), b.size(size - 1, INT32)), [-1])


@define_op("nn.top_k")
@attrs.frozen
class TopK(Op):
    """The `k` greatest elements along the last axis, in falling order, and their int32 indices.

    Of equal elements the first comes first. x may hold integers too, quantized or not.
    """

    k: int

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        usable = x.rank > 0 and x.dtype != BOOL and x.channel_axis is None
        require(usable, "x", x, "rows of numbers of one scale")
        size = x.shape[-1]
        fits = self.k > 0 and (not isinstance(size, int) or self.k <= size)
        require(fits, "k", self.k, f"from 1 to the {size} elements of a row")
        shape = (*x.shape[:-1], self.k)
        return Tensor(shape, x.element), Tensor(shape, INT32)

    def reference(self, x: Array) -> tuple[Array, Array]:
        rising = np.argsort(x[..., ::-1], -1, kind="stable")
        indices = (x.shape[-1] - 1 - rising[..., ::-1][..., : self.k]).astype(INT32)
        return np.take_along_axis(x, indices, -1), indices


@lowering(TopK)
def take_one_after_another(b: Builder, op: TopK, x: Value) -> list[Value]:
    def step(
        carries: list[Value], _: list[Value], invariants: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        (last, at), (rows,) = carries, invariants
        left = b.lt(rows, last) | (b.eq(rows, last) & b.gt(b.iota(rows.shape[-1]), at))
        best = b.reduce("max", b.select(left, rows, neutral("max", rows.dtype)), [-1])
        taken = [best, first_where(b, left & b.eq(rows, best))]
        return taken, taken

    column = (*x.shape[:-1], 1)
    start = [b.const(neutral("min", x.dtype), x.dtype), b.const(-1, INT32)]
    carries = [b.broadcast(value, column) for value in start]
    _, stacks = b.scan(step, carries, invariants=[b.raw(x)], length=op.k)
    order = (*range(1, x.rank), 0)
    return [b.transpose(b.reshape(stack, stack.shape[:-1]), order) for stack in stacks]

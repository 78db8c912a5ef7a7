"""Running sums and products."""

from typing import Literal

import attrs
import numpy as np

from qnn.dtypes import BOOL, Array
from qnn.ir import Op, Tensor, Value, define_op, dims
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import lowering
from qnn.op.support.checks import require

#: A long run of integers is summed in blocks of this many, which take their steps side by side.
_BLOCK = 32


@define_op("nn.cumulative")
@attrs.frozen
class Cumulative(Op):
    """The running "sum" or "prod" of floats or plain integers along `axis`, taken in order.

    With `exclusive`, an entry leaves out its own element. With `reverse`, it runs from the end.
    """

    axis: int
    kind: Literal["sum", "prod"] = "sum"
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Tensor) -> Tensor:
        dims.normalize_axis(self.axis, x.rank)
        require(self.kind in ("sum", "prod"), "kind", self.kind, "sum or prod")
        require(x.dtype != BOOL and x.qtype is None, "x", x, "numbers without a QType")
        return x

    def reference(self, x: Array) -> Array:
        step = -1 if self.reverse else 1
        rows = np.moveaxis(x, self.axis, 0)[::step]
        if self.exclusive:
            rows = np.concatenate([np.full_like(rows[:1], int(self.kind == "prod")), rows[:-1]])
        totals = (np.cumsum if self.kind == "sum" else np.cumprod)(rows, 0, x.dtype)
        return np.moveaxis(totals[::step], 0, self.axis)


@lowering(Cumulative)
def carry_the_total(b: Builder, op: Cumulative, x: Value) -> Value:
    def step(
        totals: list[Value], entries: list[Value], _: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        following = [totals[0] + entries[0] if op.kind == "sum" else totals[0] * entries[0]]
        return following, totals if op.exclusive else following

    axis = op.axis % x.rank
    order = [axis, *(at for at in range(x.rank) if at != axis)]
    terms = b.transpose(x, order)
    start = b.broadcast(b.const(int(op.kind == "prod"), x.dtype), terms.shape[1:])
    _, (result,) = b.scan(step, [start], [terms], reverse=op.reverse)
    return b.transpose(result, [order.index(at) for at in range(x.rank)])


@lowering(Cumulative)
def sum_in_blocks(b: Builder, op: Cumulative, x: Value) -> Value | Declined:
    if x.dtype.kind == "f" or op.kind != "sum" or op.reverse or x.rank != 1:
        return b.decline("it is no forward sum of a list of integers")
    (size,) = x.shape
    if dims.bounds(size)[1] <= 4 * _BLOCK:
        return b.decline("the list is short")
    count = (size + _BLOCK - 1) // _BLOCK
    blocks = b.reshape(b.pad(x, [(0, count * _BLOCK - size)], 0), (count, _BLOCK))
    before = Cumulative(0, exclusive=True)(b.reduce("sum", blocks, [1]))
    totals = attrs.evolve(op, axis=1)(blocks) + before
    return b.slice(b.reshape(totals, (count * _BLOCK,)), 0, 0, size)

"""Ops whose data decides how many results there are. Each gives room for all, and a count."""

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT32, INT64, UINT8, Array
from qnn.ir import Op, Size, Tensor, Value, define_op
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.cumulative import Cumulative
from qnn.op.nn.selection.ranking import TopK
from qnn.op.prim.scatter import Combination
from qnn.op.support.checks import require, require_rank

_COUNT = Tensor((), INT64)


def _with_room(entries: Array, size: int) -> Array:
    return np.pad(entries.astype(INT64), (0, size - len(entries)))


def _count(b: Builder, flags: Value) -> Value:
    return b.cast(b.reshape(b.reduce("sum", b.cast(flags, INT32), [0]), ()), INT64)


def _placed(b: Builder, size: Size, places: Value, x: Value, how: Combination = "none") -> Value:
    return b.scatter(b.broadcast(b.const(0, x.dtype), (size,)), places, x, 0, how)


@define_op("nn.non_zero")
@attrs.frozen
class NonZero(Op):
    """The int64 positions of the elements of a list that are not 0, then zeros; and their count."""

    def infer(self, x: Tensor) -> tuple[Tensor, Tensor]:
        require(x.rank == 1 and x.qtype is None, "x", x, "a list without a QType")
        return Tensor(x.shape, INT64), _COUNT

    def reference(self, x: Array) -> tuple[Array, Array]:
        return _with_room(np.flatnonzero(x), len(x)), np.array(np.count_nonzero(x), INT64)


@lowering(NonZero)
def take_bits_of_words(b: Builder, op: NonZero, x: Value) -> list[Value]:
    """Each step stores the next position of every 32 elements, so a sparse list takes few."""
    (size,), found = x.shape, x if x.dtype == BOOL else b.ne(x, 0)
    count = (size + 31) // 32
    flags = b.cast(b.reshape(b.pad(found, [(0, 32 * count - size)], False), (count, 32)), INT32)
    words, totals = (
        b.reshape(b.reduce("sum", v, [1]), (count,)) for v in (flags << b.iota(32), flags)
    )

    def step(carries: list[Value], *_: list[Value]) -> tuple[list[Value], list[Value]]:
        _going, words, slots, positions = carries
        lowest, is_left = words & -words, b.ne(words, 0)
        # Words that are used up all write to one spare place.
        places = b.select(is_left, slots, b.size(size, INT32))
        positions = b.scatter(positions, places, b.iota(count) * 32 + 31 - b.clz(lowest), 0)
        going = b.gt(b.reduce("max", b.cast(b.ne(words, lowest), INT32), [0]), 0)
        return [b.reshape(going, ()), words ^ lowest, slots + 1, positions], []

    room = b.broadcast(b.const(0, INT32), (size + 1,))
    carries = [b.const(True, BOOL), words, Cumulative(0, exclusive=True)(totals), room]
    (*_, positions), _ = b.scan(step, carries, length=32, conditional=True)
    return [b.cast(b.slice(positions, 0, 0, size), INT64), _count(b, totals)]


@define_op("nn.unique")
@attrs.frozen
class Unique(Op):
    """Finds the distinct rows of a matrix: in rising order, or without `sorted` as they appear.

    The int64 results are where each first stands, which of them each row of x is, how often each
    occurs, and their count. The first and third are filled up with zeros. NaNs count as equal.
    """

    sorted: bool = True

    def infer(self, x: Tensor) -> tuple[Tensor, ...]:
        require_rank("x", x, 2)
        require(x.channel_axis is None, "x", x, "at most one scale")
        return (*[Tensor(x.shape[:1], INT64)] * 3, _COUNT)

    def reference(self, x: Array) -> tuple[Array, ...]:
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        _, firsts, inverse, counts = np.unique(ranks, True, True, True, axis=0)
        order = np.arange(len(firsts)) if self.sorted else np.argsort(firsts)
        firsts, counts = (_with_room(each[order], len(x)) for each in (firsts, counts))
        return firsts, np.argsort(order)[inverse.ravel()], counts, np.array(len(order), INT64)


@lowering(Unique)
def sort_and_mark_changes(b: Builder, op: Unique, x: Value) -> list[Value]:
    size, x = x.shape[0], b.cast(x, UINT8) if x.dtype == BOOL else b.raw(x)
    own = b.iota(size)
    if size == 0:
        return [*[b.cast(own, INT64)] * 3, b.const(0, INT64)]

    def by_column(
        orders: list[Value], columns: list[Value], _: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        _values, moves = TopK(size, largest=False).apply(b.gather(columns[0], orders[0], 0))
        return [b.gather(orders[0], moves, 0)], []

    (order,), _ = b.scan(by_column, [own], [b.transpose(x, (1, 0))], reverse=True)
    rows = b.gather(x, order, 0)
    previous = b.gather(rows, b.max(own - 1, 0), 0)
    differs = b.ne(rows, previous) & (b.eq(rows, rows) | b.eq(previous, previous))
    changes = b.reshape(b.reduce("sum", b.cast(differs, INT32), [1]), (size,))
    is_first = b.gt(changes, 0) | b.eq(own, 0)
    groups = Cumulative(0)(b.cast(is_first, INT32)) - 1
    # The sort is stable, so a group's first row is also the first in x.
    leaders = b.select(is_first, order, 0)
    if not op.sorted:
        earlier = Cumulative(0, exclusive=True)(_placed(b, size, order, b.cast(is_first, INT32)))
        groups = b.gather(earlier, b.gather(_placed(b, size, groups, leaders, "sum"), groups, 0), 0)
    results = [
        _placed(b, size, groups, leaders, "sum"),
        _placed(b, size, order, groups),
        _placed(b, size, groups, b.broadcast(b.const(1, INT32), (size,)), "sum"),
    ]
    return [*(b.cast(each, INT64) for each in results), _count(b, is_first)]

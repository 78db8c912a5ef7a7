"""Loops that add up floats in blocks, since one running total loses a digit per tenfold length."""

from collections.abc import Callable, Sequence

from qnn.codegen.llvm.text import Function, Index, Vec, like
from qnn.codegen.plan.views import ceil_div
from qnn.dtypes import DType
from qnn.ir import Dim, Size
from qnn.op.prim.anchor import LONG_PRODUCT, SUM_BLOCK, Reduction

#: Longer than a reduction's, since the outer totals of a whole tile do not fit in registers.
_PRODUCT_BLOCK = 256
#: An open number of trips gets the levels of blocks that this many would.
_OPEN_TRIPS = 1 << 14
#: Takes a trip's index and the totals so far, and returns the next totals.
Trip = Callable[[Index, list[Vec]], list[Vec]]


def accumulate(
    fn: Function,
    trips: Size,
    totals: Sequence[Vec],
    trip: Trip,
    block: int | None,
    likely: int = _OPEN_TRIPS,
) -> list[Vec]:
    """Loop over `trip`. Each `block` trips are summed from zero, and so are blocks of those sums.

    The order depends on the length alone, so every thread count gives the same bits.
    """
    likely = trips if isinstance(trips, int) else likely
    if block is None or likely <= max(block, 1):
        with fn.loop(trips, totals) as loop:
            loop.values = trip(loop.index, loop.values)
        return loop.values
    size = max(block, 1)

    def add_block(index: Index, totals: list[Vec]) -> list[Vec]:
        first, zeros = fn.times(index, size), [like(total, 0) for total in totals]
        with fn.loop(fn.at_most(fn.add(first, size), trips), zeros, first) as loop:
            loop.values = trip(loop.index, loop.values)
        return [fn.arithmetic("add", *pair) for pair in zip(totals, loop.values, strict=True)]

    return accumulate(
        fn, ceil_div(trips, size), totals, add_block, SUM_BLOCK, ceil_div(likely, size)
    )


def reduction_block(kind: Reduction, dtype: DType, per_trip: Size = 1) -> int | None:
    """The trips in a block, if each adds `per_trip` terms to a total. None if it needs none."""
    return _trips(SUM_BLOCK, per_trip) if kind == "sum" and dtype.kind == "f" else None


def product_block(dtype: DType, terms: Size, per_trip: Size) -> int | None:
    """The same for one loop of a conv or matmul that has this many `terms` in all."""
    is_long = isinstance(terms, Dim) or terms > LONG_PRODUCT
    return _trips(_PRODUCT_BLOCK, per_trip) if dtype.kind == "f" and is_long else None


def _trips(terms: int, per_trip: Size) -> int:
    return terms // per_trip if isinstance(per_trip, int) else 1

"""Walks over blocks of keys, and keeps each query's greatest score, total weight and sum so far.

A row is one query of one head. A work item is a run of the rows that share their keys. No sum's
order depends on the tiles, and a block that a row does not see leaves its bits as they are.
"""

import functools
import math
from typing import NamedTuple

from qnn import dtypes
from qnn.codegen.emit import access
from qnn.codegen.emit.access import Point
from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.attention.products import KEYS, Matrix, Products, Tiles, covering
from qnn.codegen.kernel.attention.softmax import LANES, Softmax
from qnn.codegen.llvm.text import Index, Pointer, Vec, like, splat
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.dtypes import BOOL, FLOAT16, FLOAT32, INT64
from qnn.ir import dims
from qnn.op import nn

#: The most rows of a work item, which share the cost of packing a block.
_ROWS = 504


class Operands(NamedTuple):
    """Keys and values are (..., keys, size). The rest are (..., queries, their heads, size)."""

    output: View
    queries: View
    keys: View
    values: View
    masks: tuple[View, ...]


def emit_attention(frame: Frame, layer: nn.Attention, tiles: Tiles, operands: Operands) -> None:
    fn, (*outer, length, group, _) = frame.fn, operands.queries.shape
    count = ceil_div(length * group, tiles.rows)
    most = _ROWS // tiles.rows if tiles.packs else 1
    # Half as many rows are worth a second item, for threads to share.
    runs = dims.maximum(ceil_div(count, most), dims.minimum(ceil_div(2 * count, most + 1), 2))
    with frame.items([*outer, runs]) as (*head, run):
        first, end = (
            fn.quotient(fn.times(fn.add(run, step), count), fn.index(runs)) for step in (0, 1)
        )
        most = min(most, count) if isinstance(count, int) else most
        item = _Item(frame, layer, tiles, operands, head, fn.times(first, tiles.rows), most)
        item.emit(fn.subtract(end, first))


class _Item:
    def __init__(
        self,
        frame: Frame,
        layer: nn.Attention,
        tiles: Tiles,
        operands: Operands,
        head: list[Index],
        first_row: Index,
        most_tiles: int,
    ) -> None:
        self.frame, self.fn, self.layer, self.operands = frame, frame.fn, layer, operands
        self.rows, self.head, self.first_row = tiles.rows, head, first_row
        self.math = Softmax(frame.fn, frame.isa, is_portable=operands.keys.dtype == FLOAT16)
        self.products = Products(frame, self.math, tiles, operands.keys, operands.values)

        def matrix(count: int, floats: int) -> Matrix:
            return Matrix(frame.scratch(4 * count * floats), 4 * floats)

        rows, lanes = most_tiles * tiles.rows, frame.isa.lanes
        self.queries = matrix(rows, aligned(self.products.depth, lanes))
        self.sums = matrix(rows, aligned(self.products.width, lanes))
        self.totals, self.peaks = matrix(rows, LANES), matrix(rows, 1)
        #: How many keys each row sees, and the most that any row of each tile does.
        self.lengths, self.tile_lengths = matrix(rows, 2), matrix(most_tiles, 2)
        self.scores = matrix(tiles.rows, KEYS + LANES)
        self.decays, self.bases = matrix(tiles.rows, 1), matrix(tiles.rows, 1)

    def emit(self, tiles: Index) -> None:
        fn, operands = self.fn, self.operands
        with fn.loop(tiles, [splat(0, fn.index_dtype, 1)]) as outer:
            with fn.loop(self.rows, [splat(0, fn.index_dtype, 1)]) as inner:
                length = self._start(fn.add(fn.times(outer.index, self.rows), inner.index))
                inner.values = [fn.maximum(inner.values[0], length)]
            fn.store(self.tile_lengths.at(fn, outer.index), inner.values[0])
            outer.values = [fn.maximum(outer.values[0], inner.values[0])]
        longest = fn.extract(outer.values[0], 0)
        with fn.loop_if_any(covering(fn, longest, KEYS), (), 0) as block:
            key = fn.times(block.index, KEYS)
            k, v = (self.frame.pointer(x, [*self.head, key]) for x in operands[2:4])
            self.products.begin(k, v, self._within(longest, key))
            with fn.loop(tiles) as tile:
                count = self._within(self._index(self.tile_lengths, tile.index), key)
                with fn.when(fn.compare_indices("ne", count, 0)):
                    self._tile(fn.times(tile.index, self.rows), key, count)
        remaining = fn.subtract(self._row_count(), self.first_row)
        with fn.loop(fn.at_most(fn.times(tiles, self.rows), remaining)) as loop:
            self._finish(loop.index)

    def _row_count(self) -> Index:
        return self.fn.index(dims.product(self.operands.queries.shape[-3:-1]))

    def _place(self, view: View, row: Index) -> Pointer:
        """Rows past the end repeat the last one."""
        fn = self.fn
        row = fn.at_most(fn.add(self.first_row, row), fn.add(self._row_count(), -1))
        return self.frame.pointer(view, [*self.head, *fn.unravel(row, view.shape[-3:-1])])

    def _index(self, matrix: Matrix, row: Index) -> Index:
        return self.fn.load_scalar(matrix.at(self.fn, row), self.fn.index_type, fixed=False)

    def _load(self, matrix: Matrix, row: Index, lanes: int, column: Index = 0) -> Vec:
        return self.fn.load(matrix.at(self.fn, row, column), FLOAT32, lanes, fixed=False)

    def _within(self, length: Index, first: Index) -> Index:
        """How many of the first `length` keys lie in the block that begins at `first`."""
        return self.fn.at_most(self.fn.subtract(length, self.fn.at_most(length, first)), KEYS)

    def _start(self, row: Index) -> Vec:
        """Set a row up, and return how many keys it sees."""
        fn, lanes, queries = self.fn, self.frame.isa.lanes, self.operands.queries
        source = self._place(queries, row)
        for at, count in access.row_points(self.products.depth, lanes):
            x = access.load(fn, queries, source.plus(4 * at), count, lanes)
            fn.store(self.queries.at(fn, row, at), fn.binary("fmul", x, self.layer.scale))
        for at in range(0, self.products.width, lanes):
            fn.store(self.sums.at(fn, row, at), splat(0, FLOAT32, lanes))
        fn.store(self.totals.at(fn, row), splat(0, FLOAT32, LANES))
        fn.store(self.peaks.at(fn, row), splat(-math.inf, FLOAT32, 1))
        length = fn.spread_index(self.operands.keys.shape[-2], INT64, 1)
        for mask in self.operands.masks:
            if mask.dtype.kind in "iu":
                given = fn.load(self._place(mask, row), mask.dtype, 1)
                given = fn.clamp(given, 0, min(dtypes.qmax(mask.dtype), dtypes.qmax(INT64)))
                length = fn.minimum(length, fn.resize(given, INT64))
        length = fn.resize(length, fn.index_dtype)
        fn.store(self.lengths.at(fn, row), length)
        return length

    def _tile(self, first: Index, key: Index, count: Index) -> None:
        fn, groups = self.fn, covering(self.fn, count, LANES)
        self.products.score(self.queries.below(fn, first), self.scores, count)
        # Two loops, so that one row's chain of latencies does not hold up the next row.
        with fn.loop(self.rows) as loop:
            self._mask(loop.index, fn.add(first, loop.index), key, groups)
            self._raise_peak(loop.index, fn.add(first, loop.index), groups)
        with fn.loop(self.rows) as loop:
            self._weigh(loop.index, fn.add(first, loop.index), groups)
        self.products.mix(self.scores, count, self.decays, self.sums.below(fn, first))

    def _mask(self, own: Index, row: Index, key: Index, groups: Index) -> None:
        """`own` counts within the tile, and `row` within the item."""
        fn, lanes = self.fn, self.frame.isa.lanes
        seen = self._within(self._index(self.lengths, row), key)
        masks = [x for kind in "fb" for x in self.operands.masks if x.dtype.kind == kind]
        places = [
            fn.advance(self._place(x, row), key, x.strides[-1] * x.dtype.itemsize) for x in masks
        ]
        whole = fn.quotient(seen, lanes)
        loops = (0, whole, lanes), (fn.times(whole, lanes), seen, 1)
        for start, stop, width in loops if masks or self.layer.softcap else ():
            with fn.loop_if_any(stop, (), start) as loop:
                column = fn.times(loop.index, width)
                x = self._load(self.scores, own, width, column)
                x = self.math.capped(x, self.layer.softcap) if self.layer.softcap else x
                for mask, place in zip(masks, places, strict=True):
                    place = fn.advance(place, column, mask.strides[-1] * mask.dtype.itemsize)
                    entries = access.load(fn, mask, place, width, width)
                    if mask.dtype == BOOL:
                        x = fn.select(entries, x, like(x, self.layer.fill))
                    else:
                        x = fn.binary("fadd", x, entries)
                fn.store(self.scores.at(fn, own, column), x)
        unseen = covering(fn, fn.subtract(fn.times(groups, LANES), seen), LANES)
        with fn.loop_if_any(unseen, (), 0) as loop:
            column = fn.add(seen, fn.times(loop.index, LANES))
            fn.store(self.scores.at(fn, own, column), splat(-math.inf, FLOAT32, LANES))

    def _raise_peak(self, own: Index, row: Index, groups: Index) -> None:
        fn, old = self.fn, self._load(self.peaks, row, 1)
        with fn.loop(groups, [fn.shuffle(old, [0] * LANES)]) as loop:
            x = self._load(self.scores, own, LANES, fn.times(loop.index, LANES))
            loop.values = [fn.maximum(loop.values[0], x)]
        peak = fn.fold(loop.values[0], fn.maximum)
        base = fn.select(fn.compare("oeq", peak, -math.inf), like(peak, 0), peak)
        fn.store(self.peaks.at(fn, row), peak)
        fn.store(self.bases.at(fn, own), base)
        fn.store(self.decays.at(fn, own), self.math.exp(fn.binary("fsub", old, base)))

    def _weigh(self, own: Index, row: Index, groups: Index) -> None:
        fn = self.fn
        base, decay = (
            fn.shuffle(self._load(x, own, 1), [0] * LANES) for x in (self.bases, self.decays)
        )
        with fn.loop(groups, [splat(0, FLOAT32, LANES)]) as loop:
            column = fn.times(loop.index, LANES)
            x = self.math.exp(fn.binary("fsub", self._load(self.scores, own, LANES, column), base))
            fn.store(self.scores.at(fn, own, column), x)
            loop.values = [fn.binary("fadd", loop.values[0], x)]
        total = self.math.multiply_add(self._load(self.totals, row, LANES), decay, loop.values[0])
        fn.store(self.totals.at(fn, row), total)

    def _finish(self, row: Index) -> None:
        fn, lanes, output = self.fn, self.frame.isa.lanes, self.operands.output
        total = fn.fold(self._load(self.totals, row, LANES), functools.partial(fn.binary, "fadd"))
        if self.layer.guard == "none":
            dropped = fn.compare("eq", fn.spread_index(self.operands.keys.shape[-2], INT64, 1), 0)
        else:
            dropped = fn.compare("ueq" if self.layer.guard == "nan" else "oeq", total, 0)
        inverse = fn.binary("fdiv", like(total, 1), total)
        dropped, inverse = (fn.shuffle(x, [0] * lanes) for x in (dropped, inverse))
        base = self._place(output, row)
        for at, count in access.row_points(self.products.width, lanes):
            x = fn.binary("fmul", self._load(self.sums, row, lanes, at), inverse)
            # The sign of a zero would tell how many unseen keys went by.
            x = fn.select(dropped, like(x, 0), fn.binary("fadd", x, 0))
            point = Point((*[0] * (len(output.shape) - 1), at), count)
            access.store(fn, output, base, [point], x, lanes)

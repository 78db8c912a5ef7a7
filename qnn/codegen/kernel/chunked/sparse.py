"""Products with pruned weights, which multiply only by those that are not zero.

A lane is a pixel here. So a strip's terms are transposed on the way in, and its totals on the way
out. Each filter has, for each chunk, a list of its weights and of the terms that they meet.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.codegen.emit import access
from qnn.codegen.emit.access import BLOCK, Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, least_length
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.chunked.walk import MOST_CHUNKS, Chunked, Walk, float_product
from qnn.codegen.llvm.text import Index, Pointer, Vec, splat
from qnn.codegen.plan.call import Candidate, Copies
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.dtypes import FLOAT32, INT32, Array
from qnn.ir import dims

#: No weights with more than this share left are faster as lists.
_DENSEST = 0.5
#: Fewer vectors than this leave a CPU waiting for each sum's last step.
_VECTORS = 8
_GROUP = 64
#: A list is a whole number of trips, each of this many weights.
_TRIP = 2
#: The cycles of each load, of transposing a vector, and of each list besides, estimated for Zen 3.
_PER_LOAD, _PER_TRANSPOSE, _PER_LIST = 0.55, 2.5, 14


@attrs.frozen
class SparseGemm(Chunked):
    vectors: int
    #: Shaped (chunk, group, list, 3): the filter in the group, its first trip and their end.
    lists: View
    #: For each weight, the bytes to its term, and its bits.
    entries: View

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if isa.register_lanes < BLOCK or isa.target.small:
            return
        if (found := float_product(task, copies)) is None:
            return
        product, w = found
        shape, lanes, pixels = product.shape, isa.lanes, dims.product(product.x.shape[:-1])
        # It would be slow for a few pixels, so an open number of them counts as its least.
        least = least_length(pixels)
        strips = ceil_div(least, _VECTORS * lanes)
        vectors = ceil_div(least, strips * lanes)
        if vectors < 2 or shape.run < BLOCK or not (kept := _kept(w.array())):
            return
        most = gemm_cost.resident_bytes(isa) // (4 * vectors * lanes)
        chunks, groups = _even(shape.run, most), _even(shape.filters, _GROUP)
        count = shape.taps * chunks.count
        if count > MOST_CHUNKS:
            return
        lists = count * groups.count * groups.tile
        each = (kept + lists / _TRIP) * _PER_LOAD * (max(vectors, _VECTORS - 1) + 1)
        each += lists * (_PER_LIST + vectors)
        each += _PER_TRANSPOSE * vectors * (count * chunks.tile + shape.filters)
        cycles = each * strips * typical(pixels) / least
        both = Packing(_pack, w, (chunks, groups, 4 * vectors * lanes))
        plan = cls(
            product.x,
            product.taps,
            product.epilogue,
            chunks,
            groups,
            vectors,
            Packing(_part, both, (0,)).view((count, groups.count, groups.tile, 3), INT32),
            Packing(_part, both, (1,)).view((0, 2), INT32),
        )
        cost = gemm_cost.with_cold_weights(isa, cycles, 8 * kept)
        yield Candidate(cost, functools.partial(plan.calls, product, cycles), copies)

    @property
    def algorithm(self) -> str:
        return f"sparse float32 {self.vectors} vectors"

    def emit(self, frame: Frame) -> None:
        _Walk(frame, self).emit()


def _kept(w: Array) -> int:
    """The weights that are not zero, or 0 if they are too many. A sample settles most cases."""
    for part in w[..., :: max(w.shape[-2] // 16, 1) | 1, :], w:
        if (kept := int(np.count_nonzero(part))) > _DENSEST * part.size:
            return 0
    return kept


def _even(length: int, most: int) -> Tiling[int]:
    return Tiling(length, min(aligned(ceil_div(length, ceil_div(length, most)), BLOCK), length))


def _pack(w: Array, chunks: Tiling[int], groups: Tiling[int], pitch: int) -> tuple[Array, Array]:
    lists, entries, trips = [], [], 0
    for tap in w.reshape(-1, *w.shape[-2:]):
        for index, start in enumerate(chunks.starts()):
            # The last chunk steps back over terms that are done.
            done = index * chunks.tile - start
            for first in groups.starts():
                part = tap[start + done : start + chunks.tile, first : first + groups.tile].T
                counts = np.count_nonzero(part, axis=1)
                # In order of length, the end of each loop is predictable.
                order = np.argsort(counts, kind="stable")
                counts, (filters, terms) = counts[order], np.nonzero(part := part[order])
                lengths = np.maximum(-(-counts // _TRIP), 1)
                ends = np.cumsum(lengths)
                shifts = _TRIP * (ends - lengths) - (np.cumsum(counts) - counts)
                own = np.zeros((_TRIP * ends[-1], 2), INT32)
                pairs = (terms + done) * pitch, part[filters, terms].view(INT32)
                own[np.arange(len(terms)) + shifts[filters]] = np.stack(pairs, 1)
                lists.append(np.stack([order, trips + ends - lengths, trips + ends], 1))
                entries.append(own)
                trips += ends[-1]
    return np.array(lists, INT32), np.concatenate(entries)


def _part(both: tuple[Array, Array], index: int) -> Array:
    return both[index]


class _Walk(Walk):
    """Terms are shaped (term, pixel), and totals (filter, pixel)."""

    def __init__(self, frame: Frame, plan: SparseGemm) -> None:
        pixels = plan.vectors * frame.isa.lanes
        super().__init__(frame, plan, pixels, pixels)
        self.plan, self.pitch = plan, 4 * pixels
        self.rows = frame.scratch(plan.chunks.tile * self.pitch)

    def _transposed(self, places: Sequence[Pointer], fixed: bool) -> list[Vec]:
        """A vector for each of the next four elements, whose lanes are the places."""
        rows = [self.fn.load(place, FLOAT32, BLOCK, fixed) for place in places]
        return access.transposed(self.fn, [self.fn.concat(rows[at::BLOCK]) for at in range(BLOCK)])

    def lay_out(self, chunk: Index) -> None:
        fn, lanes, blocks = self.fn, self.lanes, Tiling(self.plan.chunks.tile, BLOCK)
        with fn.loop(self.plan.vectors) as vector:
            first = fn.times(vector.index, lanes)
            sources = [self.terms(fn.add(first, lane), chunk) for lane in range(lanes)]
            with fn.loop(blocks.count) as block:
                term = blocks.start(fn, block.index)
                result = fn.advance(fn.advance(self.rows, first, 4), term, self.pitch)
                places = [fn.advance(source, term, 4) for source in sources]
                for at, x in enumerate(self._transposed(places, fixed=True)):
                    fn.store(result.plus(at * self.pitch), x)

    def multiply(self, chunk: Index, group: Index, totals: Pointer) -> None:
        fn, plan, lanes, step = self.fn, self.plan, self.lanes, self.frame.isa.float_step
        with fn.loop(plan.groups.tile) as each:
            head = self.frame.pointer(plan.lists, [chunk, group, each.index])
            filter_, first, end = (fn.load_index(head.plus(4 * at)) for at in range(3))
            with fn.loop(end, [splat(0, FLOAT32, lanes)] * plan.vectors, first) as trip:
                entries = self.frame.pointer(plan.entries, [fn.times(trip.index, _TRIP)])
                for entry in range(_TRIP):
                    row = fn.advance(self.rows, fn.load_index(entries.plus(8 * entry)), 1)
                    w = fn.load_splat(entries.plus(8 * entry + 4), FLOAT32, lanes)
                    trip.values = [
                        step.emit(
                            fn, total, fn.load(row.plus(4 * lanes * at), FLOAT32, lanes, False), w
                        )
                        for at, total in enumerate(trip.values)
                    ]
            self.add_to_totals(chunk, fn.advance(totals, filter_, self.pitch), trip.values)

    def finish(self, filter_: Index, totals: Pointer) -> None:
        fn, lanes, group = self.fn, self.lanes, self.plan.groups.tile
        parts = Tiling(group, min(group, 2 * lanes))
        pieces = row_points(parts.tile, lanes)
        points = [Point((*[0] * len(self.axes), start), valid) for start, valid in pieces]
        with fn.loop(fn.quotient(fn.add(self.count, BLOCK - 1), BLOCK)) as block:
            first = fn.times(block.index, BLOCK)
            pixels = [self.pixel(fn.add(first, at)) for at in range(BLOCK)]
            with fn.loop(parts.count) as part:
                start = parts.start(fn, part.index)
                base = fn.advance(fn.advance(totals, first, 4), start, self.pitch)
                rows = [
                    [base.plus((at + min(lane, valid - 1)) * self.pitch) for lane in range(lanes)]
                    for at, valid in pieces
                ]
                by_pixel = zip(*(self._transposed(each, fixed=False) for each in rows), strict=True)
                for pixel, sums in zip(pixels, by_pixel, strict=True):
                    cursor = Cursor(
                        self.frame, self.plan.epilogue, [*pixel, fn.add(filter_, start)]
                    )
                    cursor.finish_from_zero(points, sums)

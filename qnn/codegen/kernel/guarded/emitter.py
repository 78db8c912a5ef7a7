"""A guarded product's code: it guards a strip of pixels, and multiplies it by each panel."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.guarded import cost, sparse
from qnn.codegen.kernel.guarded.guard import guard
from qnn.codegen.kernel.guarded.multiply import multiply
from qnn.codegen.kernel.guarded.strip import (
    ENTRY_BYTES,
    TOLERATED,
    VERDICT_BYTES,
    WIDE_BYTES,
    load_word,
)
from qnn.codegen.kernel.guarded.weights import STEPS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.plan.views import View, ceil_div
from qnn.dtypes import INT32, UINT8
from qnn.ir import dims

if TYPE_CHECKING:
    from qnn.codegen.kernel.guarded.product import GuardedGemm

#: The least filters of a layer, and vectors of a panel, that repay a list of steps.
_LISTING_FILTERS, _LISTING_VECTORS = 256, 6


class Emitter:
    def __init__(self, frame: Frame, plan: GuardedGemm) -> None:
        self.frame, self.fn, self.plan = frame, frame.fn, plan

    @property
    def _may_list(self) -> bool:
        """Whether to look for groups that are mostly zero. Many filters must share a list."""
        is_whole = self.plan.last_steps == STEPS and self.plan.loops[-1][0] % sparse.GROUP == 0
        panels, vectors = self.plan.panels, _LISTING_VECTORS * self.plan.strip.lanes
        is_wide = panels.length >= _LISTING_FILTERS and panels.tile >= vectors
        return is_whole and is_wide and not self.plan.strip.signed

    def emit(self) -> None:
        frame, plan = self.frame, self.plan
        fn, strip, capacity = self.fn, plan.strip, plan.capacity
        records, blocks = dims.static(plan.w.shape[1:3])
        pixels = dims.product(plan.x.shape[:-1])
        share, longest = strip.share(pixels, capacity), plan.last_steps
        longest = STEPS if plan.loops[-1][0] > 1 else longest
        spans = {min(span, steps) for span in strip.spans for steps in (longest, plan.last_steps)}
        totals = frame.scratch(blocks * capacity * strip.total_bytes)
        starts = frame.scratch(blocks * strip.tile_bytes)
        work = _Work(
            offsets=frame.scratch(capacity * 8),
            records=frame.scratch(records * capacity * strip.record_bytes),
            verdicts=frame.scratch(records * VERDICT_BYTES),
            listed=frame.scratch(4),
            entries=frame.scratch(records * (capacity // min(TOLERATED.values())) * ENTRY_BYTES),
            wide=frame.scratch(records * capacity * WIDE_BYTES + sparse.SPARE_BYTES),
        )
        with frame.items([ceil_div(pixels, capacity), plan.panels.count]) as (
            index,
            panel,
        ):
            first, filter_ = fn.times(index, share), plan.panels.start(fn, panel)
            count = fn.at_most(fn.subtract(pixels, first), share)
            item = fn.add(fn.times(index, plan.panels.count), panel)
            begins = frame.starts_afresh(item)
            with fn.when(fn.pure(f"or i1 {begins}, {fn.compare_indices('eq', panel, 0)}")):
                self._guard(work, first, count)
            self._start(starts, filter_)
            multiply(
                strip,
                tuple(sorted(spans, reverse=True)),
                blocks * self._may_list,
                fn,
                frame.isa,
                records=work.records,
                wide=work.wide,
                verdicts=work.verdicts,
                record_count=records,
                count=count,
                capacity=capacity,
                w=frame.pointer(plan.w, [panel]),
                blocks=blocks,
                starts=starts,
                totals=totals,
                room=frame.scratch(2 * strip.block_bytes),
                entries=work.entries,
                listed=load_word(fn, work.listed),
            )
            for outliers in plan.outliers:
                self._add_outliers(outliers, work.offsets, totals, count, filter_)
            self._finish(totals, first, count, filter_)

    def _guard(self, work: _Work, first: Index, count: Index) -> None:
        frame, plan = self.frame, self.plan
        fn, strip = self.fn, plan.strip
        offsets, failed = work.offsets, frame.scratch(plan.capacity * 4)
        with self._each_pixel(first, count) as (index, pixel):
            offset = functools.reduce(fn.add, map(fn.times, pixel, plan.x.strides))
            place = fn.address(fn.advance(offsets, index, 8))
            fn.do(f"store {fn.index_type} {offset}, ptr {place}")
        fn.store(work.listed, splat(0, INT32, 1))
        # Unsigned records read no centre.
        centers = frame.pointer(plan.centering[0], [first]) if plan.centering else offsets
        stride = plan.centering[0].strides[0] if self._centers_by_pixel else 0
        with fn.loop(plan.w.shape[1]) as loop, fn.exits() as leave:
            record = loop.index
            x, place_in_run = self._record(record)
            if self._may_list:
                leave(self._list(work, x, record, count))
            whole = (plan.loops[-1][0] - 1) * STEPS + plan.last_steps
            guard(
                strip,
                fn,
                frame.isa,
                x=x,
                offsets=offsets,
                count=count,
                steps=fn.at_most(fn.add(whole, fn.times(place_in_run, -STEPS)), STEPS),
                centers=centers,
                center_stride=fn.index(stride),
                limits=frame.pointer(plan.limits, [record]),
                records=fn.advance(work.records, record, plan.capacity * strip.record_bytes),
                wide=fn.advance(work.wide, record, plan.capacity * WIDE_BYTES),
                verdict=fn.advance(work.verdicts, record, VERDICT_BYTES),
                failed=failed,
                entries=work.entries,
                listed=work.listed,
                weights_at=fn.times(record, plan.w.strides[1]),
            )

    def _list(self, work: _Work, x: Pointer, record: Index, count: Index) -> str:
        """At the first record of a group, try to list its steps. Return whether they are listed."""
        frame, plan = self.frame, self.plan
        fn, (records, blocks) = self.fn, dims.static(plan.w.shape[1:3])
        group, member = fn.unravel(record, [records // sparse.GROUP, sparse.GROUP])
        verdicts = fn.advance(work.verdicts, group, sparse.GROUP * VERDICT_BYTES)
        with fn.when(fn.compare_indices("eq", member, 0)):
            chunks = fn.advance(work.wide, record, plan.capacity * WIDE_BYTES)
            sparse.list_steps(
                plan.strip,
                blocks,
                fn,
                frame.isa,
                x=x,
                offsets=work.offsets,
                count=count,
                allowed=sparse.most_steps(plan.panels.length),
                chunks=chunks,
                verdicts=verdicts,
            )
        return fn.compare_indices("eq", load_word(fn, verdicts), sparse.LISTED)

    def _record(self, record: Index) -> tuple[Pointer, Index]:
        """Where the first pixel has a record, and which of its run that is."""
        x, places = (
            self.frame.pointer(self.plan.x),
            self.fn.unravel(record, [n for n, _ in self.plan.loops]),
        )
        for index, (_, stride) in zip(places, self.plan.loops, strict=True):
            x = self.fn.advance(x, index, stride)
        return x, places[-1]

    def _add_outliers(
        self, listed: View, offsets: Pointer, totals: Pointer, count: Index, at: Index
    ) -> None:
        """Those of the panel that starts `at` a filter."""
        frame, plan = self.frame, self.plan
        fn, strip = self.fn, plan.strip
        with fn.loop(listed.shape[0]) as entry:
            fields = frame.pointer(listed, [entry.index])
            record, term, filter_ = (fn.load_index(fields.plus(4 * each)) for each in range(3))
            own = fn.subtract(filter_, at)
            with (
                fn.when(fn.compare_indices("ult", own, plan.panels.tile)),
                fn.loop(count) as pixel,
            ):
                block, lane = fn.unravel(own, [plan.w.shape[2], strip.vectors * strip.lanes])
                row = fn.add(fn.times(block, plan.capacity), pixel.index)
                place = fn.advance(fn.advance(totals, row, strip.total_bytes), lane, 4)
                offset = fn.load_scalar(fn.advance(offsets, pixel.index, 8), fn.index_type, False)
                x = fn.advance(self._record(record)[0], fn.add(offset, term), 1)
                lost = fn.load(fields.plus(12), INT32, 1)
                product = fn.binary("mul", fn.resize(fn.load(x, UINT8, 1), INT32), lost)
                fn.store(place, fn.binary("add", fn.load(place, INT32, 1, False), product))

    @contextlib.contextmanager
    def _each_pixel(self, first: Index, count: Index) -> Iterator[tuple[Index, list[Index]]]:
        """Give each pixel's place in the strip, and its indices, dividing only once a row."""
        fn = self.fn
        *outer, width = self.plan.x.shape[:-1]
        stop, sizes = fn.add(first, count), [dims.product(outer), width]
        top, bottom = (fn.unravel(each, sizes)[0] for each in (first, fn.add(stop, -1)))
        with fn.loop(fn.add(bottom, 1), start=top) as row:
            start, indices = fn.times(row.index, width), fn.unravel(row.index, outer)
            left = fn.add(first, fn.times(fn.at_most(first, start), -1))
            right = fn.at_most(fn.subtract(stop, start), width)
            behind = fn.subtract(first, start)
            with fn.loop(right, start=left) as column:
                yield fn.subtract(column.index, behind), [*indices, column.index]

    def _points(self, filters: int) -> list[Point]:
        origin, pieces = (
            [0] * len(self.plan.x.shape[:-1]),
            row_points(filters, self.plan.strip.lanes),
        )
        return [Point((*origin, start), valid) for start, valid in pieces]

    def _cursor(self, filter_: Index) -> Cursor:
        """For what all pixels share."""
        return Cursor(self.frame, self.plan.epilogue, [*[0] * len(self.plan.x.shape[:-1]), filter_])

    @property
    def _shares_start(self) -> bool:
        start = self.plan.epilogue.start
        return start is None or not start.rank or self.plan.epilogue.is_same_for_all_pixels(start)

    @property
    def _centers_by_pixel(self) -> bool:
        return bool(self.plan.centering and self.plan.centering[0].shape)

    def _uncentered(self, totals: Sequence[Vec], pixel: Index, filter_: Index) -> list[Vec]:
        """Add what the records lack: the pixel's centre, times each filter's weights."""
        frame, fn, lanes, found = self.frame, self.fn, self.plan.strip.lanes, []
        center, sums = self.plan.centering
        centers = fn.resize(fn.load_splat(frame.pointer(center, [pixel]), UINT8, lanes), INT32)
        for index, total in enumerate(totals):
            own = fn.load(frame.pointer(sums, [filter_]).plus(4 * lanes * index), INT32, lanes)
            found.append(fn.binary("add", total, fn.binary("mul", own, centers)))
        return found

    def _start(self, starts: Pointer, filter_: Index) -> None:
        plan = self.plan
        fn, strip, lanes = self.fn, plan.strip, plan.strip.lanes
        width = strip.vectors * lanes
        for block, filters in _parts(fn, plan.panels.tile, width):
            at, points = fn.add(filter_, fn.times(block, width)), self._points(filters)
            found = [splat(0, INT32, lanes)] * len(points)
            found = self._cursor(at).starts(points, INT32) if self._shares_start else found
            if plan.centering and not self._centers_by_pixel:
                found = self._uncentered(found, 0, at)
            tile = fn.advance(starts, block, strip.tile_bytes)
            for pixel, (index, each) in itertools.product(range(strip.pixels), enumerate(found)):
                fn.store(tile.plus(pixel * strip.total_bytes + index * lanes * 4), each)

    def _finish(self, totals: Pointer, first: Index, count: Index, filter_: Index) -> None:
        """A few vectors of filters at a time, whose constants then stay in registers."""
        plan = self.plan
        fn, strip, lanes = self.fn, plan.strip, plan.strip.lanes
        width, apart = cost.BUNDLE * lanes, plan.capacity * strip.total_bytes
        for part, filters in _parts(fn, plan.panels.tile, width):
            at, points = fn.add(filter_, fn.times(part, width)), self._points(filters)
            blocks = fn.advance(totals, part, cost.BUNDLE // strip.vectors * apart)
            self._cursor(at).preload(points)
            with self._each_pixel(first, count) as (index, pixel):
                row, found = fn.advance(blocks, index, strip.total_bytes), []
                for block, vector in (divmod(n, strip.vectors) for n in range(len(points))):
                    place = row.plus(block * apart + vector * lanes * 4)
                    found.append(fn.load(place, INT32, lanes, fixed=False))
                if self._centers_by_pixel:
                    found = self._uncentered(found, fn.add(first, index), at)
                cursor = Cursor(self.frame, plan.epilogue, [*pixel, at])
                (cursor.finish if self._shares_start else cursor.finish_from_zero)(points, found)


def _parts(fn: Function, length: int, width: int) -> Iterator[tuple[Index, int]]:
    """The index and the length of each part: within a loop for the whole ones, then the rest."""
    whole, rest = divmod(length, width)
    if whole:
        with fn.loop(whole) as loop:
            yield loop.index, width
    if rest:
        yield whole, rest


@attrs.frozen
class _Work:
    """What the guard leaves for the products, in a thread's scratch memory."""

    #: The bytes from x to each pixel.
    offsets: Pointer
    records: Pointer
    verdicts: Pointer
    listed: Pointer
    entries: Pointer
    wide: Pointer

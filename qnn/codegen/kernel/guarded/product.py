"""The kernel: it guards a strip of pixels, and then multiplies it by each panel of filters."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.guarded import cost, sparse, weights
from qnn.codegen.kernel.guarded.guard import guard
from qnn.codegen.kernel.guarded.multiply import multiply
from qnn.codegen.kernel.guarded.strip import (
    ENTRY_BYTES,
    TOLERATED,
    VERDICT_BYTES,
    WIDE_BYTES,
    Strip,
    load_word,
    steps_of,
)
from qnn.codegen.kernel.guarded.weights import DEPTH, LIMIT_BYTES, STEPS, TERMS
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.llvm.text import Function, Index, Pointer, splat
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.dtypes import INT32, UINT8, Array
from qnn.ir import Size, dims

#: Activations whose zero point is no higher are guarded as they are, which is cheaper.
_NEARLY_ZERO = 8
_LISTING_FILTERS = 256
#: uint8 weights mostly come with ReLU6, whose results fill their range and so take short spans.
_AFTER_RELU6 = 1.2


def is_signed(center: Array | None) -> bool:
    """None stands for a zero point that is known only at run time."""
    return center is None or center.item() > _NEARLY_ZERO


@attrs.frozen
class GuardedGemm(KernelPlan):
    takes_open_sizes = True

    strip: Strip
    panels: Tiling[int]
    #: The most pixels in a strip.
    capacity: int
    #: The trips of each loop over a pixel's records, and the bytes by which they move x.
    loops: tuple[tuple[int, Size], ...]
    #: The steps of the last record of each run.
    last_steps: int
    x: View
    #: Shaped (panel, record, block, step, filter, depth).
    w: View
    limits: View
    #: If the records are signed: their centre, and the sum of each filter's weights.
    centering: tuple[View, ...]
    #: The list of weights that do not fit int8, if there are any.
    outliers: tuple[View, ...]
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if (center := task.center) is None or (product := product_of(task, copies)) is None:
            return
        w = product.constant_weights()
        if w is None or product.x.dtype != UINT8 or dims.product(w.shape[: product.axes]) != 1:
            return
        if (room := weights.room_for_outliers(w.array())) is None:
            return
        if product.run % TERMS and not product.x.may_overread:
            return
        pixels, tail = typical(dims.product(product.x.shape[:-1])), product.epilogue.cost
        shape = product.shape._replace(height=1, width=max(pixels, product.shape.width))
        signed = is_signed(None if center.buffer.data is None else center.array())
        risk = _AFTER_RELU6 if room and not signed else 1
        for layout in cost.layouts(isa, shape, signed, tail):
            cycles = risk * layout.cycles * pixels / shape.width
            own = cycles - pixels * shape.filters / isa.lanes * tail / isa.ports
            build = functools.partial(cls._calls, product, center, room, layout, cycles)
            size = typical(product.terms) * shape.filters
            yield Candidate(gemm_cost.with_cold_weights(isa, own, size), build, copies)

    @classmethod
    def _calls(
        cls, product: Product, center: View, room: int, layout: cost.Layout, cycles: float
    ) -> list[Call]:
        strip, w = layout.strip, product.constant_weights()
        assert w is not None
        w = w.split(w.shape[product.axes :])
        *taps, run, filters = dims.static(w.shape)
        strides = (*(stride for _, stride in product.taps), TERMS)
        loops = tuple(zip((*taps, ceil_div(run, TERMS)), strides, strict=True))
        (count,) = dims.static([dims.product(trips for trips, _ in loops)])
        width, records = strip.vectors * strip.lanes, Packing(weights.in_records, w)
        panels = Tiling(filters, min(filters, layout.blocks * width))
        shape = (panels.count, count, layout.blocks, STEPS, width, DEPTH)
        packed = Packing(weights.panels, records, (panels, width, strip.signed))
        limits = Packing(weights.limits, records, (run, strip.signed)).view(
            (count, LIMIT_BYTES), UINT8
        )
        centering = (center, Packing(weights.sums, records).view((filters,), INT32))
        even = _share(dims.product(product.x.shape[:-1]), layout.capacity, strip.pixels)
        plan = cls(
            strip,
            panels,
            even if isinstance(even, int) else layout.capacity,
            loops,
            steps_of((run - 1) % TERMS + 1),
            product.x,
            packed.view(shape, UINT8),
            limits,
            centering if strip.signed else (),
            (Packing(weights.outliers, w, (room,)).view((room, 4), INT32),) if room else (),
            product.epilogue,
        )
        return [Call.of(plan, 2 * dims.product(product.x.shape) * product.terms, cycles)]

    @property
    def algorithm(self) -> str:
        return f"guarded {self.strip.kind} {self.strip.pixels}x{self.panels.tile}"

    @property
    def family(self) -> object:
        return type(self), self.strip.kind

    @property
    def _may_list(self) -> bool:
        """Whether to look for groups that are mostly zero. Many filters must share a list."""
        is_whole = self.last_steps == STEPS and self.loops[-1][0] % sparse.GROUP == 0
        is_wide = (
            self.panels.length >= _LISTING_FILTERS and self.panels.tile >= 6 * self.strip.lanes
        )
        return is_whole and is_wide and not self.strip.signed

    def emit(self, frame: Frame) -> None:
        fn, strip, capacity = frame.fn, self.strip, self.capacity
        records, blocks = dims.static(self.w.shape[1:3])
        pixels = dims.product(self.x.shape[:-1])
        share, longest = _share(pixels, capacity, strip.pixels), self.last_steps
        longest = STEPS if self.loops[-1][0] > 1 else longest
        spans = {min(span, steps) for span in strip.spans for steps in (longest, self.last_steps)}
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
        with frame.items([ceil_div(pixels, capacity), self.panels.count]) as (index, panel):
            first, filter_ = fn.times(index, share), self.panels.start(fn, panel)
            count = fn.at_most(fn.add(pixels, fn.times(first, -1)), share)
            item = fn.add(fn.times(index, self.panels.count), panel)
            begins = frame.starts_afresh(item)
            with fn.when(fn.pure(f"or i1 {begins}, {fn.compare_indices('eq', panel, 0)}")):
                self._guard(frame, work, first, count)
            self._start(frame, starts, filter_)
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
                w=frame.pointer(self.w, [panel]),
                blocks=blocks,
                starts=starts,
                totals=totals,
                room=frame.scratch(2 * strip.block_bytes),
                entries=work.entries,
                listed=load_word(fn, work.listed),
            )
            for outliers in self.outliers:
                self._add_outliers(frame, outliers, work.offsets, totals, count, filter_)
            self._finish(frame, totals, first, count, filter_)

    def _guard(self, frame: Frame, work: _Work, first: Index, count: Index) -> None:
        fn, strip = frame.fn, self.strip
        offsets, failed = work.offsets, frame.scratch(self.capacity * 4)
        with self._each_pixel(fn, first, count) as (index, pixel):
            offset = functools.reduce(fn.add, map(fn.times, pixel, self.x.strides))
            place = fn.address(fn.advance(offsets, index, 8))
            fn.do(f"store {fn.index_type} {offset}, ptr {place}")
        fn.store(work.listed, splat(0, INT32, 1))
        center: Index = 0
        if self.centering:
            byte = fn.load_element(frame.pointer(self.centering[0]), UINT8)
            center = fn.emit(f"zext i8 {byte} to {fn.index_type}")
        with fn.loop(self.w.shape[1]) as loop, fn.exits() as leave:
            record = loop.index
            x, place_in_run = self._record(frame, record)
            if self._may_list:
                leave(self._list(frame, work, x, record, count))
            whole = (self.loops[-1][0] - 1) * STEPS + self.last_steps
            guard(
                strip,
                fn,
                frame.isa,
                x=x,
                offsets=offsets,
                count=count,
                steps=fn.at_most(fn.add(whole, fn.times(place_in_run, -STEPS)), STEPS),
                center=center,
                limits=frame.pointer(self.limits, [record]),
                records=fn.advance(work.records, record, self.capacity * strip.record_bytes),
                wide=fn.advance(work.wide, record, self.capacity * WIDE_BYTES),
                verdict=fn.advance(work.verdicts, record, VERDICT_BYTES),
                failed=failed,
                entries=work.entries,
                listed=work.listed,
                weights_at=fn.times(record, self.w.strides[1]),
            )

    def _list(self, frame: Frame, work: _Work, x: Pointer, record: Index, count: Index) -> str:
        """At the first record of a group, try to list its steps. Return whether they are listed."""
        fn, (records, blocks) = frame.fn, dims.static(self.w.shape[1:3])
        group, member = fn.unravel(record, [records // sparse.GROUP, sparse.GROUP])
        verdicts = fn.advance(work.verdicts, group, sparse.GROUP * VERDICT_BYTES)
        with fn.when(fn.compare_indices("eq", member, 0)):
            chunks = fn.advance(work.wide, record, self.capacity * WIDE_BYTES)
            sparse.list_steps(
                self.strip,
                blocks,
                fn,
                frame.isa,
                x=x,
                offsets=work.offsets,
                count=count,
                allowed=sparse.most_steps(self.panels.length),
                chunks=chunks,
                verdicts=verdicts,
            )
        return fn.compare_indices("eq", load_word(fn, verdicts), sparse.LISTED)

    def _record(self, frame: Frame, record: Index) -> tuple[Pointer, Index]:
        """Where the first pixel has a record, and which of its run that is."""
        x, places = frame.pointer(self.x), frame.fn.unravel(record, [n for n, _ in self.loops])
        for index, (_, stride) in zip(places, self.loops, strict=True):
            x = frame.fn.advance(x, index, stride)
        return x, places[-1]

    def _add_outliers(
        self, frame: Frame, listed: View, offsets: Pointer, totals: Pointer, count: Index, at: Index
    ) -> None:
        """Those of the panel that starts `at` a filter."""
        fn, strip = frame.fn, self.strip
        with fn.loop(listed.shape[0]) as entry:
            fields = frame.pointer(listed, [entry.index])
            record, term, filter_ = (fn.load_index(fields.plus(4 * each)) for each in range(3))
            own = fn.add(filter_, fn.times(at, -1))
            with fn.when(fn.compare_indices("ult", own, self.panels.tile)), fn.loop(count) as pixel:
                block, lane = fn.unravel(own, [self.w.shape[2], strip.vectors * strip.lanes])
                row = fn.add(fn.times(block, self.capacity), pixel.index)
                place = fn.advance(fn.advance(totals, row, strip.total_bytes), lane, 4)
                offset = fn.load_scalar(fn.advance(offsets, pixel.index, 8), fn.index_type, False)
                x = fn.advance(self._record(frame, record)[0], fn.add(offset, term), 1)
                lost = fn.load(fields.plus(12), INT32, 1)
                product = fn.binary("mul", fn.resize(fn.load(x, UINT8, 1), INT32), lost)
                fn.store(place, fn.binary("add", fn.load(place, INT32, 1, False), product))

    @contextlib.contextmanager
    def _each_pixel(
        self, fn: Function, first: Index, count: Index
    ) -> Iterator[tuple[Index, list[Index]]]:
        """Give each pixel's place in the strip, and its indices, dividing only once a row."""
        *outer, width = self.x.shape[:-1]
        stop, sizes = fn.add(first, count), [dims.product(outer), width]
        top, bottom = (fn.unravel(each, sizes)[0] for each in (first, fn.add(stop, -1)))
        with fn.loop(fn.add(bottom, 1), start=top) as row:
            start, indices = fn.times(row.index, width), fn.unravel(row.index, outer)
            left = fn.add(first, fn.times(fn.at_most(first, start), -1))
            right = fn.at_most(fn.add(stop, fn.times(start, -1)), width)
            behind = fn.add(first, fn.times(start, -1))
            with fn.loop(right, start=left) as column:
                yield fn.add(column.index, fn.times(behind, -1)), [*indices, column.index]

    def _points(self, filters: int) -> list[Point]:
        origin, pieces = [0] * len(self.x.shape[:-1]), row_points(filters, self.strip.lanes)
        return [Point((*origin, start), valid) for start, valid in pieces]

    def _cursor(self, frame: Frame, filter_: Index) -> Cursor:
        """For what all pixels share."""
        return Cursor(frame, self.epilogue, [*[0] * len(self.x.shape[:-1]), filter_])

    @property
    def _shares_start(self) -> bool:
        start = self.epilogue.start
        return start is None or not start.rank or self.epilogue.is_same_for_all_pixels(start)

    def _start(self, frame: Frame, starts: Pointer, filter_: Index) -> None:
        fn, strip, lanes = frame.fn, self.strip, self.strip.lanes
        width = strip.vectors * lanes
        for block, filters in _parts(fn, self.panels.tile, width):
            at, points = fn.add(filter_, fn.times(block, width)), self._points(filters)
            found = [splat(0, INT32, lanes)] * len(points)
            found = self._cursor(frame, at).starts(points, INT32) if self._shares_start else found
            if self.centering:
                center, sums = frame.pointer(self.centering[0]), self.centering[1]
                centers = fn.resize(fn.load_splat(center, UINT8, lanes), INT32)
                for index in range(len(points)):
                    own = fn.load(frame.pointer(sums, [at]).plus(4 * lanes * index), INT32, lanes)
                    found[index] = fn.binary("add", found[index], fn.binary("mul", own, centers))
            tile = fn.advance(starts, block, strip.tile_bytes)
            for pixel, (index, each) in itertools.product(range(strip.pixels), enumerate(found)):
                fn.store(tile.plus(pixel * strip.total_bytes + index * lanes * 4), each)

    def _finish(
        self, frame: Frame, totals: Pointer, first: Index, count: Index, filter_: Index
    ) -> None:
        """A few vectors of filters at a time, whose constants then stay in registers."""
        fn, strip, lanes = frame.fn, self.strip, self.strip.lanes
        width, apart = cost.BUNDLE * lanes, self.capacity * strip.total_bytes
        for part, filters in _parts(fn, self.panels.tile, width):
            at, points = fn.add(filter_, fn.times(part, width)), self._points(filters)
            blocks = fn.advance(totals, part, cost.BUNDLE // strip.vectors * apart)
            self._cursor(frame, at).preload(points)
            with self._each_pixel(fn, first, count) as (index, pixel):
                row, found = fn.advance(blocks, index, strip.total_bytes), []
                for block, vector in (divmod(n, strip.vectors) for n in range(len(points))):
                    place = row.plus(block * apart + vector * lanes * 4)
                    found.append(fn.load(place, INT32, lanes, fixed=False))
                cursor = Cursor(frame, self.epilogue, [*pixel, at])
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


def _share(pixels: Size, capacity: int, tile: int) -> Size:
    """The pixels in each strip but the last: whole tiles, shared out evenly."""
    return aligned(ceil_div(pixels, dims.maximum(ceil_div(pixels, capacity), 1)), tile)

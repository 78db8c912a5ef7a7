"""The kernel: it guards a strip of pixels, and then multiplies it by each panel of filters."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.access import Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.guarded import cost, weights
from qnn.codegen.kernel.guarded.routines import ENTRY_BYTES, Routines
from qnn.codegen.kernel.guarded.weights import DEPTH, LIMIT_BYTES, STEPS, TERMS
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.llvm.text import Index, Pointer, splat
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.dtypes import INT8, INT32, UINT8, Array
from qnn.ir import Size, dims

#: Activations whose zero point is no higher are guarded as they are, which is cheaper.
_NEARLY_ZERO = 8


def is_signed(center: Array | None) -> bool:
    """None stands for a zero point that is known only at run time."""
    return center is None or center.item() > _NEARLY_ZERO


@attrs.frozen
class GuardedGemm(KernelPlan):
    takes_open_sizes = True

    routines: Routines
    panels: Tiling[int]
    #: The most pixels in a strip.
    capacity: int
    #: The trips of each loop over a pixel's records, and the bytes by which they move x.
    loops: tuple[tuple[int, Size], ...]
    x: View
    #: Shaped (panel, record, block, step, filter, depth).
    w: View
    limits: View
    #: If the records are signed: their centre, and the sum of each filter's weights.
    centering: tuple[View, ...]
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if (center := task.center) is None or (product := product_of(task, copies)) is None:
            return
        w = product.constant_weights()
        if w is None or w.dtype != INT8 or dims.product(w.shape[: product.axes]) != 1:
            return
        if product.run % TERMS and not product.x.may_overread:
            return
        pixels, tail = typical(dims.product(product.x.shape[:-1])), product.epilogue.cost
        shape = product.shape._replace(height=1, width=max(pixels, product.shape.width))
        signed = is_signed(None if center.buffer.data is None else center.array())
        for layout in cost.layouts(isa, shape, signed, tail):
            cycles = layout.cycles * pixels / shape.width
            own = cycles - pixels * shape.filters / isa.lanes * tail / isa.ports
            build = functools.partial(cls._calls, product, center, layout, cycles)
            size = typical(product.terms) * shape.filters
            yield Candidate(gemm_cost.with_cold_weights(isa, own, size), build, copies)

    @classmethod
    def _calls(
        cls, product: Product, center: View, layout: cost.Layout, cycles: float
    ) -> list[Call]:
        routines, w = layout.routines, product.constant_weights()
        assert w is not None
        w = w.split(w.shape[product.axes :])
        *taps, run, filters = dims.static(w.shape)
        strides = (*(stride for _, stride in product.taps), TERMS)
        loops = tuple(zip((*taps, ceil_div(run, TERMS)), strides, strict=True))
        (count,) = dims.static([dims.product(trips for trips, _ in loops)])
        width, records = routines.vectors * routines.lanes, Packing(weights.in_records, w)
        panels = Tiling(filters, min(filters, layout.blocks * width))
        shape = (panels.count, count, layout.blocks, STEPS, width, DEPTH)
        packed = Packing(weights.panels, records, (panels, width, routines.signed))
        limits = Packing(weights.limits, records, (run,)).view((count, LIMIT_BYTES), UINT8)
        centering = (center, Packing(weights.sums, records).view((filters,), INT32))
        strip = _strip(dims.product(product.x.shape[:-1]), layout.capacity, routines.pixels)
        plan = cls(
            routines,
            panels,
            strip if isinstance(strip, int) else layout.capacity,
            loops,
            product.x,
            packed.view(shape, UINT8),
            limits,
            centering if routines.signed else (),
            product.epilogue,
        )
        return [Call.of(plan, 2 * dims.product(product.x.shape) * product.terms, cycles)]

    @property
    def algorithm(self) -> str:
        kind = "signed" if self.routines.signed else "unsigned"
        return f"guarded {kind} {self.routines.pixels}x{self.panels.tile}"

    def emit(self, frame: Frame) -> None:
        fn, routines, capacity = frame.fn, self.routines, self.capacity
        records, blocks = dims.static(self.w.shape[1:3])
        pixels = dims.product(self.x.shape[:-1])
        strip, vector_bytes = _strip(pixels, capacity, routines.pixels), routines.lanes * 4
        totals = frame.scratch(blocks * capacity * routines.total_bytes)
        work = _Work(
            records=frame.scratch(records * capacity * routines.record_bytes),
            spans=frame.scratch(records * 4),
            listed=frame.scratch(4),
            entries=frame.scratch(records * capacity * ENTRY_BYTES),
        )
        # From then on, whoever reads a total leaves a zero in its place.
        with fn.loop(blocks * capacity * routines.vectors) as loop:
            fn.store(fn.advance(totals, loop.index, vector_bytes), splat(0, INT32, routines.lanes))
        with frame.items([ceil_div(pixels, capacity), self.panels.count]) as (index, panel):
            first = fn.times(index, strip)
            count = fn.at_most(fn.add(pixels, fn.times(first, -1)), strip)
            item = fn.add(fn.times(index, self.panels.count), panel)
            starts = fn.compare_indices("eq", item, fn.as_index("%begin"))
            with fn.when(fn.pure(f"or i1 {starts}, {fn.compare_indices('eq', panel, 0)}")):
                self._guard(frame, work, first, count)
            routines.multiply(
                fn,
                frame.isa,
                records=work.records,
                record_count=records,
                spans=work.spans,
                count=count,
                capacity=capacity,
                w=frame.pointer(self.w, [panel]),
                blocks=blocks,
                totals=totals,
                entries=work.entries,
                listed=fn.as_index(fn.load_element(work.listed, INT32, fixed=False)),
            )
            self._finish(frame, totals, first, count, self.panels.start(fn, panel))

    def _guard(self, frame: Frame, work: _Work, first: Index, count: Index) -> None:
        fn, routines = frame.fn, self.routines
        offsets, failed = frame.scratch(self.capacity * 8), frame.scratch(self.capacity * 4)
        with fn.loop(count) as loop:
            pixel = fn.unravel(fn.add(first, loop.index), self.x.shape[:-1])
            offset = functools.reduce(fn.add, map(fn.times, pixel, self.x.strides))
            place = fn.address(fn.advance(offsets, loop.index, 8))
            fn.do(f"store {fn.index_type} {offset}, ptr {place}")
        fn.store(work.listed, splat(0, INT32, 1))
        center: Index = 0
        if self.centering:
            byte = fn.load_element(frame.pointer(self.centering[0]), UINT8)
            center = fn.emit(f"zext i8 {byte} to {fn.index_type}")
        with fn.loop(self.w.shape[1]) as loop:
            x, record = frame.pointer(self.x), loop.index
            places = fn.unravel(record, [trips for trips, _ in self.loops])
            for index, (_, stride) in zip(places, self.loops, strict=True):
                x = fn.advance(x, index, stride)
            routines.guard(
                fn,
                frame.isa,
                x=x,
                offsets=offsets,
                count=count,
                center=center,
                limits=frame.pointer(self.limits, [record]),
                records=fn.advance(work.records, record, self.capacity * routines.record_bytes),
                span=fn.advance(work.spans, record, 4),
                failed=failed,
                entries=work.entries,
                listed=work.listed,
                weights_at=fn.times(record, self.w.strides[1]),
            )

    def _finish(
        self, frame: Frame, totals: Pointer, first: Index, count: Index, filter_: Index
    ) -> None:
        fn, routines, lanes = frame.fn, self.routines, self.routines.lanes
        axes, pieces = self.x.shape[:-1], row_points(self.panels.tile, lanes)
        points = [Point((*[0] * len(axes), start), valid) for start, valid in pieces]
        shifts = []
        if self.centering:
            center, sums = frame.pointer(self.centering[0]), self.centering[1]
            centers = fn.resize(fn.load_splat(center, UINT8, lanes), INT32)
            own = (frame.pointer(sums, [filter_]).plus(4 * start) for start, _ in pieces)
            shifts = [fn.binary("mul", fn.load(place, INT32, lanes), centers) for place in own]
        with fn.loop(count) as loop:
            row, found = fn.advance(totals, loop.index, routines.total_bytes), []
            for index in range(len(points)):
                block, vector = divmod(index, routines.vectors)
                place = row.plus(block * self.capacity * routines.total_bytes + vector * lanes * 4)
                total = fn.load(place, INT32, lanes, fixed=False)
                fn.store(place, splat(0, INT32, lanes))
                found.append(fn.binary("add", total, shifts[index]) if shifts else total)
            pixel = fn.unravel(fn.add(first, loop.index), axes)
            Cursor(frame, self.epilogue, [*pixel, filter_]).finish_from_zero(points, found)


@attrs.frozen
class _Work:
    """What the guard leaves for the products, in a thread's scratch memory."""

    records: Pointer
    spans: Pointer
    listed: Pointer
    entries: Pointer


def _strip(pixels: Size, capacity: int, tile: int) -> Size:
    """The pixels in each strip but the last: whole tiles, shared out evenly."""
    return aligned(ceil_div(pixels, dims.maximum(ceil_div(pixels, capacity), 1)), tile)

"""Convolutions and dense layers on a microcontroller, whose sums lie in scalar registers.

A strip of a few pixels meets all the filters, a chunk at a time. A routine leaves the chunk's sums
in scratch memory, and the epilogue takes them from there. So the inner loop has every register to
itself, layers with as many terms share it, and the epilogue loads a filter's scales once a strip.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.codegen.emit.access import Point
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.pointers import remembered, walk
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.kernel.product import Product, product_of
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.codegen.plan.call import Call, Candidate, Copies, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import View, aligned, ceil_div
from qnn.codegen.target import Isa
from qnn.codegen.target.strips import StripDots, StripStep
from qnn.dtypes import INT8, INT16, INT32, Array, DType, int_range
from qnn.ir import dims

#: The most filters whose sums wait in scratch memory, for each lane of the epilogue.
_CHUNK = 32
#: A strip of more than one pixel may gather this many bytes.
_MAX_GATHERED = 5 << 10
#: Roughly, the instructions around a strip's work.
_STRIP_OVERHEAD = 50


def weight_offset(w: Array, stored: DType) -> int | None:
    """What to take off every weight so that all fit the dtype, if anything does."""
    if w.dtype not in (INT8, INT16):
        return None
    low, high = int_range(stored)
    least, most = int_range(INT8) if w.dtype == INT8 else (int(w.min()), int(w.max()))
    return min(max(0, most - high), least - low) if most - least <= high - low else None


def _pack(w: Array, dots: StripDots, offset: int) -> Array:
    """Turn (..., *taps, run, filters) into (..., block, step, filter, depth)."""
    filters = w.shape[-1]
    w = (w.astype(INT16) - offset).astype(INT8).reshape(-1, dots.runs * dots.run, filters)
    w = np.pad(w, ((0, 0), (0, 1), (0, -filters % dots.filters)))[:, dots.order()]
    blocks = w.reshape(*w.shape[:2], -1, dots.filters).transpose(0, 2, 3, 1)
    whole, last = np.split(blocks, [dots.stored_terms - dots.last_depth], -1)
    steps = whole.reshape(*whole.shape[:3], dots.steps - 1, dots.depth).swapaxes(2, 3)
    parts = (dots.arrange(each).reshape(*blocks.shape[:2], -1) for each in (steps, last))
    return np.concatenate(list(parts), -1)


@attrs.frozen
class StripProduct(KernelPlan):
    dots: StripDots
    rows: Tiling[int]
    columns: Tiling[int]
    #: Over the filters, and the zeros that fill their last block.
    chunks: Tiling[int]
    x: View
    #: Shaped (*pixel axes, filter, term), though the filters of a block are interleaved.
    w: View
    #: What the stored weights lack. Each sum lacks that times the sum of its pixel's terms.
    offset: int
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        isa, copies = task.isa, Copies()
        if isa.strip_dots is None or (product := product_of(task, copies)) is None:
            return
        x, w = product.x, product.constant_weights()
        if w is None or x.dtype not in (INT8, INT16):
            return
        if (offset := weight_offset(w.array(), isa.strip_dots.weights)) is None:
            return
        *outer, height, width, filters, run = dims.static((*product.epilogue.shape, product.run))
        loops = map(dims.static, product.taps)
        taps = tuple((count, stride * x.dtype.itemsize) for count, stride in loops if count > 1)
        if product.step.total != INT32 or any(stride == 0 for _, stride in taps):
            return
        for (pixels, block), down in itertools.product(isa.strip_dots.tiles, (1, 2, 3, 4)):
            dots = isa.strip_dots(pixels, block, x.dtype, taps, run, x.may_overread)
            if pixels % down or down > height or pixels // down > width:
                continue
            if pixels > 1 and not dots.in_place and dots.gathered_bytes > _MAX_GATHERED:
                continue
            rows, columns = Tiling(height, down), Tiling(width, pixels // down)
            chunks = _chunks(filters, block, isa.lanes)
            strips = math.prod(outer) * rows.count * columns.count
            cycles = strips * _instructions(dots, chunks, product.epilogue, isa) / isa.ports
            shared = math.prod((*outer, height, width, filters)) * product.epilogue.cost
            tilings = (rows, columns, chunks)
            build = functools.partial(cls._calls, product, w, offset, dots, *tilings, cycles)
            yield Candidate(cycles - shared / isa.lanes / isa.ports, build, copies)

    @classmethod
    def _calls(
        cls,
        product: Product,
        w: View,
        offset: int,
        dots: StripDots,
        rows: Tiling[int],
        columns: Tiling[int],
        chunks: Tiling[int],
        cycles: float,
    ) -> list[Call]:
        shape = (*dims.static(w.shape[: product.axes]), chunks.length, dots.stored_terms)
        # Bands of one layer must name the same packing, so all that it does not depend on goes.
        source = w.split([size for size in w.shape[:-1] if size != 1] + [w.shape[-1]])
        taps = tuple((count, 1) for count, _ in dots.taps)
        alike = attrs.evolve(dots, taps=taps, may_overread=False, pixels=min(dots.pixels, 2))
        packed = product.over_pixels(Packing(_pack, source, (alike, offset)).view(shape, INT8))
        plan = cls(dots, rows, columns, chunks, product.x, packed, offset, product.epilogue)
        return [Call.of(plan, 2 * dims.product(product.epilogue.shape) * product.terms, cycles)]

    @property
    def algorithm(self) -> str:
        return f"strip {self.dots.x} {self.dots.pixels}x{self.dots.filters}"

    @property
    def scratch_estimate(self) -> int:
        return sum(self._scratch)

    @property
    def _scratch(self) -> tuple[int, int]:
        """The bytes for gathered terms, and for sums."""
        dots = self.dots
        return 0 if dots.in_place else dots.gathered_bytes, 4 * dots.pixels * self.chunks.tile

    def emit(self, frame: Frame) -> None:
        fn, dots, chunks, outer = frame.fn, self.dots, self.chunks, self.epilogue.shape[:-3]
        corners = itertools.product(range(self.rows.tile), range(self.columns.tile))
        places = [(*[0] * len(outer), row, column, 0) for row, column in corners]
        gathered, sums = map(frame.scratch, self._scratch)
        with frame.items([*outer, self.rows.count]) as item, fn.loop(self.columns.count) as column:
            pixel = [
                *item[:-1],
                self.rows.start(fn, item[-1]),
                self.columns.start(fn, column.index),
            ]
            x = frame.pointer(self.x, pixel)
            streams = [x.plus(Point(place, 1).distance(self.x)) for place in places]
            if not dots.in_place:
                streams = dots.gather(fn, streams, gathered)
            lacking = self._lacking(frame, streams, sums)
            with fn.loop(chunks.count) as chunk:
                first = chunks.start(fn, chunk.index)
                w = frame.pointer(self.w, [*pixel, first])
                _call_routine(frame, dots, chunks.tile, [sums, w, *streams])
                self._finish(frame, pixel, places, first, sums, lacking)

    def _lacking(self, frame: Frame, streams: Sequence[Pointer], sums: Pointer) -> list[Vec]:
        """For each pixel, what its sums lack, from one block of filters that are all ones."""
        if not self.offset:
            return []
        fn, dots = frame.fn, attrs.evolve(self.dots, filters=self.dots.narrowest)
        ones = _pack(np.ones((dots.runs * dots.run, dots.filters), INT8), dots, 0)
        _call_routine(frame, dots, dots.filters, [sums, frame.constant(ones), *streams])
        rows = (sums.plus(4 * pixel * dots.filters) for pixel in range(dots.pixels))
        totals = (fn.load_splat(row, INT32, frame.isa.register_lanes, fixed=False) for row in rows)
        return [fn.binary("mul", total, self.offset) for total in totals]

    def _finish(
        self,
        frame: Frame,
        pixel: Sequence[Index],
        places: Sequence[tuple[int, ...]],
        first: Index,
        sums: Pointer,
        lacking: Sequence[Vec],
    ) -> None:
        fn, chunks, (filters,) = frame.fn, self.chunks, dims.static(self.epilogue.shape[-1:])
        lanes = frame.isa.register_lanes
        vectors = Tiling(min(chunks.tile, filters), min(lanes, filters))
        with fn.loop(vectors.count) as vector:
            at = vectors.start(fn, vector.index)
            if chunks.count > 1 and chunks.length > filters:
                at = fn.at_most(at, fn.add(fn.times(first, -1), filters - vectors.tile))
            cursor = Cursor(frame, self.epilogue, [*pixel, fn.add(first, at)], lanes)
            for index, place in enumerate(places):
                row = fn.advance(sums, at, 4).plus(4 * index * chunks.tile)
                total = fn.load(row, INT32, lanes, fixed=False)
                total = fn.binary("add", total, lacking[index]) if lacking else total
                cursor.finish_from_zero([Point(place, vectors.tile)], [total])


def _chunks(filters: int, block: int, lanes: int) -> Tiling[int]:
    """The chunks that redo the fewest filters."""
    length, most = aligned(filters, block), _CHUNK * min(lanes, 2)
    if length <= most:
        return Tiling(length, length)
    unit = math.lcm(block, lanes)
    tilings = (Tiling(length, tile) for tile in range(aligned(most // 3, unit), most + 1, unit))
    return min(tilings, key=lambda each: each.count * (each.tile + 1))


def _instructions(dots: StripDots, chunks: Tiling[int], epilogue: Epilogue, isa: Isa) -> float:
    """Those of one strip."""
    (gathering, multiplying), filters = dots.instructions, chunks.count * chunks.tile
    block = dots.steps * multiplying + dots.pixels * ceil_div(dots.filters, 2) + 4
    finishing = (dots.pixels * epilogue.cost + 6) / isa.lanes
    work = filters * (block / dots.filters + finishing) + _STRIP_OVERHEAD
    return work if dots.in_place else work + dots.steps * gathering


def _call_routine(frame: Frame, dots: StripDots, filters: int, operands: Sequence[Pointer]) -> None:
    inner, fn = frame.isa.function(), frame.fn
    names = [f"%p{at}" for at in range(len(operands))]
    sums, w, *streams = map(Pointer, names)
    _write_sums(inner, dots, filters, sums, w, streams)
    body = inner.body()
    name = f"@sums.{hashlib.sha256(body.encode()).hexdigest()[:12]}"
    head = f"void {name}({', '.join(f'ptr {each}' for each in names)}) nounwind noinline"
    fn.declarations |= {*inner.declarations, f"define internal {head} {{\n{body}\n}}"}
    fn.do(f"call void {name}({', '.join(f'ptr {fn.address(each)}' for each in operands)})")


def _write_sums(
    fn: Function, dots: StripDots, filters: int, sums: Pointer, w: Pointer, xs: Sequence[Pointer]
) -> None:
    """The routine, which leaves a row of `filters` sums for each pixel."""
    weight_bytes, span = dots.filters * dots.depth, dots.span
    distances = [step * dots.step_bytes for step in range(dots.steps)]
    steps_back = dots.in_place and dots.run % dots.depth > 0
    ragged = steps_back or dots.last_depth < dots.depth
    if steps_back:
        distances[-1] = (dots.run - dots.depth) * dots.x.itemsize
    # The first step starts the sums and a ragged one is unlike the rest, so neither is in the loop.
    trips = max(dots.steps - 1 - ragged, 0) // span
    head = dots.steps - ragged - trips * span
    # The step at which the loop's pointers point. With an earlier one, a load can move them too.
    origin = head if dots.cramped else 0

    def take(
        steps: range, totals: Sequence[Vec | None], weights: Pointer, streams: Sequence[Pointer]
    ) -> list[Vec]:
        for step in steps:
            places = [stream.plus(distances[step]) for stream in streams]
            at, last = weights.plus(step * weight_bytes), step == dots.steps - 1
            totals = dots.multiply(fn, totals, StripStep(places, at, held[step], last))
        return [total for total in totals if total is not None]

    def moved(steps: int, pointers: Sequence[Pointer]) -> list[Pointer]:
        w, *streams = pointers
        return [w.plus(steps * weight_bytes), *(x.plus(steps * dots.step_bytes) for x in streams)]

    held = [
        dots.hold(fn, [x.plus(distance) for x in xs], step == dots.steps - 1)
        for step, distance in enumerate(distances)
    ]
    at_end = None
    if trips > 1 and not dots.spares_counter:
        at_end = remembered(fn, xs[0].plus((origin + trips * span) * dots.step_bytes))
    # The streams of x are carried only if the inner loop moves them.
    with walk(fn, filters // dots.filters, [sums, w, *(xs if trips > 1 else ())]) as block:
        row, w, *carried = block.pointers
        streams = carried or xs
        totals = take(range(head or 1), [None] * (dots.pixels * dots.filters), w, streams)
        if trips:
            with walk(fn, trips, moved(origin, [w, *streams]), totals) as trip:
                w, *streams = moved(-origin, trip.pointers)
                trip.values = take(range(head, head + span), trip.values, w, streams)
                trip.pointers = moved(span, trip.pointers)
                trip.done = at_end(trip.pointers[1]) if at_end else None
            totals, (w, *streams) = trip.values, moved(-origin - trips * span, trip.pointers)
        totals = take(range(max(dots.steps - ragged, 1), dots.steps), totals, w, streams)
        for at, total in enumerate(totals):
            pixel, filter_ = divmod(at, dots.filters)
            fn.store(row.plus(4 * (pixel * filters + filter_)), total)
        following = row.plus(4 * dots.filters), w.plus(dots.filters * dots.stored_terms)
        block.pointers = [*following, *streams[: len(carried)]]
    fn.do("ret void")

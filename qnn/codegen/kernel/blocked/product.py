"""The blocked product. Every output is summed in one order, whatever the tile.

Few rows wait for memory: each reads its weights straight from several distant panels, which one
core fetches faster than one. Many rows wait for arithmetic: a few panels are unpacked into scratch
memory once, and tiles of rows run over them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import attrs

from qnn.codegen.emit.access import Point
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, tilings
from qnn.codegen.kernel.blocked.activations import QuantizeBlocks, Record
from qnn.codegen.kernel.blocked.layout import Layout
from qnn.codegen.kernel.blocked.unpacking import Place, Stretch, each_stretch
from qnn.codegen.llvm.text import Index, Pointer, Vec, splat
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View, ceil_div, merge_axes
from qnn.codegen.target import DotStep, Isa
from qnn.codegen.target.steps import ChainStep
from qnn.dtypes import FLOAT32, INT16, INT32, UINT8, DType
from qnn.ir import Size, dims
from qnn.op import prim
from qnn.op.support.blocks import RUN

_STREAMS = 4
#: The rows that run over panels which were unpacked once.
_PASS = 128
_LINE = 64
#: What one core reads from memory in a cycle.
_BYTES_PER_CYCLE = 6


class Term(NamedTuple):
    """A vector that a product takes from a stretch of a panel."""

    kind: Literal["weights", "scale", "offset"]
    position: int


Panel = Callable[[Term], Vec]


def _tile(isa: Isa, record: Record | None) -> tuple[int, int]:
    """Rows by panels. Each pair takes a register for its integer sum, and one for its total."""
    if isa.target.registers >= 32:
        return 4, 3
    # Measured on Zen 3: with offsets to load, a fourth row gains more than its spills cost.
    return (3, 2) if record and not record.has_sums else (4, 2)


@attrs.frozen
class BlockedProduct(KernelPlan):
    takes_open_sizes = True

    layout: Layout
    step: DotStep
    #: None if x stays float.
    record: Record | None
    rows: Tiling[Size]
    #: How many panels a tile takes.
    together: int
    #: Each row's first byte or float, in the epilogue's shape.
    x: View
    w: View
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        op, isa, epilogue = task.op, task.isa, task.epilogue
        if not isinstance(op, prim.BlockedMatMul) or epilogue is None:
            return
        (x,), (layout, step) = task.operands, Layout.of(op.weights, isa)
        record = Record.of(layout, step, op.x_block, x.dtype) if op.x_block else None
        *outer, width = x.shape
        count, first, copies = dims.product(outer), [], []
        if record:
            records = View.dense((*outer, width // record.length, record.size), UINT8)
            plan = QuantizeBlocks(record, x, records)
            first, x = (
                [Call.of(plan, count * width, typical(count * width) * 4 / isa.lanes)],
                records,
            )
        elif not x.has_dense_rows:
            copies = [(x, x := View.dense(x.shape, FLOAT32))]
        x = x.restride(epilogue.shape, (*x.strides[: len(outer)], 0))
        views = merge_axes([x, *epilogue.views], len(outer))
        x, *views = (
            view.split((1, *view.shape)) if len(view.shape) == 1 else view for view in views
        )
        w, calls, small = layout.view(op.weights), [], isa.target.registers < 16 or isa.target.small
        products = count * layout.filters * layout.columns
        rate = isa.lanes * (step.depth * isa.ports / step.cost if record else 1)
        cycles = max(typical(products) / rate, typical(w.buffer.size) / _BYTES_PER_CYCLE)
        tall, wide = _tile(isa, record)
        for rows, when in tilings(x.shape[-2], 1 if small else tall):
            most = 1 if small else _STREAMS if rows.tile == 1 else wide
            together = min(most, layout.panels.count)
            product = cls(layout, step, record, rows, together, x, w, epilogue.over(views))
            calls.append(Call.of(product, 2 * products, cycles, when))
        yield Candidate(cycles, lambda: [*first, *calls], copies)

    @property
    def algorithm(self) -> str:
        tile = f"{self.rows.tile}x{self.together * self.layout.panels.tile}"
        x = self.record.dtype if self.record else FLOAT32
        return f"blocked {self.layout.encoding} by {x} {tile}"

    @property
    def _length(self) -> int:
        return self.record.length if self.record else RUN

    def emit(self, frame: Frame) -> None:
        (self._streaming if self.rows.tile == 1 else self._staged)(frame)

    def _streaming(self, frame: Frame) -> None:
        fn, layout, count = frame.fn, self.layout, self.layout.panels.count
        apart = ceil_div(count, self.together)
        with frame.items([apart, *self.x.shape[:-1]]) as (first, *row):
            panels = [
                fn.at_most(fn.add(first, at * apart), count - 1) for at in range(self.together)
            ]
            pointers, x = (
                [frame.pointer(self.w, [each]) for each in panels],
                frame.pointer(self.x, row),
            )

            def body(place: Place, totals: list[Vec]) -> list[Vec]:
                stretches = [Stretch(frame, layout, pointer, place) for pointer in pointers]
                for stretch in stretches if not frame.isa.target.small else ():
                    stretch.prefetch()
                return self._add(
                    frame, x, place.index, list(map(self._unpacked, stretches)), totals
                )

            totals = each_stretch(fn, layout, self._length, self._zeros(), body)
            self._finish(frame, row, panels, totals)

    def _staged(self, frame: Frame) -> None:
        fn, layout, together = frame.fn, self.layout, self.together
        groups, stretches = Tiling(layout.panels.count, together), layout.columns // self._length
        slots, size = self._slots()
        scratch = frame.scratch(stretches * together * size)
        tiles = ceil_div(_PASS, self.rows.tile)
        sizes = [*self.x.shape[:-2], ceil_div(self.rows.count, tiles), groups.count]
        with frame.items(sizes) as (*outer, pass_, group):
            first = groups.start(fn, group)
            w = frame.pointer(self.w, [first])
            with fn.loop(together) as panel:

                def unpack(place: Place, nothing: list[Vec]) -> list[Vec]:
                    source = fn.advance(w, panel.index, layout.panel_bytes)
                    get = self._unpacked(Stretch(frame, layout, source, place))
                    into = fn.advance(scratch, place.index, together * size)
                    for term, (offset, *_) in slots.items():
                        fn.store(fn.advance(into, panel.index, size).plus(offset), get(term))
                    return nothing

                each_stretch(fn, layout, self._length, [], unpack)

            def staged(base: Pointer) -> Panel:
                return lambda term: fn.load(base.plus(slots[term][0]), *slots[term][1:], False)

            begin = fn.times(pass_, tiles)
            with fn.loop(fn.at_most(fn.add(begin, tiles), self.rows.count), start=begin) as tile:
                row = [*outer, self.rows.start(fn, tile.index)]
                x = frame.pointer(self.x, row)
                # The first tiles fetch the next panels, a line in each stretch.
                shares = ceil_div(together * layout.panel_bytes, stretches * _LINE)
                share = fn.at_most(fn.subtract(tile.index, begin), shares - 1)
                ahead = fn.advance(w.plus(together * layout.panel_bytes), share, stretches * _LINE)
                with fn.loop(stretches, self._zeros()) as loop:
                    fn.prefetch(fn.advance(ahead, loop.index, _LINE))
                    base = fn.advance(scratch, loop.index, together * size)
                    panels = [staged(base.plus(at * size)) for at in range(together)]
                    loop.values = self._add(frame, x, loop.index, panels, loop.values)
                self._finish(frame, row, [fn.add(first, at) for at in range(together)], loop.values)

    def _zeros(self) -> list[Vec]:
        return [splat(0, FLOAT32, self.layout.lanes)] * (self.together * self.rows.tile)

    def _finish(
        self, frame: Frame, row: list[Index], panels: Sequence[Index], totals: list[Vec]
    ) -> None:
        tile, filters = self.rows.tile, self.layout.panels
        points = [Point((*[0] * (len(row) - 1), at, 0), filters.tile) for at in range(tile)]
        for at, panel in enumerate(panels):
            cursor = Cursor(frame, self.epilogue, [*row, filters.start(frame.fn, panel)])
            cursor.finish_from_zero(points, totals[at * tile : (at + 1) * tile])

    def _slots(self) -> tuple[dict[Term, tuple[int, DType, int]], int]:
        """The offset, dtype and lanes of each term of an unpacked stretch, and its bytes."""
        record, lanes, depth = self.record, self.layout.lanes, self.step.depth
        if record is None:
            types = {Term("weights", at): (FLOAT32, lanes) for at in range(RUN)}
        else:
            steps = range(0, record.length, depth)
            types = {Term("weights", at): (self.step.x, lanes * depth) for at in steps}
            for at in range(0, record.length, record.group):
                types[Term("scale", at)] = (FLOAT32, lanes)
                if record.has_sums:
                    types[Term("offset", at)] = (FLOAT32, lanes)
        slots, size = {}, 0
        for term, (dtype, count) in types.items():
            slots[term] = (size, dtype, count)
            size += dtype.itemsize * count
        return slots, size

    def _unpacked(self, stretch: Stretch) -> Panel:
        def get(term: Term) -> Vec:
            kind, position = term
            if kind != "weights":
                return (
                    stretch.offset(position) if kind == "offset" else stretch.factor(kind, position)
                )
            if self.record is None:
                return stretch.real(position)
            return stretch.fn.resize(stretch.integers(position), self.step.x)

        return get

    def _add(
        self, frame: Frame, x: Pointer, index: Index, panels: list[Panel], totals: list[Vec]
    ) -> list[Vec]:
        """Add one stretch to the totals, which are ordered panel by panel."""
        fn, record, lanes = frame.fn, self.record, self.layout.lanes
        x = fn.advance(x, index, record.size if record else RUN * 4)
        stride = self.x.strides[-2] * self.x.dtype.itemsize
        rows, totals = [x.plus(at * stride) for at in range(self.rows.tile)], list(totals)

        def floats(offset: int) -> list[Vec]:
            return [fn.load_splat(row.plus(offset), FLOAT32, lanes) for row in rows]

        if record is None:
            for at in range(RUN):
                weights = [panel(Term("weights", at)) for panel in panels]
                terms = [fn.binary("fmul", w, each) for w in weights for each in floats(4 * at)]
                totals = [fn.binary("fadd", *pair) for pair in zip(totals, terms, strict=True)]
            return totals
        for at in range(0, record.length, record.group):
            sums = self._sums(frame, rows, panels, at)
            for p, panel in enumerate(panels):
                scale = panel(Term("scale", at))
                for slot, x_scale in enumerate(floats(record.scale_at(at)), p * len(rows)):
                    real = fn.convert("sitofp", sums[slot], FLOAT32)
                    both = fn.binary("fmul", scale, x_scale)
                    totals[slot] = frame.isa.fma(fn, real, both, totals[slot])
                if record.has_sums:
                    offset = panel(Term("offset", at))
                    for slot, x_sum in enumerate(floats(record.sum_at(at)), p * len(rows)):
                        totals[slot] = frame.isa.fma(fn, offset, x_sum, totals[slot])
        return totals

    def _sums(
        self, frame: Frame, rows: list[Pointer], panels: list[Panel], first: int
    ) -> list[Vec]:
        """The exact sums of one group. The weights take x's role, which may be the unsigned one."""
        fn, step, record, lanes = frame.fn, self.step, self.record, self.layout.lanes
        assert record is not None
        sums = [splat(0, INT32, lanes)] * (len(panels) * len(rows))
        for chain in range(first, first + record.group, record.chain):
            starts = sums[:]
            if record.centre:
                at = record.start_at(chain)
                starts = [fn.load_splat(row.plus(at), INT32, lanes) for row in rows] * len(panels)
            elif record.halved:
                starts = [splat(0, INT32, lanes)] * len(sums)
            running = [fn.bitcast(each, INT16) for each in starts] if record.halved else starts
            for position in range(chain, chain + record.chain, step.depth):
                weights = [panel(Term("weights", position)) for panel in panels]
                for r, row in enumerate(rows):
                    place = row.plus(position * record.dtype.itemsize)
                    word = fn.bitcast(fn.load_splat(place, step.word_dtype, lanes), step.w)
                    for slot, w in zip(range(r, len(sums), len(rows)), weights, strict=True):
                        if isinstance(step, ChainStep):
                            total = fn.binary("add", running[slot], step.halves(fn, w, word))
                        else:
                            total = step.emit(fn, running[slot], w, word)
                        running[slot] = frame.isa.pinned(fn, total)
            if isinstance(step, ChainStep):
                running = [step.flush(fn, *pair) for pair in zip(sums, running, strict=True)]
            sums = running
        return sums

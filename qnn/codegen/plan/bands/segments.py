"""The ways to run each stretch of a model's steps, with estimates of their memory and time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import attrs

from qnn.codegen.plan.bands.chain import Chain, Line, Timetable
from qnn.codegen.plan.bands.loop import Step, steps_of
from qnn.codegen.plan.bands.rows import RowTask
from qnn.codegen.plan.memory import Leads
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.views import Buffer, Space, aligned
from qnn.ir import dims
from qnn.op import prim

#: A chain's bands have at most one of these numbers of rows.
_BAND_ROWS = (1, 2, 4, 8)
_MAX_STAGES = 24
#: How many more results in a row may each start below the last.
_DRIFTS = 3
_CALL_CYCLES = 100
#: To load and store one vector of a slide, in its loop.
_SLIDE_CYCLES = 3
#: Stands for the flash that a line buffer's copies and fills take.
_LINE_CYCLES = 2000


@attrs.frozen(eq=False)
class Segment:
    """The steps from `start` to `stop`: one as it is, or a chain."""

    start: int
    stop: int
    #: Of the arena, while it runs.
    size: int
    #: What it takes longer than its steps as they are.
    cycles: float = 0
    chain: Chain | None = None
    #: What a run of such segments takes besides, if each result starts below its source.
    drift: int = 0


def _buffers(step: Step) -> set[Buffer]:
    if not isinstance(step, Task):
        tested = [step.condition.buffer.root] if step.condition else []
        inner = (_buffers(each) for block in step.blocks for each in block)
        return {*step.lasting, *tested}.union(*inner)
    own = (*step.epilogue.views, *step.epilogue.extras) if step.epilogue else ()
    # A pad names the tensor that it surrounds, but does not read it.
    operands = step.operands[1:] if _is_border(step) else step.operands
    return {view.buffer.root for view in (*operands, *step.results, *own)}


def _is_border(step: Step) -> bool:
    return isinstance(step, Task) and isinstance(step.op, prim.Pad)


def _size(buffer: Buffer) -> int:
    return aligned(dims.static([buffer.size])[0])


class Segments:
    """`first` and `last` are the buffers that hold something before and after all steps."""

    def __init__(
        self,
        steps: Sequence[Step],
        first: Sequence[Buffer],
        last: Sequence[Buffer],
        cycles_of: Callable[[Task], float],
    ) -> None:
        self._steps, self._cycles_of = steps, functools.cache(cycles_of)
        self._rows = [RowTask.of(step) if isinstance(step, Task) else None for step in steps]
        self._band_cycles = functools.cache(self._extra_cycles)
        self._uses: dict[Buffer, list[int]] = defaultdict(list)
        for at, used in enumerate([first, *map(_buffers, steps), last], -1):
            for buffer in used:
                self._uses[buffer].append(at)
        self._borders: dict[Buffer, list[Task]] = defaultdict(list)
        for step in steps:
            if isinstance(step, Task) and _is_border(step):
                self._borders[step.results[0].buffer].append(step)
        self._fills = {x.operands[1].buffer for each in self._borders.values() for x in each}
        self._live: list[set[Buffer]] = [set() for _ in steps]
        for buffer, uses in self._uses.items():
            # What only one loop or branch uses is not all live at once.
            inside = len(uses) == 1 and 0 <= uses[0] < len(steps)
            if buffer.space is Space.ARENA and (not inside or isinstance(steps[uses[0]], Task)):
                for live in self._live[max(uses[0], 0) : uses[-1] + 1]:
                    live.add(buffer)
        self.plain = [
            Segment(at, at + 1, sum(map(_size, live))) for at, live in enumerate(self._live)
        ]

    @functools.cached_property
    def all(self) -> list[Segment]:
        """In the order of their starts."""
        found = []
        for plain in self.plain:
            found.append(plain)
            for most in _BAND_ROWS if self._rows[plain.start] else ():
                found += self._chains(plain.start, most)
        return found

    def peak_without_borders(self) -> int:
        """What an interpreter needs, which runs layer by layer and stores no padding."""

        def inside(buffer: Buffer) -> int:
            views = (task.operands[0] for task in self._borders.get(buffer, ()))
            sizes = dims.static(dims.product(x.shape) * x.dtype.itemsize for x in views)
            return min(_size(buffer), aligned(sum(sizes))) if sizes else _size(buffer)

        return max((sum(map(inside, live)) for live in self._live), default=0)

    def steps(self, segment: Segment) -> list[Step]:
        steps = list(self._steps[segment.start : segment.stop])
        borders = [step for step in steps if isinstance(step, Task) and _is_border(step)]
        return steps_of(segment.chain, borders) if segment.chain else steps

    def _extra_cycles(self, rows: RowTask, band: int) -> float:
        count, each = rows.height // band, self._cycles_of(rows.band(band, lambda view, _: view))
        return max(count * each - self._cycles_of(rows.task), 0) + count * _CALL_CYCLES

    def _chains(self, start: int, most: int) -> Iterator[Segment]:
        table, cycles, live = Timetable(), 0.0, set[Buffer]()
        lines: dict[Buffer, Line] = {}
        for at in range(start, len(self._steps)):
            step, rows = self._steps[at], self._rows[at]
            if rows:
                band = max(size for size in range(1, most + 1) if rows.height % size == 0)
                if len(table.stages) == _MAX_STAGES or not table.add(rows, band):
                    return
                cycles += self._band_cycles(rows, band)
            elif not _is_border(step) or not self._fills.isdisjoint(table.writers):
                return
            live |= self._live[at]
            for buffer in [each for each in table.readers if self._uses[each][-1] == at]:
                if line := self._line(table, buffer, start):
                    lines[buffer] = line
                    moved = line.kept * line.pitch / line.writer.rows.task.isa.target.vector_bytes
                    cycles += line.slides * (moved * _SLIDE_CYCLES + _CALL_CYCLES) + _LINE_CYCLES
            leads = self._leads(table, start, at)
            overlaps = ((min(_size(y) - aligned(n), _size(x)), n) for (y, x), n in leads.items())
            saved, lead = max([(0, 0), *overlaps])
            size = sum(aligned(lines[each].size) if each in lines else _size(each) for each in live)
            chain = Chain(tuple(table.stages), dict(lines), leads)
            yield Segment(start, at + 1, size - saved, cycles, chain, min(saved, lead * _DRIFTS))

    def _line(self, table: Timetable, buffer: Buffer, start: int) -> Line | None:
        """For a buffer that has had its last use, unless it is better stored whole."""
        writers, borders = table.writers.get(buffer, ()), self._borders.get(buffer, ())
        if len(writers) != 1 or len(borders) > 1 or self._uses[buffer][0] < start:
            return None
        line = Line.of(writers[0], table.readers[buffer])
        is_filled = bool(borders) or line.bands == line.writer.count
        return line if is_filled and line.size < _size(buffer) else None

    def _leads(self, table: Timetable, start: int, last: int) -> Leads:
        """The chain's results may overwrite the sources that nothing reads after it."""
        sources = [
            buffer
            for buffer in table.readers
            if self._uses[buffer][-1] <= last
            and not (buffer in table.writers or buffer in self._fills)
        ]
        results = [
            buffer
            for buffer in table.writers
            if buffer not in table.readers and self._uses[buffer][0] >= start
        ]
        return {
            (result, source): table.lead(result, source)
            for result in results
            for source in sources
            if result.space is source.space is Space.ARENA
        }

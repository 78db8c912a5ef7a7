"""Turns a chain into one loop over ordinary tasks, whose views move from band to band."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from qnn.codegen.plan.bands.chain import Chain, Line, Stage
from qnn.codegen.plan.task import Control, Every, Repeat, Task, copy_tasks
from qnn.codegen.plan.views import Beat, Buffer, Counter, Space, View
from qnn.dtypes import UINT8, UINT32, DType

Step = Task | Control[Task]


def steps_of(chain: Chain, borders: Sequence[Task]) -> list[Step]:
    """`borders` are the pads that were scheduled among the chain's tasks."""
    return _Loop(chain, borders).steps()


def _moving(buffer: Buffer, counter: Counter, stride: int) -> Buffer:
    return Buffer(buffer.space, 0, parent=buffer, counter=counter, stride=stride)


def _flat(buffer: Buffer, first: int, size: int, dtype: DType) -> View:
    return View(buffer, dtype, (size // dtype.itemsize,), (1,), first // dtype.itemsize)


def _repeated(count: int, body: Callable[[Counter], list[Task]]) -> Repeat[Task]:
    counter = Counter(count, False)
    return Repeat(counter, blocks=([*body(counter)],))


class _Loop:
    def __init__(self, chain: Chain, borders: Sequence[Task]) -> None:
        self._chain, self._borders = chain, borders
        self._fills = {task.results[0].buffer: task.operands[1] for task in borders}
        self._stores = {each: Buffer(Space.ARENA, line.size) for each, line in chain.lines.items()}
        #: Ticks at which nothing happens are left out.
        self._unit = math.gcd(*(tick for x in chain.stages for tick in (x.start, x.period)))
        ends = [stage.tick(stage.count - 1) for stage in chain.stages]
        ends += [line.writer.tick(line.bands - 1) for line in chain.lines.values()]
        self._clock = Counter(max(ends) // self._unit + 1, False)

    def steps(self) -> list[Step]:
        chain = self._chain
        read = dict.fromkeys(each.buffer for stage in chain.stages for each in stage.rows.reads)
        written = [stage.rows.write.buffer for stage in chain.stages]
        fills = [fill.buffer for each, fill in self._fills.items() if each in chain.lines]
        lasting = [self._stores.get(each, each) for each in (*read, *written, *fills)]
        before: list[Step] = []
        after: list[Step] = []
        for task in self._borders:
            buffer = task.results[0].buffer
            if line := chain.lines.get(buffer):
                # Slides move whole rows, so the borders at the sides are filled only this once.
                before.append(self._fill(line, self._stores[buffer], 0, line.kept + line.shift))
            else:
                (after if buffer in written and buffer not in read else before).append(task)
        body = [step for stage in chain.stages for step in self._turn(stage)]
        return [*before, Repeat(self._clock, blocks=(body,), lasting=lasting), *after]

    def _beat(self, stage: Stage, first: int, count: int, bands: int = 1) -> Beat:
        """Counts every so many of a stage's bands."""
        start, period = stage.tick(first) // self._unit, bands * stage.period // self._unit
        return Beat(count, False, self._clock, start, period)

    def _turn(self, stage: Stage) -> Iterator[Step]:
        write = stage.rows.write
        line = self._chain.lines.get(write.buffer)
        if line and line.slides:
            beat = self._beat(stage, line.phase, line.slides, line.fresh)
            yield Every(beat, blocks=([self._slide(line)],))
        beat = self._beat(stage, 0, stage.count)
        task = stage.rows.band(stage.band, functools.partial(self._moved, beat, stage.band))
        yield Every(beat, blocks=([task],))
        if line and line.bands > stage.count:
            beat = self._beat(stage, stage.count, line.bands - stage.count)
            tensor, origin = self._tensor(write.buffer)
            bottom = origin + (write.first // line.pitch + stage.rows.height) * line.pitch
            rows = _moving(tensor, beat, stage.band * line.pitch)
            yield Every(beat, blocks=([self._fill(line, rows, bottom, stage.band)],))

    def _tensor(self, buffer: Buffer) -> tuple[Buffer, int]:
        """Where the whole tensor would start, for the rows that are kept to lie where they do."""
        if (line := self._chain.lines.get(buffer)) is None:
            return buffer, 0
        writer, first = line.writer, line.phase - line.fresh
        slides = self._beat(writer, first, line.bands, line.fresh)
        top = writer.rows.write.first // line.pitch + first * writer.band - line.kept
        return _moving(self._stores[buffer], slides, -line.shift * line.pitch), -top * line.pitch

    def _moved(self, beat: Beat, rows: int, view: View, step: int) -> View:
        tensor, origin = self._tensor(view.buffer)
        offset = view.offset + origin // view.dtype.itemsize
        return attrs.evolve(view, buffer=_moving(tensor, beat, rows * step), offset=offset)

    def _fill(self, line: Line, buffer: Buffer, first: int, rows: int) -> Step:
        task, fill = line.writer.rows.task, self._fills[line.writer.rows.write.buffer]

        def one_row(counter: Counter) -> list[Task]:
            row = _flat(_moving(buffer, counter, line.pitch), first, line.pitch, fill.dtype)
            return copy_tasks(task.name, task.isa, fill.broadcast(row.shape), row)

        return _repeated(rows, one_row)

    def _slide(self, line: Line) -> Step:
        """In pieces, since a kernel may not write over its own input."""
        task, store = line.writer.rows.task, self._stores[line.writer.rows.write.buffer]
        rows = line.kept if line.kept <= line.shift else math.gcd(line.kept, line.shift)
        size, dtype = rows * line.pitch, UINT8 if line.pitch % UINT32.itemsize else UINT32

        def piece(counter: Counter) -> list[Task]:
            moving = _moving(store, counter, size)
            source = _flat(moving, line.shift * line.pitch, size, dtype)
            return copy_tasks(task.name, task.isa, source, _flat(moving, 0, size, dtype))

        return _repeated(line.kept // rows, piece)

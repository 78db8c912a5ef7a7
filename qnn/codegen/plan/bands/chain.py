"""When each task of a chain computes each band, and so how many rows must be kept.

A chain is one loop of ticks. Each stage computes a band at regular ticks, as soon as the rows that
it reads are there. Within a tick the stages take their turns in order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import attrs

from qnn.codegen.plan.bands.rows import Access, RowTask
from qnn.codegen.plan.memory import Leads
from qnn.codegen.plan.views import Buffer, ceil_div


@attrs.frozen(eq=False)
class Stage:
    rows: RowTask
    order: int
    #: Rows in a band, which divide the height.
    band: int
    #: Ticks for each row, and the tick of the first band.
    pace: int
    start: int

    @property
    def period(self) -> int:
        return self.band * self.pace

    @property
    def count(self) -> int:
        return self.rows.height // self.band

    def tick(self, band: int) -> int:
        return self.start + band * self.period

    def band_with(self, end: int) -> int:
        """The band that writes the row in which a range of the result's bytes ends."""
        write = self.rows.write
        return ((end - 1) // write.step - write.first // write.step) // self.band

    def next_band(self, writer: Stage, band: int) -> int:
        """The first band that is not done when `writer` begins one of its own."""
        return ceil_div(writer.tick(band) + (self.order < writer.order) - self.start, self.period)


Reader = tuple[Stage, Access]


class Line(NamedTuple):
    """A line buffer: the rows of a tensor that are still needed.

    `fresh` bands are written below `kept` older rows. Then the last `kept` rows slide to the top,
    which first happens before band number `phase`.
    """

    kept: int
    phase: int
    fresh: int
    writer: Stage
    #: With those of the bottom border.
    bands: int
    #: The tick of the last read.
    end: int

    @staticmethod
    def of(writer: Stage, readers: Sequence[Reader]) -> Line:
        pitch = writer.rows.write.step
        top = writer.rows.write.first // pitch
        fresh = ceil_div(max(stage.period for stage, _ in readers), writer.period)

        def behind(band: int, stage: Stage, read: Access) -> int:
            oldest = read.first + stage.next_band(writer, band) * stage.band * read.step
            return top + band * writer.band - oldest // pitch

        def kept(phase: int) -> int:
            # The pattern repeats when a slide and a reader's band are in step again.
            return max(
                behind(phase + turn * fresh, stage, read)
                for stage, read in readers
                for turn in range(stage.period // math.gcd(stage.period, fresh * writer.period))
            )

        rows, phase = min((max(kept(phase), 0), phase) for phase in range(fresh))
        last = max(writer.band_with(read.end(stage.rows.height - 1)) for stage, read in readers)
        end = max(stage.tick(stage.count - 1) for stage, _ in readers)
        return Line(rows, phase, fresh, writer, max(last + 1, writer.count), end)

    @property
    def pitch(self) -> int:
        return self.writer.rows.write.step

    @property
    def shift(self) -> int:
        """The rows by which a slide moves."""
        return self.fresh * self.writer.band

    @property
    def size(self) -> int:
        return (self.kept + self.shift) * self.pitch

    @property
    def slides(self) -> int:
        ticks = self.end + 1 - self.writer.tick(self.phase)
        return ceil_div(ticks, self.fresh * self.writer.period) if self.kept else 0


@attrs.define
class Timetable:
    """The stages of a chain, as it grows."""

    stages: list[Stage] = attrs.Factory(list)
    writers: dict[Buffer, list[Stage]] = attrs.Factory(dict)
    readers: dict[Buffer, list[Reader]] = attrs.Factory(dict)

    def add(self, rows: RowTask, band: int) -> bool:
        """Add a last stage, unless it cannot keep in step with the others."""
        inner = [(w, read) for read in rows.reads for w in self.writers.get(read.buffer, ())]
        if rows.write.buffer in self.readers or any(
            not read.step or read.step % writer.rows.write.step for writer, read in inner
        ):
            return False
        paces = {Fraction(w.pace * read.step, w.rows.write.step) for w, read in inner} or {
            Fraction(stage.pace * read.step, other.step)
            for read in rows.reads
            for stage, other in self.readers.get(read.buffer, ())
            if read.step and other.step
        }
        if len(paces) != bool(self.stages) or (pace := min(paces, default=1)).denominator != 1:
            return False
        ready = (
            max(
                writer.start,
                writer.tick(writer.band_with(read.end((at + 1) * band - 1)))
                - at * band * int(pace),
            )
            for writer, read in inner
            for at in range(writer.band)
        )
        stage = Stage(rows, len(self.stages), band, int(pace), max(ready, default=0))
        self.stages.append(stage)
        self.writers.setdefault(rows.write.buffer, []).append(stage)
        for read in rows.reads:
            self.readers.setdefault(read.buffer, []).append((stage, read))
        return True

    def lead(self, result: Buffer, source: Buffer) -> int:
        """How far before `source` a result must start, to overwrite only rows that are done."""
        lead = 0
        for writer in self.writers[result]:
            for band in range(writer.count):
                end = writer.rows.write.end((band + 1) * writer.band - 1)
                for stage, read in self.readers[source]:
                    if (pending := max(stage.next_band(writer, band), 0)) < stage.count:
                        lead = max(lead, end - read.first - pending * stage.band * read.step)
        return lead


@attrs.frozen(eq=False)
class Chain:
    stages: tuple[Stage, ...]
    #: For the buffers that nothing outside the chain uses.
    lines: Mapping[Buffer, Line]
    leads: Leads

"""The sums of a few pixels, on a microcontroller, which keeps them in scalar registers.

A strip's terms are first gathered into scratch memory, unless they can be read where they lie. Each
block of filters then runs over them in steps, with its weights in one stream of bytes.
"""

from __future__ import annotations

import abc
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar, NamedTuple

import attrs

from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.dtypes import INT8, INT32, Array, DType


class StripStep(NamedTuple):
    """Where one step reads."""

    streams: Sequence[Pointer]
    w: Pointer
    #: What `StripDots.hold` gave for it.
    held: Sequence[Vec] | None
    last: bool


@attrs.frozen
class StripDots(abc.ABC):
    """One layer's tile. Terms are numbered tap by tap, and sums pixel by pixel."""

    #: The pixels and filters whose sums fit the registers together.
    tiles: ClassVar[tuple[tuple[int, int], ...]]
    #: What `multiply` takes each byte of the weights for.
    weights: ClassVar[DType] = INT8
    #: The fewest filters in a block.
    narrowest: ClassVar[int] = 1
    #: The registers that a depthwise strip has for its sums and weights.
    depthwise_registers: ClassVar[int] = 7
    #: Whether loads have a short reach, and must each be used at once or else be spilled.
    cramped: ClassVar[bool] = False

    pixels: int
    filters: int
    x: DType
    #: The count of each loop around a run of x, and its stride in bytes.
    taps: tuple[tuple[int, int], ...]
    run: int
    may_overread: bool

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.taps)

    @property
    def steps(self) -> int:
        return -(-self.runs * self.run // self.depth)

    @property
    @abc.abstractmethod
    def depth(self) -> int:
        """The terms in a step."""

    @property
    @abc.abstractmethod
    def span(self) -> int:
        """The steps in one trip of the inner loop."""

    @property
    def last_depth(self) -> int:
        """The weights stored for each filter's last step. Only zeros may be left out."""
        return self.depth

    @property
    def stored_terms(self) -> int:
        return (self.steps - 1) * self.depth + self.last_depth

    @property
    def in_place(self) -> bool:
        """Whether x is read where it lies. A ragged last step then steps back."""
        return self.runs == 1 and self.run >= self.depth

    @property
    @abc.abstractmethod
    def gathered_bytes(self) -> int:
        """The scratch memory that `gather` takes."""

    @property
    def step_bytes(self) -> int:
        """How far a step moves each stream of x."""
        return self.depth * self.x.itemsize

    @property
    def spares_counter(self) -> bool:
        """Whether the tile leaves a register to count the inner loop's trips."""
        return True

    @property
    @abc.abstractmethod
    def instructions(self) -> tuple[float, float]:
        """For each step: to gather the strip's terms, and to multiply them by one block."""

    @abc.abstractmethod
    def gather(self, fn: Function, pixels: Sequence[Pointer], scratch: Pointer) -> list[Pointer]:
        """Copy the terms that start at each pixel, and return the streams that `multiply` reads."""

    def order(self) -> list[int]:
        """The term of each stored weight. -1 is a place whose weight must be zero."""
        terms = self.runs * self.run
        spare = [-1] * (self.stored_terms - terms)
        cut = terms - terms % self.depth if self.in_place else terms
        return [*range(cut), *spare, *range(cut, terms)]

    def arrange(self, w: Array) -> Array:
        """Turn weights of the shape (..., filter, depth) into the order that a step reads."""
        return w

    def hold(self, fn: Function, streams: Sequence[Pointer], last: bool) -> list[Vec] | None:
        """A step's x, if it stays in registers throughout the loop over filters."""
        return None

    @abc.abstractmethod
    def multiply(self, fn: Function, sums: Sequence[Vec | None], step: StripStep) -> list[Vec]:
        """A sum of None starts here."""

    @contextmanager
    def each_run(
        self, fn: Function, pixels: Sequence[Pointer]
    ) -> Iterator[tuple[Index, list[Pointer]]]:
        """Loop over the taps, and give the run's number and its start for each pixel."""
        number: Index = 0
        starts = list(pixels)
        with ExitStack() as loops:
            for count, stride in self.taps:
                index = loops.enter_context(fn.loop(count)).index
                number = fn.add(fn.times(number, count), index)
                starts = [fn.advance(start, index, stride) for start in starts]
            yield number, starts


@attrs.frozen
class PlainDots(StripDots):
    """One multiply for each product. The terms of several pixels are gathered side by side."""

    @property
    def depth(self) -> int:
        return 1

    @property
    def span(self) -> int:
        return max(32 // (self.pixels * self.filters), 1)

    @property
    def in_place(self) -> bool:
        return self.pixels == 1 and super().in_place

    @property
    def step_bytes(self) -> int:
        return self.pixels * self.x.itemsize

    @property
    def gathered_bytes(self) -> int:
        return self.steps * self.step_bytes

    @property
    def instructions(self) -> tuple[float, float]:
        loads = self.pixels + self.filters
        return 2 * self.pixels + 1, 2 * self.pixels * self.filters + loads + 4 / self.span

    def gather(self, fn: Function, pixels: Sequence[Pointer], scratch: Pointer) -> list[Pointer]:
        size, piece = self.x.itemsize, min(self.run, max(8 // self.pixels, 1))
        trips, left = divmod(self.run, piece)

        def copy(starts: Sequence[Pointer], place: Pointer, trip: Index, terms: int) -> None:
            place = fn.advance(place, trip, piece * self.step_bytes)
            for (pixel, start), term in itertools.product(enumerate(starts), range(terms)):
                source = fn.advance(start, trip, piece * size).plus(term * size)
                element = fn.load_afresh(source, self.x, 1)
                fn.store(place.plus(term * self.step_bytes + pixel * size), element)

        with self.each_run(fn, pixels) as (number, starts):
            place = fn.advance(scratch, number, self.run * self.step_bytes)
            with fn.loop(trips) as loop:
                copy(starts, place, loop.index, piece)
            copy(starts, place, trips, left)
        return [scratch]

    def multiply(self, fn: Function, sums: Sequence[Vec | None], step: StripStep) -> list[Vec]:
        loaded: dict[Pointer, Vec] = {}

        def load(place: Pointer, dtype: DType) -> Vec:
            if place not in loaded:
                loaded[place] = fn.resize(fn.load_afresh(place, dtype, 1), INT32)
            return loaded[place]

        totals = []
        places = itertools.product(range(self.pixels), range(self.filters))
        for (pixel, filter_), total in zip(places, sums, strict=True):
            x = load(step.streams[0].plus(pixel * self.x.itemsize), self.x)
            product = fn.binary("mul", load(step.w.plus(filter_), self.weights), x)
            product = product if total is None else fn.binary("add", total, product)
            totals.append(fn.settle(product) if self.cramped else product)
        return totals

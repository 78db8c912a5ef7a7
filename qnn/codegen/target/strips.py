"""The sums of a few pixels, on a microcontroller whose dot instructions add into scalar registers.

A strip's terms are first gathered into scratch memory, unless they can be read where they lie. Each
block of filters then runs over them in steps, with its weights in one stream of bytes.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar, NamedTuple

import attrs

from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.dtypes import Array, DType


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

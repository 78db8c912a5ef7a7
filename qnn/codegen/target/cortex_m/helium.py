"""Helium, whose `vmladava` adds the products of two whole vectors to a scalar register.

Only its integer instructions are used: those for floats flush tiny values to zero.
"""

import itertools
from collections.abc import Sequence

import attrs

from qnn.codegen.llvm.text import Function, Pointer, Vec, scalar_type
from qnn.codegen.target.isa import Scalar, TowardZero
from qnn.codegen.target.strips import StripDots, StripStep
from qnn.dtypes import INT8, INT32
from qnn.target import Target

_VECTOR_BYTES = 16
#: Of the eight vector registers, those that x may keep while weights pass through the others.
_HELD = 6
#: A run of up to this many vectors is copied without a loop.
_SHORT_RUN = 3


def _mve(fn: Function, name: str, x: Vec, *others: Vec | str) -> Vec:
    return fn.call(f"llvm.arm.mve.{name}.{x.suffix}", x.dtype, x.lanes, x, *others)


@attrs.frozen
class _Dots(StripDots):
    """Each pixel is a stream of its own. Sums take even registers, of which there are seven."""

    tiles = ((3, 2), (2, 2), (4, 1), (1, 4), (1, 2))
    depthwise_registers = 6

    @property
    def span(self) -> int:
        """Short enough that every weight lies within reach of one pointer."""
        return 2 if self.x != INT8 and self.filters > 2 else 4

    @property
    def depth(self) -> int:
        return _VECTOR_BYTES // self.x.itemsize

    @property
    def last_depth(self) -> int:
        """In whole words, which keeps the weights aligned."""
        return self.depth - (-self.runs * self.run) % self.depth // 4 * 4

    @property
    def _skipped(self) -> int:
        """The lanes of the last step that come before its own."""
        return self.depth - self.last_depth if self.in_place else 0

    @property
    def _piece(self) -> int:
        """The elements that one load copies. What it takes past a run, the next run overwrites."""
        return self.depth if self.may_overread else min(self.depth, 1 << self.run.bit_length() - 1)

    @property
    def gathered_bytes(self) -> int:
        return self.pixels * (self.steps + (self.run < self._piece)) * _VECTOR_BYTES

    @property
    def _holds(self) -> bool:
        return self.pixels * self.steps <= _HELD and self.steps <= self.span

    @property
    def instructions(self) -> tuple[float, float]:
        loads = self.filters + self.pixels * (not self._holds)
        return 2 * self.pixels + 1, self.pixels * self.filters + loads + 0.25

    def gather(self, fn: Function, pixels: Sequence[Pointer], scratch: Pointer) -> list[Pointer]:
        size, piece, pitch = self.x.itemsize, self._piece, self.gathered_bytes // self.pixels
        whole = self.run // piece if self.run > _SHORT_RUN * piece else 0
        last = max(self.run - piece, 0)

        def copy(starts: Sequence[Pointer], place: Pointer, first: int) -> None:
            for pixel, start in enumerate(starts):
                elements = fn.load_afresh(start.plus(first * size), self.x, piece)
                fn.store(place.plus(pixel * pitch + first * size), elements)

        with self.each_run(fn, pixels) as (number, starts):
            place = fn.advance(scratch, number, self.run * size)
            if whole:
                with fn.loop(whole) as loop:
                    to, *moved = (
                        fn.advance(at, loop.index, piece * size) for at in (place, *starts)
                    )
                    copy(moved, to, 0)
            for first in range(whole * piece, self.run, piece):
                copy(starts, place, min(first, last))
        return [scratch.plus(pixel * pitch) for pixel in range(self.pixels)]

    def hold(self, fn: Function, streams: Sequence[Pointer], last: bool) -> list[Vec] | None:
        """A short last step also reads other filters' weights, so x is zero where they lie."""
        short = last and self.last_depth < self.depth
        if not (short or self._holds):
            return None
        held = [fn.load_afresh(stream, self.x, self.depth) for stream in streams]
        if not short:
            return held
        own = range(self._skipped, self._skipped + self.last_depth)
        lanes = (f"{scalar_type(self.x)} {-(lane in own)}" for lane in range(self.depth))
        mask = Vec(f"<{', '.join(lanes)}>", self.x, self.depth)
        return [fn.binary("and", x, mask) for x in held]

    def _weights(self, fn: Function, place: Pointer) -> Vec:
        if self.x == INT8:  # a load of words reaches four times as far from its pointer
            return fn.bitcast(fn.load_afresh(place, INT32, 4), INT8)
        return fn.resize(fn.load_afresh(place, INT8, self.depth), self.x)

    def multiply(self, fn: Function, sums: Sequence[Vec | None], step: StripStep) -> list[Vec]:
        w, apart = (
            (step.w.plus(-self._skipped), self.last_depth) if step.last else (step.w, self.depth)
        )
        xs = dict(enumerate(step.held or ()))
        ws: dict[int, Vec] = {}
        totals = []
        places = itertools.product(range(self.pixels), range(self.filters))
        for (pixel, filter_), total in zip(places, sums, strict=True):
            if pixel not in xs:
                xs[pixel] = fn.load_afresh(step.streams[pixel], self.x, self.depth)
            if filter_ not in ws:
                ws[filter_] = self._weights(fn, w.plus(filter_ * apart))
            x, start = xs[pixel], 0 if total is None else fn.extract(total, 0)
            name, signed_plain_sum = f"llvm.arm.mve.vmldava.{x.suffix}", ["i32 0"] * 3
            added = fn.call_scalar("i32", name, *signed_plain_sum, f"i32 {start}", x, ws[filter_])
            totals.append(fn.spread(added, INT32, 1))
        return totals


class _Writer(Function):
    def select(self, condition: Vec, x: Vec, y: Vec) -> Vec:
        """Lane by lane where there are no vector instructions, since LLVM aborts on some."""
        if x.lanes == 1 or (x.dtype.itemsize < 8 and x.dtype.kind != "f"):
            return super().select(condition, x, y)
        result, type_ = x._replace(ref="poison"), scalar_type(x.dtype)
        for lane in range(x.lanes):
            holds, first, second = (self.extract(each, lane) for each in (condition, x, y))
            chosen = self.pure(f"select i1 {holds}, {type_} {first}, {type_} {second}")
            result = self.insert(result, chosen, lane)
        return result


class Helium(Scalar):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.strip_dots = _Dots
        # Beside strips, a portable step counts its widening loads too.
        self.word_step = attrs.evolve(self.word_step, cost=5)
        self.byte_step = attrs.evolve(self.word_step, x=INT8, w=INT8)
        self.toward_zero = TowardZero.IN_WORDS
        self.narrows_together = False

    def function(self) -> Function:
        return _Writer(self.target.pointer_bytes)

    def dot_pair(self, fn: Function, total: Vec, x: Vec, w: Vec) -> Vec:
        if total.lanes != self.lanes:
            return super().dot_pair(fn, total, x, w)
        for top in (0, 1):
            name = "llvm.arm.mve.vmull.v4i32.v8i16"
            total = fn.binary("add", total, fn.call(name, INT32, 4, x, w, "i32 0", f"i32 {top}"))
        return total

    def multiply_rounding(self, fn: Function, x: Vec, y: Vec) -> Vec:
        if x.dtype != INT32 or x.lanes != self.lanes:
            return super().multiply_rounding(fn, x, y)
        # The instruction saturates the one product that overflows, which is the right result.
        return _mve(fn, "vqrdmulh", x, y)

    def high_word(self, fn: Function, x: Vec, y: Vec, z: Vec, doubled: bool, rounded: bool) -> Vec:
        if x.lanes != self.lanes:
            return super().high_word(fn, x, y, z, doubled, rounded)
        if doubled:
            high = _mve(fn, "vqrdmulh" if rounded else "vqdmulh", x, y)
        else:
            high = _mve(fn, "vrmulh" if rounded else "vmulh", x, y, "i32 0")
        return fn.binary("add", high, z)

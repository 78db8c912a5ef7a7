"""The loops over a tile's terms, which the direct and the Winograd kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import numpy as np

from qnn.codegen.emit.blocks import accumulate, product_block
from qnn.codegen.emit.pointers import walk
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.codegen.plan.views import ceil_div
from qnn.codegen.program import ALIGNMENT
from qnn.codegen.target import DotStep, Operands
from qnn.dtypes import Array, DType
from qnn.ir import Dim, Size, dims

#: Runs this short are unrolled, and longer ones until a trip has about this many dot steps.
_UNROLLED_STEPS = 4
_STEPS_PER_TRIP = 16
#: Words that neighbouring pixels share are worth registers, but not many beside many totals.
_MOST_SHARED_WORDS, _MANY_TOTALS = 4, 16
#: With no more totals, registers are left for LLVM to regroup the steps in.
_FEW_TOTALS = 8


def as_words(w: Array, depth: int) -> Array:
    """Turn (..., run, filters) into (..., step, filters), each entry the bytes of `depth` terms.

    NumPy moves such an entry as fast as a single term. Zeros fill the last step up.
    """
    *outer, run, filters = w.shape
    word = np.dtype(f"V{depth * w.itemsize}")
    if run % depth == 0 and (depth == 1 or w.strides[-2] == w.itemsize) and w.size:
        return w.swapaxes(-1, -2).view(word).swapaxes(-1, -2)
    steps = np.zeros((*outer, ceil_div(run, depth), filters, depth), w.dtype)
    for term in range(min(depth, run)):
        steps[..., : ceil_div(run - term, depth), :, term] = w[..., term::depth, :]
    return steps.view(word)[..., 0]


def pack_weights(w: Array, blocks: Tiling[int], width: int, depth: int, steps: int = 0) -> Array:
    """Turn (..., run, filters) into (block, ..., step, filter of the block, depth)."""
    words = as_words(w, depth)
    *outer, filled, _ = words.shape
    packed = np.zeros((blocks.count, *outer, steps or filled, width, 1), words.dtype)
    for block, start in enumerate(blocks.starts()):
        packed[block, ..., :filled, : blocks.tile, 0] = words[..., start : start + blocks.tile]
    return packed.view(w.dtype)


class Level(NamedTuple):
    """A loop, and the bytes by which each trip moves x and the weights."""

    trips: Size
    x: Size
    w: Size


class Prefetch(NamedTuple):
    """Weights to prefetch: from `start`, one in `share` of the bytes that the tile reads."""

    start: Pointer
    share: int

    @staticmethod
    def of(fn: Function, w: Pointer, size: int, member: Index, share: int) -> Prefetch:
        """While `size` bytes are in use, each of `share` tiles fetches a part of the next."""
        return Prefetch(fn.advance(w.plus(size), member, ceil_div(size, share)), share)


@attrs.frozen
class Summation:
    fn: Function
    step: DotStep
    #: The bytes from the tile's first pixel to each of them.
    distances: Sequence[Size]
    #: Outermost first. The last one counts dot steps.
    levels: Sequence[Level]
    stored: DType
    fixed: bool = True
    #: The bytes to the weights of each block of filters that the tile takes. Totals go by block.
    blocks: Sequence[int] = (0,)

    def run(
        self, x: Pointer, w: Pointer, totals: Sequence[Vec], prefetch: Prefetch | None = None
    ) -> list[Vec]:
        return self._rearranged(self._nest(self.levels, x, w, prefetch, self._rearranged(totals)))

    def by_block(self, totals: Sequence[Vec]) -> list[Sequence[Vec]]:
        size = len(totals) // len(self.blocks)
        return [totals[first : first + size] for first in range(0, len(totals), size)]

    def _rearranged(self, totals: Sequence[Vec]) -> list[Vec]:
        parts, pixels = self.by_block(totals), len(self.distances)
        return [x for part in parts for x in self.step.rearrange(self.fn, part, pixels)]

    def _trips_per_block(self, per_trip: Size) -> int | None:
        return product_block(
            self.stored, dims.product(each.trips for each in self.levels), per_trip
        )

    def _nest(
        self,
        levels: Sequence[Level],
        x: Pointer,
        w: Pointer,
        prefetch: Prefetch | None,
        totals: list[Vec],
    ) -> list[Vec]:
        fn, (level, *inner) = self.fn, levels
        if not inner:
            return self._steps(level, x, w, prefetch, totals)

        def trip(index: Index, totals: list[Vec]) -> list[Vec]:
            at_x, at_w = fn.advance(x, index, level.x), fn.advance(w, index, level.w)
            further = prefetch and prefetch._replace(
                start=fn.advance(prefetch.start, index, level.w // prefetch.share)
            )
            return self._nest(inner, at_x, at_w, further, totals)

        block = self._trips_per_block(dims.product(each.trips for each in inner))
        return accumulate(fn, level.trips, totals, trip, block)

    def _steps(
        self, level: Level, x: Pointer, w: Pointer, prefetch: Prefetch | None, totals: list[Vec]
    ) -> list[Vec]:
        fn, span = self.fn, self.step.span

        def some(first: Index, count: int, totals: list[Vec]) -> list[Vec]:
            if prefetch is not None:
                (part,) = dims.static([ceil_div(level.w, prefetch.share)])
                for line in range(0, part * count, ALIGNMENT):
                    fn.prefetch(fn.advance(prefetch.start, first, part).plus(line))
            at_x, at_w = fn.advance(x, first, level.x), fn.advance(w, first, level.w)
            return self._multiply(level, at_x, at_w, count, totals)

        most = 4 if self.step.unrolls else 1
        unroll = span * min(max(_STEPS_PER_TRIP // (len(totals) * span), 1), most)
        if isinstance(level.trips, int) and level.trips <= max(_UNROLLED_STEPS, unroll):
            return some(0, level.trips, totals)
        trips, rest = level.trips // unroll, level.trips % unroll
        block = self._trips_per_block(unroll)

        def trip(index: Index, totals: list[Vec]) -> list[Vec]:
            return some(fn.times(index, unroll), unroll, totals)

        if self.step.unrolls or block or not isinstance(trips, int):
            totals = accumulate(fn, trips, totals, trip, block)
        else:  # in so short a trip, a counter beside the pointers is a cost
            end = fn.address(x.plus(trips * unroll * level.x))
            with walk(fn, trips, [x, w], totals) as each:
                at_x, at_w = each.pointers
                each.values = self._multiply(level, at_x, at_w, unroll, each.values)
                each.pointers = [at_x.plus(unroll * level.x), at_w.plus(unroll * level.w)]
                each.done = fn.emit(f"icmp eq ptr {fn.address(each.pointers[0])}, {end}")
            totals = each.values
        done = fn.index(level.trips - rest)
        if not isinstance(rest, Dim):
            return some(done, rest, totals)
        with fn.loop(level.trips, totals, done) as loop:
            loop.values = some(loop.index, 1, loop.values)
        return loop.values

    def _multiply(
        self, level: Level, x: Pointer, w: Pointer, count: int, totals: list[Vec]
    ) -> list[Vec]:
        span = self.step.span
        words = [each + index * level.x for each in set(self.distances) for index in range(count)]
        overlap = len(words) - len(set(words)) > _MOST_SHARED_WORDS and len(totals) > _MANY_TOTALS
        crowded = count > span and len(totals) > _FEW_TOTALS
        for index in range(0, count, span):
            pixels = [x.plus(index * level.x + distance) for distance in self.distances]
            weights, steps = w.plus(index * level.w), min(span, count - index)
            parts, totals = self.by_block(totals), []
            at = Operands(
                pixels, weights, level.w, self.stored, steps, self.fixed, overlap, crowded
            )
            for apart, own in zip(self.blocks, parts, strict=True):
                totals += self.step.multiply(self.fn, own, at._replace(w=weights.plus(apart)))
        return totals

"""Splits weights into a part that an 8-bit dot step takes exactly, and a sparse rest.

A step's weights have a range, and `vpmaddubsw` has a second limit: with inputs up to 255, the
positive weights that meet in a 16-bit sum may add up to 128 at most, and so may the negative ones.
What is over either limit is taken out, and replayed after the tile's sum from a list of extra
steps, each for one vector of filters.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qnn.codegen.emit.frame import Frame, Tiling, aligned
from qnn.codegen.emit.summation import pack_weights
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.target import ChainStep, DotStep, Operands
from qnn.dtypes import INT8, INT16, INT32, UINT8, Array

_HALF_LIMIT = 128
#: The filters that an estimate looks at.
_SAMPLE = 64
_HOPELESS = 0.25


def _allowed(packed: Array, step: DotStep, span: int) -> Array:
    """As much of the weights, shaped (..., step, filter, depth), as `span` steps in a row take."""
    allowed: Array = np.clip(packed, *step.weight_range) if packed.dtype != step.w else packed
    if not isinstance(step, ChainStep):
        return allowed
    allowed = np.maximum(allowed, step.weight_range[0], dtype=INT16)
    if step.x != UINT8:
        return allowed
    chains = allowed[..., ::span, :, ::2].shape
    above, below = np.full(chains, _HALF_LIMIT, INT16), np.full(chains, -_HALF_LIMIT, INT16)
    for link in range(span):
        for side in (0, 1):
            w = allowed[..., link::span, :, side::2]
            high, low = above[..., : w.shape[-3], :, :], below[..., : w.shape[-3], :, :]
            np.minimum(np.maximum(w, low), high, out=w)
            high -= np.maximum(w, 0)
            low -= np.minimum(w, 0)
    return allowed


class Split(NamedTuple):
    #: Shaped like the packed weights.
    main: Array
    #: For each extra step, in order: its block and vector, and the step that it repeats.
    owners: Array
    steps: Array
    #: Shaped (extra step, lane, depth).
    weights: Array


def split(packed: Array, step: DotStep, lanes: int) -> Split:
    """Split weights shaped (block, ..., step, filter, depth)."""
    main = _allowed(packed, step, step.span)
    vectors = packed.shape[-2] // lanes
    owners, steps = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
    weights = [np.zeros((0, lanes, step.depth), INT8)]
    if main is not packed:
        rest = (packed - main).reshape(len(packed), -1, vectors, lanes * step.depth)
        block, at, vector = np.nonzero(rest.any(-1))
        owner, rest = block * vectors + vector, rest[block, at, vector]
        while len(rest):
            taken = _allowed(rest.reshape(-1, 1, lanes, step.depth), step, 1)[:, 0]
            owners.append(owner)
            steps.append(at)
            weights.append(taken.astype(INT8))
            rest = rest - taken.reshape(rest.shape)
            left = rest.any(-1)
            owner, at, rest = owner[left], at[left], rest[left]
    order = np.argsort(np.concatenate(owners), kind="stable")
    columns = (np.concatenate(each)[order] for each in (owners, steps, weights))
    return Split(main.astype(INT8, copy=False), *columns)


def rates(w: Array, steps: Sequence[DotStep], lanes: int) -> list[tuple[DotStep, float]]:
    """The steps worth a look for weights shaped (..., run, filters), and their extra steps each."""
    w = w[..., :_SAMPLE]
    blocks, found = Tiling(w.shape[-1], w.shape[-1]), []
    for step in steps:
        packed = pack_weights(w, blocks, aligned(w.shape[-1], lanes), step.depth)
        rate = len(split(packed, step, lanes).owners) * lanes * step.depth / packed.size
        found.append((step, rate))
        if rate > _HOPELESS:  # and later steps have more
            break
    return found


class Replay:
    """The extra steps of a kernel. `offsets` holds the bytes from a pixel to each step's word."""

    def __init__(self, frame: Frame, step: DotStep, rest: Split, offsets: Array) -> None:
        self.fn, self.step, self.lanes = frame.fn, step, frame.isa.lanes
        self.vectors = rest.main.shape[-2] // self.lanes
        bounds = np.searchsorted(rest.owners, np.arange(len(rest.main) * self.vectors + 1))
        self.bounds = frame.constant(bounds.astype(INT32))
        self.offsets = frame.constant(offsets.reshape(-1)[rest.steps].astype(INT32))
        self.weights = frame.constant(rest.weights)

    def run(
        self, block: Index, x: Pointer, distances: Sequence[int], totals: Sequence[Vec]
    ) -> list[Vec]:
        fn, step, totals = self.fn, self.step, list(totals)
        bounds = fn.advance(self.bounds, block, 4 * self.vectors)
        for vector in range(self.vectors):
            start, stop = (fn.load_index(bounds.plus(4 * at)) for at in (vector, vector + 1))
            own = step.rearrange(fn, totals[vector :: self.vectors], len(distances))
            with fn.loop_if_any(stop, own, start) as loop:
                word = fn.advance(x, fn.load_index(fn.advance(self.offsets, loop.index, 4)), 1)
                w = fn.advance(self.weights, loop.index, self.lanes * step.depth)
                pixels = [word.plus(distance) for distance in distances]
                loop.values = step.multiply(fn, loop.values, Operands(pixels, w, 0, INT8, 1))
            totals[vector :: self.vectors] = step.rearrange(fn, loop.values, len(distances))
        return totals

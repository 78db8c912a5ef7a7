"""Splits weights into a part that an 8-bit dot step takes exactly, and a sparse rest.

A step's weights have a range, and `vpmaddubsw` has a second limit: with inputs up to 255, the
positive weights that meet in a 16-bit sum may add up to 128 at most, and so may the negative ones.
What is over either limit is taken out, and replayed after the tile's sum from a list of extra
steps, each for one vector of filters.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.summation import pack_weights
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.llvm.text import Index, Pointer, Vec
from qnn.codegen.plan.packing import Packing
from qnn.codegen.plan.views import View, aligned
from qnn.codegen.target import ChainStep, DotStep, Operands
from qnn.dtypes import INT8, INT16, INT32, UINT8, Array
from qnn.ir import Size

_HALF_LIMIT = 128
#: The filters that an estimate looks at, and the least terms, in stretches of whole chains.
_SAMPLE, _SAMPLED_TERMS, _STRETCH = 64, 384, 32
_HOPELESS = 0.25
_MAX_REMEMBERED = 4096


class Limits(NamedTuple):
    """What a dot step asks of its weights."""

    low: int
    high: int
    #: Whether the second limit holds, over `span` steps in a row.
    saturates: bool
    span: int
    depth: int

    @staticmethod
    def of(step: DotStep) -> Limits:
        saturates = isinstance(step, ChainStep) and step.x == UINT8
        return Limits(*step.weight_range, saturates, step.span, step.depth)


def _allowed(packed: Array, limits: Limits, span: int) -> Array:
    """As much of the weights, shaped (..., step, filter, depth), as `span` steps in a row take."""
    if not limits.saturates:
        return np.asarray(np.clip(packed, limits.low, limits.high))
    # With the depth outermost, each of NumPy's loops is long.
    allowed = np.moveaxis(packed, -1, 0).astype(INT16, order="C")
    np.clip(allowed, limits.low, limits.high, out=allowed)
    chains = allowed[::2, ..., ::span, :].shape
    above, below = np.full(chains, _HALF_LIMIT, INT16), np.full(chains, -_HALF_LIMIT, INT16)
    zero = np.zeros(chains, INT16)
    for link in range(span):
        for side in (0, 1):
            w = allowed[side::2, ..., link::span, :]
            high, low, none = (each[..., : w.shape[-2], :] for each in (above, below, zero))
            np.minimum(np.maximum(w, low), high, out=w)
            high -= np.maximum(w, none)
            low -= np.minimum(w, none)
    return np.stack(list(allowed), -1)


class _Split(NamedTuple):
    #: Shaped like the packed weights.
    main: Array
    #: For each extra step, in order: its block and vector, and the step that it repeats.
    owners: Array
    steps: Array
    #: Shaped (extra step, lane, depth).
    weights: Array


def _split(packed: Array, limits: Limits, lanes: int, outer: int) -> _Split:
    """Split weights shaped (..., step, filter, depth), with `outer` blocks in all."""
    main, depth = _allowed(packed, limits, limits.span), limits.depth
    vectors = packed.shape[-2] // lanes
    owners, steps = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
    weights = [np.zeros((0, lanes, depth), INT8)]
    rest = (packed - main).reshape(outer, -1, vectors, lanes * depth)
    block, at, vector = np.nonzero(rest.any(-1))
    owner, rest = block * vectors + vector, rest[block, at, vector]
    while len(rest):
        taken = _allowed(rest.reshape(-1, 1, lanes, depth), limits, 1)[:, 0]
        owners.append(owner)
        steps.append(at)
        weights.append(taken.astype(INT8))
        rest = rest - taken.reshape(rest.shape)
        left = rest.any(-1)
        owner, at, rest = owner[left], at[left], rest[left]
    order = np.argsort(np.concatenate(owners), kind="stable")
    columns = (np.concatenate(each)[order] for each in (owners, steps, weights))
    return _Split(main.astype(INT8, copy=False), *columns)


def _as_one_block(w: Array, lanes: int, depth: int) -> Array:
    filters = w.shape[-1]
    return pack_weights(w, Tiling(filters, filters), aligned(filters, lanes), depth)


def exceeds(w: Array, limits: Limits) -> bool:
    """Whether any of the weights, shaped (..., run, filters), is over a limit."""
    if not limits.saturates:
        return bool(w.min() < limits.low or w.max() > limits.high)
    packed = _as_one_block(w, 1, limits.depth)
    return not np.array_equal(packed, _allowed(packed, limits, limits.span))


#: Rates by a digest of their sample, since both widening and selection ask about each layer.
_rates: dict[object, float] = {}


def rates(w: Array, steps: Sequence[DotStep], lanes: int) -> list[tuple[DotStep, float]]:
    """The steps worth a look for weights shaped (..., run, filters), and their extra steps each."""
    sample = w[..., :_SAMPLE]
    if w.shape[-2] % _STRETCH == 0 and (apart := math.prod(w.shape[:-1]) // _SAMPLED_TERMS) > 1:
        sample = sample.reshape(-1, _STRETCH, sample.shape[-1])[::apart]
    sample = np.ascontiguousarray(sample)
    name = (hashlib.sha256(sample.data).digest(), sample.dtype, sample.shape[-2:], lanes)
    if len(_rates) > _MAX_REMEMBERED:
        _rates.clear()
    found = []
    for step in steps:
        limits = Limits.of(step)
        if (rate := _rates.get((name, limits))) is None:
            rate = _rates[name, limits] = _rate(sample, limits, lanes)
        found.append((step, rate))
        if rate > _HOPELESS:  # and later steps have more
            break
    return found


def _rate(sample: Array, limits: Limits, lanes: int) -> float:
    packed = _as_one_block(sample, lanes, limits.depth)
    return len(_split(packed, limits, lanes, 1).owners) * lanes * limits.depth / packed.size


def split_off(
    packed: Packing,
    shape: tuple[int, ...],
    axes: int,
    limits: Limits,
    loops: tuple[tuple[int, int], ...],
    lanes: int,
) -> tuple[Packing, tuple[View, ...]]:
    """The main part of weights whose blocks follow `axes` axes, and the list for `replay`.

    `loops` holds the trips of each loop in a tile's sum, and the bytes by which they move x.
    """
    blocks, vectors = math.prod(shape[: axes + 1]), shape[-2] // lanes
    parts = Packing(_split, packed, (limits, lanes, blocks))
    return Packing(_main, parts), (
        Packing(_bounds, parts, (blocks * vectors,)).view((blocks * vectors + 1,), INT32),
        Packing(_offsets, parts, (loops,)).view((0,), INT32),
        Packing(_extra_weights, parts).view((0, lanes, limits.depth), INT8),
    )


def _main(parts: _Split) -> Array:
    return parts.main


def _bounds(parts: _Split, owners: int) -> Array:
    """Where each vector of filters starts in the list."""
    return np.searchsorted(parts.owners, np.arange(owners + 1)).astype(INT32)


def _offsets(parts: _Split, loops: tuple[tuple[int, int], ...]) -> Array:
    """The bytes from a pixel to the word that each extra step reads."""
    offsets = sum(np.ix_(*(np.arange(count) * stride for count, stride in loops)))
    return np.asarray(offsets, INT32).reshape(-1)[parts.steps]


def _extra_weights(parts: _Split) -> Array:
    return parts.weights


def replay(
    frame: Frame,
    step: DotStep,
    extra: Sequence[View],
    block: Index,
    x: Pointer,
    distances: Sequence[Size],
    totals: Sequence[Vec],
) -> list[Vec]:
    """Add a block's extra steps to the totals of a tile."""
    fn, totals, vectors = frame.fn, list(totals), len(totals) // len(distances)
    bounds = fn.advance(frame.pointer(extra[0]), block, 4 * vectors)
    for vector in range(vectors):
        start, stop = (fn.load_index(bounds.plus(4 * at)) for at in (vector, vector + 1))
        own = step.rearrange(fn, totals[vector::vectors], len(distances))
        with fn.loop_if_any(stop, own, start) as loop:
            word = fn.advance(x, fn.load_index(frame.pointer(extra[1], [loop.index])), 1)
            w = frame.pointer(extra[2], [loop.index])
            pixels = [word.plus(distance) for distance in distances]
            loop.values = step.multiply(fn, loop.values, Operands(pixels, w, 0, INT8, 1))
        totals[vector::vectors] = step.rearrange(fn, loop.values, len(distances))
    return totals

"""The packed weights of a guarded product, and the limits that they set to its activations.

A *record* is 32 neighbouring terms: eight dot steps, each of which adds two products to both
16-bit halves of a lane. By Cauchy and Schwarz, a half's sum over a *span* of steps fits 16 bits if
the squared norms of its activations and of its weights multiply to 32767² at most. If no activation
is negative, the positive weights alone bound it from above, and the negative ones from below.
"""

import math

import numpy as np

from qnn.codegen.emit.summation import as_words
from qnn.codegen.emit.tiling import Tiling
from qnn.codegen.plan.views import aligned, ceil_div
from qnn.dtypes import INT8, INT32, UINT8, UINT16, Array

STEPS, DEPTH = 8, 4
TERMS = STEPS * DEPTH
#: The steps that may be summed before widening, fastest first.
SPANS = (8, 4, 2)
#: Each record has a limit for each span, then the bits that the sum of each pair of sizes must not
#: have, and a mask of the terms that exist.
LIMIT_BYTES = (len(SPANS) + 2) * TERMS
#: Up to this squared norm, two activations add up to 256 at most, and `vpmaddubsw` is exact.
#: That spares the longest span a test of the pairs.
_MOST_SQUARED = 2**15
#: The guard takes the square of 255 for 254 * 255, and cannot count past this.
_UNDERCOUNT, _MOST_COUNTED = 255, 2 * (2**15 - 2)
#: Any layer may have a few outliers, and a large one more: one in this many weights.
_FEW_OUTLIERS, _RARITY = 4, 4096


def room_for_outliers(w: Array) -> int | None:
    """The length of the list of weights that do not fit int8, or None if there are too many.

    uint8 weights with one zero point for the tensor have a few, once that is taken off.
    """
    count = 0 if w.dtype == INT8 else np.count_nonzero(w != w.astype(INT8))
    return (
        aligned(int(count), _FEW_OUTLIERS) if count <= _FEW_OUTLIERS + w.size // _RARITY else None
    )


def outliers(w: Array, room: int) -> Array:
    """For each: its record, its term there, its filter, and what int8 loses of it."""
    lost = (w.astype(INT32) - w.astype(INT8)).reshape(-1, *w.shape[-2:])
    run, term, filter_ = places = np.nonzero(lost)
    record = run * ceil_div(w.shape[-2], TERMS) + term // TERMS
    found = np.full((room, 4), -1, INT32)
    found[: len(run)] = np.transpose([record, term % TERMS, filter_, lost[places]])
    return found


def in_records(w: Array) -> Array:
    """Turn (..., run, filters) into (record, step, filter, depth). Zeros fill each run up."""
    filters = w.shape[-1]
    words = as_words(w.astype(INT8, copy=False), DEPTH)
    *outer, steps, _ = words.shape
    records = np.zeros((*outer, aligned(steps, STEPS), filters), words.dtype)
    for first in range(0, filters, 64):  # whose rows stay in cache
        records[..., :steps, first : first + 64] = words[..., first : first + 64]
    return records.view(INT8).reshape(-1, STEPS, filters, DEPTH)


def panels(records: Array, tiling: Tiling[int], width: int, biased: bool) -> Array:
    """Shaped (panel, record, block, step, filter of the block, depth). `biased` adds 128."""
    words, blocks = records.view(INT32)[..., 0], ceil_div(tiling.tile, width)
    packed = np.zeros((tiling.count, len(words), blocks, STEPS, width), INT32)
    for panel, start in enumerate(tiling.starts()):
        for block in range(blocks):
            part = words[..., start : start + tiling.tile][..., block * width : (block + 1) * width]
            packed[panel, :, block, :, : part.shape[-1]] = part
    as_bytes = packed.view(UINT8)
    if biased:
        as_bytes ^= 128
    return as_bytes


def limits(records: Array, run: int, signed: bool) -> Array:
    """For each record and span, the most that half the squared norm of x may be in each half."""
    found = np.empty((len(records), len(SPANS) + 2, STEPS, 2), UINT16)
    for first in range(0, len(records), 8):  # which stay in cache
        some = records[first : first + 8]
        sides = [some] if signed else [some.clip(0, 127), some.clip(-128, 0)]
        pairs = np.concatenate(sides, 2).view(np.int16)
        low, high = (pairs << 8) >> 8, pairs >> 8
        # Up to a sum of 128, two weights of one sign saturate for no input.
        risks = 0xFF80 if signed else (_largest(np.abs(low + high)) > 128) * 0xFF00
        found[first : first + 8, -2] = risks
        squares = (low * low + high * high).view(UINT16).astype(INT32)
        for level, span in reversed(list(enumerate(SPANS))):
            squares = squares[:, ::2] + squares[:, 1::2]
            most = _MOST_SQUARED if span == STEPS else _MOST_COUNTED
            allowed = np.minimum(32767**2 // np.maximum(_largest(squares), 1), most)
            allowed -= _UNDERCOUNT * (allowed >= 254 * 255)
            found[first : first + 8, level] = (allowed // 2).repeat(span, 1)
    exists = np.arange(ceil_div(run, TERMS) * TERMS) < run
    masks = np.where(exists, 255, 0).astype(UINT8).view(UINT16)
    found[:, -1] = np.resize(masks, (len(records), STEPS, 2))
    return found


def _largest(halves: Array) -> Array:
    """Of (..., filter, half), over the filters. NumPy is quick only along long rows."""
    *outer, filters, _ = halves.shape
    folded = halves.reshape(*outer, -1, math.gcd(filters, 64), 2).max(-3)
    return np.asarray(folded.swapaxes(-1, -2).copy().max(-1))


def sums(records: Array) -> Array:
    """Of each filter's weights."""
    by_term = records.reshape(len(records) * STEPS, -1).sum(0, dtype=INT32)
    return np.asarray(by_term.reshape(-1, DEPTH).sum(1, dtype=INT32))

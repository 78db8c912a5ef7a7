"""Which weights suit pairing, their scales, and their packing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qnn.codegen.emit.access import row_points
from qnn.codegen.emit.tiling import Tiling
from qnn.dtypes import FLOAT32, FLOAT64, Array

#: A filter may have this share of weights that are tiny once scaled.
_TINY, _TINY_SHARE = 1 / 32, 1 / 6
#: That share is taken from about this many terms.
_SAMPLE = 192
#: Within these sizes, scaling overflows nothing.
_LEAST_SCALE, _LARGEST_WEIGHT = 2.0**-60, 2.0**40


class Scaled(NamedTuple):
    """A weight is its value here, times its term's scale, times its filter's."""

    values: Array
    terms: Array
    filters: Array


def scaled(w: Array) -> Scaled:
    """For weights shaped (..., filters). A scale is 0 where all the weights are."""
    w = w.reshape(-1, w.shape[-1])
    sizes, terms = np.abs(w), np.ones(len(w), FLOAT32)
    # The second round finds the filters that only looked large because of a few terms.
    for _ in range(2):
        filters = _mean_size(_inverse(terms), sizes)
        terms = _mean_size(_inverse(filters), sizes.T)
    values = np.multiply(w, _inverse(filters), out=sizes)
    values *= _inverse(terms)[:, None]
    return Scaled(values, terms, filters)


def _mean_size(factors: Array, sizes: Array) -> Array:
    """Each column's weighted mean, as the nearest power of two."""
    mean = np.einsum("i,ij->j", factors, sizes) / max(int(np.count_nonzero(factors)), 1)
    powers: Array = np.exp2(np.rint(np.log2(np.maximum(mean, _LEAST_SCALE)))).astype(FLOAT32)
    (small,) = np.nonzero(mean == 0)
    powers[small] *= sizes[:, small].any(0)
    return powers


def _inverse(scales: Array) -> Array:
    inverse: Array = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    return inverse


def keep_digits(w: Array) -> bool:
    """Whether every filter depends on nearly all of its terms.

    Rounding errors go by the size of all of a pixel's terms. They would swamp the result of a
    filter that ignores the large ones, as in a bank of band-pass filters.
    """
    if not -_LARGEST_WEIGHT < w.min() <= w.max() < _LARGEST_WEIGHT:
        return False
    w = w.reshape(-1, w.shape[-1])
    values, terms, filters = scaled(w[:: len(w) // _SAMPLE | 1])
    used = np.abs(values[terms > _LEAST_SCALE])
    tiny = np.count_nonzero(used < _TINY, axis=0)[filters > _LEAST_SCALE]
    return bool(tiny.size and tiny.max() <= _TINY_SHARE * len(used))


def term_scales(weights: Scaled) -> Array:
    return weights.terms


def filter_scales(weights: Scaled) -> Array:
    return weights.filters


def packed(weights: Scaled, groups: Tiling[int], chunk: int, lanes: int) -> Array:
    """As (chunk, group, block, row, filter). A first row holds each filter's sum of -w0 w1."""
    chunks = weights.values.reshape(-1, chunk, groups.length)
    blocks = row_points(groups.tile, 2 * lanes)
    result = np.zeros((len(chunks), groups.count, len(blocks), 1 + chunk, 2 * lanes), FLOAT32)
    for group, first in enumerate(groups.starts()):
        for block, (start, count) in enumerate(blocks):
            result[:, group, block, 1:, :count] = chunks[..., first + start :][..., :count]
    for vector, own in enumerate(np.split(result, 2, axis=-1)):
        pairs = own[..., 1 + vector :: 4, :] * own[..., 3 + vector :: 4, :]
        own[..., 0, :] = -pairs.sum(-2, FLOAT64)
    return result

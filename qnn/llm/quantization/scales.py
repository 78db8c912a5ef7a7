"""Chooses the scales of a matrix's blocks."""

import numpy as np

from qnn.dtypes import Array
from qnn.export.gguf import Blocks
from qnn.frontend.gguf.blocks import BLOCK_TYPES, Factors
from qnn.ptq.feedback import Grid, reciprocal

#: How far past the end of the integers a block's extreme may fall, in steps, for each try.
_OVERSHOOTS = (0, -1.2, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9)
_LARGEST_HALF = float(np.finfo(np.float16).max)


def integer_range(kind: str) -> tuple[int, int]:
    bits = BLOCK_TYPES[kind].bits
    if kind == "Q8_0":  # llama.cpp's kernels negate these
        return -127, 127
    return (
        (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if BLOCK_TYPES[kind].signed else (0, 2**bits - 1)
    )


def choose_scales(kind: str, weights: Array, importance: Array | None = None) -> Blocks:
    """The scales with the least squared error, if `importance` gives each column's share in it."""
    layout, (low, high) = BLOCK_TYPES[kind], integer_range(kind)

    def by_block(values: Array) -> Array:
        """As (element, row, block), since NumPy sums quickly over a first axis."""
        blocks = values.reshape(len(values), -1, layout.block)
        return np.ascontiguousarray(blocks.transpose(2, 0, 1), np.float32)

    x = by_block(weights)
    if kind == "Q8_0":
        return Blocks(_half(np.abs(x).max(axis=0) / high))
    if importance is None and layout.length == layout.block:
        return Blocks(_half(_extremes(x) / low))
    # Without data, the large weights are the best guess at which ones matter.
    shares = (
        np.abs(x) + np.abs(x).mean(axis=0) if importance is None else by_block(importance[None])
    )
    if not layout.signed:
        scale, minimum = _fit_with_minimum(x, shares, high)
        return Blocks(*_two_levels(scale, 8, 0, 63), *_two_levels(minimum, 8, 0, 63))
    scale = _fit(x, shares, low, high)
    if layout.length == layout.block:
        return Blocks(_half(scale))
    return Blocks(*_two_levels(scale, layout.length // layout.block, -128, 127))


def grid_of(kind: str, blocks: Blocks) -> Grid:
    def spread(unit: Array, multiples: Array | None) -> Array:
        return np.asarray(Factors(unit, multiples).real().repeat(BLOCK_TYPES[kind].block, axis=1))

    unit = blocks.minimum_unit
    offset = 0.0 if unit is None else -spread(unit, blocks.minimum_multiples)
    return Grid(spread(blocks.unit, blocks.multiples), offset, *integer_range(kind))


def _half(values: Array) -> Array:
    return np.asarray(np.clip(values, -_LARGEST_HALF, _LARGEST_HALF), np.float16)


def _extremes(x: Array) -> Array:
    least, most = x.min(axis=0), x.max(axis=0)
    return np.asarray(np.where(most > -least, most, least))


def _dot(x: Array, y: Array) -> Array:
    return np.asarray(np.einsum("i...,i...->...", x, y))


def _fit(x: Array, shares: Array, low: int, high: int) -> Array:
    """Round at several scales, and keep the least-squares scale of the best integers."""
    relative, weighted = x * reciprocal(_extremes(x)), x * shares
    best, best_gain = np.zeros((2, *x.shape[1:]), np.float32)
    for overshoot in _OVERSHOOTS:
        q = np.clip(np.rint(relative * (low - overshoot)), low, high)
        match = _dot(weighted, q)
        scale = match * reciprocal(_dot(q * shares, q))
        best = np.where(scale * match > best_gain, scale, best)
        best_gain = np.maximum(scale * match, best_gain)
    return np.asarray(best)


def _fit_with_minimum(x: Array, shares: Array, high: int) -> tuple[Array, Array]:
    """The same for scale * integer - minimum, where neither may be negative."""
    least = np.minimum(x.min(axis=0), 0)
    span = x.max(axis=0) - least
    relative, weighted = (x - least) * reciprocal(span), x * shares
    total, sum_x = shares.sum(axis=0), weighted.sum(axis=0)
    best, best_gain = np.stack([span / high, -least]), np.zeros_like(span)
    for overshoot in _OVERSHOOTS:
        for below in (0, overshoot / 2) if overshoot else (0,):
            q = np.clip(np.rint(relative * (high + overshoot) - below), 0, high)
            shared = q * shares
            sum_q, sum_qq, sum_qx = shared.sum(axis=0), _dot(shared, q), _dot(weighted, q)
            determinant = total * sum_qq - sum_q * sum_q
            minimum = np.maximum((sum_q * sum_qx - sum_qq * sum_x) * reciprocal(determinant), 0)
            scale = np.maximum((sum_qx + minimum * sum_q) * reciprocal(sum_qq), 0)
            gain = 2 * (scale * sum_qx - minimum * sum_x + scale * minimum * sum_q)
            gain -= scale * scale * sum_qq + minimum * minimum * total
            best = np.where(gain > best_gain, [scale, minimum], best)
            best_gain = np.maximum(gain, best_gain)
    return best[0], best[1]


def _two_levels(values: Array, count: int, low: int, high: int) -> tuple[Array, Array]:
    """A float16 for each `count` values, and the multiples of it that come nearest to them."""
    groups = np.moveaxis(values.reshape(len(values), -1, count), 2, 0)
    unit = _half(_extremes(groups) / (low or high))
    multiples = Grid(unit.astype(np.float32).repeat(count, axis=1), 0.0, low, high).nearest(values)
    return unit, multiples.astype(np.int8)

"""Primitives on weights that stay packed. Their results have the same bits on every target."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, INT32, Array
from qnn.ir import Tensor, define_op
from qnn.op.prim.base import Primitive
from qnn.op.prim.elementwise import Fma
from qnn.op.support.blocks import RUN, Blocks, LazyBlocks
from qnn.op.support.checks import require, require_dtype

#: The sizes that a block of x may have.
X_BLOCKS = (16, 32, 64, 128, 256)
#: Under this peak, 127 / peak might overflow.
LEAST_PEAK = 2.0**-120
#: The weights that the interpreter widens at once.
_SLAB = 1 << 22


def quantize_blocks(x: Array, block: int) -> tuple[Array, Array]:
    """Rows as whole floats that int8 holds, and the scale of each block."""
    if x.dtype == INT8:
        return x.astype(FLOAT32), np.ones((len(x), x.shape[1] // block), FLOAT32)
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    peak = np.abs(blocks).max(-1, keepdims=True)
    usable = (peak >= LEAST_PEAK) & (peak < np.inf)
    steps = np.where(usable, np.rint(blocks * (np.float32(127) / peak)), 0)
    return steps.reshape(x.shape), peak[..., 0] / np.float32(127)


@define_op("prim.blocked_matmul")
@attrs.frozen
class BlockedMatMul(Primitive):
    """float32 x times the transpose of `weights`, whose padded width it has. Sums run in order.

    Without `x_block`, each product of floats is rounded and then added.

    With it, each so many elements of x become integers, by x * (127 / peak) rounded to even, under
    the scale peak / 127. Where a block of x meets one of weights, the integers' products are summed
    exactly, and one fused multiply-add scales that into the total. Another adds the weights'
    offset, less scale * zero_point, times the scaled sum of x. A block of x that is not finite
    makes its row NaN. x may also be int8, and is then taken as it is, under a scale of 1.
    """

    weights: Blocks | LazyBlocks
    x_block: int | None = None

    def infer(self, x: Tensor) -> Tensor:
        encoding, (filters, columns) = self.weights.encoding, self.weights.shape
        require_dtype("x", x, FLOAT32, *[INT8] if self.x_block else [])
        width = encoding.padded(columns)
        require(x.rank >= 1 and x.shape[-1] == width, "x", x, f"rows of {width}")
        if self.x_block is not None:
            sizes = [size for size in X_BLOCKS if max(encoding.block, RUN) % size == 0]
            allowed = [] if encoding.is_float else sizes
            require(self.x_block in allowed, "x_block", self.x_block, f"one of {[None, *allowed]}")
        return Tensor((*x.shape[:-1], filters), FLOAT32)

    def evaluate(self, x: Array) -> Array:
        rows, filters = x.reshape(-1, x.shape[-1]), self.weights.shape[0]
        count = max(_SLAB // x.shape[-1], 1)
        slabs = (np.arange(at, min(at + count, filters)) for at in range(0, filters, count))
        parts = [self._product(rows, self.weights.rows(slab).padded()) for slab in slabs]
        return np.concatenate(parts, 1).reshape(*x.shape[:-1], filters)

    def _product(self, x: Array, w: Blocks) -> Array:
        total = np.zeros((len(x), w.shape[0]), FLOAT32)
        if self.x_block is None:
            for column, weights in zip(x.T, np.ascontiguousarray(w.real().T), strict=True):
                total += column[:, None] * weights
            return total
        steps, x_scales = quantize_blocks(x, self.x_block)
        scales, fma, group = w.by_block("scale"), Fma().evaluate, min(w.block, self.x_block)
        offsets = None if w.offset is None else w.by_block("offset")
        if w.zero_point is not None:
            shift = scales * w.by_block("zero_point")
            offsets = -shift if offsets is None else offsets - shift
        for start in range(0, x.shape[1], group):
            part, x_scale = steps[:, start : start + group], x_scales[:, [start // self.x_block]]
            # These sums stay under 2^24, so float32 holds them. Adding 0 makes a zero positive.
            sums = part @ w.values[:, start : start + group].T.astype(FLOAT32) + 0
            total = fma(sums, scales[:, start // w.block] * x_scale, total)
            if offsets is not None:
                x_sum = (part.sum(1, keepdims=True) + 0) * x_scale
                total = fma(offsets[:, start // w.block], x_sum, total)
        return total


@define_op("prim.blocked_gather")
@attrs.frozen
class BlockedGather(Primitive):
    """The padded rows of `weights` at int32 indices, as float32. Indices are clamped."""

    weights: Blocks | LazyBlocks

    def infer(self, indices: Tensor) -> Tensor:
        require_dtype("indices", indices, INT32)
        width = self.weights.encoding.padded(self.weights.shape[1])
        return Tensor((*indices.shape, width), FLOAT32)

    def evaluate(self, indices: Array) -> Array:
        if not indices.size:
            return np.zeros(
                (*indices.shape, self.weights.encoding.padded(self.weights.shape[1])), FLOAT32
            )
        picked = self.weights.rows(np.clip(indices.ravel(), 0, self.weights.shape[0] - 1))
        return picked.padded().real().reshape(*indices.shape, -1)

"""Layers of floats whose weights stay quantized, with a scale for each block or row."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.ir import Op, Operand, Tensor, Value, define_op, dims
from qnn.ir.node import as_value
from qnn.op import nn, prim
from qnn.op.builder import Builder, Declined, qtype_of
from qnn.op.lowering import lowering
from qnn.op.nn.layers.linear import dense_shape
from qnn.op.prim.blocked import X_BLOCKS
from qnn.op.support.blocks import RUN, Blocks, LazyBlocks, fits_blocks
from qnn.op.support.checks import any_quantized, require, require_dtype

_b = Builder()


def product(x: Value, weights: Blocks | LazyBlocks, x_block: int | None) -> Value:
    """x @ weights.T, in primitives."""
    columns = weights.shape[1]
    x = _b.pad(x, [*[(0, 0)] * (x.rank - 1), (0, weights.encoding.padded(columns) - columns)], 0)
    return prim.BlockedMatMul(weights, x_block)(x)


def look_up(weights: Blocks | LazyBlocks, indices: Value) -> Value:
    """Rows of `weights`, in primitives. An index that is out of range is an error."""
    rows = prim.BlockedGather(weights)(_b.gather(_b.iota(weights.shape[0]), indices, 0))
    return _b.slice(rows, -1, 0, weights.shape[1])


def integer_product(b: Builder, x: Value, w: Value, x_zero: Value | None) -> Value:
    """(x - x_zero) @ w.T in int32, for int8 rows and symmetric w. Narrow weights stay packed."""
    bits, data = qtype_of(w).bits, w.data
    # The blocked product adds in float32, which is exact up to 2^24.
    is_exact = data is not None and data.size and data.shape[1] * 128 << (bits - 1) <= 2**24
    if b.target is None or data is None or bits >= 8 or not is_exact:
        return b.matmul(x, b.transpose(b.raw(w), (1, 0)), 0 if x_zero is None else x_zero)
    weights = Blocks.of(data, attrs.evolve(qtype_of(w), scale=1, zero_point=0, axis=None))
    total = b.cast(product(x, weights, RUN), INT32)
    return total if x_zero is None else total - b.cast(x_zero, INT32) * data.sum(1, dtype=INT32)


def _check_weights(w: Tensor) -> None:
    fits = dims.is_static(w.shape) and fits_blocks(dims.static(w.shape), any_quantized("w", w))
    takes = "a matrix of 8 bits or fewer, whose blocks are whole rows or multiples of 16 in a row"
    require(fits, "w", w, takes)


@define_op("qnn.blocked_dense")
@attrs.frozen
class BlockedDense(Op):
    """float32 x @ w.T + bias, for constant quantized weights (out, in) that stay packed.

    With `x_block`, x is quantized to int8 as it runs, with a scale for each so many elements, and
    the products are of integers. It is 16 or 32, or a power of two up to 256 that divides the
    weights' block. The sums are those of `prim.blocked_matmul`.
    """

    x_block: int | None = RUN

    def infer(self, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        require_dtype("x", x, FLOAT32)
        _check_weights(w)
        require(self.x_block in (None, *X_BLOCKS), "x_block", self.x_block, f"one of {X_BLOCKS}")
        block, size = any_quantized("w", w).block, self.x_block or RUN
        require(size <= RUN or not (block or size) % size, "x_block", size, f"a part of {block}")
        if bias is not None:
            require_dtype("bias", bias, FLOAT32)
            require(bias.shape == w.shape[:1], "bias", bias, f"the shape {w.shape[:1]}")
        return Tensor(dense_shape(x, w), FLOAT32)

    def reference(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return np.asarray(x @ w.T + bias)

    def in_float(self) -> Op:
        return nn.Dense()


@lowering(BlockedDense)
def dense_as_blocked_matmul(
    b: Builder, op: BlockedDense, x: Value, w: Value, bias: Value | None = None
) -> Value | Declined:
    if w.data is None:
        return b.decline("w is no constant")
    total = product(x, Blocks.of(w.data, qtype_of(w), op.x_block or RUN), op.x_block)
    return total if bias is None else total + bias


@define_op("qnn.blocked_gather")
@attrs.frozen
class BlockedGather(Op):
    """The rows of a constant quantized matrix at `indices`, as float32. The matrix stays packed."""

    def infer(self, w: Tensor, indices: Tensor) -> Tensor:
        _check_weights(w)
        require(indices.dtype.kind in "iu", "indices", indices, "integers")
        return Tensor((*indices.shape, w.shape[1]), FLOAT32)

    def reference(self, w: Array, indices: Array) -> Array:
        return prim.Gather(0).evaluate(w, indices)

    def in_float(self) -> Op:
        return prim.Gather(0)


@lowering(BlockedGather)
def gather_packed_rows(b: Builder, op: BlockedGather, w: Value, indices: Value) -> Value | Declined:
    if w.data is None:
        return b.decline("w is no constant")
    return look_up(Blocks.of(w.data, qtype_of(w)), indices)


def blocked_dense(
    x: Value, w: Value, bias: Value | None = None, *, x_block: int | None = RUN
) -> Value:
    """A dense layer of float32 whose constant weights (out, in) stay packed.

    x is quantized to int8 in blocks of `x_block` as the model runs. None keeps it float.
    """
    return BlockedDense(x_block)(x, w, *([] if bias is None else [bias]))


def blocked_gather(w: Value, indices: Operand) -> Value:
    """Rows of constant weights that stay packed, as float32."""
    return BlockedGather()(w, as_value(indices, INT32))

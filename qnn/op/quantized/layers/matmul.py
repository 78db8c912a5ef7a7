"""The product of two quantized stacks of matrices."""

import attrs
import numpy as np

from qnn.dtypes import INT32, INT64, Array
from qnn.ir import Op, QType, Tensor, Value, define_op
from qnn.op import nn, runtimes
from qnn.op.builder import Builder, qtype_of
from qnn.op.lowering import lowering
from qnn.op.prim.anchor import matmul_shape
from qnn.op.quantized.layers.linear import NARROW
from qnn.op.quantized.quantization import check_output
from qnn.op.rounding import Rounding
from qnn.op.support.checks import per_tensor, quantized, require


@define_op("qnn.batch_matmul")
@attrs.frozen
class BatchMatmul(Op):
    """x @ w, for x shaped (..., m, k) and w shaped (..., k, n). Leading axes broadcast.

    x has one scale; w has one, or one per column. The result is the int32 accumulator. Given
    `out`, the op requantizes by itself, and sums 16-bit operands in 64 bits.
    """

    free_output = True
    out: QType | None = None
    rounding: Rounding = Rounding.HALF_AWAY

    def infer(self, x: Tensor, w: Tensor) -> Tensor:
        shape = matmul_shape(x, w)
        scale = per_tensor("x", x, *NARROW).scale * quantized("w", w, *NARROW).scale
        by_column = w.channel_axis in (None, w.rank - 1)
        require(by_column, "w", w, "per-axis parameters only on the last axis")
        if self.out is None:
            return Tensor(shape, QType(INT32, scale, 0, len(shape) - 1 if np.ndim(scale) else None))
        check_output(self.out, self.rounding)
        return Tensor(shape, self.out)

    def reference(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)

    def in_float(self) -> Op:
        return nn.MatMul()

    @property
    def arithmetic(self) -> str | None:
        return runtimes.of_rescale(self.rounding)


@lowering(BatchMatmul)
def batch_matmul_as_matmul(b: Builder, op: BatchMatmul, x: Value, w: Value) -> Value:
    left, right = qtype_of(x), qtype_of(w)
    wide = op.out is not None and max(x.dtype.itemsize, w.dtype.itemsize) > 1
    total = b.matmul(x, w, left.zero_point, right.zero_point, dtype=INT64 if wide else INT32)
    if op.out is None:
        return total
    return b.rescale(total, left.scale * right.scale, op.out, op.rounding)


def batch_matmul(x: Value, w: Value) -> Value:
    """The int32 accumulator of x @ w, as `numpy.matmul` pairs them. Neither need be constant."""
    return BatchMatmul()(x, w)

"""How LiteRT and tflite-micro depart from the quantized LSTM's most accurate step."""

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import FLOAT32, INT16, INT32, Array
from qnn.ir import QType, Value
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.quantized.layers.lstm import Lstm, loop_over_time
from qnn.op.quantized.layers.lstm_cell import Cell
from qnn.op.rounding import double_round
from qnn.op.runtimes import TFLITE, TFLITE_MICRO
from qnn.op.support import fixed_point


class MicroCell(Cell):
    """tflite-micro saturates each term of a sum, and rounds its products twice."""

    def join(self, projected: Value, recurrent: Value) -> Value:
        return self.int16(self.int16(projected) + self.int16(recurrent))

    def shift(self, product: Value, count: int) -> Value:
        return self.int16(double_round(product, 2**30, 1 - count))

    def clip(self, steps: Value, limit: float | None, qtype: QType) -> Value:
        return super().clip(steps, limit and min(limit, 32767 * qtype.scale), qtype)


class LiteRtCell(Cell):
    """LiteRT forms its ratios in float32, saturates as it goes, and uses polynomials."""

    def ratio(self, first: ArrayLike, second: ArrayLike, divisor: ArrayLike) -> Array:
        with np.errstate(all="ignore"):
            ratio = np.multiply(first, second, dtype=FLOAT32) / np.asarray(divisor, FLOAT32)
        return np.asarray(np.nan_to_num(ratio))

    def join(self, projected: Value, recurrent: Value) -> Value:
        return self.int16(self.int16(projected) + recurrent)

    def clip(self, steps: Value, limit: float | None, qtype: QType) -> Value:
        """It bounds the stored integers, as if their zero point were 0."""
        bound = min(int(self.ratio(limit or 0.0, 1, qtype.scale)), np.iinfo(qtype.dtype).max)
        if bound == 0:
            return steps
        return self.b.clamp(steps, -bound - qtype.zero_point, bound - qtype.zero_point)

    def before_projection(
        self, steps: Value, inner: QType, bias: Value | None
    ) -> tuple[Value, Value | None]:
        """It negates the zero point, which then need not fit the type, so it joins the bias."""
        b, w = self.b, self.given["projection"]
        offset = b.reshape(b.reduce("sum", w, [1], INT32), w.shape[:1]) * inner.zero_point
        hidden = b.narrow(steps - inner.zero_point, attrs.evolve(inner, zero_point=0))
        return hidden, offset if bias is None else b.cast(offset, bias.dtype) + b.raw(bias)

    def mean_square(self, total: Value, count: int) -> Value:
        return total * (2**20 // count)

    def logistic(self, total: Value) -> Value:
        return self.b.cast(fixed_point.logistic(self.b.cast(total, INT16), 3), INT32)

    def tanh(self, x: Value, exponent: int) -> Value:
        if not -15 <= exponent <= -9:  # LiteRT has no tanh for these.
            return super().tanh(x, exponent)
        return self.b.cast(fixed_point.tanh(self.b.cast(x, INT16), 15 + exponent), INT32)


@lowering(Lstm, arithmetic=TFLITE)
def loop_with_runtime_cell(b: Builder, op: Lstm, *operands: Value) -> list[Value]:
    cell = MicroCell if op.arithmetic == TFLITE_MICRO else LiteRtCell
    return loop_over_time(b, op, *operands, kind=cell)

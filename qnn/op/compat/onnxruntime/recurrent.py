"""DynamicQuantizeLSTM."""

from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT8, UINT8
from qnn.ir import Op, Tensor, Value, define_op
from qnn.op import nn
from qnn.op.builder import Builder, qtype_of
from qnn.op.compat.onnxruntime.dynamic import DynamicQuantize
from qnn.op.lowering import lowering
from qnn.op.nn.layers.recurrent import Calculator, run_steps
from qnn.op.runtimes import ONNXRUNTIME
from qnn.op.support.checks import quantized, require


def _as_float(role: str, w: Tensor) -> Tensor:
    quantized(role, w, INT8, UINT8)
    require(w.channel_axis in (None, 0), role, w, "per-axis parameters only on axis 0")
    return Tensor(w.shape, FLOAT32)


@define_op("qnn.dynamic_lstm")
@attrs.frozen(kw_only=True)
class DynamicLstm(nn.Lstm):
    """`nn.lstm` with 8-bit w and r, and no projection.

    The whole of x is quantized over its own range, and so is the hidden state at each step.
    """

    arithmetic = ONNXRUNTIME

    def infer(self, x: Tensor, w: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
        require("projection" not in self.extras, "extras", self.extras, "no projection")
        floats = [_as_float("r", r) for r in operands[:1]]
        return nn.Lstm.infer(self, x, _as_float("w", w), *floats, *operands[1:])


class _DynamicCalculator(Calculator):
    def __call__(self, role: str, op: Op, *operands: Any) -> Any:
        if not isinstance(op, nn.Dense):
            return super().__call__(role, op, *operands)
        b, (x, w, *bias) = Builder(), operands
        integers, scale, zero = DynamicQuantize().apply(x)
        total = b.matmul(integers, b.transpose(b.raw(w), (1, 0)), zero, qtype_of(w).zero_point)
        return sum(bias, b.cast(total, FLOAT32) * (scale * np.asarray(qtype_of(w).scale)))


@lowering(DynamicLstm)
def loop_with_dynamic_layers(b: Builder, op: DynamicLstm, *operands: Value) -> list[Value]:
    return run_steps(b, op, _DynamicCalculator(), *operands)

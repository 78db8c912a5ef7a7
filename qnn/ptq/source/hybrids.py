"""Turns layers with integer weights and float data back into float layers."""

from typing import Any

from qnn.dtypes import FLOAT32
from qnn.ir import Value, const
from qnn.op.compat.tflite import hybrid
from qnn.op.quantized.layers.blocked import BlockedDense, BlockedGather
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

DEQUANTIZE_WEIGHTS = Pass("dequantize_weights")


@DEQUANTIZE_WEIGHTS.rule((*hybrid.LAYERS, BlockedDense, BlockedGather), exact=False)
def hybrid_as_float(b: Rewriter, op: Any, *operands: Value) -> Answer:
    if any(x.qtype and x.data is None for x in operands):
        return b.decline("its weights are not constants")
    return tuple(op.in_float().apply(*map(_dequantized, operands)))


def _dequantized(value: Value) -> Value:
    if value.qtype is None or value.data is None:
        return value
    return const(value.qtype.to_real(value.data), FLOAT32, name=value.name)

"""Turns layers with integer weights and float data back into float layers."""

from collections.abc import Callable
from typing import Any

import attrs

from qnn.dtypes import FLOAT32
from qnn.ir import Op, Value, const
from qnn.op import nn
from qnn.op.compat.tflite import hybrid
from qnn.op.quantized.conv_transpose import Conv2dTranspose
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer
from qnn.transform.float_forms import float_form

_FLOAT_OPS: dict[type[Op], Callable[[Any], Op]] = {
    hybrid.HybridDense: lambda op: nn.Dense(),
    hybrid.HybridConv2d: lambda op: nn.Conv2d(op.strides, op.padding, op.dilation, op.groups),
    hybrid.HybridConv2dTranspose: lambda op: float_form(Conv2dTranspose(**attrs.asdict(op))),
    hybrid.HybridBatchMatmul: lambda op: nn.MatMul(),
    hybrid.HybridLstm: lambda op: nn.Lstm(
        **{field.name: getattr(op, field.name) for field in attrs.fields(nn.Lstm)}
    ),
}


DEQUANTIZE_WEIGHTS = Pass("dequantize_weights")


@DEQUANTIZE_WEIGHTS.rule(tuple(_FLOAT_OPS), exact=False)
def hybrid_as_float(b: Rewriter, op: Op, *operands: Value) -> Answer:
    if any(x.qtype and x.data is None for x in operands):
        return b.decline("its weights are not constants")
    return _FLOAT_OPS[type(op)](op).apply(*map(_dequantized, operands))


def _dequantized(value: Value) -> Value:
    if value.qtype is None or value.data is None:
        return value
    return const(value.qtype.to_real(value.data), FLOAT32, name=value.name)

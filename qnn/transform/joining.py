"""Makes one op of a layer and the requantize of its sums, as model files have it."""

from typing import Any

import attrs

from qnn.ir import Op, Value
from qnn.op.quantized.layers.linear import Linear
from qnn.op.quantized.layers.matmul import BatchMatmul
from qnn.op.quantized.quantization import Requantize
from qnn.rewrite import match, once
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

JOIN_REQUANTIZES = Pass("join_requantizes")
SUMS = match((Linear, BatchMatmul), "*operands", out=None, name="sums")


@JOIN_REQUANTIZES.rule(match(Requantize, once(SUMS)))
def join_requantize(b: Rewriter, op: Requantize, sums: Any, operands: tuple[Value, ...]) -> Answer:
    layer: Op = attrs.evolve(sums.node.op, out=op.out, rounding=op.rounding)
    return layer(*operands)

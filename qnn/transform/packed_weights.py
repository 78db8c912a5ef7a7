"""Keeps narrow and blocked weights packed, where a float layer reads them through a dequantize.

The layer still computes in float, so results change only by the order of a sum.
"""

from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32
from qnn.ir import Op, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.quantized.layers.blocked import BlockedDense, BlockedGather
from qnn.op.quantized.quantization import Dequantize
from qnn.op.support.blocks import fits_blocks
from qnn.rewrite import constant, either, match
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

KEEP_PACKED = Pass("keep_packed")

_STORED = match(Dequantize, constant("w"))
_MATRIX = either(_STORED, match(prim.Transpose, _STORED, axes=(1, 0)))
_UNFIT = "the weights are neither narrow nor in blocks that a kernel takes"


def _packable(w: Value, reals: Value) -> Value | None:
    """The constant that `reals` were dequantized from, with the same order of axes."""
    qtype = qtype_of(w)
    if w.data is None or (qtype.bits >= 8 and qtype.block is None):
        return None
    if reals.node is not None and isinstance(reals.node.op, prim.Transpose):
        fields = ("scale", "zero_point", *["offset"] * (qtype.offset is not None))
        turned: dict[str, Any] = {field: np.transpose(getattr(qtype, field)) for field in fields}
        axis = None if qtype.axis is None else 1 - qtype.axis % 2
        w = const(w.data.T, attrs.evolve(qtype, axis=axis, **turned), name=w.name)
    return w if fits_blocks(dims.static(w.shape), qtype_of(w)) else None


@KEEP_PACKED.rule(match(nn.Dense, "x", _MATRIX, "*bias", name="y"))
def packed_dense(b: Rewriter, op: Op, x: Value, w: Value, y: Value) -> Answer:
    assert y.node is not None
    _, reals, *bias = y.node.inputs
    if x.dtype != FLOAT32 or (packed := _packable(w, reals)) is None:
        return b.decline(_UNFIT)
    return BlockedDense(None)(x, packed, *bias)


@KEEP_PACKED.rule(match(prim.Gather, _MATRIX, "indices", axis=0, name="y"))
def packed_gather(b: Rewriter, op: Op, w: Value, indices: Value, y: Value) -> Answer:
    assert y.node is not None
    packed = _packable(w, y.node.inputs[0])
    return b.decline(_UNFIT) if packed is None else BlockedGather()(packed, indices)

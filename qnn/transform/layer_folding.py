"""Folds a batch norm, or any constant scale or shift by channel, into the float layer before it.

Results change only by float rounding. A layer whose weights are not constants is left alone.
"""

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Op, Value, const
from qnn.ir.ownership import adopt
from qnn.op import nn
from qnn.rewrite import constant, either, match, once
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.outcome import Answer

FOLD_LAYERS = Pass("fold_layers", is_open=True)

_KINDS = (nn.Conv2d, nn.Conv2dTranspose, nn.Dense)
_LAYER = once(match(_KINDS, "x", constant("w"), "*bias", name="layer"))
_C = constant("c")


@FOLD_LAYERS.rule(match(nn.Mul, _LAYER, _C, any_order=True))
def fold_scale(b: Rewriter, op: Op, layer: Value, c: Value) -> Answer:
    return _folded(b, layer, _wide(c), np.zeros(1), "")


@FOLD_LAYERS.rule(either(match(nn.Add, _LAYER, _C, any_order=True), match(nn.Sub, _LAYER, _C)))
def fold_shift(b: Rewriter, op: Op, layer: Value, c: Value) -> Answer:
    return _folded(b, layer, np.ones(1), -_wide(c) if isinstance(op, nn.Sub) else _wide(c), c.name)


@FOLD_LAYERS.rule(match(nn.Sub, _C, _LAYER))
def fold_negation(b: Rewriter, op: Op, layer: Value, c: Value) -> Answer:
    return _folded(b, layer, -np.ones(1), _wide(c), c.name)


@FOLD_LAYERS.rule(match(nn.BatchNorm, _LAYER, *map(constant, ("gain", "c", "mean", "variance"))))
def fold_batch_norm(
    b: Rewriter, op: nn.BatchNorm, layer: Value, gain: Value, c: Value, mean: Value, variance: Value
) -> Answer:
    with np.errstate(all="ignore"):
        scale = _wide(gain) / np.sqrt(_wide(variance) + op.epsilon)
        return _folded(b, layer, scale, _wide(c) - _wide(mean) * scale, c.name)


def _wide(value: Value) -> Array:
    return np.asarray(value.data, np.float64)


def _folded(b: Rewriter, layer: Value, scale: Array, shift: Array, shift_name: str) -> Answer:
    assert layer.node is not None
    x, w, *bias = layer.node.inputs
    assert w.data is not None
    if bias and bias[0].data is None:
        return b.decline("the layer's bias is no constant")
    leading = (*scale.shape[:-1], *shift.shape[:-1])
    if b.node.outputs[0].shape != layer.shape or any(size != 1 for size in leading):
        return b.decline("the constant is not one number for each channel")
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        return b.decline("the constant is not finite")
    with np.errstate(all="ignore"):
        total = shift.ravel() + scale.ravel() * (_wide(*bias) if bias else np.zeros(len(w.data)))
        if (scale != 1).any():
            weights = w.data * scale.astype(w.dtype).reshape(-1, *[1] * (w.rank - 1))
            w = const(adopt(weights), name=w.name)
    name = (bias[0].name if bias else "") or shift_name
    return layer.node.op(x, w, const(total, w.dtype, name=name))

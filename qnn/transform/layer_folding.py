"""Folds a batch norm, or any constant scale or shift by channel, into the float layer before it.

Results change only by float rounding. A layer whose weights are not constants is left alone.
"""

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Graph, Node, Value, const
from qnn.ir.rewrite import rewrite
from qnn.op import nn

_LAYERS = (nn.Conv2d, nn.Conv2dTranspose, nn.Dense)


def fold_into_layers(graph: Graph) -> Graph:
    """Return `graph` with what can be folded into a convolution or a dense layer folded."""
    users, results = graph.users(), set(graph.results)

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        for index, (old, new) in enumerate(zip(node.inputs[:2], operands, strict=False)):
            if _is_layer(new) and len(users[old]) == 1 and old not in results:
                others = [each.data for at, each in enumerate(operands) if at != index]
                line = _line(node, index, [each for each in others if each is not None], new)
                shift = operands[2] if isinstance(node.op, nn.BatchNorm) else operands[index - 1]
                name = "" if isinstance(node.op, nn.Mul) else shift.name
                return None if line is None else _folded(new, *line, name)
        return None

    return rewrite(graph, rule)


def _is_layer(value: Value) -> bool:
    node = value.node
    if node is None or not isinstance(node.op, _LAYERS):
        return False
    return all(operand.data is not None for operand in node.inputs[1:])


def _line(node: Node, index: int, constants: list[Array], x: Value) -> tuple[Array, Array] | None:
    """The scale and shift that a node applies to the channels of x, its operand at `index`."""
    if not constants or len(constants) < len(node.inputs) - 1 or node.outputs[0].shape != x.shape:
        return None
    if not isinstance(node.op, nn.BatchNorm | nn.Add | nn.Sub | nn.Mul):
        return None
    if any(size != 1 for each in constants for size in each.shape[:-1]):
        return None
    first, *rest = (each.astype(np.float64).ravel() for each in constants)
    if isinstance(node.op, nn.BatchNorm):
        bias, mean, variance = rest
        with np.errstate(all="ignore"):
            scale = first / np.sqrt(variance + node.op.epsilon)
            return (scale, bias - mean * scale) if index == 0 else None
    if isinstance(node.op, nn.Mul):
        return first, np.zeros(1)
    if isinstance(node.op, nn.Sub):
        return (np.ones(1), -first) if index == 0 else (-np.ones(1), first)
    return np.ones(1), first


def _folded(result: Value, scale: Array, shift: Array, shift_name: str) -> Value | None:
    assert result.node is not None
    x, w, *bias = result.node.inputs
    assert w.data is not None
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        return None
    old_bias = bias[0].data if bias and bias[0].data is not None else np.zeros(len(w.data))
    with np.errstate(all="ignore"):
        if (scale != 1).any():
            factor = scale.astype(w.dtype).reshape(-1, *[1] * (w.rank - 1))
            weights = w.data * factor
            weights.flags.writeable = False
            w = const(weights, name=w.name)
        total = shift + scale * old_bias
    name = (bias[0].name if bias else "") or shift_name
    return result.node.op(x, w, const(total, w.dtype, name=name))

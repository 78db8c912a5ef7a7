"""Worst-case ranges for the components of a recurrent layer that was left whole in profiling.

They follow from the weights and from the ranges of the layer's input and results. They are loose,
which the 16 bits of those components can afford.
"""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import FLOAT32, Array
from qnn.ir import Node, Value
from qnn.op import nn
from qnn.op.nn.base import Unary
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.source.decomposition import Recurrence

#: Only the last step's cell was seen. Earlier steps are allowed this multiple of it.
_CELL_MARGIN = 8


def estimate(loop: Node, seen: Callable[[Value], Histogram]) -> dict[Value, Histogram]:
    """A histogram of just two ends, for each tensor that `seen` does not know."""
    op = loop.op
    assert isinstance(op, Recurrence)
    found: dict[Value, Array] = {}

    def ends(value: Value) -> Array:
        if value in found:
            return found[value]
        histogram = seen(value)
        return np.array([min(histogram.low, 0), max(histogram.high, 0)])

    projection = loop.inputs[op.carries]
    assert projection.node is not None
    found[projection] = _result_ends(projection.node, ends)
    states = [ends(loop.outputs[op.carries])]
    states += [np.abs(ends(x)).max() * _CELL_MARGIN * np.array([-1, 1]) for x in loop.outputs[1:]]
    known = dict(zip(op.body.outputs[: op.carries], states, strict=False))
    for at, (inner, outer) in enumerate(zip(op.body.inputs, loop.inputs, strict=True)):
        if inner.dtype == FLOAT32:
            found[inner] = _hull(ends(outer), *states[: op.carries][at : at + 1])
    for node in op.body.nodes:
        result = node.outputs[0]
        if result.dtype == FLOAT32:
            found[result] = known[result] if result in known else _result_ends(node, ends)
    return {value: Histogram.of(each) for value, each in found.items()}


def _hull(*numbers: Array) -> Array:
    joined = np.concatenate([np.ravel(each) for each in numbers])
    return np.array([joined.min(), joined.max()])


def _result_ends(node: Node, ends: Callable[[Value], Array]) -> Array:
    op = node.op
    x, *others = (ends(value) for value in node.inputs if value.dtype == FLOAT32)
    if isinstance(op, Unary):
        with np.errstate(over="ignore"):
            return _hull(np.asarray(op.reference(np.linspace(x[0], x[1], 1025))))
    if isinstance(op, nn.Add | nn.Sub | nn.Mul):
        return _hull(np.asarray(op.reference(x[:, None], others[0])))
    if not isinstance(op, nn.Dense | nn.LayerNorm):
        return _hull(x, *others)  # a slice or a selection
    w, gain = node.inputs[1], np.abs(others[0]).max()
    width = w.shape[-1]
    assert isinstance(width, int)
    if isinstance(op, nn.LayerNorm):
        reach = np.sqrt(width) * gain
    else:
        reach = np.abs(x).max() * (width * gain if w.data is None else np.abs(w.data).sum(1).max())
    return np.asarray(np.array([-reach, reach]) + sum(others[1:]))

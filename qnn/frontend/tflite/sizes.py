"""Reads shapes that a model computes from open dimensions."""

import math

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Node, Shape, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.op import prim
from qnn.transform.canonicalization import constant_value

_MOVING = (prim.Identity, prim.Reshape, prim.Slice, prim.Concat, prim.Broadcast)
_ARITHMETIC = (prim.Add, prim.Sub, prim.Mul)
#: Sizes are Python objects here, so only small tensors are followed.
_MOST_ENTRIES = 1024


def symbolic_sizes(value: Value) -> Shape | None:
    """The entries of an integer tensor made of open sizes and constants, or None."""
    known: dict[Value, Array] = {}
    for node in nodes_behind([value]):
        if not isinstance(node.op, prim.Sizes) and not any(each in known for each in node.inputs):
            continue
        if node.outputs[0].dtype.kind != "i" or not all(
            map(_is_small, (*node.inputs, *node.outputs))
        ):
            return None
        operands = [known[v] if v in known else constant_value(v) for v in node.inputs]
        arrays = [each for each in operands if each is not None]
        result = _evaluate(node, arrays) if len(arrays) == len(operands) else None
        if result is None:
            return None
        known[node.outputs[0]] = np.asarray(result, object)
    return dims.as_shape(known[value].ravel().tolist()) if value in known else None


def _is_small(value: Value) -> bool:
    return dims.is_static(value.shape) and math.prod(dims.static(value.shape)) <= _MOST_ENTRIES


def _evaluate(node: Node, operands: list[Array]) -> object:
    """The result as sizes, or None. An operand that holds open sizes has the dtype object."""
    op, sizes = node.op, [each.astype(object) for each in operands]
    if isinstance(op, prim.Sizes):
        return op.sizes
    if isinstance(op, prim.Cast):
        return sizes[0]
    if isinstance(op, _MOVING + _ARITHMETIC):
        return op.evaluate(*sizes)
    if isinstance(op, prim.Select):
        return np.where(operands[0], sizes[1], sizes[2])
    if isinstance(op, prim.Reduce) and op.kind == "prod":
        return np.prod(sizes[0], op.axes, keepdims=True)
    if isinstance(op, prim.Gather) and (indices := operands[1]).dtype != object:
        inside = ((indices >= 0) & (indices < sizes[0].shape[op.axis])).all()
        return sizes[0].take(indices, op.axis) if inside else None
    return None

"""Reads shapes that a model computes from open dimensions."""

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Shape, Value, dims
from qnn.ir.graph import nodes_behind
from qnn.op import prim

_MOVING = (prim.Identity, prim.Reshape, prim.Slice, prim.Concat)
_ARITHMETIC = (prim.Add, prim.Sub, prim.Mul)


def symbolic_sizes(value: Value) -> Shape | None:
    """The entries of an integer tensor made only of constants and sizes, or None."""
    known: dict[Value, Array] = {}
    for node in nodes_behind([value]):
        if any(each.data is None and each not in known for each in node.inputs):
            return None
        op, result = node.op, node.outputs[0]
        operands = [known[v] if v.data is None else v.data.astype(object) for v in node.inputs]
        if result.dtype.kind != "i":
            return None
        if isinstance(op, prim.Sizes):
            known[result] = np.array(op.sizes, object)
        elif isinstance(op, prim.Cast):
            known[result] = operands[0]
        elif isinstance(op, _MOVING + _ARITHMETIC):
            known[result] = np.asarray(op.evaluate(*operands), object)
        else:
            return None
    return dims.as_shape(known[value].ravel().tolist()) if value in known else None

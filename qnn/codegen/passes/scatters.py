"""Checks a scatter's indices before it stores anything, so that a bad one spoils no state."""

from qnn.dtypes import INT32, UINT64
from qnn.ir import Node, Value
from qnn.op import prim
from qnn.op.builder import Builder

_b = Builder()


def with_checked_indices(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    assert isinstance(node.op, prim.Scatter)
    size = x.shape[node.op.axis]
    if indices.shape != (0,):
        outside = _b.cast(_b.ge(_b.cast(indices, UINT64), _b.size(size, UINT64)), INT32)
        worst = outside if indices.shape == (1,) else _b.reduce("max", outside, [0])
        check = prim.Check(f"an index is out of range for {size} entries")
        indices = check(indices, _b.reshape(_b.le(worst, 0), ()))
        indices.name = node.name and f"{node.name}/indices"
    return node.op(x, indices, updates)

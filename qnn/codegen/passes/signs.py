"""Stores 8-bit tensors with the signedness that the target's dot instruction takes.

A tensor of the other kind is kept as `Flip` of its stored form, and each consumer that can use
the stored form does. The flips then vanish, or fuse into a neighbour's arithmetic.
"""

from qnn.codegen.passes.ops import Flip
from qnn.dtypes import INT8, INT32, UINT8, DType
from qnn.ir import Graph, Node, Value, dims
from qnn.ir.rewrite import rewrite
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.prim.movement import Movement
from qnn.transform.simplification import producer, shared_const

_b = Builder()


def flip(x: Value) -> Value:
    """Flip `x`, without a new node where that can be had."""
    if x.data is not None:
        return shared_const(Flip().evaluate(x.data))
    if node := producer(x, Flip):
        return node.inputs[0]
    if node := producer(x, prim.Pad):
        return node.op(*map(flip, node.inputs))
    return Flip()(x)


def prefer(graph: Graph, stored: DType) -> Graph:
    """Rewrite `graph` so that its 8-bit intermediates are of the dtype `stored`."""
    other, offset = (INT8, 128) if stored == UINT8 else (UINT8, -128)

    def rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        op, result = node.op, node.outputs[0]
        if isinstance(op, prim.Cast) and result.dtype == other and operands[0].dtype == INT32:
            return Flip()(_b.cast(operands[0] + offset, stored))
        if isinstance(op, prim.Lut) and result.dtype == other:
            return Flip()(op(operands[0], flip(operands[1])))
        data = operands[:1] if isinstance(op, prim.Gather) else operands
        if not any(value.dtype == other and producer(value, Flip) for value in data):
            return None
        if isinstance(op, prim.Cast):
            return _b.cast(_b.cast(flip(data[0]), INT32) - offset, op.dtype)
        if isinstance(op, Movement | prim.Min | prim.Max):
            return Flip()(op(*map(flip, data), *operands[len(data) :]))
        if isinstance(op, prim.Reduce | prim.ReduceWindow):
            return _reduced(op, flip(data[0]), offset)
        return None

    def naming_rule(node: Node, operands: tuple[Value, ...]) -> Value | None:
        """The next node usually cancels the flip, so the name must be on what lies before it."""
        result = rule(node, operands)
        if result is not None and (flipped := producer(result, Flip)):
            flipped.inputs[0].name = node.name
        return result

    return rewrite(graph, naming_rule)


def _reduced(op: prim.Reduce | prim.ReduceWindow, x: Value, offset: int) -> Value | None:
    shape = x.shape
    count = dims.product(
        op.size if isinstance(op, prim.ReduceWindow) else [shape[a] for a in op.axes]
    )
    if op.kind == "sum" and op.dtype == INT32 and isinstance(count, int) and count < 2**23:
        return op(x) - offset * count
    if op.kind not in ("max", "min") or op.dtype.itemsize > 1:
        return None
    if isinstance(op, prim.Reduce):
        return Flip()(_b.reduce(op.kind, x, op.axes))
    return Flip()(_b.reduce_window(op.kind, x, op.size, op.strides, op.dilation))

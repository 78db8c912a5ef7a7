"""Ops whose lowerings are loops, where ONNX has one operator."""

from qnn.dtypes import BOOL, INT32, INT64
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.writer import FileTensor, Writer, plain
from qnn.ir import Node
from qnn.op import nn, prim

#: The dtypes for which ONNX Runtime has all of these.
_COMMON = ("float32", "float64", "int32", "int64")
_REDUCTIONS = {"sum": "add", "prod": "mul"}


@emits(nn.TopK)
def top_k(w: Writer, op: nn.TopK, node: Node) -> Answer:
    (x,) = node.inputs
    if x.dtype.name == "uint64":
        return None
    if x.qtype or x.dtype.name not in _COMMON:
        values, indices = op.apply(b.cast(x, INT64 if x.dtype.itemsize > 2 else INT32))
        return [b.cast(values, x.dtype), indices]
    inputs, order = [w.get(x), w.add.sizes([op.k])], plain(x.rank)
    picked, found = w.add.results("TopK", inputs, [node.name, ""], largest=int(op.largest))
    return [FileTensor(picked, order), FileTensor(w.add.cast(found, INT64, INT32), order)]


@emits(nn.Cumulative)
def cumulative(w: Writer, op: nn.Cumulative, node: Node) -> Answer:
    (x,), order = node.inputs, w.order(node.inputs[0])
    if op.kind != "sum" or x.dtype.name not in _COMMON:
        return None
    axis = w.add.constant(order.index(op.axis % x.rank), INT64)
    options = {"exclusive": int(op.exclusive), "reverse": int(op.reverse)}
    return FileTensor(w.add("CumSum", w.get(x, order), axis, name=node.name, **options), order)


@emits(nn.ScatterND, nn.ScatterElements)
def scatter(w: Writer, op: nn.ScatterND | nn.ScatterElements, node: Node) -> Answer:
    x, indices, updates = node.inputs
    if x.qtype or x.dtype.name not in _COMMON or (isinstance(op, nn.ScatterND) and op.batch_dims):
        return None
    inputs = w.get(x), w.add.cast(w.get(indices), indices.dtype, INT64), w.get(updates)
    axis = op.axis if isinstance(op, nn.ScatterElements) else None
    reduction = _REDUCTIONS.get(op.reduction, op.reduction)
    name = w.add(type(op).__name__, *inputs, name=node.name, axis=axis, reduction=reduction)
    return FileTensor(name, plain(x.rank))


@emits(prim.Scatter)
def scatter_entries(w: Writer, op: prim.Scatter, node: Node) -> Answer:
    """Not as ScatterND, which ONNX Runtime applies in any order."""
    x, indices, updates = node.inputs
    if x.qtype or updates.qtype:
        return op(b.raw(x), indices, b.raw(updates))
    axis = op.axis % x.rank
    positions = w.add.cast(w.get(indices), indices.dtype, INT64)
    if later := [at + 1 for at in range(x.rank - axis - 1)]:
        positions = w.add("Unsqueeze", positions, w.add.sizes(later))
    inputs = w.get(x), w.add("Expand", positions, w.add.sizes(updates.shape)), w.get(updates)
    reduction = _REDUCTIONS.get(op.combine, op.combine)
    name = w.add("ScatterElements", *inputs, name=node.name, axis=axis, reduction=reduction)
    return FileTensor(name, plain(x.rank))


@emits(nn.NonZero)
def non_zero(w: Writer, op: nn.NonZero, node: Node) -> Answer:
    (x,), add = node.inputs, w.add
    found = add("Squeeze", add("NonZero", add.cast(w.get(x), x.dtype, BOOL)), add.sizes([0]))
    widths = add(
        "Concat", add.sizes([0]), add("Sub", add.sizes(x.shape), add("Shape", found)), axis=0
    )
    return [FileTensor(add("Pad", found, widths), (0,)), FileTensor(add("Size", found), ())]

"""Ops that make, pick or move elements."""

from typing import Any

import attrs

from qnn.dtypes import FLOAT32, INT64
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.writer import FileTensor, Order, Writer, is_activation, plain
from qnn.ir import Node, Shape, Size, Value, dims
from qnn.op import nn, prim
from qnn.op.builder import qtype_of

#: The dtypes that ONNX Runtime's Pad lacks.
_UNPADDABLE = ("int16", "uint16")


@emits(prim.Identity)
def identity(w: Writer, op: prim.Identity, node: Node) -> Answer:
    (x,) = node.inputs
    order, shifted = w.order(x), x in w.held and w.held[x].shifted and is_activation(op.qtype)
    return FileTensor(w.get(x, order, shifted), order, shifted)


@emits(prim.Sizes)
def sizes(w: Writer, op: prim.Sizes, node: Node) -> Answer:
    return FileTensor(w.add.sizes(op.sizes), (0,))


@emits(prim.Iota)
def iota(w: Writer, op: prim.Iota, node: Node) -> Answer:
    start, step = w.add.constant(0, INT64), w.add.constant(1, INT64)
    indices = w.add("Range", start, w.add("Squeeze", w.add.sizes([op.length])), step)
    return FileTensor(w.add.cast(indices, INT64, op.dtype), (0,))


@emits(prim.Transpose)
def transpose(w: Writer, op: prim.Transpose, node: Node) -> Answer:
    (x,) = node.inputs
    order = w.order(x)
    held = w.held.get(x) or FileTensor(w.get(x, order), order)
    return attrs.evolve(held, order=tuple(map(op.axes.index, order)))


def _carried_order(order: Order, old: Shape, new: Shape) -> Order | None:
    """The result's order, if a reshape only adds or drops axes of size 1 and so moves nothing."""
    before, after = ([at for at, size in enumerate(shape) if size != 1] for shape in (old, new))
    if [old[at] for at in before] != [new[at] for at in after]:
        return None
    carried = [after[before.index(axis)] for axis in order if axis in before]
    for axis in reversed(range(len(new))):
        if axis not in after:
            following = carried.index(axis + 1) if axis + 1 < len(new) else len(carried)
            carried.insert(following if axis else 0, axis)
    return tuple(carried)


@emits(prim.Reshape)
def reshape(w: Writer, op: prim.Reshape, node: Node) -> Answer:
    x, shape = node.inputs[0], node.outputs[0].shape
    carried = _carried_order(w.order(x), x.shape, shape)
    source, order = (w.order(x), carried) if carried else (plain(x.rank), plain(len(shape)))
    wanted: list[Size] = [shape[axis] for axis in order]
    if sum(not isinstance(size, int) for size in wanted) == 1 and 0 not in wanted:
        wanted = [size if isinstance(size, int) else -1 for size in wanted]
    literal = {} if -1 in wanted or (dims.is_static(wanted) and all(wanted)) else {"allowzero": 1}
    return attrs.evolve(
        w.move("Reshape", node, source, w.add.sizes(wanted), **literal), order=order
    )


@emits(prim.Broadcast)
def broadcast(w: Writer, op: prim.Broadcast, node: Node) -> Answer:
    (x,), rank = node.inputs, len(op.shape)
    source = w.order(x) if x.rank == rank else plain(x.rank)
    order = source if x.rank == rank else plain(rank)
    shape = w.add.sizes([op.shape[axis] for axis in order])
    return attrs.evolve(w.move("Expand", node, source, shape), order=order)


@emits(prim.Slice)
def slice_axes(w: Writer, op: prim.Slice, node: Node) -> Answer:
    (x,) = node.inputs
    order = w.order(x)
    cuts: list[Shape] = []
    for at, axis in enumerate(order):
        start, size, step = op.starts[axis], op.sizes[axis], op.steps[axis]
        if size == 0:
            cuts.append((0, 0, at, 1))
        elif (start, size, step) != (0, x.shape[axis], 1):
            end = start + (size - 1) * step + 1
            # Going down, the end counts from the back, since -1 would mean the last element.
            cuts.append((start, end if step > 0 else end - 2 - x.shape[axis], at, step))
    if not cuts:
        return x
    return w.move("Slice", node, order, *map(w.add.sizes, zip(*cuts, strict=True)))


@emits(prim.Concat)
def concat(w: Writer, op: prim.Concat, node: Node) -> Answer:
    order = w.common_order(*node.inputs)
    axis = order.index(op.axis % len(order))
    return w.move("Concat", node, order, count=len(node.inputs), axis=axis)


@emits(prim.Gather)
def gather(w: Writer, op: prim.Gather, node: Node) -> Answer:
    x, indices = node.inputs
    order = w.order(x) if indices.rank == 1 else plain(x.rank)
    positions = w.get(indices)
    if indices.dtype.name not in ("int32", "int64"):
        positions = w.add.cast(positions, indices.dtype, INT64)
    held = w.move("Gather", node, order, positions, axis=order.index(op.axis % x.rank))
    return held if indices.rank == 1 else attrs.evolve(held, order=plain(node.outputs[0].rank))


def _widths(w: Writer, widths: tuple[Shape, ...], order: Order) -> str:
    return w.add.sizes([widths[axis][side] for side in (0, 1) for axis in order])


@emits(prim.Pad)
def pad(w: Writer, op: prim.Pad, node: Node) -> Answer:
    x, fill = node.inputs
    if x.qtype and (fill.data is None or not is_activation(x.qtype)):
        return op(b.raw(x), fill)
    if x.dtype.name in _UNPADDABLE and not x.qtype:
        return b.cast(op(b.cast(x, "int32"), b.cast(fill, "int32")), x.dtype)
    if fill.data is not None and w.moves_as_real(x):
        border = w.add.constant(qtype_of(x).to_real(fill.data), FLOAT32)
    else:
        border = w.get(fill, shifted=w.shifts(x))
    return w.move("Pad", node, w.order(x), _widths(w, op.widths, w.order(x)), border)


@emits(nn.Pad)
def pad_with_elements(w: Writer, op: nn.Pad, node: Node) -> Answer:
    x: Value = node.inputs[0]
    # ONNX Runtime reflects no further than once.
    slack = [size - width for size, pair in zip(x.shape, op.widths, strict=True) for width in pair]
    once = all(not isinstance(each, int) or each > 0 for each in slack)
    if x.dtype.name in _UNPADDABLE or not (op.mode == "edge" or op.mode == "reflect" and once):
        return None
    return w.move("Pad", node, w.order(x), _widths(w, op.widths, w.order(x)), mode=op.mode)


def resize_arguments(
    w: Writer, op: nn.Resize | nn.ResizeNearest, x: Value, order: Order
) -> tuple[list[str], dict[str, Any]] | None:
    """The operator's further inputs and its attributes, if it can express the op."""
    if op.coordinates == "tf_half_pixel_for_nn" or 0 in op.shape:
        return None
    for old, scale, new in zip(x.shape, op.scales, op.shape, strict=False):
        derived = dims.truncated(dims.formula("mul", "float32", old, scale))
        if derived != new and (isinstance(old, int) or isinstance(scale, dims.Formula)):
            return None  # ONNX derives the size from the scale.
    attributes: dict[str, Any] = {"coordinate_transformation_mode": op.coordinates}
    if isinstance(op, nn.ResizeNearest):
        if op.nearest == "ceil_if_shrinking":
            return None
        attributes |= {"mode": "nearest", "nearest_mode": op.nearest}
    else:
        attributes |= {"mode": "linear" if op.cubic is None else "cubic", "cubic_coeff_a": op.cubic}
        attributes |= {"antialias": op.antialias, "exclude_outside": op.exclude_outside}
    if op.scales:
        return ["", w.add.floats([op.scales[axis] for axis in order])], attributes
    return ["", "", w.add.sizes([op.shape[axis] for axis in order])], attributes


@emits(nn.Resize, nn.ResizeNearest)
def resize(w: Writer, op: nn.Resize | nn.ResizeNearest, node: Node) -> Answer:
    (x,) = node.inputs
    order, changed = w.order(x), op.changed_axes(x.shape)
    if x.rank != 4 or len(changed) not in (1, 2):
        return None
    if not set(order[2:]) >= set(changed):
        order = (*(axis for axis in order if axis not in changed), *changed)
    if x.dtype != FLOAT32 and not is_activation(x.qtype):
        return None
    arguments = resize_arguments(w, op, x, order)
    return arguments and w.move("Resize", node, order, *arguments[0], **arguments[1])

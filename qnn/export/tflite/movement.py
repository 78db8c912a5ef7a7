"""Operators that move elements, and resizing."""

from typing import Any

import numpy as np

from qnn.dtypes import FLOAT32, INT32, INT64, UINT8
from qnn.export.tflite.builtin import builtin, ints, need, writes
from qnn.export.tflite.checks import follows_tflite, of_one_dtype
from qnn.ir import Op, Tensor, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder, Declined
from qnn.op.compat.tflite.forms import bilinear_flags
from qnn.op.quantized.movement import Concatenate
from qnn.op.quantized.quantization import Requantize
from qnn.op.quantized.resizing import Resize

#: tflite-micro joins no more tensors at once.
_MOST_PARTS = 10


@writes(prim.Reshape)
def reshape(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    return x if x.type == y else builtin("RESHAPE", y, x, ints(y.shape), new_shape=y.shape)


@writes(prim.Transpose)
def transpose(b: Builder, op: prim.Transpose, y: Tensor, x: Value) -> Value:
    moved = [axis for axis in op.axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return b.reshape(x, y.shape)
    need(x.rank <= 6, "at most 6 axes")
    return builtin("TRANSPOSE", y, x, ints(op.axes))


@writes(prim.Slice)
def cut(b: Builder, op: prim.Slice, y: Tensor, x: Value) -> Value:
    need(x.rank <= 5, "at most 5 axes")
    if set(op.steps) <= {1}:
        return x if x.type == y else builtin("SLICE", y, x, ints(op.starts), ints(op.sizes))
    starts, steps = np.array(op.starts), np.array(op.steps)
    ends = starts + (np.array(op.sizes) - 1) * steps + np.sign(steps)
    # A slice that runs back to the first element has no end that an index could name.
    mask = sum(1 << axis for axis, end in enumerate(ends) if end < 0)
    return builtin("STRIDED_SLICE", y, x, *map(ints, (starts, ends, steps)), end_mask=mask)


@writes(prim.Pad)
def pad(b: Builder, op: prim.Pad, y: Tensor, x: Value, fill: Value) -> Value:
    need(x.rank <= 5 and fill.data is not None, "at most 5 axes, and a constant to fill with")
    if x.type == y or fill.data is None:
        return x
    if fill.data == (x.qtype.zero_point if x.qtype else 0):
        return builtin("PAD", y, x, ints(op.widths))
    return builtin("PADV2", y, x, ints(op.widths), const(fill.data, y.element))


@writes(nn.Pad)
def mirror(b: Builder, op: nn.Pad, y: Tensor, x: Value) -> Value | Declined:
    symmetric = op.mode == "symmetric"
    axes = zip(dims.static(x.shape), op.widths, strict=True)
    once = all(max(dims.static(pair)) < size + symmetric for size, pair in axes)
    if op.mode not in ("reflect", "symmetric") or not once or x.rank > 5:
        return b.decline("it does not mirror the tensor once")
    return builtin("MIRROR_PAD", y, x, ints(op.widths), mode=int(symmetric))


@writes(prim.Concat, Concatenate)
def join(b: Builder, op: Any, y: Tensor, *parts: Value) -> Value:
    if any(x.qtype != y.qtype for x in parts):
        need(isinstance(op, Concatenate), "operands of one type")
        follows_tflite(op)
        if {y.dtype, *(x.dtype for x in parts)} != {UINT8}:
            need(y.dtype.itemsize > 1, "8-bit operands of one type, unless they are uint8")
            parts = tuple(
                x if x.qtype == y.qtype else Requantize(op.out, op.rounding)(x) for x in parts
            )
    elif len(parts) > _MOST_PARTS:
        starts = range(0, len(parts), _MOST_PARTS)
        return b.concat([b.concat(parts[at : at + _MOST_PARTS], op.axis) for at in starts], op.axis)
    if len(parts) == 1 and parts[0].type == y:
        return parts[0]
    return builtin("CONCATENATION", y, *parts, axis=op.axis % y.rank)


@writes(prim.Gather)
def gather(b: Builder, op: prim.Gather, y: Tensor, x: Value, indices: Value) -> Value:
    if indices.data is not None:
        indices = ints(indices.data)
    elif indices.dtype not in (INT32, INT64):
        indices = b.cast(indices, INT32)
    return builtin("GATHER", y, x, indices, axis=op.axis % x.rank)


@writes(prim.Select)
def choose(b: Builder, op: Op, y: Tensor, condition: Value, x: Value, other: Value) -> Value:
    need(x.qtype == other.qtype and y.rank <= 5, "operands of one type, with at most 5 axes")
    return builtin("SELECT_V2", Tensor(y.shape, x.type.element), condition, x, other)


@writes(prim.Broadcast)
def repeat(b: Builder, op: Op, y: Tensor, x: Value) -> Value:
    return x if x.type == y else builtin("BROADCAST_TO", y, x, ints(y.shape))


@writes(Resize)
def resize(b: Builder, op: Resize, y: Tensor, x: Value) -> Value:
    if op.method != "nearest":
        of_one_dtype(x)
        fixed = x.dtype not in (UINT8, FLOAT32)
        need(fixed == (op.method == "bilinear_fixed"), "fixed point for signed integers only")
    operator = "RESIZE_NEAREST_NEIGHBOR" if op.method == "nearest" else "RESIZE_BILINEAR"
    flags = {"align_corners": op.align_corners, "half_pixel_centers": op.half_pixel_centers}
    return builtin(operator, y, x, ints(op.size), **flags)


@writes(nn.ResizeNearest)
def pick_pixels(b: Builder, op: nn.ResizeNearest, y: Tensor, x: Value) -> Value | Declined:
    if x.rank == 4 and op.changed_axes(x.shape) in ([1], [2], [1, 2]):
        image = list(zip((1, 2), dims.static(x.shape[1:3]), dims.static(y.shape[1:3]), strict=True))
        for flags in ((False, False), (False, True), (True, False)):
            known = Resize(y.shape[1:3], "nearest", *flags)
            if all(
                (known.taps(old, new).low == op.sources(at, old)).all() for at, old, new in image
            ):
                return resize(b, known, y, x)
    return b.decline("the operator picks other pixels")


@writes(nn.Resize)
def interpolate(b: Builder, op: nn.Resize, y: Tensor, x: Value) -> Value | Declined:
    flags = bilinear_flags(op, x)
    if flags is None:
        return b.decline("the operator interpolates otherwise")
    return resize(b, Resize(y.shape[1:3], "bilinear", *flags), y, x)

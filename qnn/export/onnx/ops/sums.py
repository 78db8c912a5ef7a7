"""The primitives that combine many elements. Integer sums are exact."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.ops.elementwise import working_type
from qnn.export.onnx.writer import CHANNELS_FIRST, FileTensor, Writer, plain
from qnn.ir import Node, Op, Value, const, dims
from qnn.op import nn, prim
from qnn.op.compat.onnxruntime.dynamic import MatMulInteger
from qnn.op.support import window

_COMBINE = {"sum": prim.Add(), "prod": prim.Mul(), "max": prim.Max(), "min": prim.Min()}


def conv_attributes(op: Any, weights: Value) -> dict[str, Any]:
    return {
        "kernel_shape": dims.static(weights.shape[1:3]),
        "strides": op.strides,
        "pads": dims.static(op.padding),
        "dilations": op.dilation,
        "group": op.groups,
    }


@emits(prim.Reduce)
def reduce(w: Writer, op: prim.Reduce, node: Node) -> Answer:
    (x,) = node.inputs
    if not op.axes:
        return b.cast(x, op.dtype)
    order, wide = w.order(x), working_type(op.dtype)
    data = w.add.cast(w.get(x, order), x.dtype, wide)
    total = w.add(f"Reduce{op.kind.title()}", data, w.add.sizes(list(map(order.index, op.axes))))
    return FileTensor(w.add.cast(total, wide, op.dtype), order)


@emits(prim.ReduceWindow)
def reduce_window(w: Writer, op: prim.ReduceWindow, node: Node) -> Answer:
    x, shape = b.cast(node.inputs[0], op.dtype), node.outputs[0].shape
    for axis in (1, 2):
        starts = range(0, op.size[axis - 1] * op.dilation[axis - 1], op.dilation[axis - 1])
        taps = [b.slice(x, axis, start, shape[axis], op.strides[axis - 1]) for start in starts]
        x = functools.reduce(_COMBINE[op.kind], taps)
    return x


def _is_zero(x: Value) -> bool:
    return x.data is not None and not x.data.any()


def _centered(x: Value, zero: Value, dtype: np.dtype[Any]) -> Value:
    return b.cast(x, dtype) if _is_zero(zero) else b.cast(x, dtype) - b.cast(zero, dtype)


def _bytes(w: Writer, x: Value, zero: Value) -> Iterator[tuple[Value, Value, int]]:
    """x - zero as a sum of differences of uint8, each with its weight."""

    def plane(each: Value, at: int) -> Value:
        flip = 128 if at == x.dtype.itemsize - 1 and x.dtype.kind == "i" else 0
        if each.data is not None:
            data = (each.data >> 8 * at).astype(UINT8) ^ np.uint8(flip)
            made = const(data, name=x.name if each is x else "")
            return w.job.planes.setdefault((x, at), made) if each is x else made
        if w.shifts(each):
            return w.unsigned(each)
        low = b.cast(b.raw(each) >> 8 * at if at else each, UINT8)
        return low ^ flip if flip else low

    return ((plane(x, at), plane(zero, at), at) for at in range(x.dtype.itemsize))


@emits(MatMulInteger, prim.MatMul)
def matmul(w: Writer, op: Op, node: Node) -> Answer:
    x, weights, x_zero, w_zero = node.inputs
    dtype = node.outputs[0].dtype
    if dtype.kind == "f":
        return nn.MatMul()(_centered(x, x_zero, dtype), _centered(weights, w_zero, dtype))
    simple_zeros = x_zero.rank == 0 and w_zero.rank <= (weights.rank == 2)
    widest = max(x.dtype.itemsize, weights.dtype.itemsize)
    if widest == 1 and x_zero.rank and weights.data is not None and _is_zero(w_zero):
        # ONNX Runtime takes one zero point for x, so each row's is applied to the weights' sums.
        sums = const(weights.data.sum(-2, dtype, keepdims=True))
        return op(x, weights, const(0, x.dtype), w_zero) - b.cast(x_zero, dtype) * sums
    if widest > 1 or not simple_zeros:
        # float64 is much faster, and holds sums of 16-bit products exactly, but does not wrap.
        wide = FLOAT64 if widest <= (2 if dtype == INT64 else 1) else INT64

        def centered(data: Value, zero: Value) -> str:
            operand = w.add.cast(w.get(data), data.dtype, wide)
            if not _is_zero(zero):
                return w.add("Sub", operand, w.add.cast(w.get(zero), zero.dtype, wide))
            # ONNX Runtime crashes on merging a Transpose, a Cast and a MatMul.
            exposed = data.data is None and wide == FLOAT64
            return w.add.barrier(operand, wide) if exposed else operand

        total = w.add("MatMul", centered(x, x_zero), centered(weights, w_zero))
        whole = w.add.cast(w.add.cast(total, wide, INT64), INT64, dtype)
        return FileTensor(whole, plain(node.outputs[0].rank))
    convertible = isinstance(op, MatMulInteger) and w.can_convert(weights)
    if x.dtype != UINT8 or (weights.dtype != UINT8 and not convertible):
        ((x, x_zero, _),), ((weights, w_zero, _),) = (
            _bytes(w, x, x_zero),
            _bytes(w, weights, w_zero),
        )
        return b.cast(MatMulInteger()(x, weights, x_zero, w_zero), dtype)
    total = w.add("MatMulInteger", *map(w.get, (x, weights, x_zero)), _own_copy(w, w_zero))
    return FileTensor(w.add.cast(total, INT32, dtype), plain(node.outputs[0].rank))


def _own_copy(w: Writer, zero: Value) -> str:
    """ONNX Runtime rewrites the zero point of weights in place, so no other node may read it."""
    if zero.data is None:
        return w.get(zero)
    return w.add.constant(zero.data, name=zero.name or "zero_point")


@emits(prim.Conv)
def conv(w: Writer, op: prim.Conv, node: Node) -> Answer:
    x, weights, x_zero, w_zero = node.inputs
    if not dims.is_static(op.padding):
        padded = b.pad(b.raw(x), window.pad_widths(op.padding), x_zero)
        return attrs.evolve(op, padding=(0, 0, 0, 0))(padded, weights, x_zero, w_zero)
    if op.dtype.kind == "f":
        by_filter = b.reshape(w_zero, (*w_zero.shape, 1, 1, 1)) if w_zero.rank else w_zero
        operands = _centered(x, x_zero, FLOAT32), _centered(weights, by_filter, FLOAT32)
        layer = nn.Conv2d(op.strides, op.padding, op.dilation, op.groups)
        return layer(*operands) if op.dtype == FLOAT32 else None
    if w_zero.rank:
        # ONNX Runtime takes one zero point, so each filter's is applied to the window's sum.
        ones, zero = np.ones(dims.static(weights.shape), UINT8), const(0, weights.dtype)
        sums = op(x, const(ones), x_zero, const(0, UINT8))
        return op(x, weights, x_zero, zero) - sums * b.cast(w_zero, op.dtype)
    if (x.dtype, weights.dtype, op.dtype) != (UINT8, UINT8, INT32):
        narrow, planes = attrs.evolve(op, dtype=INT32), list(_bytes(w, weights, w_zero))
        terms = (
            _weighted(b.cast(narrow(left, right, left_zero, right_zero), op.dtype), i + j)
            for left, left_zero, i in _bytes(w, x, x_zero)
            for right, right_zero, j in planes
            if i + j < op.dtype.itemsize
        )
        return functools.reduce(operator.add, terms)
    inputs = w.get(x, CHANNELS_FIRST), w.get(weights, CHANNELS_FIRST), w.get(x_zero), w.get(w_zero)
    return FileTensor(w.add("ConvInteger", *inputs, **conv_attributes(op, weights)), CHANNELS_FIRST)


def _weighted(x: Value, place: int) -> Value:
    return x * 256**place if place else x

"""Keeps attention whole for its kernel, and spares that kernel's operands needless work."""

import math

import attrs
import numpy as np

from qnn.dtypes import BOOL, FLOAT32, INT32, Array
from qnn.ir import Node, Tensor, Value, const, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import lowering
from qnn.op.nn.layers.attention import is_lengths
from qnn.rewrite import constant, match, where
from qnn.target import find_target
from qnn.transform.simplification import producer


def _is_moderate(x: Value) -> bool:
    """Whether scaling by it later, and not earlier, is safe from overflow."""
    return x.data is not None and bool(1e-6 < abs(x.data) < 1e6)


_SCALED = match(prim.Mul, "x", where(constant("factor", max_rank=0), _is_moderate))
#: How far back from an operand the search goes.
_MOST_STEPS = 8


@attrs.frozen
class Attend(prim.Primitive):
    name = "cpu.attend"
    layer: nn.Attention

    def infer(self, *operands: Tensor) -> Tensor:
        return self.layer.infer(*operands)

    def evaluate(self, *operands: Array) -> Array:
        return self.layer.reference(*operands).astype(FLOAT32)


@lowering(nn.Attention)
def keep_whole(
    b: Builder, op: nn.Attention, q: Value, k: Value, v: Value, *masks: Value
) -> Value | Declined:
    if not b.is_native or find_target(b.target or "generic").small:
        return b.decline("its kernel is native code for vector units")
    group = 1 if q.shape[:-2] == k.shape[:-2] else q.shape[-3] // k.shape[-3]
    if not dims.is_static((group, q.shape[-1], v.shape[-1])) or 0 in (*q.shape, *v.shape):
        return b.decline("a head's size or the size of a group is open, or an operand is empty")
    return Attend(op)(q, k, v, *masks)


def joins_heads(node: Node) -> bool:
    """Whether this reshape would cost a copy, unless its heads are written in its own order."""
    turned = producer(node.inputs[0], prim.Transpose) if isinstance(node.op, prim.Reshape) else None
    return bool(turned and producer(turned.inputs[0], Attend))


def with_plain_operands(op: Attend, q: Value, k: Value, v: Value, *masks: Value) -> Value:
    (q, first), (k, second) = _unscaled(q), _unscaled(k)
    keys, values = _unrepeated(k), _unrepeated(v)
    if keys and values and keys.shape[-3] == values.shape[-3] and dims.is_static(k.shape[-3:-2]):
        k, v = keys, values
    layer = attrs.evolve(op.layer, scale=op.layer.scale * first * second)
    plain = (_cheapest(_compact(mask), layer.fill, k.shape[-2]) for mask in masks)
    return Attend(layer)(q, k, v, *filter(None, plain))


def _unscaled(x: Value, left: int = _MOST_STEPS) -> tuple[Value, float]:
    """x as a value times a number. Exporters scale the queries and the keys, not the scores."""
    if left and (node := producer(x, (prim.Reshape, prim.Transpose))):
        inner, factor = _unscaled(node.inputs[0], left - 1)
        return x if factor == 1 else node.op(inner), factor
    found = _SCALED.find(x)
    return (found["x"], float(found["factor"].data)) if found else (x, 1.0)


def _unrepeated(x: Value) -> Value | None:
    """x with one head of each run, if a broadcast made the runs, as exporters share heads."""
    moves: list[Node] = []
    origin = x
    while (node := producer(origin, (prim.Reshape, prim.Transpose))) and len(moves) < _MOST_STEPS:
        moves.append(node)
        origin = node.inputs[0]
    node, sizes = producer(origin, prim.Broadcast), origin.shape
    if node is None or x.rank < 3 or (source := node.inputs[0]).rank != origin.rank:
        return None
    #: For each axis of the value so far, the axes of the broadcast that it joins.
    joined = [[axis] * (size != 1) for axis, size in enumerate(sizes)]
    for move in reversed(moves):
        if isinstance(move.op, prim.Transpose):
            joined = [joined[axis] for axis in move.op.axes]
            continue
        pending, joined = [axis for axes in joined for axis in axes], []
        for size in move.outputs[0].shape:
            joined.append([])
            while dims.product(sizes[axis] for axis in joined[-1]) != size:
                if not pending:
                    return None
                joined[-1].append(pending.pop(0))
    repeated = [axis for axis, size in enumerate(sizes) if size != source.shape[axis]]
    if not repeated or repeated != joined[-3][-1:] or source.shape[repeated[0]] != 1:
        return None
    if not isinstance(group := sizes[repeated[0]], int):
        return None
    order = [axis for axes in joined for axis in axes]
    order += [axis for axis in range(origin.rank) if axis not in order]
    shape = (*x.shape[:-3], x.shape[-3] // group, *x.shape[-2:])
    return prim.Reshape(shape)(prim.Transpose(order)(source))


def _compact(x: Value, left: int = _MOST_STEPS) -> Value:
    """A value that broadcasts to x, without the axes along which that only repeats."""
    if (data := x.data) is not None:
        for axis in range(data.ndim):
            first = data[(slice(None),) * axis + (slice(1),)]
            data = first if not data.strides[axis] or (data == first).all() else data
        return x if data.shape == x.shape else const(data)
    node = producer(x, (prim.Broadcast, prim.Elementwise))
    if node is None or not left or isinstance(node.op, prim.Lut):
        return x
    operands = [_compact(each, left - 1) for each in node.inputs]
    if isinstance(node.op, prim.Broadcast):
        return operands[0]
    if all(new is old for new, old in zip(operands, node.inputs, strict=True)):
        return x
    if len(known := [each.data for each in operands if each.data is not None]) == len(operands):
        assert isinstance(node.op, prim.Primitive)
        with np.errstate(all="ignore"):
            return const(node.op.evaluate(*known))
    return node.op(*operands)


def _cheapest(mask: Value, fill: float, keys: dims.Size) -> Value | None:
    """None for a mask that does nothing, and lengths for one that hides each row's end."""
    if (data := mask.data) is None or is_lengths(mask):
        return mask
    passes = data if data.dtype == BOOL else data == 0
    if passes.all():
        return None
    hides = ~data & (fill == -math.inf) if data.dtype == BOOL else np.isneginf(data)
    if data.shape[-1:] != (keys,) or not (passes | hides).all():
        return mask
    lengths = passes.sum(-1, INT32, keepdims=True)
    return const(lengths) if (passes == (np.arange(data.shape[-1]) < lengths)).all() else mask

"""`qnn.ptq.quantize_dynamic`: weights are quantized now, and activations as the model runs."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT16, FLOAT32, Array
from qnn.errors import InputError
from qnn.ir import Graph, Node, QType, Value, const, dims
from qnn.ir.graph import bodies
from qnn.ir.rewrite import map_bodies, rewrite
from qnn.op import nn
from qnn.op.builder import Builder
from qnn.op.compat.tflite.hybrid import HybridConv2d, HybridDense, HybridLstm
from qnn.op.prim.blocked import X_BLOCKS
from qnn.op.quantized.layers.blocked import BlockedDense, BlockedGather
from qnn.op.support import window
from qnn.op.support.blocks import RUN
from qnn.ptq import hessians
from qnn.ptq.batches import Batch, calls
from qnn.ptq.doubts import warn
from qnn.ptq.feedback import Grid
from qnn.ptq.quantizer.settings import selected
from qnn.ptq.source.layers import is_embedding
from qnn.ptq.source.naming import all_keys, is_activation, tensor_keys
from qnn.ptq.source.preparation import prepare

BITS = (8, 4, 2)
#: A table with fewer rows keeps 8 bits: it is small, and many tokens share each row's error.
_LONG_TABLE = 1024
#: The shares of a block's peak that the end of a narrow grid is tried at.
_REACHES = (1.1, 1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4)

_b = Builder()


def quantize_dynamic(
    graph: Graph,
    bits: int = 8,
    block: int | None = None,
    batches: Iterable[Batch] | None = None,
    *,
    keep_float: Iterable[str] | None = (),
) -> Graph:
    """Return a graph of float inputs and outputs whose layers multiply integers. It needs no data.

    Weights take `bits`, with a scale for each output channel, or for each `block` along the summed
    axis. Given `batches`, each is rounded so as to keep its layer's output close. `keep_float`
    lists op kinds and node names.
    """
    if not isinstance(bits, int | np.integer) or bits not in BITS:
        raise InputError(f"bits is {bits!r}; expected 8, 4 or 2")
    if block is not None and not (
        isinstance(block, int | np.integer) and block > 0 and block % 16 == 0
    ):
        raise InputError(f"block is {block!r}; expected a multiple of 16, such as 32, or None")
    prepared, invented = prepare(graph)
    in_float = selected("keep_float", keep_float, graph, prepared, invented)
    kept = {value for value, key in all_keys(prepared).items() if key in in_float}
    found = {}
    if batches is not None:
        found = hessians.collect(prepared, calls(prepared, batches, "rounding"))
    by_value = {value: found[key] for value, key in tensor_keys(prepared).items() if key in found}
    quantizer = _Quantizer(int(bits), block and int(block), by_value, kept)
    result = rewrite(prepared, quantizer.visit)
    if not (quantizer.made or kept):
        warn("no layer has constant float32 weights, so nothing was quantized")
    return result


@attrs.define
class _Quantizer:
    bits: int
    block: int | None
    #: By the result of a layer.
    hessians: Mapping[Value, hessians.Hessian]
    #: The results of the layers that stay in float.
    kept: Collection[Value]
    #: The weights so far, by their source and their form, so that tied ones stay tied.
    made: dict[tuple[object, ...], Value] = attrs.Factory(dict)

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        op = node.op
        if bodies(op):
            return map_bodies(op, lambda body: rewrite(body, self.visit)).apply(*operands)
        if node.outputs[0] in self.kept:
            return None
        if is_embedding(node) and _is_weight(table := operands[0]):
            bits = self.bits if len(np.asarray(table.data)) >= _LONG_TABLE else 8
            return BlockedGather()(self._weights(node, table, bits, self.block), operands[1])
        if len(operands) < 2 or not is_activation(node.outputs[0]):
            return None
        x, w, *rest = operands
        if isinstance(op, nn.MatMul) and _is_weight(x) and x.rank == 2:
            swap = (*range(w.rank - 2), w.rank - 1, w.rank - 2)
            return _b.transpose(self._dense(node, _b.transpose(w, swap), x), swap)
        if not _is_weight(w):
            return None
        if isinstance(op, nn.Dense):
            return self._dense(node, x, w, *rest)
        if isinstance(op, nn.MatMul) and w.rank == 2:
            return self._dense(node, x, const(np.asarray(w.data).T, name=w.name))
        if isinstance(op, nn.Conv2d):
            return self._conv(node, op, x, w, *rest)
        if (
            type(op) is nn.Lstm
            and _is_weight(rest[0])
            and not {"lengths", "projection"} & {*op.extras}
        ):
            matrices = (self._weights(node, each, 8, None) for each in (w, rest[0]))
            hybrid = HybridLstm(**attrs.asdict(op, recurse=False), asymmetric=True)
            return hybrid.apply(x, *matrices, *rest[1:])
        return None

    @property
    def _is_plain(self) -> bool:
        return self.bits == 8 and self.block is None

    def _dense(self, node: Node, x: Value, w: Value, *bias: Value) -> Value:
        weights = self._weights(node, w, self.bits, self.block, as_matrix=True)
        if self._is_plain:
            return HybridDense(asymmetric=True)(x, weights, *bias)
        return BlockedDense(math.gcd(self.block or RUN, X_BLOCKS[-1]))(x, weights, *bias)

    def _conv(self, node: Node, op: nn.Conv2d, x: Value, w: Value, *bias: Value) -> Value | None:
        if op.groups > 1 and w.shape[3] == 1:
            return None  # its few weights would save less than quantizing x costs
        if op.groups == 1 and (w.shape[1:3] == (1, 1) or not self._is_plain):
            return self._dense(node, _patches(op, x, w, node.outputs[0]), w, *bias)
        layer = HybridConv2d(op.strides, op.padding, op.dilation, op.groups, asymmetric=True)
        return layer(x, self._weights(node, w, 8, None), *bias)

    def _weights(
        self, node: Node, w: Value, bits: int, block: int | None, as_matrix: bool = False
    ) -> Value:
        data = np.asarray(w.data)
        shape = (len(data), data[0].size) if as_matrix else data.shape
        if (key := (w, bits, block, shape)) not in self.made:
            if not np.isfinite(data).all():
                raise InputError(f"the weights of {node.label} are not all finite")
            is_layer = isinstance(node.op, nn.Dense | nn.Conv2d)
            hessian = self.hessians.get(node.outputs[0]) if is_layer else None
            integers, qtype = _rounded(data.reshape(len(data), -1), bits, block, hessian)
            self.made[key] = const(integers.reshape(shape), qtype, name=w.name)
        return self.made[key]


def _is_weight(value: Value) -> bool:
    return value.data is not None and value.dtype == FLOAT32 and value.data.size > 0


def _patches(op: nn.Conv2d, x: Value, w: Value, result: Value) -> Value:
    """Each window of x as a row, in the order of a filter's weights."""
    x, taps = _b.pad(x, window.pad_widths(op.padding), 0), []
    for tap in itertools.product(*map(range, dims.static(w.shape[1:3]))):
        part = x
        for axis, (at, gap, stride) in enumerate(zip(tap, op.dilation, op.strides, strict=True), 1):
            if (at, stride, part.shape[axis]) != (0, 1, result.shape[axis]):
                part = _b.slice(part, axis, at * gap, result.shape[axis], stride)
        taps.append(part)
    return taps[0] if len(taps) == 1 else _b.concat(taps, 3)


def _rounded(
    w: Array, bits: int, block: int | None, hessian: hessians.Hessian | None
) -> tuple[Array, QType]:
    (rows, columns), name = w.shape, f"int{bits}"
    size, (low, high) = min(block or columns, columns), dtypes.int_range(name)
    low = -high if bits == 8 else low
    blocks = np.pad(w, [(0, 0), (0, -columns % size)]).reshape(-1, size)
    # In slabs, which stay in cache over the search.
    slabs = np.array_split(blocks, min(-(-blocks.size // 2**16), len(blocks)))
    scales = np.concatenate([_scales(slab, low, high, bool(block)) for slab in slabs]).reshape(
        rows, -1
    )
    spread = scales.repeat(size, 1)[:, :columns]
    if hessian is None:
        integers = Grid(spread, 0.0, low, high).nearest(w)
    else:
        integers = hessian.round(w, spread, high, least=low)
    qtype = QType(name, scales, 0, 1, block) if block else QType(name, scales[:, 0], 0, 0)
    return integers.astype(qtype.dtype), qtype


def _scales(blocks: Array, low: int, high: int, signed: bool) -> Array:
    """For each row, the scale with the least squared error. Only if `signed` may it be negative."""
    top, bottom = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
    if signed and low < -high:
        # The longer, negative half of the grid goes to the largest weight.
        widest = np.where(top > -bottom, top, bottom) / low
    else:
        widest = np.maximum(top / high, bottom / low)
    widest = np.where(abs(widest) < np.finfo(FLOAT32).tiny * 4, np.float32(1), widest)
    tried = [widest] if low == -high else [widest * np.float32(reach) for reach in _REACHES]
    if signed:
        tried = list(map(_halved, tried))
    if len(tried) == 1:
        return np.asarray(tried[0])
    errors = [
        np.square(
            Grid(each, 0.0, low, high).nearest(blocks) * (each / widest) - blocks / widest
        ).sum(1)
        for each in tried
    ]
    return np.take_along_axis(np.hstack(tried), np.argmin(errors, 0)[:, None], 1)


def _halved(scales: Array) -> Array:
    """Rounded to float16, which takes half the room, wherever that is as fine as it can be."""
    limits = np.finfo(FLOAT16)
    fits = (abs(scales) >= limits.tiny) & (abs(scales) <= limits.max)
    return np.where(fits, np.where(fits, scales, 0).astype(FLOAT16), scales)

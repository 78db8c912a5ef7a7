"""Layers whose weights stay packed, as ONNX Runtime's `MatMulNBits` and `GatherBlockQuantized`."""

import math

import attrs
import numpy as np

from qnn import dtypes
from qnn.dtypes import FLOAT32, INT64, UINT8, Array
from qnn.export.onnx.emission import Answer, b, emits
from qnn.export.onnx.scope import MICROSOFT
from qnn.export.onnx.writer import FileTensor, Writer, plain
from qnn.ir import Node, Op, Value, const
from qnn.op import nn, prim
from qnn.op.builder import qtype_of
from qnn.op.prim.blocked import X_BLOCKS
from qnn.op.quantized.layers.blocked import BlockedDense, BlockedGather
from qnn.op.support.blocks import RUN, Blocks, LazyBlocks

#: `accuracy_level`: x is quantized to int8.
_INT8 = 4


@attrs.frozen
class _Stored:
    """The tensors of one matrix, which all its readers share."""

    integers: str
    scales: str
    zero_points: str
    bits: int
    block: int
    blocks: int


def _stored(w: Writer, weights: Value, x_block: int | None) -> _Stored | None:
    """None for weights that the operators cannot hold. They give x the weights' own blocks."""
    qtype = qtype_of(weights)
    if weights.data is None or qtype.offset is not None:
        return None
    matrix, bits = Blocks.of(weights.data, qtype, x_block or RUN), qtype.bits
    block = math.gcd(matrix.block, x_block or (X_BLOCKS[-1] if qtype.block else RUN))
    count, half = -(-matrix.shape[1] // block), 2 ** (bits - 1)
    centre = half if matrix.values.dtype.kind == "i" else 0

    def by_block(entries: Array) -> Array:
        return entries.repeat(matrix.block // block, 1)[:, :count]

    def add(role: str, data: Array) -> str:
        return w.add.constant(data, name=f"{weights.name or 'weights'}{role}")

    def integers() -> str:
        padded = np.pad(matrix.values, [(0, 0), (0, count * block - matrix.shape[1])])
        packed = dtypes.packed(padded.view(UINT8) + np.uint8(centre), bits)
        return add("", packed.reshape(len(packed), count, -1))

    def zero_points() -> str:
        given = matrix.zero_point
        if given is None and centre:
            return ""
        zeros = np.zeros((matrix.shape[0], count), UINT8) if given is None else by_block(given)
        return add("_zero_point", dtypes.packed(zeros.view(UINT8) + np.uint8(centre), bits))

    def scales() -> str:
        return add("_scale", by_block(matrix.factors["scale"]).astype(FLOAT32))

    parts = (integers, scales, zero_points)
    names = [w.add.once((matrix, block, part.__name__), part) for part in parts]
    return _Stored(names[0], names[1], names[2], bits, block, count)


@emits(BlockedDense)
def blocked_dense(w: Writer, op: BlockedDense, node: Node) -> Answer:
    x, weights, *bias = node.inputs
    if (stored := _stored(w, weights, op.x_block)) is None:
        return None
    if op.x_block not in (None, stored.block):
        w.job.note("ONNX Runtime quantizes x in the weights' own blocks", node)
    inputs = [w.get(x), stored.integers, stored.scales, stored.zero_points, "", *map(w.get, bias)]
    name = w.add(
        f"{MICROSOFT}.MatMulNBits",
        *_without_absent(inputs),
        name=node.name,
        N=weights.shape[0],
        K=weights.shape[1],
        bits=stored.bits,
        block_size=stored.block,
        accuracy_level=_INT8 if op.x_block else None,
    )
    return FileTensor(name, plain(x.rank))


@emits(BlockedGather)
def blocked_gather(w: Writer, op: Op, node: Node) -> Answer:
    weights, indices = node.inputs
    if (stored := _stored(w, weights, None)) is None:
        return None
    table = w.add("Reshape", stored.integers, w.add.sizes((weights.shape[0], -1)))
    inputs = [table, w.add.cast(w.get(indices), indices.dtype, INT64), stored.scales]
    whole = stored.blocks * stored.block == weights.shape[1]
    name = w.add(
        f"{MICROSOFT}.GatherBlockQuantized",
        *_without_absent([*inputs, stored.zero_points]),
        name=node.name if whole else "",
        bits=stored.bits,
        block_size=stored.block,
    )
    if not whole:
        bounds = (w.add.sizes([each]) for each in (0, weights.shape[1], -1))
        name = w.add("Slice", name, *bounds, name=node.name)
    return FileTensor(name, plain(indices.rank + 1))


def _without_absent(inputs: list[str]) -> list[str]:
    while not inputs[-1]:
        inputs.pop()
    return inputs


def _widened(weights: Blocks | LazyBlocks) -> Value:
    return const(weights.rows(np.arange(weights.shape[0])).padded().real())


@emits(prim.BlockedMatMul)
def widened_product(w: Writer, op: prim.BlockedMatMul, node: Node) -> Answer:
    w.job.note("ONNX cannot hold these blocks, and takes the weights as floats", node)
    return nn.Dense()(node.inputs[0], _widened(op.weights))


@emits(prim.BlockedGather)
def widened_gather(w: Writer, op: prim.BlockedGather, node: Node) -> Answer:
    return b.gather(_widened(op.weights), b.clamp(node.inputs[0], 0, op.weights.shape[0] - 1), 0)

"""ONNX Runtime's operators for transformers with quantized weights."""

import numpy as np

from qnn.dtypes import UINT8, Array, unpacked
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.movement.indexing import from_front
from qnn.frontend.onnx.converters.quantized.linear import float_product
from qnn.frontend.onnx.converters.quantized.parameters import (
    Parameters,
    read_scale,
    read_zero_point,
    typed,
)
from qnn.frontend.onnx.converters.quantized.quantization import repeated
from qnn.frontend.onnx.converters.transformer import fused, fused_attention
from qnn.frontend.onnx.file.constants import NARROW
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import QType, Value, const, dims
from qnn.ir.ownership import adopt
from qnn.op import nn
from qnn.op.compat.onnxruntime.dynamic import DequantizeWith
from qnn.op.prim.blocked import X_BLOCKS
from qnn.op.quantized.layers.blocked import BlockedDense, BlockedGather
from qnn.op.quantized.quantization import Dequantize
from qnn.op.support.blocks import fits_blocks

#: The `accuracy_level` that quantizes x. The others ask for no less than float32 gives.
_INT8 = 4


@converter("com.microsoft.QAttention")
def attention(call: OnnxNode) -> list[Permuted | Value]:
    x, w = call.laid(0), call.laid(1)
    left = Parameters(read_scale(call, 3), read_zero_point(call, 6, x.stored.dtype))
    right = Parameters(read_scale(call, 4), read_zero_point(call, 7, w.stored.dtype))
    projected = nn.Add()(float_product(x, w, left, right), call.value(2))
    projections = fused_attention.parts(projected, [projected.shape[-1] // 3] * 3)
    return fused_attention.attend(call, projections, call.optional(8), call.optional(5), None)


@converter("com.microsoft.QEmbedLayerNormalization")
def embed(call: OnnxNode) -> list[Value]:
    def real(index: int, integers: Value) -> Value:
        zero_point = read_zero_point(call, index + 11, integers.dtype)
        return DequantizeWith()(integers, read_scale(call, index + 6), zero_point)

    return fused.embedded(call, None, real)[:2]


def _unpacked(data: Array, bits: int) -> Array:
    if data.dtype != UINT8 or not data.ndim:
        raise ModelError(f"packed weights are {data.dtype}{list(data.shape)}; expected bytes")
    return unpacked(data, bits)


def _bits(call: OnnxNode) -> int:
    bits = call.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits is {bits}; supported are 2, 4 and 8")
    return bits


def _block_size(call: OnnxNode, default: int | None = None) -> int:
    size = call.integer("block_size", default)
    if size < 1:
        raise ModelError(f"block_size is {size}; expected 1 or more")
    return size


@converter("com.microsoft.MatMulNBits")
def blocked_matmul(call: OnnxNode) -> Value:
    depth, filters, bits, size = (
        call.integer("K"),
        call.integer("N"),
        _bits(call),
        _block_size(call),
    )
    blocks = -(-depth // size)

    def by_filter(role: str, data: Array, count: int, packed: bool) -> Array:
        if filters < 1 or data.size % filters:
            raise ModelError(f"the {role} of shape {data.shape} do not fit N = {filters}")
        rows = _unpacked(data.reshape(filters, -1), bits) if packed else data.reshape(filters, -1)
        if not 0 < count <= rows.shape[1] < count + max(size, 8):
            raise ModelError(f"the {role} of shape {data.shape} do not fit K = {depth}")
        return rows[:, :count]

    scales = by_filter("scales", call.array(2), blocks, False)
    zeros, offsets = np.asarray(2 ** (bits - 1)), None
    if call.has(3):
        is_packed = call.array(3).dtype == UINT8
        zeros = by_filter("zero points", call.array(3), blocks, is_packed)
        if not is_packed:
            zeros, offsets = np.asarray(0), -zeros * scales
    qtype = QType(f"uint{bits}", scales, zeros, 1, size, offset=offsets)
    integers = adopt(by_filter("weights", call.array(1), depth, True))
    x, w = call.value(0), const(integers, qtype, name=call.value(1).name)
    bias = [call.value(5)] if call.has(5) else []
    if call.integer("accuracy_level", 0) == _INT8 and size in X_BLOCKS:
        return BlockedDense(size)(x, w, *bias)
    return nn.Dense()(x, Dequantize()(w), *bias)


@converter("com.microsoft.GatherBlockQuantized", four_bit=True)
def blocked_gather(call: OnnxNode) -> Value:
    table, scales, zeros = call.value(0), call.value(2), call.optional(3)
    bits, size = _bits(call), _block_size(call, 128)
    picked = dims.normalize_axis(call.integer("gather_axis", 0), table.rank)
    blocked = dims.normalize_axis(call.integer("quantize_axis", 1), table.rank)
    if scales.rank != table.rank:
        raise ModelError(f"the scales have the shape {scales.shape}; expected rank {table.rank}")
    default = const(0, table.dtype)
    if call.stored_type(0) not in NARROW:
        table = const(adopt(_unpacked(call.array(0), bits)), name=table.name)
        default = const(2 ** (bits - 1), UINT8)
        if zeros is not None:
            zeros = const(_unpacked(call.array(3), bits)[..., : dims.static(scales.shape)[-1]])
    indices = from_front(call.value(1), table.shape[picked])
    name = NARROW.get(call.stored_type(0), f"uint{bits}")
    qtype = Parameters(scales, default if zeros is None else zeros).in_blocks(name, blocked, size)
    if qtype and table.data is not None and picked == 0 and fits_blocks(table.data.shape, qtype):
        return BlockedGather()(typed(table, qtype), indices)

    def spread(entries: Value) -> Value:
        if picked == blocked:
            return b.gather(repeated(entries, table.shape, blocked, size), indices, picked)
        # Gathering first spares a float copy of the whole table.
        axis = blocked + (indices.rank - 1) * (blocked > picked)
        return repeated(b.gather(entries, indices, picked), rows.shape, axis, size)

    rows = b.gather(table, indices, picked)
    return DequantizeWith()(rows, spread(scales), default if zeros is None else spread(zeros))

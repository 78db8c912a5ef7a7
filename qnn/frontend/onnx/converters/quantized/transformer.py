"""ONNX Runtime's operators for transformers with quantized weights."""

from qnn.dtypes import FLOAT32, UINT8, Array
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common.packing import unpacked
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.movement.indexing import from_front
from qnn.frontend.onnx.converters.quantized.linear import float_product
from qnn.frontend.onnx.converters.quantized.parameters import (
    Parameters,
    read_scale,
    read_zero_point,
)
from qnn.frontend.onnx.converters.quantized.quantization import repeated
from qnn.frontend.onnx.converters.transformer import fused, fused_attention
from qnn.frontend.onnx.file.constants import FOUR_BIT
from qnn.frontend.onnx.layout import Laid, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, const, dims
from qnn.op import nn
from qnn.op.compat.onnxruntime.dynamic import DequantizeWith


@converter("com.microsoft.QAttention")
def attention(call: OnnxNode) -> list[Laid | Value]:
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


@converter("com.microsoft.MatMulNBits", ignores=("accuracy_level",))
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

    def spread(entries: Array) -> Value:
        return repeated(const(entries), (filters, depth), 1, size)

    integers = const(by_filter("weights", call.array(1), depth, True), name=call.value(1).name)
    scales = spread(by_filter("scales", call.array(2), blocks, False))
    zeros = const(2 ** (bits - 1), UINT8)
    if call.has(3):
        zeros = spread(
            by_filter("zero points", call.array(3), blocks, call.array(3).dtype == UINT8)
        )
    if zeros.dtype == UINT8:
        weights = DequantizeWith()(integers, scales, zeros)
    else:
        weights = nn.Mul()(nn.Sub()(b.cast(integers, FLOAT32), zeros), scales)
    return nn.Dense()(call.value(0), weights, *[call.value(5)] if call.has(5) else [])


@converter("com.microsoft.GatherBlockQuantized", four_bit=True)
def blocked_gather(call: OnnxNode) -> Value:
    table, scales, zeros = call.value(0), call.value(2), call.optional(3)
    bits, size = _bits(call), _block_size(call, 128)
    picked = dims.normalize_axis(call.integer("gather_axis", 0), table.rank)
    blocked = dims.normalize_axis(call.integer("quantize_axis", 1), table.rank)
    if scales.rank != table.rank:
        raise ModelError(f"the scales have the shape {scales.shape}; expected rank {table.rank}")
    default = const(0, table.dtype)
    if call.stored_type(0) not in FOUR_BIT:
        table, default = const(_unpacked(call.array(0), bits)), const(2 ** (bits - 1), UINT8)
        if zeros is not None:
            zeros = const(_unpacked(call.array(3), bits)[..., : dims.static(scales.shape)[-1]])
    indices = from_front(call.value(1), table.shape[picked])

    def spread(entries: Value) -> Value:
        if picked == blocked:
            return b.gather(repeated(entries, table.shape, blocked, size), indices, picked)
        # Gathering first spares a float copy of the whole table.
        axis = blocked + (indices.rank - 1) * (blocked > picked)
        return repeated(b.gather(entries, indices, picked), rows.shape, axis, size)

    rows = b.gather(table, indices, picked)
    return DequantizeWith()(rows, spread(scales), default if zeros is None else spread(zeros))

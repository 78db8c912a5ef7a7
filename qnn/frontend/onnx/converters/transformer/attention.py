"""The standard's Attention, RotaryEmbedding and TensorScatter."""

import math

from qnn.dtypes import BOOL, FLOAT32, INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.transformer import steps
from qnn.frontend.onnx.layout import Permuted, b, joined
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn
from qnn.op.nn.layers.attention import as_bias

#: A window this wide hides nothing, and adding it to a position does not wrap.
_ENDLESS = 2**62


def _heads(call: OnnxNode, index: int, attribute: str) -> Permuted:
    x, heads = call.laid(index), call.integer(attribute, 0)
    return x if x.rank == 4 else steps.split_heads(x, heads)


def _masks(call: OnnxNode, queries: Size, keys: Size, past: Size) -> list[Value]:
    masks, offset = [], b.size(past, INT64)
    if call.has(6):
        masks.append(lengths := steps.by_batch(call.value(6)))
        offset = offset if call.has(4) else lengths - b.size(queries, INT64)
    positions = steps.positions(queries, offset)
    if call.flag("is_causal"):
        masks.append(positions + 1)
    if (left := call.integer("left_window_size", -1)) >= 0:
        masks.append(b.ge(b.iota(keys, INT64), positions - min(left, _ENDLESS)))
    if (right := call.integer("right_window_size", -1)) >= 0:
        masks.append(positions + (min(right, _ENDLESS) + 1))
    if (mask := call.optional(3)) is not None:
        mask = as_bias(b, mask) if mask.dtype == BOOL else b.cast(mask, FLOAT32)
        missing = keys - mask.shape[-1] if mask.rank else 0
        widths = [(0, 0)] * (mask.rank - 1) + [(0, missing)][: mask.rank]
        masks.append(b.pad(mask, widths, -math.inf))
    return masks


@converter("Attention", ignores=("softmax_precision",))
def attend(call: OnnxNode) -> list[Permuted | Value]:
    query = _heads(call, 0, "q_num_heads")
    key, value = (_heads(call, at, "kv_num_heads") for at in (1, 2))
    new = key.shape[2]
    if call.has(4) or call.has(5):
        key, value = joined([call.laid(4), key], 2), joined([call.laid(5), value], 2)
    operands = steps.operands(query, key, value)
    operands += _masks(call, query.shape[2], key.shape[2], key.shape[2] - new)
    scale = call.number("scale", steps.default_scale(query))
    attention = nn.Attention(scale, max(call.number("softcap", 0.0), 0), guard="masked")
    if (mode := call.integer("qk_matmul_output_mode", 0)) not in range(4):
        raise ModelError(f"qk_matmul_output_mode is {mode}; expected 0 to 3")
    result, scores = attention(*operands), []
    if any(call.node.output[3:]):
        stages = attention.stages(b, *operands)
        result, scores = stages.result, [stages[mode]]
    is_split = call.laid(0).rank == 4
    return [result if is_split else steps.join_heads(Permuted.of(result)), key, value, *scores]


@converter("RotaryEmbedding")
def rotate(call: OnnxNode) -> Permuted:
    x, tables = _heads(call, 0, "num_heads"), [call.value(1), call.value(2)]
    if call.has(3):
        tables = [b.gather(table, call.value(3), 0) for table in tables]
    pairs = (call.integer("rotary_embedding_dim", 0) or x.shape[3]) // 2
    cos, sin = (b.slice(table, -1, 0, pairs) for table in tables)
    result = steps.rotated(x, cos, sin, call.flag("interleaved"))
    return result if call.laid(0).rank == 4 else steps.join_heads(result)


@converter("TensorScatter")
def update_cache(call: OnnxNode) -> Value:
    cache, update = b.raw(call.value(0)), b.raw(call.value(1))
    axis = dims.normalize_axis(call.integer("axis", -2), cache.rank)
    starts = call.optional(2) or b.broadcast(b.const(0, INT64), cache.shape[:1])
    circular = call.choice("mode", "linear", "circular") == "circular"
    return nn.UpdateCache(axis, circular)(cache, update, starts)

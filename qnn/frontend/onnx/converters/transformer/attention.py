"""The standard's Attention, RotaryEmbedding and TensorScatter."""

import functools
import math
import operator

from qnn.dtypes import BOOL, INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.transformer import steps
from qnn.frontend.onnx.layout import Laid, b, joined
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn


def _heads(call: OnnxNode, index: int, attribute: str) -> Laid:
    x, heads = call.laid(index), call.integer(attribute, 0)
    return x if x.rank == 4 else steps.split_heads(x, heads)


def _visible(call: OnnxNode, queries: Size, keys: Size, past: Size) -> list[Value]:
    """The conditions on positions under which a query sees a key."""
    conditions, offset = [], b.size(past, INT64)
    if call.has(6):
        lengths = steps.by_batch(call.value(6))
        conditions.append(b.lt(b.iota(keys, INT64), lengths))
        offset = offset if call.has(4) else lengths - b.size(queries, INT64)
    ahead = steps.distances(queries, keys, offset)
    if call.flag("is_causal"):
        conditions.append(b.le(ahead, 0))
    if (left := call.integer("left_window_size", -1)) >= 0:
        conditions.append(b.ge(ahead, -left))
    if (right := call.integer("right_window_size", -1)) >= 0:
        conditions.append(b.le(ahead, right))
    return conditions


def _bias(call: OnnxNode, scores: Value, past: Size) -> Value | None:
    queries, keys = scores.shape[2:]
    terms = []
    if conditions := _visible(call, queries, keys, past):
        terms.append(steps.as_bias(functools.reduce(operator.and_, conditions), scores))
    if (mask := call.optional(3)) is not None:
        mask = steps.as_bias(mask, scores) if mask.dtype == BOOL else b.cast(mask, scores.dtype)
        missing = keys - mask.shape[-1] if mask.rank else 0
        terms.append(
            b.pad(mask, [(0, 0)] * (mask.rank - 1) + [(0, missing)][: mask.rank], -math.inf)
        )
    return functools.reduce(nn.Add(), terms) if terms else None


@converter("Attention", ignores=("softmax_precision",))
def attend(call: OnnxNode) -> list[Laid | Value]:
    query = _heads(call, 0, "q_num_heads")
    key, value = (_heads(call, at, "kv_num_heads") for at in (1, 2))
    new = key.shape[2]
    if call.has(4) or call.has(5):
        key, value = joined([call.laid(4), key], 2), joined([call.laid(5), value], 2)
    scale = call.number("scale") if "scale" in call.attributes else None
    stages = [steps.scores(query, key, scale)]
    stages.append(steps.capped(stages[0], call.number("softcap", 0.0)))
    bias = _bias(call, stages[1], key.shape[2] - new)
    stages.append(stages[1] if bias is None else steps.biased(stages[1], bias))
    weights = nn.Softmax()(stages[2])
    if bias is not None and bias.rank:
        # A query that sees no key gives zeros, where the softmax gives NaN.
        weights = b.select(b.eq(b.reduce("max", bias, [-1]), -math.inf), 0, weights)
    stages.append(weights)
    result, mode = steps.mixed(weights, value), call.integer("qk_matmul_output_mode", 0)
    if mode not in range(len(stages)):
        raise ModelError(f"qk_matmul_output_mode is {mode}; expected 0 to 3")
    return [
        result if call.laid(0).rank == 4 else steps.join_heads(result),
        key,
        value,
        stages[mode],
    ]


@converter("RotaryEmbedding")
def rotate(call: OnnxNode) -> Laid:
    x, tables = _heads(call, 0, "num_heads"), [call.value(1), call.value(2)]
    if call.has(3):
        tables = [b.gather(table, call.value(3), 0) for table in tables]
    pairs = (call.integer("rotary_embedding_dim", 0) or x.shape[3]) // 2
    cos, sin = (b.slice(table, -1, 0, pairs) for table in tables)
    result = steps.rotated(x, cos, sin, call.flag("interleaved"))
    return result if call.laid(0).rank == 4 else steps.join_heads(result)


@converter("TensorScatter")
def update_cache(call: OnnxNode) -> Value:
    cache, update = call.value(0), call.value(1)
    axis = dims.normalize_axis(call.integer("axis", -2), cache.rank)
    starts = call.optional(2) or b.broadcast(b.const(0, INT64), cache.shape[:1])
    circular = call.choice("mode", "linear", "circular") == "circular"
    return nn.UpdateCache(axis, circular)(cache, update, starts)

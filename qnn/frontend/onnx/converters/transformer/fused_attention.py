"""The attention operators that ONNX Runtime's transformer optimizer writes."""

import itertools

from qnn.dtypes import FLOAT32, INT64
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers.linear import matrix_product
from qnn.frontend.onnx.converters.transformer import steps
from qnn.frontend.onnx.layout import Permuted, b, folded, joined, stacked
from qnn.frontend.onnx.registry import converter
from qnn.ir import Size, Value, dims
from qnn.op import nn
from qnn.op.nn.layers.attention import as_bias

_LOWEST = -3.4028234663852886e38


def parts(x: Value, sizes: list[Size]) -> list[Value]:
    """Split the last axis."""
    if not x.rank or not dims.may_equal(sum(sizes), x.shape[-1]):
        raise ModelError(f"the shape {x.shape} does not split into {sizes}")
    starts = itertools.accumulate([0, *sizes])
    return [folded(b.slice(x, -1, start, size)) for start, size in zip(starts, sizes, strict=False)]


def _unpadded(mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys count, from their ends (and starts), or from a mask of two or more axes."""
    if mask.rank in (2, 3):
        return b.gt(b.reshape(mask, (mask.shape[0], 1, *(1, *mask.shape[1:])[-2:])), 0)
    if mask.rank != 1:
        raise UnsupportedError(f"a mask of the shape {mask.shape} is not supported")
    positions = b.iota(keys, INT64)
    if mask.shape[0] != 2 * batch:
        return b.lt(positions, steps.by_batch(b.reshape(mask, (batch,))))
    ends, starts = map(steps.by_batch, parts(mask, [batch, batch]))
    return b.lt(positions, ends) & b.ge(positions, starts)


def masked_attention(
    call: OnnxNode, heads: list[Permuted], past: Size, mask: Value | None, bias: Value | None
) -> Permuted:
    """Attend over the queries, keys and values in `heads`, of which `past` keys are old."""
    operands = steps.operands(*heads)
    (batch, _, queries, _), keys = heads[0].shape, heads[1].shape[2]
    penalty = call.number("mask_filter_value", -10000.0)
    if bias is not None:
        operands.append(_bias(bias))
    if mask is not None:
        operands.append(as_bias(b, _unpadded(mask, batch, keys), penalty))
    if call.flag("unidirectional"):
        operands.append(b.le(b.iota(keys, INT64), steps.positions(queries, b.size(past, INT64))))
    return steps.join_heads(
        Permuted.of(nn.Attention(_scale(call, heads[0]), fill=_LOWEST)(*operands))
    )


def _scale(call: OnnxNode, query: Permuted) -> float:
    return call.number("scale", 0.0) or steps.default_scale(query)


def _bias(bias: Value) -> Value:
    if bias.dtype != FLOAT32:
        raise ModelError(f"the attention bias is {bias.type}; expected floats")
    return bias


@converter("com.microsoft.Attention", ignores=("rotary_embedding_dim",))
def self_attention(call: OnnxNode) -> list[Permuted | Value]:
    x, weights = call.laid(0), call.value(1)
    width = weights.shape[-1] if weights.rank else 0
    sizes: list[Size] = list(call.integers("qkv_hidden_sizes", ())) or [width // 3] * 3
    if len(sizes) != 3:
        raise ModelError(f"qkv_hidden_sizes is {sizes}; expected three sizes")
    projections = [matrix_product(x, Permuted.of(part)) for part in parts(weights, sizes)]
    if call.has(2):
        projections = list(map(nn.Add(), projections, parts(call.value(2), sizes)))
    return attend(call, projections, call.optional(4), call.optional(3), call.optional(5))


def attend(
    call: OnnxNode,
    projections: list[Value],
    old: Value | None,
    mask: Value | None,
    bias: Value | None,
) -> list[Permuted | Value]:
    """Self-attention over a query, a key and a value. `old` stacks the past keys and values."""
    query, *cache = (
        steps.split_heads(Permuted.of(p), call.integer("num_heads")) for p in projections
    )
    if old is not None:
        cache = [joined([Permuted.of(b.gather(old, at, 0)), cache[at]], 2) for at in range(2)]
    past = cache[0].shape[2] - query.shape[2]
    result = masked_attention(call, [query, *cache], past, mask, bias)
    present = [stacked([each.plain for each in cache], 0)] if any(call.node.output[1:]) else []
    return [result, *present]


@converter("com.microsoft.MultiHeadAttention")
def multi_head_attention(call: OnnxNode) -> list[Permuted]:
    if not (call.has(1) and call.has(2)):
        raise UnsupportedError("packed queries, keys and values are not supported")
    heads, count = [call.laid(at) for at in range(3)], call.integer("num_heads")
    steps.split_heads(heads[0], count)
    widths = [x.shape[2] if x.rank == 3 else dims.product(x.shape[1::2]) for x in heads]
    biases = parts(call.value(3), widths) if call.has(3) else []
    for at, x in enumerate(heads):
        # Keys and values that come as heads are projected already.
        if x.rank != 4:
            x = Permuted.of(nn.Add()(x.plain, biases[at])) if biases else x
            heads[at] = steps.split_heads(x, count)
    new = heads[1].shape[2]
    if call.has(6) or call.has(7):
        heads[1:] = [joined([call.laid(at + 5), heads[at]], 2) for at in (1, 2)]
    past = heads[1].shape[2] - new
    return [masked_attention(call, heads, past, call.optional(4), call.optional(5)), *heads[1:]]


def _rotated(
    call: OnnxNode, x: Permuted, first: int, positions: Value, interleaved: bool
) -> Permuted:
    """Rotate by the tables at the inputs `first` and `first + 1`."""
    cos, sin = (b.gather(call.value(at), positions, 0) for at in (first, first + 1))
    return steps.rotated(x, cos, sin, interleaved)


@converter("com.microsoft.RotaryEmbedding")
def rotate(call: OnnxNode) -> Permuted:
    given, positions = call.laid(0), b.cast(call.value(1), INT64)
    count, size = call.integer("num_heads", 0), 2 * dims.product(call.value(2).shape[1:])
    if call.flag("is_packed_batching") or call.number("scale", 1.0) != 1:
        raise UnsupportedError("is_packed_batching and scale are not supported")
    if size == 0 or call.integer("rotary_embedding_dim", 0) not in (0, size):
        raise ModelError(f"rotary_embedding_dim does not fit tables of {call.value(2).shape}")
    x = given
    if given.rank != 4:
        x = steps.split_heads(
            given, count or dims.static([dims.product(given.shape[2:]) // size])[0]
        )
    if positions.rank < 2:
        positions = b.reshape(positions, (1, 1)) + b.iota(x.shape[2], INT64)
    result = _rotated(call, x, 2, positions, call.flag("interleaved"))
    return result if given.rank == 4 else steps.join_heads(result)


def _grouped_heads(call: OnnxNode) -> list[Permuted]:
    counts = [call.integer("num_heads"), *[call.integer("kv_num_heads")] * 2]
    if call.has(1) or call.has(2):
        return [steps.split_heads(call.laid(at), count) for at, count in enumerate(counts)]
    size = steps.split_heads(call.laid(0), sum(counts)).shape[3]
    packed = parts(call.value(0), [count * size for count in counts])
    return list(map(steps.split_heads, map(Permuted.of, packed), counts))


def _cache(call: OnnxNode, index: int, new: Permuted, starts: Value) -> Permuted:
    """The past at this input, grown to the total length, with the new entries at `starts`."""
    if not call.has(index):
        return new
    past = call.laid(index)
    steps.require_heads(past)
    growth = dims.maximum(dims.product(call.sizes(6)) - past.shape[2], 0)
    grown = b.pad(past.plain, [(0, 0), (0, 0), (0, growth), (0, 0)], 0)
    return Permuted.of(nn.UpdateCache(2)(grown, new.plain, b.reshape(starts, grown.shape[:1])))


# The epsilons belong to inputs that are refused.
@converter(
    "com.microsoft.GroupQueryAttention",
    ignores=("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"),
)
def group_query_attention(call: OnnxNode) -> list[Permuted]:
    if call.integer("smooth_softmax", 0) == 1 or not call.flag("causal", True):
        raise UnsupportedError("only the plain causal softmax is supported")
    query, key, value = _grouped_heads(call)
    batch, _, queries, _ = query.shape
    call.laid(6)
    lengths = b.reshape(steps.by_batch(call.value(5)), (batch,)) + 1
    # A prompt that is padded on the right starts at 0 too.
    starts = b.max(lengths - b.size(queries, INT64), 0)
    positions = call.optional(9) or b.reshape(starts, (batch, 1)) + b.iota(queries, INT64)
    interleaved = call.flag("rotary_interleaved")
    if call.flag("do_rotary"):
        query, key = (_rotated(call, x, 7, positions, interleaved) for x in (query, key))
    key, value = _cache(call, 3, key, starts), _cache(call, 4, value, starts)
    operands = steps.operands(query, key, value)
    if call.has(10):
        operands.append(_bias(call.value(10)))
    operands.append((own := steps.positions(queries, steps.by_batch(starts))) + 1)
    if (window := call.integer("local_window_size", -1)) >= 0:
        operands.append(b.gt(b.iota(key.shape[2], INT64), own - window))
    attention = nn.Attention(_scale(call, query), max(call.number("softcap", 0.0), 0))
    return [steps.join_heads(Permuted.of(attention(*operands))), key, value]

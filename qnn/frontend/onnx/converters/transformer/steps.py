"""The steps that the attention operators share. Heads are (batch, heads, length, size)."""

import math

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.layout import Laid, b, stacked
from qnn.ir import Size, Value, const, dims
from qnn.op import nn


def split_heads(x: Laid, heads: int) -> Laid:
    """(batch, length, heads * size) as heads."""
    if x.rank != 3 or heads < 1 or not dims.may_equal(x.shape[2] % heads, 0):
        raise ModelError(f"the shape {x.shape} does not split into {heads} heads")
    return x.reshaped((*x.shape[:2], heads, x.shape[2] // heads)).transposed((0, 2, 1, 3))


def join_heads(x: Laid) -> Laid:
    batch, heads, length, size = x.shape
    return x.transposed((0, 2, 1, 3)).reshaped((batch, length, heads * size))


def require_heads(*tensors: Laid) -> None:
    for x in tensors:
        if x.rank != 4:
            raise ModelError(f"expected (batch, heads, length, size), but a shape is {x.shape}")


def _grouped_product(x: Value, shared: Value) -> Value:
    """x @ shared, where each head of `shared` serves a run of the heads of x."""
    batch, heads, length, depth = x.shape
    (groups,) = dims.static(shared.shape[1:2])
    if groups < 1 or not dims.may_equal(heads % groups, 0):
        raise ModelError(f"{heads} query heads do not share {groups} key and value heads evenly")
    product = nn.MatMul()(b.reshape(x, (batch, groups, heads // groups * length, depth)), shared)
    return b.reshape(product, (batch, heads, length, product.shape[3]))


def scores(query: Laid, key: Laid, scale: float | None) -> Value:
    """Each query times each key. The default scale is the inverse root of their size."""
    require_heads(query, key)
    product = _grouped_product(query.plain, key.arranged((0, 1, 3, 2)))
    if scale is None:
        scale = 1 / math.sqrt(max(*dims.static(query.shape[3:]), 1))
    return nn.Mul()(product, const(scale, product.dtype))


def capped(x: Value, cap: float) -> Value:
    if cap <= 0:
        return x
    return nn.Mul()(nn.Tanh()(nn.Div()(x, const(cap, x.dtype))), const(cap, x.dtype))


def biased(x: Value, bias: Value) -> Value:
    b.broadcast(bias, x.shape)  # refuses a bias that is larger than the scores
    return nn.Add()(x, bias)


def as_bias(allowed: Value, like: Value, penalty: float = -math.inf) -> Value:
    return b.select(allowed, const(0, like.dtype), penalty)


def distances(queries: Size, keys: Size, offset: Value) -> Value:
    """How far each key lies ahead of each query, when the first query is at `offset`."""
    return b.iota(keys, INT64) - (b.reshape(b.iota(queries, INT64), (queries, 1)) + offset)


def by_batch(lengths: Value) -> Value:
    """One integer for each entry of the batch, ready to broadcast against the scores."""
    if lengths.dtype.kind != "i":
        raise ModelError(f"the lengths are {lengths.type}; expected integers")
    return b.reshape(b.cast(lengths, INT64), (dims.product(lengths.shape), 1, 1, 1))


def mixed(weights: Value, value: Laid) -> Laid:
    require_heads(value)
    return Laid.of(_grouped_product(weights, value.plain))


def rotated(x: Laid, cos: Value, sin: Value, interleaved: bool) -> Laid:
    """Turn the leading pairs of each head. `cos` and `sin` are (batch, length, pairs)."""
    require_heads(x)
    if cos.rank != 3 or sin.rank != 3:
        raise ModelError(f"the cosines and sines have the shapes {cos.shape} and {sin.shape}")
    order, pairs = (0, 2, 1, 3), cos.shape[2]
    data = x.arranged(order)
    cos, sin = (b.reshape(each, (*cos.shape[:2], 1, pairs)) for each in (cos, sin))
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (b.slice(data, 3, start, pairs, step) for start in starts)
    parts = [
        nn.Sub()(nn.Mul()(real, cos), nn.Mul()(imaginary, sin)),
        nn.Add()(nn.Mul()(real, sin), nn.Mul()(imaginary, cos)),
    ]
    if interleaved:
        parts = [b.reshape(stacked(parts, 4), (*data.shape[:3], 2 * pairs))]
    if data.shape[3] != 2 * pairs:
        parts.append(b.slice(data, 3, 2 * pairs, data.shape[3] - 2 * pairs))
    return Laid(b.concat(parts, 3) if len(parts) > 1 else parts[0], order)

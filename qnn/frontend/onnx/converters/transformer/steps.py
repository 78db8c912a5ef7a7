"""The steps that the attention operators share. Heads are (batch, heads, length, size)."""

import math

from qnn.dtypes import INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.layout import Permuted, b, stacked
from qnn.ir import Size, Value, dims
from qnn.op import nn


def split_heads(x: Permuted, heads: int) -> Permuted:
    """(batch, length, heads * size) as heads."""
    if x.rank != 3 or heads < 1 or not dims.may_equal(x.shape[2] % heads, 0):
        raise ModelError(f"the shape {x.shape} does not split into {heads} heads")
    return x.reshaped((*x.shape[:2], heads, x.shape[2] // heads)).transposed((0, 2, 1, 3))


def join_heads(x: Permuted) -> Permuted:
    batch, heads, length, size = x.shape
    return x.transposed((0, 2, 1, 3)).reshaped((batch, length, heads * size))


def require_heads(*tensors: Permuted) -> None:
    for x in tensors:
        if x.rank != 4:
            raise ModelError(f"expected (batch, heads, length, size), but a shape is {x.shape}")


def operands(query: Permuted, key: Permuted, value: Permuted) -> list[Value]:
    require_heads(query, key, value)
    heads, (groups,) = query.shape[1], dims.static(key.shape[1:2])
    if groups < 1 or not dims.may_equal(heads % groups, 0):
        raise ModelError(f"{heads} query heads do not share {groups} key and value heads evenly")
    return [query.plain, key.plain, value.plain]


def default_scale(query: Permuted) -> float:
    return 1 / math.sqrt(max(*dims.static(query.shape[-1:]), 1))


def positions(queries: Size, offset: Value) -> Value:
    """Where each query stands among the keys, when the first is at `offset`."""
    return b.reshape(b.iota(queries, INT64), (queries, 1)) + offset


def by_batch(lengths: Value) -> Value:
    """One integer for each entry of the batch, ready to broadcast against the scores."""
    if lengths.dtype.kind != "i":
        raise ModelError(f"the lengths are {lengths.type}; expected integers")
    return b.reshape(b.cast(lengths, INT64), (dims.product(lengths.shape), 1, 1, 1))


def rotated(x: Permuted, cos: Value, sin: Value, interleaved: bool) -> Permuted:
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
    return Permuted(b.concat(parts, 3) if len(parts) > 1 else parts[0], order)

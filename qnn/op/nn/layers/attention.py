"""Scaled dot-product attention."""

import functools
import math
import operator
from typing import Literal, NamedTuple, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import BOOL, FLOAT16, FLOAT32, INT64, Array
from qnn.ir import Op, Shape, Tensor, Value, broadcast, const, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.elementwise.activation import Tanh
from qnn.op.nn.elementwise.arithmetic import Add, Div, Mul
from qnn.op.nn.layers.linear import MatMul
from qnn.op.nn.layers.normalization import Softmax
from qnn.op.support.checks import require, require_dtype

Guard: TypeAlias = Literal["none", "masked", "nan"]


class Stages(NamedTuple):
    scaled: Value
    capped: Value
    masked: Value
    weights: Value
    result: Value


def is_lengths(mask: Tensor | Value | Array) -> bool:
    return mask.dtype.kind in "iu"


@define_op("nn.attention")
@attrs.frozen
class Attention(Op):
    """softmax(q @ k.T * scale) @ v, on (..., heads, length, size). k and v may be float16.

    Each head of k and v serves a run of the heads of q. A `softcap` c turns each score into
    c * tanh(score / c). Masks broadcast to the scores: float ones are added, and then `fill`
    replaces the scores where a bool one is false. Integers, with a last axis of 1, are how many
    of the first keys each query sees; keys and values that no query sees may hold anything.
    A query that sees no key gives NaN, or zeros if `guard` is "masked". With "nan", so does any
    query whose weights are NaN.
    """

    scale: float = attrs.field(default=1.0, converter=float)
    softcap: float = attrs.field(default=0.0, converter=float)
    fill: float = attrs.field(default=-math.inf, converter=float)
    guard: Guard = "none"

    def infer(self, q: Tensor, k: Tensor, v: Tensor, *masks: Tensor) -> Tensor:
        require(self.guard in get_args(Guard), "guard", self.guard, ", ".join(get_args(Guard)))
        require(0 <= self.softcap < math.inf, "softcap", self.softcap, "0 or a positive number")
        require(self.fill < math.inf, "fill", self.fill, "a number or -inf")
        require_dtype("q", q, FLOAT32)
        require(q.rank >= 2, "q", q, "rank 2 or more")
        for role, x in (("k", k), ("v", v)):
            require_dtype(role, x, FLOAT32, FLOAT16)
            require(x.rank == q.rank, role, x, f"the rank of q {q}")
        fits = dims.may_match((*k.shape[:-3], k.shape[-1]), (*q.shape[:-3], q.shape[-1]))
        require(fits, "k", k, f"the batch and the size of q {q}")
        require(dims.may_match(v.shape[:-1], k.shape[:-1]), "v", v, f"an entry for each of k {k}")
        if q.rank > 2 and (groups := k.shape[-3]) != q.shape[-3]:
            shared = groups != 0 and dims.may_equal(q.shape[-3] % groups, 0)
            require(shared, "k", k, f"heads that those of q {q} share evenly")
        for mask in masks:
            whole = (*q.shape[:-1], 1 if is_lengths(mask) else k.shape[-2])
            usable = is_lengths(mask) or mask.dtype in (BOOL, FLOAT32)
            require(usable and mask.qtype is None, "a mask", mask, "bool, float32 or integers")
            fits = dims.may_match(broadcast(whole, mask.shape), whole)
            require(fits, "a mask", mask, f"a shape that broadcasts to {whole}")
        return Tensor((*q.shape[:-1], v.shape[-1]), FLOAT32)

    def reference(self, q: Array, k: Array, v: Array, *masks: Array) -> Array:
        if q.ndim > 2:
            k, v = (x.repeat(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
        scores = q @ k.astype(q.dtype).swapaxes(-1, -2) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        scores = sum((mask for mask in masks if mask.dtype.kind == "f"), scores)
        for mask in (mask for mask in masks if mask.dtype == BOOL):
            scores = np.where(mask, scores, self.fill)
        seen = np.ones(scores.shape, bool)
        for lengths in filter(is_lengths, masks):
            seen &= np.arange(k.shape[-2]) < lengths
        scores = np.where(seen, scores, -np.inf)
        with np.errstate(invalid="ignore"):
            weights = Softmax().reference(scores)
        if self.guard != "none":
            dropped = np.isneginf(scores).all(-1, keepdims=True)
            weights = np.where(np.isnan(weights) if self.guard == "nan" else dropped, 0, weights)
        return np.asarray(
            weights @ np.where(np.expand_dims(seen.any(-2), -1), v, 0).astype(q.dtype)
        )

    def stages(self, b: Builder, q: Value, k: Value, v: Value, *masks: Value) -> Stages:
        """The op in float layers. Profiles know these by their kinds and their order."""
        k, v, last = b.cast(k, FLOAT32), b.cast(v, FLOAT32), q.rank - 1
        product = _grouped_product(b, q, b.transpose(k, (*range(last - 1), last, last - 1)))
        capped = scaled = Mul()(product, const(self.scale, FLOAT32))
        if self.softcap:
            cap = const(self.softcap, FLOAT32)
            capped = Mul()(Tanh()(Div()(scaled, cap)), cap)
        biases = [mask for mask in masks if mask.dtype == FLOAT32]
        kept = [mask for mask in masks if mask.dtype == BOOL]
        seen = [
            b.lt(b.iota(k.shape[-2], INT64), b.saturate(x, INT64)) for x in masks if is_lengths(x)
        ]
        if self.fill == -math.inf:
            kept, seen = [], [*kept, *seen]
        hidden = [as_bias(b, functools.reduce(operator.and_, seen))] if seen else []
        if self.guard == "masked" and not kept and biases + hidden:
            biases, hidden = [functools.reduce(Add(), hidden + biases)], []
        masked = functools.reduce(Add(), biases, capped)
        for mask in kept:
            masked = b.select(mask, masked, self.fill)
        masked = functools.reduce(Add(), hidden, masked)
        weights = Softmax()(masked)
        if self.guard == "nan":
            weights = b.select(b.ne(weights, weights), 0, weights)
        elif self.guard == "masked" and masks:
            deciding = biases[0] if not kept and biases[0].rank else masked
            weights = b.select(b.eq(b.reduce("max", deciding, [-1]), -math.inf), 0, weights)
        return Stages(scaled, capped, masked, weights, _grouped_product(b, weights, v))


def as_bias(b: Builder, allowed: Value, penalty: float = -math.inf) -> Value:
    return b.select(allowed, const(0, FLOAT32), penalty)


def _by_group(x: Shape, shared: Shape) -> Shape:
    """The shape in which the heads of x that share one of `shared` are one head."""
    if x[:-2] == shared[:-2]:
        return x
    return (*x[:-3], shared[-3], x[-3] // shared[-3] * x[-2], x[-1])


def _grouped_product(b: Builder, x: Value, shared: Value) -> Value:
    product = MatMul()(b.reshape(x, _by_group(x.shape, shared.shape)), shared)
    return b.reshape(product, (*x.shape[:-1], product.shape[-1]))


@lowering(Attention)
def spell_out(b: Builder, op: Attention, q: Value, k: Value, v: Value, *masks: Value) -> Value:
    if limits := [b.saturate(mask, INT64) for mask in masks if is_lengths(mask)]:
        # What no query sees may be NaN, which a weight of zero would not hide.
        lengths = b.broadcast(functools.reduce(b.min, limits), (*q.shape[:-1], 1))
        longest = b.reduce("max", b.reshape(lengths, _by_group(lengths.shape, k.shape)), [-2])
        seen = b.lt(b.reshape(b.iota(k.shape[-2], INT64), (k.shape[-2], 1)), longest)
        k, v = (b.select(seen, b.cast(x, FLOAT32), 0) for x in (k, v))
    return op.stages(b, q, k, v, *masks).result

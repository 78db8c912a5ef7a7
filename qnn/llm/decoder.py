"""A decoder-only transformer as a graph with state."""

from collections.abc import Sequence
from typing import Protocol

import attrs
import numpy as np

from qnn.dtypes import FLOAT16, FLOAT32, INT32, INT64, Array
from qnn.errors import ModelError
from qnn.frontend.gguf import Checkpoint
from qnn.frontend.gguf.architecture import Architecture
from qnn.ir import Graph, State, Value, const, dims, input
from qnn.llm.weights import StoredWeights
from qnn.op import nn
from qnn.op.builder import Builder

b = Builder()


class Weights(Protocol):
    """One layer's tensors, by GGUF's names, with rotary pairs in the two halves of a head."""

    def vector(self, name: str) -> Value: ...

    def project(self, x: Value, *names: str) -> Sequence[Value]:
        """x times each of these matrices, plus its bias."""


def decoder_graph(checkpoint: Checkpoint, sizes: Architecture, context: int) -> Graph:
    """Reads `tokens`, which follow `position` earlier ones. Gives the logits of `wanted` rows."""
    tokens = input("tokens", ("count",), INT32)
    position = input("position", (), INT32)
    wanted = input("wanted", ("results",), INT32)
    positions = b.iota(tokens.shape[0]) + position
    table = const(rotations(checkpoint, sizes, context), name="rotations")
    rotation = b.gather(table, positions, 0)
    ends = StoredWeights(checkpoint, sizes, "")
    x, states = ends.look_up("token_embd", tokens), []
    for index in range(sizes.layers):
        layer = Layer(sizes, StoredWeights(checkpoint, sizes, f"blk.{index}."))
        q, k, v = layer.heads(layer.norm(x, "attn_norm"), rotation)
        keys = _stored(f"blk.{index}.keys", k, positions, context)
        values = _stored(f"blk.{index}.values", v, positions, context)
        states += [keys, values]
        mixed = _attend(q, keys.update, values.update, positions).named(f"blk.{index}.attention")
        if index == sizes.layers - 1:
            x, mixed = b.gather(x, wanted, 0), b.gather(mixed, wanted, 0)
        x = layer.add(x, mixed, "attn_output")
        x = layer.add(x, layer.hidden(layer.norm(x, "ffn_norm")), "ffn_down")
    output = "output" if "output.weight" in checkpoint.tensors else "token_embd"
    (logits,) = ends.project(Layer(sizes, ends).norm(x, "output_norm"), output)
    return Graph([tokens, position, wanted], [logits.named("logits")], states)


def rotations(checkpoint: Checkpoint, sizes: Architecture, count: int) -> Array:
    """The cosine and the sine of each rotary pair's angle, as (position, 2, pair)."""
    speeds = sizes.rope_base ** -(np.arange(0, sizes.head_width, 2) / sizes.head_width)
    if (divisors := checkpoint.tensors.get("rope_freqs.weight")) is not None:
        if not (divisors.real() > 0).all():
            raise ModelError("rope_freqs.weight holds a number that is not positive")
        speeds = speeds / divisors.real()
    angles = np.outer(np.arange(count), speeds / sizes.rope_factor)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


@attrs.frozen
class Layer:
    """The steps of a layer, on rows of tokens."""

    sizes: Architecture
    weights: Weights

    def norm(self, x: Value, name: str) -> Value:
        """RMS normalization. The squares are summed as integers, so their order cannot matter."""
        peak = b.max(b.reduce("max", b.abs(x), [-1]), 2.0**-40)
        scaled = x * (2.0**15 / peak)
        total = b.reduce("sum", b.cast(scaled * scaled, INT32), [-1], INT64)
        mean = b.cast(total, FLOAT32) * (1 / b.size(x.shape[-1], FLOAT32) / 2**30) * peak * peak
        return x * (1 / b.sqrt(mean + self.sizes.epsilon)) * self.weights.vector(name)

    def heads(self, x: Value, rotation: Value) -> tuple[Value, Value, Value]:
        """The queries, keys and values, each as (token, head, element)."""
        width = self.sizes.head_width
        q, k, v = (
            b.reshape(each, (x.shape[0], each.shape[1] // width, width))
            for each in self.weights.project(x, "attn_q", "attn_k", "attn_v")
        )
        if self.sizes.name == "qwen3":
            q, k = self.norm(q, "attn_q_norm"), self.norm(k, "attn_k_norm")
        return _rotate(q, rotation), _rotate(k, rotation), v

    def hidden(self, x: Value) -> Value:
        (gate,), (up,) = (self.weights.project(x, name) for name in ("ffn_gate", "ffn_up"))
        return nn.Silu()(gate) * up

    def add(self, residual: Value, x: Value, name: str) -> Value:
        return residual + self.weights.project(x, name)[0]


def _rotate(x: Value, rotation: Value) -> Value:
    count, heads, width = x.shape
    halves = b.reshape(x, (count, heads, 2, width // 2))
    cos, sin = (b.reshape(b.slice(rotation, 1, at, 1), (count, 1, 1, width // 2)) for at in (0, 1))
    signs = np.array([[-1], [1]], np.float32)
    return b.reshape(halves * cos + b.slice(halves, 2, 1, 2, -1) * (sin * signs), x.shape)


def attend_within(q: Value, k: Value, v: Value) -> Value:
    """Causal attention among the tokens of one call, without a cache."""
    return _attend(q, _by_head(k), _by_head(v), b.iota(q.shape[0]))


def _stored(name: str, rows: Value, positions: Value, capacity: int) -> State:
    """A float16 cache, updated with these rows."""
    _, heads, width = dims.static((1, *rows.shape[1:]))
    cache = input(name, (1, heads, capacity, width), FLOAT16)
    update = b.scatter(cache, positions, b.cast(_by_head(rows), FLOAT16), 2)
    return State(cache, update, np.broadcast_to(np.float16(0), dims.static(cache.shape)))


def _attend(q: Value, keys: Value, values: Value, positions: Value) -> Value:
    count, heads, width = q.shape
    visible = b.reshape(positions + 1, (count, 1))
    mixed = nn.Attention(dims.static([width])[0] ** -0.5)(_by_head(q), keys, values, visible)
    return b.reshape(b.transpose(mixed, (0, 2, 1, 3)), (count, heads * width))


def _by_head(x: Value) -> Value:
    return b.transpose(b.reshape(x, (1, *x.shape)), (0, 2, 1, 3))

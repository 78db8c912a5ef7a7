"""Small float networks with seeded weights, and data for them."""

import functools

import numpy as np

import qnn
from qnn.op import nn, prim


def weights(name, *shape, gain=1.0):
    random = np.random.default_rng(list(name.encode()))
    spread = gain / np.sqrt(np.prod(shape[1:]))
    return qnn.const(random.normal(0, spread, shape), "float32", name=name)


def layer(name, op, x, *shape):
    return op(x, weights(f"{name}.w", *shape), weights(f"{name}.b", shape[0], gain=0.2)).named(name)


def conv(name, x, filters, size=3, groups=1):
    op = nn.Conv2d(padding=[size // 2] * 4, groups=groups)
    return layer(name, op, x, filters, size, size, x.shape[3] // groups)


def dense(name, x, units):
    return layer(name, nn.Dense(), x, units, x.shape[-1])


def mlp(batch="batch"):
    x = qnn.input("x", (batch, 8), "float32")
    return qnn.Graph([x], [dense("y", nn.Relu()(dense("fc", x, 16)).named("relu"), 4)])


def cnn(batch="batch"):
    x = qnn.input("x", (batch, 6, 6, 3), "float32")
    scale, shift, mean = (weights(f"bn.{part}", 8) for part in ("scale", "shift", "mean"))
    normed = nn.BatchNorm()(conv("conv", x, 8), scale, shift, mean, qnn.const(np.ones(8, "f")))
    stem = nn.Relu()(normed.named("bn")).named("stem")
    branch = nn.Clip(0.0, 6.0)(conv("grouped", stem, 8, groups=4)).named("relu6")
    total = nn.Add()(stem, conv("pointwise", branch, 8, size=1)).named("sum")
    pooled = nn.MaxPool2d((2, 2), (2, 2))(total).named("pool")
    flat = prim.Reshape((batch, 72))(pooled).named("flat")
    return qnn.Graph([x], [dense("y", flat, 10)])


def attention():
    x, mask = qnn.input("x", (2, 6, 16), "float32"), qnn.input("mask", (2, 1, 6), "float32")
    query, key, value = (dense(name, x, 16) for name in ("query", "key", "value"))
    scores = nn.MatMul()(query, prim.Transpose((0, 2, 1))(key)).named("scores")
    masked = nn.Add()(nn.Mul()(scores, qnn.const(0.25, "float32")), mask).named("masked")
    mixed = nn.MatMul()(nn.Softmax()(masked).named("shares"), value).named("mixed")
    gain, shift = weights("norm.w", 16), weights("norm.b", 16)
    normed = nn.LayerNorm()(nn.Add()(x, mixed).named("residual"), gain, shift).named("norm")
    return qnn.Graph([x, mask], [dense("y", nn.Gelu()(dense("up", normed, 32)).named("gelu"), 16)])


def recurrent(op):
    x, rows = qnn.input("x", (7, 3, 5), "float32"), 8 * op.gates
    states = [qnn.const(np.zeros((3, 8), "f")) for _ in op.states]
    extras = {
        "lengths": qnn.const([7, 2, 5], "int32"),
        "reset_bias": weights("reset_bias", 8),
        "peephole": weights("peephole", rows, gain=0.3),
        "norm_scale": weights("norm_scale", rows, gain=0.5),
        "projection": weights("projection", 8, 8),
    }
    fixed = weights("w", rows, 5), weights("r", rows, 8), weights("b", rows, gain=0.2)
    hidden, *_ = op.apply(x, *fixed, *states, *(extras[name] for name in op.extras))
    return qnn.Graph([x], [dense("y", hidden.named("rnn"), 4)])


def data(graph, count=4, seed=0, rows=16):
    """Batches of normal numbers. An open dimension has `rows` entries."""
    random = np.random.default_rng(seed)
    shapes = [[size if isinstance(size, int) else rows for size in x.shape] for x in graph.inputs]
    return [tuple(random.normal(size=s).astype("f") for s in shapes) for _ in range(count)]


def profile_of(graph, batches=None, **options):
    return qnn.ptq.profile(graph, batches or data(graph, 16), engine="interpreter", **options)


@functools.cache
def profiled(build):
    graph = build()
    return graph, profile_of(graph)


def error(graph, other, batches=None):
    """The relative RMS error of `other`, by default on data that no profile has seen."""
    batches = batches or data(graph, seed=1)
    a, b = (np.array([qnn.interpret(each, *x) for x in batches], float) for each in (graph, other))
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def op_names(graph):
    """Of every node, those in loops included."""
    loops = [node.op.body for node in graph.nodes if isinstance(node.op, prim.Scan)]
    return [node.op.name for each in (graph, *loops) for node in each.nodes]


def float_ops(graph):
    return sorted(name for name in op_names(graph) if name.startswith("nn."))

"""Small graphs with open sizes, which between them reach every kernel along every axis."""

import numpy as np

import qnn
from qnn.ir import Dim, dims
from qnn.op import nn, prim
from qnn.op.builder import Builder

b = Builder()
N, M, K = map(Dim.named, "nmk")


def weights(shape, dtype):
    rng = np.random.default_rng(sum(shape))
    if dtype == "float32":
        return qnn.const(rng.normal(size=shape) / 4, dtype)
    return qnn.const(rng.integers(-127, 128, shape), dtype)


def movement():
    x, y = qnn.input("x", (N, M), "int16"), qnn.input("y", (K, M), "int16")
    z = qnn.input("z", (N, 3), "uint8")
    joined = b.concat([x + 1, y], 0)
    return qnn.Graph(
        [x, y, z],
        [
            b.transpose(joined, (1, 0)) * 3,
            b.pad(x * 2, [(1, K), (N, 2)], 7),
            b.slice(x, 1, M - 1, (M + 1) // 2, -2),
            b.reshape(b.transpose(x, (1, 0)), (N * M,)),
            b.cast(b.transpose(z, (1, 0)), "int32") + b.iota(N),
            b.broadcast(b.reshape(z, (N, 1, 3)), (N, K, 3)) ^ 5,
            b.size(dims.maximum(N - 2 * M, -K) // 3 + N // (K + 1), "float32"),
        ],
    )


def reductions():
    x, y = qnn.input("x", (N, M), "float32"), qnn.input("y", (N, K, M), "int8")
    return qnn.Graph(
        [x, y],
        [
            nn.Softmax(-1)(x),
            b.reduce("sum", x, [0]),
            b.reduce("max", y, [2]),
            b.reduce("sum", y, [0, 1], "int32"),
            b.reduce("min", x, [0, 1]),
        ],
    )


def gathers():
    x, at = qnn.input("x", (N, M), "int32"), qnn.input("at", (K,), "uint8")
    table = b.pad(x, [(0, 1), (1, 0)], -1)
    rows, columns = (b.min(b.cast(at, "int32"), b.size(n, "int32")) for n in (N, M))
    row = b.reshape(b.slice(table, 0, 0, 1), (M + 1,))
    return qnn.Graph(
        [x, at], [b.gather(table, rows, 0), b.gather(table, columns, 1), b.lut(at, row)]
    )


def products():
    x, q = qnn.input("x", (N, M, 20), "float32"), qnn.input("q", (N, 40), "uint8")
    w, r = qnn.input("w", (N, K, 20), "float32"), qnn.input("r", (K, N), "int8")
    scores = b.matmul(x, b.transpose(w, (0, 2, 1)))
    return qnn.Graph(
        [x, q, w, r],
        [
            b.matmul(x, weights((20, 70), "float32")) + 1,
            b.matmul(q, weights((40, 90), "int8"), 3),
            b.matmul(scores, w),
            b.matmul(r, q, 1, 2),
        ],
    )


def convolutions():
    audio = qnn.input("audio", (N, 1, M, 8), "int8")
    frames = qnn.input("frames", (1, K, 5, 4), "float32")
    bands = qnn.input("bands", (1, 3, M, 4), "uint8")
    same, ends = {"padding": (1, 1, 1, 1)}, {"padding": (0, 2, 0, 2)}
    longer = b.pad(frames, [(0, 0), (2, 1), (0, 0), (0, 0)], 0)
    return qnn.Graph(
        [audio, frames, bands],
        [
            b.conv(audio, weights((20, 1, 3, 8), "int8"), 5, strides=(1, 2), **ends),
            b.conv(audio, weights((8, 1, 4, 1), "int8"), groups=8, **ends),
            b.conv(longer, weights((6, 3, 3, 4), "float32"), **same),
            b.conv(longer, weights((4, 3, 3, 1), "float32"), groups=4, **same),
            b.conv(bands, weights((17, 2, 2, 4), "int8"), 9, **same),
            b.reduce_window("max", longer, (3, 2), (2, 1)),
        ],
    )


def images():
    x = qnn.input("x", (N, 6, 8, 16), "int8")
    y = b.conv(x, weights((16, 3, 3, 16), "int8"), padding=(1, 1, 1, 1))
    return qnn.Graph([x], [b.reduce("sum", y, [1, 2]), y])


def loops():
    x, state = qnn.input("x", (M, N, 4), "int32"), qnn.input("state", (N, 4), "int32")

    def step(carries, entries, _):
        return [carries[0] * 3 + entries[0]], [carries[0] ^ entries[0]]

    (last,), (each,) = b.scan(step, [state], [x], reverse=True)
    return qnn.Graph([x, state], [last, each])


def counted():
    """The data defines a size, which a later step defines another from."""
    x = qnn.input("x", (N, M), "int8")
    found = b.reshape(b.reduce("sum", b.cast(b.gt(x, 100), "int32"), [0, 1]), ())
    first = prim.DefineSize("found", N * M)(found)
    kept = b.slice(b.reshape(x, (N * M,)), 0, 0, Dim.named("found"))
    odd = b.reshape(b.reduce("sum", kept & 1, [0], "int32"), ())
    second = prim.DefineSize("odd", Dim.named("found"))(odd)
    joined = b.concat([kept + 1, b.cast(b.iota(Dim.named("odd")), "int8")], 0)
    return qnn.Graph([x], [joined, b.reduce("max", joined, [0])], definitions=[first, second])


def attention():
    q, cache = qnn.input("q", (K, 4, N, 5), "float32"), qnn.input("cache", (K, 2, M, 5), "float32")
    mask = qnn.input("mask", (K, 1, 1, M), "bool")
    places = b.iota(dims.minimum(N, M))
    stored = b.scatter(cache, places, b.slice(b.slice(q, 1, 1, 2), 2, 0, places.shape[0]), 2, "sum")
    lengths = b.reshape(b.iota(N), (N, 1)) + 1
    layer = nn.Attention(0.5, guard="masked")
    return qnn.Graph([q, cache, mask], [stored, layer(q, stored, cache, mask, lengths)])


def blocked():
    """Packed weights, under an open batch and an open number of rows."""
    ids, rng = qnn.input("ids", (K, N), "uint8"), np.random.default_rng(0)
    qtype = qnn.QType("int4", rng.normal(size=(256, 2)), axis=1, block=16)
    w = qnn.const(rng.integers(-8, 8, (256, 20)), qtype)
    rows = qnn.op.blocked_gather(w, ids)
    return qnn.Graph([ids], [rows, qnn.op.blocked_dense(rows, w)])


GRAPHS = (
    blocked,
    movement,
    reductions,
    gathers,
    products,
    convolutions,
    images,
    loops,
    counted,
    attention,
)

"""Any op can be exported through its lowering, so each primitive must be, edge cases included."""

import numpy as np
import pytest

import qnn
from qnn.op.builder import Builder
from tests.support.onnx.export import assert_reproduced, random_feed

b = Builder()
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
FLOATS = ["float32", "float64"]


def edge_values(dtype):
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        sizes = [0, 0.5, np.nextafter(np.dtype(dtype).type(0.5), 0), 1, 1.5, 2.5, 300.7, 2.0**31]
        sizes += [2.0**63, limits.max, limits.tiny, limits.smallest_subnormal * 5, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    near = [-3, -2, -1, 0, 1, 2, 3, 5, limits.bits - 1, limits.bits, 62, 63, 64, 100]
    ends = [limits.min, limits.min + 1, limits.max // 3, limits.max // 2 + 1, limits.max]
    return np.array([n for n in near + ends if limits.min <= n], dtype)


def check_on_edges(dtype, build):
    data = edge_values(dtype)
    x, y = qnn.input("x", (len(data), 1), dtype), qnn.input("y", data.shape, dtype)
    graph = qnn.Graph([x, y], build(x, y))
    assert_reproduced(graph, {"x": data[:, None], "y": data}, forms=["qdq"])


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic_and_comparisons(dtype):
    def build(x, y):
        chosen = b.select(b.lt(x, y), x, y), b.min(x, y), b.max(x, y), b.clamp(x, 1, 5)
        return [x + y, x - y, x * y, x / y, x / 3, b.abs(x), b.ne(x, y), b.le(x, y), *chosen]

    check_on_edges(dtype, build)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bits(dtype):
    def build(x, y):
        results = [x & y, x | y, x ^ y, x << y, x >> y, x >> 3, x << 3, b.clz(x)]
        results += [b.shr_round(x, y), b.shr_round(x, 2)] if dtype[0] == "i" else []
        results += [b.mulh_round(x, y)] if dtype in ("int16", "int32") else []
        return [*results, b.lut(x, np.arange(7, 14, dtype=np.int16))]

    check_on_edges(dtype, build)


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_casts(dtype):
    others = [other for other in [*INTEGERS, *FLOATS, "bool"] if other != dtype]

    def build(x, y):
        return [b.cast(x, other) for other in others] + [b.cast(b.cast(y, "int8"), "int64")]

    check_on_edges(dtype, build)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_the_bits_of_floats(dtype):
    def build(x, y):
        bits = b.bitcast(x, dtype.replace("float", "int"))
        rounded = [b.round(x, mode) for mode in ("even", "away", "floor", "ceil", "trunc")]
        return [*rounded, bits, b.bitcast(bits, dtype), b.bitcast(bits ^ 1, dtype)]

    check_on_edges(dtype, build)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "float32"])
def test_moves_and_reductions_under_open_sizes(dtype):
    x = qnn.input("x", ("n", "h", 6, 3), dtype)
    turned, height = b.transpose(x, (0, 3, 1, 2)), x.shape[1]
    results = [
        b.reshape(turned, (x.shape[0] * 3, height, 6)),
        b.reshape(turned, (x.shape[0], 1, 3, height, 6, 1)),
        b.slice(turned, 2, height - 1, (height + 1) // 2, -2),
        b.slice(turned, 3, 1, 0),
        b.pad(turned, [(0, 0), (1, 0), (height % 2, 2), (0, 0)], 7),
        b.concat([turned, b.broadcast(b.slice(turned, 1, 0, 1), turned.shape)], -1),
        b.gather(turned, np.array([[2, 0], [1, 1]]), 1),
        b.iota(2 * height - 1),
        b.reduce("max", turned, [1, 2]),
        b.reduce_window("min", x, (2, 2), (2, 1), (1, 2)),
    ]
    if dtype != "float32":
        results.append(b.reduce("sum", turned, [2], "int64"))
    graph, rng = qnn.Graph([x], results), np.random.default_rng(0)
    feeds = random_feed(graph, rng, n=1, h=4), random_feed(graph, rng, n=3, h=5)
    assert_reproduced(graph, *feeds, forms=["qdq"])


@pytest.mark.parametrize("weights", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("data", ["int8", "uint8", "int16", "uint16"])
def test_integer_products_are_exact(data, weights):
    rng = np.random.default_rng(1)
    x, w = qnn.input("x", (2, 5, 5, 40), data), qnn.input("w", (4, 3, 3, 20), weights)
    fixed = qnn.const(random_feed(qnn.Graph([w], [w]), rng)["w"])
    wide = "int32" if "16" not in data + weights else "int64"
    results = []
    for filters in (w, fixed):
        matrix = b.reshape(filters, (40, 18))
        for zeros in (5, np.arange(4)):
            options = {"padding": (1, 0, 2, 1), "groups": 2, "dtype": wide}
            results.append(b.conv(x, filters, 3, zeros, **options))
        results += [b.matmul(x, matrix, 3, zeros, dtype=wide) for zeros in (5, np.arange(18))]
    graph = qnn.Graph([x, w], results)
    assert_reproduced(graph, random_feed(graph, rng), forms=["qdq"])


def test_a_wide_product_of_transposed_data():
    x = qnn.input("x", (1, 6, 5), "float32")
    q = qnn.op.quantize(x, qnn.QType("int16", 2.0**-12), rounding=qnn.Rounding.FLOAT32_EVEN)
    weights = qnn.const(np.arange(20).reshape(5, 4), "int16")
    graph = qnn.Graph([x], [b.matmul(b.transpose(q, (1, 0, 2)), weights, dtype="int64")])
    assert_reproduced(graph, random_feed(graph, np.random.default_rng(0)))


@pytest.mark.parametrize("reverse", [False, True])
def test_loops(reverse):
    x, start = qnn.input("x", ("t", 3), "int32"), qnn.input("start", (3,), "int32")

    def step(carries, entries, invariants):
        return [carries[0] * invariants[0] + sum(entries)], [carries[0]]

    stepped = b.scan(step, [start], [x], [start], reverse=reverse)
    counted = b.scan(step, [start], [], [start], length=x.shape[0] + 1)
    graph = qnn.Graph([x, start], [*stepped[0], *stepped[1], *counted[0], *counted[1]])
    assert_reproduced(graph, random_feed(graph, np.random.default_rng(2), t=4), forms=["qdq"])

"""The blocked product and gather: near the real result, and with the same bits everywhere."""

import numpy as np
import pytest

import qnn
from qnn.codegen.generate import plan
from qnn.codegen.target.host import resolve
from qnn.op import nn
from qnn.op.quantized.layers.blocked import look_up, product
from qnn.op.support.blocks import LazyBlocks
from qnn.testing import assert_native_equals_interpreter
from tests.support.blocked import ENCODINGS, FLOATS, random_blocks, real_weights, weight_bytes
from tests.support.c_programs import PLATFORMS

#: One of each kind of dot step.
TWINS = ("avx512vnni", "neondot", "neon")


def rows_of(rng, count, columns):
    x = rng.normal(size=(count, columns)).astype(np.float32)
    # With the first and the last filter, these give the greatest sums.
    x[0], x[-1, :32] = 3, -3
    x[-1, 32:64] = 0
    return x


def graph_of(w, x_block, *counts):
    inputs = [qnn.input(f"x{n}", (n, w.shape[1]), "float32") for n in counts]
    return qnn.Graph(inputs, [product(x, w, x_block) for x in inputs])


def assert_same_bits(graph, *inputs, targets=None):
    assert_native_equals_interpreter(graph, *inputs, targets=targets, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [*ENCODINGS, *FLOATS])
def test_products_and_rows_are_the_real_ones(kind):
    rng = np.random.default_rng(1)
    w, x = random_blocks(rng, kind, 21, 512), rows_of(rng, 3, 512)
    real = real_weights(w)
    bound = np.abs(x) @ np.abs(real).T
    assert (abs(qnn.interpret(graph_of(w, None, 3), x) - x @ real.T) <= 1e-5 * bound).all()
    indices = qnn.input("indices", (3,), "int64")
    rows = qnn.interpret(qnn.Graph([indices], [look_up(w, indices)]), np.array([20, 0, 7]))
    np.testing.assert_allclose(rows, real[[20, 0, 7]], rtol=0, atol=1e-6 * abs(real).max())
    if kind not in FLOATS:
        blocks = x.astype("f8").reshape(3, -1, 32)
        step = np.maximum(abs(blocks).max(-1, keepdims=True), 1e-30) / 127
        rounded = (np.rint(blocks / step) * step).reshape(x.shape)
        assert (abs(qnn.interpret(graph_of(w, 32, 3), x) - rounded @ real.T) <= 1e-5 * bound).all()


@pytest.mark.parametrize("kind", [*ENCODINGS, *FLOATS])
def test_every_target_gives_the_same_bits(kind):
    rng = np.random.default_rng(2)
    w, x = random_blocks(rng, kind, 43, 512), rows_of(rng, 6, 512)
    few, many = (qnn.input(f"x{n}", (n, 512), "float32") for n in (2, 6))
    indices, x_block = qnn.input("indices", (4,), "int32"), None if kind in FLOATS else 32
    outputs = [product(few, w, x_block), product(many, w, x_block), look_up(w, indices)]
    targets = qnn.targets()
    if kind in ("q4_0", "q8_0", "q5_k", "q6_k"):
        targets += [resolve(name).twin() for name in TWINS]
    graph = qnn.Graph([few, many, indices], outputs)
    assert_same_bits(graph, x[[0, -1]], x, np.int32([0, 42, 39, 17]), targets=targets)


@pytest.mark.parametrize(
    "kind, x_block, filters, columns",
    [
        ("zero points", 16, 3, 40),
        ("zero points", None, 17, 100),
        ("long blocks", 64, 9, 256),
        ("long blocks", 16, 8, 128),
        ("q8_0", None, 1, 7),
        ("q5_k", None, 8, 256),
        ("float16", None, 5, 33),
    ],
)
def test_ragged_sizes_and_other_blocks_of_x(kind, x_block, filters, columns):
    rng = np.random.default_rng(3)
    w, x = random_blocks(rng, kind, filters, columns), rows_of(rng, 5, columns)
    assert_same_bits(graph_of(w, x_block, 1, 5), x[:1], x)


def test_the_bits_do_not_depend_on_rows_or_threads():
    rng = np.random.default_rng(4)
    w, x = random_blocks(rng, "q4_0", 100, 256), rows_of(rng, 139, 256)
    rows = qnn.input("x", ("rows", 256), "float32")
    graph = qnn.Graph([rows], [product(rows, w, 32)])
    expected = qnn.interpret(graph, x)
    for threads in (1, 2):
        model = qnn.compile(graph, threads=threads)
        for count in (1, 3, 7, 139):
            np.testing.assert_array_equal(model(x[:count]), expected[:count])


def test_a_block_that_is_not_finite_spoils_only_its_row():
    rng = np.random.default_rng(5)
    w, x = random_blocks(rng, "q4_1", 8, 64), rows_of(rng, 5, 64)
    x[1, 3], x[2, 40], x[3] = np.inf, np.nan, 1e-38
    graph = graph_of(w, 32, 5)
    assert np.isnan(qnn.interpret(graph, x)).all(1).tolist() == [False, True, True, False, False]
    assert_same_bits(graph, x)


def test_views_and_epilogues_fuse():
    rng = np.random.default_rng(6)
    gate, up = (random_blocks(rng, "q4_0", 24, 64) for _ in range(2))
    x = qnn.input("x", (64, 5, 2), "float32")
    rows, bias = qnn.op.transpose(x, (2, 1, 0)), rng.normal(size=24).astype(np.float32)
    y = nn.Silu()(product(rows, gate, None) + bias) * product(rows, up, 32)
    graph = qnn.Graph([x], [qnn.op.transpose(y, (1, 0, 2))])
    assert_same_bits(graph, rng.normal(size=x.shape).astype(np.float32))
    kinds = [call.plan.algorithm.split()[0] for call in plan(graph, resolve("native")).calls]
    assert "map" not in kinds and kinds.count("blocked") == 2


def test_tied_weights_are_packed_once_and_read_in_slabs():
    whole, asked = random_blocks(np.random.default_rng(7), "q4_0", 4096, 256), []
    w = LazyBlocks(whole.shape, "tied", lambda rows: asked.append(len(rows)) or whole.rows(rows))
    tokens = qnn.input("tokens", (2,), "int32")
    graph = qnn.Graph([tokens], [product(look_up(w, tokens), w, 32)])
    assert weight_bytes(graph) == 4096 * 256 // 32 * 18 and asked == [1]
    model = qnn.compile(graph)
    model(np.int32([5, 4095]))
    assert max(asked) < 4096 and sum(asked) <= 4097
    with pytest.raises(qnn.QnnError, match="out of range for 4096"):
        model(np.int32([5, 4096]))


@pytest.mark.parametrize(
    "name", ["host", "neon", "neondot", "armv7-neon", "rvv", "simd128", "cortex-m4f"]
)
def test_a_built_object_gives_the_same_bits(name, tmp_path):
    platform, rng = PLATFORMS[name], np.random.default_rng(8)
    if missing := platform.missing():
        pytest.skip(missing)
    x, indices = qnn.input("x", (4, 256), "float32"), qnn.input("indices", (1,), "int32")
    q4, q5, q8, half = (
        random_blocks(rng, kind, 9, 256) for kind in ("q4_0", "q5_k", "q8_0", "float16")
    )
    row = look_up(q4, indices)
    outputs = [
        product(x, q4, 32),
        product(row, q5, 32),
        product(row, q8, 32),
        product(row, half, None),
    ]
    graph, inputs = qnn.Graph([x, indices], outputs), [rows_of(rng, 4, 256), np.int32([7])]
    built = qnn.build(graph, tmp_path, target=platform.target, triple=platform.triple)
    expected = qnn.interpret(graph, *inputs)
    found = platform.outputs(platform.link(built), inputs, expected)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]

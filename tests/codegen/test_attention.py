"""The attention kernel against plain NumPy in float64, and float16 as storage."""

import numpy as np
import pytest

import qnn
from qnn.codegen.generate import make_legal, plan
from qnn.op import nn
from qnn.op.builder import Builder
from tests.support.native import TARGETS, Case, every_family, run

b = Builder()


def attend(q, k, v, change=lambda scores: scores):
    k, v = (np.float64(x).repeat(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = change(q @ k.swapaxes(-1, -2))
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def heads(case, count, groups, queries, keys, depth, width, dtype="float32"):
    q = case.input((2, count, queries, depth), "float32")
    return q, *(case.input((2, groups, keys, size), dtype) for size in (depth, width))


def assert_close(case, outputs, target, expected):
    graph = qnn.Graph(case.values, outputs)
    names = [call.plan.algorithm for call in plan(graph, TARGETS["avx2"]).calls]
    assert sum(name.startswith("attention") for name in names) == len(outputs)
    interpreted = qnn.interpret(graph, *case.arrays)
    for found in (
        run(graph, case.arrays, target),
        interpreted if len(outputs) > 1 else [interpreted],
    ):
        for ours, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, wanted, 1e-5, 5e-6)


@every_family
def test_shapes_around_every_tile(target):
    case, outputs, expected = Case(), [], []
    for shape in [
        (1, 1, 1, 1, 1, 1),
        (6, 2, 1, 129, 64, 64, "float16"),
        (2, 1, 2, 47, 7, 70),
        (3, 3, 5, 128, 6, 19, "float16"),
        (2, 1, 127, 273, 16, 33),
    ]:
        outputs.append(nn.Attention(0.3)(*heads(case, *shape)))
        expected.append(attend(*case.arrays[-3:], lambda scores: scores * 0.3))
    assert_close(case, outputs, target, expected)


@pytest.mark.parametrize("target", ["avx2", "generic"])
def test_masks(target):
    case = Case()
    operands = heads(case, 4, 2, 9, 150, 8, 8)
    keep, bias = case.random((2, 1, 9, 150), "bool"), case.random((4, 1, 150), "float32")
    lengths = case.random((2, 4, 9, 1), "int16", -20, 170)
    keep[0, 0, 3] = False
    seen = np.arange(150) < lengths
    keeps, adds, limits = map(case.given, (keep, bias, lengths))
    outputs = [
        nn.Attention()(*operands, keeps, adds),
        nn.Attention(fill=-3.0, softcap=2.0)(*operands, keeps, adds),
        nn.Attention(guard="masked", softcap=50.0)(*operands, limits, keeps),
    ]
    changes = [
        lambda x: np.where(keep, x + bias, -np.inf),
        lambda x: np.where(keep, 2 * np.tanh(x / 2) + bias, -3),
        lambda x: np.where(keep & seen, 50 * np.tanh(x / 50), -np.inf),
    ]
    expected = [attend(*case.arrays[:3], change) for change in changes]
    assert np.isnan(expected[0]).any()
    assert_close(case, outputs, target, [*expected[:2], np.nan_to_num(expected[2])])


def test_only_the_nan_guard_hides_a_nan():
    case = Case()
    operands = heads(case, 1, 1, 6, 20, 4, 4)
    case.arrays[0][0, 0, 2, 1] = np.nan
    outputs = [nn.Attention(guard=guard)(*operands) for guard in ("masked", "nan")]
    wanted = attend(*case.arrays)
    assert_close(case, outputs, "avx2", [wanted, np.nan_to_num(wanted)])


def test_a_float16_cache_gives_the_same_bits_in_any_chunks_on_any_target():
    random = Case().random
    q, k, v = random((6, 140, 24), "f4"), random((2, 300, 24), "f2"), random((2, 300, 24), "f2")
    k[:, 140:], v[:, 140:] = np.nan, np.inf
    lengths = np.arange(1, 141, dtype=np.int32)[:, None]
    chunks = [slice(0, 140), slice(0, 1), slice(125, 132), slice(129, 130), slice(16, 17)]
    case, results = Case(), []
    cache = case.given(k), case.given(v)
    outputs = [
        nn.Attention(0.5)(case.given(q[:, each]), *cache, case.given(lengths[each]))
        for each in chunks
    ]
    for target in ("avx2", "avx512", "neon", "generic"):
        results.append(run(qnn.Graph(case.values, outputs), case.arrays, target))
        for each, found in zip(chunks, results[-1], strict=True):
            assert found.tobytes() == results[0][0][:, each].tobytes(), (target, each)
    causal = np.where(np.arange(140) < lengths, 0, -np.inf)
    wanted = attend(q, k[:, :140], v[:, :140], lambda scores: scores / 2 + causal)
    np.testing.assert_allclose(results[0][0], wanted, 1e-5, 2e-6)
    interpreted = qnn.interpret(qnn.Graph(case.values, outputs[:1]), *case.arrays)
    np.testing.assert_allclose(interpreted, wanted, 1e-5, 2e-6)


@pytest.mark.parametrize("threads", [1, 2])
def test_open_lengths(threads):
    q = qnn.input("q", ("batch", 4, "queries", 8), "float32")
    k, v = (qnn.input(name, ("batch", 2, "keys", 8), "float32") for name in "kv")
    model = qnn.compile(qnn.Graph([q, k, v], [nn.Attention()(q, k, v)]), threads=threads)
    for batch, queries, keys in [(1, 1, 1), (2, 1, 300), (1, 250, 17), (3, 2, 128), (1, 0, 3)]:
        shapes = [(batch, 4, queries, 8), *[(batch, 2, keys, 8)] * 2]
        arrays = [Case(seed).random(shape, "float32") for seed, shape in enumerate(shapes)]
        np.testing.assert_allclose(model(*arrays), attend(*arrays), 1e-5, 5e-6)
    assert not model(np.ones((1, 4, 2, 8), "f4"), *np.ones((2, 1, 2, 0, 8), "f4")).any()


def spelled_out(q, k, v, mask):
    """As PyTorch exports it."""
    half = qnn.const(0.5, "float32")
    scores = nn.MatMul()(nn.Mul()(q, half), nn.Mul()(b.transpose(k, (0, 1, 3, 2)), half))
    weights = nn.Softmax()(nn.Add()(scores, mask))
    return nn.MatMul()(b.select(b.ne(weights, weights), 0, weights), v)


def test_memory_is_in_proportion_to_the_length():
    q, k, v = (qnn.input(name, (1, 2, 4096, 16), "float32") for name in "qkv")
    real = qnn.input("real", (1, 1, 1, 4096), "bool")
    mask = b.select(b.broadcast(real, (1, 1, 4096, 4096)), qnn.const(0, "float32"), -1e30)
    graph = qnn.Graph([q, k, v, real], [spelled_out(q, k, v, mask)])
    assert plan(graph, TARGETS["avx2"]).tensor_bytes < 5 * 4096


@pytest.mark.parametrize(("shape", "heads_left"), [((2, 5, 2, 1, 4), 2), ((2, 5, 1, 2, 4), 6)])
def test_heads_that_repeat_in_runs_are_shared(shape, heads_left):
    case, whole = Case(), [3 if size == 1 else size for size in shape]
    q = case.input((2, 6, 7, 4), "float32")
    k, v = (
        b.transpose(
            b.reshape(b.broadcast(case.input(shape, "f4"), whole), (2, 5, 6, 4)), (0, 2, 1, 3)
        )
        for _ in "kv"
    )
    output = spelled_out(q, k, v, qnn.const(0, "float32"))
    legal = make_legal(qnn.Graph(case.values, [output]), TARGETS["avx2"])
    assert legal.nodes[-1].inputs[1].shape[1] == heads_left
    repeated = (
        np.broadcast_to(x, whole).reshape(2, 5, 6, 4).swapaxes(1, 2) for x in case.arrays[1:]
    )
    assert_close(case, [output], "avx2", [attend(case.arrays[0], *repeated, lambda x: x / 4)])


def test_a_constant_causal_mask_becomes_lengths():
    case = Case()
    mask = np.triu(np.full((20, 20), -np.inf, np.float32), 1)
    output = spelled_out(*heads(case, 2, 2, 20, 20, 4, 4), qnn.const(mask))
    (node,) = make_legal(qnn.Graph(case.values, [output]), TARGETS["avx2"]).nodes
    assert node.inputs[3].data.ravel().tolist() == list(range(1, 21))
    assert_close(case, [output], "avx2", [attend(*case.arrays, lambda x: x / 4 + mask)])


@every_family
def test_float16_casts(target):
    case, halves = Case(), np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = np.float32(halves)
        ties = (wide[:-1] + wide[1:]) / 2
        singles = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)])
        singles = np.float32([*singles, 65519.99, 65520, -1e30, 1e-30])
        expected = [wide, np.float16(singles)]
    outputs = [b.cast(case.given(halves), "float32"), b.cast(case.given(singles), "float16")]
    case.check(outputs, target, expected)


def test_float16_is_only_stored(tmp_path):
    case = Case()
    x, keep = case.input((3, 5), "float16"), case.input((5,), "bool")
    padded = b.pad(b.select(keep, x, 1.5), [(1, 0), (0, 2)], -2)
    outputs = [b.transpose(padded, (1, 0)), b.gather(x, case.input((9,), "int32", 0, 4), 1)]
    case.check(outputs, "avx2")
    qnn.save(qnn.Graph(case.values, outputs), tmp_path / "halves.qnn")
    assert qnn.load(tmp_path / "halves.qnn").outputs[0].dtype == np.float16
    for compute in (b.abs, lambda x: b.cast(x, "int8"), lambda x: b.reduce("sum", x, [0])):
        with pytest.raises(qnn.GraphError, match="float32"):
            compute(x)

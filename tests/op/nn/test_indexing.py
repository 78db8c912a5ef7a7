"""Ops that take indices or choose elements: reference, interpreter, native code and files agree."""

import numpy as np
import pytest

import qnn
from qnn.op import nn
from tests.support.op_files import assert_agrees_everywhere

rng = np.random.default_rng(3)


def reals(*shape):
    return rng.normal(size=shape).astype(np.float32)


def below(limit, *shape, low=0):
    return rng.integers(low, limit, shape)


KINDS = ("none", "sum", "prod", "max", "min")
CASES = [
    (nn.GatherND(from_back=True), [reals(4, 5, 3), below(4, 2, 3, 2, low=-4)]),
    (nn.GatherND(batch_dims=1), [reals(2, 5, 3), below(5, 2, 4, 1)]),
    (nn.GatherElements(1, from_back=True), [reals(4, 5, 3), below(5, 3, 7, 3, low=-5)]),
    *((nn.ScatterND(kind), [reals(4, 3, 5), below(3, 9, 2), reals(9, 5)]) for kind in KINDS),
    (nn.ScatterND("sum"), [reals(6) > 0, below(6, 9, 1), reals(9) > 0]),
    (nn.ScatterElements(-1, from_back=True), [reals(3, 4), below(4, 2, 6, low=-4), reals(2, 6)]),
    (nn.ScatterElements(0, "sum"), [below(9, 3, 4), below(3, 5, 4), below(9, 5, 4)]),
    (nn.UpdateCache(2), [reals(2, 3, 6, 4), reals(2, 3, 2, 4), np.array([4, 1])]),
    (nn.UpdateCache(1, circular=True), [reals(2, 5, 3), reals(2, 3, 3), np.array([4, 11])]),
    (nn.UpdateCache(0), [reals(6, 4), reals(2, 4), np.array(3)]),
    (nn.OneHot(4, 1, from_back=True), [below(6, 3, 5, low=-6), reals(), reals()]),
    (nn.ReverseSequence(2, 0), [reals(3, 2, 5, 2), np.array([5, 0, 3])]),
    (nn.Tile((2, 1, 3)), [reals(2, 3, 4)]),
    (nn.DepthToSpace(2, channel_last=False), [reals(2, 3, 2, 12)]),
    (nn.SpaceToDepth(2), [reals(2, 4, 6, 3)]),
    (nn.Cumulative(1, exclusive=True, reverse=True), [below(99, 3, 70, 2)]),
    (nn.Cumulative(0), [below(99, 300)]),
    (nn.Cumulative(-1, "prod"), [reals(3, 5)]),
    (nn.TopK(3), [reals(2, 3, 20)]),
    (nn.TopK(150, largest=False), [below(40, 3, 150, low=-40) << 30]),
    (nn.TopK(60), [below(9, 2, 333).astype(np.uint8)]),
    (nn.Dft(6, inverse=True, onesided=True), [reals(2, 4, 2)]),
    (nn.Dft(8, onesided=True), [reals(2, 5, 1)]),
    (nn.Stft(8, 3), [reals(2, 30, 1), reals(8)]),
    (
        nn.Conv3d((2, 1, 2), (1, 0, 1, 2, 1, 0), (2, 1, 1), 2),
        [reals(2, 5, 4, 5, 4), reals(6, 2, 3, 2, 2), reals(6)],
    ),
    (
        nn.Conv3dTranspose((2, 1, 2), (1, 0, 1, -1, 1, 0), (3, 1, 1), 2),
        [reals(2, 3, 4, 3, 4), reals(6, 2, 3, 2, 2), reals(6)],
    ),
]


@pytest.mark.parametrize(("op", "arrays"), CASES, ids=[op.name for op, _ in CASES])
def test_an_op_agrees_with_its_reference_everywhere(op, arrays, tmp_path):
    assert_agrees_everywhere(op, arrays, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint32", "int64"])
@pytest.mark.parametrize("size", [1, 16, 32, 33, 64, 65, 100, 515])
def test_a_full_top_k_is_a_stable_sort(dtype, size):
    data = rng.integers(0, 256, (2, size * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    data[1] = rng.choice(data[1, :5], size)
    x = qnn.input("x", data.shape, dtype)
    for largest in (False, True):
        op = nn.TopK(size, largest)
        _, indices = qnn.interpret(qnn.Graph([x], op.apply(x)), data)
        np.testing.assert_array_equal(indices, op.reference(data)[1])


@pytest.mark.parametrize(("size", "k"), [(300, 17), (1001, 20), (9001, 33), (5000, 0)])
def test_a_few_of_a_long_row_are_found_among_ties(size, k):
    data, x = below(size // 9, 3, size).astype(np.int32), qnn.input("x", (3, "n"), "int32")
    graph = qnn.Graph([x], nn.TopK(k).apply(x))
    np.testing.assert_array_equal(qnn.interpret(graph, data)[1], nn.TopK(k).reference(data)[1])


@pytest.mark.parametrize("length", [6, 40])
def test_top_k_ranks_nan_first_and_both_zeros_alike(length):
    data = np.pad(np.float32([1, np.nan, -0.0, 3, 0, 2]), (0, length - 6), constant_values=-1)
    x = qnn.input("x", data.shape, "float32")
    values, indices = qnn.compile(qnn.Graph([x], nn.TopK(6).apply(x)))(data)
    assert indices.tolist() == [1, 3, 5, 0, 2, 4]
    np.testing.assert_array_equal(values, [np.nan, 3, 2, 1, 0, 0])


@pytest.mark.parametrize("op", [nn.GatherND(), nn.ScatterND()], ids=lambda op: op.name)
def test_each_coordinate_is_checked_against_its_own_axis(op):
    x, at = qnn.input("x", (4, 3), "float32"), qnn.input("at", (1, 2), "int64")
    updates = [qnn.const(reals(1))] if isinstance(op, nn.ScatterND) else []
    model = qnn.compile(qnn.Graph([x, at], [op(x, at, *updates)]))
    with pytest.raises(qnn.InputError, match="out of range"):
        model(reals(4, 3), np.array([[0, 3]]))

"""Operators whose sizes depend on data, against ONNX Runtime."""

import numpy as np
import pytest

import qnn
from tests.support.onnx.text import assert_agrees, load, model, normal

rng = np.random.default_rng(11)


def ints(*numbers):
    return np.array(numbers, np.int64)


def boxes(*shape):
    return rng.random((*shape, 4), np.float32)


X, IMAGE = "float[n, 6] x", "float[2, 3, 9, 11] x"
DETECTIONS = "float[b, n, 4] boxes, float[b, 3, n] scores"
REGIONS = np.float32([[1, 0.5, 9.3, 7], [-6, 2, 30, 25], [4, 4, 4.2, 4.1], [0, 0, 21, 17]])
#: The inputs, the body, the outputs and some calls.
CASES = {
    "NonZero": (
        "float[n, 3, 2] x",
        "r = Relu(x) y = NonZero(r)",
        "y",
        [[(4, 3, 2)], [(0, 3, 2)], [np.zeros((2, 3, 2), np.float32)], [(50, 3, 2)]],
    ),
    "Compress": (
        f"{X}, bool[m] c",
        "y = Compress<axis=0>(x, c) z = Compress(x, c)",
        "y, z",
        [[(5, 6), np.array([True, False, True])], [(2, 6), np.zeros(2, bool)]],
    ),
    "Unique": (
        X,
        "r = Round(x) y, i, j, k = Unique(r) s = Sign(x) z, p, q, t = Unique<axis=0, sorted=0>(s)",
        "y, i, j, k, z, p, q, t",
        [[(1, 6)], [(40, 6)]],
    ),
    "Range": (
        "int64 a, int64 b, int64 c",
        "y = Range(a, b, c) f = Cast<to=1>(a) g = Cast<to=1>(b) z = Range(f, g, half)",
        "y, z",
        [[np.array(n) for n in call] for call in ((1, 9, 3), (7, -4, -2), (3, 3, 1))],
    ),
    "Slice": (
        f"{X}, int64[2] s, int64[2] e, int64[2] t",
        "y = Slice(x, s, e, both, t) z = Slice(x, zeros, e)",
        "y, z",
        [
            [(5, 6), ints(1, -2), ints(2**63 - 1, -(2**63)), ints(2, -1)],
            [(5, 6), ints(-9, 9), ints(-1, 1), ints(1, -3)],
            [(3, 6), ints(2, -9), ints(1, -9), ints(1, -1)],
        ],
    ),
    "Reshape": (
        f"{X}, int64[3] s, int64[1] r",
        "y = Reshape(x, s) t = Concat<axis=0>(r, two) z = Reshape(x, t)",
        "y, z",
        [[(4, 6), ints(0, -1, 2), ints(12)], [(2, 6), ints(3, 4, 1), ints(-1)]],
    ),
    "Expand, Tile and ConstantOfShape": (
        f"{X}, int64[1] s",
        "t = Concat<axis=0>(s, ones) y = Expand(x, t) u = Concat<axis=0>(two, s) z = Tile(x, u) "
        "w = ConstantOfShape(u)",
        "y, z, w",
        [[(2, 6), ints(3)], [(1, 6), ints(0)]],
    ),
    "Pad": (
        f"{X}, int64[4] p",
        'y = Pad(x, p) z = Pad<mode="edge">(x, p)',
        "y, z",
        [[(3, 6), ints(1, -2, 0, 3)], [(2, 6), ints(0, 0, 0, 0)]],
    ),
    "TopK and Split": (
        f"{X}, int64[1] k, int64[2] s",
        "y, i = TopK<axis=0>(x, k) z, w = Split<axis=1>(x, s)",
        "y, i, z, w",
        [[(70, 6), ints(33), ints(2, 4)], [(3, 6), ints(0), ints(6, 0)]],
    ),
    "NonMaxSuppression": (
        f"{DETECTIONS}, int64[1] most, float[1] least",
        "y = NonMaxSuppression(boxes, scores, most, third, least) "
        "z = NonMaxSuppression<center_point_box=1>(boxes, scores, two, third)",
        "y, z",
        [
            [boxes(2, 60), (2, 3, 60), ints(most), np.float32([least])]
            for most, least in ((4, 0), (2**63 - 1, 1), (5, 9), (0, 0))
        ],
    ),
    "RoiAlign": (
        f"{IMAGE}, float[r, 4] at, int64[r] i",
        "y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, at, i) "
        'z = RoiAlign<mode="max", sampling_ratio=2, output_width=4, '
        'coordinate_transformation_mode="output_half_pixel">(x, at, i)',
        "y, z",
        [[(2, 3, 9, 11), REGIONS, ints(1, 0, 0, 1)], [(2, 3, 9, 11), REGIONS[:0], ints()]],
    ),
}
CONSTANTS = {
    "half": 0.5,
    "third": [0.3],
    "both": [0, 1],
    "zeros": [0, 0],
    "ones": [1, 1],
    "two": [2],
}


def case(name):
    inputs, body, outputs, calls = CASES[name]
    return model(inputs, body, outputs, **CONSTANTS), calls


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_onnx_runtime(name, compiled):
    source, calls = case(name)
    assert_agrees(source, *calls, compiled=compiled)


@pytest.mark.parametrize(
    ("name", "call", "complaint"),
    [
        ("Range", [np.array(1), np.array(5), np.array(0)], "a step is 0"),
        ("Reshape", [normal(4, 6), ints(4, 3, 2), ints(5)], "does not hold the elements"),
        ("Reshape", [normal(4, 6), ints(5, 3, 2), ints(12)], "24 elements"),
        ("Reshape", [normal(4, 6), ints(-2, 3, 2), ints(12)], "a size is"),
        ("TopK and Split", [normal(4, 6), ints(5), ints(3, 3)], "a size is"),
    ],
)
def test_an_operand_that_does_not_fit_is_refused(name, call, complaint):
    graph = load(case(name)[0])
    with pytest.raises(qnn.InputError, match=complaint):
        qnn.interpret(graph, *call)
    with pytest.raises(qnn.InputError):
        qnn.compile(graph)(*call)

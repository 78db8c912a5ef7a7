"""Moving operators between a QDQ op and its pairs. Only across some does ONNX Runtime fuse it."""

import numpy as np
import pytest

import qnn
from tests.frontend.onnx.quantized.test_qdq_patterns import Pairs
from tests.support.onnx.quantized import assert_same, interpret, run_ort

ints = np.array
MOVES = {
    "identity": lambda n, x: n("Identity", x),
    "dropout": lambda n, x: n("Dropout", x),
    "cast": lambda n, x: n("Cast", x, to=1),
    "reshape": lambda n, x: n("Reshape", x, ints([2, 4, 4, 16])),
    "transpose": lambda n, x: n("Transpose", x, perm=[0, 1, 3, 2]),
    "unsqueeze, squeeze": lambda n, x: n("Squeeze", n("Unsqueeze", x, ints([1])), ints([1])),
    "slice": lambda n, x: n("Slice", x, ints([1]), ints([7]), ints([2])),
    "max pool": lambda n, x: n("MaxPool", x, kernel_shape=[2, 2]),
    "flatten, reshape": lambda n, x: n("Reshape", n("Flatten", x), ints([2, 4, 4, 16])),
    "split": lambda n, x: n("Split", x, outputs=2, num_outputs=2, axis=2)[0],
    "gather": lambda n, x: n("Gather", x, ints([1, 0, 3]), axis=2),
    "expand": lambda n, x: n("Expand", n("Slice", x, ints([0]), ints([1])), ints([3, 1, 1, 1])),
    "idle expand": lambda n, x: n("Expand", x, ints([1, 1, 1, 1])),
    "tile": lambda n, x: n("Tile", x, ints([1, 1, 2, 1])),
    "idle tile": lambda n, x: n("Tile", x, ints([1, 1, 1, 1])),
    "pad": lambda n, x: n("Pad", x, ints([0, 0, 1, 1] * 2)),
    "pad of two sides": lambda n, x: n("Pad", x, ints([0, 0, 1, 1, 0, 0, 0, 0])),
    "pad of the batch": lambda n, x: n("Pad", x, ints([1, 0, 1, 1] * 2)),
    "crop": lambda n, x: n("Pad", x, ints([0, 0, -1, 0] * 2)),
    "reflect": lambda n, x: n("Pad", x, ints([0, 0, 1, 1] * 2), mode="reflect"),
    "resize": lambda n, x: n("Resize", x, "", np.float32([1, 1, 2, 2])),
    "blocks": lambda n, x: n("DepthToSpace", n("SpaceToDepth", x, blocksize=2), blocksize=2),
    "concat": lambda n, x: n("Concat", x, x, axis=2),
    "concat of one": lambda n, x: n("Concat", x, axis=1),
    "idle clip, reshape": lambda n, x: MOVES["reshape"](n, n("Clip", x, -90.0, 90.0)),
    "reshape, idle clip": lambda n, x: n("Clip", MOVES["reshape"](n, x), -90.0, 90.0),
    "transpose, idle clip": lambda n, x: n("Clip", MOVES["transpose"](n, x), -90.0, 90.0),
    "slice, resize": lambda n, x: MOVES["resize"](n, MOVES["slice"](n, x)),
    "resize, slice": lambda n, x: MOVES["slice"](n, MOVES["resize"](n, x)),
}


def binary(operator, scale):
    def build(n, before, x):
        y = n.q(n.input(n.floats(2, 4, 8, 8) * 2), scale)
        return n(operator, before(x), before(y))

    return build


def conv(n, before, x):
    """Float sums of these numbers are exact, so only a rounded constant can show."""
    weights, bias = (np.round(n.floats(*shape) * 256) / 256 for shape in [(4, 4, 1, 1), (4,)])
    return n("Conv", before(x), weights, bias)


OPS = {
    "add": binary("Add", 2.0**-6),
    "mul": binary("Mul", 0.25),
    "average pool": lambda n, before, x: n(
        "AveragePool", before(x), kernel_shape=[2, 2], pads=[0, 0, 1, 1], count_include_pad=1
    ),
    "float conv": conv,
}


def check(net, *outputs):
    model = net.model(*outputs)
    assert_same(interpret(qnn.load(model.SerializeToString()), net.feed), run_ort(model, net.feed))


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("move", MOVES)
def test_the_result_is_that_of_ort(move, op, side):
    for dtype in (np.uint8, np.int8) if op == "add" else (np.uint8,):
        net = Pairs(dtype)
        x = net.q(net.input(net.floats(2, 4, 8, 8) * 2), 2.0**-5)
        if side == "before":
            y = OPS[op](net, lambda each, net=net: MOVES[move](net, each), x)
        else:
            y = OPS[op](net, lambda each: each, x)
            y = MOVES[move](net, y)
        check(net, net.q(y, 2.0**-5))


@pytest.mark.parametrize("shared", ["source", "moved"])
def test_a_copied_pair_has_its_own_sign(shared):
    net = Pairs(np.int8)
    x, y = (net.q(net.input(net.floats(2, 4, 8, 8)), scale) for scale in (0.02, 0.01))
    moved = [MOVES["reshape"](net, each) for each in (x, y)]
    check(net, net.q(net("Add", *moved)), net("Neg", x if shared == "source" else moved[0]))


@pytest.mark.parametrize("move", ["identity", "reshape", "transpose", "slice"])
def test_a_moved_constant(move):
    net = Pairs(np.uint8)
    x = MOVES[move](net, net.q(net.input(net.floats(2, 4, 8, 8))))
    stored = net.rng.integers(0, 256, (2, 4, 8, 8), np.uint8)
    y = MOVES[move](net, net("DequantizeLinear", stored, 0.01, np.uint8(127)))
    check(net, net.q(net("Add", x, y)))

"""Properties of 4-bit and 2-bit types and of blocks, against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

import qnn
from qnn.testing import assert_native_equals_interpreter

RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3), "int8": (-128, 127)}
SHAPE = (3, 7, 2)


def draw_type(rng, name, kind):
    """A type, and the scale, zero point and offset of each element. All are exact in float32."""
    axis, block = int(rng.integers(-3, 3)), int(rng.integers(1, 6))
    shape = list(SHAPE if kind in ("block", "offset") else (1, 1, 1))
    shape[axis] = {"tensor": 1, "axis": SHAPE[axis]}.get(kind, -(-SHAPE[axis] // block))
    scales = 2.0 ** rng.integers(-3, 3, shape)
    zeros, offsets = rng.integers(*RANGES[name], shape, endpoint=True), np.zeros(shape)
    if kind in ("tensor", "axis"):
        qtype = qnn.QType(name, scales.ravel(), zeros.ravel(), axis if kind == "axis" else None)
        return qtype, np.broadcast_arrays(scales, zeros, offsets, np.zeros(SHAPE))[:3]
    scales *= rng.choice([1, 1, -1, 0], shape)
    if kind == "offset":
        offsets = rng.integers(-9, 9, shape) / 4
    qtype = qnn.QType(name, scales, zeros, axis, block, offset=offsets if offsets.any() else None)
    owners = np.arange(SHAPE[axis]) // block
    return qtype, [each.take(owners, axis) for each in (scales, zeros, offsets)]


def nearest(reals, parameters, name):
    def one(real, scale, zero, offset):
        steps = (Fraction(real) - Fraction(offset)) / Fraction(scale) if scale else 0
        whole = math.floor(abs(steps) + Fraction(1, 2)) * (1 if steps > 0 else -1)
        return min(max(whole + zero, RANGES[name][0]), RANGES[name][1])

    return np.vectorize(one)(np.float64(reals), *parameters)


@pytest.mark.parametrize("kind", ["tensor", "axis", "block", "offset"])
@pytest.mark.parametrize("name", RANGES)
def test_quantize_dequantize_and_requantize_are_exact(name, kind):
    rng = np.random.default_rng([len(name), len(kind), RANGES[name][1]])
    for trial in range(6):
        other = rng.choice(list(RANGES))
        qtype, (scales, zeros, offsets) = draw_type(rng, name, kind)
        second, parameters = draw_type(rng, other, rng.choice(["tensor", "axis", "offset"]))
        x = qnn.input("x", SHAPE, "float32")
        q = qnn.op.quantize(x, qtype)
        graph = qnn.Graph([x], [q, qnn.op.dequantize(q), qnn.op.requantize(q, second)])
        reals = np.float32(rng.integers(-160, 160, SHAPE) / 16)
        integers, back, again = qnn.interpret(graph, reals)
        assert integers.dtype == qtype.dtype == ("uint8" if name[0] == "u" else "int8")
        np.testing.assert_array_equal(integers, nearest(reals, (scales, zeros, offsets), name))
        np.testing.assert_array_equal(back, (integers - zeros) * scales + offsets)
        np.testing.assert_array_equal(again, nearest(back, parameters, other))
        np.testing.assert_array_equal(qtype.from_real(reals), integers)
        np.testing.assert_array_equal(qtype.to_real(integers), back)
        if trial == 0:
            assert_native_equals_interpreter(graph, reals, targets=["native"], rtol=0, atol=0)


@pytest.mark.parametrize("name", RANGES)
def test_a_type_tells_its_width_and_range(name):
    qtype = qnn.QType(name, 0.5)
    assert (qnn.dtypes.qmin(name), qnn.dtypes.qmax(name)) == RANGES[name]
    assert qtype.bits == int(name[-1]) and repr(qtype).startswith(f"QType({name},")
    assert [each for each in RANGES if qnn.QType(each, 0.5) == qtype] == [name]
    moved = qnn.op.transpose(qnn.input("x", (2, 3), qnn.QType(name, [1, 2], axis=0)), (1, 0))
    assert moved.qtype == qnn.QType(name, [1, 2], axis=1)


NIBBLES = qnn.QType("int4", np.ones((2, 2)), axis=1, block=16)
ROWS = qnn.input("x", (1, 20), "float32")


def nibbles(qtype=NIBBLES):
    return qnn.const(np.zeros((2, 20)), qtype)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: qnn.QType("int4", 1, 8), "int4 takes an integer from -8 to 7"),
        (lambda: qnn.QType("int4", [[1]], block=2), "a block needs an axis"),
        (lambda: qnn.QType("int4", [[1]], axis=1, block=0), "block is 0"),
        (lambda: qnn.QType("int4", [[np.inf]], axis=1, block=2), "a finite float32"),
        (lambda: qnn.QType("int4", [[1, 1]], [0, 0], 1, 2), r"have the shape \(1, 2\)"),
        (lambda: qnn.QType("int4", 1, offset=1), "an offset needs a block"),
        (lambda: qnn.const([4], qnn.QType("uint2", 1)), "holds 4; uint2 takes .* 0 to 3"),
        (lambda: qnn.const(np.int8([-9]), qnn.QType("int4", 1)), "holds -9"),
        (lambda: qnn.const(np.zeros((2, 33)), NIBBLES), r"need \(2, 3\)"),
        (lambda: qnn.input("x", (2,), "int4"), "int4 is not one of"),
        (lambda: qnn.op.transpose(nibbles(), (1, 0)), "prim.transpose: .*takes no blocks"),
        (lambda: qnn.op.relu(nibbles()), "takes no blocks"),
        (lambda: qnn.op.add(x := nibbles(qnn.QType("int4", 1)), x, x.qtype), "8 bits or more"),
        (lambda: qnn.op.blocked_dense(ROWS, nibbles(), x_block=64), "x_block is 64"),
        (lambda: qnn.op.blocked_dense(ROWS, nibbles(qnn.QType("int16", 1))), "8 bits or fewer"),
    ],
)
def test_what_is_refused(build, message):
    with pytest.raises(qnn.GraphError, match=message):
        build()

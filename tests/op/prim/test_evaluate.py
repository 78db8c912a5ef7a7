"""The primitives define what native code must do, so they are held to Python's own numbers."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np
import pytest

import qnn
from qnn.op import prim

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
b = qnn.Builder()


def run(op, *arrays):
    inputs = [qnn.input(f"x{i}", each.shape, each.dtype) for i, each in enumerate(arrays)]
    return qnn.interpret(qnn.Graph(inputs, [op(*inputs)]), *arrays)


def wrap(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % 2**info.bits + info.min


def samples(dtype):
    info, rng = np.iinfo(dtype), random.Random(0)
    near = [0, info.min, info.max, info.bits, 2 ** (info.bits - 2)]
    edges = {wrap(centre + gap, dtype) for centre in near for gap in range(-3, 4)}
    return sorted(edges) + [rng.randint(info.min, info.max) for _ in range(12)]


def half_away(fraction):
    return math.floor(abs(fraction) + Fraction(1, 2)) * (1 if fraction > 0 else -1)


def mulh_round(x, y, bits):
    return min(math.floor(Fraction(x * y, 2 ** (bits - 1)) + Fraction(1, 2)), 2 ** (bits - 1) - 1)


BINARY = {
    prim.Add: lambda x, y, bits: x + y,
    prim.Sub: lambda x, y, bits: x - y,
    prim.Mul: lambda x, y, bits: x * y,
    prim.Div: lambda x, y, bits: math.trunc(Fraction(x, y)) if y else 0,
    prim.Min: lambda x, y, bits: min(x, y),
    prim.Max: lambda x, y, bits: max(x, y),
    prim.And: lambda x, y, bits: x & y,
    prim.Or: lambda x, y, bits: x | y,
    prim.Xor: lambda x, y, bits: x ^ y,
    prim.Shl: lambda x, y, bits: x << (y if 0 <= y < bits else bits),
    prim.Shr: lambda x, y, bits: x >> (y if 0 <= y < bits else bits),
    prim.ShrRound: lambda x, y, bits: half_away(Fraction(x, 2 ** min(max(y, 0), bits - 1))),
    prim.MulhRound: mulh_round,
}
TAKES = {prim.ShrRound: INTEGERS[:4], prim.MulhRound: ["int16", "int32"]}


@pytest.mark.parametrize("op", BINARY, ids=lambda op: op.name)
def test_binary_integer_ops(op):
    for dtype in TAKES.get(op, INTEGERS):
        pairs = list(itertools.product(samples(dtype), repeat=2))
        expected = [wrap(BINARY[op](x, y, np.iinfo(dtype).bits), dtype) for x, y in pairs]
        assert run(op(), *np.array(pairs, dtype).T).tolist() == expected, dtype


@pytest.mark.parametrize("dtype", INTEGERS)
def test_unary_integer_ops(dtype):
    values, bits = samples(dtype), np.iinfo(dtype).bits
    x = np.array(values, dtype)
    assert run(prim.Abs(), x).tolist() == [wrap(abs(v), dtype) for v in values]
    assert run(prim.Clz(), x).tolist() == [bits - (v % 2**bits).bit_length() for v in values]
    assert run(prim.Lut(), x, np.int8([5, 6, 7])).tolist() == [
        5 + min(max(v, 0), 2) for v in values
    ]
    for other in INTEGERS:
        assert run(prim.Cast(other), x).tolist() == [wrap(v, other) for v in values]


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_truncate_and_saturate(source, dtype):
    info = np.iinfo(dtype)
    finite = np.array([0.9, -0.9, -1.5, 1e30, -1e30, *samples(dtype)], source).tolist()
    expected = [min(max(math.trunc(v), info.min), info.max) for v in finite]
    x = np.array([*finite, np.nan, np.inf, -np.inf], source)
    assert run(prim.Cast(dtype), x).tolist() == [*expected, 0, info.max, info.min]


@pytest.mark.parametrize(
    ("mode", "rule"),
    {
        "even": round,
        "away": half_away,
        "floor": math.floor,
        "ceil": math.ceil,
        "trunc": math.trunc,
    }.items(),
)
def test_rounding(mode, rule):
    x = np.float32([0.49999997, 0.5, 1.5, 2.5, 2.7, 8388607.5, 8388609, 1e20])
    x = np.concatenate([x, -x])
    assert run(prim.Round(mode), x).tolist() == [rule(Fraction(v)) for v in x.tolist()]


def test_fma_rounds_once():
    # The product is a tie in float32, and z is too small for a float64 sum to notice.
    x = np.float32([1 + 2**-12] * 2)
    found = run(prim.Fma(), x, x, np.float32([2**-80, -(2**-80)]))
    assert found.tolist() == [1 + 2**-11 + 2**-23, 1 + 2**-11]


def test_nan_passes_through_the_first_operand_only():
    x, y = np.float32([np.nan, 1]), np.float32([1, np.nan])
    for op in (prim.Min(), prim.Max()):
        assert str(run(op, x, y).tolist()) == "[nan, 1.0]"
    holds = [run(prim.Compare(relation), x, y).any() for relation in ("eq", "ne", "lt", "le")]
    assert holds == [False, True, False, False]


def integers(shape, dtype):
    info = np.iinfo(dtype)
    return np.random.default_rng(1).integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_matmul_sums_exactly_and_wraps(dtype):
    x, w, w_zero = integers((3, 40), dtype), integers((40, 2), dtype), integers((2,), dtype)
    exact = (x.astype(object) - 7) @ (w.astype(object) - w_zero.astype(object))
    found = run(prim.MatMul("int32"), x, w, np.array(7, dtype), w_zero)
    assert found.tolist() == wrap(exact, "int32").tolist()


def test_conv_skips_the_padding():
    x, w, w_zero = (
        integers((1, 5, 4, 4), "uint8"),
        integers((6, 2, 3, 2), "int8"),
        np.int8(range(6)),
    )
    op = prim.Conv("int32", strides=(2, 1), padding=(1, 2, 0, 1), dilation=(1, 2), groups=2)
    found = run(op, x, w, np.uint8(9), w_zero)
    assert found.shape == (1, 3, 3, 6)
    for _, row, column, f in np.ndindex(found.shape):
        total = 0
        for i, j, c in np.ndindex(2, 3, 2):
            y, z = 2 * row + i - 1, column + 2 * j - 2
            if 0 <= y < 5 and 0 <= z < 4:
                total += (int(x[0, y, z, f // 3 * 2 + c]) - 9) * (int(w[f, i, j, c]) - f)
        assert found[0, row, column, f] == total


def test_reductions_widen_first():
    x = np.int8([[127, 127, 2], [-128, -128, 3]])
    found = {k: run(prim.Reduce(k, (1,), "int32"), x).tolist() for k in ("sum", "prod", "max")}
    assert found == {"sum": [[256], [-253]], "prod": [[32258], [49152]], "max": [[127], [3]]}
    window = prim.ReduceWindow("sum", "int32", (2, 2))
    assert run(window, x.reshape(1, 2, 3, 1)).ravel().tolist() == [-2, 4]


def test_movement():
    x = np.int8([[0, 1, 2], [3, 4, 5]])
    assert run(prim.Slice((1, 2), (1, 2), (1, -2)), x).tolist() == [[5, 3]]
    assert run(prim.Pad(((0, 0), (1, 0))), x, np.int8(9)).tolist() == [[9, 0, 1, 2], [9, 3, 4, 5]]
    assert run(prim.Gather(1), x, np.int32([2, 0])).tolist() == [[2, 0], [5, 3]]
    for index in (-1, 3):
        with pytest.raises(qnn.InputError, match=f"index {index} is out of range"):
            run(prim.Gather(1), x, np.int32([index]))


def test_movement_follows_a_channel_axis():
    x = qnn.input("x", (2, 3), qnn.QType("int8", [1, 2, 3], axis=1))
    assert b.transpose(x, (1, 0)).qtype.axis == 0
    assert b.reshape(x, (2, 1, 3)).qtype.axis == 2
    with pytest.raises(qnn.GraphError, match="an axis that stays whole"):
        b.reshape(x, (6,))


@pytest.mark.parametrize(("reverse", "expected"), [(False, [1, 12, 123]), (True, [321, 32, 3])])
def test_scan(reverse, expected):
    def digits(x, base):
        def step(carries, entries, invariants):
            total = carries[0] * invariants[0] + entries[0]
            return [total], [total]

        return b.scan(step, [b.const(0, "int32")], [x], [base], reverse=reverse)[1][0]

    assert run(digits, np.int32([1, 2, 3]), np.int32(10)).tolist() == expected

"""Large integers and 16-bit floats, bit for bit against ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort

import qnn
from tests.support.onnx.export import exported
from tests.support.onnx.quantized import run_ort
from tests.support.onnx.text import load, model

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CONSTANTS = {"one": [1], "two": [2], "axis": 1, "pads": [1, 0, 0, 2], "at": [[2, 0, 1, 1]]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def source_of(body, arrays, outputs="y", **constants):
    names = {"float32": "float", "float64": "double"}
    inputs = (
        f"{names.get(x.dtype.name, x.dtype)}{list(x.shape) or ''} {n}" for n, x in arrays.items()
    )
    return model(", ".join(inputs), body, outputs, opset=18, **constants)


def assert_exact(body, compiled=True, constants=CONSTANTS, **arrays):
    source = source_of(body, arrays, **constants)
    (expected,), graph = run_ort(source, arrays), load(source)
    np.testing.assert_array_equal(qnn.interpret(graph, *arrays.values()), expected, strict=True)
    if compiled:
        got = qnn.compile(graph, threads=1)(*arrays.values())
        np.testing.assert_array_equal(got, expected, strict=True)
    return graph, expected


BINARY = "Add Sub Mul Div Mod Mod<fmod=1> Min Max Equal Less GreaterOrEqual BitwiseXor PRelu"


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {name}(x, z)" for name in BINARY.split()),
        *(f"y = {name}(x)" for name in ("Abs", "Neg", "Sign", "Relu", "BitwiseNot", "Trilu")),
        *(f"y = {name}(x)" for name in ("ArgMax", "ArgMin", "ReduceMax", "ReduceMin")),
        *(f"y = Cast<to={code}>(x)" for code in (1, 2, 6, 9, 11, 13)),
        "y = Clip(x, c)",
        "y = Pad(x, pads, c)",
        "y = CumSum(x, axis)",
        "y, i = TopK(x, two)",
        "y = MatMul(x, z)",
        'y = Einsum<equation="ij,kj->ik">(x, z)',
        'y = ScatterElements<reduction="add">(x, at, row)',
        "s = Div(x, c) y = Shrink<lambd=1.5, bias=0.5>(s)",
    ],
)
def test_an_operator_on_the_whole_range_of_each_integer_type(body, rng):
    ran = 0
    for dtype in INTEGERS:
        limits = np.iinfo(dtype)
        x, z = rng.integers(limits.min + 1, limits.max, (2, 4, 4), dtype)
        z = z >> rng.integers(0, limits.bits - 1, z.shape).astype(dtype) | 1
        constants = {**CONSTANTS, "c": np.array(limits.max // 3, dtype), "row": z[:1]}
        try:
            assert_exact(body, False, constants, x=x, z=z)
        except (ort.NotImplemented, ort.InvalidGraph):
            continue
        ran += 1
    assert ran >= 2


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    "kind", ["Sum", "Mean", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
)
def test_integer_reductions_truncate_and_saturate(kind, dtype, rng):
    big = 2 ** (np.iinfo(dtype).bits - 2)
    rows = [[big] * 4, [-big] * 4, [big, big, -big, -big], [-2 * big, 0, 0, 0], [-7] * 4]
    rows += [
        [-7, 0, 0, 0],
        [0] * 4,
        [1, 0, 0, 0],
        [3] * 4,
        [-7, -7, -90, -90],
        [50000, 50001, 3, 1],
    ]
    x = np.array([*rows, *rng.integers(-9000, 9000, (20, 4))], dtype)
    assert_exact(f"y = Reduce{kind}(x, one)", x=x)


def test_int64_keeps_the_digits_that_float64_drops():
    x = np.array([[2**60 + 1, 2], [-(2**31) - 1, 2**31 + 1], [7, 3]])
    body = "s = ReduceSum(x, one) m = ReduceMean(x, one) p = ReduceProd(x, one)"
    graph = load(source_of(body, {"x": x}, "s, m, p", one=[1]))
    assert [y.ravel().tolist() for y in qnn.compile(graph)(x)] == [
        [2**60 + 3, 0, 10],
        [2**59 + 1, 0, 5],
        [2**61 + 2, -((2**31 + 1) ** 2), 21],
    ]


@pytest.mark.parametrize("exponent", ["int64", "float32", "float64"])
@pytest.mark.parametrize("base", ["int32", "int64"])
def test_powers_of_integers(base, exponent):
    pairs = [(3, 19), (-3, 19), (4097, 2), (2, -1), (-1, -3), (0, 0), (2**31 - 1, 1), (0, 0.3)]
    pairs += [(4, 0.5), (46340**2, 0.5), (81, 1.25), (1000, 2.7), (9, -0.5), (1, -0.3), (7, 10.1)]
    x, z = zip(*pairs, strict=True)
    assert_exact("y = Pow(x, z)", x=np.array(x, base), z=np.array(z).astype(exponent))


def test_a_large_odd_exponent_keeps_the_sign():
    x, z = np.float32([-1, -1, 1, -2]), np.array([2**24 + 1, 2**40, 2**24 + 1, 3])
    assert_exact("y = Pow(x, z)", x=x, z=z)


@pytest.mark.parametrize("body", ["y = Clip(x)", "y = Clip(x, z)", 'y = Clip(x, "", z)'])
def test_a_missing_bound_of_clip_is_finite(body):
    x, z = np.float32([np.inf, -np.inf, 1]), np.array(0.5, np.float32)
    assert_exact(body, False, {"z": z}, x=x)
    assert_exact(body, False, x=x, z=z)


@pytest.mark.parametrize("code", [10, 16], ids=["float16", "bfloat16"])
def test_a_cast_to_16_bits_rounds_and_overflows(code):
    # Each sign, exponent and leading fraction, with the bits of ties and their neighbours after it.
    tails = [0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xEFFF, 0xF000]
    x = (np.arange(2**16)[:, None] << 16 | tails).astype(np.uint32).view(np.float32)
    body = f"h = Cast<to={code}>(x) y = Cast<to=1>(h)"
    graph, expected = assert_exact(body, x=x)
    np.testing.assert_array_equal(run_ort(exported(graph), {"x": x})[0], expected)
    assert_exact(body, False, x=np.array([257, 2049, 2051, -65519, 65520, 2**40 + 1]))
    assert_exact(body, False, x=np.array([257 + 1e-9, 2049 + 1e-9, 1e-8, 1e300]))


@pytest.mark.parametrize(
    "body",
    [
        "h = Cast<to=10>(c) f = Cast<to=1>(h) y = Add(x, f)",
        "h = CastLike(c, half) f = Cast<to=1>(h) y = Add(x, f)",
        "a = Cast<to=16>(x) t = Transpose(a) h = CastLike(c, t) y = Cast<to=1>(h)",
        "t = Concat<axis=0>(half, half) h = CastLike(x, t) y = Cast<to=1>(h)",
        "f = Cast<to=1>(half) y = CastLike(x, f)",
    ],
)
def test_constants_and_cast_like_round_too(body):
    x = np.float32([2049, 1000.3, 7e4, 1e-9])
    assert_exact(body, False, {"c": x, "half": np.float16([1])}, x=x)


@pytest.mark.parametrize("op_type", ["ConvInteger", "QLinearConv"])
@pytest.mark.parametrize("rank", [1, 3])
def test_integer_convolutions_over_one_and_three_axes(op_type, rank, rng):
    window = f"group=2, pads={[2, 0, 1][:rank] + [1] * rank}, strides={[2, 1, 2][:rank]}"
    inputs = "x, w, xz, wz" if op_type == "ConvInteger" else "x, xs, xz, w, ws, wz, ys, xz, bias"
    constants = {
        "w": rng.integers(0, 256, (6, 2, *(3, 2, 2)[:rank]), np.uint8),
        "ws": rng.uniform(0.01, 0.02, 6),
        "bias": rng.integers(-999, 999, 6, np.int32),
        "xz": np.uint8(99),
        "wz": np.uint8(131),
        "xs": 0.02,
        "ys": 0.2,
    }
    x = rng.integers(0, 256, (2, 4, *(7, 4, 5)[:rank]), np.uint8)
    assert_exact(f"y = {op_type}<{window}>({inputs})", True, constants, x=x)

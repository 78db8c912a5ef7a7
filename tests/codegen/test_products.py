import zlib

import numpy as np
import pytest

import qnn
from qnn.api import inspection
from qnn.codegen.kernel.winograd.forms import FORMS
from tests.support import random_layers
from tests.support.native import TARGETS, Case, every_target, run_here

b = qnn.Builder()


@every_target
@pytest.mark.parametrize("kind", ["plain", "winograd", "depthwise", "grouped", "matmul"])
def test_random_layers(kind, target):
    case = Case(zlib.crc32(f"{kind} {target}".encode()))
    case.check([random_layers.layer(case, kind) for _ in range(4)], target, sums=True)


@pytest.mark.parametrize("target", ["avx2", "neon", "neondot", "i8mm"])
def test_a_twin_gives_the_same_results(target):
    case = Case(1)
    outputs = [random_layers.layer(case, kind) for kind in ("plain", "depthwise", "matmul")]
    graph = qnn.Graph(case.values, outputs)
    found = run_here(graph, case.arrays, TARGETS[target].twin())
    for ours, wanted in zip(found, qnn.interpret(graph, *case.arrays), strict=True):
        np.testing.assert_array_equal(ours, wanted)


@every_target
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_sums_of_extreme_bytes_do_not_saturate(dtype, target):
    """Most weights are small, so a 16-bit chain is chosen, and a few are at or past its limits."""
    case = Case()
    w = case.random((256, 24), "int8", -6, 6)
    heads = [[64, 64], [64, 65], [-64, -64], [-65, -64], [127, 127], [-128, -128], [127, -128]]
    for column, head in enumerate(heads):
        w[:16, column], w[:16, 8 + column] = 0, head * 8
        w[:2, column], w[16:32, 16 + column] = head, [head[0], 0, 0, 0, head[1], 0, 0, 0] * 2
    limits = np.iinfo(dtype)
    x = np.concatenate([np.where(s * w.T > 0, limits.max, limits.min) for s in (1, -1)])
    total = b.matmul(case.given(x.astype(dtype)), qnn.const(w))
    case.check([total], target, [x @ w.astype(np.int64)])
    if target in ("avx2", "avx512", "neon"):
        assert any("int8/" in name and "+" in name for name in case.algorithms([total], target))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form.outputs}/{form.stride}")
def test_a_winograd_form_is_a_convolution(form):
    for d in np.eye(form.size, dtype=int).tolist():
        for g in np.eye(form.taps, dtype=int):
            products = (np.array(form.weights) @ g * form.spread(d)).tolist()
            wanted = np.correlate(d, g)[:: form.stride] * form.scale
            assert form.collect(products) == wanted.tolist()
    gains = np.abs([form.spread(d) for d in np.eye(form.size, dtype=int).tolist()]).sum(0)
    assert gains.max() ** 2 * 255 < 2**15


@pytest.mark.parametrize("target", ["avx2", "avx512vnni"])
@pytest.mark.parametrize("over", [0, 1])
def test_winograd_on_both_sides_of_its_bound(over, target):
    """F(4x4) keeps 26 bits of a sum, and 255 * 131586 is the last multiple of 255 under 2^25."""
    case, w = Case(), np.zeros((16, 9 * 128), np.int8)
    full, rest = divmod(131586 + over, 127)
    w[:, :full], w[:, full] = 127, rest
    w[1::2] *= -1
    x = np.full((1, 18, 18, 128), 255, np.uint8)
    total = b.conv(case.given(x), qnn.const(w.reshape(16, 3, 3, 128)))
    wanted = np.broadcast_to(255 * w.sum(1, dtype=np.int64), total.shape)
    case.check([total], target, [wanted])
    assert any("F(4x4)" in name for name in case.algorithms([total], target)) == (not over)


@pytest.mark.parametrize("target", ["avx2", "avx512vnni"])
@pytest.mark.parametrize("size", [227, 228])
def test_winograd_weights_on_both_sides_of_16_bits(size, target):
    """F(4x4) multiplies a flat filter by 144, and a checkerboard of inputs by 100."""
    case = Case()
    signs = np.resize([1, 1, -1, -1, 1, 1], 18)
    x = np.where(np.outer(signs, signs) > 0, 255, 0)[None, :, :, None].repeat(32, 3)
    total = b.conv(
        case.given(x.astype(np.uint8)), qnn.const(np.full((32, 3, 3, 32), size, np.uint8))
    )
    case.check([total], target)
    assert any("F(4x4)" in name for name in case.algorithms([total], target)) == (size == 227)


@pytest.mark.parametrize(("taps", "padding"), [(7, 3), (6, 2), (8, 0), (5, 0)])
def test_a_wide_first_layer_with_a_stride_runs_as_winograd(taps, padding):
    case = Case()
    x, w = case.random((2, 37, 40, 3), "int8"), case.random((24, taps, taps, 3), "int8", -127, 127)
    x[1], w[0], w[1] = 127, 127, -127
    options = {"strides": (2, 2), "padding": (padding,) * 4}
    total = b.conv(case.given(x), qnn.const(w), x_zero=qnn.const(np.int8(-9)), **options)
    case.check([total], "avx2")
    assert any("winograd" in name for name in case.algorithms([total], "avx2"))


@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_float_winograd(target):
    case = Case()
    x, w = case.input((1, 17, 20, 35), "float32"), case.random((36, 3, 3, 35), "float32")
    total = b.conv(x, qnn.const(w), padding=(1, 1, 1, 1)) + case.random((36,), "float32")
    case.check([total], target, sums=True)
    assert any("F(2x2)" in name for name in case.algorithms([total], target))


@pytest.mark.parametrize("kind", ["plain", "depthwise", "matmul"])
def test_the_small_tiles_of_a_microcontroller(kind):
    case = Case(2)
    outputs = [random_layers.layer(case, kind) for _ in range(8)]
    case.check(outputs, qnn.find_target("generic", "thumbv7m-none-eabi").twin(), sums=True)


@pytest.mark.parametrize("target", ["avx2", "neondot"])
def test_16_bit_products_at_the_limit_of_each_way_to_sum_them(target):
    """Whole, by digits of 8, 6 and 4 bits, and in float64."""
    case, outputs, expected = Case(), [], []
    for terms in (1, 2, 257, 258, 1040, 1041, 4369, 4370):
        x = np.int16([[32767], [-32768], [-1], [0]]).repeat(terms, 1)
        w = np.int16([[32767, -32767, 1]]).repeat(terms, 0)
        outputs.append(b.matmul(case.given(x), qnn.const(w), 256, dtype="int64"))
        expected.append((x.astype(np.int64) - 256) @ w)
    case.check(outputs, target, expected)


def test_amx_takes_large_layers():
    case = Case()
    shapes = [((1, 9, 37, 70), (40, 3, 3, 70), 1), ((2, 15, 15, 48), (16, 1, 1, 48), 2)]
    outputs = [
        b.conv(case.input(x, "int8"), qnn.const(case.random(w, "int8")), 3, strides=(step, step))
        for x, w, step in shapes
    ]
    outputs.append(
        b.matmul(case.input((3, 33, 200), "int8"), qnn.const(case.random((3, 200, 50), "int8")))
    )
    outputs = [random_layers.epilogue(case, total) for total in outputs]
    case.check(outputs, "amx")
    assert sum("amx" in name for name in case.algorithms(outputs, "amx")) >= 2


INSTRUCTIONS = {
    "amx": ["tdpbusd", "ldtilecfg", "tileloadd", "tilestored", "tilerelease"],
    "avx512vnni": ["vpdpbusd", "zmm", "rz-sae"],
    "avxvnni": ["{vex}", "vpdpbusd"],
    "avx512": ["vpmaddubsw", "zmm"],
    "avx2": ["vpmaddubsw", "ldmxcsr"],
    "i8mm": ["smmla", "sqrdmulh"],
    "neondot": ["sdot", "srs"],
    "neon": ["smlal", "sadalp", "sqxtn"],
}


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_a_target_uses_its_instructions(target):
    case = Case()
    x = case.input((64, 256), qnn.QType("int8", 0.1, 3))
    w = qnn.const(case.random((64, 256), "int8", -30, 30), qnn.QType("int8", 0.01))
    out = qnn.QType("int8", 1.7, -128)
    y = qnn.op.requantize(qnn.op.dense(x, w), out, rounding=qnn.Rounding.TFLITE_DOUBLE)
    assembly = inspection.assembly(qnn.Graph([x], [y]), target)
    assert [name for name in INSTRUCTIONS[target] if name not in assembly] == []

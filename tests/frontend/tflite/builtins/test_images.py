import attrs
import numpy as np
import pytest

import qnn
from tests.support.tflite.operators import MICRO, Operand, build, check, kernels, like, sample

MODES = [(False, False), (True, False), (False, True)]


def resize(name, x, size, corners, half, **more):
    options = "".join(word.capitalize() for word in name.split("_"))
    check(name, [x, list(size)], x, options, align_corners=corners, half_pixel_centers=half, **more)


def sizes(rng):
    """Ratios that are powers of two, then any ratios."""
    yield from (((4, 3), (8, 12)), ((3, 3), (33, 33)), ((1, 1), (4, 5)), ((5, 6), (5, 1)))
    yield from rng.integers(1, [[12], [40]], (4, 2, 2)).tolist()


@pytest.mark.parametrize("corners, half", MODES)
@pytest.mark.parametrize("reference, dtype", kernels("float32 int8 uint8 int16", "int8"))
def test_resize_bilinear(rng, reference, dtype, corners, half):
    for old, new in sizes(rng):
        x = sample(rng, (2, *old, 5), dtype)
        resize("RESIZE_BILINEAR", x, new, corners, half, reference=reference, tolerance=1e-5)


@pytest.mark.parametrize("corners, half", [*MODES, (True, True)])
@pytest.mark.parametrize("reference, dtype", kernels("float32 uint8 int16", "int8"))
def test_resize_nearest(rng, reference, dtype, corners, half):
    for old, new in sizes(rng):
        x = sample(rng, (2, *old, 2), dtype)
        resize("RESIZE_NEAREST_NEIGHBOR", x, new, corners, half, reference=reference)


def test_an_empty_size_is_refused(rng):
    x = sample(rng, (1, 2, 2, 1), "int8")
    with pytest.raises(qnn.ModelError, match=r"RESIZE_BILINEAR 't2': size is \(0, 4\)"):
        qnn.load(build("RESIZE_BILINEAR", [x, [0, 4]], x, "ResizeBilinear"))


def filters(rng, shape, dtype):
    if dtype != "int8":
        return sample(rng, shape, dtype, 0.5).fixed
    return Operand(rng.integers(-127, 128, shape, dtype), rng.uniform(2, 4, shape[0]) / 1e3).fixed


@pytest.mark.parametrize(
    "reference, dtype, weights, bias",
    [
        ("litert", "float32", "float32", "float32"),
        ("litert", "float32", "int8", "float32"),
        ("litert", "uint8", "uint8", "int32"),
        *[
            (reference, dtype, "int8", bias)
            for reference in ("litert", MICRO)
            for dtype, bias in [("int8", "int32"), ("int8", None), ("int16", "int64")]
        ],
        ("litert", "int16", "int8", "int32"),
        ("litert", "int16", "int8", None),
        (MICRO, "int16", "int8", None),
    ],
)
def test_transpose_conv(rng, reference, dtype, weights, bias):
    for padding in (0, 1, 0, 1, 0, 1):
        image, window, strides = rng.integers(1, [[7], [6], [4]], (3, 2))
        size = (image - 1) * strides + (window if padding else 1) + rng.integers(0, strides)
        x, w = sample(rng, (2, *image, 6), dtype), filters(rng, (4, *window, 6), weights)
        inputs = [[2, *size.tolist(), 4], w, x]
        if bias:
            scale = None if bias == "float32" else x.scale * np.float32(w.scale)
            inputs.append(attrs.evolve(sample(rng, (4,), bias), scale=scale).fixed)
        options = {"stride_h": strides[0], "stride_w": strides[1], "padding": padding}
        options |= {"fused_activation_function": rng.choice([0, 1, 3]), "tolerance": 1e-5}
        check(
            "TRANSPOSE_CONV",
            inputs,
            like(rng, x, 10),
            "TransposeConv",
            reference=reference,
            **options,
        )


@pytest.mark.parametrize(
    "reference, dtype, weights",
    [
        *[(*kernel, kernel[1]) for kernel in kernels("float32 int8 int16", "int8 int16")],
        ("litert", "float32", "int8"),
        ("litert", "int16", "int8"),
    ],
)
def test_batch_matmul(rng, reference, dtype, weights):
    for left, right in [((), ()), ((2, 1), (3,)), ((2, 3), (2, 3)), ((3,), ())]:
        if (dtype, weights) == ("float32", "int8") and len(right) > 1:
            continue  # LiteRT scales these rows by the ranges of other rows.
        adj_x, adj_y, asymmetric = rng.integers(0, 2, 3)
        x = sample(rng, (*left, *[30, 9][:: -1 if adj_x else 1]), dtype)
        w = sample(rng, (*right, *[9, 20][:: -1 if adj_y else 1]), weights, 0.5)
        w = w if weights == dtype else attrs.evolve(w, zero_point=0).fixed
        options = {"adj_x": adj_x, "adj_y": adj_y, "asymmetric_quantize_inputs": asymmetric}
        options |= {"reference": reference, "tolerance": 1e-5}
        check("BATCH_MATMUL", [x, w], like(rng, x, 8), "BatchMatMul", **options)


def test_batch_matmul_to_int32(rng):
    x, w = sample(rng, (2, 5, 9), "int8"), sample(rng, (9, 4), "int8")
    check("BATCH_MATMUL", [x, w], Operand(np.int32(0), x.scale * w.scale), "BatchMatMul")

"""Random layers of primitives, with the ragged shapes that kernels get wrong."""

import numpy as np

import qnn
from qnn.op.rounding import Rounding, multiply

b = qnn.Builder()
SIZES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 33, 40, 64, 70)


def pick(case, *choices):
    return choices[case.rng.integers(len(choices))]


def weights(case, shape, dtype):
    """Of any spread, since that decides the dot step and how much is in excess of it."""
    if np.dtype(dtype).kind == "f" or pick(case, True, False, False):
        return case.random(shape, dtype)
    middle = 128 if np.dtype(dtype).kind == "u" else 0
    normal = case.rng.standard_t(4, shape) * pick(case, 3, 12, 20) + middle
    return np.clip(normal, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def operands(case, x_shape, w_shape):
    """x, w, their zero points, and the dtype of the sum."""
    x_type, w_type, total = pick(
        case,
        *[("int8", "int8", "int32"), ("uint8", "int8", "int32"), ("uint8", "uint8", "int32")] * 3,
        ("int16", "int8", "int32"),
        ("int16", "int8", "int64"),
        ("uint16", "int16", "int64"),
        ("int32", "int32", "int32"),
        ("float32", "float32", "float32"),
    )
    w = weights(case, w_shape, w_type)
    w = case.given(w) if pick(case, True, *[False] * 5) else qnn.const(w)
    x = case.input(x_shape, x_type)
    if total == "float32":
        return x, w, 0, 0, total
    x_zero = case.input((), x_type) if pick(case, True, *[False] * 5) else case.random((), x_type)
    return x, w, x_zero, pick(case, 128, 120, 150) if w_type == "uint8" else 0, total


def epilogue(case, total):
    filters = total.shape[-1]
    if pick(case, True, False, False):
        return total
    total = total + case.random((filters,), total.dtype, -3000, 3000)
    if total.dtype.kind == "f":
        return b.max(total, 0) + case.input(total.shape, total.dtype)
    ratio = case.rng.uniform(0.0002, 0.004, pick(case, (), (filters,)))
    rounding = pick(case, Rounding.TFLITE_DOUBLE, Rounding.TFLITE_DOUBLE, *Rounding)
    dtype = np.dtype(pick(case, "int8", "int8", "uint8", "int16"))
    zero = int(pick(case, np.iinfo(dtype).min if dtype.itemsize == 1 else 0, 5))
    result = b.saturate(multiply(total, ratio, 1.0, rounding) + zero, dtype)
    return b.max(result, zero) if pick(case, True, False) else result


def convolution(case, kind):
    channels, filters, groups = pick(case, *SIZES), pick(case, *SIZES), 1
    size = pick(case, (1, 1), (3, 3), (3, 3), (1, 3), (3, 1), (2, 2), (5, 4))
    strides = pick(case, (1, 1), (1, 1), (1, 1), (2, 2), (1, 2), (3, 1))
    dilation = pick(case, (1, 1), (1, 1), (1, 1), (2, 2), (1, 3))
    if kind == "depthwise":
        groups, filters = channels, channels * pick(case, 1, 1, 1, 3)
    elif kind == "grouped":
        groups = pick(case, 2, 3)
        channels, filters = groups * pick(case, *SIZES[:9]), groups * pick(case, *SIZES[:11])
    elif kind == "winograd":
        channels, size, dilation = (
            pick(case, *SIZES[9:]),
            pick(case, (3, 3), (3, 3), (1, 3)),
            (1, 1),
        )
        filters, strides = pick(case, *SIZES[7:]), pick(case, (1, 1), (1, 1), (1, 1), (2, 2))
    padding = pick(case, (0, 0, 0, 0), (1, 1, 1, 1), (0, 2, 1, 0))
    image = [
        (n - 1) * d + pick(case, 1, 2, 5, 8, 11, 18) for n, d in zip(size, dilation, strict=True)
    ]
    x_shape, w_shape = (pick(case, 1, 1, 2), *image, channels), (filters, *size, channels // groups)
    *values, dtype = operands(case, x_shape, w_shape)
    options = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    return epilogue(case, b.conv(*values, **options, dtype=dtype))


def matmul(case):
    rows, depth, columns = pick(case, 1, 1, *SIZES), pick(case, *SIZES, 130), pick(case, *SIZES)
    left, right = pick(case, ((), ()), ((), ()), ((3,), ()), ((2,), (2,)), ((2, 1), (3,)))
    *values, dtype = operands(case, (*left, rows, depth), (*right, depth, columns))
    return epilogue(case, b.matmul(*values, dtype=dtype))


def layer(case, kind):
    return matmul(case) if kind == "matmul" else convolution(case, kind)

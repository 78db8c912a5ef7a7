"""Each quantized op over random shapes and types: its lowering against its real-valued reference,
and native code against the interpreter."""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import qnn
from qnn import QType, Rounding, testing
from qnn.op.compat.tflite import hybrid, nonlinear, normalization
from qnn.op.quantized import arithmetic, clipping, leaky, pooling, reduction, resizing, sigmoids
from qnn.op.quantized import movement as arrangement
from qnn.op.quantized import softmax as probability
from qnn.op.quantized.layers import linear
from qnn.testing import Call, arrays, calls, qtypes, shapes

#: Set QNN_TEST_SEEDS to try that many times as many calls.
EFFORT = int(os.environ.get("QNN_TEST_SEEDS", "1"))
BYTES = ("int8", "uint8")
NARROW = (*BYTES, "int16", "uint16")
EVERY = (*NARROW, "int32", "uint32")

#: All but the one whose 15-bit multiplier costs 16-bit results a step of their own.
roundings = st.sampled_from([each for each in Rounding if each is not Rounding.TFLITE_INT16])
images = st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9), shapes(1, 1)).map(
    lambda sizes: (*sizes[:3], *sizes[3])
)
axes = st.sets(st.integers(0, 3), min_size=1).map(sorted)


def pairs(high):
    return st.tuples(st.integers(1, high), st.integers(1, high))


def operand(draw, shape, dtypes=NARROW):
    qtype = draw(qtypes(dtypes))
    return draw(arrays(shape, qtype)), qtype


def window(draw):
    """The size, strides, padding and dilation of a window, and an image that it fits."""
    size, strides, dilation = draw(pairs(3)), draw(pairs(3)), draw(pairs(2))
    spans = [(taps - 1) * gap for taps, gap in zip(size, dilation, strict=True)]
    padding = [draw(st.integers(0, taps - 1)) for taps in size * 2]
    image = [
        max(span + 1 - padding[axis] - padding[axis + 2], 1) + draw(st.sampled_from([0, 1, 4, 9]))
        for axis, span in enumerate(spans)
    ]
    return size, strides, padding, dilation, (draw(st.integers(1, 2)), *image)


def layer(draw, op, x_shape, w_shape, **geometry):
    """8-bit data gives the accumulator, and 16-bit data is requantized by the layer."""
    x = operand(draw, x_shape)
    by_filter = {"axis": 0, "channels": w_shape[0]} if draw(st.booleans()) else {}
    qtype = draw(qtypes(BYTES, symmetric=draw(st.booleans()), **by_filter))
    w = qnn.const(draw(arrays(w_shape, qtype)), qtype)
    scale = x[1].scale * qtype.scale
    bias = qnn.const(draw(arrays(w_shape[:1], "int16")), QType("int32", scale, 0, qtype.axis))
    out = QType("int16", np.max(scale) * 4096) if x[1].dtype.itemsize == 2 else None
    return Call.of(op(**geometry, out=out), x, w, *[bias][: draw(st.integers(0, 1))])


@st.composite
def dense(draw):
    shape = draw(shapes(1, 3))
    return layer(draw, linear.Dense, shape, (*draw(shapes(1, 1)), shape[-1]))


def convolution(draw, groups, depth, filters):
    size, strides, padding, dilation, image = window(draw)
    geometry = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    w_shape = (groups * filters, *size, depth)
    return layer(draw, linear.Conv2d, (*image, groups * depth), w_shape, **geometry)


@st.composite
def conv2d(draw):
    return convolution(
        draw, draw(st.sampled_from([1, 1, 2])), *draw(shapes(1, 1)), *draw(shapes(1, 1))
    )


@st.composite
def depthwise(draw):
    return convolution(draw, *draw(shapes(1, 1)), 1, draw(st.integers(1, 3)))


@st.composite
def pool(draw, op, **attributes):
    size, strides, padding, _, image = window(draw)
    geometry = {"size": size, "strides": strides, "padding": padding}
    shape = st.just((*image, *draw(shapes(1, 1))))
    return draw(calls(op, dtypes=NARROW, shape=shape, **geometry, **attributes))


@st.composite
def concatenate(draw):
    shape, out = list(draw(shapes())), draw(qtypes(NARROW))
    axis, parts = draw(st.integers(-len(shape), len(shape) - 1)), []
    for shape[axis] in draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)):
        parts.append(
            (draw(arrays(shape, out)), out) if draw(st.booleans()) else operand(draw, shape)
        )
    return Call.of(arrangement.Concatenate(axis, out), *parts)


@st.composite
def hybrid_dense(draw):
    """Rows that span the whole of int8 in steps of one are quantized without loss."""
    shape = (*draw(shapes(0, 2)), 2 + draw(shapes(1, 1))[0])
    asymmetric, x = draw(st.booleans()), draw(arrays(shape, "int8")).clip(-127).astype("float32")
    x[..., :2] = -127 - asymmetric, 127
    w = draw(arrays((*draw(shapes(1, 1)), shape[-1]), "int8"))
    return Call.of(hybrid.HybridDense(asymmetric), x, qnn.const(w, QType("int8", 0.25)))


def binary(op, dtypes=EVERY, **attributes):
    return calls(op, arity=2, dtypes=dtypes, broadcast=True, **attributes)


def reducing(op):
    attributes = {"axes": axes, "keepdims": st.booleans(), "rounding": roundings}
    return calls(op, dtypes=NARROW, shape=images, **attributes)


widths = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=4, max_size=4)
#: The calls of each op, and how many steps a result may lie from the real number. Correct rounding
#: is 0.5, and rounding twice 0.75; float32 arithmetic on 16 bits adds a little.
CASES = {
    "dense": (dense(), 0.5),
    "conv2d": (conv2d(), 0.5),
    "depthwise": (depthwise(), 0.5),
    "hybrid_dense": (hybrid_dense(), 0),
    "add": (binary(arithmetic.Add), 0.51),
    "sub": (binary(arithmetic.Sub), 0.51),
    "mul": (binary(arithmetic.Mul), 0.51),
    "add_rounded": (binary(arithmetic.Add, BYTES, rounding=roundings), 0.76),
    "mul_rounded": (binary(arithmetic.Mul, NARROW, rounding=roundings), 0.76),
    "div": (binary(nonlinear.Div, BYTES, out=qtypes(BYTES)), 1),
    "squared_difference": (binary(nonlinear.SquaredDifference, BYTES), 1),
    "max_pool2d": (pool(pooling.MaxPool2d), 0),
    "avg_pool2d": (pool(pooling.AvgPool2d, count_padding=st.booleans()), 0.51),
    "mean": (reducing(pooling.Mean), 1),
    "sum": (reducing(reduction.Sum), 0.76),
    "softmax": (calls(probability.Softmax, dtypes=NARROW, axis=st.sampled_from([0, -1])), 0.51),
    "log_softmax": (calls(normalization.LogSoftmax), 1),
    "l2_normalize": (calls(normalization.L2Normalize), 1),
    "logistic": (calls(sigmoids.Logistic, dtypes=NARROW), 0.5),
    "tanh": (calls(sigmoids.Tanh, dtypes=NARROW), 0.5),
    "leaky_relu": (calls(leaky.LeakyRelu, dtypes=NARROW, alpha=st.floats(-2, 2, width=16)), 0.5),
    "prelu": (binary(leaky.PRelu, NARROW), 0.5),
    "clip": (calls(clipping.Clip, dtypes=NARROW, low=st.floats(-1, 0), high=st.floats(0, 6)), 0.51),
    "concatenate": (concatenate(), 0.5),
    "pad": (calls(arrangement.Pad, dtypes=EVERY, shape=images, widths=widths), 0),
    "resize": (
        calls(resizing.Resize, shape=images, size=pairs(12), half_pixel_centers=st.booleans()),
        0.51,
    ),
}


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=15 * EFFORT)
@given(st.data())
def test_the_lowering_is_near_the_reference(name, data):
    strategy, steps = CASES[name]
    testing.assert_near_reference(data.draw(strategy), steps=steps)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=3 * EFFORT, phases=[Phase.generate])
@given(st.data())
def test_native_code_equals_the_interpreter(name, data):
    testing.assert_native_equals_interpreter(data.draw(CASES[name][0]))

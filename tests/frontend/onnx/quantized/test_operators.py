"""Quantized operators in forms that a quantizer seldom writes, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import qnn
from tests.support.onnx.quantized import Net, assert_same, interpret, run_ort

INT4, UINT4 = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
BYTES = [np.uint8, np.int8]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def integers(rng, dtype, *shape):
    low, high = {INT4: (-8, 7), UINT4: (0, 15)}.get(np.dtype(dtype)) or (
        np.iinfo(dtype).min,
        np.iinfo(dtype).max,
    )
    return rng.integers(low, high, shape, endpoint=True).astype(dtype)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)


def triple(net, rng, dtype, *shape):
    return net.input(integers(rng, dtype, *shape)), scales(rng), integers(rng, dtype)


def check(net, *outputs, atol=0):
    model = net.model(*outputs)
    got, expected = (
        interpret(qnn.load(model.SerializeToString()), net.feed),
        run_ort(model, net.feed),
    )
    if atol:
        np.testing.assert_allclose(got, expected, atol=atol, strict=True)
    else:
        assert_same(got, expected)


@pytest.mark.parametrize("dtype", [*BYTES, np.int16, np.uint16, INT4, UINT4])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((7,), {"axis": -2}), ((2, 3, 4), {"axis": 1, "block_size": 3})],
    ids=["tensor", "axis", "blocks"],
)
def test_quantize_then_dequantize(rng, dtype, shape, attributes):
    net = Net(21)
    x = net("Transpose", net.input(rng.standard_normal((4, 2, 7), np.float32)), perm=[1, 2, 0])
    parameters = net.constant(scales(rng, *shape) * 4), net.constant(integers(rng, dtype, *shape))
    q = net("QuantizeLinear", x, *parameters, **attributes)
    check(net, net("DequantizeLinear", q, *parameters, **attributes))


def test_scales_that_no_type_holds(rng):
    net = Net()
    x = net.input(integers(rng, np.int8, 2, 3))
    check(net, net("DequantizeLinear", x, np.float32([0, -0.5, 2]), np.int8([1, 2, 3])))


@pytest.mark.parametrize("at_run_time", [False, True])
def test_qlinear_conv_and_matmul(rng, at_run_time):
    net = Net()
    place = net.input if at_run_time else net.constant
    x = triple(net, rng, np.uint8, 2, 4, 9)
    w = integers(rng, np.uint8, 6, 2, 3), place(scales(rng, 6) / 9), np.full(6, 120, np.uint8)
    out = place(np.asarray(scales(rng) * 9)), np.uint8(131)
    bias = rng.integers(-9000, 9000, 6, np.int32)
    y = net("QLinearConv", *x, *w, *out, bias, group=2, pads=[2, 1], strides=[2])
    vector = integers(rng, np.uint8, 9), scales(rng) / 9, np.uint8(3)
    check(net, y, net("QLinearMatMul", *x, *vector, *out))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("bias", [(), (5,), (3, 5)])
def test_qgemm(rng, bias, quantized):
    net = Net()
    x = triple(net, rng, np.uint8, 4, 3)
    w = integers(rng, np.uint8, 4, 5), scales(rng, 5), integers(rng, np.uint8, 5)
    out = [0.3, np.uint8(101)] if quantized else []
    offsets = rng.integers(-9000, 9000, bias, np.int32)
    check(net, net("com.microsoft.QGemm", *x, *w, offsets, *out, transA=1, alpha=0.7))


def test_products_that_return_floats(rng):
    net = Net()
    x, x_scale, x_zero = triple(net, rng, np.uint8, 2, 3, 8)
    w, bias = (integers(rng, np.int8, 8, 5), scales(rng, 5), np.zeros(5, np.int8)), scales(rng, 5)
    first = net("com.microsoft.MatMulIntegerToFloat", x, w[0], x_scale, w[1], x_zero, w[2], bias)
    floats = net.input(rng.standard_normal((2, 3, 8), np.float32))
    check(net, first, net("com.microsoft.DynamicQuantizeMatMul", floats, *w, bias), atol=1e-5)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("AveragePool", {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "channels_last": 1}),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("GlobalAveragePool", {"channels_last": 1}),
        ("LeakyRelu", {"alpha": 0.2}),
        ("Sigmoid", {}),
        ("Softmax", {"axis": 2, "opset": 11}),
    ],
)
def test_unary_qlinear_operators(rng, dtype, operator, attributes):
    net, out = Net(), (1 / 256 if operator[0] == "S" else 0.03, integers(rng, dtype))
    x = triple(net, rng, dtype, 2, 5, 7, 3)
    check(net, net(f"com.microsoft.QLinear{operator}", *x, *out, **attributes))


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_where(rng, dtype):
    net = Net()
    choices = *triple(net, rng, dtype, 4, 9), *triple(net, rng, dtype, 9)
    out = scales(rng), integers(rng, dtype)
    check(net, net("com.microsoft.QLinearWhere", rng.random((4, 9)) < 0.5, *choices, *out))


@pytest.mark.parametrize("scales_", [[1, 1, 1.5, 2], [1, 1.5, 2, 1]])
@pytest.mark.parametrize("dtype", BYTES)
def test_linear_resize_of_integers(rng, dtype, scales_):
    net = Net()
    x = net.input(integers(rng, dtype, 2, 4, 6, 5))
    check(net, net("Resize", x, "", np.float32(scales_), mode="linear"))


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_blocked_weights(rng, bits, zero_points):
    net = Net()
    x, packed = net.input(rng.standard_normal((2, 3, 40), np.float32)), 2 * bits
    zeros = [integers(rng, np.uint8, 5, -(-3 * bits // 8))] * zero_points
    layer = integers(rng, np.uint8, 5, 3, packed), scales(rng, 5, 3) / bits, *zeros
    attributes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    check(net, net("com.microsoft.MatMulNBits", x, *layer, **attributes), atol=1e-5)


@pytest.mark.parametrize("dtype", [INT4, UINT4, np.uint8])
def test_a_blocked_embedding(rng, dtype):
    net, packed = Net(21), 1 + (dtype is np.uint8)
    table, indices = integers(rng, dtype, 9, 64 // packed), net.input(np.array([[0, 8], [-2, 3]]))
    parameters = scales(rng, 9, 4), integers(rng, dtype, 9, 4 // packed)
    check(
        net, net("com.microsoft.GatherBlockQuantized", table, indices, *parameters, block_size=16)
    )


@pytest.mark.parametrize(
    ("parameters", "attributes", "message"),
    [
        ((np.float32([1, 2]),), {}, r"shape \(2,\), but axis 1 of the data has 3"),
        ((1.0, np.uint8(0)), {}, "the zero point .* expected int8"),
        ((np.int32(1),), {}, "the scale .* expected floats"),
        ((np.ones((2, 3), np.float32),), {"block_size": 2}, r"blocks of 2 need \(2, 2\)"),
        ((np.float32([1, 2]),), {"axis": 2}, "axis 2 is out of range"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(parameters, attributes, message):
    net = Net(21)
    y = net("DequantizeLinear", net.input(np.zeros((2, 3), np.int8)), *parameters, **attributes)
    with pytest.raises(qnn.ModelError, match=f"DequantizeLinear 'n0': .*{message}"):
        qnn.load(net.model(y).SerializeToString())

"""Narrow and blocked weights, read from ONNX and written to it, against ONNX Runtime."""

import numpy as np
import onnx
import onnx.reference
import pytest
from onnx import TensorProto, helper

import qnn
from qnn.export.onnx import export_onnx
from tests.support.blocked import weight_bytes
from tests.support.onnx.quantized import Net, run_ort

CODES = {"int4": TensorProto.INT4, "uint4": TensorProto.UINT4, "int2": 26, "int8": TensorProto.INT8}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def integers(rng, name, *shape):
    values = rng.integers(qnn.dtypes.qmin(name), qnn.dtypes.qmax(name), shape, endpoint=True)
    return values.astype(helper.tensor_dtype_to_np_dtype(CODES[name]) if name in CODES else name)


def assert_agrees(graph, model, feed):
    """Rounding x in other blocks, or not at all, would give an error a hundred times this."""
    (expected,), found = run_ort(model, feed), qnn.compile(graph)(*feed.values())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * abs(expected).max())


def imported(net, y, kind):
    model = net.model(y)
    graph = qnn.load(model.SerializeToString())
    assert graph.nodes[-1].op.name == f"qnn.blocked_{kind}"
    return graph, model


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    "bits, block, zeros",
    [(4, 32, None), (4, 16, "packed"), (4, 128, "packed"), (8, 32, None), (8, 64, "packed")],
)
def test_matmul_nbits_heeds_its_accuracy_level(rng, bits, block, zeros, level):
    net, blocks = Net(), -(-200 // block)
    x = net.input(rng.standard_normal((2, 3, 200), np.float32))
    w = integers(rng, "uint8", 24, blocks, block * bits // 8)
    scales = rng.normal(0, 0.02, (24, blocks)).astype(np.float32)
    zeros = integers(rng, "uint8", 24, -(-blocks * bits // 8)) if zeros else ""
    sizes = {"K": 200, "N": 24, "bits": bits, "block_size": block, "accuracy_level": level}
    bias = rng.standard_normal(24, np.float32)
    y = net("com.microsoft.MatMulNBits", x, w, scales, zeros, "", bias, **sizes)
    graph, model = imported(net, y, "dense")
    assert_agrees(graph, model, net.feed)
    # A row is padded to 32 weights, and a zero point takes a byte.
    assert weight_bytes(graph) <= (w.nbytes + 5 * scales.size) * 224 / 208


@pytest.mark.parametrize("bits, real_zeros", [(2, False), (4, True)])
def test_two_bits_and_float_zero_points(rng, bits, real_zeros):
    net = Net()
    x, w = (
        net.input(rng.standard_normal((3, 64), np.float32)),
        integers(rng, "uint8", 8, 2, 4 * bits),
    )
    parameters = rng.uniform(1, 9, (1 + real_zeros, 8, 2)).astype(np.float32)
    y = net("com.microsoft.MatMulNBits", x, w, *parameters, K=64, N=8, bits=bits, block_size=32)
    assert_agrees(*imported(net, y, "dense"), net.feed)


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("reader", ["MatMul", "Gemm", "Gather"])
def test_blocked_qdq_weights_stay_packed(rng, name, reader):
    net, axis = Net(25), int(reader != "MatMul")
    shape, grid = ((9, 40), (9, 3)) if axis else ((40, 9), (3, 9))
    parameters = rng.uniform(0.1, 1, grid).astype(np.float32), integers(rng, name, *grid)
    w = net("DequantizeLinear", integers(rng, name, *shape), *parameters, axis=axis, block_size=16)
    if reader == "Gather":
        y = net("Gather", w, net.input(np.array([8, -9, 3])))
    else:
        x = net.input(rng.standard_normal((2, 40), np.float32))
        y = net(reader, x, w, **({"transB": 1} if axis else {}))
    graph, model = imported(net, y, "gather" if reader == "Gather" else "dense")
    # ONNX Runtime would quantize x of its own accord.
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, net.feed)
    found = qnn.compile(graph)(*net.feed.values())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 * abs(expected).max())


@pytest.mark.parametrize("x_block", [None, 32])
@pytest.mark.parametrize(
    "name, block, zeros",
    [("int4", 32, False), ("uint4", 64, True), ("uint4", 96, False), ("int8", None, False)],
)
def test_export_keeps_tied_weights_packed(rng, name, block, zeros, x_block):
    grid = (48, -(-200 // block)) if block else (48,)
    zero = integers(rng, name, *grid).astype(int) if zeros else 0
    qtype = qnn.QType(name, rng.uniform(0.01, 0.1, grid), zero, 1 if block else 0, block)
    w, ids = (
        qnn.const(integers(rng, name, 48, 200).astype(int), qtype),
        qnn.input("ids", ("n",), "int32"),
    )
    bias = qnn.const(rng.standard_normal(48, np.float32))
    y = qnn.op.blocked_dense(qnn.op.blocked_gather(w, ids), w, bias, x_block=x_block)
    graph, feed = qnn.Graph([ids], [y]), {"ids": np.int32([47, 0, 5])}
    data = export_onnx(graph)
    model = onnx.load_from_string(data)
    assert {"MatMulNBits", "GatherBlockQuantized"} <= {node.op_type for node in model.graph.node}
    assert_agrees(graph, model, feed)
    assert_agrees(qnn.load(data), model, feed)
    assert (
        len(data) < 48 * 256 * (qtype.bits + 2) / 8 * (2 if block == 64 and x_block else 1) + 1500
    )


@pytest.mark.parametrize("block", [None, 3])
def test_narrow_activations_are_exported_with_their_own_range(rng, block):
    x = qnn.input("x", (2, 5), "float32")
    qtype = qnn.QType("int4", [[0.25, 0.5]] * 2, 1, 1, 3) if block else qnn.QType("int4", 0.25, 1)
    graph = qnn.Graph([x], [qnn.op.dequantize(qnn.op.quantize(x, qtype))])
    feed = {"x": rng.normal(0, 4, (2, 5)).astype(np.float32)}
    assert_agrees(graph, onnx.load_from_string(export_onnx(graph)), feed)

"""What a saved file holds, and what saving warns of or refuses."""

from pathlib import Path

import attrs
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import qnn
from qnn import QType, op
from qnn.ir import Op, State
from qnn.op import prim
from qnn.op.quantized.layers.linear import Conv2d
from tests.support.onnx.export import assert_reproduced, exported, operators, random_feed
from tests.support.onnx.quantized import assert_same, interpret, session

EVEN = qnn.Rounding.FLOAT32_EVEN
WEIGHT_SCALES = np.float32([0.011, 0.012, 0.013])


def network(dtype="int8", rounding=EVEN, residual=False):
    rng, unit = np.random.default_rng(0), 256.0 ** (1 - np.dtype(dtype).itemsize)
    x = qnn.input("image", ("batch", 5, 5, 3), "float32")
    q = op.quantize(x, QType(dtype, unit / 32, -3), rounding=EVEN).named("input")
    w = qnn.const(
        rng.integers(-127, 128, (3, 1, 1, 3)), QType("int8", WEIGHT_SCALES, 0, 0), name="w"
    )
    out = QType(dtype, unit / 16, 5)
    y = Conv2d(out=out, rounding=rounding)(q, w, qnn.const([1, 2, 3], "int32")).named("conv")
    y = op.add(y, q, out, rounding=EVEN) if residual else y
    return qnn.Graph([x], [op.dequantize(y).named("result")])


def initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_the_interface_keeps_its_names_and_open_sizes():
    model = exported(network())
    for (entry,), name in ((model.graph.input, "image"), (model.graph.output, "result")):
        sizes = [dim.dim_param or dim.dim_value for dim in entry.type.tensor_type.shape.dim]
        assert (entry.name, sizes) == (name, ["batch", 5, 5, 3])


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
@pytest.mark.parametrize(("dtype", "unit"), [("int8", 1), ("int16", 1 / 256)])
def test_the_file_holds_the_real_scales(form, dtype, unit):
    stored = initializers(exported(network(dtype), form=form))
    assert (stored["input_scale"], stored["conv_scale"]) == (unit / 32, unit / 16)
    np.testing.assert_array_equal(stored["w_scale"], WEIGHT_SCALES)


def test_each_form_has_its_operators():
    qdq = set(operators(exported(network(residual=True))))
    assert qdq == {"QuantizeLinear", "DequantizeLinear", "Transpose", "Conv", "Add"}
    fused = operators(exported(network(residual=True), form="qoperator"))
    assert [name for name in fused if "QLinear" in name] == ["QLinearConv", "QLinearAdd"]


def test_int8_becomes_uint8_only_where_ort_needs_it():
    for residual, zero_point in ((False, np.int8(5)), (True, np.uint8(133))):
        graph = network(residual=residual)
        stored = initializers(exported(graph))["conv_zero_point"]
        np.testing.assert_array_equal(stored, zero_point, strict=True)
        assert_reproduced(graph, random_feed(graph, np.random.default_rng(0), batch=2))


def test_a_tensor_that_is_quantized_twice():
    x, qtype = qnn.input("x", (500,), "float32"), QType("int8", 2.0**-6, 1)
    twins = (op.quantize(x, qtype, rounding=EVEN) for _ in range(2))
    y = op.add(*twins, QType("int8", 2.0**-4, 3), rounding=EVEN)
    graph = qnn.Graph([x], [op.dequantize(y)])
    assert_reproduced(graph, random_feed(graph, np.random.default_rng(0)))


@pytest.mark.parametrize(("dtype", "code"), [("int8", "INT8"), ("int16", "INT16")])
def test_without_exact_the_file_is_plain_qdq(dtype, code):
    graph = network(dtype, residual=True)
    with pytest.warns(UserWarning, match="in float, so results may differ"):
        model = exported(graph, exact=False)
    assert set(operators(model)) == {
        "QuantizeLinear",
        "DequantizeLinear",
        "Transpose",
        "Conv",
        "Add",
    }
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    assert types["conv_zero_point"] == getattr(TensorProto, code)
    feed = random_feed(graph, np.random.default_rng(0), batch=2)
    step = graph.outputs[0].node.inputs[0].qtype.scale
    np.testing.assert_allclose(session(model).run(None, feed), interpret(graph, feed), atol=step)


def test_another_rounding_rule_is_warned_of_by_name():
    with pytest.warns(UserWarning, match="rounding rule TFLITE_DOUBLE.*qnn.conv2d 'conv'") as seen:
        model = exported(network(rounding=qnn.Rounding.TFLITE_DOUBLE))
    assert "Conv" in operators(model)
    assert seen[0].filename == exported.__code__.co_filename


def test_a_scale_that_float32_does_not_hold_is_warned_of():
    x = qnn.input("x", (1, 2), QType("uint8", 0.1))
    w = qnn.const(np.ones((50, 2)), QType("int8", np.linspace(0.1, 0.2, 50), 0, 0))
    y = op.requantize(op.dense(x, w), QType("uint8", 0.5), rounding=EVEN)
    with pytest.warns(UserWarning, match="scales in float32"):
        exported(qnn.Graph([x], [y]))


def test_outputs_that_are_inputs_constants_or_repeated():
    x = qnn.input("x", (2, 3), "float32")
    y = op.nn.Relu()(x).named("y")
    graph = qnn.Graph([x], [y, x, op.transpose(op.transpose(y, (1, 0)), (1, 0)), qnn.const([7])])
    assert_reproduced(graph, random_feed(graph, np.random.default_rng(0)))
    assert [entry.name for entry in exported(qnn.Graph([x], [y, y])).graph.output] == ["y"]


def test_state_becomes_inputs_and_outputs():
    x, total = qnn.input("x", (2,), "int32"), qnn.input("total", (2,), "int32")
    graph = qnn.Graph([x], [total * 2], [State(total, total + x, np.int32([1, 1]))])
    with pytest.warns(UserWarning, match="ONNX has no state"):
        runner = session(exported(graph))
    feed = {"x": np.int32([3, 4])}
    (carried,) = runner.run(["total_next"], feed)
    assert_same(runner.run(None, {**feed, "total": carried}), np.int32([[8, 10], [7, 9]]))


def test_an_integer_lstm_is_exact():
    folder = Path(__file__).parents[2] / "cases" / "tflite"
    graph, arrays = qnn.load(folder / "lstm_int8.tflite"), np.load(folder / "lstm_int8.npz")
    with pytest.warns(UserWarning, match="ONNX has no state"):
        runner = session(exported(graph))
    got = runner.run(None, {graph.inputs[0].name: arrays["input_0"]})
    assert_same(got[:1], [arrays["output_0"]])


def test_a_refusal_leaves_the_old_file(tmp_path):
    @attrs.frozen
    class Opaque(Op):
        name = "acme.opaque"

        def infer(self, x):
            return x

    x, path = qnn.input("x", (2,), "float32"), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(qnn.UnsupportedError, match="ONNX cannot express acme.opaque"):
        qnn.save(qnn.Graph([x], [Opaque()(x)]), path)
    with pytest.raises(qnn.InputError, match="form is 'qlinear'; expected 'qdq' or 'qoperator'"):
        qnn.save(network(), path, form="qlinear")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [(path.name, b"old")]


def test_a_branch_may_read_a_moved_dequantize():
    x, taken = qnn.input("x", (2, 3), "float32"), qnn.input("taken", (), "bool")
    q = op.quantize(x, QType("uint8", 0.125, 128), rounding=EVEN)
    flat, inner = op.reshape(op.dequantize(q), (6,)), qnn.input("", (6,), "float32")
    bodies = (qnn.Graph([inner], [inner * factor]) for factor in (2, 3))
    graph = qnn.Graph([x, taken], prim.If(*bodies, ((6,),), ()).apply(taken, flat))
    data = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    assert_reproduced(graph, *({"x": data, "taken": np.array(each)} for each in (True, False)))

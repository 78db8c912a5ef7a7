"""Converters from outside, through the public decorators."""

import numpy as np
import onnx.parser
import pytest
from flatbuffers import flexbuffers

import qnn
from qnn.frontend import onnx as onnx_frontend
from qnn.frontend import tflite as tflite_frontend
from qnn.op import nn
from tests.support.tflite.models import Model

X = np.float32([-1, 2])


def onnx_file(node, functions=""):
    text = f"""<ir_version: 9, opset_import: ["": 18, "acme": 3]>
        g (float[2] x) => (float[2] y) {{ y = {node} }} {functions}"""
    return onnx.parser.parse_model(text).SerializeToString()


def tflite_file(name, options=None):
    model = Model()
    custom = flexbuffers.Dumps(options) if isinstance(options, dict) else options
    x = model.input((2,), "float32")
    return model.build(model.op(name, [x], model.tensor((2,), "float32"), custom=custom))


def times(x, factor):
    return nn.Mul()(x, qnn.const(factor, "float32"))


def test_an_onnx_converter_gets_attributes_and_its_domains_version(register):
    data = onnx_file("acme.Scale<by = 2.0>(x)")
    assert onnx_frontend.operator_support(data) == [("acme.Scale", 1, False)]
    scale = onnx_frontend.converter("acme.Scale")
    register(scale, lambda call: times(call.value(0), call.number("by") * call.opset))
    assert onnx_frontend.operator_support(data) == [("acme.Scale", 1, True)]
    assert qnn.interpret(data, X).tolist() == [-6, 12]
    with pytest.raises(qnn.UnsupportedError, match="the attribute 'mode' is not supported"):
        qnn.load(onnx_file("acme.Scale<by = 2.0, mode = 1>(x)"))


def test_an_onnx_override_falls_back_by_declining(register):
    def steep(call):
        alpha = call.number("alpha")
        return times(call.value(0), alpha) if alpha > 1 else call.decline("too flat")

    register(onnx_frontend.converter("LeakyRelu", "Relu"), steep)
    assert qnn.interpret(onnx_file("LeakyRelu<alpha = 3.0>(x)"), X).tolist() == [-3, 6]
    assert qnn.interpret(onnx_file("LeakyRelu<alpha = 0.5>(x)"), X).tolist() == [-0.5, 2]
    with pytest.raises(qnn.UnsupportedError, match="the attribute 'alpha' is not supported"):
        qnn.load(onnx_file("Relu<alpha = 0.5>(x)"))


def test_a_declined_onnx_node_takes_the_files_function_or_is_refused(register):
    register(onnx_frontend.converter("acme.Flip"), lambda call: call.decline("not today"))
    function = '<domain: "acme", opset_import: ["": 18]> Flip (a) => (b) { b = Neg(a) }'
    assert qnn.interpret(onnx_file("acme.Flip(x)", function), X).tolist() == [1, -2]
    with pytest.raises(qnn.UnsupportedError, match="Flip.*<lambda> declined: not today"):
        qnn.load(onnx_file("acme.Flip(x)"))


def test_a_tflite_converter_reads_custom_options(register):
    def scale(call):
        assert call.custom_option("mode", "plain") == "plain"
        assert call.out_type() == qnn.Tensor((2,), "float32")
        return times(call.input(0), call.custom_option("by"))

    register(tflite_frontend.converter("CUSTOM:Scale"), scale)
    assert "CUSTOM:Scale" in tflite_frontend.supported_operators()
    options = {"by": [2, 0.5], "mode": "plain", "_note": 1}
    assert qnn.interpret(tflite_file("Scale", options), X).tolist() == [-2, 1]
    for options, message in [
        (b"", "the option by is missing"),
        (b"\x07\xff\x24\x01", "its options are damaged"),
        ({"by": [[1]]}, "the option by is nested"),
        ({"by": 1, "offset": 1}, "the option offset is not supported"),
    ]:
        with pytest.raises(qnn.QnnError, match=f"CUSTOM:Scale 't1': {message}"):
            qnn.load(tflite_file("Scale", options))


def test_a_tflite_converter_reads_options_of_its_own_format(register):
    scale = tflite_frontend.converter("CUSTOM:Scale")
    register(scale, lambda call: times(call.input(0), call.custom_bytes[1]))
    assert qnn.interpret(tflite_file("Scale", b"\1\3"), X).tolist() == [-3, 6]


def test_a_tflite_override_falls_back_by_declining(register):
    def double(call):
        return times(call.input(0), 2) if call.name == "ABS" else call.decline("only ABS")

    register(tflite_frontend.converter("ABS", "NEG"), double)
    assert qnn.interpret(tflite_file("ABS"), X).tolist() == [-2, 4]
    assert qnn.interpret(tflite_file("NEG"), X).tolist() == [1, -2]


@pytest.mark.parametrize("answer", [None, X, [3]])
def test_an_answer_that_is_no_value_is_refused(register, answer):
    register(onnx_frontend.converter("Neg"), lambda call: answer)
    register(tflite_frontend.converter("NEG"), lambda call: answer)
    for data in (onnx_file("Neg(x)"), tflite_file("NEG")):
        with pytest.raises(qnn.ModelError, match="the converter .* returned .*; expected values"):
            qnn.load(data)


def test_a_name_that_could_never_match_is_refused():
    with pytest.raises(qnn.GraphError, match="'Scale' is no TFLite builtin"):
        tflite_frontend.converter("Scale")
    with pytest.raises(qnn.GraphError, match="expected names"):
        onnx_frontend.converter(times)

"""What the reader does not know, or a converter does not heed, is refused by name."""

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import qnn
from qnn.frontend.tflite import registry, supported_operators
from qnn.frontend.tflite.file.schema import NEWEST_VERSIONS
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.models import Model, pack, unpack


def layer(**options):
    model = Model()
    x, w = model.input((1, 4), "int8", 0.1), model.const(np.eye(4), "int8", 0.5, name="w")
    y = model.tensor((1, 4), "int8", 0.1, name="y")
    return model.build(
        model.op("FULLY_CONNECTED", [x, w, None], y, "FullyConnectedOptions", **options)
    )


@pytest.mark.parametrize(
    "kind",
    [
        "FullyConnectedOptions",
        "Operator",
        "OperatorCode",
        "Tensor",
        "QuantizationParameters",
        "Buffer",
    ],
)
def test_a_field_of_a_later_schema(monkeypatch, kind):
    def start(builder):
        builder.StartObject(21)
        builder.PrependInt32Slot(20, 1, 0)

    monkeypatch.setattr(schema, f"{kind}Start", start)
    with pytest.raises(qnn.UnsupportedError, match=f"the field 20 of {kind} is not supported"):
        qnn.load(layer())


def test_newer_fields_that_are_written_at_their_defaults(monkeypatch):
    class Builder(flatbuffers.Builder):
        def __init__(self, size):
            super().__init__(size)
            self.ForceDefaults(True)

    monkeypatch.setattr(flatbuffers, "Builder", Builder)
    assert_matches_oracle(layer(quant_spec=[]))


def test_an_external_buffer():
    root = unpack(layer())
    root.subgraphs[0].tensors[1].externalBuffer = 1
    with pytest.raises(qnn.UnsupportedError, match=r"'w'.*external_buffer"):
        qnn.load(pack(root))


@pytest.mark.parametrize("kind", ["CustomQuantization", "MultiAxisQuantization"])
def test_other_quantization_details(kind):
    root = unpack(layer())
    quantization = root.subgraphs[0].tensors[1].quantization
    quantization.detailsType = getattr(schema.QuantizationDetails, kind)
    quantization.details = getattr(schema, f"{kind}T")()
    with pytest.raises(qnn.UnsupportedError, match=f"'w': {kind}"):
        qnn.load(pack(root))


def test_a_later_version():
    root = unpack(layer())
    root.operatorCodes[0].version = NEWEST_VERSIONS["FULLY_CONNECTED"]
    assert_matches_oracle(pack(root))
    root.operatorCodes[0].version = 99
    with pytest.raises(qnn.UnsupportedError, match="FULLY_CONNECTED 'y': version 99"):
        qnn.load(pack(root))


def test_the_newest_versions_are_those_of_litert():
    assert sorted(NEWEST_VERSIONS) == supported_operators()
    root = unpack(layer())
    for name in filter(lambda name: ":" not in name, NEWEST_VERSIONS):
        code = getattr(schema.BuiltinOperator, name)
        root.operatorCodes[1:] = [schema.OperatorCodeT(min(code, 127), None, 0, code)]
        root.operatorCodes[1].version = NEWEST_VERSIONS[name]
        Interpreter(model_content=pack(root))
        root.operatorCodes[1].version += 1
        with pytest.raises(ValueError, match="version"):
            Interpreter(model_content=pack(root))


def test_an_option_that_the_converter_does_not_read(monkeypatch):
    monkeypatch.setattr(registry.CONVERTERS, "find", lambda name: [lambda call: call.input()])
    qnn.load(layer())
    with pytest.raises(qnn.UnsupportedError, match="'y': the option keep_num_dims"):
        qnn.load(layer(keep_num_dims=True))


def test_the_options_of_another_operator():
    def product(**options):
        model = Model()
        x, y = model.input((9,), "float32"), model.tensor((9,), "float32")
        return model.build(model.op("MUL", [x, model.const(2.0)], y, "AddOptions", **options))

    assert_matches_oracle(product())
    with pytest.raises(qnn.UnsupportedError, match=r"fused_activation_function.*another operator"):
        qnn.load(product(fused_activation_function=1))

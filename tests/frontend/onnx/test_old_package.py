"""What loads when the installed onnx package is older than the file."""

import numpy as np
import onnx
import pytest

import qnn


def model(op_type, opset):
    header = f'<ir_version: 10, opset_import: ["": {opset}]>'
    text = f"{header} g (float[2] x) => (float[2] y) {{ y = {op_type}(x) }}"
    return onnx.parser.parse_model(text).SerializeToString()


def test_only_the_packages_own_definitions_need_a_newer_one(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 24)
    assert qnn.interpret(qnn.load(model("Relu", 29)), np.float32([-1, 2])).tolist() == [0, 2]
    with pytest.raises(qnn.UnsupportedError, match="Celu.*pip install --upgrade onnx"):
        qnn.load(model("Celu", 29))
    with pytest.raises(qnn.UnsupportedError, match="opset 30 is unknown"):
        qnn.load(model("Relu", 30))

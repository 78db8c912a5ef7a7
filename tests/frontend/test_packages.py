"""Reading a model imports only the parts of its schema package that it needs."""

import subprocess
import sys

import numpy as np
import pytest

import qnn

_CHILD = """
import sys, qnn
path, package = sys.argv[1:]
first = qnn.load(path)
assert not [name for name in sys.modules if name.partition(".")[0] in (package, "ml_dtypes")]
whole = __import__(package)
assert str(qnn.load(path)) == str(first)
if package == "onnx":
    from qnn.frontend.onnx.file.structure import parse_model
    model = parse_model(open(path, "rb").read())
    assert type(model) is whole.ModelProto
    whole.checker.check_model(model)
"""


@pytest.mark.parametrize("package", ["onnx", "tflite"])
def test_the_package_stays_unimported_and_works_afterwards(package, tmp_path):
    x = qnn.input("x", (1, 8, 8, 3), "float32")
    y = qnn.op.nn.Conv2d()(x, qnn.const(np.ones((4, 3, 3, 3), np.float32)))
    qnn.save(qnn.Graph([x], [y]), path := tmp_path / f"model.{package}")
    subprocess.run([sys.executable, "-c", _CHILD, path, package], check=True, timeout=120)

"""Small files under the names that the examples in the docs use."""

import shutil
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import qnn
from qnn.cli.digits import load_digits
from tests.support.language_models import write_model
from tests.support.processes import ROOT
from tests.support.small_graphs import random_input

_CLASSIFIER = """
<ir_version: 8, opset_import: ["": 17]>
classifier (float[batch, 3, 224, 224] image) => (float[batch, 2] logits)
<float[2, 3, 1, 1] w = {1, -2, 0.5, 0.25, 1, -1}>
{
    features = Conv<strides = [32, 32]>(image, w)
    pooled = GlobalAveragePool(features)
    logits = Flatten(pooled)
}
"""


def write_stand_ins():
    """Fill the working directory."""
    shutil.copy(ROOT / "tests/cases/tflite/conv_pad_zero_point.tflite", "model.tflite")
    x = random_input(qnn.load("model.tflite"))
    np.save("x.npy", x)
    x.tofile("input.bin")

    digits = load_digits()
    qnn.save(digits.graph, "model.onnx")
    np.savez("calibration.npz", x=digits.calibration)
    np.savez("test.npz", x=digits.test[:50], y=digits.labels[:50])

    onnx.save(onnx.parser.parse_model(_CLASSIFIER), "resnet18.onnx")
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, 30, 40, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{index}.jpg")

    write_model("model.gguf", kind="F16", layers=1)
    Path("text.txt").write_text("Once upon a time, in the 12th year. " * 9)

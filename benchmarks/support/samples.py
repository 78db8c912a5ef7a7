"""The float classifiers that the quantization benchmarks use, and how each is fed.

Calibration and evaluation never share a sample.
"""

import functools
import io
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np
from PIL import Image

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


@functools.cache
def pixels(folder, name):
    """Calibration images, evaluation images, and the labels of the latter."""
    data = dict(np.load(Path(folder, f"{name}.npz")))
    if "x_calibration" in data:
        return data["x_calibration"], data["x"], data["y"]
    if "jpeg" in data:
        files = np.split(data["jpeg"], data["offsets"][1:-1])
        data["x"] = np.stack([Image.open(io.BytesIO(file.tobytes())) for file in files])
    calibrates = np.arange(len(data["y"])) % (10 if "jpeg" in data else 5) == 0
    return data["x"][calibrates], data["x"][~calibrates], data["y"][~calibrates]


@attrs.frozen
class Task:
    data: str
    convert: Callable = lambda x: x
    first_class: int = 0

    def load(self, folder, shape):
        """Return functions that yield the calibration and evaluation inputs, and the labels."""
        calibration, evaluation, labels = pixels(folder, self.data)

        def inputs(images):
            for image in images:
                x = self.convert(image.astype(np.float32))
                yield np.ascontiguousarray(x).reshape(1, *shape[1:])

        return lambda: inputs(calibration), lambda: inputs(evaluation), labels + self.first_class


TORCHVISION = Task("imagenet_sample", lambda x: ((x / 255 - MEAN) / STD).transpose(2, 0, 1))
TASKS = {
    "resnet18_float": TORCHVISION,
    "resnet50_float": TORCHVISION,
    "mlperf_resnet8_float": Task("cifar10"),
    "mlperf_resnet_large_float": Task("cifar10"),
    "mlperf_vww_float": Task("vww", lambda x: x / 255),
    "mobilenet_v1_025_224_float": Task("imagenet_sample", lambda x: x / 127.5 - 1, 1),
    "tinymaix_mnist_resnet_float": Task("mnist", lambda x: x / 255),
    "tflm_mnist_lstm_float": Task("mnist", lambda x: x / 255),
    "mnist_float": Task("mnist", lambda x: x / 255),
}

import numpy as np
import pytest

import qnn
from benchmarks.support.samples import TASKS


@pytest.mark.parametrize("name", ["mlperf_resnet8_float", "tflm_mnist_lstm_float"])
def test_default_options_keep_the_accuracy(corpus, name):
    graph = qnn.load(corpus / "models" / f"{name}.tflite")
    calibration, evaluation, labels = TASKS[name].load(corpus / "data", graph.inputs[0].shape)
    quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, calibration()))

    def accuracy(model):
        return np.mean([model.reset() or model(x).argmax() for x in evaluation()] == labels)

    assert accuracy(qnn.compile(quantized)) >= accuracy(qnn.compile(graph)) - 0.01
    floats = [node.op.name for node in quantized.nodes if node.op.name.startswith("nn.")]
    assert floats == ["nn.softmax"]  # a float output is not rounded

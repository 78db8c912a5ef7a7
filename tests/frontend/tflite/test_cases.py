"""Small files that each pin down one rule; tests/cases/tflite/INDEX.tsv says which."""

from pathlib import Path

import numpy as np
import pytest

import qnn

FOLDER = Path(__file__).parents[2] / "cases" / "tflite"
CASES = sorted(path for path in FOLDER.glob("*.tflite") if path.stem != "fc_quant_spec")


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("native", [False, True], ids=["interpreted", "native"])
def test_a_case_gives_the_stored_outputs(path, native):
    graph, stored = qnn.load(path), np.load(path.with_suffix(".npz"))
    inputs = [stored[f"input_{index}"] for index in range(len(graph.inputs))]
    y = qnn.compile(graph, threads=1)(*inputs) if native else qnn.interpret(graph, *inputs)
    for index, output in enumerate(y if isinstance(y, tuple) else [y]):
        np.testing.assert_array_equal(output, stored[f"output_{index}"], strict=True)


def test_a_layer_with_a_quant_spec_is_refused():
    with pytest.raises(qnn.UnsupportedError, match=r"FULLY_CONNECTED.*quant_spec"):
        qnn.load(FOLDER / "fc_quant_spec.tflite")


def test_a_convolution_keeps_its_accumulator_apart():
    graph = qnn.load(FOLDER / "conv_pad_zero_point.tflite")
    assert [node.op.name for node in graph.nodes] == ["qnn.conv2d", "qnn.requantize"]


def test_an_lstm_is_one_node_that_lowers_to_one_loop():
    graph = qnn.load(FOLDER / "lstm_int8.tflite")
    assert [n.op.name for n in graph.nodes if n.op.name != "prim.transpose"] == ["qnn.lstm"]
    names = [node.op.name for node in qnn.transform.canonicalize(graph).nodes]
    assert names.count("prim.scan") == 1
    assert names.count("prim.matmul") == 1, "the input projection is outside the loop"

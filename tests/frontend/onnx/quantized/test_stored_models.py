"""Files with known results, and real models against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import qnn
from tests.support.onnx.quantized import assert_same, run_ort

CASES = sorted((Path(__file__).parents[3] / "cases" / "onnx").glob("*.onnx"))
#: Their float sums or sines round otherwise than ONNX Runtime's.
ROUNDED = {"contrib_explicit_default", "if_other_branch_invalid", "range_of_data"}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_a_case_gives_its_stored_results(path):
    graph, arrays = qnn.load(path), np.load(path.with_suffix(".npz"))
    inputs = [arrays[f"input_{at}"] for at in range(len(graph.inputs))]
    expected = [arrays[f"output_{at}"] for at in range(len(graph.outputs))]
    for got in (qnn.interpret(graph, *inputs), qnn.compile(graph)(*inputs)):
        if path.stem in ROUNDED:
            np.testing.assert_allclose(got, *expected, atol=1e-6, strict=True)
        else:
            assert_same(got if isinstance(got, tuple) else [got], expected)


@pytest.mark.parametrize("name", ["micro_kws_qdq.onnx", "micro_kws_qoperator.onnx"])
def test_a_real_model_is_integer_and_exact(corpus, name):
    graph = qnn.load(corpus / "models" / name)
    assert not [node for node in graph.nodes if node.op.name.startswith("nn.")]
    model, source = qnn.compile(graph), onnx.load(corpus / "models" / name)
    for x in np.random.default_rng(0).uniform(0, 1, (10, 1, 1960)).astype(np.float32) ** 4 * 26:
        assert_same([model(x)], run_ort(source, {graph.inputs[0].name: x}))

"""Quantizing and exporting models with the ops that the importers share."""

import attrs
import numpy as np
import onnx
import pytest

import qnn
from tests.support.onnx.quantized import session
from tests.support.onnx.text import load, model, normal

CASES = {
    "blocks": "c = Conv(x, w) d = DepthToSpace<blocksize=2>(c) y = Conv(d, v)",
    "volume": "c = Conv(x, w) u = Unsqueeze(c, one) y = Conv<pads=[1,0,0,1,0,0]>(u, deep)",
    "gather": "c = Conv(x, w) g = GatherND(c, picks) y = Conv(g, w)",
    "sort": "c = Conv(x, w) t, i = TopK(c, four) s = CumSum(t, axis) y = Conv(s, w)",
    "scatter": "c = Conv(x, w) s = ScatterND(c, picks, x) y = Conv(s, w)",
    "mask": "c = Conv(x, w) n = NonZero(mask) t = Transpose(n) g = GatherND(c, t) y = Conv(g, w)",
    "regions": "c = Conv(x, w) r = RoiAlign<output_width=2>(c, boxes, images) y = Conv(r, w)",
}
CONSTANTS = {
    "w": (4, 4, 1, 1),
    "v": (3, 1, 3, 3),
    "deep": (2, 1, 3, 2, 2),
    "one": [1],
    "four": [4],
    "axis": np.array(2),
    "picks": [[1], [0]],
    "images": [1, 0],
}
INPUTS = "float[2, 4, 5, 6] x, bool[2] mask, float[2, 4] boxes"


@pytest.mark.parametrize("name", CASES)
def test_the_layers_around_an_op_are_quantized_and_exported(name, tmp_path):
    graph = load(model(INPUTS, CASES[name], **CONSTANTS))
    boxes = np.float32([[0, 0, 5, 4], [1, 1, 3, 2]])
    calls = [(normal(2, 4, 5, 6, seed=at), np.array([at % 2, 1], bool), boxes) for at in range(4)]
    quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, calls))
    assert [node.op.name for node in quantized.nodes].count("qnn.conv2d") == 2
    wanted, got = (qnn.interpret(each, *calls[0]) for each in (graph, quantized))
    np.testing.assert_allclose(got, wanted, atol=0.05 * np.abs(wanted).max())
    qnn.save(quantized, tmp_path / "model.onnx")
    oracle = session(onnx.load(tmp_path / "model.onnx"))
    (exported,) = oracle.run(None, dict(zip(("x", "mask", "boxes"), calls[0], strict=True)))
    np.testing.assert_allclose(exported, got, atol=0.02 * np.abs(wanted).max())


def test_a_profile_may_lack_a_tensor_that_is_only_moved():
    graph = load(
        model("float[1, 4, 5, 6] x", "c = Concat<axis=2>(x, x) y = Conv(c, w)", **CONSTANTS)
    )
    x = normal(1, 4, 5, 6)
    whole = qnn.ptq.profile(graph, [x])
    lacking = attrs.evolve(whole, tensors={k: v for k, v in whole.tensors.items() if k != "c"})
    results = [qnn.interpret(qnn.ptq.quantize(graph, each), x) for each in (whole, lacking)]
    np.testing.assert_array_equal(*results)

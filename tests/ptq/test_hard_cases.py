"""Small models on which plain quantization fails. INDEX.tsv gives what each must reach."""

import csv
import warnings
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import qnn
from qnn.ir.graph import all_nodes
from qnn.op import nn
from qnn.ptq.source.layers import is_layer
from tests.support import float_networks as nets

FOLDER = Path(__file__).parents[1] / "cases/quantizing"
with open(FOLDER / "INDEX.tsv") as index:
    CASES = {row["name"]: row for row in csv.DictReader(index, delimiter="\t")}


def arrays(name, role):
    stored = np.load(FOLDER / f"{name}.npz")
    return [stored[key] for key in sorted(stored) if key.startswith(role)]


def samples(name, role):
    return list(zip(*arrays(name, role), strict=True))


def least_snr(name, run):
    got = zip(*(run(inputs) for inputs in samples(name, "input")), strict=True)
    pairs = zip(arrays(name, "output"), got, strict=True)
    pairs = [(wanted.astype(float), np.array(found, float)) for wanted, found in pairs]
    return min(10 * np.log10((a**2).sum() / ((a - b) ** 2).sum()) for a, b in pairs)


@pytest.mark.parametrize("with_batches", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_defaults_reach_the_index(name, with_batches, tmp_path):
    case, graph = CASES[name], qnn.load(FOLDER / f"{name}.onnx")
    batches = samples(name, "calibration")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qnn.ptq.QuantizationWarning)
        quantized = qnn.ptq.quantize(
            graph,
            qnn.ptq.profile(graph, batches),
            precision=case["precision"] or "int8",
            batches=batches if with_batches else None,
        )
    doubts = [str(each.message) for each in caught]
    if name == "state_zero_in_calibration":
        assert len(doubts) == 1 and "'s' never varied" in doubts[0]
        return
    assert not doubts
    assert sum(map(is_layer, all_nodes(quantized))) <= int(case["float_layers"])
    model, names = qnn.compile(quantized), [x.name for x in graph.inputs]
    ours = least_snr(name, lambda given: model.run(dict(zip(names, given, strict=True))).values())
    qnn.save(quantized, tmp_path / "q.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(tmp_path / "q.onnx", options)
    theirs = least_snr(name, lambda given: session.run(None, dict(zip(names, given, strict=True))))
    assert min(ours, theirs) >= float(case["least_db"])


def test_a_profile_of_version_1_serves_weights_that_a_cast_rounds():
    profile = qnn.ptq.Profile.load(Path(__file__).parent / "version1/fp16_model.profile.json")
    with pytest.warns(qnn.ptq.QuantizationWarning, match="version 1"):
        quantized = qnn.ptq.quantize(qnn.load(FOLDER / "fp16_model.onnx"), profile)
    assert least_snr("fp16_model", lambda given: [qnn.interpret(quantized, *given)]) >= 33


@pytest.mark.parametrize("kept", [[], ["log"]])
def test_tflite_warns_of_what_feeds_a_logarithm(kept):
    graph = qnn.load(FOLDER / "logmel_front_end.onnx")
    profile = qnn.ptq.profile(graph, samples("logmel_front_end", "calibration"))
    with pytest.warns(qnn.ptq.QuantizationWarning, match="a logarithm reads.*in float"):
        qnn.ptq.quantize(graph, profile, arithmetic="tflite", keep_float=kept)


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({}, True),
        ({"keep_float": ["dense"]}, True),
        ({"keep_float": ["cumulative"]}, False),
        ({"keep_float": ["sums"]}, False),
        ({"keep_float": ["sums"], "max_error": 1e-6}, False),
    ],
)
def test_tflite_warns_only_of_floats_that_nobody_asked_for(options, warns):
    x = qnn.input("x", (16, 8), "float32")
    graph = qnn.Graph([x], [nn.Cumulative(1)(nets.dense("d", x, 8)).named("sums")])
    batches = [np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)]
    profile = qnn.ptq.profile(graph, batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qnn.ptq.quantize(graph, profile, arithmetic="tflite", batches=batches, **options)
    assert [each.filename for each in caught] == [__file__] * warns
    assert all("no integer form of cumulative here" in str(each.message) for each in caught)


def test_tflite_does_not_round_a_move_between_float_ops():
    b, x = qnn.Builder(), qnn.input("x", (16, 8), "float32")
    whole = b.round(b.abs(x) * 3, "floor")
    index = b.cast(b.select(b.lt(whole, 7), whole, 7), "int32")
    graph = qnn.Graph([x], [index, nets.dense("d", x, 8)])
    batch = np.random.default_rng(0).normal(size=(16, 8)).astype(np.float32)
    with pytest.warns(qnn.ptq.QuantizationWarning, match="no integer form of prim.abs"):
        quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, [batch]), arithmetic="tflite")
    expected = np.minimum(np.floor(np.abs(batch) * 3), 7)
    np.testing.assert_array_equal(qnn.interpret(quantized, batch)[0], expected)


def test_the_way_back_keeps_float16_ports(tmp_path):
    graph = qnn.load(FOLDER / "fp16_model.onnx")
    profile = qnn.ptq.profile(graph, samples("fp16_model", "calibration"))
    qnn.save(qnn.ptq.to_float(qnn.ptq.quantize(graph, profile)), tmp_path / "back.onnx")
    source, back = (
        onnx.load(x).graph for x in (FOLDER / "fp16_model.onnx", tmp_path / "back.onnx")
    )
    types = [[x.type.tensor_type.elem_type for x in (*g.input, *g.output)] for g in (source, back)]
    assert types[0] == types[1] and onnx.TensorProto.FLOAT16 in types[0]


def test_outputs_whose_size_changes_with_rounding_are_measured():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[n, 2] x) => (float[k, 2] y) <float[2, 2] w = {1, 0.3, -0.7, 1}, float c = {0}> {
            s = MatMul(x, w)
            top = ReduceMax<axes = [1], keepdims = 0>(s)
            kept = Greater(top, c)
            y = Compress<axis = 0>(s, kept)
        }""")
    graph = qnn.load(model.SerializeToString())
    batches = [np.random.default_rng(0).normal(size=(2000, 2)).astype("f")]
    with warnings.catch_warnings(action="ignore"):
        quantized = qnn.ptq.quantize(graph, qnn.ptq.profile(graph, batches), batches=batches)
    assert len(qnn.interpret(quantized, *batches)) != len(qnn.interpret(graph, *batches))
    assert qnn.ptq.compare(graph, quantized, batches).outputs[0].differing > 0


@pytest.mark.filterwarnings("ignore::qnn.ptq.QuantizationWarning")
@pytest.mark.parametrize("name", ["conv_3d_transpose", "rfft2d", "segment_sum"])
def test_a_profile_of_version_1_serves_operators_that_it_knows_by_other_steps(name):
    stem = Path(__file__).parent / "version1" / name
    graph = qnn.load(stem.with_suffix(".tflite"))
    quantized = qnn.ptq.quantize(graph, qnn.ptq.Profile.load(stem.with_suffix(".profile.json")))
    x = np.random.default_rng(0).uniform(0.1, 0.9, graph.inputs[0].shape).astype("f")
    wanted, found = (np.array(qnn.interpret(each, x)) for each in (graph, quantized))
    assert np.linalg.norm(wanted - found) < 0.02 * np.linalg.norm(wanted)


def test_an_op_whose_lowering_needs_a_size_is_profiled_whole():
    x = qnn.input("x", (1, "height", 4, 1), "float32")
    graph = qnn.Graph([x], [nn.Resize((1, 2, 4, 1), antialias=True)(x).named("y")])
    profile = qnn.ptq.profile(graph, [np.full((1, 6, 4, 1), 3, np.float32)])
    assert profile.tensors["y"].high == pytest.approx(3)

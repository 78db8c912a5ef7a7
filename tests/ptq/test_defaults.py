"""What `quantize` does unasked: equalizing, sparing, raising, rounding and warning."""

import numpy as np
import onnxruntime
import pytest

import qnn
from qnn.op import nn
from qnn.ptq import QuantizationWarning, compare, quantize, scaling_factors
from qnn.ptq.quantizer.fallback import raising
from qnn.ptq.quantizer.rescaling.noise import Estimate
from qnn.ptq.source.naming import short_name
from tests.support import float_networks as nets
from tests.support.float_networks import data, error, float_ops, op_names, profile_of

GAINS = np.float32(2.0 ** np.arange(-7, 1))


def graph_of(function, *shape):
    x = qnn.input("x", shape, "float32")
    return qnn.Graph([x], [function(x)])


def number(value):
    return qnn.const(value, "float32")


def uneven(between):
    """Two layers, with channels 128-fold apart between them."""

    def network(x):
        first, second = (nets.weights(name, 8, 8).data for name in "ab")
        x = nn.Dense()(x, qnn.const(first * GAINS[:, None], name="a.w")).named("a")
        x = between(x).named("between")
        return nn.Dense()(x, qnn.const(second / GAINS, name="b.w")).named("b")

    return graph_of(network, 1, 64, 8)


@pytest.mark.parametrize("arithmetic", ["onnxruntime", "tflite"])
@pytest.mark.parametrize("op", [nn.Relu(), nn.Clip(0, 6), nn.LeakyRelu(0.1)], ids=str)
def test_equalizing_through_a_relu_adds_no_op(op, arithmetic):
    graph = uneven(op)
    profile = profile_of(graph, data(graph, 64))
    with pytest.warns(QuantizationWarning, match="too coarse"):
        plain = quantize(graph, profile, arithmetic=arithmetic, equalize=False)
    equalized = quantize(graph, profile, arithmetic=arithmetic)
    assert error(graph, equalized) < min(0.04, error(graph, plain) / 4)
    assert op_names(equalized) == op_names(plain)
    assert scaling_factors(equalized).keys() == scaling_factors(plain).keys()
    found = {each.name: each.snr for each in compare(graph, equalized, data(graph, 4)).tensors}
    assert found["between"] > 30


@pytest.mark.parametrize("op", [nn.Gelu(), nn.HardSwish(), nn.Tanh()], ids=str)
def test_equalizing_after_any_other_function(op):
    graph = uneven(op)
    assert error(graph, quantize(graph, profile_of(graph, data(graph, 64)))) < 0.04


def test_the_outliers_of_a_norm_move_into_the_weights():
    def network(x):
        x = nn.LayerNorm((-1,))(x, number(1 / GAINS), number(100 * (GAINS < 0.01))).named("norm")
        return nn.Dense()(x, qnn.const(nets.weights("w", 8, 8).data * GAINS))

    graph = graph_of(network, 1, 64, 8)
    quantized = quantize(graph, profile_of(graph, data(graph, 64)))
    assert float_ops(quantized) == ["nn.layer_norm"] and error(graph, quantized) < 0.02


def test_scales_and_shifts_fold_into_the_next_layer():
    def network(x):
        x = nn.Relu()(nets.dense("a", x, 8))
        return nets.dense("b", nn.Sub()(number(3), nn.Div()(x, number(GAINS))), 8)

    graph = graph_of(network, 1, 64, 8)
    quantized = quantize(graph, profile_of(graph, data(graph, 16)))
    assert not float_ops(quantized) and error(graph, quantized) < 0.02


def test_a_chain_is_rounded_once_however_it_is_spelled():
    def spelled_out(x):
        return nn.Div()(nn.Mul()(x, nn.Clip(0, 6)(nn.Add()(x, number(3)))), number(6))

    errors = []
    for chain in (nn.HardSwish(), spelled_out):
        graph = graph_of(lambda x, f=chain: nets.dense("b", f(nets.dense("a", x, 8)), 8), 1, 64, 8)
        quantized = quantize(graph, profile_of(graph), equalize=False)
        assert sum(name.endswith((".quantize", ".requantize")) for name in op_names(quantized)) == 2
        errors.append(error(graph, quantized))
    assert errors[0] == pytest.approx(errors[1], rel=0.01)


def test_an_output_is_not_rounded_and_keeps_its_scaling_factor(tmp_path):
    graph = graph_of(lambda x: nn.Softmax()(nets.dense("logits", x, 4)).named("y"), 512, 8)
    quantized = quantize(graph, profile_of(graph))
    assert len(np.unique(qnn.interpret(quantized, *data(graph, 1)[0]))) > 1000
    qnn.save(quantized, tmp_path / "q.qnn")
    factors = scaling_factors(qnn.load(tmp_path / "q.qnn"))
    assert (factors["logits"].dtype, factors["y"].scale) == ("int8", 1 / 256)


def per_token(graph):
    return [node.name for node in graph.nodes if node.op.name == "qnn.hybrid_dense"]


def with_rare_huge_rows():
    """Seven layers. No rescaling of channels helps "d", whose input has a few huge rows."""
    rows = np.float32(np.where(np.arange(512) == 0, 300, 1))[:, None]

    def network(x):
        for name in "abcdefg":
            x = nn.Mul()(x, number(rows)) if name == "d" else x
            x = nets.dense(name, x, 8)
            x = nn.Div()(x, number(rows)) if name == "d" else x
        return x

    return graph_of(network, 1, 512, 8)


def test_a_layer_that_stays_coarse_is_raised_or_named():
    graph = with_rare_huge_rows()
    profile, batches = profile_of(graph, data(graph, 16)), data(graph, 16)
    raised = quantize(graph, profile)
    assert "d" in per_token(raised) and error(graph, raised) < 0.06
    with pytest.warns(QuantizationWarning, match="is poor.*most of it from 'd'.*keep_float"):
        poor = quantize(graph, profile, equalize=False, batches=batches)
    assert error(graph, poor) > 0.2


def test_a_layer_goes_to_float_if_the_others_cannot_make_up_for_its_noise():
    layers = {name: Estimate(1e-4, 0.9e-4, name) for name in "abc"}
    layers |= {"d": Estimate(1e-2, 1e-3, "d"), "e": Estimate(1e-2, 0.5e-5, "e")}
    assert raising.per_token(layers, ["d", "e"]) == {"a", "e"}


def with_huge_tokens():
    """Seven layers with heavy-tailed tokens, which are worst ahead of "d"."""
    sizes = np.where(np.arange(256) == 0, 1, 0)[:, None]

    def network(x):
        for name in "abcdefg":
            rows = number(1 + sizes * (100 if name == "d" else 8))
            x = nn.Div()(nets.dense(name, nn.Mul()(x, rows), 16), rows)
        return x

    return graph_of(network, 1, 256, 16)


@pytest.mark.parametrize("with_batches", [False, True])
def test_a_few_huge_tokens_cost_a_scale_for_each_and_no_float_layer(with_batches, tmp_path):
    graph = with_huge_tokens()
    batches = data(graph, 16)
    profile, options = profile_of(graph, batches), {"batches": batches if with_batches else None}
    quantized = quantize(graph, profile, **options)
    assert "d" in per_token(quantized) and "nn.dense" not in op_names(quantized)
    in_float = quantize(graph, profile, keep_float=["d"], equalize=False)
    assert error(graph, quantized) < error(graph, in_float)
    assert "d.w" in scaling_factors(quantized)
    assert "d" in {each.name for each in compare(graph, quantized, batches[:2]).tensors}
    assert error(graph, qnn.ptq.to_float(quantized)) < error(graph, quantized)

    (x,), expected = batches[0], qnn.interpret(quantized, *batches[0])
    qnn.save(quantized, tmp_path / "q.qnn")
    np.testing.assert_array_equal(qnn.interpret(qnn.load(tmp_path / "q.qnn"), x), expected)
    qnn.save(quantized, tmp_path / "q.onnx")
    exact = onnxruntime.SessionOptions()
    exact.add_session_config_entry("session.x64quantprecision", "1")
    (found,) = onnxruntime.InferenceSession(tmp_path / "q.onnx", exact).run(None, {"x": x})
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.filterwarnings("ignore::qnn.ptq.QuantizationWarning")
@pytest.mark.parametrize(
    "options",
    [{"arithmetic": "tflite"}, {"keep_float": ["d"]}, {"fallback": "int16"}, {"equalize": False}],
    ids=str,
)
def test_what_was_asked_for_is_not_scaled_by_token(options):
    graph = with_huge_tokens()
    assert "d" not in per_token(quantize(graph, profile_of(graph, data(graph, 16)), **options))


def test_a_feature_that_the_profile_never_met_is_not_clipped():
    """Most of the channels are weak, a few are strong, and the first fires only on other data."""
    sizes = np.float32([0.02, 1, 1, 1, 1, *[0.1] * 11])

    def network(x):
        x = nn.Conv2d()(x, number(np.eye(16).reshape(16, 1, 1, 16)))
        return nn.Conv2d()(nn.HardSwish()(x), nets.weights("w", 8, 1, 1, 16))

    graph = graph_of(network, 1, 16, 16, 16)
    seen = [(x * sizes,) for (x,) in data(graph, 16)]
    quantized = quantize(graph, profile_of(graph, seen))
    (x,) = seen[0]
    x[0, ::2, :, 0] = 2
    assert error(graph, quantized, [(x,)]) < 0.03


def test_batches_find_a_layer_that_the_profile_cannot():
    """The layer d takes the small differences of channels that are nearly equal."""

    def network(x):
        for name in "abc":
            x = nets.dense(name, x, 8)
        x = nn.Dense()(x, number(1 + np.eye(8) / 8)).named("alike")
        x = nn.Dense()(x, number(8 * np.eye(8) - 1)).named("d")
        return nets.dense("f", nets.dense("e", x, 8), 8)

    graph = graph_of(network, 1, 64, 8)
    batches = data(graph, 16)
    profile = profile_of(graph, batches)
    tried = quantize(graph, profile, batches=batches)
    assert [n.name for n in tried.nodes if n.op.name == "nn.dense"] == ["d"]
    assert error(graph, tried) < error(graph, quantize(graph, profile)) / 2


def test_the_report_names_the_cause_and_its_cure():
    graph = uneven(nn.Relu())
    with pytest.warns(QuantizationWarning):
        quantized = quantize(graph, profile_of(graph, data(graph, 16)), equalize=False)
    worst = compare(graph, quantized, data(graph, 16)).causes[0]
    assert (worst.name, worst.cure, worst.share > 0.9) == ("b", "--keep-float b", True)


def test_keep_float_takes_a_short_name():
    name = "model/" * 9 + "dense/Relu;model/dense/BiasAdd"
    graph = graph_of(lambda x: nets.dense(name, x, 4), 16, 8)
    assert len(short_name(name)) <= 48 and short_name(name).endswith("dense/Relu")
    assert op_names(quantize(graph, profile_of(graph), keep_float=[short_name(name)])) == [
        "nn.dense"
    ]


@pytest.mark.parametrize("groups", [1, 16])
def test_batches_round_weights_against_the_output(groups):
    """Neighbouring inputs are nearly equal, so one weight can make up for another."""
    op = nn.Conv2d(padding=(1, 1, 1, 1), groups=groups)
    graph = graph_of(lambda x: nets.layer("y", op, x, 16, 3, 3, 16 // groups), 1, 12, 12, 16)
    random = np.random.default_rng(0)
    batches = [np.full((1, 12, 12, 16), level, "f") for level in random.integers(-127, 128, 64)]
    batches += [np.full((1, 12, 12, 16), level, "f") for level in (-128, 127)]
    profile, fed = profile_of(graph, batches), [(x,) for x in batches]
    errors = [error(graph, quantize(graph, profile, batches=b), fed) for b in (None, iter(batches))]
    assert errors[1] < 0.7 * errors[0]


def test_too_few_samples_draw_a_warning():
    graph = graph_of(lambda x: nets.dense("y", x, 4), 1, 8)
    with pytest.warns(QuantizationWarning, match=r"too few samples \(3\)"):
        quantize(graph, profile_of(graph, data(graph, 3)))


@pytest.mark.parametrize("other_reader", ["output", "layer"])
def test_equalizing_leaves_a_tensor_alone_for_its_other_readers(other_reader):
    def wide(name, x):
        return nn.Dense()(x, qnn.const(nets.weights(name, 8, 8).data / GAINS))

    def network(x):
        shared = nn.Dense()(x, qnn.const(nets.weights("a", 8, 8).data * GAINS[:, None])).named("a")
        first = wide("b", nn.Mul()(shared, number(2)))
        if other_reader == "layer":
            return nn.Add()(first, wide("c", nn.Mul()(shared, number(-3))))
        return nn.Add()(first, nn.Div()(shared, number(GAINS)))

    graph = graph_of(network, 1, 64, 8)
    assert error(graph, quantize(graph, profile_of(graph, data(graph, 64)))) < 0.04


def test_tflite_rounds_a_spelled_out_function_once():
    def spelled_out(x):
        return nn.Mul()(nn.Mul()(x, number(1 / 6)), nn.Clip(0, 6)(nn.Add()(number(3), x)))

    def another(x):
        return nn.Mul()(nn.Mul()(x, number(1 / 6)), nn.Clip(0, 20)(nn.Add()(number(3), x)))

    ops = []
    for chain in (nn.HardSwish(), spelled_out, another):
        graph = graph_of(lambda x, f=chain: nets.dense("b", f(nets.dense("a", x, 8)), 8), 1, 64, 8)
        quantized = quantize(graph, profile_of(graph), arithmetic="tflite")
        assert error(graph, quantized) < 0.05
        ops.append(op_names(quantized))
    assert ops[0] == ops[1] != ops[2]


@pytest.mark.parametrize("side", ["dense", "left", "right"])
def test_tflite_folds_a_division_into_the_layer_before(side):
    w, column = nets.weights("w", 8, 8).data * GAINS[:, None], number(GAINS[:, None])

    def network(x):
        if side == "left":
            return nn.Div()(nn.MatMul()(number(w), x), column)
        if side == "right":
            return nn.Div()(nn.MatMul()(x, number(w.T)), number(GAINS))
        return nn.Sub()(nn.Div()(nn.Dense()(x, number(w)), number(GAINS)), number(GAINS))

    graph = graph_of(network, 8, 8, 8)
    assert error(graph, quantize(graph, profile_of(graph), arithmetic="tflite")) < 0.03


def test_integer_ports_keep_the_scaling_factors():
    def network(x):
        x = nn.Add()(nn.Gelu()(nets.dense("a", x, 8)).named("gelu"), nets.weights("shift", 8))
        return nets.dense("b", x.named("shifted"), 8)

    graph = graph_of(network, 1, 64, 8)
    for io in ("float", "int8"):
        factors = scaling_factors(quantize(graph, profile_of(graph), io=io))
        assert {"a", "gelu", "shift", "shifted", "b"} <= factors.keys()

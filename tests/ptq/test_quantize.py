import numpy as np
import pytest

import qnn
from qnn.op import nn, prim
from qnn.ptq import Profile, quantize, scaling_factors
from qnn.ptq.quantizer.ranges.schema import SCHEMAS
from qnn.transform.rescales import free_standing_rescales
from tests.support import float_networks as nets
from tests.support.float_networks import (
    cnn,
    data,
    error,
    float_ops,
    mlp,
    op_names,
    profile_of,
    profiled,
)


def graph_of(function, *shape):
    x = qnn.input("x", shape, "float32")
    return qnn.Graph([x], [function(x)])


def seen(graph):
    """Calibration data, on which min-max ranges leave only the error of rounding."""
    return data(graph, 2)


@pytest.fixture(scope="module")
def saved_profile(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "cnn.json"
    profiled(cnn)[1].save(path)
    return Profile.load(path)


@pytest.mark.parametrize("lower", [[], ["dense", "conv2d"]], ids=["whole", "lowered"])
@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_one_saved_profile_gives_every_variant(saved_profile, schema, precision, lower):
    graph = cnn()
    quantized = quantize(graph, saved_profile, schema=schema, precision=precision, lower=lower)
    assert error(graph, quantized, seen(graph)) < (0.08 if precision == "int8" else 0.001)
    assert not float_ops(quantized) and not free_standing_rescales(quantized)
    assert ("qnn.dense" in op_names(quantized)) == (not lower)
    factors = scaling_factors(quantized)
    assert ("y/matmul" in factors) == bool(lower)
    unsigned = "u" * (schema == "symmetric_with_uint8")
    assert (factors["x"].dtype, factors["relu6"].dtype) == (precision, unsigned + precision)
    assert any(np.any(each.zero_point) for each in factors.values()) == (schema == "asymmetric")
    powers = all((np.frexp(each.scale)[0] == 0.5).all() for each in factors.values())
    assert powers == (schema == "symmetric_with_power2_scale")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ("asymmetric", qnn.QType("int8", np.float32(4 / 255), -64)),
        ("symmetric", qnn.QType("int8", np.float32(3 / 127))),
        ("symmetric_with_uint8", qnn.QType("int8", np.float32(3 / 127))),
        ("symmetric_with_power2_scale", qnn.QType("int8", 1 / 32)),
    ],
)
def test_the_scale_for_minus_one_to_three(schema, expected):
    profile = profile_of(mlp(), [np.linspace(-1, 3, 8, dtype="f")[None]])
    quantized = quantize(mlp(), profile, schema=schema, calibration="minmax")
    assert scaling_factors(quantized)["x"] == expected


def test_only_minmax_follows_an_outlier():
    x = np.random.default_rng(0).laplace(size=(60_000, 8)).astype("f")
    x[0, 0] = 60
    profile = profile_of(mlp(), [x])
    tops = {
        name: scaling_factors(quantize(mlp(), profile, calibration=name))["x"].real_range[1]
        for name in ("minmax", "percentile", "kl", "mse")
    }
    assert tops["minmax"] == pytest.approx(60, rel=0.01)
    assert tops["percentile"] == pytest.approx(np.quantile(x, 0.9999), rel=0.03)
    assert 5 < tops["kl"] < 20

    def squared_error(top):
        qtype = qnn.QType(
            "int8", (top - x.min()) / 255, round(-128 - x.min() * 255 / (top - x.min()))
        )
        return np.mean((qtype.to_real(qtype.from_real(x)) - x) ** 2)

    assert squared_error(tops["mse"]) < 1.05 * min(map(squared_error, range(10, 61, 5)))


def test_every_source_tensor_has_its_scaling_factor():
    graph, profile = profiled(cnn)
    factors = scaling_factors(quantize(graph, profile))
    folded = {"", "conv", "bn.scale", "bn.shift", "bn.mean"}
    assert factors.keys() == {value.name for value in graph.values()} - folded
    w = nets.weights("y.w", 10, 72).data
    assert factors["y.w"].scale == pytest.approx(np.abs(w).max(1) / 127)
    assert factors["y.b"] == qnn.QType("int32", factors["flat"].scale * factors["y.w"].scale, 0, 0)
    assert factors["bn"] == factors["stem"] and factors["stem"].real_range[0] == 0
    assert factors["sum"] == factors["pool"] == factors["flat"]
    per_tensor = scaling_factors(quantize(graph, profile, per_channel=False))
    assert per_tensor["y.w"].scale == pytest.approx(np.abs(w).max() / 127)


def test_each_group_of_a_lowered_convolution_has_its_own_scale():
    gains = np.float32([1, 1, 100, 100]).reshape(4, 1, 1, 1)
    graph = graph_of(lambda x: nn.Conv2d(groups=2)(x, qnn.const(gains)).named("y"), 1, 2, 2, 2)
    profile = profile_of(graph, [np.ones((1, 2, 2, 2), "f")])
    scales = scaling_factors(quantize(graph, profile, lower=["conv2d"]))["y/conv"].scale
    assert scales == pytest.approx(gains.ravel() / 255)


@pytest.mark.parametrize("options", [{}, {"precision": "int16"}, {"lower": ["dense", "conv2d"]}])
def test_the_result_compiles_and_reloads_to_the_same_numbers(options, tmp_path):
    graph, profile = profiled(cnn)
    quantized, ((x,),) = quantize(graph, profile, **options), data(graph, 1)
    qnn.save(quantized, tmp_path / "q.qnn")
    assert np.array_equal(qnn.compile(tmp_path / "q.qnn")(x), qnn.interpret(quantized, x))
    assert scaling_factors(qnn.load(tmp_path / "q.qnn")) == scaling_factors(quantized)
    ends = [(v.name, v.shape, v.dtype) for v in (*quantized.inputs, *quantized.outputs)]
    assert ends == [(v.name, v.shape, v.dtype) for v in (*graph.inputs, *graph.outputs)]


@pytest.mark.parametrize(
    ("kept", "layers"),
    [(["DENSE"], {"y"}), (["grouped"], {"grouped"}), (["conv"], {"bn"}), ("y", {"y"})],
)
def test_keep_float_takes_kinds_and_names(kept, layers):
    graph, profile = profiled(cnn)
    quantized = quantize(graph, profile, keep_float=kept)
    assert {n.name for n in quantized.nodes if n.op.name in ("nn.dense", "nn.conv2d")} == layers
    assert error(graph, quantized) < 0.04


def test_a_layer_is_known_by_the_name_of_its_fused_activation():
    graph = graph_of(lambda x: nn.Relu()(nn.Dense()(x, nets.weights("w", 4, 8))).named("y"), 2, 8)
    assert error(graph, quantize(graph, profile_of(graph), keep_float=["y"])) == 0


def test_keep_int16_widens_one_layer_and_explains_the_rescale():
    x = qnn.input("x", (2, 4, 4, 3), "float32")
    stem = nets.conv("c", x, 4)
    graph = qnn.Graph([x], [nn.Add()(nets.conv("a", stem, 4), nets.conv("b", stem, 4))])
    quantized = quantize(graph, profile_of(graph), keep_int16=["a"])
    factors = scaling_factors(quantized)
    assert [factors[name].dtype for name in ("a.w", "b.w", "c")] == ["int16", "int8", "int16"]
    assert list(free_standing_rescales(quantized).values()) == ["its input has other users"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "affine"}, "asymmetric, symmetric,"),
        ({"precision": 8}, "int8, int16"),
        ({"calibration": "entropy"}, "minmax, percentile, kl, mse"),
        ({"keep_float": ["fc2"]}, "'fc2' is neither a node's name nor an op kind"),
        ({"lower": ["fc"]}, "'fc' is no op kind"),
        ({"max_error": 0.1}, "go together"),
        ({"max_error": -1, "batches": []}, "positive number"),
        ({"fallback": "int4"}, "float, int16"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(qnn.InputError, match=message):
        quantize(*profiled(mlp), **options)


@pytest.mark.parametrize("op", [nn.Dense(), nn.Conv2d(padding=(1, 1, 1, 1), groups=2)], ids=str)
def test_bias_correction_cancels_the_mean_error(op):
    shape = (4, 32) if isinstance(op, nn.Dense) else (4, 3, 3, 16)
    w = np.full(shape, 0.4 / 127, "f")  # all round to zero, but for the one that sets the scale
    w.reshape(4, -1)[:, 0] = 1
    graph = graph_of(lambda x: op(x, qnn.const(w)), 64, 2, 2, 32)
    x = np.random.default_rng(0).uniform(0, 1, graph.inputs[0].shape).astype("f")

    def mean_error(corrected):
        quantized = quantize(graph, profile_of(graph, [x]), bias_correction=corrected)
        return abs(np.mean(qnn.interpret(quantized, x) - qnn.interpret(graph, x)))

    assert mean_error(True) < 0.002 and mean_error(False) > 0.04


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_dead_channels_keep_their_bias(schema, precision):
    w = np.float32([[0, 0], [1e-30, 0], [1, -1], [1e-9, 1e-9]])
    bias = np.float32([3, -2, 0, 1])
    graph = graph_of(lambda x: nn.Dense()(x, qnn.const(w), qnn.const(bias)), 8, 2)
    quantized = quantize(graph, profile_of(graph), schema=schema, precision=precision)
    (x,) = seen(graph)[0]
    assert qnn.interpret(quantized, x) == pytest.approx(x @ w.T + bias, abs=0.1)


@pytest.mark.parametrize("calibration", ["minmax", "percentile", "kl", "mse"])
@pytest.mark.parametrize("constant", [0, 2.5, -1e-20, 1e20])
def test_constant_tensors_get_usable_scales(calibration, constant):
    x = np.full((3, 8), constant, "f")
    quantized = quantize(mlp(), profile_of(mlp(), [x]), calibration=calibration)
    assert error(mlp(), quantized, [(x,)]) < 0.03


@pytest.mark.parametrize(
    "op",
    [
        nn.Lstm(),
        nn.Lstm(reverse=True, coupled=True, cell_clip=1.0, extras=("lengths", "peephole")),
        nn.Lstm(extras=("norm_scale", "projection")),
        nn.Gru(),
        nn.Gru(extras=("reset_bias",)),
        nn.Rnn(activations=(("relu",),)),
    ],
    ids=["lstm", "peephole", "projected", "gru", "cudnn_gru", "rnn"],
)
def test_recurrent_layers_are_quantized_component_by_component(op):
    graph = nets.recurrent(op)
    profile, kind = profile_of(graph), op.name[3:]
    whole, lowered = (quantize(graph, profile, lower=kinds) for kinds in ([], [kind, "dense"]))
    for quantized, bound in ((whole, 0.03), (lowered, 0.06)):
        assert error(graph, quantized, seen(graph)) < bound
        assert set(float_ops(quantized)) <= {"nn.layer_norm"}
        assert not free_standing_rescales(quantized)
        factors = scaling_factors(quantized)
        assert (
            factors["w"].dtype
            == factors["r[0:16]" if op == nn.Gru() else "r"].dtype
            == factors["rnn"].dtype
            == "int8"
        )
        if not isinstance(op, nn.Rnn):
            assert factors["rnn/sums"].dtype == ("int16" if quantized is whole else "int8")
            assert factors["rnn/candidate"] != factors["rnn/added"]
    unseen = profile_of(graph, seen(graph), do_not_lower=[kind])
    estimated = quantize(graph, unseen)
    assert error(graph, estimated, seen(graph)) < 0.03 and float_ops(estimated) == float_ops(whole)
    with pytest.raises(qnn.InputError, match="lacks the tensor 'rnn/"):
        quantize(graph, unseen, lower=[kind])
    assert error(whole, qnn.ptq.to_float(whole), seen(graph)) < 0.03


def test_a_quantized_lstm_compiles_and_reloads(tmp_path):
    graph = nets.recurrent(nn.Lstm())
    quantized, (x,) = quantize(graph, profile_of(graph)), seen(graph)[0]
    qnn.save(quantized, tmp_path / "q.qnn")
    assert np.array_equal(qnn.compile(tmp_path / "q.qnn")(x), qnn.interpret(quantized, x))


@pytest.mark.parametrize("fill", [-1e4, -3.4e38])
@pytest.mark.parametrize("calibrated_with_mask", [False, True])
def test_an_attention_mask_still_masks(fill, calibrated_with_mask):
    graph, mask = nets.attention(), np.zeros((2, 1, 6), "f")
    padded = np.where(np.arange(6) < 3, mask, np.float32(fill))
    inputs = [x for x, _ in data(graph, 8)]
    profile = profile_of(graph, [(x, padded if calibrated_with_mask else mask) for x in inputs])
    quantized = quantize(graph, profile)
    assert error(graph, quantized, [(x, padded) for x in inputs]) < 0.04
    assert set(float_ops(quantized)) == {
        "nn.add",
        "nn.gelu",
        "nn.layer_norm",
        "nn.mul",
        "nn.softmax",
    }


def test_scores_joined_to_coordinates_keep_their_resolution():
    def head(x):
        boxes = nn.Mul()(nets.dense("boxes", x, 4), qnn.const(320, "float32"))
        return prim.Concat(1)(nn.Sigmoid()(nets.dense("scores", x, 4)), boxes)

    graph = graph_of(head, 16, 8)
    quantized, (x,) = quantize(graph, profile_of(graph)), seen(graph)[0]
    assert qnn.interpret(quantized, x)[:, :4] == pytest.approx(
        qnn.interpret(graph, x)[:, :4], abs=0.02
    )


def test_no_range_is_spent_where_an_activation_is_flat():
    graph = graph_of(nn.Tanh(), 1, 1000)
    x = np.linspace(-100, 100, 1000, dtype="f")[None]
    assert qnn.interpret(quantize(graph, profile_of(graph, [x])), x) == pytest.approx(
        np.tanh(x), abs=0.02
    )


BETWEEN_LAYERS = {
    "pad": nn.Pad(((0, 0), (1, 1), (0, 1), (0, 0)), value=5.0),
    "reflect": nn.Pad(((0, 0), (1, 1), (0, 0), (0, 0)), "reflect"),
    "average": nn.AveragePool2d((3, 3), padding=(1, 1, 1, 1)),
    "mean": nn.Mean((1, 2), keepdims=True),
    "nearest": nn.ResizeNearest((2, 8, 8, 4)),
    "bilinear": nn.Resize((2, 8, 8, 4)),
    "leaky": nn.LeakyRelu(0.1),
    "hard_swish": nn.HardSwish(),
    "clip_above_zero": nn.Clip(0.5, 1.0),
    "exp": nn.Exp(),
    "slice": prim.Slice((0, 1, 1, 0), (2, 2, 2, 4), (1, 1, 1, 1)),
    "swish": lambda x: nn.Mul()(x, nn.Sigmoid()(x)),
    "shift": lambda x: nn.Sub()(nets.weights("shift", 4), x),
    "divide": lambda x: nn.Div()(x, qnn.const(3, "float32")),
    "join": lambda x: prim.Concat(3)(x, nn.Relu()(x), nets.weights("token", 2, 4, 4, 1, gain=4)),
    "transposed": lambda x: nets.layer("up", nn.Conv2dTranspose((2, 2)), x, 4, 2, 2, 4),
    "gram": lambda x: nn.MatMul()(x, x),
    "mixed": lambda x: nn.MatMul()(nets.weights("mixer", 4, 4), x),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_each_op_between_two_layers(name):
    between = BETWEEN_LAYERS[name]
    graph = graph_of(lambda x: nets.conv("b", between(nets.conv("a", x, 4)), 4, 1), 2, 4, 4, 3)
    profile = profile_of(graph, seen(graph))
    for precision, bound in (("int8", 0.04), ("int16", 0.0003)):
        quantized = quantize(graph, profile, precision=precision)
        assert error(graph, quantized, seen(graph)) < bound
        assert "nn.conv2d" not in float_ops(quantized) and not free_standing_rescales(quantized)
        assert error(graph, qnn.ptq.to_float(quantized), seen(graph)) < bound


def test_an_embedding_table_is_quantized():
    ids = qnn.input("ids", (5,), "int64")
    graph = qnn.Graph([ids], [nets.dense("y", prim.Gather(0)(nets.weights("e", 5, 8), ids), 4)])
    batches = [(np.arange(5),)]
    quantized = quantize(graph, profile_of(graph, batches))
    assert scaling_factors(quantized)["e"].dtype == "int8"
    assert error(graph, quantized, batches) < 0.02


def test_a_shared_bias_has_a_factor_for_each_layer():
    w, bias = nets.weights("w", 8, 8, gain=3), nets.weights("b", 8)
    graph = graph_of(lambda x: nn.Dense()(nn.Dense()(x, w, bias).named("h"), w, bias), 4, 8)
    factors = scaling_factors(quantize(graph, profile_of(graph)))
    for name, operand in (("b", "x"), ("b#2", "h")):
        assert factors[name].scale == pytest.approx(factors[operand].scale * factors["w"].scale)


def test_a_hybrid_layer_becomes_an_integer_one():
    w = qnn.const(np.arange(-16, 16).reshape(4, 8), qnn.QType("int8", 0.1))
    graph = graph_of(lambda x: qnn.op.hybrid.HybridDense()(x, w), 4, 8)
    quantized = quantize(graph, profile_of(graph))
    assert "qnn.dense" in op_names(quantized) and error(graph, quantized, seen(graph)) < 0.03


def with_one_fragile_layer():
    """A wide channel that "c" ignores leaves its 8-bit input no steps for the others."""

    def network(x):
        gains = np.float32([200, *[1] * 7])
        x = nets.dense("a", x, 8)
        x = nn.Dense()(x, qnn.const(np.diag(gains), name="b.w")).named("b")
        w = nets.weights("c", 8, 8).data * (gains == 1)
        return nets.dense("d", nn.Dense()(x, qnn.const(w, name="c.w")).named("c"), 8)

    return graph_of(network, 32, 8)


@pytest.mark.parametrize("fallback", ["float", "int16"])
def test_an_error_bound_raises_only_the_fragile_layer(fallback):
    graph, profile = profiled(with_one_fragile_layer)
    batches = seen(graph)
    assert error(graph, quantize(graph, profile), batches) < 0.03
    with pytest.warns(qnn.ptq.QuantizationWarning, match="too coarse for the input of 'c'"):
        assert error(graph, quantize(graph, profile, equalize=False), batches) > 0.3
    quantized = quantize(
        graph, profile, equalize=False, max_error=0.05, batches=iter(batches), fallback=fallback
    )
    assert error(graph, quantized, batches) <= 0.05
    types = {v.name: v.dtype.name for v in quantized.values() if v.name.endswith(".w")}
    raised = fallback.replace("float", "float32")
    assert types == {"a.w": "int8", "b.w": "int8", "c.w": raised, "d.w": "int8"}


@pytest.mark.parametrize(("bound", "floats"), [(0.5, 0), (1e-9, 2)])
def test_a_loose_bound_raises_nothing_and_a_tight_one_everything(bound, floats):
    graph, profile = profiled(mlp)
    quantized = quantize(graph, profile, max_error=bound, batches=seen(graph), fallback="int16")
    assert op_names(quantized).count("nn.dense") == floats


def test_an_error_bound_reaches_into_a_recurrent_layer():
    graph = nets.recurrent(nn.Rnn())
    batches = seen(graph)
    options = {"max_error": 0.001, "batches": batches, "fallback": "int16"}
    quantized = quantize(graph, profile_of(graph, batches), **options)
    assert error(graph, quantized, batches) <= 0.001 and not float_ops(quantized)

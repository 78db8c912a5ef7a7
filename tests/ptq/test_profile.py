import functools
import itertools
import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import qnn
from qnn.ir import State
from qnn.op import nn, prim
from qnn.ptq import Profile
from qnn.ptq.profiler.histogram import Histogram
from tests.support import float_networks as nets
from tests.support.float_networks import cnn, data, mlp, profile_of, profiled


def test_ranges_are_those_that_numpy_computes():
    ((x,),) = batches = data(mlp(), 1)
    product = x @ nets.weights("fc.w", 16, 8).data.T
    total = product + nets.weights("fc.b", 16, gain=0.2).data
    profile = qnn.ptq.profile(mlp(), batches)
    expected = {"x": x, "fc/matmul": product, "fc": total, "relu": total.clip(0)}
    for name, values in expected.items():
        found = profile.tensors[name]
        assert (found.low, found.high) == pytest.approx((values.min(), values.max()), rel=1e-5)
        assert (found.total, found.zeros) == (values.size, np.sum(values == 0))
    assert profile.channels["y/input"].mean == pytest.approx(total.clip(0).mean(0), abs=1e-6)
    assert profile.samples == 16


def test_quantiles_are_near_numpys():
    values = np.random.default_rng(0).standard_t(3, 100_000)
    for share in (0.001, 0.1, 0.9, 0.999):
        expected = np.quantile(values, share)
        assert Histogram.of(values).quantile(share) == pytest.approx(expected, rel=0.02)


def test_components_are_recorded_unless_their_kind_is_left_whole():
    graph, profile = profiled(cnn)
    assert {"y/matmul", "grouped/conv"} <= profile.tensors.keys()
    assert len(profile.channels["grouped/conv"].high) == 8
    whole = profile_of(graph, do_not_lower=["Dense", "CONV2D"])
    assert whole.tensors.keys() == {"x", "bn", "stem", "grouped", "relu6", "pointwise"} | {
        *("sum", "pool", "y")
    }
    assert all(each == profile.tensors[name] for name, each in whole.tensors.items())


def test_an_lstm_has_its_gates_and_its_cell_at_every_step():
    tensors = profile_of(graph := nets.recurrent(nn.Lstm()), data(graph, 1)).tensors
    for role in ("input", "forget", "candidate", "output", "cell", "hidden"):
        assert tensors[f"rnn/{role}"].total == 7 * 3 * 8
    assert tensors["rnn/hidden"] == tensors["rnn"]


def test_an_unknown_kind_lists_the_known_ones():
    with pytest.raises(qnn.InputError, match="'dens' is no op kind.*conv2d.*dense.*lstm"):
        profile_of(mlp(), do_not_lower=["dens"])


@pytest.mark.parametrize("graph", [cnn(), nets.recurrent(nn.Gru())], ids=["cnn", "gru"])
def test_native_code_and_the_interpreter_agree_and_leave_the_graph_alone(graph):
    batches, text = data(graph, 2), str(graph)
    before = qnn.interpret(graph, *batches[0])
    native, interpreted = qnn.ptq.profile(graph, batches), profile_of(graph, batches)
    assert native.tensors.keys() == interpreted.tensors.keys()
    for name, one in native.tensors.items():
        other = interpreted.tensors[name]
        assert (one.low, one.high) == pytest.approx((other.low, other.high), abs=1e-5)
        assert one.total == other.total
    qnn.ptq.quantize(graph, native)
    assert str(graph) == text
    assert np.array_equal(qnn.interpret(graph, *batches[0]), before)


def test_every_form_of_batch_gives_one_profile():
    ((x,),) = data(mlp(), 1, rows=4)
    expected = profile_of(mlp(1), [row[None] for row in x])
    for batches in ([x], [(x,)], [{"x": x}], list(x), iter([x[:3], x[3:]]), [x.astype(float)]):
        assert profile_of(mlp(1), batches) == expected


def test_a_profile_serves_any_batch_size():
    _, profile = profiled(cnn)
    factors = [qnn.ptq.scaling_factors(qnn.ptq.quantize(cnn(n), profile)) for n in ("n", 1, 5)]
    assert factors[0] == factors[1] == factors[2]


def test_profiles_merge_in_any_order():
    batches = [(x * 10.0**power,) for power, (x,) in enumerate(data(cnn(), 3))]
    parts = [profile_of(cnn(), [batch]) for batch in batches]
    whole = profile_of(cnn(), batches)
    for order in itertools.permutations(parts):
        assert functools.reduce(Profile.merge, order) == whole


def test_a_profile_of_another_model_is_refused_by_name():
    graph, profile = profiled(mlp)
    x = graph.inputs[0]
    retrained = nn.Dense()(x, nets.weights("other", 16, 8)).named("fc")
    other = qnn.Graph([x], [nets.dense("y", nn.Relu()(retrained).named("relu"), 4)])
    with pytest.raises(qnn.InputError, match="another model: the weights of 'fc' differ"):
        qnn.ptq.quantize(other, profile)
    with pytest.raises(qnn.InputError, match="another model.*'bn'"):
        profile.merge(profiled(cnn)[1])
    longer = qnn.Graph([x], [nn.Tanh()(graph.outputs[0]).named("squashed")])
    with pytest.raises(qnn.InputError, match="lacks the tensor 'squashed'"):
        qnn.ptq.quantize(longer, profile)
    whole = profile_of(graph, do_not_lower=["dense"])
    with pytest.raises(qnn.InputError, match="lacks the tensor 'fc/matmul'.*do_not_lower"):
        qnn.ptq.quantize(graph, whole, lower=["dense"])
    with pytest.raises(qnn.InputError, match="disagree on the tensor 'fc/matmul'"):
        profile.merge(whole)


def test_nan_is_reported_with_its_batch_and_tensor():
    batches = data(mlp())
    batches[2][0][5, 1] = np.nan
    with pytest.raises(qnn.InputError, match="batch 2: the tensor 'x' holds NaN"):
        profile_of(mlp(), batches)
    x = qnn.input("x", (2,), "float32")
    graph = qnn.Graph([x], [nn.Relu()(nn.Sqrt()(x).named("root"))])
    with pytest.raises(qnn.InputError, match="batch 1: the tensor 'root' holds NaN"):
        qnn.ptq.profile(graph, [np.float32([1, 2]), np.float32([1, -2])])


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "there is no data"),
        ({"x": np.zeros((1, 8), "f")}, "expected an iterable of batches"),
        ([np.zeros((1, 7), "f")], r"batch 0: .*\(1, 7\)"),
        ([{"z": np.zeros((1, 8), "f")}], r"batch 0: got the inputs \['z'\]"),
        ([(np.zeros((1, 8), "f"),) * 2], "got 2 arrays"),
    ],
)
def test_bad_data_is_refused(batches, message):
    with pytest.raises(qnn.InputError, match=message):
        qnn.ptq.profile(mlp(), batches, engine="interpreter")


def test_a_quantized_model_is_refused():
    with pytest.raises(qnn.InputError, match="quantized already"):
        profile_of(qnn.ptq.quantize(*profiled(mlp)))


def test_state_is_carried_along_unless_asked():
    x, total = qnn.input("x", (1,), "float32"), qnn.input("total", (1,), "float32")
    y = nn.Add()(x, total).named("y")
    graph = qnn.Graph([x], [y], [State(total, y, np.float32([10]))])
    ones = [np.float32([1])] * 3
    assert qnn.ptq.profile(graph, ones).tensors["y"].high == 13
    assert qnn.ptq.profile(graph, ones, carry_state=False).tensors["y"].high == 11
    fed = qnn.ptq.profile(
        qnn.Graph([x, total], [y]), [(one, one) for one in ones], feed_back={"total": "y"}
    )
    assert fed.tensors["y"].high == 4


def test_memory_does_not_grow_with_the_data():
    graph, peaks = mlp(), []
    for count in (1, 10, 100):
        tracemalloc.start()
        qnn.ptq.profile(graph, (data(graph, 1, seed, 1024)[0] for seed in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 10 * 1024 * 8 * 4


def test_a_thousand_groups_add_no_nodes():
    def sizes(groups):
        x = qnn.input("x", (1, 3, 3, groups), "float32")
        graph = qnn.Graph([x], [nets.conv("y", x, groups, groups=groups)])
        profile = profile_of(graph, data(graph, 1))
        assert len(profile.channels["y/conv"].high) == groups
        graphs = [qnn.ptq.quantize(graph, profile, lower=kinds) for kinds in ([], ["conv2d"])]
        return len(profile.tensors), [len(each.nodes) for each in graphs]

    assert sizes(1024) == sizes(2)


def test_tensors_without_names_get_keys_of_their_own():
    x = qnn.input("x", (4, 8), "float32")
    halves = [nn.Dense()(x, qnn.const(np.eye(8, dtype="f") * gain)) for gain in (1, 3)]
    graph = qnn.Graph([x], [prim.Concat(1)(*map(nn.Relu(), halves))])
    profile = profile_of(graph, [np.ones((4, 8), "f")])
    assert sorted(each.high for each in profile.tensors.values()) == [1, 1, 1, 3, 3, 3]


def test_a_process_pool_gives_the_same_profile_and_reports_errors():
    graph, batches = mlp(), data(mlp(), 12)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert qnn.ptq.profile(graph, iter(batches), [], pool) == qnn.ptq.profile(graph, batches)
        with pytest.raises(qnn.InputError, match="batch 12"):
            qnn.ptq.profile(graph, [*batches, np.zeros((1, 7), "f")], executor=pool)
    with pytest.raises(qnn.QnnError, match="the executor takes no work"):
        qnn.ptq.profile(graph, batches, executor=pool)


def test_a_buffer_may_be_reused_while_its_batch_waits():
    batches, buffer = data(mlp(), 9, rows=4), np.zeros((4, 8), "f")

    def refilled():
        for (x,) in batches:
            buffer[:] = x
            yield buffer

    with ThreadPoolExecutor(3) as pool:
        assert profile_of(mlp(), refilled(), executor=pool) == profile_of(mlp(), batches)

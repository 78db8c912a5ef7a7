import numpy as np
import pytest

import qnn
from qnn.ir.rewrite import rewrite
from qnn.ptq import compare, quantize, to_float
from tests.support.float_networks import cnn, data, error, mlp, op_names, profile_of, profiled


def test_the_figures_are_those_that_numpy_computes():
    graph, profile = profiled(cnn)
    quantized, ((x,),) = quantize(graph, profile), data(graph, 1, seed=1, rows=60)
    x *= 2  # so that some of it clips
    a, b = (qnn.interpret(each, x).astype(float) for each in (graph, quantized))
    labels = np.arange(60) % 10
    found = compare(graph, quantized, [x[:30], x[30:]], labels)
    (output,) = found.outputs
    assert output.snr == pytest.approx(10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)), abs=1e-3)
    assert output.max_error == pytest.approx(np.abs(a - b).max(), rel=1e-4)
    assert found.agreement == np.mean(a.argmax(1) == b.argmax(1))
    assert found.accuracy == tuple(np.mean(each.argmax(1) == labels) for each in (a, b))
    by_name = {each.name: each for each in found.tensors}
    qtype = by_name["x"].qtype
    low, high = qtype.real_range
    assert by_name["x"].clipped == np.mean((x < low - qtype.scale) | (x > high + qtype.scale)) > 0
    # Its negative half is cut off, but so would the ReLU after it have done.
    assert by_name["bn"].clipped == 0 and by_name["bn"].snr >= by_name["stem"].snr
    assert [each.snr for each in found.ranking] == sorted(each.snr for each in found.tensors)
    assert (found.samples, found.first_difference) == (60, "bn")


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_an_exported_model_shows_the_same_errors(form, tmp_path):
    graph, profile = profiled(cnn)
    quantized, batches = quantize(graph, profile), data(graph, 1)
    qnn.save(quantized, tmp_path / "q.onnx", form=form)
    direct, exported = (
        {each.name: each.snr for each in compare(graph, other, batches).tensors}
        for other in (quantized, qnn.load(tmp_path / "q.onnx"))
    )
    assert exported.keys() >= {"x", "stem", "relu6", "sum", "y"}
    assert exported == pytest.approx({name: direct[name] for name in exported})


def test_the_first_layer_that_differs_is_named():
    quantized, batches = quantize(*profiled(cnn)), data(cnn(), 1)
    (w,) = (value for value in quantized.values() if value.name == "pointwise.w")
    changed = rewrite(quantized, replace={w: qnn.const(w.data // 2, w.qtype)})
    assert compare(quantized, changed, batches).first_difference == "pointwise"
    same = compare(quantized, quantized, batches)
    assert same.first_difference is None and same.outputs[0].snr == np.inf


def test_a_model_with_integer_ends_is_fed_and_read_through_its_scales():
    qtype = qnn.QType("int8", 0.5, 3)
    x, q = qnn.input("x", (1, 4), "float32"), qnn.input("q", (1, 4), qtype)
    first, second = qnn.Graph([x], [qnn.op.nn.Relu()(x)]), qnn.Graph([q], [qnn.op.relu(q)])
    (output,) = compare(first, second, [np.float32([[-1, 1, 2, 3.125]])]).outputs
    assert (output.max_error, output.differing) == (0.125, 0.25)


@pytest.mark.parametrize("mask", [-1e9, -3e38, -np.inf])
def test_a_mask_is_no_signal(mask):
    x = qnn.input("x", (2,), "float32")
    first, second = (
        qnn.Graph([x], [qnn.op.nn.Add()(x, qnn.const([shift, mask], "float32"))])
        for shift in (0, 1)
    )
    assert compare(first, second, [np.float32([10, 0])]).outputs[0].snr == pytest.approx(20)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(qnn.InputError, match="different inputs"):
        compare(mlp(), cnn(), data(mlp()))
    with pytest.raises(qnn.InputError, match="3 labels for 64 samples"):
        compare(mlp(), mlp(), data(mlp()), [1, 2, 3])


def test_the_way_back_restores_ops_names_and_weights():
    graph, profile = profiled(mlp)
    restored = to_float(quantize(graph, profile))
    assert [(n.op, n.name) for n in restored.nodes] == [(n.op, n.name) for n in graph.nodes]
    before, after = ({v.name: v.data for v in each.values()} for each in (graph, restored))
    step = np.abs(before["fc.w"]).max(1, keepdims=True) / 127
    assert (np.abs(after["fc.w"] - before["fc.w"]) <= step * 0.501).all()
    assert error(graph, restored) < 0.01
    assert "qnn.dense" in op_names(quantize(restored, profile_of(restored)))


def test_the_way_back_keeps_a_relu_that_a_type_stood_for():
    x = qnn.input("x", (1, 2), qnn.QType("int8", 0.5))
    total = qnn.op.dense(x, qnn.const([[2, 0], [0, 2]], x.qtype), qnn.const([4, 4], "int32"))
    graph = qnn.Graph([x], [qnn.op.requantize(total, qnn.QType("uint8", 0.1))])
    assert qnn.interpret(to_float(graph), np.float32([[-3, 3]])).tolist() == [[0, 4]]


def test_the_way_back_names_an_op_without_a_float_form():
    x = qnn.input("x", (2,), qnn.QType("int8", 0.5))
    y = qnn.op.lookup(x, qnn.const(np.arange(-128, 128), x.qtype)).named("y")
    with pytest.raises(qnn.UnsupportedError, match="qnn.lookup 'y' has no float form"):
        to_float(qnn.Graph([x], [y]))


def test_the_way_back_takes_a_nearest_resize():
    x = qnn.input("x", (1, 2, 2, 1), qnn.QType("int8", 0.5))
    graph = qnn.Graph([x], [qnn.op.resize(x, (4, 6), method="nearest")])
    image = np.float32([0.1, 0.2, 0.3, 0.4]).reshape(x.shape)
    assert np.array_equal(qnn.interpret(to_float(graph), image), image.repeat(2, 1).repeat(3, 2))

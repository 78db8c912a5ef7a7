"""What an importer builds, from public names alone."""

import numpy as np
import pytest

import qnn
from qnn.op import nn
from tests.support.public_names import private_names

HIDDEN, CELL = qnn.QType("int8", 2.0**-7), qnn.QType("int16", 2.0**-12)


def test_this_file_uses_public_names():
    assert private_names(__file__) == []


def test_a_streaming_language_model(tmp_path):
    random, units = np.random.default_rng(0), 4
    table = qnn.const(random.integers(-127, 128, (9, 5)), qnn.QType("int8", 0.01))
    w = qnn.const(random.integers(-127, 128, (4 * units, 5)), qnn.QType("int8", 0.008))
    r = qnn.const(random.integers(-127, 128, (4 * units, units)), qnn.QType("int8", 0.008))
    bias = qnn.const(np.zeros(4 * units), qnn.QType("int32", 0.01 * 0.008))
    peephole = qnn.const(random.integers(-9999, 9999, 4 * units), qnn.QType("int16", 2.0**-15))

    tokens = qnn.input("tokens", (3, 1), "int32")
    kept = [qnn.input("hidden", (1, units), HIDDEN), qnn.input("cell", (1, units), CELL)]
    x = qnn.op.gather(table, tokens)
    outputs, *updates = qnn.op.lstm_layer(x, w, r, bias, *kept, peephole=peephole, cell_clip=None)
    last = qnn.op.dequantize(qnn.op.slice(outputs, axis=0, start=2, size=1))
    zeros = [np.zeros((1, units), each.dtype) for each in kept]
    qnn.save(
        qnn.Graph([tokens], [last], list(map(qnn.State, kept, updates, zeros))), tmp_path / "m.qnn"
    )
    model = qnn.compile(tmp_path / "m.qnn")

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    table, w, r, peephole = (each.qtype.to_real(each.data) for each in (table, w, r, peephole))
    peek, h, c, seen = peephole.reshape(4, -1), np.zeros(units), np.zeros(units), []
    for chunk in ([1, 8, 3], [0, 5, 5]):
        for token in chunk:
            i, f, g, o = (w @ table[token] + r @ h).reshape(4, -1)
            c = sigmoid(f + peek[1] * c) * c + sigmoid(i + peek[0] * c) * np.tanh(g)
            h = sigmoid(o + peek[3] * c) * np.tanh(c)
        seen.append(model(np.int32(chunk)[:, None]))
        np.testing.assert_allclose(seen[-1].ravel(), h, atol=2 * HIDDEN.scale)
    model.reset()
    assert np.array_equal(model([[1], [8], [3]]), seen[0])


def test_float_ops_between_pairs_become_integer_ops():
    x = qnn.input("x", (1, 2), qnn.QType("int8", 0.5, 10))
    w = qnn.const([[1, 2], [3, -4]], qnn.QType("int8", 0.25))
    product = nn.Dense()(qnn.op.dequantize(x), qnn.op.dequantize(w))
    y = qnn.op.quantize(product, qnn.QType("int8", 0.125, 100), rounding=qnn.Rounding.FLOAT32_EVEN)
    graph = qnn.transform.recognize_qdq(qnn.Graph([x], [y]))
    assert [node.op.name for node in graph.nodes] == ["qnn.dense", "qnn.requantize"]
    assert qnn.compile(graph)([[11, 13]]).tolist() == [[107, 91]]


def test_mistakes_are_named():
    x, kept, zeros = qnn.input("x", (2,), "int32"), qnn.input("s", (2,), "int32"), np.int32([0, 0])
    for states, message in [
        (qnn.State(kept, x, zeros), "takes a list of qnn.State"),
        ([qnn.State(kept, x, [0, 0])], "two values and an array"),
        ([qnn.State(x, x, zeros)], "needs a qnn.input of its own"),
        ([qnn.State(kept, x, zeros)] * 2, "needs a qnn.input of its own"),
        ([qnn.State(kept, x, np.zeros(2))], r"starts as float64\[2\]"),
    ]:
        with pytest.raises(qnn.GraphError, match=message):
            qnn.Graph([x], [x + x], states)
    with pytest.raises(qnn.GraphError, match="clipping is no attr"):
        qnn.op.lstm_layer(*[x] * 6, clipping=1)
    with pytest.raises(qnn.GraphError, match="x is a ndarray"):
        qnn.op.slice(zeros, 0, 0, 1)

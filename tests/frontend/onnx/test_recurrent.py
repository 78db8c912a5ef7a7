import numpy as np
import pytest

import qnn
from tests.support.onnx.text import assert_agrees, kinds, load, model, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(kind, direction, attributes="", full=True):
    count, rows = 1 + (direction == "bidirectional"), GATES[kind] * 5
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    outputs = ", ".join(["y", *(f"last_{name}" for name in states)])
    inputs, operands = "float[t, n, 3] x", "x, w, r"
    constants = {"w": (count, rows, 3), "r": (count, rows, 5)}
    if full:
        inputs += ", int32[n] lengths" + "".join(f", float[{count}, n, 5] {s}" for s in states)
        operands += ", bias, lengths, " + ", ".join(states) + ", p" * (kind == "LSTM")
        constants |= {"bias": (count, 2 * rows), "p": (count, 15)}
    body = f'{outputs} = {kind}<hidden_size=5, direction="{direction}" {attributes}>({operands})'
    call = [(6, 4, 3), np.int32([6, 1, 0, 4]), *[(count, 4, 5)] * len(states)]
    return model(inputs, body, outputs, **constants), call if full else call[:1]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_every_direction_with_lengths_and_states(kind, direction):
    assert_agrees(*layer(kind, direction), compiled=direction == "bidirectional")


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("GRU", ", linear_before_reset=1"),
        ("GRU", ", clip=0.5"),
        ("LSTM", ", clip=0.5"),
        ("LSTM", ", input_forget=1"),
        ("RNN", ', activations=["Relu", "Sigmoid"]'),
        (
            "GRU",
            ', activations=["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"],'
            "activation_alpha=[0.3, 0.1], activation_beta=[0.4]",
        ),
    ],
)
def test_options(kind, attributes):
    assert_agrees(*layer(kind, "bidirectional", attributes), compiled=False)


def test_a_layer_is_one_named_node_that_takes_any_length():
    source, _ = layer("LSTM", "forward", full=False)
    graph = assert_agrees(source, [(1, 1, 3)], [(40, 3, 3)])
    assert [node.name for node in graph.nodes if node.op.name == "nn.lstm"] == ["y/lstm"]
    assert kinds(qnn.transform.canonicalize(graph)).count("prim.scan") == 1


@pytest.mark.parametrize("length", [-1, 7])
def test_a_length_out_of_range_is_an_error(length):
    run = qnn.compile(load(layer("RNN", "forward")[0]))
    with pytest.raises(qnn.InputError, match="out of range"):
        run(normal(6, 1, 3), np.int32([length]), normal(1, 1, 5))


def test_weights_of_the_wrong_shape_are_refused():
    source = model(
        "float[2, 1, 3] x", "y = GRU<hidden_size=5>(x, w, r)", w=(1, 15, 4), r=(1, 15, 5)
    )
    with pytest.raises(qnn.ModelError, match=r"GRU 'y'.*\(1, 15, 4\); expected \(1, 15, 3\)"):
        load(source)

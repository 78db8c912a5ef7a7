import attrs
import numpy as np
import pytest

import qnn
from qnn import QType, op
from qnn.transform import merge_rescales
from qnn.transform.rescales import free_standing_rescales

IN, MIDDLE, OUT = QType("int8", 0.1, 3), QType("int8", 0.11, -5), QType("uint8", 0.16, 120)
X = np.random.default_rng(0).integers(-128, 128, (2, 4, 4, 3), np.int8)


@qnn.define_op("test_rescales.negate")
@attrs.frozen
class Negate(qnn.Op):
    free_output = True
    out: QType

    def infer(self, x):
        return qnn.Tensor(x.shape, self.out)


@qnn.lowering(Negate)
def negate(b, op, x):
    return b.rescale(-b.centered(x), x.qtype.scale, op.out)


def conv(x):
    w = qnn.const(X[:, :1, :1], QType("int8", [0.004, 0.006], 0, axis=0))
    return op.requantize(op.conv2d(x, w), MIDDLE)


def rescaled(function, out=OUT):
    x = qnn.input("x", X.shape, IN)
    return qnn.Graph([x], [op.requantize(function(x), out).named("y")])


PRODUCERS = {
    "per-channel convolution": conv,
    "add": lambda x: op.add(x, x, MIDDLE),
    "mul": lambda x: op.mul(x, x, MIDDLE),
    "mean": lambda x: op.pooling.Mean((1,), MIDDLE)(x),
    "table": lambda x: op.unary(x, "gelu", MIDDLE),
    "quantize": lambda x: op.quantize(op.dequantize(x), MIDDLE),
    "a new op": Negate(MIDDLE),
    "through a max pool": lambda x: op.max_pool2d(op.relu(conv(x)), (2, 2)),
    "through movement": lambda x: op.reshape(op.transpose(conv(x), (3, 2, 1, 0)), (-1,)),
    "through a pad": lambda x: op.pad(conv(x), [(0, 0), (1, 1), (0, 0), (0, 0)], 1.1),
    "through a join": lambda x: op.concatenate([conv(x), op.add(x, x, MIDDLE)], 3),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_rescale_merges_and_moves_results_by_at_most_a_step(name):
    graph = rescaled(PRODUCERS[name])
    assert list(free_standing_rescales(graph).values()) == ["merge_rescales would merge it"]
    merged = merge_rescales(graph)
    rescales = [node for node in merged.nodes if node.op.name == "qnn.requantize"]
    assert all(node.inputs[0].dtype == "int32" for node in rescales)
    assert (merged.outputs[0].name, merged.outputs[0].qtype) == ("y", OUT)
    before, after = (qnn.interpret(each, X).astype(int) for each in (graph, merged))
    assert np.abs(before - after).max() <= 1


def test_a_chain_of_rescales_becomes_one():
    merged = merge_rescales(rescaled(lambda x: op.requantize(conv(x), IN)))
    assert [node.op.name for node in merged.nodes].count("qnn.requantize") == 1


def test_one_that_stays_says_why_and_changes_nothing():
    x = qnn.input("x", X.shape, IN)
    shared = conv(x)
    outputs = {
        "its input is a graph input": [op.requantize(x, OUT)],
        "is a graph input": [op.requantize(op.max_pool2d(x, (2, 2)), OUT)],
        "its input has other users": [op.requantize(shared, OUT), op.relu(shared)],
        "its input is a graph output": [op.requantize(shared, OUT), shared],
    }
    for reason, values in outputs.items():
        graph = qnn.Graph([x], values)
        merged = merge_rescales(graph)
        assert str(merged) == str(graph)
        (found,) = free_standing_rescales(merged).values()
        assert found.endswith(reason)

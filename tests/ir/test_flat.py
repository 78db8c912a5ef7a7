import copy
import pickle

import numpy as np

import qnn
from qnn.ir.flat import fingerprint
from tests.support.small_graphs import accumulator, affine, convolution, random_input


def test_a_deep_graph_pickles():
    y = x = qnn.input("x", (2,), "int32")
    for _ in range(3000):
        y = y + 1
    graph = pickle.loads(pickle.dumps(qnn.Graph([x], [y])))
    assert qnn.interpret(graph, [0, 7]).tolist() == [3000, 3007]


def test_a_copy_has_the_same_text_results_and_fingerprint():
    for graph in (convolution(), accumulator()):
        for twin in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
            x = random_input(graph)
            assert (str(twin), fingerprint(twin)) == (str(graph), fingerprint(graph))
            assert np.array_equal(qnn.interpret(twin, x), qnn.interpret(graph, x))
            assert not any(v.data.flags.writeable for v in twin.values() if v.data is not None)


def test_any_difference_changes_the_fingerprint():
    a, b = (qnn.input(name, (2,), "float32") for name in "ab")
    scales = (0.1, np.nextafter(0.1, 1))
    graphs = [
        *(affine(), affine(by=3), affine((3, 2)), affine(("n", 3)), affine(dtype="int32")),
        *(affine(by=0.0), affine(by=-0.0), convolution(seed=0), convolution(seed=1)),
        *(qnn.Graph([a, b], [y]) for y in (a - b, b - a, a + b, (a + b).named("y"))),
        *(qnn.Graph([a], [qnn.op.quantize(a, qnn.QType("int8", scale))]) for scale in scales),
    ]
    assert len(set(map(fingerprint, graphs))) == len(graphs)
    assert fingerprint(affine()) == fingerprint(graphs[0])

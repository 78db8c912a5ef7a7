import numpy as np
import pytest

import qnn
from qnn.ir import Dim
from qnn.transform.specialization import bind_sizes, specialize

b = qnn.Builder()


def pair():
    x, y = qnn.input("x", ("n", 2), "int32"), qnn.input("y", ("n", "m"), "int32")
    return qnn.Graph([x, y], [b.reshape(b.concat([x, y], 1), (-1,))])


def test_sizes_are_read_from_the_inputs():
    assert bind_sizes(pair(), [(3, 2), (3, 5)]) == {"n": 3, "m": 5}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 2), (4, 5)], r"'y' has the shape \(4, 5\); expected \(n, m\), here \(3, 5\)"),
        ([(3, 1), (3, 5)], r"'x' has the shape \(3, 1\)"),
        ([(3,), (3, 5)], r"'x' has the shape \(3,\)"),
    ],
)
def test_shapes_that_disagree_are_refused(shapes, message):
    with pytest.raises(qnn.InputError, match=message):
        bind_sizes(pair(), shapes)


def test_some_or_all_names_may_be_given():
    assert specialize(pair(), {"m": 1}).outputs[0].shape == (3 * Dim.named("n"),)
    assert specialize(pair(), {"n": 3, "m": 5}).outputs[0].shape == (21,)


def test_type_rules_run_again():
    x = qnn.input("x", ("n",), "int32")
    graph = qnn.Graph([x], [b.reshape(x, (2, 2))])
    with pytest.raises(qnn.InputError, match="does not take n=5: .*prim.reshape"):
        specialize(graph, {"n": 5})


def test_sizes_reach_attrs_and_the_bodies_of_loops():
    x = qnn.input("x", ("steps", "width"), "int32")
    _, rows = b.scan(lambda _, row, __: ([], [row[0] + b.iota(Dim.named("width"))]), [], [x])
    assert qnn.interpret(qnn.Graph([x], rows), np.int32([[5, 5], [7, 7]])).tolist() == [
        [5, 6],
        [7, 8],
    ]

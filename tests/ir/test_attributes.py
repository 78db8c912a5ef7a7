import numpy as np
import pytest

import qnn

QTYPE = qnn.QType("int8", 0.5)
X = qnn.input("x", (1, 3, 3, 200), QTYPE)
W = qnn.const(np.ones((2, 1, 1, 100)), QTYPE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: qnn.op.conv2d(X, W, strides=2), "qnn.conv2d: strides is 2: .*sequence"),
        (lambda: qnn.op.conv2d(X, W, padding="same"), "qnn.conv2d: padding is 'same'"),
        (lambda: qnn.op.conv2d(X, W, groups=2.0), "qnn.conv2d: groups is 2.0; takes an integer"),
        (lambda: qnn.op.reshape(X, 1800), "prim.reshape: shape is 1800"),
        (lambda: qnn.op.concatenate([X, X], None), "qnn.concatenate: axis is None"),
        (lambda: qnn.op.leaky_relu(X, None, QTYPE), "qnn.leaky_relu: alpha is None"),
        (lambda: qnn.op.softmax(X, QTYPE, beta="1"), "qnn.softmax: beta is '1'; takes a number"),
    ],
)
def test_a_bad_attr_is_refused_with_its_name_and_the_ops(build, message):
    with pytest.raises(qnn.GraphError, match=message):
        build()


def test_a_numpy_integer_serves_as_an_integer():
    graph = qnn.Graph([X], [qnn.op.conv2d(X, W, groups=np.int8(2))])
    assert (qnn.interpret(graph, np.ones(X.shape, "int8")) == 100).all()

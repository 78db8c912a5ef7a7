import numpy as np
import pytest

import qnn
from qnn.op import nn

IMAGE = (2, 7, 6, 4)
EXTRAS = ("peephole", "norm_scale", "projection", "projection_bias")
CASES = [
    (nn.Dense(), [(5,), (3, 5), (3,)]),
    (nn.MatMul(), [(2, 1, 3, 5), (4, 5, 2)]),
    (nn.Conv2d((2, 1), (1, 0, 2, 1), (1, 2), 2), [IMAGE, (6, 3, 2, 2), (6,)]),
    (nn.Conv2dTranspose((2, 3), (1, 2, -1, 1), (2, 1), 2), [IMAGE, (6, 3, 2, 2), (6,)]),
    (nn.Conv2dTranspose((2, 2)), [IMAGE, (3, 2, 2, 4)]),
    (nn.MaxPool2d((3, 2), (2, 1), (1, 1, 0, 1)), [IMAGE]),
    (nn.AveragePool2d((3, 3), (2, 2), (1, 1, 2, 2), counted=(1, 1, 1, 1)), [IMAGE]),
    (nn.Mean((1, 2)), [IMAGE]),
    (nn.Prod((-1,), keepdims=True), [IMAGE]),
    (nn.ReduceMin((0, 2)), [IMAGE]),
    (nn.ArgMax(1), [IMAGE]),
    (nn.ArgMin(-1, keepdims=True, last=True), [IMAGE]),
    (nn.Softmax(1), [IMAGE]),
    (nn.LogSoftmax(), [IMAGE]),
    (nn.BatchNorm(epsilon=9.0), [IMAGE, *[(4,)] * 4]),
    (nn.LayerNorm((1, 2)), [IMAGE, (4,), (4,)]),
    (nn.LayerNorm(center=False), [IMAGE]),
    *(
        (nn.Pad([(1, 2), (7, 9)], mode, 3.0), [(1, 3)])
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    ),
    (nn.Resize((2, 3, 13, 4), cubic=-0.75, antialias=True), [IMAGE]),
    (nn.ResizeNearest((2, 14, 4, 4)), [IMAGE]),
    (nn.Rnn(reverse=True), [(4, 2, 3), (5, 3), (5, 5), (5,), (2, 5)]),
    (nn.Gru(clip=1.0), [(4, 2, 3), (6, 3), (6, 2), (6,), (2, 2)]),
    (
        nn.Lstm(coupled=True, cell_clip=0.5, projection_clip=1.0, extras=EXTRAS),
        [(4, 2, 3), (15, 3), (15, 4), (15,), (2, 4), (2, 5), (15,), (15,), (4, 5), (4,)],
    ),
]


@pytest.mark.parametrize(("op", "shapes"), CASES, ids=[op.name for op, _ in CASES])
def test_lowering_matches_reference(op, shapes):
    rng = np.random.default_rng(1)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    x = qnn.input("x", [f"d{axis}" for axis in range(len(shapes[0]))], "float32")
    graph = qnn.Graph([x], op.apply(x, *map(qnn.const, arrays[1:])))
    got = qnn.interpret(graph, arrays[0])
    expected = op.reference(*(array.astype(np.float64) for array in arrays))
    if len(graph.outputs) == 1:
        got, expected = [got], [expected]
    for one, other in zip(got, expected, strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5)


def test_a_type_error_names_the_op_and_the_operand():
    x = qnn.input("x", (1, 4), "float32")
    with pytest.raises(qnn.GraphError, match=r"nn.dense: w is int8\[2, 4\]; takes float32"):
        nn.Dense()(x, qnn.const(np.zeros((2, 4), np.int8)))

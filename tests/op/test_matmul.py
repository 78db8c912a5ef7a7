import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import qnn
from qnn.op.quantized.layers.matmul import BatchMatmul


@given(
    mutually_broadcastable_shapes(signature="(m,k),(k,n)->(m,n)", max_dims=2, max_side=5),
    st.integers(0, 2**32),
)
def test_sums_are_exact(shapes, seed):
    rng = np.random.default_rng(seed)
    left, right = (rng.integers(0, 256, shape) for shape in shapes.input_shapes)
    scales, zeros = rng.uniform(0.1, 1, right.shape[-1]), rng.integers(0, 256, right.shape[-1])
    x = qnn.input("x", left.shape, qnn.QType("uint8", 0.5, 9))
    w = qnn.input("w", right.shape, qnn.QType("uint8", scales, zeros, axis=-1))
    y = qnn.op.batch_matmul(x, w)
    got = qnn.interpret(qnn.Graph([x, w], [y]), left.astype("uint8"), right.astype("uint8"))
    np.testing.assert_array_equal(got, (left - 9) @ (right - zeros))
    real = y.node.op.reference(x.qtype.to_real(left), w.qtype.to_real(right))
    np.testing.assert_allclose(y.qtype.to_real(got), real, atol=1e-6)


def test_16_bit_sums_do_not_wrap():
    x = qnn.input("x", (8, 8), qnn.QType("int16", 1.0))
    y = BatchMatmul(qnn.QType("int16", 2.0**20))(x, x)
    got = qnn.interpret(qnn.Graph([x], [y]), np.full((8, 8), -32768, "int16"))
    assert (got == 8 * 2**10).all()


def test_scales_along_the_summed_axis_are_refused():
    x = qnn.input("x", (3, 2), qnn.QType("int8", 1.0))
    w = qnn.input("w", (2, 3), qnn.QType("int8", [1.0, 2.0], axis=0))
    with pytest.raises(qnn.GraphError, match="qnn.batch_matmul: w is .* only on the last axis"):
        qnn.op.batch_matmul(x, w)

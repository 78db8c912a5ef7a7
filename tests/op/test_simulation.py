import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn


@given(st.sampled_from(["int8", "uint8", "int16"]), st.integers(-2, 1), st.integers(0, 2**32))
def test_floats_hold_what_the_real_ops_give(dtype, axis, seed):
    rng = np.random.default_rng(seed)
    scales = np.float32([0.25, *rng.uniform(0.001, 0.1, 3)])
    zeros = rng.integers(0, 100, 4).astype("int32")
    data = (rng.integers(-400, 400, (4, 4)) / 8).astype("float32")
    x = qnn.input("x", (4, 4), "float32")
    scale, zero = qnn.input("scale", (4,), "float32"), qnn.input("zero", (4,), "int32")
    steps = qnn.op.simulated_quantize(x, dtype, scale, zero, axis=axis)
    real = qnn.op.simulated_dequantize(steps, scale, zero, axis=axis)
    q = qnn.op.quantize(x, qnn.QType(dtype, scales, zeros, axis))
    graph = qnn.Graph([x, scale, zero], [steps, real, q, qnn.op.dequantize(q)])
    got = qnn.interpret(graph, data, scales, zeros)
    assert got[0].dtype == "float32"
    np.testing.assert_array_equal(got[:2], got[2:])
    np.testing.assert_array_equal(steps.node.op.reference(data, scales, zeros), got[0])
    np.testing.assert_allclose(real.node.op.reference(got[0], scales, zeros), got[1], rtol=1e-6)


def test_numbers_serve_as_parameters():
    x = qnn.input("x", (4,), "float32")
    graph = qnn.Graph([x], [qnn.op.simulated_quantize(x, "int8", 0.5, 3)])
    assert qnn.interpret(graph, np.float32([-0.25, 0.25, 99, np.nan])).tolist() == [2, 4, 127, -128]


def test_parameters_must_fit_the_axis():
    with pytest.raises(qnn.GraphError, match="scale is .* takes one entry, or the 4 of axis -1"):
        qnn.op.simulated_dequantize(qnn.input("x", (3, 4), "float32"), [1, 2, 3])

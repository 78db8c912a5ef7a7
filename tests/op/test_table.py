import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn
from qnn.op.quantized.table import FUNCTIONS, every_integer

SCALAR = {
    "abs": abs,
    "cos": math.cos,
    "elu": lambda x: x if x > 0 else math.exp(x) - 1,
    "erf": math.erf,
    "exp": math.exp,
    "gelu": lambda x: x * math.erfc(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x / (1 + math.exp(-1.5957691216 * x - 0.0713548163 * x**3)),
    "hard_swish": lambda x: 0 if x < -3 else x if x > 3 else x * (x + 3) / 6,
    "log": lambda x: math.log(x) if x > 0 else -math.inf,
    "rsqrt": lambda x: x**-0.5 if x > 0 else math.inf,
    "sigmoid": lambda x: (1 + math.tanh(x / 2)) / 2,
    "sin": math.sin,
    "softplus": lambda x: math.log1p(math.exp(x)),
    "sqrt": lambda x: max(x, 0) ** 0.5,
    "swish": lambda x: x * (1 + math.tanh(x / 2)) / 2,
    "tanh": math.tanh,
}


@given(st.floats(0.001, 0.08), st.integers(-128, 127), st.floats(0.004, 0.1), st.integers(0, 255))
def test_each_function_gives_the_nearest_step(scale, zero, out_scale, out_zero):
    x = qnn.input("x", (256,), qnn.QType("int8", scale, zero))
    out = qnn.QType("uint8", out_scale, out_zero)
    graph = qnn.Graph([x], [qnn.op.unary(x, name, out) for name in FUNCTIONS])
    for name, got in zip(FUNCTIONS, qnn.interpret(graph, every_integer(x.dtype)), strict=True):
        steps = [SCALAR[name](scale * (q - zero)) / out_scale for q in range(-128, 128)]
        assert np.abs(got - np.clip(np.add(steps, out_zero), 0, 255)).max() <= 0.50001, name


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_entries_run_from_the_least_integer_up(dtype):
    data = every_integer(np.dtype(dtype))
    entries = np.random.default_rng(0).normal(size=len(data)).astype("float32")
    x = qnn.input("x", data.shape, qnn.QType(dtype, 0.5, 3))
    y = qnn.op.lookup(x, qnn.const(entries))
    np.testing.assert_array_equal(qnn.interpret(qnn.Graph([x], [y]), data), entries)
    np.testing.assert_array_equal(y.node.op.reference(x.qtype.to_real(data), entries), entries)


def test_a_short_table_is_interpolated():
    data = every_integer(np.dtype("int16"))
    entries = np.random.default_rng(0).integers(-16000, 16000, 513)
    x = qnn.input("x", data.shape, qnn.QType("int16", 0.5))
    y = qnn.op.lookup(x, qnn.const(entries, qnn.QType("int16", 1.0)))
    expected = np.floor(np.interp(data, np.arange(-32768, 32769, 128), entries) + 0.5)
    np.testing.assert_array_equal(qnn.interpret(qnn.Graph([x], [y]), data), expected)


def test_refusals():
    x = qnn.input("x", (4,), qnn.QType("int8", 0.5))
    with pytest.raises(qnn.GraphError, match="qnn.unary: function is 'tan'; takes abs, "):
        qnn.op.unary(x, "tan", x.qtype)
    with pytest.raises(qnn.GraphError, match="qnn.lookup: table is .* takes 256 entries"):
        qnn.op.lookup(x, qnn.const(np.zeros(255, "int8")))
    with pytest.raises(qnn.GraphError, match="qnn.lookup: x is .* takes a quantized tensor"):
        qnn.op.lookup(qnn.input("x", (4,), "float32"), qnn.const(np.zeros(256, "int8")))

import numpy as np
import pytest

import qnn
from qnn.op import nn

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-40, 88.7, 88.8, -103, 3.4e38, np.pi]


def samples():
    """Floats of every exponent, many in the usual range, and the special ones."""
    rng = np.random.default_rng(0)
    anything = rng.integers(0, 2**32, 20000, np.uint32).view(np.float32)
    return np.concatenate([anything, rng.normal(0, 4, 20000), SPECIAL], dtype=np.float32)


def lowered_and_exact(op, *arrays, constant=None):
    inputs = [qnn.input(f"x{i}", array.shape, "float32") for i, array in enumerate(arrays)]
    extra = [] if constant is None else [np.float32(constant)]
    got = qnn.interpret(qnn.Graph(inputs, [op(*inputs, *map(qnn.const, extra))]), *arrays)
    with np.errstate(all="ignore"):
        exact = op.reference(*(array.astype(np.float64) for array in (*arrays, *extra)))
        return got, exact.astype(np.float32)


@pytest.mark.parametrize(
    ("op", "ulp", "floor"),
    [
        (nn.Exp(), 2, 0),
        (nn.Log(), 2, 0),
        (nn.Erf(), 2, 0),
        (nn.Sin(), 2, 0),
        (nn.Cos(), 2, 0),
        (nn.Tanh(), 3, 0),
        (nn.Atan(), 3, 0),
        (nn.Expm1(), 3, 0),
        (nn.Log1p(), 3, 0),
        (nn.Sigmoid(), 3, 2e-38),
        (nn.Softplus(), 3, 2e-38),
        (nn.Elu(1.5, 1.1), 3, 0),
    ],
    ids=str,
)
def test_functions_are_within_a_few_ulp_everywhere(op, ulp, floor):
    got, exact = lowered_and_exact(op, samples())
    np.testing.assert_allclose(got, exact, rtol=ulp * 2.0**-23, atol=max(floor, 2e-45))


@pytest.mark.parametrize(
    "op",
    [
        *(nn.Gelu(), nn.Gelu(approximate=True), nn.Silu(), nn.Mish(), nn.HardSwish(), nn.Relu()),
        *(nn.Clip(-1, 6), nn.LeakyRelu(), nn.HardSigmoid(), nn.Softsign(), nn.Neg(), nn.Abs()),
        *(nn.Sign(), nn.Square(), nn.Reciprocal(), nn.Sqrt(), nn.Rsqrt(), nn.Round("floor")),
    ],
    ids=str,
)
def test_activations_match_their_definitions(op):
    x = samples()
    got, exact = lowered_and_exact(op, x[x != -np.inf])
    np.testing.assert_allclose(got, exact, rtol=5e-7, atol=1e-7)


@pytest.mark.parametrize(
    "op",
    [nn.Pow(), nn.Minimum(), nn.Maximum(), nn.PRelu(), nn.SquaredDifference(), nn.Div()],
    ids=str,
)
def test_binary_functions_handle_every_pair_of_special_values(op):
    values = np.float32([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 2**24 + 2, *samples()[19950:20050]])
    got, exact = lowered_and_exact(op, values[:, None], values)
    np.testing.assert_allclose(got, exact, rtol=2.0**-22, atol=2e-45)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 1, 2, 3, 4, 1.7])
def test_constant_exponents(exponent):
    got, exact = lowered_and_exact(nn.Pow(), samples(), constant=exponent)
    np.testing.assert_allclose(got, exact, rtol=2.0**-22, atol=3e-45)


@pytest.mark.parametrize("op", [nn.Exp(), nn.Log(), nn.Log1p()], ids=str)
def test_exponential_and_logarithms_keep_twelve_digits_in_float64(op):
    spread = np.random.default_rng(0).uniform(-700, 700, 2000)
    x = np.concatenate([spread, np.exp(spread), SPECIAL, [2.0**-53 - 1, 709.7, 709.8, -800]])
    value = qnn.input("x", x.shape, "float64")
    with np.errstate(all="ignore"):
        exact = op.reference(x)
    np.testing.assert_allclose(qnn.interpret(qnn.Graph([value], [op(value)]), x), exact, rtol=1e-12)

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from qnn.ir import Dim, dims

N, M = Dim.named("n"), Dim.named("m")
OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
}
expressions = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-6, 6),
    lambda inner: st.tuples(st.sampled_from(list(OPERATORS)), inner, inner),
    max_leaves=8,
)


def evaluate(expression, names, column):
    if not isinstance(expression, tuple):
        return names.get(expression, expression)
    name, left, right = expression
    return OPERATORS[name][column](evaluate(left, names, column), evaluate(right, names, column))


@settings(max_examples=400)
@given(expressions, st.integers(0, 20), st.integers(0, 20))
def test_symbolic_arithmetic_agrees_with_integers(expression, n, m):
    sizes = {"n": n, "m": m}
    try:
        expected = evaluate(expression, sizes, 1)
    except ZeroDivisionError:
        return
    size = evaluate(expression, {"n": N, "m": M}, 0)
    assert dims.substitute(size, sizes) == expected
    low, high = dims.bounds(size)
    assert low <= expected <= high


def test_a_chain_of_padded_strides_stays_one_division():
    size = N
    for _ in range(5):
        padding = dims.maximum((-(-size // 2) - 1) * 2 + 3 - size, 0)
        size = (size + padding - 3) // 2 + 1
    assert str(size) == "floordiv(n + 31, 32)"


def test_an_expression_may_keep_doubling():
    size, expected = N, 5
    for _ in range(60):
        size = dims.minimum(size, M) + dims.maximum(size, 7)
        expected = min(expected, 9) + max(expected, 7)
    assert dims.substitute(size, {"n": 5, "m": 9}) == expected
    assert dims.names(size) == {"n", "m"}
    assert len(str(size)) < 5000


def test_a_product_of_many_sums_is_not_multiplied_out():
    names = [f"n{at}" for at in range(30)]
    size = dims.product(Dim.named(name) + 1 for name in names)
    assert dims.substitute(size, dict.fromkeys(names, 2)) == 3**30


def test_sums_divide_exactly():
    assert (384 * N + 384) // (64 * N + 64) == 6
    assert ((N + 1) * (M + 2) * M) // (N + 1) == (M + 2) * M


def test_names_cancel_to_integers():
    assert (N + 3) - N == 3
    assert (6 * N * M) // (2 * M) == 3 * N
    assert (4 * N + 1) % 2 == 1
    assert N * M == M * N


def test_sizes_print_as_they_are_written():
    assert str((2 * N - 1, (N + 1) // 2)) == "(2*n - 1, floordiv(n + 1, 2))"


def test_only_a_known_gap_rules_out_equality():
    assert dims.may_equal(N, M) and dims.may_equal(N, 3)
    assert not dims.may_equal(N, N + 1)


@given(st.lists(st.lists(st.integers(0, 3), max_size=3).map(tuple), max_size=3))
@settings(max_examples=100)
def test_broadcast_agrees_with_numpy(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        with pytest.raises(qnn.GraphError, match="do not broadcast"):
            qnn.broadcast(*shapes)
    else:
        assert qnn.broadcast(*shapes) == expected


def test_broadcast_keeps_open_sizes():
    assert qnn.broadcast((N, 1), (1, M), (4,)) == (N, 4)


def test_an_open_size_is_not_static():
    with pytest.raises(qnn.GraphError, match="the size n is open"):
        dims.static((1, N))

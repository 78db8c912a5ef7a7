import functools

import numpy as np
import pytest

import qnn
from tests.support.small_graphs import affine, convolution, sum_and_difference

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module", params=["compiled", "interpreted"])
def runner(request):
    """Turns a function that makes a graph into a function that runs it."""
    if request.param == "compiled":
        return functools.cache(lambda make: qnn.compile(make()))
    return lambda make: functools.partial(qnn.interpret, make())


def with_open_batch():
    return affine(("n", 3))


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("make", [affine, with_open_batch])
@pytest.mark.parametrize(
    "given",
    [
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        np.asfortranarray(X),
        np.broadcast_to(X, X.shape),
        unaligned(X),
        X.astype(X.dtype.newbyteorder()),
        np.asfortranarray(X, ">f8"),
        X.astype(np.float64),
        X.view(type("Subclass", (np.ndarray,), {})),
        X.tolist(),
        [[0, 1, 2], [3, 4, 5]],
        list(X),
        memoryview(X),
    ],
)
def test_any_layout_gives_the_same_result(runner, make, given):
    y = runner(make)(given)
    assert (type(y), y.dtype, y.tolist()) == (np.ndarray, np.float32, [[1, 3, 5], [7, 9, 11]])


def test_lists_of_integers_are_converted_if_they_fit(runner):
    run = runner(sum_and_difference)
    assert run([1, 2, 3, 4], np.ones(4, ">i4"))[1].tolist() == [0, 1, 2, 3]
    with pytest.raises(qnn.InputError, match="'b' holds 2147483648; int32 takes"):
        run([1, 2, 3, 4], [1, 2**31, 3, 4])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((), r"got 0 inputs; the model takes 1: 'x' \(float32 \(2, 3\)\)"),
        ((X, X), "got 2 inputs"),
        (({"x": X},), "call model.run"),
        ((X.T,), r"'x' has the shape \(3, 2\); expected \(2, 3\)"),
        ((X.ravel(),), r"has the shape \(6,\)"),
        ((X.astype(np.uint8),), "has the dtype uint8; expected float32"),
        ((X.astype(complex),), "has the dtype complex128"),
        ((None,), "is a NoneType"),
        (("text",), "is a str"),
        (([[1], [2, 3]],), "is not an array"),
    ],
)
def test_wrong_arguments_say_what_was_expected(runner, given, message):
    with pytest.raises(qnn.InputError, match=message):
        runner(affine)(*given)


def test_floats_for_a_quantized_input_are_told_how_to_quantize(runner):
    with pytest.raises(qnn.InputError, match="Quantize .* scale 0.05 and zero point 3.*-128, 127"):
        runner(convolution)(np.zeros((1, 8, 8, 5)))
    with pytest.raises(qnn.InputError, match="has the dtype uint8; expected int8"):
        runner(convolution)(np.zeros((1, 8, 8, 5), np.uint8))

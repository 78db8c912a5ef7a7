import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from tests.support.onnx.quantized import session
from tests.support.onnx.text import assert_agrees, kinds, load, model, normal

bounds = st.integers(-7, 7) | st.sampled_from([2**63 - 2, -(2**63) + 1])


@settings(max_examples=60)
@given(bounds, bounds, st.sampled_from([1, 2, -1, -3]))
def test_slices_of_an_open_axis(start, end, step):
    body = "y = Slice(x, start, end, axis, step)"
    source = model("float[n] x", body, start=[start], end=[end], axis=[0], step=[step])
    assert_agrees(source, [(1,)], [(4,)], [(9,)], compiled=False)


def test_padding_that_is_computed_in_floats_folds_away_in_a_deep_net():
    layer = """
        size{0} = Shape<start=2>(x{0})
        real{0} = Cast<to=1>(size{0})
        half{0} = Div(real{0}, two)
        count{0} = Ceil(half{0})
        covered{0} = Mul(count{0}, two)
        span{0} = Add(covered{0}, one)
        lack{0} = Sub(span{0}, real{0})
        total{0} = Max(lack{0}, zero)
        end{0} = Cast<to=7>(total{0})
        pads{0} = Concat<axis=0>(zeros, end{0})
        padded{0} = Pad(x{0}, pads{0})
        x{1} = Conv<strides=[2]>(padded{0}, w)
    """
    body = "".join(layer.format(at, at + 1) for at in range(8))
    constants = {"zero": 0.0, "one": 1.0, "two": 2.0, "zeros": [0] * 5, "w": (1, 1, 3)}
    source = model("float[1, 1, t] x0", body, "x8", **constants)
    graph = assert_agrees(source, [(1, 1, 700)], [(1, 1, 256)], compiled=False)
    assert set(kinds(graph)) == {"nn.pad", "nn.conv2d", "prim.reshape"}


def test_counting_as_exporters_did_before_range():
    body = """
        size = Shape(x)
        ones = ConstantOfShape<value = int64[1] {1}>(size)
        y = NonZero(ones)
    """
    assert_agrees(model("float[n] x", body, opset=9), [(5,)], compiled=False)


def classifier(batch, tail="y = Softmax(flat)"):
    body = f"a = Conv(x, w) flat = Reshape(a, shape) {tail}"
    return model(f"float[{batch}, 2, 4, 4] x", body, w=(3, 2, 3, 3), shape=[1, -1], zero=[0])


def test_a_batch_fixed_at_one_takes_another_through_shapes():
    x, oracle = normal(4, 2, 4, 4), session(classifier(1))
    expected = np.concatenate([oracle.run(None, {"x": image[None]})[0] for image in x])
    got = qnn.compile(load(classifier(1), shapes={"x": x.shape}))(x)
    np.testing.assert_allclose(got, expected, atol=1e-6, strict=True)
    with pytest.raises(qnn.InputError, match=r"\(4, 2, 4, 4\)"):
        qnn.compile(load(classifier(1)))(x)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Softmax<axis=0>(flat)",
        "y = ReduceMean(flat)",
        "y = Gather(flat, zero)",
        "y = Concat<axis=0>(flat, flat)",
        "y = Gemm<transA=1>(flat, flat)",
        "y = Squeeze(flat)",
        "y = CumSum(flat, zero)",
        "peak = ReduceMax(flat) y = Div(flat, peak)",
    ],
)
def test_a_graph_that_would_mix_the_entries_of_a_batch_refuses(tail):
    with pytest.raises(qnn.UnsupportedError, match="fixes its batch at 1, and cannot take 4"):
        load(classifier(1, tail), shapes={"x": (4, 2, 4, 4)})


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        ({"z": (1,)}, "names 'z'"),
        ({"x": (1, 2, 5, 4)}, "fixes the shape"),
        ({"x": (1, 2, 4)}, "fixes the shape"),
    ],
)
def test_shapes_that_do_not_fit_the_file(shapes, complaint):
    with pytest.raises(qnn.InputError, match=complaint):
        load(classifier("n"), shapes=shapes)


def test_one_name_is_one_size():
    run = qnn.compile(load(model("float[n] a, float[n] b", "y = Add(a, b)")))
    with pytest.raises(qnn.InputError, match="input 'b'"):
        run(normal(3), normal(2))


def test_integer_division_by_a_row_that_does_not_fill_a_vector():
    source = model("int64[n, 5] x", "y = Div(x, powers)", powers=[1, 3, 9, 27, 81])
    assert_agrees(source, [np.arange(-70, 80, 10).reshape(3, 5)])

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn
from tests.support.onnx.text import assert_agrees, kinds, model, normal


def test_layers_stay_channels_last_for_any_image_size():
    source = model(
        "float[n, 3, h, w] x",
        """
        a = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(x, w1)
        normed = BatchNormalization(a, g, g, g, v)
        active = HardSwish(normed)
        squeezed = GlobalAveragePool(active)
        gate = Sigmoid(squeezed)
        excited = Mul(active, gate)
        p, q = Split<axis=1, num_outputs=2>(excited)
        pooled = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(q)
        joined = Concat<axis=1>(p, pooled)
        grown = Resize(joined, "", scales)
        padded = Pad<mode="reflect">(grown, pads)
        instance = InstanceNormalization(padded, g, v)
        deep = Conv<group=8>(instance, w2, g)
        mean = ReduceMean<keepdims=0>(deep, axes)
        y = Gemm<transB=1>(mean, w3)
        """,
        w1=(8, 3, 3, 3),
        w2=(8, 1, 3, 3),
        w3=(5, 8),
        g=(8,),
        v=np.ones(8),
        scales=[1.0, 1, 2, 2],
        pads=[0, 0, 1, 1] * 2,
        axes=[2, 3],
    )
    graph = assert_agrees(source, [(1, 3, 8, 8)], [(2, 3, 11, 6)])
    assert kinds(graph).count("prim.transpose") == 1
    assert "nn.batch_norm" not in kinds(graph)


def test_the_transposes_around_each_layer_of_a_tensorflow_model_cancel():
    layer = """
        a{0} = Transpose<perm=[0, 3, 1, 2]>(x{0})
        b{0} = Conv(a{0}, w)
        c{0} = Transpose<perm=[0, 2, 3, 1]>(b{0})
        x{1} = Relu(c{0})
    """
    body = layer.format(0, 1) + layer.format(1, 2)
    graph = assert_agrees(model("float[n, 7, 7, 4] x0", body, "x2", w=(4, 4, 3, 3)), [(2, 7, 7, 4)])
    assert kinds(graph) == ["nn.conv2d", "nn.relu"] * 2


@st.composite
def windows(draw):
    rank = draw(st.integers(1, 3))

    def sizes(low, high, count=rank):
        return draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel = sizes(2, 3)
    attributes = f"kernel_shape={kernel}, strides={sizes(1, 3)}"
    if draw(st.booleans()):
        attributes += f", pads={sizes(0, 1, 2 * rank)}, dilations={sizes(1, 2)}"
    else:
        attributes += f', auto_pad="{draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))}"'
    declared = f"float[n, 4, {', '.join('dhw'[:rank])}] x"
    return declared, attributes, kernel, (2, 4, *sizes(5, 8))


@given(windows(), st.sampled_from(["Conv", "ConvTranspose"]), st.sampled_from([1, 2, 4]))
def test_convolutions(window, op, groups):
    declared, attributes, kernel, shape = window
    body = f"y = {op}<{attributes}, group={groups}>(x, weights, bias)"
    source = model(declared, body, weights=(4, 4 // groups, *kernel), bias=(4,))
    assert_agrees(source, [shape], compiled=False)


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
@given(windows(), st.booleans())
def test_pools(op, window, ceil):
    declared, attributes, _, shape = window
    body = f"y = {op} {attributes}, ceil_mode={int(ceil and 'pads' in attributes)}>(x)"
    if "SAME" not in attributes or "3" not in attributes.partition("strides")[2]:
        assert_agrees(model(declared, body), [shape], compiled=False)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_resize_by_scales_and_by_sizes(mode, coordinates):
    op = f'Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">'
    body = f'y = {op}(x, "", scales) sizes = Shape(like) z = {op}(x, "", "", sizes)'
    inputs = "float[1, 2, h, w] x, float[1, 2, p, q] like"
    calls = [(1, 2, 10, 7), (1, 2, 3, 16)], [(1, 2, 5, 20), (1, 2, 13, 8)]
    source = model(inputs, body, "y, z", scales=[1, 1, 0.7, 1.5])
    graph = assert_agrees(source, *calls, compiled=False)
    # Profiling lowers a graph while its sizes are still open.
    lowered, arrays = qnn.transform.canonicalize(graph), [normal(*shape) for shape in calls[0]]
    for pair in zip(qnn.interpret(lowered, *arrays), qnn.interpret(graph, *arrays), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (7, "Upsample<{}, scales=[1.0, 1.0, 2.0, 1.5]>(x)"),
        (9, "Upsample<{}>(x, up)"),
        (10, "Resize<{}>(x, mixed)"),
    ],
)
def test_older_forms_of_resize(mode, opset, call):
    body = "y = " + call.format(f'mode="{mode}"')
    source = model(
        "float[1, 2, h, w] x", body, "y", opset, up=[1, 1, 3, 2.5], mixed=[1, 1, 0.6, 2.5]
    )
    assert_agrees(source, [(1, 2, 9, 6)], compiled=False)

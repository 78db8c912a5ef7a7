"""Other batch sizes, and open dimensions."""

import numpy as np
import pytest

import qnn
from qnn.frontend.tflite import import_tflite
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_same, interpret_calls, random_calls
from tests.support.tflite.layers import Draw
from tests.support.tflite.models import Model, random_array


def floats(model, *shape):
    return model.tensor(shape, "float32")


def reshape(model, x, *shape):
    return model.op("RESHAPE", [x, model.const(list(shape))], floats(model, *map(abs, shape)))


def classifier(flat=(1, -1), **fields):
    model = Draw("float32", "litert", 0)
    x = model.input((1, 2, 3, 4), "float32", name="x", **fields)
    w = model.weights((5, 24), 24)
    y = model.op("FULLY_CONNECTED", [reshape(model, x, *flat), w, None], floats(model, 1, 5))
    y = reshape(model, y, 1, 5)
    return model.build(model.op("SOFTMAX", [y], floats(model, 1, 5), "SoftmaxOptions", beta=1.0))


@pytest.mark.parametrize("flat", [(1, -1), (1, 24), (-1, 24), (24,)])
def test_a_batch_gives_what_each_sample_gives_alone(flat):
    data = classifier(flat)
    if flat == (24,):
        with pytest.raises(qnn.InputError, match="batch of 1.*FULLY_CONNECTED"):
            import_tflite(data, shapes={"x": (4, 2, 3, 4)})
        return
    graph = import_tflite(data, shapes={"x": (4, 2, 3, 4)})
    [[x]] = random_calls(graph)
    alone = [y for [y] in oracle.run_calls(data, [[row[None]] for row in x])]
    assert_same(interpret_calls(graph, [[x]]), [[np.concatenate(alone)]], 1e-6)


def test_an_open_batch_has_its_declared_size_until_another_is_given():
    data = classifier(shape_signature=[-1, 2, 3, 4])
    assert import_tflite(data).inputs[0].shape == (1, 2, 3, 4)
    assert import_tflite(data, shapes={"x": (3, 2, 3, 4)}).outputs[0].shape == (3, 5)
    with pytest.raises(qnn.InputError):
        qnn.interpret(import_tflite(data), np.zeros((4, 2, 3, 4), np.float32))


def first_sample(model, x):
    bounds = [model.const([0, 0]), model.const([1, 4])]
    return model.op("SLICE", [x, *bounds], floats(model, 1, 4))


def mean_over_samples(model, x):
    y = floats(model, 1, 4)
    return model.op("MEAN", [x, model.const([0])], y, "ReducerOptions", keep_dims=True)


def stacked_rows(model, x):
    y = model.op("CONCATENATION", [x, x], floats(model, 2, 4), "ConcatenationOptions", axis=0)
    return reshape(model, y, 1, 8)


def flat_softmax(model, x):
    y = reshape(model, x, 4)
    return model.op("SOFTMAX", [y], floats(model, 4), "SoftmaxOptions", beta=1.0)


def pool_over_samples(model, x):
    order = model.const([1, 0, 2, 3])
    y = model.op("TRANSPOSE", [reshape(model, x, 1, 1, 4, 1), order], floats(model, 1, 1, 4, 1))
    window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    return model.op("MAX_POOL_2D", [y], floats(model, 1, 1, 4, 1), "Pool2DOptions", **window)


@pytest.mark.parametrize(
    "layer", [first_sample, mean_over_samples, stacked_rows, flat_softmax, pool_over_samples]
)
def test_a_file_that_leans_on_its_batch_of_one_refuses_another(layer):
    model = Model()
    data = model.build(layer(model, model.input((1, 4), "float32", name="x")))
    import_tflite(data)
    with pytest.raises(qnn.InputError, match="batch of 1, and cannot take 4"):
        import_tflite(data, shapes={"x": (4, 4)})


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": (1, 2, 3, 4)}, r"names 'y'.*\['x'\]"),
        ({"x": (1, 2, 3)}, r"expected \(any, 2, 3, 4\)"),
        ({"x": (1, 5, 3, 4)}, r"is \(1, 5, 3, 4\)"),
        ({"x": (0, 2, 3, 4)}, r"is \(0, 2, 3, 4\)"),
    ],
)
def test_shapes_that_do_not_fit_the_file(shapes, message):
    with pytest.raises(qnn.InputError, match=message):
        import_tflite(classifier(), shapes=shapes)


def test_open_image_sizes_with_a_computed_reshape():
    model = Draw("int8", "litert", 0)
    x = model.input((1, 1, 1, 3), "int8", 0.05, 3, name="x", shape_signature=[-1, -1, -1, 3])
    w = model.weights((4, 3, 3, 3), 27, 0)
    inputs, y = [x, w, model.layer_bias(4, x, w)], model.tensor((1, 1, 1, 4), "int8", 0.05)
    model.op("CONV_2D", inputs, y, "Conv2DOptions", stride_h=2, stride_w=2)
    shape = model.op("SHAPE", [y], model.tensor((4,), "int32"), "ShapeOptions", out_type=2)
    bounds = [model.const([0]), model.const([1])]
    batch = model.op("SLICE", [shape, *bounds], model.tensor((1,), "int32"))
    parts, wanted = [batch, model.const([-1, 4])], model.tensor((3,), "int32")
    model.op("CONCATENATION", parts, wanted, "ConcatenationOptions")
    data = model.build(model.op("RESHAPE", [y, wanted], model.tensor((1, 1, 4), "int8", 0.05)))
    graph = import_tflite(data)
    assert not graph.is_static
    for shape in [(1, 5, 8, 3), (3, 6, 7, 3)]:
        pinned = import_tflite(data, shapes={"x": shape})
        [inputs] = random_calls(pinned)
        expected = [oracle.run(data, inputs)]
        assert_same([[qnn.interpret(graph, *inputs)]], expected)
        assert_same([[qnn.interpret(pinned, *inputs)]], expected)


def upsampler(kind):
    """The form that Keras gives a pool, a transposed convolution and an upsampling of any image."""
    d = Draw(kind, "litert", 0)
    parameters = d.parameters()

    def image():
        return d.result((1, 1, 1, 2), parameters)

    def doubled(x):
        shape = d.op("SHAPE", [x], d.tensor((4,), "int32"), "ShapeOptions", out_type=2)
        return d.op("MUL", [shape, d.const([1, 2, 2, 1])], d.tensor((4,), "int32"))

    x = d.input((1, 1, 1, 2), d.dtype, *parameters, name="x", shape_signature=[-1, -1, -1, 2])
    strides, window = {"stride_h": 2, "stride_w": 2}, {"filter_height": 2, "filter_width": 2}
    x = d.op("MAX_POOL_2D", [x], image(), "Pool2DOptions", padding=1, **strides, **window)
    inputs = [doubled(x), d.weights((2, 3, 3, 2), 9), x]
    x = d.op("TRANSPOSE_CONV", inputs, image(), "TransposeConvOptions", **strides)
    for name in ("NearestNeighbor", "Bilinear"):
        size = d.op(
            "GATHER", [doubled(x), d.const([1, 2])], d.tensor((2,), "int32"), "GatherOptions"
        )
        code = "RESIZE_BILINEAR" if name == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
        x = d.op(code, [x, size], image(), f"Resize{name}Options", half_pixel_centers=True)
    return d.build(x)


@pytest.mark.parametrize("kind", ["int8", "float32"])
def test_upsampling_by_computed_sizes_stays_open(kind):
    graph = import_tflite(upsampler(kind))
    for shape in [(1, 5, 8, 2), (2, 6, 3, 2)]:
        x = random_array(np.random.default_rng(0), shape, kind)
        assert_same([[qnn.interpret(graph, x)]], [oracle.run(upsampler(kind), [x])], 1e-6)


def test_sizes_that_cannot_stay_open_are_asked_for():
    model = Model()
    x = model.input((1, 1, 4), "float32", name="x", shape_signature=[1, -1, 4])
    x = model.op("SQUEEZE", [x], floats(model, 4), "SqueezeOptions")
    data = model.build(reshape(model, x, 8))
    with pytest.raises(qnn.ModelError, match=r"'x': \(1, 1, 4\).*shapes="):
        import_tflite(data)
    assert import_tflite(data, shapes={"x": (1, 2, 4)}).outputs[0].shape == (8,)

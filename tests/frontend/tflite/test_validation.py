"""Files that are damaged, inconsistent or unsupported."""

import contextlib

import numpy as np
import pytest

import qnn
from qnn.frontend.tflite import import_tflite, operator_support
from tests.support.tflite.layers import random_layer
from tests.support.tflite.models import Model, pack, unpack


def convolution():
    """Tensors 0 to 3 are x, w, the bias and the output."""
    model = Model()
    x = model.input((1, 4, 4, 2), "int8", 0.1, name="x")
    w = model.const(np.ones((3, 2, 2, 2)), "int8", [0.1, 0.2, 0.3], name="w")
    bias, y = model.const([1, 2, 3]), model.tensor((1, 4, 4, 3), "int8", 0.1, name="y")
    return model.build(
        model.op("CONV_2D", [x, w, bias], y, "Conv2DOptions", stride_h=1, stride_w=1)
    )


def part(root, path):
    main = root.subgraphs[0]
    kind, _, index = path.partition(" ")
    if kind in ("tensor", "quantization"):
        tensor = main.tensors[int(index)]
        return tensor if kind == "tensor" else tensor.quantization
    operator = main.operators[0]
    return {"root": root, "main": main, "op": operator, "options": operator.builtinOptions}[kind]


@pytest.mark.parametrize(
    ("path", "field", "value", "message"),
    [
        ("root", "version", 2, "version is 2"),
        ("root", "subgraphs", [], "no subgraph"),
        ("main", "outputs", [], "no outputs"),
        ("main", "outputs", [9], "outputs refers to tensor 9"),
        ("main", "inputs", [0, 0], "'x' is among the inputs twice"),
        ("main", "operators", [], "'y' is read before"),
        ("op", "opcodeIndex", 5, "operator code 5"),
        ("op", "inputs", [0, -2, 2], "CONV_2D refers to tensor -2"),
        ("op", "inputs", [0], "CONV_2D 'y': input 1 is missing"),
        ("op", "inputs", [3, 1, 2], "'y' is read before"),
        ("op", "outputs", [0], "'x', which has a value already"),
        ("op", "outputs", [3, 3], "has 2 outputs; expected 1"),
        ("options", "strideH", 0, "strides"),
        ("options", "dilationWFactor", -1, "dilation"),
        ("options", "padding", 7, "padding is unknown"),
        ("options", "fusedActivationFunction", 5, "activation 5"),
        ("tensor 0", "shape", [1, -4, 4, 2], "'x'.*negative"),
        ("tensor 0", "shape", [2**16, 2**16, 4, 2], "2\\^31 elements"),
        ("tensor 0", "shape", [4, 4, 2], "rank 4"),
        ("tensor 0", "shape", [1, 4, 4, 3], "2 channels"),
        ("tensor 0", "type", 5, "'x' has the type STRING"),
        ("tensor 0", "quantization", None, "takes a quantized tensor"),
        ("tensor 1", "shape", [3, 2, 2, 9], "'w': its buffer has 24 bytes"),
        ("tensor 1", "buffer", 77, "buffer is 77"),
        ("tensor 2", "shape", [2], "bias"),
        ("quantization 0", "scale", [-1.0], "'x'.*scale is -1"),
        ("quantization 0", "scale", [np.nan], "scale is nan"),
        ("quantization 3", "scale", [np.inf], "scale is inf"),
        ("quantization 3", "scale", [0.0], "without a scale"),
        ("quantization 0", "zeroPoint", [300], "zero_point is 300"),
        ("quantization 1", "zeroPoint", [0, 0], "3 scales, but 2 zero points"),
        ("quantization 1", "quantizedDimension", 1, "3 entries, but axis 1"),
        ("quantization 1", "quantizedDimension", 9, "axis 9"),
    ],
)
def test_one_bad_field_is_named(path, field, value, message):
    root = unpack(convolution())
    setattr(part(root, path), field, value)
    with pytest.raises((qnn.ModelError, qnn.UnsupportedError), match=message):
        import_tflite(pack(root))


def test_every_truncation_is_refused_or_changes_nothing():
    data = convolution()
    whole = str(import_tflite(data))
    for length in range(0, len(data), 3):
        with contextlib.suppress(qnn.ModelError):
            assert str(import_tflite(data[:length])) == whole
    with pytest.raises(qnn.ModelError, match="truncated"):
        import_tflite(data[: len(data) // 2])


@pytest.mark.parametrize("layer", ["conv", "lstm", "svdf", "arrangement", "softmax", "pool"])
def test_changed_bytes_give_a_graph_or_a_refusal(layer):
    data, rng, refused = random_layer(layer, "int8", "litert", 1), np.random.default_rng(0), 0
    for _ in range(60):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(0, len(data), 2)] = rng.choice([0, 1, 2, 127, 255], 2)
        try:
            import_tflite(changed.tobytes())
        except qnn.QnnError:
            refused += 1
    assert refused


def test_one_error_lists_every_unsupported_operator():
    model = Model()
    x = model.input((4,), "float32")
    for name, custom in [("SKIP_GRAM", None), ("RELU", None), ("Mine", b""), ("SKIP_GRAM", None)]:
        x = model.op(name, [x], model.tensor((4,), "float32"), custom=custom)
    data = model.build(x)
    listed = [("CUSTOM:Mine", 1, False), ("RELU", 1, True), ("SKIP_GRAM", 2, False)]
    assert operator_support(data) == listed
    with pytest.raises(qnn.UnsupportedError, match=r"CUSTOM:Mine \(x1\), SKIP_GRAM \(x2\)"):
        import_tflite(data)


def test_tensors_without_distinct_names_get_them():
    model = Model()
    x, y = (model.input((2,), "float32", name="") for _ in range(2))
    names = ("ADD", "MUL")
    outputs = [model.op(name, [x, y], model.tensor((2,), "float32", name="y")) for name in names]
    graph = import_tflite(model.build(*outputs))
    assert len({value.name for value in (*graph.inputs, *graph.outputs)}) == 4


def test_an_unknown_reference():
    with pytest.raises(qnn.InputError, match="'xnnpack'"):
        import_tflite(convolution(), reference="xnnpack")

"""The ways in which converters store weights and operator codes."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import qnn
from qnn.frontend.tflite import operator_support
from qnn.testing import assert_native_equals_interpreter
from tests.support.blocked import weight_bytes
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.models import Model, pack, unpack


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dense(model, w, depth, units, *element):
    x = model.input((2, depth), *element or ["float32"])
    y = model.tensor((2, units), *element or ["float32"])
    options = {"quantized_bias_type": schema.TensorType.INT32} if "int16" in element else {}
    model.op("FULLY_CONNECTED", [x, w, None], y, "FullyConnectedOptions", **options)
    return model.build(y)


def test_float16_weights_make_a_float_layer(rng):
    model = Model()
    half = model.const(rng.standard_normal((5, 6)), "float16")
    w = model.op("DEQUANTIZE", [half], model.tensor((5, 6), "float32"))
    graph = assert_matches_oracle(dense(model, w, 6, 5), tolerance=1e-6)
    assert [node.op.name for node in graph.nodes] == ["nn.dense"]


@pytest.mark.parametrize("kind, bits", [("int4", 4), ("int2", 2)])
@pytest.mark.parametrize("element", [("int8", 0.1, 3), ("int16", 0.001), ("float32",)])
@pytest.mark.parametrize("scales", [0.02, [0.01, 0.02, 0.03, 0.04, 0.05]])
def test_packed_weights(rng, kind, bits, element, scales):
    model = Model()
    w = model.const(rng.integers(0, 256, 5 * bits, np.uint8), kind, scales, shape=(5, 8))
    assert_matches_oracle(dense(model, w, 8, 5, *element), tolerance=1e-6)


@pytest.mark.parametrize("kind", ["int4", "uint4", "int2"])
def test_packed_weights_of_an_odd_count(rng, kind):
    model = Model()
    packed = rng.integers(0, 256, 4 if kind == "int2" else 8, np.uint8)
    w = model.const(packed, kind, 0.5, 1, shape=(3, 5))
    assert_matches_oracle(model.build(model.op("DEQUANTIZE", [w], model.tensor((3, 5), "float32"))))


def blockwise(rng, size=32, block=None, kind="int4", asymmetric=False):
    """A model, its weights, and their real numbers."""
    model, integers = Model(), rng.integers(0, 16, (4, 64)) - 8 * (kind[0] == "i")
    rows, columns = block or (1, 32)
    grid = (-(-4 // rows), -(-64 // columns))
    scales, zeros = rng.uniform(0.1, 1, grid).astype("float16"), rng.integers(0, 4, grid)
    packed = (integers[:, ::2] & 15 | integers[:, 1::2] << 4).astype("uint8")
    quantization = schema.QuantizationParametersT()
    quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    quantization.details = schema.BlockwiseQuantizationT(
        model.const(scales), model.const(zeros, "int32") if asymmetric else -1, size, block
    )
    stored = packed if "4" in kind else integers
    w = model.const(stored, kind, shape=(4, 64), quantization=quantization)
    at = np.ix_(np.arange(4) // rows, np.arange(64) // columns)
    return model, w, (integers - zeros[at] * asymmetric) * scales[at].astype(float)


@pytest.mark.parametrize("block", [None, (1, 32), (2, 16)])
def test_weights_scaled_by_block_are_their_real_numbers(rng, block):
    (model, w, reals), x = blockwise(rng, 32, block), rng.standard_normal((2, 64), "float32")
    graph = qnn.load(dense(model, w, 64, 4))
    assert [node.op.name for node in graph.nodes] == ["qnn.blocked_dense"]
    np.testing.assert_allclose(qnn.compile(graph)(x), x @ reals.T, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind, bits", [("int4", 4), ("int2", 2)])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_narrow_weights_of_a_float_layer_stay_packed(rng, kind, bits, asymmetric):
    model, scales = Model(), rng.uniform(0.01, 0.05, 64).tolist()
    w = model.const(rng.integers(0, 256, 64 * 25 * bits, np.uint8), kind, scales, shape=(64, 200))
    x, y = model.input((5, 200), "float32"), model.tensor((5, 64), "float32")
    options = {"asymmetric_quantize_inputs": asymmetric}
    model.op("FULLY_CONNECTED", [x, w, None], y, "FullyConnectedOptions", **options)
    graph = assert_matches_oracle(model.build(y), tolerance=1e-6)
    x = rng.standard_normal((5, 200), "float32")
    assert_native_equals_interpreter(graph, x, rtol=0, atol=0)
    assert weight_bytes(graph) < 64 * 200 * (bits + 1) / 8


def test_a_narrow_embedding_stays_packed(rng):
    model, scales = Model(), rng.uniform(0.01, 0.05, 16).tolist()
    w = model.const(rng.integers(0, 256, 16 * 20, np.uint8), "int4", scales, shape=(16, 40))
    ids = model.input((2,), "int32")
    rows = model.op("EMBEDDING_LOOKUP", [ids, w], model.tensor((2, 40), "float32"))
    graph = assert_matches_oracle(model.build(rows), [np.int32([15, 2])])
    assert graph.nodes[-1].op.name == "qnn.blocked_gather"


@pytest.mark.parametrize("block", [(1, 32), (2, 16), (3, 24), (4, 1)])
@pytest.mark.parametrize("kind", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("asymmetric", [False, True])
def test_blocks_of_any_shape(rng, block, kind, asymmetric):
    model, w, _ = blockwise(rng, 0, block, kind, asymmetric)
    whole = model.op("DEQUANTIZE", [w], model.tensor((4, 64), "float32"))
    ids = model.input((2,), "int32")
    rows = model.op("EMBEDDING_LOOKUP", [ids, w], model.tensor((2, 64), "float32"))
    assert_matches_oracle(model.build(whole, rows), [np.int32([3, 0])])


@pytest.mark.parametrize(
    "field, value, message",
    [
        ("blockSize", 16, r"8 scales for blocks of \(1, 16\)"),
        ("blockShape", [32], r"blocks are \(32,\)"),
        ("blockShape", [0, 32], r"blocks are \(0, 32\)"),
        ("zeroPoints", 2, "zero points of its blocks are not a constant"),
    ],
)
def test_blocks_that_do_not_fit(rng, field, value, message):
    model, w, _ = blockwise(rng)
    setattr(model.subgraph.tensors[w].quantization.details, field, value)
    with pytest.raises(qnn.ModelError, match=message):
        qnn.load(dense(model, w, 64, 4))


def sparse(rng, dtype, block):
    """A file that stores some blocks of each row of a 6 x 8 matrix."""
    model, kept = Model(), rng.random((6, 8 // block)) < 0.4
    rows, columns = schema.DimensionMetadataT(denseSize=6), schema.DimensionMetadataT(format=1)
    columns.arraySegmentsType = schema.SparseIndexVector.Int32Vector
    columns.arraySegments = schema.Int32VectorT([0, *kept.sum(1).cumsum().tolist()])
    columns.arrayIndicesType = schema.SparseIndexVector.Uint8Vector
    columns.arrayIndices = schema.Uint8VectorT(kept.nonzero()[1].tolist())
    layout = schema.SparsityParametersT([0, 1], None, [rows, columns])
    if block > 1:
        inner = schema.DimensionMetadataT(denseSize=block)
        layout = schema.SparsityParametersT([0, 1, 2], [1], [rows, columns, inner])
    element = (dtype, 0.1) if dtype == "int8" else (dtype,)
    values = rng.uniform(-99, 99, kept.sum() * block)
    w = model.const(values, *element, shape=(6, 8), sparsity=layout)
    w = model.op("DENSIFY", [w], model.tensor((6, 8), *element))
    if dtype != "float32":
        w = model.op("DEQUANTIZE", [w], model.tensor((6, 8), "float32"))
    return dense(model, w, 8, 6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights(rng, dtype, block):
    graph = assert_matches_oracle(sparse(rng, dtype, block), tolerance=1e-6)
    assert [node.op.name for node in graph.nodes] == ["nn.dense"]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda s: setattr(s, "traversalOrder", [0, 0, 2]), "axes are inconsistent"),
        (lambda s: setattr(s, "blockMap", [5]), "axes are inconsistent"),
        (lambda s: setattr(s.dimMetadata[0], "denseSize", 2**30), "another size"),
        (lambda s: setattr(s.dimMetadata[2], "denseSize", 3), "do not divide axis 1"),
        (lambda s: setattr(s.dimMetadata[1].arraySegments, "values", []), "do not add up"),
        (lambda s: setattr(s.dimMetadata[1], "arrayIndices", None), "has no indices"),
        (lambda s: setattr(v := s.dimMetadata[1].arrayIndices, "values", v.values + 2), "range"),
    ],
)
def test_a_damaged_sparse_tensor(rng, damage, message):
    root = unpack(sparse(rng, "float32", 4))
    damage(root.subgraphs[0].tensors[0].sparsity)
    with pytest.raises(qnn.ModelError, match=f"'t0'.*sparse.*{message}"):
        qnn.load(pack(root))


def test_weights_that_follow_the_flatbuffer(rng):
    model, w = Model(), rng.standard_normal((5, 6), "float32")
    root = unpack(dense(model, model.const(w), 6, 5))
    root.buffers[1] = schema.BufferT(offset=4096, size=w.nbytes)
    data = pack(root).ljust(4096, b"\0") + w.tobytes()
    assert_matches_oracle(data, tolerance=1e-6)
    with pytest.raises(qnn.ModelError, match="past the end"):
        qnn.load(data[:-1])


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_either_field_may_hold_the_operator_code(rng, field):
    """ai-edge-quantizer writes only the one, and early converters only the other."""
    model = Model()
    root = unpack(dense(model, model.const(rng.standard_normal((5, 6), "float32")), 6, 5))
    setattr(root.operatorCodes[0], field, 0)
    assert_matches_oracle(pack(root), tolerance=1e-6)


def test_the_operators_of_another_signature_do_not_count():
    model = Model()
    y = model.op("RELU", [model.input((2,), "float32")], model.tensor((2,), "float32"))
    model.start_subgraph()
    model.op("FlexSave", [model.input((2,), "float32")], [], custom=b"")
    assert operator_support(model.build(y)) == [("RELU", 1, True)]

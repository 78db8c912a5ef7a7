import attrs
import numpy as np
import pytest

import qnn
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.models import Model
from tests.support.tflite.operators import Operand, build, check, result, sample

pytestmark = pytest.mark.parametrize("dtype", ["float32", "int8"])


def indices(rng, shape, limit, dtype="int32"):
    return Operand(rng.integers(0, limit, shape).astype(dtype))


def test_axes_come_and_go(rng, dtype):
    x = sample(rng, (1, 3, 1, 2), dtype)
    for axis in (0, 2, -1, [4]):
        check("EXPAND_DIMS", [x, axis], x)
    for axes in ([], [0], [-2]):
        check("SQUEEZE", [x], x, "Squeeze", squeeze_dims=axes)
    for axis in (0, 2, -1):
        parts = [x, x.holding(x.data[:, ::-1]).fixed, x]
        check("PACK", parts, x, "Pack", axis=axis, values_count=3)
        count = x.data.shape[axis]
        check("UNPACK", [x], [x] * count, "Unpack", axis=axis, num=count)


def test_splits(rng, dtype):
    x = sample(rng, (4, 6), dtype)
    check("SPLIT", [-1, x], [x] * 3, "Split", num_splits=3)
    check("SPLIT_V", [x, [1, -1, 2], 1], [x] * 3, "SplitV", num_splits=3)
    check("SPLIT_V", [x, [4, 0], -2], [x] * 2, "SplitV", num_splits=2)


def test_slice(rng, dtype):
    x = sample(rng, (4, 5, 6), dtype)
    check("SLICE", [x, [1, 2, 0], [2, -1, 5]], x)
    check("SLICE", [x, Operand(np.int32([2, 0, 3])), [2, -1, 3]], x)
    for axes in ([0], [-1], [1, 2]):
        check("REVERSE_V2", [x, axes], x)


def test_strided_slice(rng, dtype):
    x = sample(rng, (4, 3, 5, 2), dtype)
    for _ in range(60):
        count = rng.integers(1, 5)
        begin, end = rng.integers(-6, 7, (2, count))
        strides = rng.choice([1, 1, 1, 2, -1, -2], count)
        kinds = rng.choice(["range", "shrink_axis", "new_axis"], count, p=[0.7, 0.2, 0.1])
        kinds[rng.integers(count)] = rng.choice(["ellipsis", "range"])
        shrinks = kinds == "shrink_axis"
        begin[shrinks], strides[shrinks] = rng.integers(-2, 2), 1
        flags = {kind: kinds == kind for kind in ("ellipsis", "shrink_axis", "new_axis")}
        flags |= {side: rng.random(count) < 0.5 for side in ("begin", "end")}
        masks = {f"{kind}_mask": int(flags[kind] @ 2 ** np.arange(count)) for kind in flags}
        bounds = [each.tolist() for each in (begin, end, strides)]
        check("STRIDED_SLICE", [x, *bounds], x, "StridedSlice", **masks)
    check("STRIDED_SLICE", [x, [1, 1, 2, 0], [2, 1, 3, 2], [1] * 4], x, "StridedSlice", offset=True)


def test_repeats(rng, dtype):
    x = sample(rng, (3, 1, 4), dtype)
    check("TILE", [x, [2, 3, 1]], x)
    check("TILE", [x, np.int64([1, 1, 3])], x)
    check("BROADCAST_TO", [x, [2, 3, 5, 4]], x)
    for mode in (0, 1):
        check("MIRROR_PAD", [x, [[2, 1], [0, mode], [3, 0]]], x, "MirrorPad", mode=mode)


def test_blocks(rng, dtype):
    x = sample(rng, (6, 4, 6, 8), dtype)
    check("SPACE_TO_DEPTH", [x], x, "SpaceToDepth", block_size=2)
    check("DEPTH_TO_SPACE", [x], x, "DepthToSpace", block_size=2)
    check("SPACE_TO_BATCH_ND", [x, [3, 2], [[2, 0], [1, 3]]], x)
    check("BATCH_TO_SPACE_ND", [x, [3, 2], [[2, 0], [1, 3]]], x)
    sequence = x.holding(x.data[:, 0])
    check("SPACE_TO_BATCH_ND", [sequence, [4], [[1, 1]]], x)
    check("BATCH_TO_SPACE_ND", [sequence, [2], [[0, 1]]], x)


def test_gathers(rng, dtype):
    x = sample(rng, (2, 3, 4, 5), dtype)
    for axis, shared, shape in [(0, 0, ()), (-1, 0, (2, 3)), (1, 1, (2, 7)), (3, -1, (2, 3, 2))]:
        picked = indices(rng, shape, x.data.shape[axis], rng.choice(["int32", "int64"]))
        check("GATHER", [x, picked], x, "Gather", axis=axis, batch_dims=shared)
    for count in (1, 3, 4):
        check("GATHER_ND", [x, indices(rng, (2, 6, count), x.data.shape[:count])], x)
    check("EMBEDDING_LOOKUP", [indices(rng, (5,), 2), x], x)
    lengths = indices(rng, (4,), 4)
    x = attrs.evolve(x, data=x.data.astype("int16")) if dtype == "int8" else x
    check("REVERSE_SEQUENCE", [x, lengths], x, "ReverseSequence", seq_dim=1, batch_dim=2)


@pytest.mark.parametrize("bad", [[0, 3], [1, -1], [2, 0], [0, 2**32]])
def test_each_coordinate_is_checked(rng, dtype, bad):
    x, at = sample(rng, (2, 3), dtype), Operand(np.int64([bad]))
    with pytest.raises(qnn.InputError, match="out of range"):
        qnn.interpret(qnn.load(build("GATHER_ND", [x, at], x)), x.data, at.data)


def test_embeddings_are_dequantized(rng, dtype):
    scale = rng.uniform(0.1, 1, 6 if dtype == "int8" else 1)
    table = Operand(rng.integers(-127, 128, (6, 4), "int8"), scale).fixed
    check("EMBEDDING_LOOKUP", [indices(rng, (9,), 6), table], result("float32"))


def test_placing(rng, dtype):
    x = sample(rng, (3, 4, 5), dtype)
    y = x.holding(x.data[::-1])
    for axis in (0, 1, -1):
        on, off = (x.holding(value) for value in (7, -2))
        check("ONE_HOT", [indices(rng, (2, 3), 6), 4, on, off], x, "OneHot", axis=axis)
    for shape in ((), (3,), (3, 4, 5)):
        check("SELECT", [sample(rng, shape, "bool"), x, y], x)
    check("SELECT_V2", [sample(rng, (5,), "bool"), x, y.holding(y.data[:, :1])], x)
    for starts in ([1, 0, 2], [-1, 2, 9]):
        update = y.holding(y.data[:2, :, :2])
        check("DYNAMIC_UPDATE_SLICE", [x, update, Operand(np.int32(starts))], x)


def test_shapes(rng, dtype):
    x = sample(rng, (3, 1, 2), dtype)
    check("SHAPE", [x], result("int64"), "Shape", out_type=4)
    check("RANK", [x], result("int32"))
    check("FILL", [[2, 3], x.holding(5)], x)
    check("BROADCAST_ARGS", [[3, 1, 2], [5, 1]], result("int32"))
    check("ZEROS_LIKE", [x], x, reference="litert" if dtype == "float32" else "tflite-micro")
    bounds = [(0.5, 2.0, 0.1), (1.0, -1.0, -0.3)] if dtype == "float32" else [(2, 9, 3), (5, 0, -1)]
    for each in bounds:
        check("RANGE", each, result(dtype.replace("8", "32")), tolerance=1e-6)


def test_a_shape_subgraph_folds(dtype):
    """Keras writes a flattening layer as RESHAPE(x, PACK(SHAPE(x)[0], -1))."""
    model, scale = Model(), 0.1 if dtype == "int8" else None
    x = model.input((2, 3, 4), dtype, scale)
    shape = model.op("SHAPE", [x], model.tensor((3,), "int32"), "ShapeOptions", out_type=2)
    bounds = [model.const([each]) for each in (0, 1, 1)]
    batch = model.tensor((), "int32")
    model.op("STRIDED_SLICE", [shape, *bounds], batch, "StridedSliceOptions", shrink_axis_mask=1)
    flat = model.tensor((2,), "int32")
    model.op("PACK", [batch, model.const(-1)], flat, "PackOptions", values_count=2)
    y = model.op("RESHAPE", [x, flat], model.tensor((2, 12), dtype, scale))
    graph = assert_matches_oracle(model.build(y))
    assert [node.op.name for node in graph.nodes] == ["prim.reshape"]


@pytest.mark.parametrize(
    "name, constants, options, message",
    [
        ("SLICE", [[0, 3, 0, 0], [1, 2, 1, 1]], {}, "lacks elements 3 to 4"),
        ("STRIDED_SLICE", [[0], [1], [0]], {}, "stride 0 is zero"),
        ("SPLIT_V", [[1], 1], {}, r"pieces of \(1,\) do not make up axis 1"),
        ("SQUEEZE", [], {"options": "Squeeze", "squeeze_dims": [1]}, "do not fill the shape"),
        ("TILE", [[1, -2, 1, 1]], {}, "repeats is"),
        ("SPACE_TO_DEPTH", [], {"options": "SpaceToDepth"}, "block is 0"),
        ("SPACE_TO_BATCH_ND", [[3, 1], [[0, 0], [0, 0]]], {}, "do not fill the shape"),
        ("GATHER", [[0]], {"options": "Gather", "axis": 4}, "axis 4 is out of range"),
        ("GATHER_ND", [[0] * 5], {}, "takes rows of coordinates"),
    ],
)
def test_refusals(rng, dtype, name, constants, options, message):
    x = sample(rng, (1, 4, 4, 2), dtype)
    with pytest.raises(qnn.ModelError, match=f"{name} 't.': .*{message}"):
        qnn.load(build(name, [x, *constants], x, **options))

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import qnn
from qnn import files
from qnn.codegen.jit import cache, weights
from qnn.codegen.plan import packing

WEIGHTS = np.random.default_rng(0).integers(-3, 4, (256, 1, 1, 128)).astype(np.float32)


def image_layer():
    x = qnn.input("x", (1, "height", "width", 128), "float32")
    return qnn.Graph([x], [qnn.op.nn.Conv2d()(x, qnn.const(WEIGHTS))])


def check(model, size):
    x = np.random.default_rng(size).integers(-3, 4, (1, size, size, 128)).astype(np.float32)
    np.testing.assert_array_equal(model(x), x @ WEIGHTS[:, 0, 0].T)


@pytest.fixture
def packed(monkeypatch):
    """The bytes of each array that has been packed."""
    sizes = []

    def pack(buffers):
        for key, array in packing.pack(buffers):
            sizes.append(array.nbytes)
            yield key, array

    monkeypatch.setattr(weights, "pack", pack)
    return sizes


@pytest.mark.parametrize("mapped", [False, True])
def test_new_sizes_and_new_models_reuse_the_packed_weights(packed, monkeypatch, mapped):
    if mapped:
        monkeypatch.setattr(cache, "_WORTH_MAPPING", 1)
    model = qnn.compile(image_layer())
    for size in (12, 14, 20):
        check(model, size)
    check(qnn.compile(image_layer()), 16)
    assert sum(packed) < 1.1 * WEIGHTS.nbytes
    assert qnn.cache.size() < 2 * WEIGHTS.nbytes


@pytest.mark.parametrize("setting", [("QNN_CACHE", "off"), ("QNN_CACHE_BYTES", "50000")])
def test_weights_are_shared_where_the_cache_cannot_hold_them(packed, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    model = qnn.compile(image_layer())
    for size in (12, 14):
        check(model, size)
    assert sum(packed) < 1.1 * WEIGHTS.nbytes


@pytest.mark.parametrize("harm", ["remove", "flip"])
def test_lost_or_damaged_weights_are_packed_again(cache_folder, harm):
    check(qnn.compile(image_layer()), 12)
    path = max(cache_folder.iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    path.unlink()
    if harm == "flip":
        data[1003] ^= 64
        path.write_bytes(data)
    check(qnn.compile(image_layer()), 12)


def test_a_model_outlives_the_entry_that_it_maps(monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_MAPPING", 1)
    model = qnn.compile(image_layer())
    check(model, 12)
    qnn.cache.clear()
    for size in (12, 14):
        check(model, size)


@pytest.mark.parametrize("external", [False, True])
def test_large_initializers_are_read_where_they_lie(tmp_path, monkeypatch, external):
    monkeypatch.setattr(files, "_WORTH_MAPPING", 1)
    matrix, path = WEIGHTS[:, 0, 0].T, tmp_path / "model.onnx"
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, None]) for name in "xy")
    x.type.tensor_type.shape.dim[1].dim_value = 128
    nodes = [
        helper.make_node("Cast", ["half"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["w", "wide"], ["twice"]),
        helper.make_node("MatMul", ["x", "twice"], ["y"]),
    ]
    stored = [
        numpy_helper.from_array(matrix, "w"),
        numpy_helper.from_array(np.float16(matrix), "half"),
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "g", [x], [y], stored), opset_imports=[helper.make_opsetid("", 17)]
    )
    onnx.save_model(model, path, save_as_external_data=external, location="w.bin")
    graph = qnn.load(path)
    for each in tmp_path.iterdir():
        each.write_bytes(bytes(each.stat().st_size))
    files.release_pages()
    ones = np.ones((1, 128), np.float32)
    np.testing.assert_array_equal(qnn.compile(graph)(ones), 2 * ones @ matrix)


def test_a_fork_has_a_state_of_its_own():
    x, total = qnn.input("x", (2,), "int32"), qnn.input("total", (2,), "int32")
    after = total + x
    graph = qnn.Graph([x], [after], [qnn.State(total, after, np.zeros(2, np.int32))])
    for model in (qnn.compile(graph), qnn.compile(graph)):
        assert model([1, 2]).tolist() == [1, 2]
        assert model._fork()([5, 5]).tolist() == [5, 5]
        assert model([1, 2]).tolist() == [2, 4]

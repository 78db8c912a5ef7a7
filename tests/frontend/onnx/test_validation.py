import numpy as np
import onnx
import pytest

import qnn
from tests.support.onnx.text import load, model, normal


def test_one_error_lists_every_unsupported_operator():
    body = """
        a = Det(x) b = local.Mystery(a) c = Det(b) d = Relu(c)
        y = If<then_branch = p () => (u) {u = MaxUnpool(d, d)}, else_branch = q () => (d) {}>(x)
    """
    listed = r"Det \(x2\), MaxUnpool \(x1\), local.Mystery \(x1\)"
    with pytest.raises(qnn.UnsupportedError, match=listed):
        load(model("float[2, 2] x", body))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = Relu(a) a = Relu(y)", "cycle"),
        ("y = Relu(nowhere)", "nothing produces the tensor 'nowhere'"),
        ("y = Relu(x) y = Abs(x)", "written twice"),
        ("y = Softmax<axis=4>(x)", "Softmax 'y': axis 4 is out of range"),
        ("y = Transpose<perm=[0, 0, 1, 2]>(x)", "not a permutation"),
        ("y = Conv<strides=[0, 1]>(x, w)", "strides"),
        ("y = Conv<pads=[1, 1]>(x, w)", "pads"),
        ("y = Conv<group=2>(x, w)", "Conv 'y'"),
        ("y = Conv<kernel_shape=[2, 2]>(x, w)", "kernel_shape"),
        ("y = MaxPool<kernel_shape=[9, 9]>(x)", "window spans 9"),
        ("y = Reshape(x, seven)", "do not fill"),
        ("y = Gather(x, seven)", "index 7 is out of range"),
        ("y = Add(x, w)", "do not broadcast"),
        ("y = Add(x, seven)", "int64"),
        ("y = Expand(x, huge)", "limit"),
        ("y = Relu<novel=1>(x)", "attribute 'novel'"),
        ("y = Relu(x, x)", "input 1"),
        ("y = LeakyRelu<alpha=1>(x)", "not of the type float"),
        ('y = Resize(x, "", negative)', "a scale is -1"),
        ('y = Einsum<equation="ab->b">(x)', "rank 4"),
        ("y = CenterCropPad(x)", "CenterCropPad 'y'"),
    ],
)
def test_an_ill_formed_graph_is_refused_while_loading(body, complaint):
    constants = {"w": (2, 2, 3, 3), "seven": [7], "huge": [2**60, 1, 1, 1], "negative": [-1.0] * 4}
    with pytest.raises(qnn.QnnError, match=complaint):
        load(model("float[1, 2, 4, 4] x", body, **constants))


def test_a_tensor_with_too_little_data():
    source = model("float[4] x", "y = Add(x, w)", w=(4,))
    source.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(qnn.ModelError, match="'w': its data does not fill"):
        load(source)


@pytest.mark.parametrize(
    "call",
    [
        "Gather(table, i)",
        "GatherElements(table, i)",
        "GatherND(table, i)",
        "ScatterND(table, i, row)",
        "ScatterElements(table, i, cell)",
    ],
)
def test_an_index_out_of_range_is_an_error_that_names_the_node(call):
    source = model("int64[1, 1] i", f"y = {call}", table=(5, 3), row=(1, 3), cell=(1, 1))
    run = qnn.compile(load(source))
    for index in (5, -6, 2**32, -(2**63)):
        with pytest.raises(qnn.InputError, match="'y.*out of range for 5 entries"):
            run(np.int64([[index]]))
    np.testing.assert_array_equal(run(np.int64([[-1]])), run(np.int64([[4]])))


WEIGHTS = normal(4)


def with_external_data(folder, location, **entries):
    source = model("float[4] x", "y = Add(x, w)", w=WEIGHTS)
    tensor = source.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location, **entries)
    tensor.ClearField("raw_data")
    folder.mkdir(exist_ok=True)
    (folder / "net.onnx").write_bytes(source.SerializeToString())
    return folder / "net.onnx"


def test_external_data_is_read_from_beside_the_model(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"abc" + WEIGHTS.tobytes())
    path = with_external_data(tmp_path, "data/w.bin", offset=3, length=16)
    np.testing.assert_array_equal(qnn.compile(path)(WEIGHTS), 2 * WEIGHTS)
    with pytest.raises(qnn.ModelError, match="load the model by its path"):
        qnn.load(path.read_bytes())


def test_a_model_and_its_data_may_both_be_links_into_a_download_cache(tmp_path):
    path = with_external_data(tmp_path / "blobs", "w.bin")
    (tmp_path / "blobs/1234").write_bytes(WEIGHTS.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/net.onnx").symlink_to(path)
    (tmp_path / "snapshot/w.bin").symlink_to("../blobs/1234")
    graph = qnn.load(tmp_path / "snapshot/net.onnx")
    np.testing.assert_array_equal(qnn.interpret(graph, WEIGHTS), 2 * WEIGHTS)


@pytest.mark.parametrize("location", ["../outside.bin", "{}/outside.bin", "link.bin"])
def test_external_data_stays_inside_the_folder(tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(WEIGHTS.tobytes())
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(qnn.ModelError, match="outside the model's folder"):
        qnn.load(path)


@pytest.mark.parametrize(
    ("location", "entries", "complaint"),
    [
        ("missing.bin", {}, "is not in"),
        ("w.bin", {"offset": 1}, "does not hold its 16 bytes"),
        ("w.bin", {"length": 8}, "does not hold its 16 bytes"),
    ],
)
def test_external_data_that_is_missing_or_short(tmp_path, location, entries, complaint):
    (tmp_path / "w.bin").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(qnn.ModelError, match=complaint):
        qnn.load(with_external_data(tmp_path, location, **entries))

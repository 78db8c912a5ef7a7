import pickle

import numpy as np
import pytest

import qnn
from qnn.ir import State


def read_only(array):
    array.flags.writeable = False
    return array


def view_of_an_array(_):
    memory = np.ones(4, np.float32)
    return memory, read_only(memory.view())


def array_with_an_earlier_view(_):
    array = np.ones(4, np.float32)
    return array.view(), read_only(array)


def broadcast(_):
    memory = np.ones(1, np.float32)
    return memory, np.broadcast_to(memory, (4,))


def read_only_buffer(_):
    memory = np.ones(4, np.float32)
    return memory, np.frombuffer(memory.data.toreadonly(), np.float32)


def view_of_an_unpickled_array(_):
    memory = pickle.loads(pickle.dumps(np.ones(1000, np.float32), protocol=4))
    return memory, read_only(memory[:4])


def mapped_file(folder):
    np.save(folder / "w.npy", np.ones(4, np.float32))
    return np.load(folder / "w.npy", mmap_mode="r+"), np.load(folder / "w.npy", mmap_mode="r")


def scaling(weights):
    x = qnn.input("x", ("n", 4), "float32")
    return qnn.Graph([x], [x * qnn.const(weights)])


@pytest.mark.parametrize(
    "make",
    [
        view_of_an_array,
        array_with_an_earlier_view,
        broadcast,
        read_only_buffer,
        view_of_an_unpickled_array,
        mapped_file,
    ],
)
def test_a_later_write_reaches_neither_the_model_nor_the_cache(make, tmp_path):
    memory, weights = make(tmp_path)
    model, x = qnn.compile(scaling(weights)), np.float32([[1, 2, 3, 4]])
    memory[:] = 5
    assert weights[0] == 5
    assert model(x).tolist() == x.tolist()
    assert qnn.compile(scaling(np.ones(4, np.float32)))(x).tolist() == x.tolist()


def test_a_later_write_does_not_reach_the_initial_state():
    x, total = qnn.input("x", ("n",), "float32"), qnn.input("total", (1,), "float32")
    initial = np.float32([1])
    model = qnn.compile(qnn.Graph([x], [x + total], [State(total, total + 1, initial)]))
    initial[:] = 5
    assert model([1]) == 2


@pytest.mark.parametrize("suffix", [".qnn", ".onnx"])
def test_a_later_write_to_the_file_does_not_reach_the_model(suffix, tmp_path):
    path, x = tmp_path / f"model{suffix}", np.float32([[1, 2, 3, 4]])
    qnn.save(scaling(np.ones(4, np.float32)), path)
    models = [qnn.compile(path), qnn.compile(qnn.load(path))]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert [model(x).tolist() for model in models] == [x.tolist()] * 2


def test_memory_that_cannot_change_is_shared():
    for data in (np.frombuffer(bytes(24), np.float32), qnn.const(np.ones(6, np.float32)).data):
        assert np.shares_memory(qnn.const(data.reshape(2, 3).T).data, data)


def test_a_broadcast_is_not_expanded():
    data = qnn.const(np.broadcast_to(np.float32([1, 2]), (2**20, 2))).data
    assert (data.strides, data[-1].tolist()) == ((0, 4), [1, 2])

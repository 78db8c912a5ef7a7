import numpy as np
import pytest

import qnn
from tests.support.small_graphs import affine


@pytest.fixture
def saved(tmp_path):
    qnn.save(affine(("n", 3)), tmp_path / "model.qnn")
    return tmp_path / "model.qnn"


def test_the_content_tells_the_format(saved):
    data, misnamed = saved.read_bytes(), saved.rename(saved.with_suffix(".tflite"))
    for source in (misnamed, str(misnamed), data, bytearray(data), memoryview(data)):
        assert qnn.interpret(source, [[0, 1, 2]]).tolist() == [[1, 3, 5]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\x1c\0\0", "truncated or no model"),
        (b"hello, world", "no model: it starts with b'hello"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"\x1c\0\0\0TFL3", "truncated"),
        (b"\x08\x07\x3a\xff\x01abcdefg", "(truncated|damaged)"),
        (b"PK\x03\x04 and no more", "truncated"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, data, message):
    (tmp_path / "bad.bin").write_bytes(data)
    for function in (qnn.load, qnn.compile):
        with pytest.raises(qnn.ModelError, match=f"bad.bin: .*{message}"):
            function(tmp_path / "bad.bin")


@pytest.mark.parametrize(("name", "message"), [("absent", "No such file"), (".", "directory")])
def test_a_path_that_cannot_be_read(tmp_path, name, message):
    with pytest.raises(qnn.ModelError, match=f"cannot read .*{message}"):
        qnn.load(tmp_path / name)


@pytest.mark.parametrize("source", [None, 3, np.zeros(3), "", "a\0b"])
def test_a_source_that_is_no_path(source):
    with pytest.raises(qnn.InputError, match="path"):
        qnn.load(source)


def test_shapes_pin_open_dimensions(saved):
    assert qnn.load(saved, shapes={"x": np.array([5, 3])}).outputs[0].shape == (5, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": (1, 3)}, "expected a dict"),
        ({"shapes": {"x": 3}}, "expected integers"),
        ({"shapes": {"x": (1.5, 3)}}, "expected integers"),
        ({"shapes": {"x": (-1, 3)}}, "not negative"),
        ({"shapes": {"x": (1, 4)}}, r"has the shape \(1, 4\); expected \(n, 3\)"),
        ({"shapes": {"z": (1, 3)}}, r"names 'z', but the model's inputs are \['x'\]"),
        ({"reference": "tensorflow"}, "expected one of litert, tflite-micro"),
        ({"reference": "litert"}, "is for TFLite models"),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises(qnn.InputError, match=message):
        qnn.load(saved, **options)


def test_save_refuses_before_it_writes(tmp_path):
    with pytest.raises(qnn.InputError, match="expected the suffix .qnn, .onnx or .tflite"):
        qnn.save(affine(), tmp_path / "model.pb")
    with pytest.raises(qnn.InputError, match="takes a Graph"):
        qnn.save("model", tmp_path / "model.qnn")
    assert not list(tmp_path.iterdir())

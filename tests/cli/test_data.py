import tracemalloc

import numpy as np
import pytest
from PIL import Image

import qnn
from qnn.cli.data import DataOptions, Dataset

INT8 = qnn.QType("int8", 0.5, 3)


def model(*shapes, dtype="float32"):
    inputs = [qnn.input("abc"[index], shape, dtype) for index, shape in enumerate(shapes)]
    return qnn.Graph(inputs, inputs)


def batches(graph, *paths, **options):
    dataset = Dataset(graph, paths, DataOptions(**options))
    found = list(dataset)
    assert len(found) == len(dataset)
    return [batch[0] if len(batch) == 1 else batch for batch in found]


def counting(*shape, dtype="float32"):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@pytest.fixture
def stored(tmp_path):
    def store(array=None, name="x.npy", **arrays):
        path = tmp_path / ("data.npz" if arrays else name)
        np.savez_compressed(path, **arrays) if arrays else np.save(path, array)
        return path

    return store


@pytest.mark.parametrize(
    ("given", "wanted", "expected"),
    [
        ((1, 4), (1, 4), [(1, 4)]),
        ((4,), (1, 4), [(1, 4)]),
        ((4,), ("n", 4), [(1, 4)]),
        ((), (), [()]),
        ((3, 4), (1, 4), [(1, 4)] * 3),
        ((4, 5), (2, 5), [(2, 5)] * 2),
        ((5, 4), ("n", 4), [(2, 4), (2, 4), (1, 4)]),
        ((3, 7), (1, "length"), [(1, 7)] * 3),
        ((2, 3, 4), (3, 4), [(3, 4)] * 2),
        ((2, 1, 4), ("n", 4), [(2, 4)]),
        ((2, 5, 5), (1, 5, 5, 1), [(1, 5, 5, 1)] * 2),
        ((2, 5, 5), (1, 1, 5, 5), [(1, 1, 5, 5)] * 2),
    ],
)
def test_an_array_is_cut_into_calls(stored, given, wanted, expected):
    found = batches(model(wanted), stored(counting(*given)), batch_size=2)
    assert [batch.shape for batch in found] == expected
    assert np.concatenate(found, axis=None).tolist() == counting(*given).ravel().tolist()


@pytest.mark.parametrize("given", [(1, 5), (4, 1, 2), (0, 4), (8,), (2, 2)])
def test_a_wrong_shape_is_refused(stored, given):
    with pytest.raises(qnn.InputError, match=r"x.npy has the shape .*'a' takes \(1, 4\)"):
        batches(model((1, 4)), stored(counting(*given)))


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: x.astype(">f4"), np.uint8])
def test_storage_does_not_matter(stored, change):
    found = batches(model((1, 2, 3)), stored(x=change(counting(4, 2, 3))))
    assert found[0].dtype == np.float32
    assert np.array_equal(np.concatenate(found), counting(4, 2, 3))


def test_pixel_arrays_are_transposed_and_normalized_by_channel(stored):
    pixels = counting(2, 5, 6, 3, dtype="uint8")
    options = {"scale": 0.5, "mean": (1, 2, 3), "std": (2,)}
    (found,) = batches(model(("n", 3, 5, 6)), stored(pixels), **options)
    assert np.array_equal(found, ((pixels * 0.5 - [1, 2, 3]) / 2).transpose(0, 3, 1, 2))
    with pytest.raises(qnn.InputError, match="--mean has 2 numbers"):
        batches(model(("n", 3, 5, 6)), stored(pixels), mean=(1, 2))


def test_floats_are_quantized_only_on_request(stored):
    graph, path = model((2,), dtype=INT8), stored(np.float32([1, 100]))
    with pytest.raises(qnn.InputError, match="float32; input 'a' takes int8.*--quantize-input"):
        batches(graph, path)
    assert batches(graph, path, quantize_input=True)[0].tolist() == [5, 127]


def test_an_npz_array_is_chosen_by_name(stored):
    graph = model((1,))
    assert batches(graph, stored(a=[1], x=[2])) == [1]
    assert batches(graph, stored(x=[2], x_calibration=[3])) == [2]
    assert batches(graph, stored(x=[2], x_calibration=[3]), key="x_calibration") == [3]
    assert batches(graph, stored(images=[4], y=[0])) == [4]
    with pytest.raises(qnn.InputError, match="holds 'p', 'q'; expected 'a' .* --key"):
        batches(graph, stored(p=[1], q=[2]))


def test_several_inputs_come_by_name_or_in_order(stored):
    graph = model(("n",), ("n",))
    by_name = [stored(b=[3, 4], a=[1, 2])]
    in_order = [stored([1, 2], "first.npy"), stored([3, 4], "second.npy")]
    for paths in (by_name, in_order):
        assert batches(graph, *paths, batch_size=1) == [(1, 3), (2, 4)]
    with pytest.raises(qnn.InputError, match="got 1 files for 2 inputs"):
        batches(graph, in_order[0])
    with pytest.raises(qnn.InputError, match="different numbers of samples"):
        batches(model((1,), (1,)), stored(a=[1, 2], b=[1, 2, 3]))


def test_first_axes_that_are_no_batch_stay_whole(stored):
    ((a, b),) = batches(model(("n",), ("m",)), stored(a=[1, 2, 3], b=[4, 5]), batch_size=2)
    assert (a.tolist(), b.tolist()) == ([1, 2, 3], [4, 5])


def test_the_limit_and_the_labels_span_files(stored, tmp_path):
    path = stored(x=counting(3, 1), y=[7, 8, 9])
    dataset = Dataset(model(("n", 1)), [path] * 3, DataOptions(limit=4, batch_size=2))
    assert [x.ravel().tolist() for (x,) in dataset] == [[0, 1], [2], [0]]
    assert dataset.labels().tolist() == [7, 8, 9, 7]
    (tmp_path / "labels.txt").write_text("1\r\n2\r\n")
    with pytest.raises(qnn.InputError, match="expected 9 integers"):
        dataset.labels(str(tmp_path / "labels.txt"))
    assert Dataset(model((1,)), [stored([1.0])], DataOptions()).labels() is None


def test_raw_files_take_the_inputs_dtype(tmp_path):
    path = tmp_path / "x.BIN"
    path.write_bytes(np.int16([1, 2, 3, 4]).tobytes())
    assert np.array_equal(batches(model((1, 2), dtype="int16"), path), [[[1, 2]], [[3, 4]]])
    assert batches(model(("n", 2), dtype="int16"), path)[0].shape == (2, 2)
    with pytest.raises(qnn.InputError, match="has 8 bytes; expected 6"):
        batches(model((3,), dtype="int16"), path)


@pytest.mark.parametrize("suffix", ["npy", "npz", "png", "csv"])
def test_a_file_that_is_missing_or_not_what_it_says_is_named(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    for content in (None, b"", b"not what it says"):
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(qnn.InputError, match=f"x.{suffix}"):
            batches(model((1, 2, 2, 3)), path)


def test_truncated_and_pickled_arrays_are_refused(stored):
    path = stored(counting(4))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(qnn.InputError, match="truncated"):
        batches(model((4,)), path)
    with pytest.raises(qnn.InputError, match="dtype object"):
        batches(model((1,)), stored(np.array([None])))


def test_memory_does_not_grow_with_the_data(stored):
    path = stored(x=np.zeros((2000, 10_000), np.uint8))
    tracemalloc.start()
    count = sum(1 for _ in Dataset(model(("n", 10_000)), [path], DataOptions(batch_size=4)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 500
    assert peak < 2_000_000


def test_a_folder_of_assorted_images(tmp_path):
    (tmp_path / "sub").mkdir()
    Image.new("L", (9, 3), 10).save(tmp_path / "a.png")
    Image.new("RGBA", (2, 7), (20, 30, 40, 255)).save(tmp_path / "b.PNG")
    Image.new("I;16", (4, 4), 50 * 257).save(tmp_path / "c.png")
    Image.new("RGB", (40, 40), (128, 128, 128)).save(tmp_path / "sub/d.JPG")
    for stray in ("notes.txt", "._a.png", ".DS_Store"):
        (tmp_path / stray).write_text("stray")
    (found,) = batches(model(("n", 3, 4, 5)), tmp_path, batch_size=8)
    assert found.shape == (4, 3, 4, 5)
    assert found[:, :, 0, 0].tolist() == [[10] * 3, [20, 30, 40], [50] * 3, [128] * 3]
    assert batches(model((1, 2, 2, 1), dtype=INT8), tmp_path)[0][0, 0, 0, 0] == 10 - 128
    assert batches(model((1, 2, 2), dtype=INT8), tmp_path, std=(10,))[0][0, 0, 0] == 5


def test_images_are_turned_upright_and_cropped(tmp_path):
    path, exif = tmp_path / "x.png", Image.Exif()
    exif[0x0112] = 6  # shown turned a quarter clockwise
    Image.fromarray(counting(2, 4, dtype="uint8")).save(path, exif=exif)
    (upright,) = batches(model((1, "h", "w", 1)), path)
    assert upright.squeeze().tolist() == [[4, 0], [5, 1], [6, 2], [7, 3]]
    assert batches(model((1, 2, 2, 1)), path, resize="crop")[0].ravel().tolist() == [5, 1, 6, 2]
    assert batches(model((1, "h", "w", 1)), path, size=(6, 7))[0].shape == (1, 6, 7, 1)


def test_links_are_followed_and_loops_end(tmp_path):
    for shade, name in enumerate(["data/a", "elsewhere", "beside"]):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (1, 1), shade).save(tmp_path / name / "x.png")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    (tmp_path / "data/a/up").symlink_to(tmp_path)
    (tmp_path / "data/itself").symlink_to("itself")
    with pytest.warns(UserWarning, match="itself is skipped"):
        assert batches(model((1, 1, 1, 1)), tmp_path / "data") == [0, 1]


def test_tiff_and_jfif(tmp_path):
    Image.new("L", (2, 2), 128).save(tmp_path / "a.jfif")
    Image.new("RGB", (2, 2), (20, 20, 20)).save(tmp_path / "b.TIF", compression="tiff_lzw")
    Image.fromarray(np.full((2, 2), 30 * 256, ">u2")).save(tmp_path / "c.tiff")
    graph = model((1, 1, 1, 1))
    assert batches(graph, tmp_path) == [128, 20, 30]
    page, path = Image.new("L", (2, 2)), tmp_path / "d.tif"
    page.save(path, save_all=True, append_images=[page])
    with pytest.raises(qnn.InputError, match="several pages"):
        batches(graph, path)
    for mode in "IF":
        page.convert(mode).save(path)
        with pytest.raises(qnn.InputError, match="no fixed range"):
            batches(graph, path)

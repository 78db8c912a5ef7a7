"""Resize against ONNX Runtime: ties, sizes, empty axes, and the refusal of huge ones."""

import itertools
import tracemalloc
from typing import get_args

import numpy as np
import pytest

import qnn
from qnn.op.nn.layers.resize import Coordinates, Nearest, ResizeNearest
from tests.support.onnx.quantized import session
from tests.support.onnx.text import assert_agrees, load, model, normal

MODES = ["nearest", "linear", "cubic"]
SCALES = np.float32([*np.arange(1, 31) / 10, 1 / 3, 2 / 3, 4 / 3, 7 / 6, 0.75, 1.25])


def nearest(coordinates, rounding):
    return f'Resize<coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">'


@pytest.mark.parametrize("rounding", get_args(Nearest))
@pytest.mark.parametrize("coordinates", get_args(Coordinates))
def test_nearest_positions_for_every_small_size_and_scale(coordinates, rounding):
    op = nearest(coordinates, rounding)
    by_size = session(model("float[w] x, int64[1] s", f'y = {op}(x, "", "", s)'))
    by_scale = session(model("float[w] x, float[1] s", f'y = {op}(x, "", s)'))
    for old in [*range(1, 25), 1080]:
        x = np.arange(old, dtype=np.float32)
        for given in [*np.arange(1, 29), *SCALES]:
            scales = (float(given),) if given.dtype.kind == "f" else ()
            (wanted,) = (by_scale if scales else by_size).run(None, {"x": x, "s": given[None]})
            found = ResizeNearest(wanted.shape, coordinates, scales, rounding).reference(x)
            assert found.tolist() == wanted.tolist(), (old, given)


@pytest.mark.parametrize("rounding", get_args(Nearest))
@pytest.mark.parametrize("coordinates", get_args(Coordinates))
def test_ties_in_a_graph_that_is_lowered_while_open(coordinates, rounding):
    op = nearest(coordinates, rounding)
    body = f'sizes = Shape(like) y = {op}(x, "", "", sizes) z = {op}(x, "", scales)'
    source = model("float[h, w] x, float[p, q] like", body, "y, z", scales=[0.6, 1.4])
    lowered, oracle = qnn.transform.canonicalize(load(source)), session(source)
    for old, new in ((14, 20), (19, 6)), ((2, 26), (7, 64)), ((9, 6), (1, 14)):
        x, like = normal(*old), normal(*new)
        wanted = oracle.run(None, {"x": x, "like": like})
        for pair in zip(qnn.interpret(lowered, x, like), wanted, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scales", [[1, 1.2], [2, 1.2]])
def test_a_scale_that_leaves_the_size_alone(mode, scales):
    source = model("float[h, w] x", f'y = Resize<mode="{mode}">(x, "", s)', s=scales)
    assert_agrees(source, [(3, 4)], compiled=False)


def assert_agrees_in_every_form(source, shapes, folder):
    """Open, pinned, lowered while open, from an archive, and exported to ONNX Runtime."""
    graph, oracle = load(source), session(source)
    for name in ("net.qnn", "net.onnx"):
        qnn.save(graph, folder / name)
    forms = [graph, qnn.transform.canonicalize(graph), qnn.load(folder / "net.qnn")]
    exported = session(folder / "net.onnx")
    for shape in shapes:
        x = normal(*shape)
        found = [qnn.interpret(form, x) for form in (*forms, load(source, shapes={"x": shape}))]
        (wanted,) = oracle.run(None, {"x": x})
        for each in (*found, *exported.run(None, {"x": x})):
            np.testing.assert_allclose(each, wanted, atol=5e-5, strict=True)
    np.testing.assert_allclose(qnn.compile(graph)(x), wanted, atol=5e-5, strict=True)


@pytest.mark.parametrize(
    ("mode", "opset"), [("nearest", 20), ("linear", 20), ("cubic", 20), ("nearest", 10)]
)
def test_scales_that_depend_on_open_sizes(mode, opset, tmp_path):
    """The result is 13 or 12 wide, and the scale is not the ratio of the sizes."""
    roi = '"", ' * (opset > 10)
    body = f"""
        shape = Shape(x) sizes = Cast<to=1>(shape) widths = Gather(sizes, last)
        across = Div(wanted, widths) scales = Concat<axis=0>(others, across)
        y = Resize<mode="{mode}">(x, {roi} scales)
    """
    constants = {"last": [3], "wanted": [13.0], "others": [1, 1, 1.5]}
    source = model("float[1, 2, h, w] x", body, opset=opset, **constants)
    assert_agrees_in_every_form(source, [(1, 2, 5, w) for w in (3, 11, 22, 23, 41)], tmp_path)


def test_an_old_resize_that_shrinks_one_axis_and_grows_another(tmp_path):
    source = model("float[1, 1, h, w] x", "y = Resize(x, s)", opset=10, s=[1, 1, 0.6, 1.2])
    assert_agrees_in_every_form(source, [(1, 1, 9, 4), (1, 1, 7, 11)], tmp_path)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy, tmp_path):
    op = f'Resize<keep_aspect_ratio_policy="{policy}", axes=[2, 3]>'
    source = model("float[1, 1, h, w] x", f'y = {op}(x, "", "", s)', s=[13, 7])
    shapes = [(1, 1, *size) for size in itertools.product((3, 11, 22, 26), (6, 10, 15, 33))]
    assert_agrees_in_every_form(source, shapes, tmp_path)


@pytest.mark.parametrize(
    ("mode", "dtype"), [*((mode, "float") for mode in MODES), ("linear", "uint8")]
)
def test_empty_axes(mode, dtype):
    body = f'y = Resize<mode="{mode}">(x, "", s)'
    source = model(f"{dtype}[n, 2, h, w] x", body, s=[1, 1, 3, 0.7])
    for shape in (1, 2, 2, 1), (1, 2, 0, 5), (0, 2, 2, 5):
        x = np.ones(shape, "float32" if dtype == "float" else dtype)
        for compiled, shapes in (True, None), (False, {"x": shape}):
            assert_agrees(source, [x], compiled=compiled, shapes=shapes)


def test_an_empty_axis_cannot_be_filled():
    with pytest.raises(qnn.QnnError, match="no empty axis to fill"):
        load(model("float[2, 0] x", 'y = Resize(x, "", "", s)', s=[2, 3]))


@pytest.mark.parametrize(
    ("dtype", "attributes", "old", "new"),
    [
        *(("float", f'mode="{mode}"', (1, 4), (1, 4 * 10**8)) for mode in MODES),
        *(("float", f'mode="{mode}"', (512, 4), (2, 2 * 10**6)) for mode in MODES),
        ("float", 'mode="cubic"', (4, 4), (2, 10**7)),
        ("float", 'mode="cubic", antialias=1', (1, 10**7), (1, 2)),
        ("uint8", 'mode="linear"', (4, 4), (1, 10**8)),
        ("uint8", 'mode="linear"', (4, 4), (40_000, 40_000)),
    ],
)
def test_a_huge_resize_is_refused_before_it_takes_memory(dtype, attributes, old, new):
    body = f'y = Resize<{attributes}>(x, "", "", s)'
    source = model(f"{dtype}{[1, 1, *old]} x", body, s=[1, 1, *new])
    tracemalloc.start()
    try:
        with pytest.raises(qnn.LimitError):
            qnn.compile(load(source))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import qnn
from examples.squared_difference import SquaredDifference
from qnn import testing

ROOT = Path(__file__).parents[2]


def python(*arguments, path=()):
    """Run in a process of its own, so that an override does not outlive the test."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize("shared_scale", [True, False])
def test_squared_difference_is_near_its_reference(shared_scale):
    @given(testing.calls(SquaredDifference, arity=2, shared_scale=shared_scale, broadcast=True))
    def check(call):
        testing.assert_near_reference(call, steps=0.5 if shared_scale else 1)

    check()


@settings(max_examples=5)
@given(testing.calls(SquaredDifference, arity=2, shared_scale=True, broadcast=True))
def test_squared_difference_compiles(call):
    testing.assert_native_equals_interpreter(call)


def test_the_new_op_runs_as_a_script():
    result = python(ROOT / "examples/squared_difference.py")
    assert result.stdout.endswith("[  1   4   9 255]\n"), result.stderr


def test_the_override_fires_or_falls_back():
    result = python(ROOT / "examples/shift_requantize.py")
    assert result.stdout.splitlines() == [
        "qnn.requantize 'shifted': __main__.as_shift fired",
        "qnn.requantize 'scaled': __main__.as_shift declined: the ratio is no power of two below 1",
        "qnn.requantize 'scaled': qnn.op.quantized.quantization.rescale_centered fired",
        "[ -2   1   2 127] [ -2   2   2 127]",
    ], result.stderr


def install(folder, module):
    """Make `folder` look like an installed package with one plug-in."""
    info = folder / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[qnn.plugins]\nacme = {module}\n")


def test_an_entry_point_supplies_the_op_of_a_saved_graph(tmp_path):
    x = qnn.input("x", (2,), qnn.QType("int8", 1.0))
    y = SquaredDifference(x.qtype)(x, qnn.const([1, 2], x.qtype))
    qnn.save(qnn.Graph([x], [y]), tmp_path / "m.qnn")
    np.save(tmp_path / "x.npy", np.int8([4, -3]))
    run = ["-m", "qnn", "run", tmp_path / "m.qnn", tmp_path / "x.npy", "-o", tmp_path / "y.npz"]

    assert "not defined: acme.squared_difference" in python(*run, path=[tmp_path]).stderr
    install(tmp_path, "examples.squared_difference")
    assert python(*run, path=[tmp_path]).returncode == 0
    assert np.load(tmp_path / "y.npz")["output_0"].tolist() == [9, 25]


def test_a_broken_plugin_is_named(tmp_path):
    install(tmp_path, "acme_missing")
    result = python("-m", "qnn", "demo", path=[tmp_path])
    assert result.returncode == 1
    assert "the plug-in 'acme_missing' failed to load" in result.stderr

import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import qnn
from qnn.cli import main
from qnn.ir import State

Q = qnn.QType("int8", 0.5)
X, Y = np.float32([[1, 2], [3, -1]]), [[5, -2], [1, -4]]


@qnn.define_op("test_commands.unlowered")
@attrs.frozen
class Unlowered(qnn.Op):
    def infer(self, x):
        return x


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory with model.qnn, which maps x.npy to Y."""
    monkeypatch.chdir(tmp_path)
    x = qnn.input("x", ("batch", 2), "float32")
    total = qnn.op.dense(qnn.op.quantize(x, Q), qnn.const([[2, 4], [-2, 0]], Q)).named("dense")
    y = qnn.op.nn.Sub()(qnn.op.dequantize(total), qnn.const(np.float32([0, 1]))).named("file")
    qnn.save(qnn.Graph([x], [y]), "model.qnn")
    np.save("x.npy", X)


def test_the_demo_is_accurate_in_a_process_of_its_own():
    arguments = [sys.executable, "-m", "qnn", "demo"]
    root = Path(qnn.__file__).parents[1]
    text = subprocess.run(arguments, cwd=root, capture_output=True, text=True, check=True).stdout
    assert "97.8%" in text and "CC BY 4.0" in text


@pytest.mark.parametrize("options", ["", "--interpret", "--batch-size 1 --target generic"])
def test_run_saves_outputs_by_name(command, options):
    assert "file: float32[2, 2]" in command(f"run model.qnn x.npy -o y.npz {options}")
    assert np.load("y.npz")["file"].tolist() == Y


def test_run_reports_values_as_json(command):
    (found,) = command("run model.qnn x.npy x.npy --json")["outputs"]
    assert found == {"name": "file", "shape": [4, 2], "dtype": "float32", "values": Y + Y}


def test_run_keeps_state_between_samples(command):
    x, kept = qnn.input("x", (1, 2), "float32"), qnn.input("kept", (1, 2), "float32")
    total = x + kept
    qnn.save(qnn.Graph([x], [total], [State(kept, total, np.zeros((1, 2), "f"))]), "sum.qnn")
    assert command("run sum.qnn x.npy --json")["outputs"][0]["values"] == [[1, 2], [4, 1]]
    assert "keeps no state" in command("run sum.qnn x.npy --interpret", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.tflite x.npy", "cannot read absent.tflite"),
        ("run x.npy model.qnn", "x.npy: the file is a NumPy array"),
        ("run model.qnn absent.npy", "absent.npy does not exist"),
        ("run model.qnn x.npy -o absent/y.npz", "cannot write absent/y.npz"),
        ("run model.qnn x.npy --target z80", "'z80' is unknown"),
        ("bench model.qnn --shape y=1,2", "'y'"),
        ("bench model.qnn --shape x=1,3", "(1, 3)"),
        ("inspect model.qnn --stage last", "expected one of import, trace"),
        ("inspect .", "cannot read ."),
    ],
)
def test_a_refusal_is_one_line(command, line, message):
    assert message in command(line, 1)


@pytest.mark.parametrize(
    "line", ["", "fly", "run model.qnn", "bench model.qnn --threads 0", "run m x --std 0"]
)
def test_wrong_usage_exits_with_2(line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())


def test_bench_reports_each_kernel(command):
    line = "bench model.qnn --shape x=8,2 --threads 1 --seconds 0.01 --per-layer"
    report = command(f"{line} --json")
    assert (report["inputs"][0]["shape"], report["threads"]) == ([8, 2], 1)
    assert 0 < report["latency_ms"]["min"] <= report["latency_ms"]["median"]
    assert sum(layer["share_of_time"] for layer in report["layers"]) == pytest.approx(1)
    assert "GOP/s" in command(line)


@pytest.mark.parametrize("target", qnn.targets())
def test_reports_name_the_layers_of_a_quantized_model(command, target):
    x = y = qnn.input("x", (1, 2), Q)
    for name in ("first", "second", "third"):
        y = qnn.op.requantize(qnn.op.dense(y, qnn.const([[2, 4], [-2, 0]], Q)), Q).named(name)
    qnn.save(qnn.Graph([x], [y]), "chain.qnn")
    kernels = command(f"bench chain.qnn --target {target} --seconds 0.01 --per-layer --json")
    products = [each["name"] for each in kernels["layers"] if "gemm" in each["algorithm"]]
    assert products == ["first", "second", "third"]
    layers = command("inspect chain.qnn --json")["layers"]
    assert [each["name"] for each in layers if each["op"] == "qnn.dense"] == products


def test_inspect_tells_float_from_integer_without_compiling(command, monkeypatch):
    monkeypatch.setattr("qnn.codegen.llvm.Compilation", None)
    report = command("inspect model.qnn --json")
    assert report["supported"] and report["inputs"][0]["shape"] == ["batch", 2]
    kinds = [layer["arithmetic"] for layer in report["layers"]]
    assert kinds == ["converts", "integer", "converts", "float"]
    assert report["layers"][1]["outputs"][0]["scale"] == 0.25
    assert "In float: nn.sub x1" in command("inspect model.qnn")


def test_inspect_says_what_is_not_supported(command):
    x = qnn.input("x\x1b[2J", (1,), "float32")
    qnn.save(qnn.Graph([x], [Unlowered()(x)]), "odd.qnn")
    text = command("inspect odd.qnn")
    assert "Supported: no. no lowering applies to test_commands.unlowered" in text
    assert "\x1b" not in text


def test_inspect_prints_every_stage(command):
    names = command("inspect model.qnn --stage list").split()
    texts = {name: command(f"inspect model.qnn --target avx2 --stage {name}") for name in names}
    assert len(names) > 5 and all(text.strip() for text in texts.values())
    assert "qnn.dense" in texts["import"] and "qnn.dense" not in texts["canonicalize"]
    assert "dense_as_matmul fired" in texts["trace"]
    assert "@qnn_run" in texts["llvm"].replace('"', "") and "qnn_run:" in texts["asm"]

from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import qnn
from qnn.cli import main
from qnn.ptq import Profile
from tests.support import float_networks as nets


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory with float.qnn, and data.npz labelled with that model's answers."""
    monkeypatch.chdir(tmp_path)
    ((x,),) = nets.data(nets.mlp(), 1, rows=40)
    qnn.save(nets.mlp(), "float.qnn")
    np.savez("data.npz", x=x, y=qnn.interpret(nets.mlp(), x).argmax(1))


def test_quantize_says_how_accurate_it_is(command):
    text = command("quantize float.qnn --data data.npz -o q.qnn")
    assert "40 calibration samples" in text and "top-1 accuracy   100.0% ->" in text
    assert "int8 x2" in text and "noisiest" in text
    assert nets.error(nets.mlp(), qnn.load("q.qnn")) < 0.1


@pytest.mark.parametrize(("options", "operator"), [("", "Gemm"), ("--form qoperator", "QGemm")])
def test_quantize_writes_either_form_of_onnx(command, options, operator):
    command(f"quantize float.qnn --data data.npz -o q.onnx {options}")
    assert operator in [node.op_type for node in onnx.load("q.onnx").graph.node]


@pytest.mark.parametrize("options", ["", "--form qoperator", "--no-exact"])
@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_an_onnx_file_with_integer_ports_takes_real_data(command, io, options):
    for name in ("q.qnn", "q.onnx"):
        command(f"quantize float.qnn --data data.npz --io {io} -o {name} {options}")
    made, read = qnn.load("q.qnn"), qnn.load("q.onnx")
    assert read.inputs[0].qtype == made.inputs[0].qtype and read.inputs[0].dtype == io
    assert read.outputs[0].qtype == made.outputs[0].qtype
    assert command("compare float.qnn q.onnx data.npz --json")["outputs"][0]["snr_db"] > 25
    ours, theirs = (
        command(f"run {name} data.npz --quantize-input --json")["outputs"][0]["values"]
        for name in ("q.qnn", "q.onnx")
    )
    assert ours == theirs


def test_profile_then_quantize_then_compare(command):
    assert command("profile float.qnn data.npz -o p.json --json")["samples"] == 40
    assert "not measured" in command("quantize float.qnn --profile p.json -o q.qnn")
    options = "--schema symmetric --precision int16 --lower dense --no-per-channel"
    report = command(
        f"quantize float.qnn --profile p.json -o q.qnn --eval data.npz {options} --json"
    )
    assert (report["measured_on"], report["layers_by_type"]) == ("eval", {"int16": 2})
    assert qnn.ptq.scaling_factors(qnn.load("q.qnn"))["fc/matmul"].zero_point == 0
    compared = command("compare float.qnn q.qnn data.npz --json")
    assert compared["outputs"] == report["outputs"] and compared["outputs"][0]["snr_db"] > 70
    assert compared["accuracy"] == {"first": 1, "second": 1}
    assert compared["first_difference"] == "fc"
    assert "do not differ" in command("compare float.qnn float.qnn data.npz")


def test_profiles_merge_and_kinds_are_a_list(command):
    line = "profile float.qnn data.npz --do-not-lower Dense,lstm --interpret -o"
    command(f"{line} a.json")
    command(f"{line} b.json --merge a.json")
    profile = Profile.load("b.json")
    assert (profile.samples, set(profile.tensors)) == (80, {"x", "fc", "relu", "y"})


def test_a_folder_of_images_calibrates(command):
    qnn.save(nets.cnn(), "cnn.qnn")
    Path("photos").mkdir()
    Image.new("L", (20, 9), 255).save("photos/grey.PNG")
    Image.new("RGBA", (5, 5), (0, 0, 0, 255)).save("photos/black.png")
    Path("photos/notes.txt").write_text("stray")
    command("profile cnn.qnn photos -o p.json --mean 51 --std 51 --interpret")
    found = Profile.load("p.json").tensors["x"]
    assert (found.low, found.high) == (-1, 4)


def test_an_error_bound_is_met(command):
    line = "quantize float.qnn --data data.npz -o q.qnn --max-error 0.001 --fallback int16 --json"
    report = command(line)
    assert report["outputs"][0]["relative_error"] <= 0.001 and not report["float_ops"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("profile float.qnn data.npz -o p.json --do-not-lower dens", "the kinds are"),
        ("profile float.qnn data.npz -o missing/p.json", "there is no folder missing"),
        ("quantize float.qnn --data data.npz -o q.pb", "expected .qnn, .onnx or .tflite"),
        ("quantize float.qnn --profile data.npz -o q.qnn", "not a usable profile"),
        ("quantize float.qnn --profile p.json -o q.qnn --max-error 0.1", "--max-error needs data"),
        ("quantize float.qnn --data data.npz -o q.qnn --keep-float nothing", "'nothing'"),
    ],
)
def test_a_refusal_leaves_no_file(command, line, message):
    assert message in command(line, code=1)
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "float.qnn"]


@pytest.mark.parametrize("options", ["", "--data data.npz --bits 4", "--dynamic --io int8"])
def test_quantize_wants_one_source_and_options_that_go_with_it(options):
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", "float.qnn", "-o", "q.qnn", *options.split()])


def test_dynamic_quantization_needs_no_data(command):
    assert "int8 x2" in command("quantize float.qnn --dynamic -o q.qnn")
    assert nets.error(nets.mlp(), qnn.load("q.qnn")) < 0.02
    options = "--dynamic --bits 4 --block 32 --data data.npz --json"
    report = command(f"quantize float.qnn {options} -o q.onnx")
    assert report["layers_by_type"] == {"int4": 2} and report["outputs"][0]["snr_db"] > 15
    assert "MatMulNBits" in [node.op_type for node in onnx.load("q.onnx").graph.node]
    assert ".qnn or .onnx" in command("quantize float.qnn --dynamic -o q.tflite", 1)


def test_inspect_says_why_a_rescale_stays(command):
    x = qnn.input("x", (2,), qnn.QType("int8", 0.5))
    qnn.save(qnn.Graph([x], [qnn.op.requantize(x, qnn.QType("int8", 2)).named("y")]), "q.qnn")
    assert "rescale 'y': its input is a graph input" in command("inspect q.qnn")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_is_self_contained_and_names_stay_text(command):
    name = "\"'></title></svg><script>alert(1)</script><img src=x>&amp;é"
    x = qnn.input("x", ("batch", 8), "float32")
    qnn.save(qnn.Graph([x], [nets.dense(name, x, 4)]), "float.qnn")
    command("quantize float.qnn --data data.npz -o q.qnn")
    command("compare float.qnn q.qnn data.npz --html page.html")
    page = Page("page.html")
    assert name in page.texts and not {"script", "img", "link"} & set(page.tags)
    assert all(value[0] == "#" for key, value in page.attributes if key in ("href", "src"))
    # The output is not rounded, and so has no range.
    assert (page.tags.count("figure"), page.attributes.count(("class", "range"))) == (2, 1)


def test_a_dask_cluster_on_loopback_gives_the_same_profile(command):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        command(f"profile float.qnn data.npz -o there.json --scheduler {cluster.scheduler_address}")
    command("profile float.qnn data.npz -o here.json")
    assert Path("there.json").read_bytes() == Path("here.json").read_bytes()


def test_quantize_counts_float_ops_of_any_dialect(command):
    x = qnn.input("x", (1, 4), "float32")
    y = qnn.op.nn.Dense()(x, nets.weights("w", 3, 4))
    qnn.save(qnn.Graph([x], [y * y]), "squared.qnn")
    np.save("x.npy", np.ones((2, 4), "float32"))
    report = command("quantize squared.qnn --data x.npy -o q.qnn --json")
    assert report["float_ops"] == {"prim.mul": 1}


def test_a_tflite_output_implies_its_arithmetic(command):
    report = command("quantize float.qnn --data data.npz --io int8 -o q.tflite --json")
    assert report["float_ops"] == {} and report["outputs"][0]["snr_db"] > 30
    graph = qnn.load("q.tflite")
    assert [x.dtype for x in (*graph.inputs, *graph.outputs)] == [np.int8, np.int8]
    line = "quantize float.qnn --data data.npz --arithmetic onnxruntime -o q.tflite"
    assert "needs --arithmetic tflite" in command(line, code=1)

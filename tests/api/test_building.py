import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import qnn
from qnn import triples
from qnn.cli import main
from qnn.codegen import llvm
from qnn.ir import State
from tests.support import small_graphs as graphs
from tests.support.c_programs import PLATFORMS, STRICT, WebAssembly, run
from tests.support.processes import ROOT
from tests.support.tflite import oracle

HOST = PLATFORMS["host"]
HOSTILE = 'x */ int boom; /* "\\ ??/\n#error é\0 %s'

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")


def assorted():
    """Integer and float kernels, state, and what C libraries usually do: sqrt, exp and copies."""
    b, rng = qnn.Builder(), np.random.default_rng(0)
    convolution = graphs.convolution()
    real, count = qnn.input("real", (3, 37), "float32"), qnn.input("count", (1,), "float32")
    weights = qnn.const(rng.integers(-127, 128, (9, 37)), qnn.QType("int8", 0.01))
    total = qnn.op.dense(qnn.op.quantize(real, graphs.INPUT), weights)
    outputs = [
        *convolution.outputs,
        qnn.op.requantize(total, qnn.QType("int16", 0.001)),
        b.sqrt(real * real + count) / real,
        b.sqrt(b.cast(real * real, np.dtype("float64"))),
        real,
    ]
    state = State(count, count + 1, np.float32([0.5]))
    inputs = [graphs.random_input(convolution), rng.normal(size=(3, 37)).astype(np.float32)]
    return qnn.Graph([*convolution.inputs, real], outputs, [state]), inputs


def available(name):
    if missing := PLATFORMS[name].missing():
        pytest.skip(missing)
    return PLATFORMS[name]


@pytest.mark.parametrize("name", PLATFORMS)
def test_the_example_gives_the_interpreters_outputs(name, tmp_path):
    platform = available(name)
    graph, inputs = assorted()
    built = qnn.build(graph, tmp_path, target=platform.target, triple=platform.triple)
    expected = qnn.interpret(graph, *inputs)
    found = platform.outputs(platform.link(built), inputs, expected)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]

    if isinstance(platform, WebAssembly):
        return  # its linker has no library to take a missing symbol from
    symbols = [line.split()[-2:] for line in run(["nm", "-g", built.object_file]).splitlines()]
    assert [name for kind, name in symbols if kind != "U"] == ["model_reset", "model_run"]
    allowed = r"__aeabi_\w+|__\w+[sd][fi]\d?|_GLOBAL_OFFSET_TABLE_"  # libgcc's arithmetic
    assert not [name for kind, name in symbols if kind == "U" and not re.fullmatch(allowed, name)]


_BOARDS = ("cortex-m0", "cortex-m4", "cortex-m55")


@pytest.mark.parametrize("model", ["mlperf_kws_int8", "tflm_mnist_lstm_int8"])
@pytest.mark.parametrize("name", ["host", "neon", "neondot", "i8mm", *_BOARDS])
def test_a_real_model_gives_its_references_outputs(model, name, corpus, tmp_path):
    platform, data = available(name), (corpus / f"models/{model}.tflite").read_bytes()
    reference = "tflite-micro" if name in _BOARDS else "litert"
    pytest.importorskip("tflite_micro" if name in _BOARDS else "ai_edge_litert")
    graph = qnn.load(data, reference=reference)
    built = qnn.build(graph, tmp_path, target=platform.target, triple=platform.triple)
    program = platform.link(built)
    for seed in range(3):
        # Small inputs, since noise over the whole range saturates the softmax.
        x = graphs.random_input(graph, seed) // 8 + np.int8(graph.inputs[0].qtype.zero_point // 2)
        expected = oracle.run(data, [x], reference)
        np.testing.assert_array_equal(platform.outputs(program, [x], expected), expected)


@pytest.mark.skipif(not llvm.host_triple().startswith("x86_64"), reason="AMX is for x86-64")
def test_the_example_asks_for_amx_before_it_runs(tmp_path):
    graph = graphs.convolution(channels=64)
    program, x = HOST.link(qnn.build(graph, tmp_path, target="amx")), graphs.random_input(graph)
    if "amx" in qnn.targets():
        expected = qnn.interpret(graph, x)
        assert np.array_equal(HOST.outputs(program, [x], [expected])[0], expected)
    else:
        done = subprocess.run([program, "in", "out"], capture_output=True, text=True)
        assert done.returncode == 1 and done.stderr.startswith("cannot use AMX")


def test_the_example_reports_bad_files_and_indices(tmp_path):
    program = HOST.link(qnn.build(graphs.look_up(), tmp_path))

    def outcome(indices, *arguments):
        np.array(indices, np.int32).tofile(tmp_path / "in")
        done = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        return f"{done.returncode} {done.stderr}"

    assert outcome([0, 1, 2], "in") == "2 usage: model INPUT_0 OUTPUT_0\n"
    assert outcome([0, 1, 2], "absent", "out").startswith("1 absent: ")
    for indices in ([0, 1], [0, 1, 2, 3]):
        assert outcome(indices, "in", "out") == "1 in: expected exactly 12 bytes\n"
    assert re.match("1 .*range", outcome([0, 1, 9], "in", "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-std=c++11", "-xc++")])
def test_two_models_with_hostile_names_link_into_one_program(compiler, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"{compiler[0]} is not installed")
    x = qnn.input(HOSTILE, ("n", 2), qnn.QType("int8", [0.5, 0.25], [-1, 2], axis=1))
    y = qnn.op.requantize(x, qnn.QType("uint8", 0.125, 100)).named(HOSTILE + "!")
    qnn.build(qnn.Graph([x], [y]), tmp_path, name="first")
    qnn.build(graphs.accumulator(), tmp_path, name="qnn")
    (tmp_path / "both.c").write_text("""
        #include <stdio.h>
        #include "first.h"
        #include "qnn.h"
        static char arena[FIRST_ARENA_BYTES + QNN_ARENA_BYTES + 1] __attribute__((aligned(64)));
        static char state[QNN_STATE_BYTES] __attribute__((aligned(QNN_ALIGNMENT)));
        int main(void) {
            int8_t x[] = {1, 5}; uint8_t y[FIRST_OUTPUT_0_SIZE]; int32_t zeros[4] = {0}, sums[4];
            int shape[] = FIRST_INPUT_0_SHAPE, zero_points[] = FIRST_INPUT_0_ZERO_POINTS, i;
            double scales[] = FIRST_INPUT_0_SCALES;
            first_run(x, y, arena, NULL, NULL, NULL);
            qnn_reset(state);
            for (i = 0; i < 3; i++) qnn_run(zeros, sums, arena, state, NULL, NULL);
            printf("%d %d %d|%dx%d %g %d|%g %d|", y[0], y[1], (int)sums[3], shape[0], shape[1],
                scales[1], zero_points[0], FIRST_OUTPUT_0_SCALE, FIRST_OUTPUT_0_ZERO_POINT);
            fwrite(FIRST_INPUT_0_NAME, 1, sizeof FIRST_INPUT_0_NAME - 1, stdout);
            return 0;
        }
    """)
    run([*compiler, "-pedantic", *STRICT, "both.c", "-xnone", "first.o", "qnn.o"], cwd=tmp_path)
    assert run([tmp_path / "a.out"]) == f"108 106 7|1x2 0.25 -1|0.125 100|{HOSTILE}"


def test_threads_come_through_the_callback(tmp_path):
    graph = graphs.large_convolution()
    built, x = qnn.build(graph, tmp_path), graphs.random_input(graph)
    threads = (ROOT / "examples/deploy/threads.c").read_text()
    example = built.example.read_text().replace("MODEL_ARENA_BYTES", "MODEL_ARENA_BYTES_FOR(3)")
    example = example.replace("NULL, NULL", "openmp_parallel_for, &(int){3}")
    built.example.write_text(threads + example)
    run(["gcc", "-fopenmp", *STRICT, "main.c", "model.o"], cwd=tmp_path)
    expected = qnn.interpret(graph, x)
    assert np.array_equal(HOST.outputs(tmp_path / "a.out", [x], [expected])[0], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../x"}, "cannot start a C identifier"),
        ({"name": "1st"}, "cannot start a C identifier"),
        ({"name": "x\n"}, "cannot start a C identifier"),
        ({"triple": "avr-none"}, "cannot build for the triple"),
        ({"triple": ""}, "cannot build for the triple"),
        ({"triple": "thumbv7m-none-eabihf"}, "such as thumbv7m-none-eabi$"),
        ({"triple": "aarch64-linux-gnu", "target": "avx2"}, "'avx2' is for x86_64"),
        ({"triple": "thumbv6m-none-eabi", "softfp": True}, "no floating-point unit"),
        ({"triple": "thumbv7em-none-eabihf", "softfp": True}, "ends in eabi"),
        ({"target": "sse"}, "is unknown"),
        ({}, "has the open shape .* pin it"),
    ],
)
def test_a_refusal_writes_nothing(options, message, tmp_path):
    with pytest.raises(qnn.QnnError, match=message):
        qnn.build(graphs.affine((1, "n")), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("given", "full"),
    [
        ("amd64-pc-linux-gnu", "x86_64-unknown-linux-gnu"),
        ("aarch64-none-linux-gnu", "aarch64-unknown-linux-gnu"),
        ("aarch64-none-elf", "aarch64-unknown-none-elf"),
        ("arm64-apple-darwin", "aarch64-apple-macosx11.0"),
        ("x86_64-pc-windows-msvc", "x86_64-pc-windows-msvc"),
        ("aarch64-linux-android24", "aarch64-unknown-linux-android24"),
        ("x86_64-linux-android21", "x86_64-unknown-linux-android21"),
        ("armv7a-linux-androideabi21", "armv7-unknown-linux-androideabi21"),
        ("arm64-apple-ios", "aarch64-apple-ios14.0"),
        ("arm64-apple-ios15.2-simulator", "aarch64-apple-ios15.2-simulator"),
        ("riscv64gc-unknown-linux-gnu", "riscv64-unknown-linux-gnu"),
        ("riscv32-unknown-elf", "riscv32-unknown-none-elf"),
        ("wasm32-unknown-unknown", "wasm32-unknown-unknown"),
        ("wasm32-wasip1", "wasm32-unknown-wasip1"),
        ("armv7em-none-eabi", "thumbv7em-unknown-none-eabi"),
        ("thumbv8m.main-none-none-eabihf", "thumbv8m.main-unknown-none-eabihf"),
    ],
)
def test_the_usual_spellings_of_a_triple_build(given, full, tmp_path):
    built = qnn.build(graphs.convolution(), tmp_path, target="generic", triple=given)
    assert built.triple == triples.normalize(full) == full
    own_bytes = built.flash_bytes - built.routine_bytes
    assert 0 < built.constant_bytes < own_bytes < built.object_file.stat().st_size


def test_the_command_reports_flash_and_ram(tmp_path, capsys):
    qnn.save(graphs.convolution(), tmp_path / "net.qnn")
    command = ["build", str(tmp_path / "net.qnn"), "-o", str(tmp_path / "a/b"), "--name", "net"]
    command += ["--triple", "thumbv7em-none-eabi"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["target"], report["io_bytes"]) == ("dsp", 2 * 8 * 8 * 5)
    assert report["ram_bytes"] == report["arena_bytes"] + report["io_bytes"] + report["stack_bytes"]
    assert sorted(path.name for path in (tmp_path / "a/b").iterdir()) == [
        "main.c",
        "net.h",
        "net.o",
    ]
    assert main(command) == 0
    expected = rf"Flash +{report['flash_bytes']:,} bytes.*\nRAM +{report['ram_bytes']:,} bytes"
    assert re.search(expected, capsys.readouterr().out)


def test_the_header_lists_the_scales_of_blocks(tmp_path):
    x = qnn.input("x", (2, 4), qnn.QType("int8", [[1, 2], [3, 4]], axis=1, block=2))
    header = qnn.build(qnn.Graph([x], [qnn.op.dequantize(x)]), tmp_path).header.read_text()
    assert "_INPUT_0_SCALES {1.0, 2.0, 3.0, 4.0}" in header and "_INPUT_0_BLOCK 2" in header

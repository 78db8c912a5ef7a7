"""What differs between the platforms of `qnn.build`, and whether what it reports is true."""

import json
import re
import shutil
import sys

import attrs
import numpy as np
import pytest

import qnn
from qnn.api import inspection
from qnn.cli import main
from tests.api.test_building import assorted, available
from tests.api.test_ram import BLOCKS
from tests.support import small_graphs as graphs
from tests.support.c_programs import EXAMPLES, run
from tests.support.native import TARGETS, Case
from tests.support.random_chains import random_chain


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("armv7-neon", ["vmlal.s", "vqrdmulh.s32", "vqmovn"]),
        ("rvv", ["vwmacc.vx", "vsmul", "vnclip"]),
        ("simd128", ["i32x4.dot_i16x8_s", "f64x2.mul", "i8x16.narrow"]),
    ],
)
def test_a_layer_is_vector_code_from_its_products_to_its_bytes(target, instructions):
    case = Case()
    x = case.input((16, 32), qnn.QType("int8", 0.05, 3))
    weights = qnn.const(case.random((32, 32), "int8", -127), qnn.QType("int8", 0.01))
    out, rounding = qnn.QType("int8", 0.37, -5), qnn.Rounding.TFLITE_DOUBLE
    y = qnn.op.requantize(qnn.op.dense(x, weights), out, rounding=rounding)
    text = inspection.assembly(qnn.Graph([x], [y]), TARGETS[target])
    assert [each for each in instructions if each not in text] == []


def test_neon_on_armv7_keeps_tiny_floats():
    available("armv7-neon")
    case, b = Case(), qnn.Builder()
    tiny = np.arange(1, 33, dtype=np.float32).reshape(2, 16) * np.float32(2.0**-149)
    x, halves = case.given(tiny), np.full((16, 4), 2, np.float32)
    outputs = [x + x, x * 3.0, b.max(x, 0.0), b.gt(x, 0.0), b.matmul(x, qnn.const(halves))]
    expected = [tiny + tiny, tiny * np.float32(3), tiny, tiny > 0, tiny @ halves]
    case.check(outputs, "armv7-neon", expected)


def test_softfp_uses_the_unit_and_links_with_soft_code(tmp_path):
    platform, (graph, inputs) = available("cortex-m4"), assorted()
    platform = attrs.evolve(platform, compiler=(*platform.compiler, "-mfloat-abi=softfp"))
    built = qnn.build(graph, tmp_path, triple=platform.triple, softfp=True)
    assert "__aeabi_fmul" not in run(["nm", built.object_file])
    expected = qnn.interpret(graph, *inputs)
    found = platform.outputs(platform.link(built), inputs, expected)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


@pytest.mark.parametrize(
    ("name", "flags"), [("cortex-m0", 1), ("cortex-m23", 1), ("cortex-m4f", 2), ("riscv32", 2)]
)
def test_the_flash_reported_is_that_of_the_linked_code(name, flags, tmp_path):
    platform = available(name)
    built = qnn.build(assorted()[0], tmp_path, triple=platform.triple)
    link = ["-nostdlib", "-Wl,-e,model_run", built.object_file, "-lgcc", "-o", tmp_path / "linked"]
    run([*platform.compiler[: 1 + flags], *link])
    linked = int(run(["size", tmp_path / "linked"]).splitlines()[1].split()[0])
    assert built.routine_bytes > 0.05 * linked
    assert built.flash_bytes == pytest.approx(linked, rel=0.025)


_STACK_PROBE = """
#include <stdio.h>
#include "model.h"
#define ALIGNED __attribute__((aligned(MODEL_ALIGNMENT)))
static char arena[MODEL_ARENA_BYTES] ALIGNED, x[MODEL_INPUT_0_BYTES] ALIGNED;
static char y[MODEL_OUTPUT_0_BYTES] ALIGNED;
int main(void) {
    volatile unsigned *top;
    int depth = 1000;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int at = 1; at <= depth; at++) top[-at] = 0xA5C3F00D;
    model_run((void *)x, (void *)y, arena, 0, 0, 0);
    while (top[-depth] == 0xA5C3F00D) depth--;
    return printf("%d", 4 * depth) < 0;
}
"""


@pytest.mark.parametrize("name", ["cortex-m0", "cortex-m4f", "helium"])
def test_the_stack_reported_is_a_near_bound(name, tmp_path):
    platform, (graph, _) = available(name), random_chain(1, BLOCKS)
    built = qnn.build(graph, tmp_path, triple=platform.triple)
    built.example.write_text(_STACK_PROBE)
    used = int(run(platform.command(platform.link(built), []), cwd=tmp_path))
    assert used <= built.stack_bytes <= used + 256


@pytest.mark.parametrize("triple", ["thumbv7em-none-eabi", "aarch64-linux-gnu"])
def test_the_layers_add_up_to_the_whole(triple, tmp_path, capsys):
    qnn.save(assorted()[0], tmp_path / "net.qnn")
    command = ["build", str(tmp_path / "net.qnn"), "-o", str(tmp_path), "--triple", triple]
    assert main([*command, "--layers", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    code, constants, arena = (
        [layer[f"{kind}_bytes"] for layer in report["layers"]]
        for kind in ("code", "constant", "arena")
    )
    kernels = re.findall(
        r"(\w+) t (?:[a-z]+\d+|sums\.\w+)$", run(["nm", "-S", tmp_path / "model.o"]), re.M
    )
    assert sum(code) == sum(int(size, 16) for size in kernels)
    assert 0 <= report["constant_bytes"] - sum(constants) <= 128 * len(constants)
    assert 0.5 * report["arena_bytes"] < max(arena) <= report["arena_bytes"]
    assert main([*command, "--layers"]) == 0
    assert re.search(rf"(gemm|winograd|strip) .* {max(constants):,} ", capsys.readouterr().out)


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
def test_cmake_builds_a_model_into_firmware_and_again_when_it_changes(tmp_path):
    platform, model = available("cortex-m4f"), tmp_path / "net.qnn"
    options = [f"-DMODEL={model}", f"-DQNN_COMMAND={sys.executable};-m;qnn"]
    for best in (2, 5):
        x = qnn.input("x", (1, 8), graphs.INPUT)
        qnn.save(qnn.Graph([x], [qnn.Builder().raw(x) + np.eye(8, dtype=np.int8)[best]]), model)
        if best == 2:
            run(["cmake", "-S", EXAMPLES / "firmware", "-B", tmp_path / "build", *options])
        run(["cmake", "--build", tmp_path / "build"])
        assert run([*platform.emulator, tmp_path / "build/firmware"]) == f"class {best}\n"

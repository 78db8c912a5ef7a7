import json
import re

import numpy as np
import pytest

import qnn
from qnn.cli import main
from tests.support import small_graphs
from tests.support.c_programs import PLATFORMS, run
from tests.support.random_chains import random_chain

HOST = PLATFORMS["host"]
M4 = "thumbv7em-none-eabihf"
BLOCKS = ["conv", "inverted_residual", "residual", "pool"]

pytestmark = pytest.mark.skipif(HOST.missing() is not None, reason="gcc is not installed")


def least_ram(graph, folder, **options):
    with pytest.raises(qnn.LimitError) as refusal:
        qnn.build(graph, folder, ram=0, **options)
    return int(re.search(r"the least that it can take is (\d+)", str(refusal.value))[1])


def check(platform, built, graph, inputs, sizes=()):
    expected = qnn.interpret(graph, *inputs)
    expected = expected if isinstance(expected, tuple) else (expected,)
    found = platform.outputs(platform.link(built), inputs, expected, sizes)
    assert [each.tobytes() for each in found] == [each.tobytes() for each in expected]


@pytest.mark.parametrize("seed", range(9))
def test_random_chains_are_exact_in_tight_budgets(seed, tmp_path):
    (graph, x), target = random_chain(seed), ("generic", "native")[seed % 2]
    ram = least_ram(graph, tmp_path, target=target) * (4 + seed % 3) // 4
    built = qnn.build(graph, tmp_path, target=target, ram=ram)
    assert built.ram_bytes <= ram
    check(HOST, built, graph, [x])


def test_a_microcontroller_is_exact_in_its_least_ram(tmp_path):
    board, (graph, x) = PLATFORMS["cortex-m4f"], random_chain(1, BLOCKS)
    if board.missing():
        pytest.skip(board.missing())
    least = least_ram(graph, tmp_path, triple=M4)
    built = qnn.build(graph, tmp_path, triple=M4, ram=least)
    assert built.stack_bytes and built.arena_bytes + built.stack_bytes == built.ram_bytes <= least
    assert max(layer.arena_bytes for layer in built.layers) <= built.arena_bytes
    check(board, built, graph, [x])


def test_a_layer_overwrites_its_input(tmp_path):
    graph = small_graphs.convolution(size=40, channels=16)
    built = qnn.build(graph, tmp_path, target="generic", ram=40 * 40 * 16 * 5 // 4)
    check(HOST, built, graph, [small_graphs.random_input(graph)])


def test_without_a_budget_a_microcontroller_stores_no_more_than_an_interpreter(tmp_path):
    built = qnn.build(small_graphs.convolution(size=40, channels=16), tmp_path, triple=M4)
    assert built.arena_bytes < 41 * 41 * 16
    assert built.io_bytes == 2 * 40 * 40 * 16
    assert "_OFFSET" not in built.header.read_text()


def test_a_budget_that_cannot_be_met_names_the_peak_and_writes_nothing(tmp_path):
    b, x = qnn.Builder(), qnn.input("x", (1, 80), "float32")
    wide = b.matmul(x, qnn.const(np.ones((80, 3000), np.float32))).named("wide")
    y = b.matmul(wide, qnn.const(np.ones((3000, 1), np.float32))).named("narrow")
    message = r"not fit in 9000 bytes of RAM; the least that it can take is 12\d{3}, .* 'wide'"
    with pytest.raises(qnn.LimitError, match=message):
        qnn.build(qnn.Graph([x], [y]), tmp_path, ram=9000)
    assert not list(tmp_path.iterdir())


def test_the_state_counts(tmp_path):
    graph = small_graphs.accumulator()
    least = least_ram(graph, tmp_path)
    built = qnn.build(graph, tmp_path, ram=least)
    assert built.state_bytes and built.arena_bytes + built.state_bytes == least
    check(HOST, built, graph, [np.int32([[1, 2, 3, 4]])])


def test_open_sizes_have_room_for_their_bounds(tmp_path):
    graph = small_graphs.affine(("rows", 300))
    built = qnn.build(graph, tmp_path, bounds={"rows": 5}, ram=13_000)
    assert 12_000 < built.ram_bytes <= 13_000
    check(HOST, built, graph, [np.arange(900, dtype=np.float32).reshape(3, 300)], [3])
    assert least_ram(graph, tmp_path, bounds={"rows": 5}) == built.ram_bytes


def test_other_addresses_are_refused(tmp_path):
    built = qnn.build(small_graphs.affine(), tmp_path, ram=1000)
    built.example.write_text(
        '#include <stdio.h>\n#include "model.h"\n'
        "static char arena[MODEL_ARENA_BYTES] __attribute__((aligned(MODEL_ALIGNMENT)));\n"
        "static float x[6], y[6];\n"
        "int main(void) { return puts(model_error(model_run(x, y, arena, 0, 0, 0))) < 0; }\n"
    )
    assert "not at its offset" in run([HOST.link(built)])


@pytest.mark.parametrize("ram", [-1, 1e5, "64K", True])
def test_a_budget_is_a_number_of_bytes(ram, tmp_path):
    with pytest.raises(qnn.InputError, match="expected a number of bytes"):
        qnn.build(small_graphs.affine(), tmp_path, ram=ram)


def test_the_command_takes_a_budget(tmp_path, capsys):
    qnn.save(small_graphs.affine(), tmp_path / "m.qnn")
    command = ["build", str(tmp_path / "m.qnn"), "-o", str(tmp_path), "--json", "--ram"]
    assert main([*command, "1000"]) == 0
    assert json.loads(capsys.readouterr().out)["ram_bytes"] <= 1000
    assert main([*command, "10"]) == 1
    assert "the least that it can take" in capsys.readouterr().err

"""What a caller sees of open sizes: one binary, clear refusals, and the cases that are pinned."""

import json

import attrs
import numpy as np
import onnx.parser
import pytest

import qnn
from qnn.cli.dispatch import main
from qnn.ir import Dim, dims
from qnn.op import nn, prim
from tests.sizes.graphs import K, M, N, b, counted, weights
from tests.support.c_programs import PLATFORMS, STRICT, run
from tests.support.native import TARGETS, Guarded


def binaries(model, calls):
    found = set()
    for inputs, expected in calls:
        np.testing.assert_array_equal(model(*inputs), expected)
        found.add(model._dispatcher.latest().executable.binary)
    return len(found)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.int32).reshape(shape)


def test_an_open_axis_of_one_is_broadcast():
    x, y = qnn.input("x", ("a", "b"), "int32"), qnn.input("y", ("c", "d"), "int32")
    shapes = [((3, 40), (3, 40)), ((1, 40), (3, 1)), ((5, 1), (1, 9)), ((1, 1), (2, 70))]
    calls = [((counting(*p), counting(*q)), counting(*p) - counting(*q)) for p, q in shapes]
    model = qnn.compile(qnn.Graph([x, y], [x - y]))
    assert binaries(model, calls) == 1
    assert model(counting(0, 4), counting(1, 4)).shape == (0, 4)


def test_no_results_from_data_broadcast_against_a_size_of_one():
    text = """<ir_version: 9, opset_import: ["": 18]>
    g(float[n] x, int64[2] shape, float[m, 1] z) => (float[?, ?] y) {
        found = NonZero(x) rows = Transpose(found) floats = Cast<to = 1>(rows)
        wide = Expand(floats, shape) y = Add(wide, z)
    }"""
    model = qnn.compile(onnx.parser.parse_model(text).SerializeToString())
    for x in ([1, 0, 2], [0, 0, 0], [0, 5]):
        expected = np.argwhere(x) + np.full((1, 4), 7)
        np.testing.assert_array_equal(model(np.float32(x), [1, 4], [[7.0]]), expected)


UNFIT = {
    "broadcast": (lambda x, y: x + y, (2, 3), (2, 4)),
    "matmul": (b.matmul, (2, 3), (4, 2)),
    "concat": (lambda x, y: b.concat([x, y], 0), (2, 3), (2, 4)),
    "reshape": (lambda x, y: b.reshape(x, y.shape), (2, 3), (2, 4)),
    "slice": (lambda x, y: b.slice(x, 1, 1, y.shape[1]), (2, 3), (2, 3)),
    "gather": (lambda x, y: b.gather(x, y, 0), (0, 3), (1, 1)),
    "pad": (lambda x, y: b.pad(x, [(0, 0), (y.shape[1] - 2, 0)], 0), (2, 3), (1, 1)),
}


@pytest.mark.parametrize("name", UNFIT)
def test_sizes_that_do_not_fit_are_refused_by_the_model_and_by_its_code(name):
    make, *shapes = UNFIT[name]
    x, y = qnn.input("x", (N, M), "int32"), qnn.input("y", (K, "j"), "int32")
    graph, inputs = qnn.Graph([x, y], [make(x, y)]), [np.zeros(n, np.int32) for n in shapes]
    for model in (qnn.compile(graph), lambda *given: Guarded(graph, TARGETS["generic"])(given)):
        with pytest.raises(qnn.InputError, match=r"does not take.*prim\."):
            model(*inputs)


def test_float_arithmetic_on_sizes_rounds_as_numpy_does():
    x = qnn.input("x", (N,), "int8")
    scaled = dims.formula("mul", "float32", N - 7, 1.3)
    steps = [dims.formula(name, "float32", scaled) for name in ("floor", "ceil", "round", "cast")]
    steps.append(dims.formula("sqrt", "float64", dims.formula("max", "float64", scaled, 0.0)))
    model = qnn.compile(qnn.Graph([x], [prim.Sizes(tuple(map(dims.truncated, steps)))()]))

    def expected(n):
        real = np.float32(n - 7) * np.float32(1.3)
        return np.int64([np.floor(real), np.ceil(real), np.rint(real), real, max(real, 0) ** 0.5])

    assert binaries(model, [([np.zeros(n, np.int8)], expected(n)) for n in range(400)]) == 1


def test_a_size_from_data_is_refused_past_the_limit_and_served_up_to_it(monkeypatch):
    monkeypatch.setattr(qnn.limits, "arena_bytes", 1 << 20)
    count = qnn.input("count", (), "int64")
    defined = prim.DefineSize("length")(count)
    model = qnn.compile(qnn.Graph([count], [b.iota(Dim.named("length"))], definitions=[defined]))
    for length in (3, 250_000, 0, 70):
        np.testing.assert_array_equal(model(length), np.arange(length))
    for length, error in ((2**62, qnn.LimitError), (300_000, qnn.LimitError), (-1, qnn.InputError)):
        with pytest.raises(error):
            model(length)


def test_a_call_that_starts_again_changes_the_state_once():
    count, calls = qnn.input("count", (), "int32"), qnn.input("calls", (), "int32")
    defined = prim.DefineSize("length")(count)
    state = qnn.ir.State(calls, calls + 1, np.zeros((), np.int32))
    graph = qnn.Graph(
        [count], [b.iota(Dim.named("length")) + calls], [state], definitions=[defined]
    )
    model = qnn.compile(graph)
    assert [model(length)[0] for length in (5, 500, 50_000)] == [0, 1, 2]


@qnn.define_op("test.ramp")
@attrs.frozen
class Ramp(qnn.Op):
    def infer(self, x):
        return x


@qnn.lowering(Ramp)
def add_a_table(b, op, x):
    return x + np.arange(x.shape[-1], dtype=np.int32)


def test_a_lowering_that_needs_a_number_gets_one():
    x = qnn.input("x", (N,), "int32")
    calls = [([counting(n)], 2 * counting(n)) for n in (3, 5, 3)]
    assert binaries(qnn.compile(qnn.Graph([x], [Ramp()(x)])), calls) == 2


def test_inspect_says_which_sizes_are_pinned(tmp_path, capsys):
    x = qnn.input("x", ("batch", "height", "width", 3), "float32")
    path = tmp_path / "image.qnn"
    qnn.save(qnn.Graph([x], [nn.Conv2d()(x, weights((4, 3, 3, 3), "float32"))]), path)
    main(["inspect", str(path), "--json"])
    sizes = json.loads(capsys.readouterr().out)["open_sizes"]
    assert sizes["batch"] is None
    assert all("image" in sizes[name] for name in ("height", "width"))


CALLER = """
#include <stdio.h>
#include "model.h"
static _Alignas(MODEL_ALIGNMENT) char arena[MODEL_ARENA_BYTES];
int main(void) {
    int8_t x[MODEL_INPUT_0_SIZE] = {101, 0, 102, 103, 0, 0}, y[MODEL_OUTPUT_0_SIZE], most;
    int32_t sizes[MODEL_SIZE_COUNT] = {2, 3}, shape[1];
    printf("%d ", model_run(x, y, &most, sizes, arena, NULL, NULL, NULL));
    printf("%d %d ", model_shape(sizes, 1, shape), most);
    sizes[1] = MODEL_SIZE_1_MAX + 1;
    puts(model_error(model_run(x, y, &most, sizes, arena, NULL, NULL, NULL)));
    return 0;
}
"""


def test_the_c_function_takes_sizes_and_gives_those_of_the_data(tmp_path):
    if PLATFORMS["host"].missing():
        pytest.skip(PLATFORMS["host"].missing())
    built = qnn.build(counted(), tmp_path, bounds={"n": 2, "m": 5})
    (tmp_path / "caller.c").write_text(CALLER)
    run(["gcc", *STRICT, tmp_path / "caller.c", built.object_file, "-o", tmp_path / "caller"])
    # Three entries are above 100, and one of the first three is odd.
    assert run([tmp_path / "caller"]).startswith("0 4 103 a size is negative, or above the bound")


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"n": 2}, "--bound m="),
        ({"m": 2, "q": 1}, "open sizes are"),
        ({"m": -1}, "expected 0 to"),
        ([3], "expected a dict"),
    ],
)
def test_bad_bounds_are_refused(bounds, message, tmp_path):
    with pytest.raises(qnn.InputError, match=message):
        qnn.build(counted(), tmp_path, bounds=bounds)

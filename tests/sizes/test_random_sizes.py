"""One piece of code, run at random sizes on every target, against the interpreter."""

import functools

import numpy as np
import pytest

import qnn
from qnn.codegen.passes.open_sizes import given_names
from qnn.ir import dims
from tests.sizes import graphs
from tests.support.c_programs import PLATFORMS
from tests.support.native import TARGETS, Case, Guarded

#: On both sides of every tile and vector.
LENGTHS = (0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 25, 31, 32, 33, 47, 64, 67, 130)
#: These depend on the dot steps, and the others only on the width of a vector.
ON_EVERY_TARGET = (graphs.products, graphs.convolutions)


def random_cases(graph, count, lengths=LENGTHS):
    case, names = Case(), given_names(graph)
    chosen = [dict.fromkeys(names, size) for size in (0, 1)]
    chosen += [{name: int(case.rng.choice(lengths)) for name in names} for _ in range(count)]
    for sizes in chosen:
        value_of = dims.Evaluation(sizes)
        inputs = [case.random(tuple(map(value_of, x.shape)), x.dtype) for x in graph.inputs]
        yield sizes, inputs, qnn.interpret(graph, *inputs)


def assert_same(found, expected, sizes):
    for index, (ours, wanted) in enumerate(zip(found, expected, strict=True)):
        message = f"output {index} at {sizes}"
        assert ours.shape == wanted.shape, message
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, wanted, 1e-4, 1e-3, err_msg=message)
        else:
            np.testing.assert_array_equal(ours, wanted, err_msg=message)


@functools.cache
def example(make):
    graph = make()
    return graph, list(random_cases(graph, 20, LENGTHS[:8] if make is graphs.images else LENGTHS))


every_graph = pytest.mark.parametrize("make", graphs.GRAPHS)


@every_graph
def test_between_guard_pages(make):
    """A target that this CPU cannot run is tried as its twin, if its dot steps matter."""
    graph, cases = example(make)
    twins = ("amx", "avx512vnni", "i8mm") if make in ON_EVERY_TARGET else ()
    for name in dict.fromkeys([*qnn.targets(), *twins]):
        code = Guarded(graph, TARGETS[name] if name in qnn.targets() else TARGETS[name].twin())
        for sizes, inputs, expected in cases:
            assert_same(code(inputs), expected, {**sizes, "target": name})


@every_graph
def test_on_several_threads(make):
    graph, cases = example(make)
    model = qnn.compile(graph, threads=3)
    for sizes, inputs, expected in cases:
        assert_same(model(*inputs), expected, sizes)
    assert len(model._dispatcher.recipe._recent) == 1


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (graphs.reductions, "host"),
        (graphs.products, "neondot"),
        (graphs.movement, "armv7-neon"),
        (graphs.gathers, "armv7-neon"),
        (graphs.loops, "rvv"),
        (graphs.counted, "cortex-m4f"),
    ],
)
def test_as_a_c_program(make, name, tmp_path):
    (graph, cases), platform = example(make), PLATFORMS[name]
    if platform.missing():
        pytest.skip(platform.missing())
    bounds = dict.fromkeys(given_names(graph), 33)
    built = qnn.build(
        graph, tmp_path, target=platform.target, triple=platform.triple, bounds=bounds
    )
    program = platform.link(built)
    for sizes, inputs, expected in [case for case in cases if max(case[0].values()) <= 33][:5]:
        assert_same(platform.outputs(program, inputs, expected, sizes.values()), expected, sizes)

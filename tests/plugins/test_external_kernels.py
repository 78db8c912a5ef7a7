"""C functions in place of ops. Each differs from its op on purpose, to show that it ran."""

import ctypes
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

import qnn
from qnn.codegen.passes.ranges import Ranges
from qnn.op import nn, prim
from tests.support.c_programs import PLATFORMS, run

SOURCE = """
#include <stdint.h>
int32_t affine(const float *x, int32_t count, float factor, const uint8_t *offsets, int64_t wide,
    float *y, uint8_t *scratch)
{
    for (int32_t i = 0; i < count; i++) scratch[i] = offsets[i % 2];
    for (int32_t i = 0; i < count; i++) y[i] = x[i] * factor + scratch[i] + (int32_t)(wide >> 40);
    return x[0] == 99;
}
"""
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
RELU = nn.Relu()
FLOATS = ctypes.POINTER(ctypes.c_float)


def affine(x):
    return x * -2 + np.resize([1, 5], x.shape) - 3


def graph_of(build=RELU, shape=(2, 3)):
    x = qnn.input("x", shape, "float32")
    return qnn.Graph([x], [build(x).named("y")])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    path = tmp_path_factory.mktemp("c") / "libaffine.so"
    path.with_suffix(".c").write_text(SOURCE)
    run(["gcc", "-shared", "-fPIC", path.with_suffix(".c"), "-o", path])
    return path


@pytest.fixture
def offer(register):
    def add(source, **options):
        def kernel(b, op, x):
            if x.rank == 3:
                return b.decline("too many axes")
            count, function = int(np.prod(x.shape)), qnn.CFunction("affine", source)
            return b.call(function, x, count, -2.0, b"\1\5", np.int64(-3 << 40), scratch=count)

        register(qnn.external_kernel("nn.relu", **options), kernel)

    return add


@pytest.mark.parametrize("form", [str, ctypes.CDLL, lambda path: ctypes.CDLL(path).affine])
def test_it_runs_through_the_cache_pickling_and_threads(offer, library, work, form):
    offer(form(str(library)))
    model = pickle.loads(pickle.dumps(qnn.compile(graph_of())))
    assert work.count("emit") == 1
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(model, [X + step for step in range(40)])
    assert all(np.array_equal(y, affine(X + step)) for step, y in enumerate(results))


def test_the_interpreter_another_target_and_a_declined_node_are_lowered(offer, library):
    offer(library, target="generic")
    assert np.array_equal(qnn.compile(graph_of(), target="generic")(X), affine(X))
    relu = np.maximum(X, 0)
    assert np.array_equal(qnn.interpret(graph_of(), X), relu)
    assert np.array_equal(qnn.compile(graph_of(shape=(1, 2, 3)), target="generic")([X]), [relu])
    if (best := qnn.targets()[0]) != "generic":
        assert np.array_equal(qnn.compile(graph_of(), target=best)(X), relu)


def test_views_constants_loops_and_open_sizes(offer, library):
    def build(x):
        b, relu = qnn.Builder(), nn.Relu()
        moved = relu(qnn.op.transpose(x, (1, 0)))
        spread = relu(b.broadcast(qnn.const([7], "float32"), (3, 1)))
        _, (rows,) = b.scan(lambda _, row, __: ([], [relu(row[0])]), [], [moved + spread], [])
        return b.concat([rows, relu(qnn.op.slice(moved, 0, 2, 2, -2))], 0)

    offer(library)
    model = qnn.compile(graph_of(build, ("n", 3)))
    for x in (X, X[:1]):
        moved = affine(x.T)
        rows = [affine(row) for row in moved + affine(np.full((3, 1), 7))]
        assert np.array_equal(model(x), np.concatenate([rows, affine(moved[2::-2])]))


def test_a_failure_is_an_error_that_names_the_node(offer, library):
    offer(library)
    model = qnn.compile(graph_of())
    with pytest.raises(qnn.InputError, match="the C function affine failed at 'y'"):
        model(np.full_like(X, 99))
    assert np.array_equal(model(X), affine(X))


def test_each_model_keeps_its_own_python_callback(register, work):
    def filling(number):
        @ctypes.CFUNCTYPE(ctypes.c_int32, FLOATS)
        def fill(y):
            y[0] = number
            return 0

        return lambda b, op, x: b.call(qnn.CFunction("fill", fill))

    models = []
    for number in (1, 2):
        register(qnn.external_kernel("nn.relu"), filling(number))
        models.append(qnn.compile(graph_of(shape=(1,))))
        register.undo()
    assert [model([0]) for model in models] == [1, 2]
    assert work.count("emit") == 1


@pytest.mark.parametrize("name", ["host", "neon", "cortex-m4f"])
def test_an_object_file_leaves_the_function_to_the_linker(offer, tmp_path, name):
    platform = PLATFORMS[name]
    if reason := platform.missing():
        pytest.skip(reason)
    offer(None)
    built = qnn.build(graph_of(), tmp_path, triple=platform.triple, target=platform.target)
    assert "int32_t affine(const float *, int32_t, float, " in built.header.read_text()
    # After the header, so that the compiler holds the definition to its prototype.
    built.example.write_text(built.example.read_text() + SOURCE)
    assert np.array_equal(platform.outputs(platform.link(built), [X], [X])[0], affine(X))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no source"),
        ("libnowhere.so", "cannot load the C function affine: libnowhere"),
        (ctypes.CDLL(None), "cannot load the C function affine"),
        (ctypes.CFUNCTYPE(ctypes.c_int32, FLOATS)(len), "must take 7 arguments"),
        (len, "expected a ctypes function"),
    ],
)
def test_a_source_that_cannot_serve_is_refused(offer, source, message):
    offer(source)
    with pytest.raises(qnn.QnnError, match=message):
        qnn.compile(graph_of())


def test_one_name_has_one_prototype(register):
    def twice(b, op, x):
        function = qnn.CFunction("f")
        return b.call(function, *b.call(function, x, 1), 1.0)

    register(qnn.external_kernel("nn.relu"), twice)
    with pytest.raises(qnn.GraphError, match="f is called with two sets of types"):
        qnn.compile(graph_of())


@pytest.mark.parametrize("base", [prim.Primitive, prim.Elementwise, prim.Abs])
def test_an_unknown_primitive_is_refused_and_has_no_bounds(base):
    @attrs.frozen
    class Hundredfold(base):
        name = "acme.hundredfold"

        def infer(self, x):
            return x

        def evaluate(self, x):
            return x * 100

    x = qnn.input("x", (2,), "int8")
    graph = qnn.Graph([x], [Hundredfold()(qnn.Builder().cast(x, "int32")).named("y")])
    assert qnn.interpret(graph, [-1, 2]).tolist() == [-100, 200]
    with pytest.raises(qnn.UnsupportedError, match="acme.hundredfold 'y' is a primitive that"):
        qnn.compile(graph)
    if base is not prim.Abs:
        assert Ranges()[graph.outputs[0]] == (-(2**31), 2**31 - 1)

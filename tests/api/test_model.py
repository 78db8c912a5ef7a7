import gc
import inspect
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qnn
from qnn import files
from qnn.api import dispatch, inspection
from tests.support import small_graphs as graphs
from tests.support.processes import passes_in_a_fork, resident_bytes

ZEROS = np.zeros((1, 4), np.int32)


@pytest.fixture(scope="module")
def large():
    graph = graphs.large_convolution()
    inputs = [graphs.random_input(graph, seed) for seed in range(3)]
    return graph, qnn.compile(graph, threads=2), [(x, qnn.interpret(graph, x)) for x in inputs]


def test_run_goes_by_name():
    model = qnn.compile(graphs.sum_and_difference())
    outputs = model.run({"b": [1, 1, 1, 1], "a": [5, 6, 7, 8]})
    assert {name: y.tolist() for name, y in outputs.items()} == {
        "sum": [6, 7, 8, 9],
        "difference": [4, 5, 6, 7],
    }
    for wrong in ({"a": 1}, {"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}):
        with pytest.raises(qnn.InputError, match="got the inputs .* the model takes 'a' .*, 'b'"):
            model.run(wrong)
    with pytest.raises(qnn.InputError, match="takes a dict"):
        model.run([1, 2])
    assert [value.name for value in (*model.inputs, *model.outputs)] == ["a", "b", *outputs]
    assert str(inspect.signature(model)) == "(*inputs)"


def test_outputs_belong_to_the_caller():
    x = qnn.input("x", (2,), "int64")
    doubled = x * 2
    model = qnn.compile(qnn.Graph([x], [x, doubled, doubled, qnn.const(np.int32(7))]))
    given = np.array([1, 2], np.longlong)
    first = model(given)
    for array in model(given):
        array[...] = -1
    assert [each.tolist() for each in first] == [[1, 2], [2, 4], [2, 4], 7]
    assert [each.tolist() for each in model(given)] == [[1, 2], [2, 4], [2, 4], 7]


def test_a_model_may_have_no_inputs():
    assert qnn.compile(qnn.Graph([], [qnn.const([1, 2], "int32") + 1]))().tolist() == [2, 3]


def test_an_index_out_of_range_is_an_error():
    model = qnn.compile(graphs.look_up())
    with pytest.raises(qnn.InputError, match="range"):
        model([0, 6, 1])
    assert model([0, 5, 1]).tolist() == [0, 50, 10]


def test_state_lasts_until_reset_and_belongs_to_one_model():
    first, second = (qnn.compile(graphs.accumulator()) for _ in range(2))
    assert [first(ZEROS)[0, 0] for _ in range(3)] == [5, 6, 7]
    assert second(ZEROS)[0, 0] == 5
    first.reset()
    assert (first(ZEROS)[0, 0], second(ZEROS)[0, 0]) == (5, 6)


def test_calls_with_state_take_turns():
    model = qnn.compile(graphs.accumulator())
    with ThreadPoolExecutor(4) as executor:
        seen = [int(y[0, 0]) for y in executor.map(model, [ZEROS] * 1000)]
    assert sorted(seen) == list(range(5, 1005))


def test_state_is_shared_by_all_shapes_and_is_pickled():
    model = qnn.compile(graphs.accumulator(("n", 4)))
    model.reset()
    assert [model(np.zeros((n, 4), np.int32))[0, 0] for n in (1, 2, 1)] == [5, 6, 7]
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(model))))
    assert (copy(ZEROS)[0, 0], model(ZEROS)[0, 0]) == (8, 8)
    copy.reset()
    assert copy(ZEROS)[0, 0] == 5


def test_one_binary_serves_every_size_of_an_open_dimension(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_VARIANTS", 3)
    model, binaries = qnn.compile(graphs.affine(("n",), "int32")), set()
    for n in (1, 2, 1, 0, 2, 1, 9, 2, 1, 0, *[1] * 300, 100_000, 0):
        assert model(np.arange(n, dtype=np.int32)).tolist() == list(range(1, 2 * n, 2))
        binaries.add(model._dispatcher.latest().executable.binary)
    assert len(binaries) == 1
    with pytest.raises(qnn.InputError, match=r"has the shape \(1, 4\)"):
        model(ZEROS)


def test_results_are_the_same_for_any_thread_count(large):
    graph, _, cases = large
    for threads in (1, 3, 1000):
        model = qnn.compile(graph, threads=threads)
        assert all(np.array_equal(model(x), y) for x, y in cases)


def test_concurrent_callers(large):
    _, model, cases = large
    with ThreadPoolExecutor(5) as executor:
        assert all(executor.map(lambda case: np.array_equal(model(case[0]), case[1]), cases * 50))


def test_a_fork_works_whatever_other_threads_are_doing(large):
    _, model, ((x, y), *_) = large
    stateful, stop = qnn.compile(graphs.accumulator()), threading.Event()

    def repeat(action):
        while not stop.is_set():
            action()

    def check():
        stateful.reset()
        assert np.array_equal(model(x), y)
        assert stateful(ZEROS)[0, 0] == 5
        assert qnn.compile(graphs.affine((1,), by=7))([1]) == 8

    actions = (lambda: model(x), lambda: stateful(ZEROS), lambda: qnn.compile(graphs.affine()))
    with ThreadPoolExecutor(3) as executor:
        running = [executor.submit(repeat, action) for action in actions]
        outcomes = [passes_in_a_fork(check) for _ in range(4)]
        stop.set()
    assert all(outcomes)
    assert not any(each.exception() for each in running)


def test_a_model_pickles_without_its_file(tmp_path):
    qnn.save(graphs.affine((2,)), tmp_path / "model.qnn")
    pickled = pickle.dumps(qnn.compile(tmp_path / "model.qnn", target="generic", threads=3))
    (tmp_path / "model.qnn").unlink()
    qnn.cache.clear()
    model = pickle.loads(pickled)
    assert (model([1, 2]).tolist(), model.target, model.threads) == ([3, 5], "generic", 3)


def test_a_large_file_may_change_once_it_is_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WORTH_MAPPING", 1)
    path = tmp_path / "model.qnn"
    qnn.save(graphs.affine(("n",)), path)
    qnn.compile(path)
    model = qnn.compile(path)  # from the cache, without importing the file
    path.write_bytes(b"something else")
    assert model([1, 2]).tolist() == [3, 5]
    assert pickle.loads(pickle.dumps(model))([3]).tolist() == [7]


@pytest.mark.parametrize("make", [graphs.affine, graphs.accumulator])
@pytest.mark.parametrize("shape", [(1, 4), ("n", 4)])
def test_a_model_is_freed_at_once(make, shape):
    model = qnn.compile(make(shape))
    model(ZEROS.tolist())
    code = weakref.ref(model._dispatcher.latest())
    gc.disable()
    try:
        del model
        assert code() is None
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_calls_and_compiles_leak_nothing(monkeypatch):
    monkeypatch.setenv("QNN_CACHE", "off")
    x = np.zeros((2, 3), np.float32)

    def resident_after(compiles, calls):
        for by in range(compiles):
            model = qnn.compile(graphs.affine(by=by))
        for _ in range(calls):
            model(x)
        gc.collect()
        return resident_bytes()

    before = resident_after(20, 1000)
    assert resident_after(200, 100_000) - before < 2**21


def test_each_step_is_timed(large):
    graph, _, ((x, _), *_) = large
    times = inspection.step_times(graph, [x], seconds=0)
    assert sum(each.step.operations for each in times) >= 2 * x.size * 9 * 32
    assert all(each.seconds > 0 for each in times)


def test_assembly_needs_no_cpu_that_runs_it():
    assert "{vex}" in inspection.assembly(graphs.convolution(channels=16), "avxvnni")


def test_an_input_that_cannot_be_made_dense_is_a_refusal():
    x = qnn.input("x", ("n",), "float32")
    with pytest.raises(qnn.LimitError, match="out of memory"):
        qnn.compile(qnn.Graph([x], [x + 1]))(np.broadcast_to(np.float32(1), (2**58,)))

"""Scatters, and the copies that aliasing drops or must keep."""

import numpy as np
import pytest

import qnn
from qnn.codegen.generate import plan
from qnn.op.builder import Builder
from tests.support.native import TARGETS, Case, every_family
from tests.support.onnx.export import assert_reproduced

b = Builder()
COMBINE = {
    "none": lambda old, new: new,
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}
SCATTERS = [
    ((9,), 0, "float32", "sum"),
    ((7, 45), 0, "int8", "sum"),
    ((2, 7, 3, 11), 1, "float32", "none"),
    ((3, 2, 5), 2, "int64", "prod"),
    ((6, 19), 0, "float64", "max"),
    ((3, 6, 16), -2, "uint16", "min"),
    ((5, 3), 0, "bool", "none"),
]


def by_hand(x, indices, updates, axis, combine):
    result = np.moveaxis(x.copy(), axis, 0)
    with np.errstate(over="ignore"):
        for index, entry in zip(indices, np.moveaxis(updates, axis, 0), strict=True):
            result[index] = COMBINE[combine](result[index], entry)
    return np.moveaxis(result, 0, axis)


def scatters():
    case, outputs, expected = Case(), [], []
    for (shape, axis, dtype, combine), index in zip(SCATTERS, "iqBIiqh", strict=True):
        new = list(shape)
        new[axis] = 12
        x, at = case.input(shape, dtype), case.input((12,), index, 0, shape[axis] - 1)
        updates = case.input(new[::-1], dtype)
        turned = b.transpose(updates, range(len(new))[::-1])
        outputs.append(b.scatter(x, at, turned, axis, combine))
        expected.append(by_hand(*case.arrays[-3:-1], case.arrays[-1].T, axis, combine))
    return case, outputs, expected


def largest_call(graph):
    return max(call.operations for call in plan(graph, TARGETS["avx2"]).calls)


@every_family
def test_entries_are_stored_in_order(target):
    case, outputs, expected = scatters()
    case.check(outputs, target, expected)


def test_interpreter_archive_and_onnx_agree(tmp_path):
    case, outputs, expected = scatters()
    qnn.save(graph := qnn.Graph(case.values, outputs), tmp_path / "scatters.qnn")
    found = qnn.interpret(qnn.load(tmp_path / "scatters.qnn"), *case.arrays)
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)
    feed = {x.name: data for x, data in zip(case.values, case.arrays, strict=True)}
    assert_reproduced(graph, feed, forms=["qdq"])


def cache_graph(check_after=False):
    at, rows = qnn.input("at", (2,), "int32"), qnn.input("rows", (2, 4), "float32")
    read, cache = qnn.input("read", (3,), "int32"), qnn.input("cache", (1000, 4), "float32")
    following = b.scatter(cache, at, rows, 0)
    found = b.gather(following if check_after else cache, read, 0)
    state = qnn.State(cache, following, np.zeros((1000, 4), np.float32))
    return qnn.Graph([at, rows, read], [found], [state])


@pytest.mark.parametrize("check_after", [False, True])
def test_a_state_is_not_copied(check_after):
    assert largest_call(cache_graph(check_after)) <= 12
    model, ones = qnn.compile(cache_graph(check_after)), np.ones((2, 4), np.float32)
    first = model(np.int32([5, 999]), ones, np.int32([5, 6, 999]))
    assert first[:, 0].tolist() == [check_after, 0, check_after]
    assert model(np.int32([1, 2]), ones, np.int32([5, 6, 999]))[:, 0].tolist() == [1, 0, 1]


@pytest.mark.parametrize(("at", "read"), [([7, 1000], 0), ([7, -1], 0), ([7, 8], 1000)])
def test_an_early_failure_leaves_the_state_alone(at, read):
    model, ones = qnn.compile(cache_graph()), np.ones((2, 4), np.float32)
    with pytest.raises(qnn.InputError, match="out of range for 1000"):
        model(np.int32(at), ones, np.int32([read] * 3))
    assert not model(np.int32([1, 2]), ones, np.int32([7, 8, 0])).any()


def test_a_late_failure_demands_a_reset():
    model, ones = qnn.compile(cache_graph(check_after=True)), np.ones((2, 4), np.float32)
    with pytest.raises(qnn.InputError, match="out of range"):
        model(np.int32([7, 8]), ones, np.int32([1000] * 3))
    for _ in range(2):
        with pytest.raises(qnn.InputError, match="reset the model"):
            model(np.int32([1, 2]), ones, np.int32([7, 8, 1]))
    model.reset()
    assert model(np.int32([1, 2]), ones, np.int32([7, 8, 1]))[:, 0].tolist() == [0, 0, 1]


def test_a_carry_is_not_copied():
    case = Case()
    x, at = case.input((50, 3), "int32"), case.input((20, 1), "int32", 0, 49)

    def step(carries, entries, _):
        row = b.gather(carries[0], entries[0], 0)
        return [b.scatter(carries[0], entries[0], row + 1, 0, "sum")], []

    (last,), _ = b.scan(step, [x], [at])
    case.check([last], "avx2")
    steps = plan(qnn.Graph(case.values, [last]), TARGETS["avx2"]).steps
    (body,) = next(step.blocks for step in steps if getattr(step, "blocks", None))
    assert max(getattr(call, "operations", 0) for call in body) == 3


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_keep_every_value_that_is_still_needed(seed):
    rng = np.random.default_rng(seed)

    def grow(values, at, depth):
        for _ in range(5):
            x, y, z = (values[index] for index in rng.integers(-min(len(values), 4), 0, 3))
            kind = rng.integers(6 if depth else 5)
            if kind < 2:
                values.append(b.scatter(x, at, b.slice(y, 0, 1, 2), 0, ["none", "sum"][kind]))
            elif kind == 2:
                values.append(x * 3 + y)
            elif kind == 3:
                values.append(b.transpose(x, (1, 0)))
            elif kind == 4:
                values.append(b.concat([b.slice(x, 0, 1, 3), b.slice(y + 1, 0, 0, 1)], 0))
            else:

                def step(carries, _, fixed):
                    return grow([fixed[0], *carries], fixed[1], depth - 1)[:2], []

                values += b.scan(step, [x, y], [], [z, at], length=3)[0]
        return [values[index] for index in rng.integers(-4, 0, 3)]

    x, first, second = (qnn.input(name, (4, 4), "int32") for name in ("x", "first", "second"))
    at = qnn.input("at", (2,), "int32")
    output, *updates = grow([x, first, second], at, 2)
    kept = [rng.integers(-9, 9, (4, 4), np.int32) for _ in range(2)]
    model = qnn.compile(
        qnn.Graph([x, at], [output], list(map(qnn.State, (first, second), updates, kept)))
    )
    stateless = qnn.Graph([x, at, first, second], [output, *updates])
    for _ in range(3):
        inputs = rng.integers(-9, 9, (4, 4), np.int32), rng.integers(0, 4, 2, np.int32)
        wanted, *kept = qnn.interpret(stateless, *inputs, *kept)
        np.testing.assert_array_equal(model(*inputs), wanted)

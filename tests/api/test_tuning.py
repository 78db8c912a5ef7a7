import pickle

import numpy as np
import pytest

import qnn
from qnn.api import inspection, tuning
from qnn.api.step_clock import StepClock
from qnn.cli import main

b, rng = qnn.Builder(), np.random.default_rng(0)
W = rng.integers(-128, 128, (64, 48), np.int8)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    monkeypatch.setattr(tuning, "_CONTENDERS", 3)


@pytest.fixture
def clocks(monkeypatch):
    """The builds that were timed. In their ticks, the second is the fastest in every step."""
    made = []

    class Rigged(StepClock):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

        def run(self, arrays):
            return np.full_like(super().run(arrays), 500 if made.index(self) == 1 else 1000)

    monkeypatch.setattr(tuning, "StepClock", Rigged)
    return made


def product(rows, dtype="int8"):
    """Its operand is transposed, so each candidate asks for a copy first."""
    x = qnn.input("x", (64, rows), dtype)
    return qnn.Graph([x], [b.matmul(b.transpose(x, (1, 0)), qnn.const(W.astype(dtype)))])


def algorithms(clock):
    return [step.algorithm for step in clock.executable.binary.program.steps]


def test_the_fastest_candidate_wins(clocks):
    x = rng.integers(-128, 128, (64, 30), np.int8)
    steps = inspection.step_times(product(30), [x], tune=True, seconds=0)
    assert [each.step.algorithm for each in steps] == algorithms(clocks[1]) != algorithms(clocks[0])


@pytest.mark.parametrize("rows", [30, "rows"])
def test_a_tuned_model_gives_the_same_integers_and_is_tuned_once(
    rows, clocks, tmp_path, monkeypatch
):
    monkeypatch.setenv("QNN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("QNN_CACHE", raising=False)
    x = rng.integers(-128, 128, (64, 30), np.int8)
    qnn.compile(product(rows))(x)
    assert not clocks
    model = qnn.compile(product(rows), tune=True)
    np.testing.assert_array_equal(model(x), x.T.astype(int) @ W)
    assert len(clocks) == 3
    for again in (qnn.compile(product(rows), tune=True), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again(x), x.T.astype(int) @ W)
    assert len(clocks) == 3


def test_a_model_that_refuses_made_up_inputs_keeps_the_estimates():
    index = qnn.input("index", (20,), "int32")
    rows = b.gather(qnn.const(W.T.copy()), index - 100, 0)
    model = qnn.compile(qnn.Graph([index], [b.matmul(rows, qnn.const(W))]), tune=True)
    np.testing.assert_array_equal(model(range(100, 120)), W.T[:20].astype(int) @ W)


def test_floats_stay_within_their_rounding_on_the_command_line(tmp_path):
    x = rng.normal(size=(64, 30)).astype(np.float32)
    model, data, result = (str(tmp_path / name) for name in ("m.qnn", "x.npy", "y.npz"))
    qnn.save(product(30, "float32"), model)
    np.save(data, x)
    assert main(["run", model, data, "--tune", "-o", result]) == 0
    (found,) = np.load(result).values()
    np.testing.assert_allclose(found, x.T.astype(float) @ W, atol=2e-3)

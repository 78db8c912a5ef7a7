"""Resource variables as state."""

import numpy as np
import pytest

import qnn
from qnn.frontend.tflite import import_tflite
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_matches_oracle, assert_same, random_calls
from tests.support.tflite.models import Model

TYPE = ("int8", 0.1, -7)


def handle(model):
    resource = model.tensor((), "resource")
    return model.op("VAR_HANDLE", [], resource, "VarHandleOptions", shared_name="sum", container="")


def running_sum(init=1):
    """Adds each input to a variable, which is read through a second handle."""
    model = Model()
    x = model.input((1, 4), "int8", 0.02)
    model.op("CALL_ONCE", [], [], "CallOnceOptions", init_subgraph_index=init)
    past = model.op("READ_VARIABLE", [handle(model)], model.tensor((1, 4), *TYPE))
    total = model.op("ADD", [past, x], model.tensor((1, 4), *TYPE), "AddOptions")
    model.op("ASSIGN_VARIABLE", [handle(model), total], [])
    again = model.op("READ_VARIABLE", [handle(model)], model.tensor((1, 4), *TYPE))
    model.start_subgraph()
    model.op("ASSIGN_VARIABLE", [handle(model), model.const([[1, -2, 30, 4]], *TYPE)], [])
    return model.build(past, again)


@pytest.mark.parametrize("reference", ["litert", "tflite-micro"])
def test_a_variable_starts_as_initialized_and_carries_over(reference):
    graph = assert_matches_oracle(running_sum(), reference=reference, calls=6)
    np.testing.assert_array_equal(graph.states[0].initial, [[1, -2, 30, 4]])


def test_a_compiled_model_keeps_its_state_until_it_is_reset():
    data = running_sum()
    calls = random_calls(import_tflite(data), 4)
    model = qnn.compile(data, threads=1)
    for _ in range(2):
        assert_same([model(*inputs) for inputs in calls], oracle.run_calls(data, calls))
        model.reset()


@pytest.mark.parametrize("init", [0, 2, -1])
def test_call_once_needs_another_subgraph(init):
    with pytest.raises(qnn.ModelError, match=f"CALL_ONCE: there is no subgraph {init}"):
        import_tflite(running_sum(init))

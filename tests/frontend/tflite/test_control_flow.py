"""Operators that call subgraphs."""

import numpy as np
import pytest

import qnn
from tests.support.tflite import oracle
from tests.support.tflite.checks import assert_matches_oracle, assert_same, random_calls
from tests.support.tflite.models import Model, pack, unpack


def recurrence(first=0, step=1, limit=5, limit_is_input=False, element=("float32",)):
    """A loop in the form that the TensorFlow converter gives Keras's recurrent layers."""
    model = Model()

    def ints(*shape):
        return model.tensor(shape, "int32")

    def data(*shape):
        return model.tensor(shape, *element)

    def varying():
        return model.tensor((1, 1, 4), *element, shape_signature=[-1, 1, 4])

    def variables():
        """The counter, its limit, the list of outputs, the state and the sequence."""
        return [ints(), ints(), data(5, 1, 4), data(1, 4), data(5, 1, 4)]

    def joined(counter, rest):
        entry = model.op("RESHAPE", [counter, model.const([1])], ints(1))
        return model.op("CONCATENATION", [entry, model.const([rest, rest])], ints(3))

    x, state = model.input((5, 1, 4), *element), model.input((1, 4), *element)
    limit = model.input((), "int32") if limit_is_input else model.const(limit)
    operands = [model.const(first), limit, model.const(np.ones((5, 1, 4)), *element), state, x]
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    results = model.op("WHILE", operands, variables(), "WhileOptions", **options)

    model.start_subgraph()
    model.subgraph.inputs = variables()
    compare = "LESS" if step >= 0 else "GREATER"
    model.subgraph.outputs = [model.op(compare, [0, 1], model.tensor((), "bool"))]

    model.start_subgraph()
    time, limit, outputs, state, x = model.subgraph.inputs = variables()
    entry = model.op("GATHER", [x, time], data(1, 4), "GatherOptions")
    state = model.op("SUB", [entry, state], data(1, 4), "SubOptions")
    after = model.op("ADD", [time, model.const(1)], ints())
    parts = [
        model.op("SLICE", [outputs, model.const([0, 0, 0]), joined(time, -1)], varying()),
        model.op("RESHAPE", [state, model.const([1, 1, 4])], data(1, 1, 4)),
        model.op("SLICE", [outputs, joined(after, 0), model.const([-1] * 3)], varying()),
    ]
    outputs = model.op("CONCATENATION", parts, data(5, 1, 4))
    time = model.op("ADD", [time, model.const(step)], ints())
    model.subgraph.outputs = [time, limit, outputs, state, x]
    return model.build(results[0], *results[2:4])


@pytest.mark.parametrize("element", [("float32",), ("int8", 0.1, 3)])
@pytest.mark.parametrize("first, step, limit", [(0, 1, 5), (4, -1, -1), (1, 2, 4), (3, 1, 3)])
def test_a_counted_loop_is_one_scan(element, first, step, limit):
    graph = assert_matches_oracle(recurrence(first, step, limit, element=element))
    assert [node.op.name for node in graph.nodes].count("prim.scan") == 1
    assert not graph.defined_sizes


def test_a_compiled_loop():
    graph = qnn.load(recurrence())
    [inputs] = random_calls(graph)
    assert_same([qnn.compile(graph)(*inputs)], [oracle.run(recurrence(), inputs)])


@pytest.mark.parametrize("limit", [0, 3, 5])
def test_a_list_is_filled_as_far_as_an_input_says(limit):
    inputs = [*random_calls(qnn.load(recurrence()))[0], np.array(limit, np.int32)]
    data = recurrence(limit_is_input=True)
    compiled = qnn.compile(assert_matches_oracle(data, inputs))
    assert_same([compiled(*inputs)], [oracle.run(data, inputs)])


def test_a_loop_without_end_is_refused():
    with pytest.raises(qnn.ModelError, match="WHILE.*never ends"):
        qnn.load(recurrence(step=0))


def doubling(operator):
    """While the sum of x is under a limit, x is added to itself, or joined to itself."""
    model, axes = Model(), np.int32([0])

    def variables():
        return [model.tensor((2,), "float32", shape_signature=[-1]), model.tensor((), "float32")]

    operands = [model.input((2,), "float32"), model.input((), "float32")]
    options = {"cond_subgraph_index": 1, "body_subgraph_index": 2}
    y, _ = model.op("WHILE", operands, variables(), "WhileOptions", **options)
    model.start_subgraph()
    x, limit = model.subgraph.inputs = variables()
    total = model.op(
        "SUM", [x, model.const(axes, "int32")], model.tensor((), "float32"), "ReducerOptions"
    )
    model.subgraph.outputs = [model.op("LESS", [total, limit], model.tensor((), "bool"))]
    model.start_subgraph()
    x, limit = model.subgraph.inputs = variables()
    model.subgraph.outputs = [model.op(operator, [x, x], variables()[0]), limit]
    return model.build(y)


@pytest.mark.parametrize("operator", ["ADD", "CONCATENATION"])
def test_data_ends_a_loop(operator):
    data = doubling(operator)
    run = qnn.compile(data)
    for limit in (0, 4, 100):
        inputs = [np.float32([1, 2]), np.array(limit, np.float32)]
        assert_same([[run(*inputs)]], [oracle.run(data, inputs)])


def test_a_loop_that_writes_past_its_list_is_refused():
    with pytest.raises(qnn.UnsupportedError, match="not around one entry"):
        qnn.load(recurrence(limit=6))


def function(model, name, shape, arity):
    model.start_subgraph()
    inputs = [model.input(shape, "float32") for _ in range(arity)]
    model.subgraph.outputs = [model.op(name, inputs, model.tensor(shape, "float32"))]


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("truth", [False, True])
def test_a_branch(constant, truth):
    model, x = Model(), np.float32([-1, 0, 2])
    operands = [model.input((3,), "float32")]
    operands.insert(0, model.const([truth]) if constant else model.input((1,), "bool"))
    options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    y = model.op("IF", operands, model.tensor((3,), "float32"), "IfOptions", **options)
    function(model, "NEG", (3,), 1)
    function(model, "RELU", (3,), 1)
    assert_matches_oracle(model.build(y), [x] if constant else [x, np.array([truth])])


def test_only_the_branch_that_is_taken_runs():
    """The first branch gathers at an index that the condition has checked."""
    model = Model()
    x, at = model.input((3,), "float32"), model.input((1,), "int32")
    inside = model.op("LESS", [at, model.const(3)], model.tensor((1,), "bool"))
    options = {"then_subgraph_index": 1, "else_subgraph_index": 2}
    y = model.op("IF", [inside, x, at], model.tensor((1,), "float32"), "IfOptions", **options)
    for taken in (True, False):
        model.start_subgraph()
        x, at = model.input((3,), "float32"), model.input((1,), "int32")
        operands = [x, at if taken else model.const([0])]
        picked = model.op("GATHER", operands, model.tensor((1,), "float32"), "GatherOptions")
        model.subgraph.outputs = [picked]
    data = model.build(y)
    compiled = qnn.compile(data)
    for at in (2, 7):
        inputs = [np.float32([5, 6, 7]), np.int32([at])]
        assert_same([[compiled(*inputs)]], [oracle.run(data, inputs)])


def call_composite(model, operands):
    options = {"name": "odml.mine", "decomposition_subgraph_index": 1, "composite_attributes": [0]}
    y = model.tensor((3,), "float32")
    return model.op("STABLEHLO_COMPOSITE", operands, y, "StableHLOCompositeOptions", **options)


def composite():
    model = Model()
    x = model.input((3,), "float32")
    y = call_composite(model, [call_composite(model, [x, x]), x])
    function(model, "MUL", (3,), 2)
    return model.build(y)


def test_a_composite_is_its_decomposition():
    graph = assert_matches_oracle(composite())
    assert [node.op.name for node in graph.nodes].count("nn.mul") == 2


def test_a_subgraph_that_calls_itself_or_is_missing():
    root = unpack(composite())
    root.subgraphs[1].operators = root.subgraphs[0].operators[:1]
    with pytest.raises(qnn.LimitError, match="nesting"):
        qnn.load(pack(root))
    del root.subgraphs[1]
    with pytest.raises(qnn.ModelError, match="no subgraph 1"):
        qnn.load(pack(root))


@pytest.mark.parametrize("name, start", [("ADD", 0.0), ("ADD", 0.5), ("MAXIMUM", -np.inf)])
def test_a_window_reduction(name, start):
    model = Model()
    y = model.op(
        "STABLEHLO_REDUCE_WINDOW",
        [model.input((2, 3, 7, 8), "float32"), model.const(start)],
        model.tensor((2, 3, 4, 7), "float32"),
        "StablehloReduceWindowOptions",
        window_dimensions=[1, 1, 3, 2],
        window_strides=[1, 1, 2, 1],
        window_dilations=[1, 1, 1, 2],
        base_dilations=[1, 1, 1, 1],
        padding=[0, 0, 0, 0, 1, 1, 0, 1],
        body_subgraph_index=1,
    )
    function(model, name, (), 2)
    assert_matches_oracle(model.build(y), tolerance=1e-6)

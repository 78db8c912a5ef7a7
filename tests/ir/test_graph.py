import attrs
import numpy as np
import pytest

import qnn
from qnn.ir import State
from qnn.ir.rewrite import inline, rewrite

Q = qnn.QType("int8", 0.5, 3)


def floats(name="x"):
    return qnn.input(name, (2,), "float32")


def names(graph):
    return [node.op.name for node in graph.nodes]


def test_a_graph_holds_only_what_its_outputs_need_in_order():
    x = floats()
    doubled = x * 2
    x - 1
    assert names(qnn.Graph([x], [doubled + doubled])) == ["prim.mul", "prim.add"]


def test_the_text_shows_types_constants_attrs_and_state():
    x, kept = qnn.input("x", ("n", 2), "float32"), floats("kept")
    y = qnn.op.quantize(x * qnn.const(np.float32([1, 2]), name="gain") + 1, Q).named("y")
    assert str(qnn.Graph([x], [y], [State(kept, kept, np.zeros(2, np.float32))])) == (
        "graph(%x: float32[n, 2]) {\n"
        "  state %kept: float32[2]\n"
        "  const %gain: float32[2]\n"
        "  %3: float32[n, 2] = prim.mul(%x, %gain)\n"
        "  %4: float32[n, 2] = prim.add(%3, 1.0)\n"
        "  %y: int8[n, 2]{scale=0.5, zero_point=3} = qnn.quantize(%4)"
        " {out=QType(int8, scale=0.5, zero_point=3)}\n"
        "  update %kept = %kept\n"
        "  return %y\n"
        "}"
    )


def test_outputs_get_distinct_names():
    x = floats("output_0")
    graph = qnn.Graph([x], [x + 1, (x + 2).named("y"), (x + 3).named("y")])
    assert [value.name for value in graph.outputs] == ["output_0_", "y", "output_2"]


def test_building_a_graph_leaves_the_callers_values_unnamed():
    x = floats()
    first = x + 1
    second, other, constant = first * 2, x - 1, qnn.const(3.0)
    graph = qnn.Graph([x], [second, first, (other * 2).named("y"), first, constant])
    assert [v.name for v in graph.outputs] == ["output_0", "output_1", "y", "output_1", "output_4"]
    assert names(graph) == ["prim.add", "prim.mul", "prim.sub", "prim.mul"]
    assert (first.name, second.name, constant.name) == ("", "", "")
    assert qnn.Graph([x], [first]).outputs[0].name == "output_0"
    assert qnn.interpret(graph, np.float32([1, 2]))[0].tolist() == [4, 6]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: qnn.Graph([x], []), "no outputs"),
        (lambda x: qnn.Graph([], [x + 1]), "not among the inputs"),
        (lambda x: qnn.Graph([x + 1], [x]), "does not come from qnn.input"),
        (lambda x: qnn.Graph([x, floats()], [x]), "two inputs are named 'x'"),
        (lambda x: qnn.Graph(x, [x]), "expected a list of values"),
        (lambda x: qnn.Graph([], [x], [State(x, x, np.zeros(3))]), "the state"),
        (lambda x: qnn.op.dequantize(x), r"qnn.dequantize: x is float32\[2\]; takes a quantized"),
        (lambda x: qnn.op.quantize(np.zeros(2), Q), "qnn.quantize: x is a ndarray"),
        (lambda x: qnn.op.quantize(x, Q) + 1, "would ignore the scale"),
        (lambda x: qnn.const([300], Q), "holds 300; int8 takes integers from -128 to 127"),
        (lambda x: qnn.const([0.5], Q), "holds 0.5"),
        (lambda x: qnn.const([[1], [1, 2]]), "no array"),
    ],
)
def test_mistakes_are_refused_where_they_are_made(build, message):
    with pytest.raises(qnn.GraphError, match=message):
        build(floats())


def test_a_constant_does_not_follow_the_array_it_was_given():
    array = np.float32([1, 2])
    value = qnn.const(array)
    array[0] = 9
    assert value.data.tolist() == [1, 2]


def test_op_names_are_guarded():
    @attrs.frozen
    class Mine(qnn.Op):
        pass

    with pytest.raises(qnn.GraphError, match="is not registered"):
        Mine()()
    with pytest.raises(qnn.GraphError, match="lacks a prefix"):
        qnn.define_op("mine")(Mine)
    with pytest.raises(qnn.GraphError, match="qnn.dense is built in"):
        qnn.define_op("qnn.dense")(Mine)
    with pytest.raises(qnn.GraphError, match="must be an attrs subclass"):
        qnn.define_op("acme.plain")(type("Plain", (), {}))


def test_a_rewrite_hands_names_on_and_leaves_the_original_alone():
    x = floats()
    graph = qnn.Graph([x], [((x * 2).named("twice") + 1).named("y")])
    before = str(graph)
    new = rewrite(graph, lambda node, args: args[0] + args[0] if node.name == "twice" else None)
    assert [(n.op.name, n.name) for n in new.nodes] == [("prim.add", "twice"), ("prim.add", "y")]
    assert str(graph) == before


def test_an_output_that_is_rewritten_away_keeps_its_name():
    x = floats()
    new = rewrite(qnn.Graph([x], [(x * 1).named("y")]), lambda _, args: args[0])
    assert (new.inputs[0].name, new.outputs[0].name) == ("x", "y")


def test_a_graph_inlines_onto_other_values():
    x, y = floats(), floats("y")
    square = qnn.Graph([x], [x * x])
    graph = qnn.Graph([y], inline(square, inline(square, [y])))
    assert qnn.interpret(graph, np.float32([2, 3])).tolist() == [16, 81]


def test_depth_needs_no_recursion():
    y = x = floats()
    for _ in range(3000):
        y = y + 1
    assert qnn.interpret(qnn.Graph([x], [y]), np.float32([0, 1])).tolist() == [3000, 3001]

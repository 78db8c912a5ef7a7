import attrs
import numpy as np
import pytest

import qnn
from qnn.op.lowering import remove_lowering
from qnn.transform import canonicalize
from qnn.transform.canonicalization import constant_value

Q = qnn.QType("int8", 0.5)


@qnn.define_op("test_canonicalization.blank")
@attrs.frozen
class Blank(qnn.Op):
    def infer(self, x):
        return x


@pytest.fixture
def rule():
    added = []

    def add(function, op=Blank, **options):
        added.append(qnn.lowering(op, **options)(function))

    yield add
    for function in added:
        remove_lowering(function)


def blank_graph():
    x = qnn.input("x", (), "int32")
    return qnn.Graph([x], [Blank()(x).named("y")])


def result(target=None):
    return qnn.interpret(canonicalize(blank_graph(), target=target), np.int32(0))


def test_only_primitives_remain_and_the_interface_is_kept():
    x = qnn.input("x", ("n", 2), "float32")
    y = qnn.op.requantize(qnn.op.dense(qnn.op.quantize(x, Q), qnn.const([[1, 2]], Q)), Q)
    graph = canonicalize(qnn.Graph([x], [y.named("y")]))
    assert {node.op.name[:5] for node in graph.nodes} == {"prim."}
    assert (graph.outputs[0].name, graph.outputs[0].type) == ("y", y.type)


def test_the_targets_rule_is_tried_first_and_then_the_latest(rule):
    rule(lambda b, op, x: x + 1, target="avx2")
    rule(lambda b, op, x: x + 2)
    rule(lambda b, op, x: x + 3)
    rule(lambda b, op, x: b.decline("no"))
    assert (result("avx2"), result("generic"), result()) == (1, 3, 3)


def test_a_rule_may_wrap_the_one_before_it(rule):
    rule(lambda b, op, x: x + 1)
    rule(lambda b, op, x: op(x) * 10)
    assert result() == 10


def test_the_bodies_of_loops_are_lowered(rule):
    rule(lambda b, op, x: x + 1)
    x = qnn.input("x", (), "int32")
    carries, _ = qnn.Builder().scan(lambda c, *_: ([Blank()(c[0])], []), [x], length=5)
    assert qnn.interpret(qnn.Graph([x], carries), np.int32(0)) == 5


def test_every_reason_is_given_when_no_rule_applies(rule):
    with pytest.raises(qnn.UnsupportedError, match="blank 'y': none is registered"):
        result()
    rule(lambda b, op, x: b.decline("too cold"))
    rule(lambda b, op, x: b.decline("too hot"))
    with pytest.raises(qnn.UnsupportedError, match="too hot; .* too cold"):
        result()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, op, x: b.cast(x, "int8"), r"expected int32\[\]"),
        (lambda b, op, x: None, "returned None"),
        (lambda b, op, x: op(x), "keeps emitting ops that lead back to it"),
    ],
)
def test_a_faulty_rule_is_named(rule, function, message):
    rule(function)
    with pytest.raises(qnn.GraphError, match=f"<lambda> .*{message}|<lambda> {message}"):
        result()


def test_primitives_and_unknown_names_take_no_rule():
    with pytest.raises(qnn.GraphError, match="is a primitive"):
        qnn.lowering("prim.add")
    with pytest.raises(qnn.GraphError, match="not an op class"):
        qnn.lowering("qnn.nothing")


def test_constant_values_are_computed():
    assert constant_value(qnn.op.dequantize(qnn.const([3], Q))).tolist() == [1.5]
    assert constant_value(qnn.input("x", (), "int8") + 1) is None


@pytest.mark.parametrize("transform", [canonicalize, qnn.transform.merge_rescales])
def test_a_path_in_place_of_a_graph_is_refused(transform):
    with pytest.raises(qnn.InputError, match="graph is a str; expected a Graph"):
        transform("model.tflite")


def test_a_rule_for_an_unknown_target_is_refused():
    with pytest.raises(qnn.QnnError, match="'avx3' is unknown; expected one of .*avx2"):
        qnn.lowering("qnn.requantize", target="avx3")

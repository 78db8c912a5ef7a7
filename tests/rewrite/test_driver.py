import sys

import attrs
import numpy as np
import pytest

import qnn
from qnn.cli import main
from qnn.ir.graph import bodies
from qnn.ir.rewrite import inline
from qnn.op import nn
from qnn.rewrite import apply, constant, lower, match, once
from qnn.rewrite.pipeline import remove_rule
from tests.support.processes import ROOT, finish, start_python

x = qnn.input("x", (2,), "float32")
DATA = np.float32([-1, 2])
neg, relu = nn.Neg(), nn.Relu()
TWICE = match(nn.Neg, once(match(nn.Neg, "x")))


@qnn.define_op("test_driver.choose")
@attrs.frozen
class Choose(qnn.Op):
    first: qnn.Graph
    others: tuple[qnn.Graph, ...]

    def infer(self, x):
        return x


@pytest.fixture
def rule():
    added = []

    def add(pattern, function, exact=True, **options):
        added.append(qnn.rule(pattern, exact=exact, **options)(function))

    yield add
    for function in added:
        remove_rule(function)


def kinds(graph):
    return [node.op.name for node in graph.nodes]


def graph_of(*outputs):
    return qnn.Graph([x], outputs)


def reasons(graph, **options):
    attempts = []
    apply(graph, trace=attempts.append, **options)
    return [attempt.declined for attempt in attempts]


def test_once_counts_other_readers_and_results(rule):
    rule(TWICE, lambda b, op, x: x)
    inner = neg(x).named("inner")
    assert reasons(graph_of(neg(inner))) == [None]
    for other in (inner, relu(inner)):
        assert reasons(graph_of(neg(inner), other)) == ["<inner: float32[2]> has other users"]


def test_counts_follow_what_earlier_rules_did(rule):
    rule(TWICE, lambda b, op, x: x)
    rule(nn.Abs, lambda b, op, x: x)
    rule(nn.Square, lambda b, op, x: b.const([0, 0], "float32"))
    inner = neg(x)
    # The abs hands its two readers to the value before it.
    alias = nn.Abs()(inner)
    assert kinds(apply(graph_of(neg(alias), relu(alias)))) == ["nn.neg", "nn.neg", "nn.relu"]
    # The square stops reading it.
    assert kinds(apply(graph_of(nn.Add()(nn.Square()(inner), neg(inner))))) == ["nn.add"]


def test_a_replacement_takes_the_name_and_the_old_graph_stays(rule):
    rule(nn.Relu, lambda b, op, x: b.max(x, 0))
    graph = graph_of(neg(relu(x).named("hidden")).named("y"))
    text = str(graph)
    assert [(n.op.name, n.name) for n in apply(graph).nodes] == [
        ("prim.max", "hidden"),
        ("nn.neg", "y"),
    ]
    assert str(graph) == text


def test_every_body_is_rewritten_and_lowered(rule):
    rule(TWICE, lambda b, op, x: x)
    body = graph_of(relu(neg(neg(x))))
    graph = graph_of(Choose(body, (body, graph_of(Choose(body, ())(x))))(x))
    first, second, nested = bodies(apply(graph).nodes[0].op)
    assert list(map(kinds, (first, second, *bodies(nested.nodes[0].op)))) == [["nn.relu"]] * 3
    lowered = lower(graph, until=lambda node: isinstance(node.op, Choose | nn.Neg))
    assert kinds(bodies(lowered.nodes[0].op)[1]) == ["nn.neg", "nn.neg", "prim.max"]


def test_a_rule_sees_a_node_with_its_rewritten_bodies(rule):
    rule(TWICE, lambda b, op, x: x)
    rule(Choose, lambda b, op, x: inline(op.first, [x]))
    body = graph_of(relu(neg(neg(x))))
    assert kinds(apply(graph_of(Choose(body, ())(x)))) == ["nn.relu"]


def test_the_work_is_linear_in_the_graph(rule):
    rule(
        match(nn.Add, once(match(nn.Add, "x", constant("c"))), constant("d")),
        lambda b, op, x, c, d: op(x, qnn.const(c.data + d.data)),
    )

    def calls(length):
        y, events = x, []
        for _ in range(length):
            y = nn.Add()(y, qnn.const(1, "float32"))
        graph = graph_of(y)
        sys.setprofile(lambda *_: events.append(None))
        try:
            (node,) = apply(graph).nodes
        finally:
            sys.setprofile(None)
        assert node.inputs[1].data == length
        return len(events)

    assert calls(2000) < 10.5 * calls(200)


def test_a_lossy_rule_runs_only_when_asked(rule):
    rule(nn.Relu, lambda b, op, x: neg(x), exact=False)
    graph = graph_of(relu(x))
    assert qnn.compile(graph)(DATA).tolist() == [0, 2]
    assert kinds(apply(graph, lossy=True)) == ["nn.neg"]


@pytest.mark.parametrize(("stage", "op"), [("optimize", "nn.relu"), ("peephole", "prim.max")])
def test_compilation_applies_a_rule_and_the_cache_sees_it(rule, tmp_path, stage, op):
    qnn.save(graph_of(relu(x)), path := tmp_path / "m.qnn")
    assert qnn.compile(path)(DATA).tolist() == [0, 2]
    rule(op, lambda b, op, x, *rest: neg(x), stage=stage)
    assert qnn.compile(path)(DATA).tolist() == [1, -2]
    assert qnn.interpret(path, DATA).tolist() == [0, 2]


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_each_importer_applies_a_rule_and_inspect_shows_it(rule, capsys, suffix):
    path = min(ROOT.glob(f"tests/cases/{suffix}/*.{suffix}"))
    last = qnn.load(path).nodes[-1].op
    rule(type(last), lambda b, op, *operands: b.decline("too cold"), stage="import")
    main(["inspect", str(path), "--stage", "trace"])
    imported = capsys.readouterr().out.split("# import\n")[1].split("\n# ")[0]
    assert last.name in imported and "<lambda> declined: too cold" in imported


def test_quantization_applies_lossy_rules_before_and_after(rule):
    rule(nn.Gelu, lambda b, op, x: relu(x), exact=False, stage="prepare")
    rule("qnn.dequantize", lambda b, op, x: neg(op(x)), exact=False, stage="quantized")
    graph = graph_of(nn.Gelu()(nn.Dense()(x, qnn.const(np.eye(2), "float32"))))
    profile = qnn.ptq.profile(graph, [DATA], engine="interpreter")
    result = qnn.interpret(qnn.ptq.quantize(graph, profile), DATA)
    # The last ReLU stays in float, so it comes after the negated dequantize.
    np.testing.assert_allclose(result, np.maximum(-DATA, 0), atol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, op, x: None,
        lambda b, op, x: x,
        lambda b, op, x: b.reshape(op(x), (1, 2)),
        lambda b, op, x: qnn.op.quantize(x, qnn.QType("int8", 2.0)),
    ],
)
def test_a_result_of_another_type_is_refused(rule, function):
    rule("qnn.quantize", function)
    with pytest.raises(qnn.GraphError, match=r"<lambda> returned .*; expected int8\[2\]"):
        apply(graph_of(qnn.op.quantize(x, qnn.QType("int8", 0.5))))


def test_the_example_checks_itself():
    code = "from examples.extending.rewrite_rule import main; main()"
    lines = finish(start_python(code)).splitlines()
    assert lines[0].endswith("fold_denses fired") and "agrees" in lines[-1]

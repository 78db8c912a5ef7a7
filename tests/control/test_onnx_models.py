"""Branches and loops that data steers, against ONNX Runtime, on each path that a model can take."""

import functools

import numpy as np
import onnx
import pytest

import qnn
from qnn.transform.specialization import specialize
from tests.support.c_programs import PLATFORMS
from tests.support.onnx.quantized import session
from tests.support.onnx.text import kinds, load, model, normal

YES, NO = np.array(True), np.array(False)


def branch(then, otherwise, result="y", condition="c"):
    """The branches leave their results in p and q."""
    return f"""{result} = If<
        then_branch = a () => (p) {{{then}}}, else_branch = b () => (q) {{{otherwise}}}
    >({condition})"""


def either(body, **constants):
    return model("float[n, 4] x, bool c", body, **constants), [
        [normal(rows, 4), condition] for rows in (3, 1) for condition in (YES, NO)
    ]


def until(step, outputs, results, count='""', start="go", shape="n, 4", **constants):
    """A loop on x that goes on while the sum of its squares is under a limit."""
    body = f"""
        first = ReduceSumSquare<keepdims=0>(x)
        go = Less(first, limit)
        {outputs} = Loop<body = step (int64 i, bool c, float[{shape}] h) => (more, {results}) {{
            {step}
            total = ReduceSumSquare<keepdims=0>(next)
            more = Less(total, limit)
        }}>({count}, {start}, x)
    """
    source = model("float[n, 4] x, float limit", body, outputs, two=2.0, yes=True, **constants)
    return source, [[normal(3, 4), np.array(limit, np.float32)] for limit in (0, 30, 500)]


def over_rows(step, outputs, results, before="", after="", carried="start", **constants):
    """A loop with a step for each row of x."""
    body = f"""
        count = Shape<end=1>(x)
        {before}
        {outputs} = Loop<body = step (int64 i, bool c, h) => (more, {results}) {{
            more = Identity(c)
            {step}
        }}>(count, yes, {carried})
        {after}
    """
    returned = "y" if after else outputs
    source = model("float[n, 4] x, float[m, 4] start", body, returned, yes=True, **constants)
    return source, [[normal(rows, 4), normal(rows, 4, seed=1)] for rows in (3, 1)]


def appending(joining):
    return over_rows(
        "row = SequenceAt(rows, i) item = Mul(row, start) next = SequenceInsert(h, item)",
        *("items", "next", "rows = SplitToSequence<keepdims=0>(x) empty = SequenceEmpty()"),
        *(f"y = ConcatFromSequence<{joining}>(items)", "empty"),
    )


DOUBLE = "next = Mul(h, two)"
MODELS = {
    "layers": either(branch("p = MatMul(x, w)", "q = MatMul(x, v)"), w=(4, 5), v=(4, 5)),
    "passing on": either(branch("p = Identity(x)", "q = Neg(x)", "z") + " y = Add(z, x)"),
    "nested": either(
        "top = ReduceMax<keepdims=0>(x) high = Greater(top, one)"
        + branch(
            """p = If<then_branch = e () => (r) {r = Relu(x)},
                      else_branch = f () => (s) {s = Abs(x)}>(high)""",
            "q = Neg(x)",
        ),
        one=1.0,
    ),
    "ranks that meet again": either(
        branch("p = Unsqueeze(x, zero)", "q = Neg(x)", "z") + " y = Reshape(z, rows)",
        zero=[0],
        rows=[-1, 2],
    ),
    "a sequence": either(
        branch("p = SequenceConstruct(x, x)", "m = Neg(x) q = SequenceConstruct(m, x)", "z")
        + " y = ConcatFromSequence<axis=1>(z)"
    ),
    "a carry whose size has two names": over_rows(
        "next = Add(h, x) seen = Tanh(next)", "y, all", "next, seen"
    ),
    "a list that is stacked": appending("axis=1, new_axis=1"),
    "a list that is joined": appending("axis=-1"),
    "no bound": until(DOUBLE, "y", "next"),
    "a bound": until(DOUBLE, "y", "next", "most", most=2),
    "a branch in a loop": until(
        "early = Less(i, one)" + branch("p = Neg(h)", "q = Mul(h, two)", "next", "early"),
        *("y", "next"),
        one=1,
    ),
    "a count that is an input": (
        model(
            "float[4] x, int64 count",
            """y = Loop<body = step (int64 i, bool c, float[4] h) => (c, next) {
                   number = Cast<to=1>(i)
                   next = Add(h, number)
               }>(count, "", x)""",
        ),
        [[normal(4), np.array(count)] for count in (-1, 0, 1, 5)],
    ),
    "branches of different sizes": either(
        branch("p = Concat<axis=0>(x, x)", "q = Neg(x)", "z") + " y = MatMul(z, w)", w=(4, 5)
    ),
    "a size that only one branch gets right": (
        either(
            branch("p = Neg(x)", "q = MatMul(x, w)", "z") + " y = Concat<axis=0>(z, x)", w=(4, 5)
        )[0],
        [[normal(3, 4), YES]],
    ),
    "only the size of a branch's result": either(
        branch("p = Concat<axis=0>(x, x)", "q = Neg(x)", "z") + " y = Shape(z)"
    ),
    "stacks": until(DOUBLE + " seen = Tanh(next)", "y, all", "next, seen", start="yes"),
    "stacks to a bound": until(
        DOUBLE + " seen = Tanh(next)", "y, all", "next, seen", "most", "yes", most=2
    ),
    "slices at the step's number": over_rows(
        "from = Unsqueeze(i, zero) to = Add(from, one) row = Slice(x, from, to) next = Add(h, row)",
        *("y, all", "next, row"),
        zero=[0],
        one=[1],
    ),
    "a carry that grows": until(
        "m = Neg(x) next = Concat<axis=0>(h, m)", "y", "next", shape="k, 4"
    ),
}


def by_interpreter(graph, folder):
    return functools.partial(qnn.interpret, graph)


def by_native_code(graph, folder):
    return qnn.compile(graph, threads=1)


def by_archive(graph, folder):
    qnn.save(graph, folder / "model.qnn")
    return by_interpreter(qnn.load(folder / "model.qnn"), folder)


def by_export(graph, folder):
    qnn.save(graph, folder / "model.onnx")
    return by_onnx_runtime(onnx.load(folder / "model.onnx"))


def by_onnx_runtime(source):
    names, oracle = [each.name for each in source.graph.input], session(source)
    return lambda *inputs: tuple(oracle.run(None, dict(zip(names, inputs, strict=True))))


def assert_same(run, source, calls, atol=2e-5):
    oracle = by_onnx_runtime(source)
    for call in calls:
        got = run(*call)
        for ours, theirs in zip(got if type(got) is tuple else [got], oracle(*call), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=atol, strict=True)


@pytest.mark.parametrize("path", [by_interpreter, by_native_code, by_archive, by_export])
@pytest.mark.parametrize("name", MODELS)
def test_agrees(name, path, tmp_path):
    source, calls = MODELS[name]
    assert_same(path(load(source), tmp_path), source, calls)


@pytest.mark.parametrize("path", [by_interpreter, by_native_code])
@pytest.mark.parametrize("shapes", [None, {"x": (3, 4)}])
@pytest.mark.parametrize(
    "then", ["r = Reshape(x, shape) p = ReduceSum(r)", "r = Gather(x, five) p = ReduceSum(r)"]
)
def test_an_ill_formed_branch_is_an_error_only_when_taken(then, shapes, path, tmp_path):
    source, calls = either(branch(then, "q = ReduceMax(x)"), shape=[5, 4], five=[5])
    run = path(load(source, shapes=shapes), tmp_path)
    assert_same(run, source, [calls[1]])
    with pytest.raises(qnn.InputError, match="branch that was taken|out of range"):
        run(*calls[0])
    assert_same(run, source, [calls[1]])


@pytest.mark.parametrize("path", [by_interpreter, by_native_code])
def test_a_loop_that_does_not_start_cannot_fail(path, tmp_path):
    body = """y = Loop<body = step (int64 i, bool c, float h) => (more, next) {
        more = Not(c)
        entry = Gather(x, at)
        next = Add(h, entry)
    }>("", go, zero)"""
    source = model("float[3] x, int64 at, bool go", body, zero=0.0)
    calls = [[normal(3), np.array(9), NO], [normal(3), np.array(2), YES]]
    assert_same(path(load(source), tmp_path), source, calls)


@pytest.mark.parametrize("path", [by_interpreter, by_native_code])
def test_an_error_ends_a_loop_that_would_go_on(path, tmp_path):
    body = """y = Loop<body = step (int64 i, bool c, float h) => (more, next) {
        next = Gather(x, i)
        more = Equal(next, next)
    }>("", yes, zero)"""
    with pytest.raises(qnn.InputError, match="out of range"):
        path(load(model("float[3] x", body, zero=0.0, yes=True)), tmp_path)(normal(3))


def test_a_stack_is_empty_after_no_steps():
    source, calls = until(DOUBLE + " seen = Tanh(next)", "y, all", "next, seen")
    assert qnn.interpret(load(source), *calls[0])[1].shape == (0, 3, 4)


def test_pinning_sizes_settles_a_condition_on_them():
    body = "rows = Shape<end=1>(x) many = Greater(rows, two)"
    body += branch("p = Concat<axis=0>(x, x)", "q = Neg(x)", condition="many")
    source = model("float[n, 4] x", body, two=2)
    graph = load(source)
    assert_same(by_interpreter(graph, None), source, [[normal(2, 4)], [normal(3, 4)]])
    pinned = specialize(graph, {"n": 3})
    assert "prim.if" in kinds(graph) and "prim.if" not in kinds(pinned)
    assert pinned.outputs[0].shape == (6, 4)


def test_silero_vad_at_both_rates(corpus):
    path = corpus / "published" / "silero_vad.onnx"
    run, oracle = qnn.compile(path, threads=1), by_onnx_runtime(onnx.load(path))
    for rate, length in ((16000, 576), (8000, 288)):
        ours = theirs = np.zeros((2, 1, 128), np.float32)
        for step in range(5):
            x = normal(1, length, seed=step) / 10 + np.sin(np.arange(length, dtype="f") / 9) / 3
            (got, ours), (wanted, theirs) = (
                run(x, ours, np.array(rate)),
                oracle(x, theirs, np.array(rate)),
            )
            np.testing.assert_allclose(got, wanted, atol=1e-5)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["nested", "a branch in a loop", "branches of different sizes", "stacks to a bound"]
)
def test_as_a_c_program(name, tmp_path):
    (source, calls), platform = MODELS[name], PLATFORMS["host"]
    if platform.missing():
        pytest.skip(platform.missing())
    program = platform.link(qnn.build(load(source), tmp_path, bounds={"n": 4}))
    oracle = by_onnx_runtime(source)

    def run(*inputs):
        return tuple(platform.outputs(program, inputs, oracle(*inputs), [len(inputs[0])]))

    assert_same(run, source, calls)

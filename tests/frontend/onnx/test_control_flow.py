import pytest

import qnn
from tests.support.onnx.text import assert_agrees, kinds, load, model, normal

SQUEEZE_IF_ONE = """
    size = Shape<start=1>(x)
    is_one = Equal(size, one)
    y = If<
        then_branch = a () => (squeezed) { squeezed = Squeeze(x, one) },
        else_branch = b () => (same) { same = Identity(x) }
    >(is_one)
"""


def test_a_known_condition_leaves_one_branch():
    source = model("float[n, 1] x", SQUEEZE_IF_ONE, one=[1])
    assert "prim.if" not in kinds(assert_agrees(source, [(3, 1)], compiled=False))


@pytest.mark.parametrize("body", [SQUEEZE_IF_ONE, "y = Squeeze(x)"])
def test_a_size_that_would_change_an_output_s_rank_must_be_pinned(body):
    source = model("float[3, m] x", body, one=[1])
    graph = assert_agrees(source, [(3, 2)])
    with pytest.raises(qnn.InputError, match="shapes="):
        qnn.compile(graph)(normal(3, 1))
    assert_agrees(source, [(3, 1)], shapes={"x": (3, 1)}, compiled=False)


def loop(condition, outputs):
    results = "more, next, a" if "," in outputs else "more, next"
    return model(
        "float[t, 3] x, float[3] start",
        f"""
        steps = Shape<end=1>(x)
        {outputs} = Loop<body = step (int64 i, bool c, float[3] h) => ({results}) {{
            row = Gather(x, i)
            scale = Sigmoid(start)
            a = Mul(row, scale)
            next = Add(a, h)
            following = Add(i, one)
            more = {condition}
        }}>(steps, yes, start)
        """,
        outputs,
        one=1,
        three=3,
        yes=True,
    )


@pytest.mark.parametrize("condition", ["Identity(c)", "Less(following, steps)"])
def test_a_loop_over_an_open_length_is_one_scan(condition):
    graph = assert_agrees(loop(condition, "y, all"), [(5, 3), (3,)], [(2, 3), (3,)])
    assert kinds(graph).count("prim.scan") == 1
    assert "nn.sigmoid" in kinds(graph), "what does not change is computed outside"


def test_a_loop_that_its_counters_end_has_known_shapes():
    source = loop("Less(following, three)", "y, all")
    graph = assert_agrees(source, [(5, 3), (3,)], shapes={"x": (5, 3)})
    assert kinds(graph).count("prim.scan") == 1
    assert graph.outputs[1].shape == (3, 3)


def test_a_loop_that_builds_a_sequence_is_unrolled():
    body = """
        rows = SplitToSequence<keepdims=0>(x)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        list = Loop<body = step (int64 i, bool c, old) => (more, new) {
            row = SequenceAt(rows, i)
            size = Abs(row)
            new = SequenceInsert(old, size, zero)
            more = Identity(c)
        }>(count, "", empty)
        y = ConcatFromSequence<axis=-1, new_axis=1>(list)
    """
    assert_agrees(model("float[3, n] x", body, zero=0), [(3, 2)], compiled=False)


def test_a_loop_without_end_is_refused():
    body = 'y = Loop<body = step (int64 i, bool c, float[1] h) => (c, h) {}>("", yes, x)'
    with pytest.raises(qnn.ModelError, match="never ends"):
        load(model("float[1] x", body, yes=True))


def test_scan_along_any_axis_in_either_direction():
    body = """
        y, all = Scan<
            num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1],
            body = step (float[2] h, float[2] row) => (next, seen) {
                next = Sub(row, h)
                seen = Tanh(next)
            }
        >(start, x)
    """
    assert_agrees(model("float[2, t] x", body, "y, all", start=(2,)), [(2, 5)])


def test_local_functions_are_inlined():
    function = """
        <domain: "local", opset_import: ["": 20]>
        Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    """
    body = "a = local.Leak<slope=0.5>(x) y = local.Leak<slope=0.25>(a)"
    assert_agrees(model("float[n] x", body, functions=function), [(9,)], compiled=False)

import pytest

import qnn
from tests.support.onnx.text import kinds, load, model, normal

BODY = """
    [stem] c = Conv(x, k)
    [norm] n = BatchNormalization(c, one, one, one, one)
    [flat] f = Flatten(n)
    [product] m = MatMul(f, w)
    [offset] a = Add(m, b)
    [head] y = Gemm(a, v)
"""


@pytest.mark.parametrize("shapes", [None, {"x": (4, 2, 3, 3)}])
@pytest.mark.parametrize(
    ("kept", "layer"),
    [("stem", "n"), ("norm", "n"), ("product", "a"), ("m", "a"), ("offset", "a"), ("head", "y")],
)
def test_keep_float_takes_the_files_own_names(kept, layer, shapes):
    constants = {"k": (2, 2, 1, 1), "one": [1.0, 1.0], "w": (18, 5), "b": (5,), "v": (5, 3)}
    graph = load(model("float[1, 2, 3, 3] x", BODY, **constants), shapes=shapes)
    profile = qnn.ptq.profile(graph, [normal(4, 2, 3, 3)], engine="interpreter")
    quantized = qnn.ptq.quantize(graph, profile, keep_float=[kept])
    assert [n.name for n in quantized.nodes if n.op.name in ("nn.dense", "nn.conv2d")] == [layer]


@pytest.mark.parametrize("kept", ["memory", "y"])
def test_a_name_covers_every_layer_that_its_node_became(kept):
    body = '[memory] y = GRU<hidden_size = 2, direction = "bidirectional">(x, w, r)'
    graph = load(model("float[3, 1, 4] x", body, w=(2, 6, 4), r=(2, 6, 2)))
    profile = qnn.ptq.profile(graph, [normal(3, 1, 4)], engine="interpreter")
    assert kinds(qnn.ptq.quantize(graph, profile, keep_float=[kept])).count("nn.gru") == 2

import onnx
import pytest

from tests.support.onnx.text import assert_agrees, kinds


@pytest.mark.parametrize(
    ("name", "shape"),
    [("micro_kws", None), ("mnist", (1, 1, 28, 28)), ("ultraface", (1, 3, 240, 320))],
)
def test_real_models_agree_with_onnx_runtime(corpus, name, shape):
    source = onnx.load(corpus / f"models/{name}_float.onnx")
    shape = shape or tuple(
        d.dim_value or 2 for d in source.graph.input[0].type.tensor_type.shape.dim
    )
    assert kinds(assert_agrees(source, [shape])).count("prim.transpose") <= 1

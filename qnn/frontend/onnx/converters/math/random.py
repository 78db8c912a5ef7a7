"""Random numbers. They have the distribution that ONNX asks for, and not ONNX Runtime's values."""

import numpy as np

from qnn.dtypes import FLOAT32, INT32, INT64, DType
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.file.constants import element_type
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, const
from qnn.op import nn


def _draw(call: OnnxNode, op: nn.Random) -> Value:
    steps = [step for step in call.scope.iterations if step is not None]
    if len(steps) < len(call.scope.iterations):
        raise UnsupportedError("random numbers within a Scan are not supported")
    seed = const(np.float32(call.number("seed", 0.0)).view(INT32), INT64)
    return op(call.scope.source.generator.key(seed, *(b.reshape(step, ()) for step in steps)))


def _dtype(call: OnnxNode, default: DType) -> DType:
    return element_type(code) if (code := call.integer("dtype", 0)) else default


@converter("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", folds=False)
def random_numbers(call: OnnxNode) -> Value:
    like = call.laid(0) if call.op_type.endswith("Like") else None
    shape = like.shape if like else call.integers("shape")
    dtype = _dtype(call, like.stored.dtype if like else FLOAT32)
    if dtype.kind != "f":
        raise ModelError(f"the result is {dtype}; expected floats")
    if "Normal" in call.op_type:
        start, span = call.number("mean", 0.0), call.number("scale", 1.0)
        x = _draw(call, nn.Random(shape, "normal"))
    else:
        start, x = call.number("low", 0.0), _draw(call, nn.Random(shape))
        span = call.number("high", 1.0) - start
    x = b.cast(x, dtype)
    return (
        x
        if (start, span) == (0, 1)
        else nn.Add()(nn.Mul()(x, const(span, dtype)), const(start, dtype))
    )


@converter("Bernoulli", folds=False)
def bernoulli(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    draws = b.cast(_draw(call, nn.Random(x.stored.shape)), x.stored.dtype)
    return x.like(b.cast(b.lt(draws, x.stored), _dtype(call, x.stored.dtype)))


@converter("Multinomial", folds=False)
def multinomial(call: OnnxNode) -> Value:
    """A draw is the number of classes whose running share of the probability it has passed."""
    x, count = call.value(0), call.integer("sample_size", 1)
    if x.rank != 2:
        raise ModelError(f"the logits have the shape {x.shape}; expected (batch, classes)")
    batch, classes = x.shape
    totals = nn.Cumulative(1)(nn.Softmax(1)(b.cast(x, FLOAT32)))
    totals = b.reshape(totals, (batch, 1, classes))
    draws = _draw(call, nn.Random((batch, count, 1))) * b.slice(totals, 2, classes - 1, 1)
    passed = b.reduce("sum", b.cast(b.le(totals, draws), INT32), [2])
    return b.cast(b.reshape(passed, (batch, count)), _dtype(call, INT32))

"""The fused float operators that ONNX Runtime's optimizers write, other than attention."""

import functools
from collections.abc import Callable

from qnn.dtypes import INT32, INT64
from qnn.errors import ModelError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.layers import linear
from qnn.frontend.onnx.converters.math.activation import gated
from qnn.frontend.onnx.converters.math.arithmetic import elementwise
from qnn.frontend.onnx.layout import Permuted, b
from qnn.frontend.onnx.registry import converter
from qnn.ir import Op, Value
from qnn.op import nn
from qnn.op.nn.layers.recurrent import activation_op

_ACTIVATIONS = {
    "Clip": "clip",
    "HardSigmoid": "hard_sigmoid",
    "LeakyRelu": "leaky_relu",
    **{name: name.lower() for name in ("Elu", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
}
_PARAMETER_COUNTS = {"Clip": 2, "HardSigmoid": 2, "LeakyRelu": 1, "Elu": 1}


@converter("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(call: OnnxNode) -> Permuted:
    x = elementwise(nn.Add(), call.laid(0), call.laid(1)) if call.has(1) else call.laid(0)
    return x.like(nn.Gelu(approximate=call.op_type == "FastGelu")(x.stored))


@converter("com.microsoft.QuickGelu")
def quick_gelu(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(gated(x.stored, call.number("alpha", 1.702)))


@converter("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_norm(call: OnnxNode) -> list[Value | None]:
    center = call.op_type == "SkipLayerNormalization"
    bias = 4 if center else 3
    x = nn.Add()(call.value(0), call.value(bias)) if call.has(bias) else call.value(0)
    total = nn.Add()(x, call.value(1))
    affine = [call.value(at) for at in range(2, bias) if at == 2 or call.has(at)]
    norm = nn.LayerNorm(epsilon=call.number("epsilon", 1e-12), center=center)
    return [norm(total, *affine), None, None, total]


@converter("com.microsoft.EmbedLayerNormalization", ignores=("mask_index_type",))
def embed(call: OnnxNode) -> list[Value]:
    return embedded(call, call.optional(8), lambda _, floats: floats)


def embedded(
    call: OnnxNode, positions: Value | None, real: Callable[[int, Value], Value]
) -> list[Value]:
    """`real` turns entries of the input at an index into floats."""
    tokens = call.value(0)
    if tokens.rank != 2:
        raise ModelError(f"the token ids have the shape {tokens.shape}; expected (batch, length)")
    lookups = {2: tokens, 3: positions or b.iota(tokens.shape[1], INT64)}
    if call.has(1):
        lookups[4] = call.value(1)
    total = functools.reduce(
        nn.Add(), [real(at, b.gather(call.value(at), i, 0)) for at, i in lookups.items()]
    )
    result = nn.LayerNorm(epsilon=call.number("epsilon", 1e-12))(
        total, *(real(at, call.value(at)) for at in (5, 6))
    )
    mask = call.optional(7) or b.broadcast(b.const(0, INT32), tokens.shape)
    lengths = b.reduce("sum", b.cast(b.eq(mask, 1), INT32), [1])
    return [result, b.reshape(lengths, tokens.shape[:1]), total]


def _matrices(call: OnnxNode, index: int, name: str) -> Permuted:
    x = call.laid(index)
    axes = list(range(x.rank))
    if call.flag(f"transBatch{name}") and x.rank > 2:
        axes = [*axes[1:-1], 0, axes[-1]]
    if call.flag(f"trans{name}"):
        axes[-2:] = reversed(axes[-2:])
    return x.transposed(axes)


@converter("com.microsoft.FusedMatMul")
def matmul(call: OnnxNode) -> Value:
    product = linear.matrix_product(_matrices(call, 0, "A"), _matrices(call, 1, "B"))
    return linear.scaled(product, call.number("alpha", 1.0))


def _activation(call: OnnxNode, parameters: tuple[float, ...]) -> Op:
    name = call.choice("activation", *_ACTIVATIONS)
    return activation_op((_ACTIVATIONS[name], *parameters[: _PARAMETER_COUNTS.get(name, 0)]))


@converter("com.microsoft.FusedConv")
def conv(call: OnnxNode) -> Permuted:
    x = linear.conv(call)
    x = elementwise(nn.Add(), x, call.laid(3)) if call.has(3) else x
    parameters = call.numbers("activation_params", ())
    return elementwise(_activation(call, parameters), x) if call.text("activation", "") else x


@converter("com.microsoft.FusedGemm")
def gemm(call: OnnxNode) -> Value:
    names = [name for name in ("activation_alpha", "activation_beta") if name in call.attributes]
    product, parameters = linear.gemm(call), tuple(map(call.number, names))
    return _activation(call, parameters)(product) if call.text("activation", "") else product

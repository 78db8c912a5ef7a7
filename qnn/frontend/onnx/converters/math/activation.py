"""Activations and other functions of one tensor."""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import FLOAT32
from qnn.errors import UnsupportedError
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.math.arithmetic import arithmetic, elementwise, in_float32
from qnn.frontend.onnx.layout import Permuted, b, reshaped, spread
from qnn.frontend.onnx.registry import converter
from qnn.ir import Op, Value, const
from qnn.op import nn
from qnn.op.nn.base import Transcendental

_UNARY: dict[str, Callable[[OnnxNode], Op]] = {
    "Atan": lambda call: nn.Atan(),
    "Ceil": lambda call: nn.Round("ceil"),
    "Cos": lambda call: nn.Cos(),
    "Elu": lambda call: nn.Elu(call.number("alpha", 1.0)),
    "Erf": lambda call: nn.Erf(),
    "Exp": lambda call: nn.Exp(),
    "Expm1": lambda call: nn.Expm1(),
    "Floor": lambda call: nn.Round("floor"),
    "Gelu": lambda call: nn.Gelu(call.choice("approximate", "none", "tanh") == "tanh"),
    "HardSigmoid": lambda call: nn.HardSigmoid(call.number("alpha", 0.2), call.number("beta", 0.5)),
    "HardSwish": lambda call: nn.HardSwish(),
    "LeakyRelu": lambda call: nn.LeakyRelu(call.number("alpha", 0.01)),
    "Log": lambda call: nn.Log(),
    "Log1p": lambda call: nn.Log1p(),
    "Mish": lambda call: nn.Mish(),
    "Reciprocal": lambda call: nn.Reciprocal(),
    "Round": lambda call: nn.Round("even"),
    "Selu": lambda call: nn.Elu(call.number("alpha", 1.6732632), call.number("gamma", 1.050701)),
    "Sigmoid": lambda call: nn.Sigmoid(),
    "Sin": lambda call: nn.Sin(),
    "Softplus": lambda call: nn.Softplus(),
    "Softsign": lambda call: nn.Softsign(),
    "Sqrt": lambda call: nn.Sqrt(),
    "Tanh": lambda call: nn.Tanh(),
}


@converter(*_UNARY, ignores=("consumed_inputs",))
def unary(call: OnnxNode) -> Permuted:
    op = _UNARY[call.op_type](call)
    return elementwise(in_float32(op) if isinstance(op, Transcendental) else op, call.laid(0))


@converter("Relu", ignores=("consumed_inputs",))
def relu(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(nn.Relu()(x.stored) if x.stored.dtype.kind == "f" else b.max(x.stored, 0))


@converter("PRelu", ignores=("consumed_inputs",))
def prelu(call: OnnxNode) -> Permuted:
    x, slope = call.laid(0), call.laid(1)
    if call.opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = slope.reshaped((*slope.shape, *[1] * (x.rank - 2)))
    data, factor = x.stored, spread(slope, x.order)
    if data.dtype.kind == "f":
        return x.like(nn.PRelu()(data, factor))
    return x.like(b.select(b.lt(data, 0), data * factor, data))


@converter("Shrink")
def shrink(call: OnnxNode) -> Permuted:
    """ONNX Runtime shrinks integers as float32, where the standard would truncate the bounds."""
    x, bound, bias = call.laid(0), call.number("lambd", 0.5), call.number("bias", 0.0)
    real = x.stored if x.stored.dtype.kind == "f" else b.cast(x.stored, FLOAT32)
    above = b.select(b.gt(real, bound), real - bias, 0.0)
    return x.like(b.cast(b.select(b.lt(real, -bound), real + bias, above), x.stored.dtype))


@converter("Clip", ignores=("consumed_inputs",))
def clip(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    bounds = {at: reshaped(call.value(at), ()) for at in (1, 2) if call.has(at)}
    if (dtype := x.stored.dtype).kind == "f":
        # A bound that is left out is the greatest finite number, so infinities do not pass.
        most = float(np.finfo(dtype).max)
        defaults = {1: call.number("min", -most), 2: call.number("max", most)}
        if all(bound.data is not None for bound in bounds.values()):
            return x.like(nn.Clip(*(call.scalar(at, defaults[at]) for at in (1, 2)))(x.stored))
        bounds = {at: bounds.get(at) or const(defaults[at], dtype) for at in (1, 2)}
    result = x.stored
    for at, bound in bounds.items():
        result = arithmetic("Max" if at == 1 else "Min", result, bound)
    return x.like(result)


@converter("Swish")
def swish(call: OnnxNode) -> Permuted:
    x = call.laid(0)
    return x.like(gated(x.stored, call.number("alpha", 1.0)))


def gated(x: Value, alpha: float) -> Value:
    """x * sigmoid(alpha * x)."""
    if alpha == 1:
        return nn.Silu()(x)
    return nn.Mul()(x, nn.Sigmoid()(nn.Mul()(x, const(alpha, x.dtype))))


@converter("Identity")
def identity(call: OnnxNode) -> Permuted:
    return call.laid(0)


@converter("Dropout", ignores=("ratio", "seed", "is_test", "consumed_inputs"))
def dropout(call: OnnxNode) -> tuple[Permuted, Permuted]:
    x = call.laid(0)
    if call.scalar(2, 0) and call.scalar(1, 0.5):
        raise UnsupportedError("training mode is not supported")
    call.optional(1)
    return x, x.like(b.broadcast(const(True), x.stored.shape))

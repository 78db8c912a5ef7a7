"""Float graphs. Every op is continuous, so that rounding errors stay small."""

import math

import numpy as np

from tests.fuzz.graphs.draft import need
from tests.fuzz.graphs.moves import concat, convolution, matrix, move, some_axis, window

UNARY = "Relu Sigmoid Tanh Abs Neg Erf Softplus HardSwish HardSigmoid LeakyRelu Elu Softsign Mish"
REDUCTIONS = "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSumExp"


def unary(g, x):
    return g("Clip", x, -0.5, 1.0) if g.chance(0.1) else g(g.pick(*UNARY.split()), x)


def binary(g, x):
    y = g.partner(x) if g.chance(0.6) else g.normal(*g.broadcast_shape(x))
    if g.chance(0.15):
        return g("Div", x, g("Add", g("Abs", y), 1.0))
    return g(g.pick("Add", "Sub", "Mul", "Min", "Max"), *g.pick((x, y), (y, x)))


def conv(g, x):
    shape, attributes = convolution(g, x)
    weights = g.normal(*shape) / math.sqrt(math.prod(shape[1:]))
    return g("Conv", x, weights, *[g.normal(shape[0])] * g.chance(0.7), **attributes)


def conv_transpose(g, x):
    attributes = window(g, x)
    weights = g.normal(x.fixed(1), g.between(1, 5), *attributes["kernel_shape"])
    return g("ConvTranspose", x, weights / math.sqrt(x.shape[1]), **attributes)


def dense(g, x):
    depth, width = matrix(g, x)
    weights = g.normal(depth, width) / math.sqrt(depth)
    if x.rank == 2:
        return g("Gemm", x, weights.T, g.normal(width), transB=1, alpha=g.pick(1.0, 0.5))
    return g("MatMul", x, weights)


def gram(g, x):
    need(x.rank > 1)
    axes = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return g("MatMul", g("Tanh", x), g("Transpose", g.partner(x), perm=axes))


def pool(g, x):
    if g.chance(0.3):
        return g(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    return g("AveragePool", x, count_include_pad=g.between(0, 1), **window(g, x))


def reduce(g, x):
    axes = g.rng.permutation(x.rank)[: g.between(1, 2)]
    return g(g.pick(*REDUCTIONS.split()), x, axes, keepdims=g.between(0, 1))


def softmax(g, x):
    return g(g.pick("Softmax", "LogSoftmax"), x, axis=some_axis(g, x))


def normalize(g, x):
    kind = g.pick("Layer", "Instance", "Batch")
    count = x.fixed(-1 if kind == "Layer" else 1)
    operands = [g.normal(count), g.normal(count)]
    if kind == "Batch":
        operands += [g.normal(count), np.abs(g.normal(count)) + 0.5]
    return g(f"{kind}Normalization", x, *operands, epsilon=0.1)


def interpolate(g, x):
    need(x.rank == 4)
    scales = np.float32([1, 1, g.pick(0.5, 1.5, 2), g.pick(1, 2)])
    coordinates = g.pick("half_pixel", "asymmetric", "align_corners")
    mode = g.pick("linear", "cubic")
    return g("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=coordinates)


STEPS = (unary, unary, binary, binary, conv, conv, conv_transpose, dense, gram, pool, reduce)
STEPS += (softmax, normalize, interpolate, concat, *[move] * 6)


class Floats:
    def __init__(self, g):
        self.g = g
        g.tensors += g.add_inputs(g.normal)

    def step(self, x):
        y = self.g.run(self.g.pick(*STEPS)(self.g, x))
        need(max(np.abs(value).max() for value in y.values) < 30)
        return y

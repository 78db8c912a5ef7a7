"""QDQ and QOperator graphs, within what docs/onnx-quantized.md promises to be exact."""

import math

import attrs
import numpy as np

from tests.fuzz.graphs.draft import Tensor, need
from tests.fuzz.graphs.moves import concat, convolution, matrix, move, some_axis, window


class Quantized:
    """Scales are powers of two, on which ties are common and float sums exact; or any numbers."""

    def __init__(self, g):
        self.g, self.dtype, self.dyadic = g, g.pick(np.uint8, np.int8), g.chance(0.5)

    def scale(self, near):
        near = np.maximum(near, 2.0**-12)
        if self.dyadic:
            return np.float32(2.0 ** np.ceil(np.log2(near)))
        return np.float32(near * self.g.rng.uniform(0.8, 1.6))

    def parameters(self, reals):
        """A scale and a zero point that about cover these arrays."""
        low, high = min(0, *(x.min() for x in reals)), max(0, *(x.max() for x in reals))
        scale = self.scale((high - low) / 255)
        return scale, self.dtype(np.clip(round(-low / scale), 0, 255) + np.iinfo(self.dtype).min)

    def weights(self, shape, axis):
        """Integers, their scales and their zero points, by tensor or along `axis`."""
        g = self.g
        each = (shape[axis],) * g.chance(0.5)
        depth = math.prod(shape) / shape[axis]
        scale = self.scale(g.rng.uniform(0.5, 1.5, each) / 64 / math.sqrt(depth))
        if self.dtype is np.uint8 and g.chance(0.3):
            return g.whole(np.uint8, *shape), scale, np.full(each, g.between(120, 135), np.uint8)
        return g.whole(np.int8, *shape, most=g.pick(63, 127)), scale, np.zeros(each, np.int8)

    def bias(self, count):
        return self.g.whole(np.int32, count, most=3000)

    def pooling(self, x):
        return {"count_include_pad": self.g.between(0, 1), **window(self.g, x)}


class Qdq(Quantized):
    def __init__(self, g):
        super().__init__(g)
        g.tensors += [self.pair(x) for x in g.add_inputs(g.normal)]

    def pair(self, x, like=None):
        parameters = like or self.parameters(x.values)
        return self.g.run(self.g.pair(x, *parameters), parameters)

    def step(self, x):
        g = self.g
        if g.chance(0.25):
            y = g.run(move(g, x))
            return self.pair(y, x.parameters) if g.chance(0.5) else y
        layers = (self.conv, self.conv, self.dense, self.softmax)
        others = (*[self.binary] * 3, self.pool, self.pool, self.unary, lambda x: concat(g, x))
        step = g.pick(*layers, *others)
        # A layer that ONNX Runtime leaves in float sums in its own order.
        loose = step not in layers or (self.dyadic and step != self.softmax)
        need(loose or (self.dtype is np.uint8 and x.parameters))
        y = g.run(step(x))
        while loose and y.rank and g.chance(0.4):
            y = g.run(self.clip(y) if g.chance(0.25) else move(g, y))
        return self.pair(y)

    def clip(self, x):
        return self.g("Relu", x) if self.g.chance(0.5) else self.g("Clip", x, 0.0, 6.0)

    def layer(self, x, shape, axis):
        """Dequantized weights, and a bias if the scale of x is at hand."""
        g, (data, scale, zero) = self.g, self.weights(shape, axis)
        operands = [g("DequantizeLinear", data, scale, zero, axis=axis)]
        if x.parameters and g.chance(0.7):
            bias, steps = self.bias(shape[axis]), scale * x.parameters[0]
            dequantized = g.chance(0.7)
            operands.append(
                g("DequantizeLinear", bias, steps, axis=0)
                if dequantized
                else np.float32(bias * steps)
            )
        return operands

    def conv(self, x):
        shape, attributes = convolution(self.g, x)
        return self.g("Conv", x, *self.layer(x, shape, 0), **attributes)

    def dense(self, x):
        shape = matrix(self.g, x)
        if x.rank == 2:
            return self.g("Gemm", x, *self.layer(x, shape[::-1], 0), transB=1)
        # ONNX Runtime rounds float data to 8 bits for a MatMul with dequantized weights.
        need(x.parameters and self.dtype is np.uint8)
        return self.g("MatMul", x, *self.layer(attrs.evolve(x, parameters=()), shape, 1))

    def softmax(self, x):
        return self.g("Softmax", x, axis=some_axis(self.g, x))

    def binary(self, x):
        g, y = self.g, self.g.partner(x)
        if y is x and g.chance(0.8):
            y = self.pair(g.run(g(g.pick("Tanh", "Abs"), x)))
        while g.chance(0.4):
            x, y = self.moved_alike(x, y)
        if g.chance(0.2):
            data = g.whole(self.dtype, *g.broadcast_shape(x))
            y = g("DequantizeLinear", data, self.scale(0.01), g.whole(self.dtype))
        return g(g.pick("Add", "Add", "Add", "Mul", "Sub"), x, y)

    def moved_alike(self, x, y):
        g, state = self.g, self.g.rng.bit_generator.state
        need(x.rank > 0)
        x = g.run(move(g, x))
        g.rng.bit_generator.state = state
        return x, g.run(move(g, y))

    def pool(self, x):
        need(self.dyadic or (self.dtype is np.uint8 and x.parameters))
        if self.g.chance(0.3):
            return self.g("GlobalAveragePool", x)
        return self.g("AveragePool", x, **self.pooling(x))

    def unary(self, x):
        return self.g(self.g.pick("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Abs", "Neg"), x)


class QOperator(Quantized):
    def __init__(self, g):
        super().__init__(g)
        for x in g.add_inputs(lambda *shape: g.whole(self.dtype, *shape)):
            g.tensors.append(Tensor(x.name, x.values, self.output(0.02)))

    def output(self, scale):
        middle = np.iinfo(self.dtype).min + 128
        return self.scale(scale), self.dtype(middle + self.g.between(-40, 40))

    def step(self, x):
        g = self.g
        if g.chance(0.35):
            return g.run(move(g, x), x.parameters)
        steps = (self.conv, self.conv, self.dense, self.binary, self.binary, self.pool, self.unary)
        out = self.output(x.parameters[0] * g.pick(0.5, 1, 1.5))
        return g.run(g.pick(*steps, self.concat)(x, out), out)

    def conv(self, x, out):
        shape, attributes = convolution(self.g, x)
        operands = *self.weights(shape, 0), *out, *[self.bias(shape[0])] * self.g.chance(0.7)
        return self.g("QLinearConv", x, *x.parameters, *operands, **attributes)

    def dense(self, x, out):
        shape = matrix(self.g, x)
        operands = x, *x.parameters, *self.weights(shape, 1)
        if x.rank == 2:
            return self.g("com.microsoft.QGemm", *operands, self.bias(shape[1]), *out)
        return self.g("QLinearMatMul", *operands, *out)

    def binary(self, x, out):
        g, y = self.g, self.g.partner(x)
        other = y, *y.parameters
        if g.chance(0.3):
            other = g.whole(self.dtype, *g.broadcast_shape(x)), *self.output(0.01)
        return g(f"com.microsoft.QLinear{g.pick('Add', 'Mul')}", x, *x.parameters, *other, *out)

    def pool(self, x, out):
        need(x.rank > 2)
        kind, attributes = self.g.pick(("Global", {}), ("", self.pooling(x)))
        return self.g(
            f"com.microsoft.QLinear{kind}AveragePool", x, *x.parameters, *out, **attributes
        )

    def unary(self, x, out):
        rows = {"opset": 13, "axis": some_axis(self.g, x)}
        kind, attributes = self.g.pick(("Sigmoid", {}), ("LeakyRelu", {}), ("Softmax", rows))
        return self.g(f"com.microsoft.QLinear{kind}", x, *x.parameters, *out, **attributes)

    def concat(self, x, out):
        y = self.g.partner(x)
        operands = *out, x, *x.parameters, y, *y.parameters
        return self.g("com.microsoft.QLinearConcat", *operands, axis=some_axis(self.g, x))

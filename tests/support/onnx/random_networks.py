"""Small float ONNX networks, put together at random from the layers that quantizers know."""

import numpy as np

from tests.support.onnx.quantized import Net


class _Layers:
    """Each public method takes a tensor's name and shape, and returns those of its result."""

    def __init__(self, net, rng):
        self.net, self.rng = net, rng

    def _weights(self, *shape, fan=1):
        return (self.rng.standard_normal(shape) / np.sqrt(fan)).astype(np.float32)

    def _pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _conv(self, x, shape, filters, groups=1, stride=1):
        size, dilation, axes = self._pick(1, 3), self._pick(1, 1, 2), len(shape) - 2
        depth = shape[1] // groups
        weights = self._weights(filters, depth, *[size] * axes, fan=depth * size**axes)
        y = self.net(
            "Conv",
            x,
            weights,
            *self._pick([], [self._weights(filters)], [self._weights(filters)]),
            group=groups,
            strides=[stride] * axes,
            dilations=[dilation] * axes,
            pads=[size // 2 * dilation] * 2 * axes,
        )
        return y, (shape[0], filters, *(-(-n // stride) for n in shape[2:]))

    def conv(self, x, shape):
        return self._conv(x, shape, self._pick(4, 6, 8), self._pick(1, 1, 2), self._pick(1, 1, 2))

    def depthwise(self, x, shape):
        return self._conv(x, shape, shape[1], shape[1])

    def conv_relu(self, x, shape):
        y, shape = self.conv(x, shape)
        return self._pick(self.relu, self.clip)(y, shape)

    def relu(self, x, shape):
        return self.net("Relu", x), shape

    def clip(self, x, shape):
        return self.net("Clip", x, self._pick(0.0, -0.5), self._pick(6.0, 1.0)), shape

    def residual(self, x, shape):
        return self.net("Add", x, self._conv(x, shape, shape[1])[0]), shape

    def excite(self, x, shape):
        pooled = self.net("GlobalAveragePool", x)
        gate = self.net("Sigmoid", self._conv(pooled, shape, shape[1])[0])
        return self.net("Mul", *self._pick((x, gate), (gate, x))), shape

    def swish(self, x, shape):
        return self.net("Mul", x, self.net("Sigmoid", x)), shape

    def shift(self, x, shape):
        constant = self._weights(shape[1], *[1] * (len(shape) - 2))
        return self.net(self._pick("Add", "Mul"), *self._pick((x, constant), (constant, x))), shape

    def activation(self, x, shape):
        return self.net(self._pick("LeakyRelu", "Sigmoid", "Tanh"), x), shape

    def rare_activation(self, x, shape):
        kind = self._pick("Elu", "HardSigmoid", "HardSwish", "Mish", "Softplus", "Softsign")
        return self.net(kind, x), shape

    def prelu(self, x, shape):
        return self.net("PRelu", x, self._weights(shape[1], *[1] * (len(shape) - 2))), shape

    def difference(self, x, shape):
        return self.net("Sub", x, self._conv(x, shape, shape[1])[0]), shape

    def deconv(self, x, shape):
        axes, groups = len(shape) - 2, self._pick(1, 2)
        weights = self._weights(shape[1], 4 // groups, *[2] * axes, fan=shape[1])
        y = self.net(
            "ConvTranspose", x, weights, self._weights(4), strides=[2] * axes, group=groups
        )
        return y, (shape[0], 4, *(2 * n for n in shape[2:]))

    def interpolate(self, x, shape):
        if len(shape) < 4:
            return self.upsample(x, shape)
        coordinates = self._pick("half_pixel", "align_corners", "asymmetric")
        options = {"mode": "linear", "coordinate_transformation_mode": coordinates}
        y = self.net("Resize", x, "", np.float32([1, 1, 1.5, 2]), **options)
        return y, (*shape[:2], shape[2] * 3 // 2, 2 * shape[3])

    def pool(self, x, shape):
        axes, kind = len(shape) - 2, self._pick("MaxPool", "AveragePool")
        counted = {} if kind == "MaxPool" else {"count_include_pad": self._pick(0, 1)}
        return self.net(kind, x, kernel_shape=[3] * axes, pads=[1] * 2 * axes, **counted), shape

    def concat(self, x, shape):
        y = self.net("Concat", x, self._conv(x, shape, 2)[0], axis=1)
        return y, (shape[0], shape[1] + 2, *shape[2:])

    def split(self, x, shape):
        first, second = self.net("Split", x, np.array([shape[1] // 2] * 2), axis=1, outputs=2)
        return self.net("Concat", second, first, axis=1), shape

    def pad(self, x, shape):
        widths = np.array([0, 0, *[1] * (len(shape) - 2)] * 2)
        y = self.net("Pad", x, widths, mode=self._pick("constant", "edge"))
        return y, (*shape[:2], *(n + 2 for n in shape[2:]))

    def upsample(self, x, shape):
        scales = np.array([*[1] * (len(shape) - 1), 2], np.float32)
        return self.net("Resize", x, "", scales), (*shape[:-1], 2 * shape[-1])

    def softmax(self, x, shape):
        return self.net("Softmax", x, axis=self._pick(1, -1)), shape

    def where(self, x, shape):
        other = self._conv(x, shape, shape[1])[0]
        return self.net("Where", self.rng.random(shape) < 0.5, x, other), shape

    def project(self, x, shape):
        y = self.net("MatMul", x, self._weights(shape[-1], 6, fan=shape[-1]))
        y = self.net("Add", y, self._weights(6)) if self._pick(0, 1) else y
        return y, (*shape[:-1], 6)

    def attend(self, x, shape):
        axes = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        scores = self.net("MatMul", x, self.net("Transpose", x, perm=axes))
        return self.net("MatMul", self.net("Softmax", scores), x), shape

    def _head(self, x, shape):
        count, flipped = int(np.prod(shape[1:])), self._pick(0, 1)
        weights = self._weights(count, 24, fan=count)
        operands = self.net("Flatten", x), weights.T if flipped else weights, self._weights(24)
        return self.net("Gemm", *operands, transB=flipped)


LAYERS = [name for name in vars(_Layers) if not name.startswith("_")]


def random_network(seed, layers=None, opset=19):
    """A model and an input for it. `layers` lists names from `LAYERS`, or is drawn too."""
    rng, net = np.random.default_rng(seed), Net(opset)
    shape = (2, 4, 20) if rng.random() < 0.25 else (2, 4, 9, 8)
    x, build = net.input(rng.standard_normal(shape).astype(np.float32)), _Layers(net, rng)
    for name in layers or rng.choice(LAYERS, rng.integers(2, 6)):
        x, shape = getattr(build, name)(x, shape)
    if not layers and rng.random() < 0.3:
        x = build._head(x, shape)
    return net.model(x), net.feed

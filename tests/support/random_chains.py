"""Small int8 CNNs with tall images, put together at random from layers that bands can cut."""

import numpy as np

import qnn
from qnn import op


class _Layers:
    """Each public method takes an NHWC tensor and returns another."""

    def __init__(self, rng):
        self.rng = rng

    def _pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _type(self, scale=0.05):
        return qnn.QType("int8", scale, int(self.rng.integers(-20, 20)))

    def _conv(self, x, filters, size, groups=1, stride=1, dilation=1, padding=None):
        shape = (filters, size, size, x.shape[3] // groups)
        scale = 1 / (73 * np.sqrt(np.prod(shape[1:])))  # keeps the spread of the values
        weights = qnn.const(self.rng.integers(-127, 128, shape), qnn.QType("int8", scale))
        total = op.conv2d(
            x,
            weights,
            strides=(stride, stride),
            dilation=(dilation, dilation),
            groups=groups,
            padding=padding or (size // 2 * dilation,) * 4,
        )
        return op.requantize(total, self._type())

    def conv(self, x):
        size, dilation = self._pick((1, 1), (3, 1), (3, 1), (3, 2), (5, 1))
        return self._conv(x, self._pick(3, 8, 12), size, 1, self._pick(1, 1, 2, 3), dilation)

    def lopsided(self, x):
        top, bottom = self._pick((0, 1), (0, 3), (4, 0), (0, 0) if x.shape[1] > 4 else (1, 1))
        padding = (top, 1, bottom + (x.shape[1] < 2), 1)
        return self._conv(x, 8, self._pick(1, 3), stride=self._pick(1, 2), padding=padding)

    def depthwise(self, x):
        return self._conv(x, x.shape[3], self._pick(3, 5), x.shape[3], self._pick(1, 2))

    def inverted_residual(self, x):
        wide = self._conv(self._conv(x, 24, 1), 24, 3, groups=24)
        return op.add(x, self._conv(wide, x.shape[3], 1), self._type(0.07))

    def residual(self, x):
        stride = self._pick(1, 2)
        main = self._conv(self._conv(x, 8, 3, stride=stride), 8, 3)
        return op.add(main, self._conv(x, 8, 1, stride=stride), self._type(0.07))

    def pool(self, x):
        size, stride = self._pick((2, 2), (3, 2), (3, 1))
        pool, padding = self._pick(op.max_pool2d, op.avg_pool2d), (size - 2, size - 2, 1, 1)
        return pool(x, (size, size), strides=(stride, stride), padding=padding)

    def fire(self, x):
        thin = self._conv(x, 4, 1)
        return op.concatenate([self._conv(thin, 8, 1), self._conv(thin, 8, 3)], 3, self._type())

    def dense_block(self, x):
        return op.concatenate([x, self._conv(x, 4, 3)], self._pick(3), x.qtype)

    def excite(self, x):
        gate = self._conv(op.mean(x, (1, 2), keepdims=True), x.shape[3], 1)
        return op.mul(x, op.logistic(gate, qnn.QType("int8", 1 / 256, -128)), self._type(0.03))

    def upsample(self, x):
        return op.resize(x, (2 * x.shape[1], x.shape[2]), method="nearest")

    def crop(self, x):
        return op.slice(x, 1, x.shape[1] // 4, x.shape[1] - x.shape[1] // 3)

    def stack(self, x):
        return op.concatenate([x, self._conv(x, x.shape[3], 1)], 1, x.qtype)


LAYERS = [name for name in vars(_Layers) if not name.startswith("_")]


def random_chain(seed, layers=None):
    """A graph and its input. `layers` lists names from `LAYERS`, or is drawn too."""
    rng = np.random.default_rng(seed)
    build = _Layers(rng)
    shape = (build._pick(1, 1, 1, 1, 3), build._pick(23, 32, 36, 48), build._pick(7, 12), 3)
    values = [qnn.input("x", shape, build._type())]
    for at, name in enumerate(layers or rng.choice(LAYERS, rng.integers(3, 6))):
        values.append(getattr(build, name)(values[-1]).named(f"{name}{at}"))
    outputs = values[-1:] if layers or rng.random() < 0.8 else [values[-1], values[2]]
    return qnn.Graph(values[:1], outputs), rng.integers(-128, 128, shape, np.int8)

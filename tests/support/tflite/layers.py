"""Random one-layer TFLite models. Each builder takes a `Draw` and returns its output tensor."""

import math

import numpy as np

from tests.support.tflite.models import Model, random_array

SAME, VALID = 0, 1
TANH = 4


class Draw(Model):
    """A model under construction, for data of one kind: a dtype's name, or "hybrid"."""

    def __init__(self, kind, reference, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.kind, self.micro = kind, reference == "tflite-micro"
        self.dtype = np.dtype("float32" if kind == "hybrid" else kind)
        self.is_float = self.dtype.kind == "f"

    def int(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def flip(self):
        return self.pick(False, True)

    def sizes(self, count, high=6):
        return [self.int(1, high) for _ in range(count)]

    def parameters(self, span=8.0):
        """A scale and a zero point whose range is about `span` wide. Round scales make ties."""
        if self.is_float:
            return ()
        scale = span * self.rng.uniform(0.5, 2) / 256**self.dtype.itemsize
        scale = self.pick(scale, scale, 2.0 ** round(math.log2(scale)))
        limits = np.iinfo(self.dtype)
        return scale, 0 if self.dtype == np.int16 else self.int(limits.min, limits.max)

    def data(self, shape, parameters=None):
        return self.input(shape, self.dtype, *(parameters or self.parameters()))

    def result(self, shape, parameters=None):
        return self.tensor(shape, self.dtype, *(parameters or self.parameters()))

    def scale_of(self, index):
        return self.subgraph.tensors[index].quantization.scale.astype(np.float64)

    def weights(self, shape, fan_in, axis=None):
        """Weights that keep the size of the data. With `axis`, they may have a scale for each."""
        size = 1 / math.sqrt(fan_in)
        if self.kind == "float32":
            return self.const(random_array(self.rng, shape, "float32") * np.float32(size))
        if self.kind == "uint8":
            data = random_array(self.rng, shape, "uint8")
            return self.const(data, None, size / 90, self.int(100, 150))
        always = self.kind == "hybrid" and axis == 3
        count = shape[axis] if axis is not None and (always or self.flip()) else 1
        scales = size / 90 * self.rng.uniform(0.5, 2, count)
        return self.const(self.rng.integers(-127, 128, shape), "int8", scales, 0, axis or 0)

    def bias(self, count, scale=None, dtype=None):
        reals = self.rng.uniform(-1, 1, count)
        if self.is_float:
            return self.const(reals, "float32")
        dtype = dtype or ("int64" if self.dtype == np.int16 else "int32")
        return self.const(np.round(reals / scale), dtype, scale)

    def layer_bias(self, count, x, w, dtype=None):
        scale = None if self.is_float else self.scale_of(x) * self.scale_of(w)
        return self.bias(count, scale, dtype)

    def activation(self):
        return {"fused_activation_function": self.pick(0, 0, 1, 2, 3)}

    def window(self, size, dilation=(1, 1)):
        """An image, what a window makes of it, and the options that say so."""
        strides, padding = self.sizes(2, 3), self.pick(SAME, VALID)
        spans = (np.array(size) - 1) * dilation + 1
        image = np.array(self.sizes(2, 9)) + (spans - 1) * padding
        out = (image - (spans - 1) * padding - 1) // strides + 1
        options = {"padding": padding, "stride_h": strides[0], "stride_w": strides[1]}
        return image.tolist(), out.tolist(), options | self.activation()


def _convolution(d, name, table, channels, filters, shape_of, axis, **options):
    size, dilation, batch = d.sizes(2, 3), d.sizes(2, 2), d.int(1, 2)
    image, out, geometry = d.window(size, dilation)
    x, shape = d.data((batch, *image, channels)), shape_of(size)
    w = d.weights(shape, math.prod(shape) // filters, axis)
    narrow = name == "CONV_2D" and d.flip()
    bias = d.layer_bias(filters, x, w, "int32" if narrow else None)
    options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    return d.op(name, [x, w, bias], d.result((batch, *out, filters)), table, **geometry, **options)


def conv(d):
    groups = 1 if d.kind == "hybrid" else d.pick(1, 1, 2)
    depth, filters = d.pick(1, 3, 8, 17), groups * d.pick(1, 2, 5, 19)
    return _convolution(
        d, "CONV_2D", "Conv2DOptions", depth * groups, filters, lambda s: (filters, *s, depth), 0
    )


def depthwise(d):
    channels, times = d.pick(2, 3, 8, 17), d.int(1, 3)
    return _convolution(
        d,
        "DEPTHWISE_CONV_2D",
        "DepthwiseConv2DOptions",
        channels,
        channels * times,
        lambda size: (1, *size, channels * times),
        3,
        depth_multiplier=times,
    )


def dense(d):
    leading, depth, units, keep = d.sizes(d.int(1, 2)), d.int(1, 70), d.int(1, 40), d.flip()
    x, w = d.data((*leading, depth)), d.weights((units, depth), depth, 0)
    bias = d.layer_bias(units, x, w, d.pick(None, "int32")) if d.int(0, 3) else None
    y = d.result((*leading, units) if keep else (math.prod(leading), units))
    options = {"keep_num_dims": keep, "asymmetric_quantize_inputs": d.flip(), **d.activation()}
    return d.op("FULLY_CONNECTED", [x, w, bias], y, "FullyConnectedOptions", **options)


def arithmetic(d):
    name, shape = d.pick("ADD", "SUB", "MUL"), d.sizes(d.int(1, 4), 9)
    other = d.pick(shape, [d.pick(1, size) for size in shape[d.int(0, len(shape) - 1) :]])
    operands = [d.data(shape), d.data(other)][:: d.pick(1, -1)]
    options = d.activation() | ({} if name == "MUL" else {"pot_scale_int16": False})
    y = d.result(shape, d.parameters(16))
    return d.op(name, operands, y, f"{name.capitalize()}Options", **options)


def shifted_sum(d):
    name, shape, scale = d.pick("ADD", "SUB"), d.sizes(2, 20), 2.0 ** -d.int(10, 14)
    operands = [d.data(shape, (scale, 0)), d.data(shape, (scale / 2 ** d.int(0, 4), 0))]
    y, options = d.result(shape, (scale, 0)), {"pot_scale_int16": True, **d.activation()}
    return d.op(name, operands[:: d.pick(1, -1)], y, f"{name.capitalize()}Options", **options)


def pool(d):
    size, channels, parameters = d.sizes(2, 5), d.int(1, 20), d.parameters()
    image, out, options = d.window(size)
    x, y = d.data((2, *image, channels), parameters), d.result((2, *out, channels), parameters)
    options |= {"filter_height": size[0], "filter_width": size[1]}
    return d.op(d.pick("AVERAGE_POOL_2D", "MAX_POOL_2D"), [x], y, "Pool2DOptions", **options)


def mean(d):
    shape, keep, parameters = d.sizes(4, 9), d.flip(), d.parameters()
    axes = d.pick([1, 2], [2, 1], [3], [-1], [0, 2], [1, 1])
    out = np.zeros(shape).sum(tuple(set(axes)), keepdims=keep).shape
    x, y = d.data(shape, parameters), d.result(out, d.pick(parameters, d.parameters()))
    return d.op("MEAN", [x, d.const(axes)], y, "ReducerOptions", keep_dims=keep)


def _unit_range(d, signed=False):
    """The parameters that TFLite prescribes for results in [0, 1), or in [-1, 1)."""
    if d.is_float:
        return ()
    if d.dtype == np.int16:
        return 2.0**-15, 0
    least = np.iinfo(d.dtype).min
    return (2.0**-7, least + 128) if signed else (2.0**-8, least)


def softmax(d):
    shape = (d.int(1, 200), d.pick(1, 2, 10, 33, 300))
    x = d.data(shape, d.parameters(d.pick(2, 16, 100)))
    y = d.result(shape, _unit_range(d))
    return d.op("SOFTMAX", [x], y, "SoftmaxOptions", beta=d.pick(1.0, 1.0, 0.7))


def sigmoid(d):
    name, shape = d.pick("LOGISTIC", "TANH"), (1, 3000)
    x = d.data(shape, d.parameters(d.pick(2, 16, 32, 64)))
    return d.op(name, [x], d.result(shape, _unit_range(d, name == "TANH")))


def relu(d):
    wide = ("RELU_N1_TO_1", "RELU_0_TO_1") if d.kind != "int16" and not d.micro else ()
    name, parameters = d.pick("RELU", "RELU6", *wide), d.parameters(16)
    x = d.data((1, 1000), parameters)
    return d.op(name, [x], d.result((1, 1000), d.pick(parameters, d.parameters(16))))


def quantize(d):
    source = d.pick("float32", d.kind, "int8", "int16" if d.kind == "int8" else "int8")
    scale, zero = (8 / 65536, 0) if source == "int16" else (d.rng.uniform(0.01, 0.05), d.int(0, 99))
    x = d.input((3, 300), source, *(() if source == "float32" else (scale, zero)))
    y = d.op("QUANTIZE", [x], d.result((3, 300)))
    return d.op("DEQUANTIZE", [y], d.tensor((3, 300), "float32"))


def arrangement(d):
    shape, parameters, axis = d.sizes(4), d.parameters(), d.int(-4, 3)
    other = d.parameters() if d.kind == "uint8" else parameters
    parts = [d.data(shape, parameters), d.data(shape, other)]
    shape[axis] *= 2
    x = d.op("CONCATENATION", parts, d.result(shape, parameters), "ConcatenationOptions", axis=axis)
    widths = d.rng.integers(0, 3, (4, 2))
    shape = (shape + widths.sum(1)).tolist()
    x = d.op("PAD", [x, d.const(widths, "int32")], d.result(shape, parameters))
    order = d.rng.permutation(4).tolist()
    x = d.op("TRANSPOSE", [x, d.const(order)], d.result([shape[at] for at in order], parameters))
    flat = d.result((shape[0], math.prod(shape[1:])), parameters)
    return d.op("RESHAPE", [x, d.const([shape[0], -1])], flat)


def svdf(d):
    batch, depth, units, rank, steps = d.int(1, 3), d.int(2, 30), *d.sizes(2, 5), d.int(1, 8)
    filters = units * rank
    x, features = d.data((batch, depth)), d.weights((filters, depth), depth)
    if d.is_float:
        times, bias, memory = d.weights((filters, steps), steps), d.bias(units), ("float32",)
    else:
        narrow = d.micro and d.flip()
        memory = ("int8", 0.25, d.int(-20, 20)) if narrow else ("int16", d.rng.uniform(2e-4, 1e-3))
        limit = 127 if narrow else 1000
        data = d.rng.integers(-limit, limit, (filters, steps))
        times = d.const(data, memory[0], 0.4 / limit)
        bias = d.bias(units, memory[1] * 0.4 / limit)
    state = d.tensor((batch, filters * steps), *memory, is_variable=True)
    options = {"rank": rank, "asymmetric_quantize_inputs": d.flip(), "fused_activation_function": 1}
    y = d.result((batch, units))
    return d.op("SVDF", [x, features, times, bias, state], y, "SVDFOptions", **options)


def lstm(d):
    coupled, peephole, norm, projects = (not d.micro and d.flip() for _ in range(4))
    single = not d.micro and not d.int(0, 3)
    time_major = single or d.flip()
    steps, batch, depth, units = d.int(1, 6), d.int(1, 3), d.int(1, 20), d.pick(4, 7, 16, 21)
    outputs = d.pick(units, units - 2) if projects else units
    if peephole and outputs != units and time_major and not d.is_float:
        batch = 1  # LiteRT's kernel strides through the batch by the wrong size.
    leading = (batch,) if single else (steps, batch) if time_major else (batch, steps)
    x, hidden = d.data((*leading, depth)), d.parameters(3)

    def gates(make, *extra):
        return [None if coupled else make(*extra), *(make(*extra) for _ in range(3))]

    def int16_or_float(size):
        if d.is_float:
            return d.const(d.rng.uniform(-size, size, units), "float32")
        data = d.rng.integers(-32767, 32767, units)
        return d.const(data, "int16", size / 32767 * d.rng.uniform(0.5, 1))

    w, r = gates(d.weights, (units, depth), depth), gates(d.weights, (units, outputs), outputs)
    looks = gates(d.weights, (units,), 4) if d.is_float else gates(int16_or_float, 0.5)
    norms = gates(int16_or_float, 2.0) if norm else [None] * 4
    if norm and not d.is_float:
        biases = [n and d.bias(units, d.scale_of(n) / 1024) for n in norms]
    else:
        biases = [each and d.layer_bias(units, x, each) for each in w]
    inner = d.parameters(2) if projects else hidden
    projection = d.weights((outputs, units), units) if projects else None
    scale = None if d.is_float or not projects else d.scale_of(projection) * inner[0]
    cell = ("float32",) if d.is_float else ("int16", 2.0 ** -d.int(9, 15))
    inputs = [x, *w, *r, *([looks[0], looks[1], looks[3]] if peephole else [None] * 3), *biases]
    inputs += [projection, d.bias(outputs, scale) if projects and d.flip() else None]
    inputs += [d.tensor((batch, outputs), d.dtype, *hidden, is_variable=True)]
    inputs += [d.tensor((batch, units), *cell, is_variable=True), *norms]
    sums = [] if d.is_float else [d.tensor((0,), "int16", d.rng.uniform(2e-4, 1e-3)) for _ in w]
    options = {
        "intermediates": [*sums, d.tensor((0,), d.dtype, *inner)] if sums else [],
        "fused_activation_function": d.pick(TANH, TANH, 3) if d.is_float and not d.micro else TANH,
        "cell_clip": d.pick(0.0, 0.7, 10.0),
        "proj_clip": d.pick(0.0, 0.8) if projects else 0.0,
        "asymmetric_quantize_inputs": d.flip(),
    }
    y = d.result((*leading, outputs), hidden)
    if single:
        return d.op("LSTM", inputs, y, "LSTMOptions", **options)
    name, table = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTMOptions"
    return d.op(name, inputs, y, table, time_major=time_major, **options)


_ALL, _MICRO = "int8 uint8 int16 float32", "int8 int16 float32"
#: The kinds of data that LiteRT, and then tflite-micro, have a kernel for.
_KINDS = {
    conv: (f"{_ALL} hybrid", _MICRO),
    depthwise: (f"{_ALL} hybrid", _MICRO),
    dense: (f"{_ALL} hybrid", _MICRO),
    arithmetic: (_ALL, _MICRO),
    shifted_sum: ("int16", "int16"),
    pool: (_ALL, _MICRO),
    mean: (_ALL, _MICRO),
    softmax: (_ALL, _MICRO),
    sigmoid: (_ALL, _MICRO),
    relu: (_ALL, _MICRO),
    quantize: ("int8 uint8 int16", "int8 int16"),
    arrangement: (_ALL, _MICRO),
    svdf: ("int8 float32 hybrid", "int8 float32"),
    lstm: ("int8 float32 hybrid", _MICRO),
}
LAYERS = {layer.__name__: layer for layer in _KINDS}
#: Every (layer, kind, reference) that has an oracle.
FAMILIES = [
    (layer.__name__, kind, reference)
    for layer, by_reference in _KINDS.items()
    for reference, kinds in zip(("litert", "tflite-micro"), by_reference, strict=True)
    for kind in kinds.split()
]


def random_layer(layer, kind, reference, seed):
    """The file of one random model of a family."""
    draw = Draw(kind, reference, seed)
    return draw.build(LAYERS[layer](draw))

"""An ONNX graph that grows by steps. ONNX Runtime runs each, and so gives its shapes and ranges."""

import attrs
import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from tests.support.onnx.quantized import Net, run_ort_on

REFUSALS = (
    ort_errors.Fail,
    ort_errors.InvalidArgument,
    ort_errors.InvalidGraph,
    ort_errors.NotImplemented,
    ort_errors.RuntimeException,
)
MOST_ELEMENTS = 6000


class Unfit(Exception):
    """The step does not suit the tensor that it was given."""


def need(condition):
    if not condition:
        raise Unfit


@attrs.frozen(eq=False)
class Tensor:
    name: str
    #: Its value under each feed. The first feed has the smaller sizes.
    values: list
    #: The scale and the zero point of a tensor that is quantized, or comes straight from a pair.
    parameters: tuple = ()

    @property
    def shape(self):
        return self.values[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def shapes(self):
        return [value.shape for value in self.values]

    def fixed(self, axis):
        """The size of an axis that has to be the same under every feed."""
        need(-self.rank <= axis < self.rank)
        need(len({shape[axis] for shape in self.shapes}) == 1)
        return self.shape[axis]


class Draft(Net):
    def __init__(self, rng, open_sizes):
        super().__init__(opset=int(rng.choice([18, 19, 20])))
        self.rng, self.tensors = rng, []
        self.feeds = [{}, {}] if open_sizes else [{}]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def whole(self, dtype, *shape, most=None):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        if most is not None:
            low, high = max(low, -most), min(high, most)
        return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))

    def add_inputs(self, fill):
        """One or two inputs of one shape, which `fill(*shape)` gives values."""
        sizes = [self.between(1, 2), self.pick(1, 3, 4, 8, 12, 17), self.between(2, 8)]
        shapes = [[*sizes, self.between(2, 9)][: self.pick(2, 3, 4, 4, 4)]]
        names = {}
        if len(self.feeds) > 1:
            names = {at: f"d{at}" for at in (0, 2, 3) if at < len(shapes[0]) and self.chance(0.6)}
            names = names or {0: "d0"}
            grown = [size + self.between(1, 3) * (at in names) for at, size in enumerate(shapes[0])]
            shapes.append(grown if np.prod(grown) <= MOST_ELEMENTS else [sizes[0], *grown[1:]])
        for _ in range(self.between(1, 2)):
            values = [fill(*shape) for shape in shapes]
            name = self.input(values[0])
            for at, label in names.items():
                self.inputs[-1].type.tensor_type.shape.dim[at].dim_param = label
            for feed, value in zip(self.feeds, values, strict=True):
                feed[name] = value
            yield Tensor(name, values)

    def __call__(self, op, *inputs, **attributes):
        names = (x.name if isinstance(x, Tensor) else x for x in inputs)
        return super().__call__(op, *names, **attributes)

    def run(self, name, parameters=()):
        values = [outputs[0] for outputs in run_ort_on(self.model(name), self.feeds)]
        need(all(0 < x.size <= MOST_ELEMENTS and x.ndim <= 5 for x in values))
        need(all(np.isfinite(x).all() for x in values))
        return Tensor(name, values, parameters)

    def partner(self, x):
        """A tensor of the same shape and type: another if there is one, so that branches join."""
        alike = [y for y in self.tensors if (y.shapes, y.dtype) == (x.shapes, x.dtype)]
        return self.pick(*[y for y in alike if y is not x] or [x])

    def broadcast_shape(self, x):
        """The shape of a constant that broadcasts to x."""
        sizes = [set(each) for each in zip(*x.shapes, strict=True)]
        shape = [min(each) if len(each) == 1 and self.chance(0.5) else 1 for each in sizes]
        return shape[self.between(0, x.rank) :]

    def grow(self, step):
        """Add `step(x)` of some tensor x, most often the last. Return whether it was fit."""
        x = self.tensors[-1] if self.chance(0.75) else self.pick(*self.tensors)
        nodes, constants = len(self.nodes), len(self.constants)
        try:
            need(x.rank > 0)
            self.tensors.append(step(x))
        except (Unfit, *REFUSALS):
            del self.nodes[nodes:], self.constants[constants:]
            return False
        return True

    def finished(self):
        """The model whose outputs are the tensors that nothing reads, and at times another."""
        read = {name for node in self.nodes for name in node.input}
        made = [x.name for x in self.tensors if x.name not in self.feed]
        return self.model(*(name for name in made if name not in read or self.chance(0.1)))

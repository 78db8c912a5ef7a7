"""Checks one TFLite operator against its oracle.

x = sample(rng, (2, 8), "int8")
check("ABS", [x], like(rng, x))
"""

import attrs
import numpy as np

from qnn.frontend.tflite import import_tflite
from tests.support.tflite.checks import assert_matches_oracle
from tests.support.tflite.models import Model, random_array

QUANTIZED = ("int8", "uint8", "int16")
MICRO = "tflite-micro"


@attrs.frozen(eq=False)
class Operand:
    """A tensor of the model. Of an output's data, only the dtype matters."""

    data: np.ndarray = attrs.field(converter=np.asarray)
    scale: object = None
    zero_point: int = 0
    constant: bool = False

    def holding(self, data):
        return attrs.evolve(self, data=np.asarray(data).astype(self.data.dtype))

    @property
    def fixed(self):
        return attrs.evolve(self, constant=True)


def result(dtype, scale=None, zero_point=0):
    return Operand(np.zeros((), dtype), scale, zero_point)


def sample(rng, shape, dtype, reach=4.0):
    """Random data. 8- and 16-bit data is quantized, and spans about twice `reach`."""
    if dtype not in QUANTIZED:
        small = np.dtype(dtype).kind == "i"
        data = rng.integers(-99, 99, shape, dtype) if small else random_array(rng, shape, dtype)
        return Operand(data)
    limits = np.iinfo(dtype)
    scale = 2 * reach * rng.uniform(0.5, 2) / 2**limits.bits
    zero_point = 0 if dtype == "int16" else int(rng.integers(limits.min, limits.max))
    return Operand(random_array(rng, shape, dtype), scale, zero_point)


def like(rng, x, reach=4.0):
    """An output of the same dtype as x, with other parameters."""
    return sample(rng, (), x.data.dtype.name, reach)


def build(name, inputs, outputs, options=None, shapes=None, **fields):
    """The file. Inputs that are not `Operand`s are constants."""
    model = Model()

    def add(x):
        if not isinstance(x, Operand):
            return model.const(x)
        if x.constant:
            return model.const(x.data, None, x.scale, x.zero_point)
        return model.input(x.data.shape, x.data.dtype, x.scale, x.zero_point)

    operands = [add(x) for x in inputs]
    outputs = [outputs] if isinstance(outputs, Operand) else outputs
    results = [
        model.tensor(shape, y.data.dtype, y.scale, y.zero_point)
        for y, shape in zip(outputs, shapes or [()] * len(outputs), strict=True)
    ]
    model.op(name, operands, results, options and f"{options}Options", **fields)
    model.root.operatorCodes[0].version = 2 if name == "BROADCAST_TO" else 1
    return model.build(*results)


def arrays(inputs):
    return [x.data for x in inputs if isinstance(x, Operand) and not x.constant]


def check(name, inputs, outputs, options=None, *, reference="litert", tolerance=0.0, **fields):
    data = build(name, inputs, outputs, options, **fields)
    if reference == MICRO:
        # It takes the declared shapes on trust.
        shapes = [y.shape for y in import_tflite(data, reference=reference).outputs]
        data = build(name, inputs, outputs, options, shapes, **fields)
    return assert_matches_oracle(data, arrays(inputs), reference=reference, tolerance=tolerance)


def kernels(litert, micro=""):
    """(reference, dtype) pairs, from the dtypes that each runtime takes."""
    return [("litert", d) for d in litert.split()] + [(MICRO, d) for d in micro.split()]

"""Random numbers, as a function of a key and of each element's position."""

import math
from collections.abc import Callable
from typing import Any, Literal

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, INT64, Array
from qnn.ir import Graph, Op, Shape, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.elementwise.functions import Cos, Log
from qnn.op.support.checks import require

#: The name of the state that a model's keys come from. It is the first state, one int64.
SEED = "random_seed"
#: SplitMix64's increment, and the shifts and multipliers of its finalizer, as int64.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
#: float32 holds every multiple of this between 0 and 1.
_STEP = 2.0**-24


def is_seeded(graph: Graph) -> bool:
    return bool(graph.states) and graph.states[0].value.name == SEED


def split_mix(key: Any, counter: Any) -> Any:
    """Output number `counter` of SplitMix64 from the seed `key`, for int64 arrays or values."""
    bits = key + (counter + 1) * _GAMMA
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift & 2 ** (64 - shift) - 1)) * multiplier
    return bits


def _fractions(bits: Any, to_float: Callable[[Any], Any]) -> list[Any]:
    return [to_float(bits >> shift & 2**24 - 1) * _STEP for shift in (40, 16)]


@define_op("nn.random")
@attrs.frozen
class Random(Op):
    """float32 that is "uniform" in [0, 1) or standard "normal", decided by the int64 `key`.

    Element i comes from output i of SplitMix64: its top 24 bits, or for a normal number those and
    the next 24 by the Box-Muller transform.
    """

    shape: Shape = attrs.field(converter=dims.as_shape)
    distribution: Literal["uniform", "normal"] = "uniform"

    def infer(self, key: Tensor) -> Tensor:
        require(key == Tensor((), INT64), "key", key, "one int64")
        known = self.distribution in ("uniform", "normal")
        require(known, "distribution", self.distribution, "uniform or normal")
        return Tensor(self.shape, FLOAT32)

    def reference(self, key: Array) -> Array:
        shape = dims.static(self.shape)
        first, second = _fractions(split_mix(key, np.arange(math.prod(shape))), np.float64)
        if self.distribution == "normal":
            first = np.sqrt(-2 * np.log(1 - first)) * np.cos(2 * np.pi * second)
        return np.asarray(first, FLOAT32).reshape(shape)


@lowering(Random)
def hash_positions(b: Builder, op: Random, key: Value) -> Value:
    bits = split_mix(key, b.iota(dims.product(op.shape), INT64))
    first, second = _fractions(bits, lambda x: b.cast(b.cast(x, INT32), FLOAT32))
    if op.distribution == "normal":
        first = b.sqrt(Log()(1 - first) * -2) * Cos()(second * (2 * math.pi))
    return b.reshape(first, op.shape)

"""The state from which a model's random operators take their keys."""

import attrs
import numpy as np

from qnn.dtypes import INT64
from qnn.ir import State, Tensor, Value, const
from qnn.op.nn.random import SEED, split_mix


@attrs.define
class Generator:
    _seed: Value = attrs.Factory(lambda: Value(Tensor((), INT64), SEED))
    _draws: int = 0

    def key(self, *salts: Value) -> Value:
        """A key that differs for each operator, for each call, and with the int64 `salts`."""
        self._draws += 1
        key: Value = split_mix(self._seed, const(self._draws, INT64))
        for salt in salts:
            key = split_mix(key, salt)
        return key

    def states(self) -> list[State]:
        if not self._draws:
            return []
        return [State(self._seed, split_mix(self._seed, const(0, INT64)), np.zeros((), INT64))]

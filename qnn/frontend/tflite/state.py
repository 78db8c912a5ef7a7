"""Variable tensors and resource variables, which become the state of the graph."""

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.ir import State, Tensor, Value, dims


@attrs.define
class Variables:
    """What each variable holds at the current point of the conversion."""

    _current: dict[str, Value] = attrs.Factory(dict)
    _sources: dict[str, Value] = attrs.Factory(dict)
    #: What an initialization subgraph assigned.
    initial: dict[str, Value] = attrs.Factory(dict)

    def read(self, name: str, type_: Tensor) -> Value:
        """The variable's value. Unless it was assigned earlier in this call, it becomes state."""
        if name not in self._current:
            shape = self.initial[name].shape if name in self.initial else dims.static(type_.shape)
            source = Value(Tensor(shape, type_.element), name)
            self._current[name] = self._sources[name] = source
        return self._current[name]

    def write(self, name: str, value: Value) -> None:
        self._current[name] = value

    def assigned(self) -> dict[str, Value]:
        return dict(self._current)

    def states(self) -> list[State]:
        return [
            State(source, self._current[name], self._start(name, source))
            for name, source in self._sources.items()
        ]

    def _start(self, name: str, source: Value) -> Array:
        if name in self.initial:
            data = self.initial[name].data
            if data is None or data.dtype != source.dtype:
                raise ModelError(
                    f"variable {name!r} is read as {source.type}, but starts otherwise"
                )
            return data
        # LiteRT fills int8 variables with their zero point, and all others with 0.
        qtype = source.qtype
        fill = qtype.zero_points(source.rank) if qtype and source.dtype == np.int8 else 0
        return np.broadcast_to(np.asarray(fill, source.dtype), dims.static(source.shape))

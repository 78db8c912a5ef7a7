"""Variable tensors and resource variables, which become the state of the graph."""

import attrs
import numpy as np

from qnn.dtypes import INT8, Array
from qnn.errors import ModelError
from qnn.frontend.tflite.file.model import TensorInfo
from qnn.ir import State, Tensor, Value, dims
from qnn.transform.canonicalization import constant_value


@attrs.define
class Variables:
    """What each variable holds at the current point of the conversion."""

    #: The name of the variable that each resource tensor stands for.
    handles: dict[TensorInfo, str] = attrs.Factory(dict)
    _current: dict[str, Value] = attrs.Factory(dict)
    _sources: dict[str, Value] = attrs.Factory(dict)
    _initial: dict[str, Array] = attrs.Factory(dict)

    @property
    def are_used(self) -> bool:
        return bool(self._current)

    def read(self, name: str, type_: Tensor) -> Value:
        """The variable's value. Unless it was assigned earlier in this call, it becomes state."""
        if name not in self._current:
            start = self._initial.setdefault(name, _zeros(type_))
            if start.dtype != type_.dtype:
                raise ModelError(f"variable {name!r} holds {start.dtype}, but is read as {type_}")
            source = Value(Tensor(start.shape, type_.element), name)
            self._current[name] = self._sources[name] = source
        return self._current[name]

    def write(self, name: str, value: Value) -> None:
        self._current[name] = value

    def start_from(self, other: "Variables") -> None:
        """Take what an initialization subgraph assigned as the first values."""
        for name, value in other._current.items():
            data = constant_value(value)
            if data is None or name in self._current:
                raise ModelError(f"variable {name!r} is read before it has its first value")
            self._initial[name] = data

    def states(self) -> list[State]:
        return [
            State(source, self._current[name], self._initial[name])
            for name, source in self._sources.items()
        ]


def _zeros(type_: Tensor) -> Array:
    """The runtimes fill int8 variables with their zero point, and all others with 0."""
    fill = type_.qtype.zero_points(type_.rank) if type_.qtype and type_.dtype == INT8 else 0
    return np.broadcast_to(np.asarray(fill, type_.dtype), dims.static(type_.shape))

"""A TFLite file as plain data. Every index in it has been checked."""

from collections.abc import Mapping
from typing import Any

import attrs

from qnn.dtypes import Array, DType
from qnn.ir import QType


@attrs.frozen(eq=False)
class TensorInfo:
    """A tensor as the file declares it. Only constants and inputs surely have this `shape`."""

    name: str
    shape: tuple[int, ...]
    #: The axes that the file's shape signature leaves open.
    open_axes: tuple[int, ...]
    #: The schema's name for the type, such as FLOAT16.
    type_name: str
    #: None for a type that qnn lacks. Some are widened: float16 to float32, int4 to int8.
    dtype: DType | None
    qtype: QType | None
    data: Array | None
    is_variable: bool


@attrs.frozen(eq=False)
class Operator:
    """One operator. Custom ones are named `CUSTOM:<code>`, and an absent input is None."""

    name: str
    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo, ...]
    intermediates: tuple[TensorInfo, ...]
    #: The fields of the options table, by the schema's names. Empty if there is no table.
    options: Mapping[str, Any]
    #: The fields that are not at their defaults.
    changed_options: tuple[str, ...]
    custom_options: bytes
    #: A version or a field that the reader does not know, as a message names it.
    unknown: str | None

    @property
    def label(self) -> str:
        """The operator, as an error message names it."""
        return f"{self.name} {self.outputs[0].name!r}" if self.outputs else self.name

    @property
    def callees(self) -> list[int]:
        """The subgraphs that the operator names. These indices have not been checked."""
        return [at for field, at in self.options.items() if field.endswith("subgraph_index")]


@attrs.frozen(eq=False)
class Subgraph:
    """Operators in execution order. The first subgraph of a file is the model."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operators: tuple[Operator, ...]

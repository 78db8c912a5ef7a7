"""Collects the tensors and the operators of one subgraph."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from qnn.dtypes import FLOAT32, INT64
from qnn.errors import UnsupportedError
from qnn.export.tflite.builtin import Builtin, ints
from qnn.export.tflite.tables import Table, table_of
from qnn.export.tflite.versions import version_of
from qnn.ir import Node, Value, dims

#: The options tables that are not named after their operators.
_TABLES = {"AVERAGE_POOL_2D": "Pool2D", "MAX_POOL_2D": "Pool2D", "L2_NORMALIZATION": "L2Norm"}
_TABLES |= dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"), "Reducer")
_TABLES |= dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum")
_OPTIONS = {name.upper(): name for name in vars(tflite.BuiltinOptions)}


class File:
    """What the subgraphs share."""

    def __init__(self) -> None:
        self.buffers: dict[bytes | None, int] = {None: 0}
        self.codes: dict[str, int] = {}
        self.names: set[str] = set()

    def fresh(self, stem: str) -> str:
        name, count = stem, 1
        while name in self.names:
            name = f"{stem}#{(count := max(count + 1, len(self.names)))}"
        self.names.add(name)
        return name


class Subgraph:
    def __init__(self, file: File) -> None:
        self.file = file
        self.indices: dict[Value, int] = {}
        self.tensors: list[Table] = []
        self.operators: list[Table] = []

    def tensor(self, x: Value, scale: Any = None) -> int:
        if x not in self.indices:
            self.indices[x] = len(self.tensors)
            data = None if x.data is None else x.data.astype(x.dtype.newbyteorder("<")).tobytes()
            self.tensors.append(
                table_of(
                    "Tensor",
                    name=self.file.fresh(x.name or ("constant" if data else "tensor")),
                    shape=dims.static(x.shape),
                    type=getattr(tflite.TensorType, x.dtype.name.upper()),
                    buffer=self.file.buffers.setdefault(data, len(self.file.buffers)),
                    quantization=_parameters(x, scale),
                    has_rank=True,
                )
            )
        return self.indices[x]

    def operator(
        self,
        name: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        version: int = 1,
        /,
        **options: Any,
    ) -> None:
        # A runtime takes one version of each operator, and each includes those before it.
        self.file.codes[name] = max(self.file.codes.get(name, 1), version)
        table = _OPTIONS.get(f"{_TABLES.get(name, name.replace('_', ''))}OPTIONS".upper())
        self.operators.append(
            table_of(
                "Operator",
                opcode_index=list(self.file.codes).index(name),
                inputs=tuple(inputs),
                outputs=tuple(outputs),
                builtin_options_type=table and getattr(tflite.BuiltinOptions, table),
                builtin_options=table and Table(table, options),
            )
        )

    def node(self, node: Node) -> None:
        op, (y,) = node.op, node.outputs
        if not isinstance(op, Builtin):
            self.copy(node.inputs[0], y)
            return
        if 0 in y.shape:
            raise UnsupportedError(f"TFLite's kernels take no empty tensor, such as {y}")
        *rest, last = node.inputs
        scale = None
        if y.qtype and op.operator.endswith(("CONV", "CONV_2D", "FULLY_CONNECTED")):
            scale = math.prod(x.qtype.scale for x in rest if x.qtype)
        inputs = [*map(self.tensor, rest), self.tensor(last, scale)]
        self.operator(op.operator, inputs, [self.tensor(y)], version_of(op, node), **op.options)

    def copy(self, x: Value, y: Value) -> None:
        if self.tensor(x) != self.tensor(y):
            inputs = self.tensor(x), self.tensor(ints(y.shape))
            self.operator("RESHAPE", inputs, [self.tensor(y)], new_shape=y.shape)

    def variable(self, name: str) -> int:
        """The handle of the variable of this name."""
        handle = table_of(
            "Tensor", name=self.file.fresh(name), shape=(), type=tflite.TensorType.RESOURCE
        )
        self.tensors.append(handle)
        self.operator("VAR_HANDLE", [], [len(self.tensors) - 1], container="", shared_name=name)
        return len(self.tensors) - 1

    def table(self, name: str, inputs: Sequence[int] = (), outputs: Sequence[int] = ()) -> Table:
        ports = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
        return table_of(
            "SubGraph", name=name, tensors=self.tensors, operators=self.operators, **ports
        )


def _parameters(x: Value, scale: Any) -> Table | None:
    """`scale` is for a bias of 64 bits, which has no QType."""
    if x.qtype is None and scale is None:
        return None
    scales = np.atleast_1d(scale if x.qtype is None else x.qtype.scale)
    if x.dtype.itemsize < 4 and (scales.astype(FLOAT32) != scales).any():
        raise UnsupportedError(f"TFLite stores scales as float32, which cannot hold those of {x}")
    scales, zeros = np.broadcast_arrays(scales, x.qtype.zero_point if x.qtype else 0)
    return table_of(
        "QuantizationParameters",
        scale=scales.astype(FLOAT32),
        zero_point=zeros.astype(INT64),
        quantized_dimension=x.type.channel_axis or 0,
    )

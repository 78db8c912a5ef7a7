"""From a graph to the bytes of a TFLite file."""

from collections.abc import Sequence
from typing import Any

import attrs
import flatbuffers
import numpy as np
import tflite

from qnn.dtypes import FLOAT32, INT32, INT64
from qnn.errors import LimitError, UnsupportedError
from qnn.export.tflite.builtin import Builtin, ints
from qnn.export.tflite.lowering import to_builtins
from qnn.export.tflite.versions import version_of
from qnn.ir import Graph, Node, Value, const, dims
from qnn.transform.specialization import with_batch_of_one

SIGNATURE = "serving_default"
#: Vector units and Arm's Ethos-U read weights in place, from addresses with this alignment.
_ALIGNMENT = 16
#: A FlatBuffer's offsets are signed 32-bit numbers. The tables need a little of that.
_MOST_BYTES = 2**31 - 2**24
#: The options tables that are not named after their operators.
_TABLES = {"AVERAGE_POOL_2D": "Pool2D", "MAX_POOL_2D": "Pool2D", "L2_NORMALIZATION": "L2Norm"}
_TABLES |= dict.fromkeys(("MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"), "Reducer")
_TABLES |= dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum")
_OPTIONS = {name.upper(): name for name in vars(tflite.BuiltinOptions)}


@attrs.frozen
class Table:
    """A table of the schema, with fields by their names there."""

    kind: str
    fields: dict[str, Any]

    def write(self, builder: flatbuffers.Builder) -> int:
        stored = {name: _write(builder, x) for name, x in self.fields.items() if x is not None}
        getattr(tflite, f"{self.kind}Start")(builder)
        for name, entry in stored.items():
            getattr(tflite, f"{self.kind}Add{name.title().replace('_', '')}")(builder, entry)
        return int(builder.EndObject())


def _table(kind: str, /, **fields: Any) -> Table:
    return Table(kind, fields)


def _write(builder: flatbuffers.Builder, entry: Any) -> Any:
    if isinstance(entry, Table):
        return entry.write(builder)
    if isinstance(entry, str):
        return builder.CreateString(entry.encode(errors="replace"))
    if isinstance(entry, bytes):
        builder.Prep(_ALIGNMENT, len(entry))
        return builder.CreateByteVector(entry)
    if isinstance(entry, tuple | np.ndarray):
        return builder.CreateNumpyVector(np.asarray(entry, getattr(entry, "dtype", INT32)))
    if not isinstance(entry, list):
        return entry
    offsets = [_write(builder, each) for each in entry]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()


class _File:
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


class _Subgraph:
    def __init__(self, file: _File) -> None:
        self.file = file
        self.indices: dict[Value, int] = {}
        self.tensors: list[Table] = []
        self.operators: list[Table] = []

    def tensor(self, x: Value, scale: Any = None) -> int:
        if x not in self.indices:
            self.indices[x] = len(self.tensors)
            data = None if x.data is None else x.data.astype(x.dtype.newbyteorder("<")).tobytes()
            self.tensors.append(
                _table(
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
            _table(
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
        factors = [x.qtype.scale for x in rest if x.qtype]
        wide_bias = (
            last.dtype == INT64 and "CONV" in op.operator or op.operator == "FULLY_CONNECTED"
        )
        inputs = [
            *map(self.tensor, rest),
            self.tensor(last, factors[0] * factors[1] if wide_bias and len(factors) == 2 else None),
        ]
        self.operator(op.operator, inputs, [self.tensor(y)], version_of(op, node), **op.options)

    def copy(self, x: Value, y: Value) -> None:
        if self.tensor(x) != self.tensor(y):
            inputs = self.tensor(x), self.tensor(ints(y.shape))
            self.operator("RESHAPE", inputs, [self.tensor(y)], new_shape=y.shape)

    def variable(self, name: str) -> int:
        """The handle of the variable of this name."""
        handle = _table(
            "Tensor", name=self.file.fresh(name), shape=(), type=tflite.TensorType.RESOURCE
        )
        self.tensors.append(handle)
        self.operator("VAR_HANDLE", [], [len(self.tensors) - 1], container="", shared_name=name)
        return len(self.tensors) - 1

    def table(self, name: str, inputs: Sequence[int] = (), outputs: Sequence[int] = ()) -> Table:
        ports = {"inputs": tuple(inputs), "outputs": tuple(outputs)}
        return _table(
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
    return _table(
        "QuantizationParameters",
        scale=scales.astype(FLOAT32),
        zero_point=zeros.astype(INT64),
        quantized_dimension=x.type.channel_axis or 0,
    )


def export_tflite(graph: Graph) -> bytes:
    """Serialize a graph. An open first dimension is written as 1."""
    graph = to_builtins(with_batch_of_one(graph))
    file = _File()
    main, start = _Subgraph(file), _Subgraph(file)
    outputs = [
        x if x.data is None and x not in graph.sources else Value(x.type, x.name)
        for x in graph.outputs
    ]
    # The ports come first, so that they keep their names.
    ports = [[main.tensor(x) for x in side] for side in (graph.inputs, outputs)]
    for y in graph.outputs:
        # What is only renamed to be an output is computed in the output's place.
        if y.node and not isinstance(y.node.op, Builtin):
            (x,) = y.node.inputs
            if x.node and x.type == y.type:
                main.indices.setdefault(x, main.indices[y])
    handles = []
    if graph.states:
        main.operator("CALL_ONCE", [], [], init_subgraph_index=1)
    for at, state in enumerate(graph.states):
        initial = start.tensor(const(state.initial, state.value.type.element))
        start.operator("ASSIGN_VARIABLE", [start.variable(f"state_{at}"), initial], [])
        handles.append(main.variable(f"state_{at}"))
        main.operator("READ_VARIABLE", handles[-1:], [main.tensor(state.value)])
    for node in graph.nodes:
        main.node(node)
    for x, y in dict(zip(graph.outputs, outputs, strict=True)).items():
        if x is not y:
            main.copy(x, y)
    for handle, state in zip(handles, graph.states, strict=True):
        main.operator("ASSIGN_VARIABLE", [handle, main.tensor(state.update)], [])
    subgraphs = [main.table("main", *ports), *([start.table("initialize")] if handles else [])]
    signature = [
        [
            _table("TensorMap", name=name, tensor_index=at)
            for name, at in dict(zip((x.name for x in side), indices, strict=True)).items()
        ]
        for side, indices in zip((graph.inputs, outputs), ports, strict=True)
    ]
    return _serialize(file, subgraphs, *signature)


def _serialize(
    file: _File, subgraphs: list[Table], inputs: list[Table], outputs: list[Table]
) -> bytes:
    size = sum(len(data or b"") for data in file.buffers)
    if size > _MOST_BYTES:
        raise LimitError(f"the weights take {size} bytes, but a TFLite file holds less than 2 GiB")
    codes = []
    for name, version in file.codes.items():
        code = getattr(tflite.BuiltinOperator, name)
        fields = {"builtin_code": code, "deprecated_builtin_code": min(code, 127)}
        codes.append(_table("OperatorCode", version=version, **fields))
    model = _table(
        "Model",
        version=3,
        description="qnn",
        buffers=[_table("Buffer", data=data) for data in file.buffers],
        operator_codes=codes,
        subgraphs=subgraphs,
        signature_defs=[
            _table("SignatureDef", signature_key=SIGNATURE, inputs=inputs, outputs=outputs)
        ],
    )
    builder = flatbuffers.Builder(size + 2**16)
    builder.Finish(model.write(builder), b"TFL3")
    return bytes(builder.Output())

"""From a graph to the bytes of a TFLite file."""

from collections.abc import Sequence

import flatbuffers
import tflite

from qnn.errors import LimitError, UnsupportedError
from qnn.export.tflite.builtin import Builtin
from qnn.export.tflite.lowering import to_builtins
from qnn.export.tflite.subgraph import File, Subgraph
from qnn.export.tflite.tables import Table, table_of
from qnn.ir import Graph, Value, const
from qnn.transform.specialization import with_batch_of_one

SIGNATURE = "serving_default"
#: A FlatBuffer's offsets are signed 32-bit numbers. The tables need a little of that.
_MOST_BYTES = 2**31 - 2**24


def export_tflite(graph: Graph) -> bytes:
    """Serialize a graph. An open first dimension is written as 1."""
    for value in graph.values():
        if (qtype := value.qtype) and (qtype.block or (qtype.bits < 8 and value.data is None)):
            raise UnsupportedError(
                f"cannot write {value} to TFLite: it has blocks, or is computed in under 8 bits"
            )
    graph = to_builtins(with_batch_of_one(graph))
    file = File()
    main, start = Subgraph(file), Subgraph(file)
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
    inputs, results = _by_name(graph.inputs, ports[0]), _by_name(outputs, ports[1])
    return _serialize(file, subgraphs, inputs, results)


def _by_name(values: Sequence[Value], indices: Sequence[int]) -> list[Table]:
    named = {x.name: at for x, at in zip(values, indices, strict=True)}
    return [table_of("TensorMap", name=name, tensor_index=at) for name, at in named.items()]


def _serialize(
    file: File, subgraphs: list[Table], inputs: list[Table], outputs: list[Table]
) -> bytes:
    size = sum(len(data or b"") for data in file.buffers)
    if size > _MOST_BYTES:
        raise LimitError(f"the weights take {size} bytes, but a TFLite file holds less than 2 GiB")
    codes = []
    for name, version in file.codes.items():
        code = getattr(tflite.BuiltinOperator, name)
        fields = {"builtin_code": code, "deprecated_builtin_code": min(code, 127)}
        codes.append(table_of("OperatorCode", version=version, **fields))
    model = table_of(
        "Model",
        version=3,
        description="qnn",
        buffers=[table_of("Buffer", data=data) for data in file.buffers],
        operator_codes=codes,
        subgraphs=subgraphs,
        signature_defs=[
            table_of("SignatureDef", signature_key=SIGNATURE, inputs=inputs, outputs=outputs)
        ],
    )
    builder = flatbuffers.Builder(size + 2**16)
    builder.Finish(model.write(builder), b"TFL3")
    return bytes(builder.Output())

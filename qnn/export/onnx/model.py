"""From a graph to the bytes of an ONNX file."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from qnn.errors import InputError, LimitError
from qnn.export.onnx.emission import write_graph
from qnn.export.onnx.preparation import GUARD_FLOATS, JOIN_LAYERS
from qnn.export.onnx.scope import MICROSOFT, Names, Scope, declaration
from qnn.export.onnx.writer import FileTensor, Job, Writer, plain
from qnn.ir import Dim, Graph, Value
from qnn.ir.graph import bodies
from qnn.rewrite.pipeline import run
from qnn.transform.joining import JOIN_REQUANTIZES

_FORMS = ("qdq", "qoperator")

_OPSET = 19
_OPSET_WITH_16_BITS = 21
_IR_VERSIONS = {_OPSET: 9, _OPSET_WITH_16_BITS: 10}


def export_onnx(graph: Graph, form: str = "qdq", exact: bool = True) -> bytes:
    """Serialize a graph, and warn of each reason why ONNX Runtime's results may differ."""
    if form not in _FORMS:
        raise InputError(f"form is {form!r}; expected {' or '.join(map(repr, _FORMS))}")
    graph = run([*([GUARD_FLOATS] if exact else []), JOIN_REQUANTIZES, JOIN_LAYERS], graph)
    opset = _OPSET_WITH_16_BITS if _has_16_bits(graph) else _OPSET
    qoperator = form == "qoperator"
    job = Job(qoperator, exact, opset, unsigned=exact and qoperator)
    model = _model(graph, job)
    messages = []
    if not job.unsigned and (job.stays_signed or _has_unpaired_int8(model.graph)):
        if exact:
            job = Job(qoperator, exact, opset, unsigned=True)
            model = _model(graph, job)
        elif job.stays_signed or not qoperator:
            messages.append("ONNX Runtime runs some int8 ops in float, so results may differ")
    for caveat, labels in job.caveats.items():
        others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        messages.append(f"{caveat}, so results may differ: {labels[0]}{others}")
    if graph.states:
        messages.append("ONNX has no state; it becomes extra inputs and outputs, to be fed back")
    for message in messages:
        warnings.warn(message, stacklevel=3)
    _narrow_ports(model.graph, graph.notes.half_ports)
    return bytes(model.SerializeToString())


def _narrow_ports(graph: onnx.GraphProto, halves: Mapping[str, str]) -> None:
    """Give these float32 inputs and outputs their 16-bit types, behind casts."""
    names = Names({name for node in _all_nodes(graph.node) for name in (*node.input, *node.output)})
    inner: dict[str, str] = {}
    before, after = list[NodeProto](), list[NodeProto]()
    for ports, casts in ((graph.input, before), (graph.output, after)):
        for port in ports:
            declared = port.type.tensor_type
            if port.name not in halves or declared.elem_type != TensorProto.FLOAT:
                continue
            declared.elem_type = TensorProto.DataType.Value(halves[port.name].upper())
            if port.name not in inner:
                wide = inner[port.name] = names.fresh(f"{port.name}_float32")
                ends = (port.name, wide) if casts is before else (wide, port.name)
                to = TensorProto.FLOAT if casts is before else declared.elem_type
                casts.append(helper.make_node("Cast", ends[:1], ends[1:], f"{wide}/cast", to=to))
    if inner:
        _rename(graph.node, inner)
        nodes = [*before, *graph.node, *after]
        graph.ClearField("node")
        graph.node.extend(nodes)


def _has_16_bits(graph: Graph) -> bool:
    wide = any(x.qtype and x.dtype.itemsize == 2 for x in graph.values())
    return wide or any(_has_16_bits(body) for node in graph.nodes for body in bodies(node.op))


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _int8_constants(graph: onnx.GraphProto) -> set[str]:
    return {each.name for each in graph.initializer if each.data_type == TensorProto.INT8}


def _quantizes_to_int8(body: onnx.GraphProto) -> bool:
    signed = _int8_constants(body)
    return any(node.op_type == "QuantizeLinear" and node.input[2] in signed for node in body.node)


def _has_unpaired_int8(graph: onnx.GraphProto) -> bool:
    """ONNX Runtime fuses int8 only where each quantize feeds one dequantize, with one reader."""
    signed = _int8_constants(graph)
    constants = {each.name for each in graph.initializer}
    reads = Counter(name for node in _all_nodes(graph.node) for name in node.input)
    reads.update(output.name for output in graph.output)
    # Equal quantizes of one tensor are merged, which gives the one that is left two readers.
    twins = Counter(tuple(node.input) for node in graph.node if node.op_type == "QuantizeLinear")
    if any(count > 1 and inputs[2] in signed for inputs, count in twins.items()):
        return True
    unmatched = {}
    for node in graph.node:
        if any(_quantizes_to_int8(attribute.g) for attribute in node.attribute):
            return True
        if node.op_type == "QuantizeLinear" and node.input[2] in signed:
            unmatched[node.output[0]] = node.input[1:]
        elif node.op_type == "DequantizeLinear" and node.input[2] in signed:
            alone = reads[node.input[0]] == reads[node.output[0]] == 1
            paired = alone and unmatched.pop(node.input[0], None) == node.input[1:]
            if not paired and node.input[0] not in constants:
                return True
    return bool(unmatched)


def _model(graph: Graph, job: Job) -> ModelProto:
    names = Names({value.name for value in (*graph.inputs, *graph.outputs)})
    sources = [value.name or names.fresh("input") for value in graph.inputs]
    states = [names.fresh(state.value.name or "state") for state in graph.states]
    results = [value.name for value in graph.outputs] + [names.fresh(f"{s}_next") for s in states]
    w = Writer(job, Scope(names, _open_sizes(graph, sources)))
    sources += states
    for name, value in zip(sources, graph.sources, strict=True):
        w.held[value] = FileTensor(name, plain(value.rank))
    written = [w.get(value) for value in write_graph(w, graph, graph.sources)]
    _name_results(w.add, dict(zip(results, written, strict=True)))
    # An input with an initializer may be left out, which starts the state afresh.
    initial = [state.initial for state in graph.states]
    constants = w.add.initializers + list(map(numpy_helper.from_array, initial, states))
    size = sum(x.ByteSize() for x in constants) + sum(x.ByteSize() for x in w.add.nodes)
    if size > onnx.checker.MAXIMUM_PROTOBUF:
        raise LimitError(f"the model takes {size} bytes, but an ONNX file holds less than 2 GiB")
    inputs, outputs = map(declaration, sources, graph.sources), _declared(results, graph.results)
    body = helper.make_graph(w.add.nodes, "qnn", list(inputs), outputs, constants)
    opsets = [helper.make_opsetid("", job.opset)]
    if any(node.domain for node in _all_nodes(body.node)):
        opsets.append(helper.make_opsetid(MICROSOFT, 1))
    version = _IR_VERSIONS[job.opset]
    return helper.make_model(body, opset_imports=opsets, ir_version=version, producer_name="qnn")


def _declared(names: list[str], values: Iterable[Value]) -> list[onnx.ValueInfoProto]:
    """A value that the graph returns twice is one output."""
    return [declaration(*entry) for entry in dict(zip(names, values, strict=True)).items()]


def _open_sizes(graph: Graph, names: list[str]) -> dict[str, tuple[str, int | None]]:
    found: dict[str, tuple[str, int | None]] = {}
    for name, value in zip(names, graph.inputs, strict=True):
        for axis, size in enumerate(value.shape):
            if isinstance(size, Dim) and size.name:
                found.setdefault(size.name, (name, axis))
    return found


def _name_results(scope: Scope, tensors: dict[str, str]) -> None:
    """Give each of these tensors the name that it is listed under."""
    computed = {name for node in scope.nodes for name in node.output}
    renamed: dict[str, str] = {}
    for wanted, name in tensors.items():
        if name in computed and name not in renamed:
            renamed[name] = wanted
        elif name != wanted:
            scope.nodes.append(helper.make_node("Identity", [name], [wanted], wanted))
    _rename(scope.nodes, renamed)


def _rename(nodes: Iterable[NodeProto], renamed: Mapping[str, str]) -> None:
    for node in _all_nodes(nodes):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]

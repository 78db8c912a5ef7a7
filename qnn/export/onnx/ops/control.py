"""The branch, the loop, and sizes that data defines."""

from collections.abc import Sequence

import attrs
from onnx import GraphProto, ValueInfoProto, helper

from qnn.dtypes import BOOL, INT64
from qnn.export.onnx.emission import Answer, b, emits, write_graph
from qnn.export.onnx.preparation import origin
from qnn.export.onnx.scope import Scope, declaration
from qnn.export.onnx.writer import FileTensor, Writer, plain
from qnn.ir import Dim, Graph, Node, Tensor, Value
from qnn.op import prim
from qnn.op.quantized.quantization import Dequantize


@emits(prim.DefineSize)
def define_size(w: Writer, op: prim.DefineSize, node: Node) -> Answer:
    (x,) = node.inputs
    size = w.add.cast(w.get(x), x.dtype, INT64)
    w.add.open_sizes[op.size] = size, None
    return FileTensor(size, ())


@emits(prim.Check)
def check(w: Writer, op: prim.Check, node: Node) -> Answer:
    """ONNX has no assertion, but an index out of range is an error."""
    x, condition = node.inputs
    return b.gather(b.reshape(x, (1, *x.shape)), b.cast(condition ^ True, INT64), 0)


@attrs.define
class _Body:
    """A subgraph that is being written. It sees the tensors of the graph around it."""

    w: Writer
    inputs: list[ValueInfoProto] = attrs.Factory(list)

    @staticmethod
    def within(w: Writer) -> "_Body":
        scope = Scope(w.add.names, dict(w.add.open_sizes), is_loop=True, hint=w.add.hint)
        return _Body(Writer(w.job, scope))

    def input(self, like: Value) -> Value:
        value = Value(like.type)
        self.inputs.append(declaration(self.w.add.names.fresh(like.name or "step"), value))
        return self.holding(value, self.inputs[-1].name)

    def holding(self, value: Value, tensor: str) -> Value:
        self.w.held[value] = FileTensor(tensor, plain(value.rank))
        return value

    def captured(self, w: Writer, outer: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        values = [Value(inner.type, data=x.data) for x, inner in zip(outer, like, strict=True)]
        for x, value in zip(outer, values, strict=True):
            if x.data is None:
                # ONNX Runtime aborts on copying a quantize to a tensor that a subgraph reads.
                source = origin(x)
                exposed = source is not None and isinstance(source.op, Dequantize)
                self.holding(value, w.add.barrier(w.get(x), x.dtype) if exposed else w.get(x))
        return values

    def graph(self, results: Sequence[Value]) -> GraphProto:
        add = self.w.add
        outputs = [declaration(add("Identity", self.w.get(x)), x) for x in results]
        return helper.make_graph(add.nodes, "body", self.inputs, outputs, add.initializers)


def _find_sizes(
    w: Writer, names: Sequence[str], values: Sequence[Value], tensors: Sequence[str]
) -> None:
    for value, tensor in zip(values, tensors, strict=True):
        for axis, size in enumerate(value.shape):
            if isinstance(size, Dim) and size.name is not None and size.name in names:
                w.add.open_sizes[size.name] = tensor, axis


def _held(node: Node, tensors: Sequence[str]) -> list[FileTensor]:
    return [FileTensor(name, plain(x.rank)) for name, x in zip(tensors, node.outputs, strict=True)]


@emits(prim.If)
def branch(w: Writer, op: prim.If, node: Node) -> Answer:
    def written(graph: Graph) -> GraphProto:
        body = _Body.within(w)
        return body.graph(
            write_graph(body.w, graph, body.captured(w, node.inputs[1:], graph.inputs))
        )

    branches = {"then_branch": written(op.then), "else_branch": written(op.otherwise)}
    names = w.add.results("If", [w.get(node.inputs[0])], [x.name for x in node.outputs], **branches)
    _find_sizes(w, op.varying, node.outputs, names)
    return _held(node, names)


@emits(prim.Scan)
def scan(w: Writer, op: prim.Scan, node: Node) -> Answer:
    if op.defines or not op.sequences:
        return _loop(w, op, node)
    stepped, body = op.carries + op.sequences, _Body.within(w)
    sources = [body.input(x) for x in op.body.inputs[:stepped]]
    sources += body.captured(w, node.inputs[stepped:], op.body.inputs[stepped:])
    names = w.add.results(
        "Scan",
        [w.get(x) for x in node.inputs[:stepped]],
        [x.name for x in node.outputs],
        body=body.graph(write_graph(body.w, op.body, sources)),
        num_scan_inputs=op.sequences,
        scan_input_directions=[int(op.reverse)] * op.sequences,
        scan_output_directions=[int(op.reverse)] * (len(node.outputs) - op.carries) or None,
    )
    return _held(node, names)


def _loop(w: Writer, op: prim.Scan, node: Node) -> Answer:
    """A Loop, which carries the number of steps so far after the op's own carries."""
    stepped, body = op.carries + op.sequences, _Body.within(w)
    add, number = body.w.add, Value(Tensor((), INT64))
    step, going = body.input(number), body.input(Value(Tensor((), BOOL)))
    sources = [body.input(x) for x in op.body.inputs[: op.carries]]
    _find_sizes(body.w, op.growing, sources, list(map(body.w.get, sources)))
    counted = add("Add", body.w.get(body.input(number)), add.constant(1, INT64))
    at = body.w.get(step)
    if op.reverse:
        at = add("Sub", add.constant(-1, INT64), at)
    for x, entry in zip(
        node.inputs[op.carries : stepped], op.body.inputs[op.carries :], strict=False
    ):
        sources.append(body.holding(Value(entry.type), add("Gather", w.get(x), at)))
    sources += body.captured(w, node.inputs[stepped:], op.body.inputs[stepped:])
    results = write_graph(body.w, op.body, sources)
    results.insert(op.carries, body.holding(Value(number.type), counted))
    limit = "" if op.length is None else w.add("Squeeze", w.add.sizes([op.length]))
    carries = [w.get(x) for x in node.inputs[: op.carries]]
    names = w.add.results(
        "Loop",
        [limit, carries[0] if op.steps else "", *carries, w.add.constant(0, INT64)],
        [*(x.name for x in node.outputs[: op.carries]), *[""] * (len(results) - op.carries)],
        body=body.graph([results[0] if op.steps else going, *results]),
    )
    count = names.pop(op.carries)
    _find_sizes(w, op.growing, node.outputs[: op.carries], names[: op.carries])
    if op.steps:
        w.add.open_sizes[op.steps] = count, None
    for index, x in enumerate(node.outputs[op.carries :], op.carries):
        if op.reverse:
            names[index] = w.add(
                "Slice", names[index], *(w.add.sizes([n]) for n in (-1, -(2**62), 0, -1))
            )
        # After no steps, a runtime has not seen the shape of an entry.
        names[index] = w.add(
            "Reshape", names[index], w.add.sizes(x.shape), name=x.name, allowzero=1
        )
    return _held(node, names)

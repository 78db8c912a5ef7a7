"""The loop."""

from onnx import helper

from qnn.export.onnx.emission import Answer, b, emits, write_graph
from qnn.export.onnx.scope import Scope, declaration
from qnn.export.onnx.writer import Held, Writer, plain
from qnn.ir import Graph, Node, Tensor, Value
from qnn.op import prim


@emits(prim.Scan)
def scan(w: Writer, op: prim.Scan, node: Node) -> Answer:
    stepped = op.carries + op.sequences
    if not op.sequences:
        return _counted(op, node)
    inner = Writer(w.job, Scope(w.add.names, w.add.open_sizes, is_loop=True, hint=w.add.hint))
    sources, inputs = [], []
    for index, (outer, declared) in enumerate(zip(node.inputs, op.body.inputs, strict=True)):
        source = Value(declared.type, data=outer.data if index >= stepped else None)
        sources.append(source)
        if index < stepped:
            inputs.append(declaration(w.add.names.fresh(declared.name or "step"), source))
            inner.held[source] = Held(inputs[-1].name, plain(source.rank))
        elif source.data is None:
            inner.held[source] = Held(w.get(outer), plain(source.rank))
    results = write_graph(inner, op.body, sources)
    outputs = [declaration(inner.add("Identity", inner.get(x)), x) for x in results]
    names = w.add.results(
        "Scan",
        [w.get(x) for x in node.inputs[:stepped]],
        [x.name for x in node.outputs],
        body=helper.make_graph(inner.add.nodes, "step", inputs, outputs, inner.add.initializers),
        num_scan_inputs=op.sequences,
        scan_input_directions=[int(op.reverse)] * op.sequences,
        scan_output_directions=[int(op.reverse)] * (len(results) - op.carries) or None,
    )
    return [Held(name, plain(x.rank)) for name, x in zip(names, node.outputs, strict=True)]


def _counted(op: prim.Scan, node: Node) -> tuple[Value, ...]:
    """ONNX takes the number of steps from a sequence, so give the loop one."""
    counter, at, inputs = b.iota(op.length), op.carries, op.body.inputs
    body = Graph([*inputs[:at], Value(Tensor((), counter.dtype)), *inputs[at:]], op.body.outputs)
    loop = prim.Scan(body, op.length, at, 1, op.reverse)
    return loop.apply(*node.inputs[:at], counter, *node.inputs[at:])

"""What became of the file's node names, and of the names of tensors that were fused away."""

from collections import defaultdict

from qnn.frontend.onnx.file.protos import GraphProto
from qnn.ir import Graph


def with_aliases(graph: Graph, source: GraphProto) -> Graph:
    """Let the names of each of the file's nodes stand for the values that it ended up in."""
    parts: dict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        parts[node.name].append(node.name)
        # A step within one of the file's nodes is named after its result, as in "Y/lstm".
        result, _, step = node.name.rpartition("/")
        if result and step.startswith(node.op.name.partition(".")[2]):
            parts[result].append(node.name)
    heirs: dict[str, list[str]] = {}
    aliases: dict[str, list[str]] = {}
    for original in reversed(source.node):
        results = [name for name in original.output if name]
        kept = [part for name in results for part in parts[name]]
        kept = kept or next((heirs[name] for name in results if name in heirs), [])
        if kept:
            heirs.update(dict.fromkeys(original.input, kept))
            aliases.update(dict.fromkeys(filter(None, (original.name, *results)), kept))
    return Graph(
        graph.inputs, graph.outputs, graph.states, aliases=aliases, definitions=graph.definitions
    )

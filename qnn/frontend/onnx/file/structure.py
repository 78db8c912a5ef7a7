"""The structure of a file: its opsets, its operators, and the order of its nodes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from google.protobuf.message import DecodeError

from qnn.errors import ModelError, UnsupportedError
from qnn.files import Contents
from qnn.frontend.onnx.file import initializers
from qnn.frontend.onnx.file.protos import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
)

#: The newest that the converters know, whichever release of the onnx package is installed.
_NEWEST_OPSET = 29


def parse_model(data: Contents) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(initializers.as_external(memoryview(data)))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"not an ONNX model, or a damaged one: {error}") from None
    if not model.graph.output:
        raise ModelError("not an ONNX model, or a damaged one: it has no graph with outputs")
    return model


def checked_name(name: str | bytes) -> str:
    """Protobuf hands out bytes for a string that is not UTF-8."""
    if isinstance(name, bytes):
        raise ModelError(f"the name {name!r} is not UTF-8")
    return name


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else checked_name(name)


def operator_name(domain: str, op_type: str) -> str:
    return f"{domain}.{checked_name(op_type)}" if domain_of(domain) else checked_name(op_type)


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    versions = {domain_of(entry.domain): entry.version for entry in imports}
    if not 1 <= versions.get("", 1) <= _NEWEST_OPSET:
        raise UnsupportedError(f"opset {versions['']} is unknown; the newest is {_NEWEST_OPSET}")
    return versions


def label(node: NodeProto) -> str:
    """The node, as an error message names it."""
    return f"{node.op_type} {node.name or next(iter(node.output), '')!r}"


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: NodeProto) -> set[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {entry.name for entries in (graph.input, graph.initializer) for entry in entries}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {entry.name for entry in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def execution_order(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` need: in the file's order, except where that runs one too early."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"the tensor {name!r} is written twice")
            producers[name] = index
    waits: dict[int, set[int]] = {}
    readers: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {producers[n] for n in names_read(nodes[index]) if n in producers}
            for source in waits[index]:
                readers.setdefault(source, []).append(index)
                pending.append(source)
    ready = sorted(index for index, sources in waits.items() if not sources)
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers.get(index, ()):
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(waits):
        stuck = min(index for index, sources in waits.items() if sources)
        raise ModelError(f"the graph has a cycle, which {label(nodes[stuck])} depends on")
    return ordered

"""Show a model's layers, scales and op support, or the compiler's work on it."""

import argparse
import collections
from typing import Any

import qnn
from qnn.cli import arguments, output, stages
from qnn.ir import Graph, Node, Value
from qnn.transform.rescales import free_standing_rescales


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_target(parser)
    parser.add_argument(
        "--stage",
        metavar="NAME",
        help="print the IR after a pass, the rules' trace, LLVM IR or assembly; "
        "'list' names the stages",
    )


def run(args: argparse.Namespace) -> None:
    if args.stage is not None:
        text = stages.text_of(args.stage, lambda: arguments.load_model(args), args.target)
        if args.json:
            output.show_json({"model": args.model, "stage": args.stage, "text": text})
        else:
            output.show(text)
        return
    try:
        graph = arguments.load_model(args)
    except qnn.UnsupportedError as error:
        report: dict[str, Any] = {"model": args.model, "supported": False, "reason": str(error)}
        output.show_json(report) if args.json else output.show(f"Supported: no. {error}")
        return
    report = {"model": args.model, **_support(graph, args.target), **_contents(graph)}
    if args.json:
        output.show_json(report)
    else:
        _show(graph, report)


def _support(graph: Graph, target: str) -> dict[str, Any]:
    """Every primitive compiles, so a graph is supported if each of its ops can be lowered."""
    try:
        pinned = stages.pinned_sizes(graph, target)
    except qnn.UnsupportedError as error:
        return {"supported": False, "reason": str(error)}
    open_sizes = {name: pinned.get(name) for name in arguments.usual_sizes(graph)}
    return {"supported": True, "reason": None, "open_sizes": open_sizes}


def _contents(graph: Graph) -> dict[str, Any]:
    constants = {id(v.data): v.data.nbytes for v in graph.values() if v.data is not None}
    return {
        "inputs": [output.describe(value) for value in graph.inputs],
        "outputs": [output.describe(value) for value in graph.outputs],
        "states": [output.describe(state.value) for state in graph.states],
        "constant_bytes": sum(constants.values()),
        "ops": dict(collections.Counter(node.op.name for node in graph.nodes).most_common()),
        "rescales": [
            {"name": node.name or node.inputs[0].name, "reason": reason}
            for node, reason in free_standing_rescales(graph).items()
        ],
        "layers": [
            {
                "name": name,
                "op": node.op.name,
                "arithmetic": arithmetic_of(node),
                "inputs": [output.describe(value) for value in node.inputs],
                "outputs": [output.describe(value) for value in node.outputs],
            }
            for node, name in _layer_names(graph).items()
        ],
    }


def _layer_names(graph: Graph) -> dict[Node, str]:
    """A node without a name, such as an accumulator's, is part of the layer that reads it."""
    names, users = {node: node.name for node in graph.nodes}, graph.users()
    for node in reversed(graph.nodes):
        if not node.name and (readers := users.get(node.outputs[0])):
            names[node] = names[readers[0]]
    return names


def arithmetic_of(node: Node) -> str:
    """Whether a node computes in "float" or "integer", "converts" between them, or "moves"."""
    if node.op.name.startswith("prim.") and node.op.shares_parameters:
        return "moves"
    if getattr(node.op, "x_block", None):
        return "integer"
    reads, writes = (
        any(value.dtype.kind == "f" for value in values if value.data is None)
        for values in (node.inputs, node.outputs)
    )
    if reads == writes or node.op.name.startswith("nn."):
        return "float" if reads or writes else "integer"
    return "converts"


def _show(graph: Graph, report: dict[str, Any]) -> None:
    layers = [
        (output.shortened(name), node.op.name, arithmetic_of(node), *_cells(node.outputs[0]))
        for node, name in _layer_names(graph).items()
    ]
    groups = {
        "input": graph.inputs,
        "output": graph.outputs,
        "state": [state.value for state in graph.states],
    }
    ends = [(role, v.name, *_cells(v)) for role, values in groups.items() for v in values]
    types = ["type", "scale", "zero point"]
    output.show(output.table(["layer", "op", "arithmetic", *types], layers) + "\n")
    output.show(output.table(["", "name", *types], ends) + "\n")
    floats = collections.Counter(n.op.name for n in graph.nodes if arithmetic_of(n) == "float")
    output.show(f"Ops: {output.counts_text(report['ops'])}")
    output.show(f"In float: {output.counts_text(dict(floats.most_common()))}")
    for rescale in report["rescales"]:
        output.show(f"Free-standing rescale {rescale['name']!r}: {rescale['reason']}")
    for name, why in report.get("open_sizes", {}).items():
        how = f"compiled for each value, since {why}" if why else "a run-time argument"
        output.show(f"Open size {name!r}: {how}")
    output.show(f"Constants: {output.size_text(report['constant_bytes'])}")
    output.show("Supported: yes" if report["supported"] else f"Supported: no. {report['reason']}")


def _cells(value: Value) -> tuple[str, str, str]:
    def span(numbers: Any, style: str) -> str:
        ends = [numbers] if isinstance(numbers, int | float) else [numbers.min(), numbers.max()]
        return "..".join(dict.fromkeys(format(end, style) for end in ends))

    shape = f"{value.dtype}{list(value.shape)}"
    if value.qtype is None:
        return shape, "", ""
    return shape, span(value.qtype.scale, ".6g"), span(value.qtype.zero_point, "d")

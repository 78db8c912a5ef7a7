"""The IR as readable text."""

from __future__ import annotations

import enum
import textwrap
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

if TYPE_CHECKING:
    from qnn.ir.graph import Graph
    from qnn.ir.node import Op, Value


def format_graph(graph: Graph) -> str:
    labels: dict[Value, str] = {}
    taken: set[str] = set()

    def define(value: Value) -> str:
        label = value.name
        if not label or label in taken:
            label = f"{label}#{len(labels)}" if label else str(len(labels))
        taken.add(label)
        labels[value] = f"%{label}"
        return f"%{label}: {value.type}"

    def use(value: Value) -> str:
        if value not in labels and value.data is not None:
            if value.data.ndim == 0 and value.qtype is None:
                return str(value.data)
            lines.append(f"const {define(value)}")
        return labels[value]

    header = f"graph({', '.join(map(define, graph.inputs))}) {{"
    lines = [f"state {define(state.value)}" for state in graph.states]
    for node in graph.nodes:
        operands = ", ".join([use(value) for value in node.inputs])
        results = ", ".join(map(define, node.outputs))
        lines.append(f"{results} = {node.op.name}({operands}){format_attrs(node.op)}")
    for state in graph.states:
        lines.append(f"update {use(state.value)} = {use(state.update)}")
    lines.append(f"return {', '.join([use(value) for value in graph.outputs])}")
    return "\n".join([header, textwrap.indent("\n".join(lines), "  "), "}"])


def format_attrs(op: Op) -> str:
    """The attrs that differ from their defaults."""
    shown = []
    for field in attrs.fields(type(op)):  # type: ignore[arg-type]
        value = getattr(op, field.name)
        if isinstance(value, np.ndarray) or value != field.default:
            shown.append(f"{field.name}={_format_attr(value)}")
    return f" {{{', '.join(shown)}}}" if shown else ""


def _format_attr(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple | bytes) and len(value) > 16:
        return f"({len(value)} entries)"
    return str(value)

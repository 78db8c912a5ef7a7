"""The emitters, by op, and the walk that applies them.

An op without an emitter is written through its lowering, so that any op can be exported.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from qnn.errors import GraphError, UnsupportedError
from qnn.export.onnx.writer import FileTensor, Writer
from qnn.ir import Graph, Node, Op, Value, const, dims
from qnn.ir.graph import bodies, sizes_used
from qnn.ir.node import next_serial
from qnn.ir.rewrite import rebuild, replay
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.rewrite.lowering import Lowerer
from qnn.rewrite.outcome import checked
from qnn.transform.canonicalization import constant_value

#: The tensors that were written; or values, built from other ops, to write instead; or None, to
#: write the op's lowering.
Answer: TypeAlias = FileTensor | Value | Sequence[FileTensor] | Sequence[Value] | None
Emitter = TypeVar("Emitter", bound=Callable[[Writer, Any, Node], Answer])

b = Builder()
_EMITTERS: dict[type[Op], Callable[[Writer, Any, Node], Answer]] = {}


def emits(*ops: type[Op]) -> Callable[[Emitter], Emitter]:
    """Register `function(writer, op, node)`."""

    def register(function: Emitter) -> Emitter:
        _EMITTERS.update(dict.fromkeys(ops, function))
        return function

    return register


def write_graph(w: Writer, graph: Graph, sources: Sequence[Value]) -> list[Value]:
    """Write the graph's nodes over values that `w` holds, and return those of its results."""
    memo = dict(zip(graph.sources, sources, strict=True))
    replay(graph.nodes, memo, _Walk(w).visit)
    return [memo.get(value, value) for value in graph.results]


class _Walk(Lowerer):
    """Lowers until an emitter takes the node. Only writing it tells whether one does."""

    def __init__(self, w: Writer) -> None:
        super().__init__()
        self.w = w

    def stays(self, node: Node) -> bool:
        return False

    def visit(self, old: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        node = rebuild(old, operands)[0].node
        assert node is not None
        for source, result in zip(old.outputs, node.outputs, strict=True):
            result.name = source.name
        if folded := _folded(node):
            return [folded]
        self.w.add.hint = node.name or self.w.add.hint
        mark, emitter = next_serial(), _EMITTERS.get(type(node.op))
        answer = emitter(self.w, node.op, node) if emitter else None
        if answer is None:
            try:
                return self.expand(node, node.inputs)
            except GraphError as error:
                raise UnsupportedError(f"cannot export {node.label} to ONNX: {error}") from None
        results = [answer] if isinstance(answer, FileTensor | Value) else answer
        if values := [result for result in results if isinstance(result, Value)]:
            return self.resume(node, checked(node, "its emitter", values), mark)
        tensors = [result for result in results if isinstance(result, FileTensor)]
        self.w.held.update(zip(node.outputs, tensors, strict=True))
        return node.outputs

    def resume(self, node: Node, results: tuple[Value, ...], mark: int) -> tuple[Value, ...]:
        for old, new in zip(node.outputs, results, strict=True):
            if new.serial > mark and not new.name:
                new.name = old.name  # now, since the file takes the name as it is written
        return super().resume(node, results, mark)

    def refusal(self, node: Node, reasons: str) -> UnsupportedError:
        operands = ", ".join(str(x.type) for x in node.inputs)
        return UnsupportedError(f"ONNX cannot express {node.label} of {operands}")


def _folded(node: Node) -> Value | None:
    """A primitive of constants as a constant, unless that would be much larger than they are."""
    arrays = [x.data for x in node.inputs if x.data is not None]
    if not isinstance(node.op, prim.Primitive) or len(arrays) < len(node.inputs):
        return None
    result = node.outputs[0]
    if bodies(node.op) or node.op.defines or sizes_used(node):
        return None
    size = sum(array.nbytes for array in arrays)
    if math.prod(dims.static(result.shape)) * result.dtype.itemsize > max(size, 4096):
        return None
    data = constant_value(result)
    name = result.name or next((x.name for x in node.inputs), "")
    return None if data is None else const(data, result.qtype, name=name)

"""Lowers a graph until all of it is builtin operators."""

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import tflite

from qnn.errors import GraphError, UnsupportedError
from qnn.export.tflite import elementwise, layers, movement
from qnn.export.tflite.builtin import RULES, Builtin
from qnn.ir import Graph, Node, Op, Value, const, dims
from qnn.ir.rewrite import inline, rewrite
from qnn.op import prim
from qnn.op.builder import Builder, Declined
from qnn.op.lowering import Lowering
from qnn.resources import limits
from qnn.rewrite import constant, match, once
from qnn.rewrite.driver import Pass, Rewriter
from qnn.rewrite.lowering import Lowerer
from qnn.rewrite.outcome import Answer
from qnn.rewrite.pipeline import run
from qnn.transform.canonicalization import constant_value
from qnn.transform.joining import JOIN_REQUANTIZES

__all__ = ["elementwise", "layers", "movement", "to_builtins"]

#: A constant that would grow beyond this is computed by the file.
_MOST_FOLDED_BYTES = 2**20

_MERGE_OPERATORS = Pass("merge_tflite_operators")


def to_builtins(graph: Graph) -> Graph:
    """A graph of `Builtin` nodes, and of identities that give a tensor another name or QType."""
    joined = run([JOIN_REQUANTIZES], graph)
    return run([_MERGE_OPERATORS], rewrite(joined, _ToBuiltins().visit))


class _ToBuiltins(Lowerer):
    """An op without an operator is written through its lowering, if operators can express that."""

    #: The node of the source that is being lowered.
    source: Node | None = None

    def stays(self, node: Node) -> bool:
        retypes = isinstance(node.op, prim.Identity) and node.inputs[0].data is None
        return retypes or isinstance(node.op, Builtin)

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if not self.active:
            self.source = node
        if isinstance(node.op, Builtin):
            return None
        if all(x.data is not None for x in operands) and (folded := _folded(node, operands)):
            return [folded]
        return super().visit(node, operands)

    def step(
        self,
        node: Node,
        operands: Sequence[Value],
        rules: Sequence[Lowering] | None = None,
        builder: Builder | None = None,
    ) -> tuple[Lowering, tuple[Value, ...]] | Declined:
        outcome = super().step(node, operands, RULES.get(type(node.op), []))
        # The steps that a quantized kernel lowers to are no operators, so its reason is final.
        computes = not node.op.shares_parameters and any(
            x.qtype for x in (*operands, *node.outputs)
        )
        if isinstance(outcome, Declined) and not (computes and type(node.op) in RULES):
            with contextlib.suppress(GraphError):
                general = super().step(node, operands)
                return outcome if isinstance(general, Declined) else general
        return outcome

    def refusal(self, node: Node, reasons: str) -> UnsupportedError:
        source = self.source or node
        if node is source and type(node.op) in RULES:
            reason = reasons.partition(" declined: ")[2] or reasons
            return UnsupportedError(f"cannot write {node.label} to TFLite: {reason}")
        return UnsupportedError(
            f"cannot write {source.label} to TFLite: no builtin operator is known for it"
        )


def _folded(node: Node, operands: Sequence[Value]) -> Value | None:
    result = node.outputs[0]
    given = sum(x.data.nbytes for x in operands if x.data is not None)
    size = dims.static([dims.product(result.shape)])[0] * result.dtype.itemsize
    if len(node.outputs) > 1 or size > max(4 * given, _MOST_FOLDED_BYTES):
        return None
    data = constant_value(node.op(*operands))
    name = result.name or next((x.name for x in operands), "")
    return None if data is None else const(data, result.qtype, name=name)


def _unroll(b: Builder, op: prim.Scan, *operands: Value) -> list[Value] | Declined:
    """Accelerators and their compilers take no loops."""
    length = op.length
    if op.steps or not isinstance(length, int) or length == 0:
        return b.decline("only a loop with a fixed number of steps is written")
    limits.check("nodes", length * len(op.body.nodes), "a loop that is unrolled for TFLite")
    carries, rest = operands[: op.carries], operands[op.carries :]
    steps: dict[int, tuple[Value, ...]] = {}
    for at in reversed(range(length)) if op.reverse else range(length):
        entries = [b.reshape(b.slice(x, 0, at, 1), x.shape[1:]) for x in rest[: op.sequences]]
        results = inline(op.body, [*carries, *entries, *rest[op.sequences :]])
        carries, steps[at] = results[: op.carries], results[op.carries :]
    columns = zip(*(steps[at] for at in range(length)), strict=True)
    stacks = [b.concat([b.reshape(x, (1, *x.shape)) for x in each], 0) for each in columns]
    return [*carries, *stacks]


RULES[prim.Scan] = [Lowering(_unroll, None)]

_MADE = match(Builtin, "*operands", name="x")


@_MERGE_OPERATORS.rule(match(Builtin, once(_MADE)))
def fuse_activation(b: Rewriter, op: Builtin, x: Any, operands: tuple[Value, ...]) -> Answer:
    maker = x.node.op
    if (
        op.operator not in elementwise.CLIPS
        or not layers.NO_ACTIVATION.items() <= maker.options.items()
    ):
        return b.decline("it is no clip of an operator that has a fused activation to spare")
    code = getattr(tflite.ActivationFunctionType, op.operator)
    fused: Op = attrs.evolve(maker, options={**maker.options, "fused_activation_function": code})
    return fused(*operands)


@_MERGE_OPERATORS.rule(
    match(Builtin, match(Builtin, "x", "*_", operator="RESHAPE"), "shape", operator="RESHAPE")
)
def merge_reshapes(b: Rewriter, op: Builtin, x: Value, shape: Value) -> Answer:
    return x if x.type == op.result else op(x, shape)


@_MERGE_OPERATORS.rule(match(Builtin, "x", operator="RELU_N1_TO_1"))
def split_unit_clip(b: Rewriter, op: Builtin, x: Value) -> Answer:
    """tflite-micro has this clip only as a fused activation."""
    return elementwise.between_bounds(x, -1.0, 1.0)


_FLATTENED = match(
    Builtin,
    match(Builtin, "x", "axes", operator="TRANSPOSE"),
    "shape",
    operator="RESHAPE",
    name="rows",
)


@_MERGE_OPERATORS.rule(
    match(Builtin, once(_FLATTENED), constant("w"), "bias", operator="FULLY_CONNECTED")
)
def reorder_weights(
    b: Rewriter, op: Builtin, x: Value, axes: Any, shape: Value, rows: Any, w: Any, bias: Value
) -> Answer:
    """A layer that was trained on channels first reads an image with channels last just as well."""
    order = axes.data.tolist()
    if order[0] != 0 or rows.shape != (x.shape[0], w.shape[1]):
        return b.decline("the transpose does not keep each row together")
    data = w.data.reshape(-1, *(x.shape[axis] for axis in order[1:])).transpose(np.argsort(order))
    return op(
        rows.node.op(x, shape), const(data.reshape(w.shape), w.type.element, name=w.name), bias
    )


@_MERGE_OPERATORS.rule(prim.Identity)
def drop_identity(b: Rewriter, op: prim.Identity, x: Value) -> Answer:
    while x.qtype != op.qtype and x.node is not None and isinstance(x.node.op, prim.Identity):
        x = x.node.inputs[0]
    return x if x.qtype == op.qtype else b.decline("it changes the type")

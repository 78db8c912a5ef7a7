"""What comes of trying a rule, be it a rewrite or a lowering: a trace line, and checked results."""

from collections.abc import Callable
from typing import TypeAlias

import attrs

from qnn.errors import GraphError
from qnn.ir import Node, Value, dims, retype
from qnn.ir.rewrite import Results, as_tuple
from qnn.op.builder import Declined

Answer: TypeAlias = Results | Declined


@attrs.frozen
class Attempt:
    """One line of a trace: a rule fired on a node, or declined for a reason."""

    node: str
    rule: str
    declined: str | None = None
    #: The name of the pass.
    stage: str = "canonicalize"

    def __str__(self) -> str:
        outcome = "fired" if self.declined is None else f"declined: {self.declined}"
        return f"{self.node}: {self.rule} {outcome}"


Trace: TypeAlias = Callable[[Attempt], object]


def checked(node: Node, rule: str, answer: object) -> tuple[Value, ...]:
    """The rule's answer, if it has the shapes and dtypes of the node's results."""
    results = as_tuple(answer) if isinstance(answer, Value | tuple | list) else ()
    fits = len(results) == len(node.outputs) and all(
        isinstance(new, Value) and new.dtype == old.dtype and dims.may_match(new.shape, old.shape)
        for old, new in zip(node.outputs, results, strict=True)
    )
    if not fits:
        raise misfit(node, rule, answer)
    return results


def misfit(node: Node, rule: str, answer: object) -> GraphError:
    expected = ", ".join(str(value.type) for value in node.outputs)
    return GraphError(f"{node.op.name}: {rule} returned {answer}; expected {expected}")


def retyped(node: Node, results: tuple[Value, ...]) -> tuple[Value, ...]:
    """The results under the QTypes that the node's users expect."""
    return tuple(
        new if new.qtype == old.qtype else retype(new, old.qtype)
        for old, new in zip(node.outputs, results, strict=True)
    )

"""If. A condition that is known while importing leaves only one branch."""

from collections.abc import Sequence

from qnn.dtypes import BOOL
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common.symbolic import typical
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.converters.math.arithmetic import elementwise
from qnn.frontend.onnx.layout import Bound, Laid, b, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Dim, Size, Value, dims
from qnn.op import nn


def truth(call: OnnxNode, condition: Value) -> Size | None:
    """1 or 0, an expression over open sizes that gives one of them, or None if it takes data."""
    if condition.dtype != BOOL or not dims.may_equal(dims.product(condition.shape), 1):
        raise ModelError(f"the condition is {condition.type}; expected one bool")
    entries = call.scope.folder.entries(condition)
    return None if entries is None else dims.as_size(entries.item())


def _run(call: OnnxNode, taken: bool) -> list[Bound]:
    graphs = call.graph("else_branch"), call.graph("then_branch")
    if any(len(graph.output) != len(call.node.output) for graph in graphs):
        raise ModelError(f"each branch needs {len(call.node.output)} outputs")
    return call.scope.run_branch(graphs[taken])


def _selected(call: OnnxNode) -> list[Bound]:
    """Compute both branches, and pick."""
    condition, results = Laid.of(reshaped(call.value(0), ())), list[Bound]()
    for x, y in zip(_run(call, True), _run(call, False), strict=True):
        if not (isinstance(x, Laid) and isinstance(y, Laid) and x.shape == y.shape):
            raise UnsupportedError(
                "its condition is known only at run time, and its branches give different shapes"
            )
        results.append(elementwise(b.select, condition, x, y))
    return results


def _assumed(call: OnnxNode, condition: Dim) -> list[Bound]:
    """Take the branch that most sizes take, and refuse other sizes when they come."""
    taken = bool(typical(condition))
    complaint = "these sizes take the other branch of an If; pin them with load(..., shapes=...)"
    assume = nn.Assume(condition if taken else 1 - condition, complaint)
    return [
        x.like(assume(x.stored)) if isinstance(x, Laid) else [e.like(assume(e.stored)) for e in x]
        for x in _run(call, taken)
    ]


@converter("If", folds=False)
def branch(call: OnnxNode) -> Sequence[Bound]:
    condition = truth(call, call.value(0))
    if isinstance(condition, int):
        return _run(call, bool(condition))
    if condition is None:
        return _selected(call)
    try:
        return _selected(call)
    except (ModelError, UnsupportedError):
        return _assumed(call, condition)

"""If. A condition that is known while importing leaves only one branch."""

import itertools
from collections.abc import Callable, Sequence

from qnn.dtypes import BOOL
from qnn.errors import ModelError, UnsupportedError
from qnn.frontend.common import control
from qnn.frontend.common.symbolic import typical
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Bound, Permuted, Stack, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.frontend.onnx.scope import Fork
from qnn.ir import Size, Value, dims

#: Each can double the rest of its graph.
_MOST_FORKS = 16


def truth(call: OnnxNode, condition: Value) -> Size | None:
    """1 or 0, an expression over open sizes that gives one of them, or None if it takes data."""
    if condition.dtype != BOOL or not dims.may_equal(dims.product(condition.shape), 1):
        raise ModelError(f"the condition is {condition.type}; expected one bool")
    entries = call.scope.folder.entries(condition)
    return None if entries is None else dims.as_size(entries.item())


def _either(call: OnnxNode, convert: Callable[[bool], list[Bound]], may_fork: bool) -> list[Bound]:
    """One `prim.if`, in which a sequence is as many results as it has items."""
    forms: list[list[int | list[int]]] = []

    def flattened(taken: bool) -> list[Value]:
        given = convert(taken)
        results = [x for x in given if not isinstance(x, Stack)]
        if len(results) < len(given):
            raise UnsupportedError("it gives a sequence whose length is known only at run time")
        forms.append([x.rank if isinstance(x, Permuted) else [e.rank for e in x] for x in results])
        if forms[-1] != forms[0]:
            if may_fork:
                raise Fork(lambda rest: _either(call, lambda arm: rest(convert(arm)), False))
            raise control.Unlike(
                "its branches give different ranks, and its condition is known only at run time"
            )
        return [each.plain for x in results for each in ([x] if isinstance(x, Permuted) else x)]

    known, condition = truth(call, call.value(0)), reshaped(call.value(0), ())
    usual = None if known is None else bool(typical(known))
    flat = map(Permuted.of, control.branch(condition, flattened, call.scope.sizes, usual))
    return [
        next(flat) if isinstance(x, int) else [*itertools.islice(flat, len(x))] for x in forms[0]
    ]


@converter("If", folds=False)
def branch(call: OnnxNode) -> Sequence[Bound]:
    graphs = call.graph("else_branch"), call.graph("then_branch")
    if any(len(graph.output) != len(call.node.output) for graph in graphs):
        raise ModelError(f"each branch needs {len(call.node.output)} outputs")
    if isinstance(known := truth(call, call.value(0)), int):
        return call.scope.run_branch(graphs[bool(known)])
    may_fork = call.scope.source.forks < _MOST_FORKS
    return _either(call, lambda taken: call.scope.run_branch(graphs[taken]), may_fork)

"""Runs a graph of primitives in NumPy. Native code must give the same results."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count

import numpy as np

from qnn.dtypes import Array
from qnn.errors import GraphError, InputError, UnsupportedError
from qnn.ir import Dim, Graph, Node, Shape, Tensor, Value, dims
from qnn.ir.measure import check_elements
from qnn.ir.rewrite import with_sizes
from qnn.op import prim
from qnn.resources import limits


def evaluate(
    node: Node, operands: Sequence[Array], sizes: dict[str, int] | None = None
) -> list[Array]:
    """Return the results of one primitive node. Any sizes that it defines are added to `sizes`."""
    op, outputs, sizes = node.op, node.outputs, {} if sizes is None else sizes
    if not isinstance(op, prim.Primitive):
        raise UnsupportedError(f"{node.label} is not a primitive; canonicalize the graph first")
    if isinstance(op, prim.If):
        results = run(op.then if operands[0] else op.otherwise, operands[1:], sizes)
        _bind(node, op.shapes, results, op.varying, sizes)
        return results
    if isinstance(op, prim.Scan):
        return _scan(node, op, operands, sizes)
    if isinstance(op, prim.Conv | prim.MatMul | prim.Reduce):
        # The order in which NumPy adds floats follows their layout in memory.
        operands = [np.asarray(operand, order="C") for operand in operands]
    if sizes:
        op, outputs = _sized(node, operands, sizes)
    for value in outputs:
        check_elements(value)
    try:
        with np.errstate(all="ignore"):
            result = op.evaluate(*operands)
    except InputError as error:
        raise InputError(f"{node.label}: {error}") from None
    if isinstance(op, prim.DefineSize):
        sizes[op.size] = int(result)
    return [result]


def run(
    graph: Graph, sources: Sequence[Array], sizes: Mapping[str, int] | None = None
) -> list[Array]:
    """Map `graph.sources` (inputs, then state) to `graph.results` (outputs, then next state)."""
    arrays: dict[Value, Array] = dict(zip(graph.sources, sources, strict=True))
    last_reader = {value: node for node in graph.nodes for value in node.inputs}
    kept, known = set(graph.results), dict(sizes or {})

    def read(value: Value) -> Array:
        return arrays[value] if value.data is None else value.data

    for node in graph.nodes:
        results = evaluate(node, [read(value) for value in node.inputs], known)
        arrays.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            if last_reader[value] is node and value not in kept:
                arrays.pop(value, None)
    return [read(value) for value in graph.results]


def _sized(
    node: Node, operands: Sequence[Array], sizes: Mapping[str, int]
) -> tuple[prim.Primitive, tuple[Value, ...]]:
    """The op and its results for these sizes. The type rule, lenient with open ones, runs again."""
    try:
        op = with_sizes(node.op, sizes)
        assert isinstance(op, prim.Primitive)
        return op, op.apply(*(Value(Tensor(x.shape, x.dtype)) for x in operands))
    except GraphError as error:
        raise InputError(f"at {node.name!r}: {error}" if node.name else str(error)) from None


def _bind(
    node: Node,
    shapes: Iterable[Shape],
    arrays: Sequence[Array],
    names: Sequence[str],
    sizes: dict[str, int],
) -> None:
    """Give `names` the sizes of the axes that bear them, and hold the other axes to theirs."""
    for shape, array in zip(shapes, arrays, strict=True):
        for size, actual in zip(shape, array.shape, strict=True):
            if isinstance(size, Dim) and size.name is not None and size.name in names:
                sizes[size.name] = actual
            elif dims.substitute(size, sizes) != actual:
                raise InputError(f"{node.label}: a value has the shape {array.shape}, not {shape}")


def _scan(
    node: Node, op: prim.Scan, operands: Sequence[Array], sizes: dict[str, int]
) -> list[Array]:
    def known(shape: Shape) -> tuple[int, ...]:
        return dims.static(dims.substitute(size, sizes) for size in shape)

    carries = list(operands[: op.carries])
    sequences = operands[op.carries : op.carries + op.sequences]
    invariants = operands[op.carries + op.sequences :]
    shapes = [value.shape for value in op.body.inputs[: op.carries]]
    _bind(node, shapes, carries, op.growing, sizes)
    order: Iterable[int] = count()
    if op.length is not None:
        order = range(*known((op.length,)))[:: -1 if op.reverse else 1]
        whole = [(op.length, *x.shape[1:]) for x in sequences]
        _bind(node, whole, sequences, (), sizes)
    stacked = op.body.outputs[op.carries :]
    stacks: list[list[Array]] = [[] for _ in stacked]
    steps = held = 0
    for step in order:
        if op.steps and not carries[0]:
            break
        entries = [sequence[step, ...] for sequence in sequences]
        results = run(op.body, [*carries, *entries, *invariants], sizes)
        carries, steps = results[: op.carries], steps + 1
        _bind(node, shapes, carries, op.growing, sizes)
        for stack, result in zip(stacks, results[op.carries :], strict=True):
            stack.append(result)
            limits.check("arena_bytes", held := held + result.nbytes, f"what {node.label} stacks")
    if op.steps:
        sizes[op.steps] = steps
    return carries + [
        np.array(stack[:: -1 if op.reverse else 1], x.dtype).reshape(steps, *known(x.shape))
        for stack, x in zip(stacks, stacked, strict=True)
    ]

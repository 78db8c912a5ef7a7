"""Builds branches and loops from functions that convert their subgraphs.

Such a function may use any value from outside. Those that it does use become operands.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qnn.errors import GraphError, InputError, ModelError, UnsupportedError
from qnn.frontend.common.data_sizes import DataSizes, b
from qnn.frontend.common.symbolic import typical
from qnn.ir import Dim, Graph, Node, Shape, Size, Tensor, Value, dims
from qnn.ir.graph import bodies, nodes_needed, sizes_used
from qnn.ir.node import next_serial
from qnn.ir.rewrite import replay
from qnn.op import prim
from qnn.transform.counting import counted

#: The most nodes that compute a constant, if a body is to have its own copy of them.
_MOST_COPIED = 16


class Unlike(UnsupportedError):
    """The results of two branches, or of two steps, differ by more than their sizes."""


def branch(
    condition: Value,
    convert: Callable[[bool], Sequence[Value]],
    sizes: DataSizes,
    usual: bool | None = None,
) -> list[Value]:
    """The results of `convert(True)` or of `convert(False)`, as the bool `condition` says.

    A branch that is ill-formed is an error when it is taken. If shapes alone decide, `usual` is
    what most of them give. A branch that qnn cannot express is then left to that time too.
    """
    mark = next_serial()
    arms: dict[bool, Sequence[Value]] = {}
    errors: list[Exception] = []
    for taken in (False, True) if usual is False else (True, False):
        try:
            results = convert(taken)
            if any(list(map(_kind, results)) != list(map(_kind, other)) for other in arms.values()):
                raise Unlike("its branches give different ranks or dtypes")
            arms[taken] = results
        except (GraphError, InputError, ModelError) as error:
            errors.append(error)
        except UnsupportedError as error:
            if usual is None:
                raise
            errors.append(UnsupportedError(f"{error}; pin the sizes with load(..., shapes=...)"))
    if not arms:
        raise errors[0]
    if errors:
        ((taken, results),) = arms.items()
        check = prim.Check(f"the branch that was taken cannot run: {errors[0]}")
        holds = condition if taken else condition ^ True
        return [check(x, holds) for x in results]

    nodes = {taken: nodes_needed(arms[taken], sizes.definitions, mark) for taken in (True, False)}
    outside = list(dict.fromkeys(x for at in nodes for x in _outside(nodes[at], arms[at])))
    then, otherwise = (_body([], outside, nodes[taken], arms[taken]) for taken in nodes)
    inner, varying = then.defined_sizes | otherwise.defined_sizes, list[str]()

    def joined(one: Size, other: Size) -> Size:
        if one == other and inner.isdisjoint(dims.names(one)):
            return one
        varying.append(sizes.name())
        return Dim.named(varying[-1])

    pairs = zip(then.outputs, otherwise.outputs, strict=True)
    shapes = tuple(tuple(map(joined, x.shape, y.shape)) for x, y in pairs)
    joint = prim.If(then, otherwise, shapes, tuple(varying)).apply(condition, *outside)
    sizes.definitions += joint
    return list(joint)


def loop(
    step: Callable[[list[Value]], Sequence[Value]],
    carries: Sequence[Value],
    sequences: Sequence[Value],
    length: Size | None,
    sizes: DataSizes,
    conditional: bool = False,
) -> list[Value]:
    """A `prim.scan`. `step` takes the carries and entries, and gives the next carries and outputs.

    A `conditional` loop goes on while its first carry is true. What no step changes is computed
    once, outside.
    """
    shapes, growing = [list(x.shape) for x in carries], list[str]()
    while True:
        mark, before = next_serial(), len(growing)
        pairs = zip(shapes, carries, strict=True)
        inputs = [Value(Tensor(shape, x.type.element)) for shape, x in pairs]
        inputs += [Value(Tensor(x.shape[1:], x.type.element)) for x in sequences]
        results = list(step(inputs))
        if list(map(_kind, results[: len(carries)])) != list(map(_kind, carries)):
            raise Unlike("what it carries changes its rank or dtype from step to step")
        _, changing = _stepping(inputs, results, growing, sizes, mark, conditional)
        for shape, x in zip(shapes, results, strict=False):
            for axis, (old, new) in enumerate(zip(shape, x.shape, strict=True)):
                # Files often have two names for one size. The loop checks that those are equal.
                differs = typical(old) != typical(new) or _uses((new,), changing)
                if differs and not _uses((old,), growing):
                    growing.append(sizes.name())
                    shape[axis] = Dim.named(growing[-1])
        if len(growing) == before:
            break

    # An output whose shape only a step can tell is stacked by adding it to a carry that grows.
    count, starts = len(carries), list(carries)
    places = list(range(len(results)))
    for at, x in enumerate(results[count:], count):
        if _uses(x.shape, changing):
            growing += (names := [sizes.name() for _ in range(x.rank + 1)])
            stack = Value(Tensor(names, x.dtype))
            earlier = b.reshape(stack, (stack.shape[0], *x.shape))
            del results[at]
            results.insert(len(starts), b.concat([earlier, b.reshape(b.raw(x), (1, *x.shape))], 0))
            places.insert(len(starts), places.pop(at))
            inputs.insert(len(starts), stack)
            starts.append(b.const(np.zeros([0] * stack.rank), x.dtype))

    nodes, _ = _stepping(inputs, results, growing, sizes, mark, conditional)
    outside = [x for x in _outside(nodes, results) if x not in inputs]
    body = _body(inputs, outside, nodes, results)
    steps = sizes.name("steps") if conditional else None
    op = prim.Scan(body, length, len(starts), len(sequences), False, steps, tuple(growing))
    operands = [*starts, *sequences, *outside]
    last = list(op.apply(*operands))
    if conditional and (known := counted(op, operands)):
        _, last = known
    sizes.definitions += last
    return [last[places.index(at)] for at in range(len(last))]


def _stepping(
    inputs: Sequence[Value],
    results: Sequence[Value],
    growing: Sequence[str],
    sizes: DataSizes,
    mark: int,
    conditional: bool,
) -> tuple[list[Node], set[str]]:
    """The nodes that each step must run, and the sizes that may differ between steps."""
    varying, changing, nodes = set(inputs), set(growing), []
    for node in nodes_needed(results, sizes.definitions, mark):
        depends = varying.intersection(node.inputs) or changing.intersection(sizes_used(node))
        # If no step runs, nothing in the body may fail.
        if depends or (conditional and _may_fail(node)):
            varying.update(node.outputs)
            changing.update(node.op.defines)
            nodes.append(node)
    return nodes, changing


def _uses(shape: Shape, names: Iterable[str]) -> bool:
    return any(dims.names(size).intersection(names) for size in shape)


def _kind(x: Value) -> tuple[int, object]:
    return x.rank, x.dtype


def _may_fail(node: Node) -> bool:
    return isinstance(node.op, prim.Gather | prim.Check | prim.DefineSize) or bool(bodies(node.op))


def _constant_nodes(value: Value) -> set[Node] | None:
    """The few nodes that compute a value from constants alone, as those that dequantize weights."""
    found, pending = set[Node](), [value]
    while pending:
        x = pending.pop()
        if x.data is None and x.node not in found:
            if x.node is None or len(found) == _MOST_COPIED or x.node.op.defines:
                return None
            found.add(x.node)
            pending += x.node.inputs
    return found


def _read(nodes: Sequence[Node], results: Sequence[Value]) -> list[Value]:
    made = set(nodes)
    used = dict.fromkeys([*(x for node in nodes for x in node.inputs), *results])
    return [x for x in used if x.node not in made]


def _outside(nodes: Sequence[Node], results: Sequence[Value]) -> list[Value]:
    return [x for x in _read(nodes, results) if _constant_nodes(x) is None]


def _body(
    inputs: Sequence[Value],
    outside: Sequence[Value],
    nodes: Sequence[Node],
    results: Sequence[Value],
) -> Graph:
    """The nodes as a graph of their own, with weights inside it, where kernels can pack them."""
    copied = {node for x in _read(nodes, results) for node in _constant_nodes(x) or ()}
    memo = {x: Value(x.type) for x in outside}
    stand_ins = list(memo.values())
    replay(sorted(copied.union(nodes), key=lambda node: node.serial), memo)
    outputs = [memo.get(x, x) for x in results]
    return Graph([*inputs, *stand_ins], outputs, definitions=list(memo.values()))

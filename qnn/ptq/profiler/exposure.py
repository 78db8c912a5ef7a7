"""Brings tensors out of a branch or a loop, as all the rows that they held in one call."""

import itertools
from collections.abc import Sequence

import attrs

from qnn.ir import Dim, Graph, Tensor, Value, dims
from qnn.op import prim
from qnn.op.builder import Builder

b = Builder()
Exposed = tuple[tuple[Value, ...], tuple[Value, ...]]


def expose(
    op: prim.If | prim.Scan, operands: Sequence[Value], bodies: Sequence[Graph], stem: str
) -> Exposed:
    """Apply the op with bodies that have further outputs. Return its results, and those rows.

    The numbers of rows that data decides are named after `stem`.
    """
    if isinstance(op, prim.If):
        return _from_branches(op, operands, bodies, stem)
    return _from_steps(op, operands, bodies[0], stem)


def _no_rows(like: Value) -> Value:
    return b.broadcast(b.const(0, like.dtype), (0, *like.shape[1:]))


def _from_branches(
    op: prim.If, operands: Sequence[Value], bodies: Sequence[Graph], stem: str
) -> Exposed:
    """The branch that does not run has no rows."""
    own = len(op.shapes)
    extras = [(body, x) for body in bodies for x in body.outputs[own:]]
    then, otherwise = (
        Graph(
            body.inputs,
            [*body.outputs[:own], *(x if maker is body else _no_rows(x) for maker, x in extras)],
            definitions=body.definitions,
        )
        for body in bodies
    )
    names = [f"{stem}#{at}" for at in range(len(extras))]
    shapes = [(Dim.named(name), *x.shape[1:]) for name, (_, x) in zip(names, extras, strict=True)]
    results = prim.If(then, otherwise, (*op.shapes, *shapes), (*op.varying, *names)).apply(
        *operands
    )
    return results[:own], results[own:]


def _from_steps(op: prim.Scan, operands: Sequence[Value], body: Graph, stem: str) -> Exposed:
    """Rows are stacked, or, if their number changes from step to step, added to a carry."""
    own, at, changing = len(op.body.outputs), op.carries, body.defined_sizes.union(op.growing)
    extras = body.outputs[own:]
    ragged = [x for x in extras if not changing.isdisjoint(dims.names(x.shape[0]))]
    steady = [x for x in extras if x not in ragged]
    names = [f"{stem}#{index}" for index in range(len(ragged))]
    held = [Value(Tensor((n, *x.shape[1:]), x.dtype)) for n, x in zip(names, ragged, strict=True)]
    joined = [b.concat(pair, 0) for pair in zip(held, ragged, strict=True)]
    step = Graph(
        [*body.inputs[:at], *held, *body.inputs[at:]],
        [*body.outputs[:at], *joined, *body.outputs[at:own], *steady],
        definitions=body.definitions,
    )
    loop = attrs.evolve(op, body=step, carries=at + len(held), growing=(*op.growing, *names))
    last = iter(loop.apply(*operands[:at], *map(_no_rows, ragged), *operands[at:]))
    carries, grown, stacks = (tuple(itertools.islice(last, n)) for n in (at, len(held), own - at))
    rows = dict(zip((*ragged, *steady), (*grown, *last), strict=True))
    return (*carries, *stacks), tuple(rows[x] for x in extras)

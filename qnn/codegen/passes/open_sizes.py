"""Readies a graph with open sizes for planning.

Afterwards its sizes are simplified, sizes that meet are written alike, an open axis is broadcast
only by `prim.broadcast`, and a `Require` lists all that must hold for the code to be safe.
"""

from collections.abc import Sequence

from qnn.codegen.passes.ops import Require
from qnn.codegen.passes.samples import Simplifier
from qnn.dtypes import INT64
from qnn.ir import Dim, Graph, Node, Op, Shape, Size, Tensor, Value, dims
from qnn.ir.dims import Condition
from qnn.ir.graph import all_nodes, bodies
from qnn.ir.rewrite import map_bodies, rebuild, replay, with_sizes
from qnn.op import nn, prim
from qnn.op.builder import Builder
from qnn.rewrite.driver import Options, Pass

_b = Builder()


class OpenSizesPass(Pass):
    """It enters bodies itself, since what is known outside them holds inside."""

    def sweep(self, graph: Graph, options: Options) -> Graph:
        if graph.is_static and not any(node.op.defines for node in all_nodes(graph)):
            return graph
        return _Conformer(graph, given_names(graph), ()).run(graph.sources)


def given_names(graph: Graph) -> list[str]:
    """The open sizes of the inputs, in order."""
    sizes = (size for value in graph.inputs for size in value.shape)
    return list(dict.fromkeys(name for size in sizes for name in sorted(dims.names(size))))


def _is_plain(operands: Sequence[Value], op: Op) -> bool:
    """Whether the operands of an elementwise op are scalars, or of one shape."""
    return not isinstance(op, prim.Lut) and len({x.shape for x in operands if x.rank}) < 2


def _conditions(graph: Graph) -> dict[Condition, str]:
    """What the type rules of the graph's own nodes let pass, and what to say if it is not so."""
    found: dict[Condition, str] = {}
    for node in graph.nodes:
        if isinstance(node.op, prim.Elementwise) and _is_plain(node.inputs, node.op):
            continue
        shapes = [value.shape for value in (*node.inputs, *node.outputs)]
        with dims.collecting() as conditions:
            # The scheduler checks what goes into a body and what comes out, where it happens.
            if not bodies(node.op):
                node.op.infer(*(value.type for value in node.inputs))
            for size in (size for shape in shapes for size in shape if isinstance(size, Dim)):
                dims.may_be_at_most(0, size)
        for condition in conditions:
            if condition not in found:
                assumed = isinstance(node.op, nn.Assume)
                reason = getattr(node.op, "complaint", "") if assumed else f"needs {condition}"
                found[condition] = f"{node.label}: {reason}"
    return found


class _Conformer:
    def __init__(self, graph: Graph, given: Sequence[str], outer: Sequence[Condition]) -> None:
        self.graph, self.given = graph, given
        self.settled: dict[Condition, str] = {}
        for node in graph.nodes:
            if isinstance(node.op, Require):
                self.settled |= node.op.conditions
        self.found = _conditions(graph)
        own = list(self.settled | self.found)
        self.known, self.simplify = [*outer, *own], Simplifier(own, outer, given)

    def run(self, sources: Sequence[Value]) -> Graph:
        """The graph, on sources whose sizes are equal to those of its own."""
        graph, simplify = self.graph, self.simplify
        inner = [_b.reshape(x, tuple(map(simplify, x.shape))) for x in sources]
        memo = dict(zip(graph.sources, inner, strict=True))
        replay(graph.nodes, memo, self.visit)
        simple = {
            Condition(simplify(each.left), each.relation, simplify(each.right)): complaint
            for each, complaint in self.found.items()
        }
        relied_on = {each: self.found.get(each) or simple.get(each) for each in simplify.relied_on}
        # A broken condition of a node says more than a guess that came of it.
        ordered = {each: text for each, text in relied_on.items() if text}
        for each, text in (*self.settled.items(), *simple.items(), *relied_on.items()):
            ordered.setdefault(each, text or f"the code was made for sizes with {each}")
        results = [memo.get(x, x) for x in graph.results]
        if needed := {each: text for each, text in ordered.items() if not each.is_sure}:
            results[0] = Require.of(needed)(results[0])
        names = (x.name for x in graph.results)
        results = [x.named(name) if name else x for x, name in zip(results, names, strict=True)]
        return graph.with_results(sources, results, [memo[x] for x in graph.definitions])

    def visit(self, node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Require):
            return operands
        if isinstance(op, prim.Reshape) and -1 in op.shape:
            op = prim.Reshape(node.outputs[0].shape)
        op = map_bodies(with_sizes(op, self.simplify), lambda body: self._body(node, body))
        joined = self._joined(op, operands)
        return rebuild(node, joined) if op is node.op else op.apply(*joined)

    def _body(self, node: Node, body: Graph) -> Graph:
        # What holds of a size once it is defined says nothing of the time before.
        later = {n for x in self.graph.nodes if x.serial >= node.serial for n in x.op.defines}
        known = [each for each in self.known if later.isdisjoint(each.names)]
        sources = [
            Value(Tensor(map(self.simplify, x.shape), x.type.element), x.name) for x in body.sources
        ]
        return _Conformer(body, self.given, known).run(sources)

    def _joined(self, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        """The operands, with the sizes that must agree written alike."""
        if isinstance(op, prim.DefineSize):
            return [_b.cast(operands[0], INT64)]
        if isinstance(op, prim.Elementwise) and not isinstance(op, prim.Lut):
            return operands if _is_plain(operands, op) else self._broadcast(operands, 0)
        if isinstance(op, prim.MatMul):
            x, w = self._broadcast(operands[:2], 2)
            terms = _agreed([x.shape[-1], w.shape[-2]])
            x = _b.reshape(x, (*x.shape[:-1], terms))
            return [x, _b.reshape(w, (*w.shape[:-2], terms, w.shape[-1])), *operands[2:]]
        if isinstance(op, prim.Concat):
            shape = tuple(map(_agreed, zip(*(x.shape for x in operands), strict=True)))
            at = op.axis % len(shape)
            return [_b.reshape(x, _with(shape, at, x.shape[at])) for x in operands]
        return operands

    def _broadcast(self, operands: Sequence[Value], kept: int) -> list[Value]:
        """Make explicit what is broadcast along open axes, but for the last `kept`."""
        values = list(operands)
        for axis in range(-max(x.rank for x in values), -kept):
            sizes = {at: x.shape[axis] for at, x in enumerate(values) if x.rank >= -axis}
            sizes = {at: size for at, size in sizes.items() if size != 1}
            if len(set(sizes.values())) < 2:
                continue
            whole = self.simplify(dims.broadcast(*((size,) for size in sizes.values()))[0])
            for at, size in sizes.items():
                alike = size == whole or self.simplify.are_alike(self.simplify(size), whole)
                move = _b.reshape if alike else _b.broadcast
                values[at] = move(values[at], _with(values[at].shape, axis, whole))
        return values


def _agreed(sizes: Sequence[Size]) -> Size:
    return min(sizes, key=lambda size: (isinstance(size, Dim), len(str(size))))


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return tuple(size if at == axis % len(shape) else old for at, old in enumerate(shape))

"""The pipeline: from any graph with known shapes to a `Program`."""

from collections.abc import Callable, Iterator

import attrs

from qnn.codegen.emit.module import emit_program
from qnn.codegen.kernel.table import KERNELS
from qnn.codegen.kernel.widening import keeps_bytes
from qnn.codegen.passes import signs
from qnn.codegen.passes.legalize import legalize
from qnn.codegen.passes.tables import tabulate, tabulate_words
from qnn.codegen.plan.model import ModelPlan, plan_model
from qnn.codegen.plan.selection import Choose, cheapest
from qnn.codegen.program import Program
from qnn.codegen.target import Isa, isa_for
from qnn.ir import Graph, Node, Value
from qnn.ir.rewrite import rewrite
from qnn.op import prim
from qnn.target import Target
from qnn.transform.canonicalization import canonicalize
from qnn.transform.simplification import simplify

Pass = Callable[[Graph], Graph]


def _inside_loops_too(change: Pass) -> Pass:
    def rule(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...] | None:
        if not isinstance(node.op, prim.Scan):
            return None
        return attrs.evolve(node.op, body=everywhere(node.op.body)).apply(*operands)

    def everywhere(graph: Graph) -> Graph:
        has_loops = any(isinstance(node.op, prim.Scan) for node in graph.nodes)
        return change(rewrite(graph, rule) if has_loops else graph)

    return everywhere


def _passes(isa: Isa) -> dict[str, Pass]:
    def with_tables(graph: Graph) -> Graph:
        return tabulate(graph) if isa.target.small else tabulate_words(tabulate(graph))

    def for_target(graph: Graph) -> Graph:
        stored = isa.stored_bytes
        return legalize(graph if stored is None else signs.prefer(graph, stored), isa, keeps_bytes)

    return {
        "canonicalize": lambda graph: canonicalize(graph, target=isa.target.name),
        "simplify": simplify,
        "tabulate": _inside_loops_too(with_tables),
        "legalize": lambda graph: simplify(_inside_loops_too(for_target)(graph)),
    }


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """Run the passes, yielding each one's name and result."""
    for name, change in _passes(isa_for(target)).items():
        graph = change(graph)
        yield name, graph


def plan(graph: Graph, target: Target, choose: Choose = cheapest) -> ModelPlan:
    for change in _passes(isa_for(target)).values():
        graph = change(graph)
    return plan_model(graph, isa_for(target), KERNELS, choose)


def generate(graph: Graph, target: Target, *, timed: bool = False) -> Program:
    return emit_program(plan(graph, target), timed)

"""The pipeline: from any graph to a `Program`."""

from collections.abc import Callable, Iterator

import attrs

from qnn.codegen.emit.kernels import Kernels, Listener
from qnn.codegen.emit.module import emit_program
from qnn.codegen.kernel.table import KERNELS
from qnn.codegen.kernel.widening import keeps_bytes
from qnn.codegen.passes import signs
from qnn.codegen.passes.dead_channels import drop_dead_channels
from qnn.codegen.passes.foreign import imports_of, refuse_unknown_primitives
from qnn.codegen.passes.legalize import legalize
from qnn.codegen.passes.open_sizes import OpenSizesPass
from qnn.codegen.passes.tables import tabulate, tabulate_words
from qnn.codegen.plan import typical
from qnn.codegen.plan.model import ModelPlan, plan_model
from qnn.codegen.plan.selection import Choose, cheapest
from qnn.codegen.program import Program
from qnn.codegen.target import Isa, isa_for
from qnn.ir import Graph
from qnn.rewrite import pipeline
from qnn.rewrite.driver import Options, Pass
from qnn.target import Target
from qnn.transform.pipelines import TO_PRIMITIVES
from qnn.transform.simplification import SIMPLIFY


def _for_target(name: str, change: Callable[[Graph, Isa], Graph], *then: Pass) -> Pass:
    def with_isa(graph: Graph, options: Options) -> Graph:
        assert options.target is not None
        return change(graph, isa_for(options.target))

    return Pass(name, function=with_isa, then=then)


def _with_tables(graph: Graph, isa: Isa) -> Graph:
    refuse_unknown_primitives(graph)
    graph = tabulate(graph, isa.target.small)
    return graph if isa.target.small else tabulate_words(graph)


def _legalized(graph: Graph, isa: Isa) -> Graph:
    if isa.stored_bytes is not None:
        graph = signs.prefer(graph, isa.stored_bytes)
    with typical.sizes_of(graph):
        return legalize(graph, isa, keeps_bytes)


PIPELINE = (
    OpenSizesPass("require"),
    *TO_PRIMITIVES,
    OpenSizesPass("conform", then=[SIMPLIFY]),
    _for_target("tabulate", _with_tables),
    _for_target("prune", drop_dead_channels),
    _for_target("legalize", _legalized, SIMPLIFY),
)


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """Run the passes, yielding each one's name and result."""
    return pipeline.stages(PIPELINE, graph, target)


def make_legal(graph: Graph, target: Target) -> Graph:
    """Run the passes. No plug-in but the target has a say in what follows."""
    return pipeline.run(PIPELINE, graph, target)


def plan(graph: Graph, target: Target, choose: Choose = cheapest) -> ModelPlan:
    return plan_model(make_legal(graph, target), isa_for(target), KERNELS, choose)


def generate_legal(
    legal: Graph,
    target: Target,
    timed: bool,
    choose: Choose = cheapest,
    weights_apart: bool = False,
    tensor_limit: int | None = None,
    listener: Listener | None = None,
) -> Program:
    kernels = Kernels(isa := isa_for(target), listener)
    planned = plan_model(legal, isa, KERNELS, kernels.emitting(choose), tensor_limit)
    program = emit_program(planned, timed, weights_apart, kernels)
    return attrs.evolve(program, imports=imports_of(legal))

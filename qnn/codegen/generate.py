"""The pipeline: from any graph with known shapes to a `Program`."""

from collections.abc import Callable, Iterator

import attrs
import numpy as np

from qnn.codegen.emit.frame import Status, aligned
from qnn.codegen.emit.module import Module, aligned_zeros
from qnn.codegen.passes import signs
from qnn.codegen.passes.legalize import legalize
from qnn.codegen.passes.tables import tabulate, tabulate_words
from qnn.codegen.plan import memory
from qnn.codegen.plan.schedule import Call, Repeat, Scheduler
from qnn.codegen.plan.views import OVERREAD, Buffer, Space, View
from qnn.codegen.program import Program
from qnn.codegen.target import Isa, isa_for
from qnn.ir import Graph, Node, Value, dims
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
        return legalize(graph if stored is None else signs.prefer(graph, stored), isa)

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


@attrs.frozen
class Plan:
    """The kernel calls of a model, on buffers that have their places."""

    steps: list[Call | Repeat]
    status: Status
    states: list[View]
    lifetimes: dict[Buffer, range]
    tensor_bytes: int


def plan(graph: Graph, target: Target) -> Plan:
    for change in _passes(isa_for(target)).values():
        graph = change(graph)
    io = [
        View.dense(dims.static(value.shape), value.dtype, Space.CALLER, index)
        for index, value in enumerate((*graph.inputs, *graph.outputs))
    ]
    states, size = [], 0
    for state in graph.states:
        states.append(View.dense(state.initial.shape, state.initial.dtype, Space.STATE, size))
        size += aligned(state.initial.nbytes)
    updates = [View.dense(view.shape, view.dtype) for view in states]
    steps: list[Call | Repeat] = []
    status, inputs = Status(), len(graph.inputs)
    scheduler = Scheduler(graph, isa_for(target), status, steps)
    scheduler.run([*io[:inputs], *states], [*io[inputs:], *updates])
    for update, view in zip(updates, states, strict=True):
        scheduler.move(update, view)
    spans = memory.lifetimes(steps, status.view.buffer)
    return Plan(steps, status, states, spans, memory.place_buffers(spans) + OVERREAD)


def generate(graph: Graph, target: Target, *, timed: bool = False) -> Program:
    planned = plan(graph, target)
    clock = Buffer(Space.CALLER, 0, len(graph.inputs) + len(graph.outputs)) if timed else None
    status = planned.status.view.buffer
    module = Module(planned.steps, planned.tensor_bytes, status, clock, isa_for(target))
    initial = aligned_zeros(sum(aligned(view.buffer.size) for view in planned.states))
    for state, view in zip(graph.states, planned.states, strict=True):
        start = view.buffer.place
        initial[start : start + view.buffer.size] = np.frombuffer(state.initial.tobytes(), np.uint8)
    return Program(
        llvm_ir=module.text(),
        constants=module.constants,
        initial_state=initial,
        tensor_bytes=planned.tensor_bytes,
        scratch_bytes=module.scratch_bytes,
        errors=tuple(planned.status.messages),
        steps=module.steps,
        most_threads=module.most_threads,
    )

"""The plan of a whole model: its calls in order, on buffers that have their places."""

from collections.abc import Sequence

import attrs
import numpy as np

from qnn.codegen.plan import memory
from qnn.codegen.plan.aliasing import without_copies
from qnn.codegen.plan.call import Call, KernelPlan
from qnn.codegen.plan.outlining import Status
from qnn.codegen.plan.schedule import Scheduler
from qnn.codegen.plan.selection import Choose, select
from qnn.codegen.plan.task import Control, flatten
from qnn.codegen.plan.transaction import marked
from qnn.codegen.plan.views import OVERREAD, Buffer, Space, View, aligned
from qnn.codegen.target import Isa
from qnn.dtypes import BOOL, Array
from qnn.ir import Graph, dims


@attrs.frozen(eq=False)
class ModelPlan:
    isa: Isa
    steps: list[Call | Control[Call]]
    status: Status
    #: The inputs, then the outputs.
    io: list[View]
    #: Each tensor of the state, and what it holds at first.
    states: list[tuple[View, Array]]
    lifetimes: dict[Buffer, range]
    tensor_bytes: int

    @property
    def calls(self) -> list[Call]:
        return list(flatten(self.steps))


def plan_model(
    graph: Graph, isa: Isa, kernels: Sequence[type[KernelPlan]], choose: Choose
) -> ModelPlan:
    """Schedule a legalized graph, select its kernels, and place its buffers."""
    io = [
        View.dense(dims.static(value.shape), value.dtype, Space.CALLER, index)
        for index, value in enumerate((*graph.inputs, *graph.outputs))
    ]
    states, size = [], 0
    for state in graph.states:
        size = aligned(size)
        states.append(View.dense(state.initial.shape, state.initial.dtype, Space.STATE, size))
        size += state.initial.nbytes
    updates = [View.dense(view.shape, view.dtype) for view in states]
    status, inputs = Status(), len(graph.inputs)
    scheduler = Scheduler(graph, isa, status)
    scheduler.run([*io[:inputs], *states], [*io[inputs:], *updates])
    for update, view in zip(updates, states, strict=True):
        scheduler.move(update, view)

    tasks = without_copies(scheduler.steps)
    initial = [(view, state.initial) for view, state in zip(states, graph.states, strict=True)]
    if size:
        mark = View.dense((), BOOL, Space.STATE, size)
        tasks = marked(tasks, mark, status)
        initial.append((mark, np.zeros((), BOOL)))

    steps = list(select(tasks, kernels, choose))
    spans = memory.lifetimes(steps, status.view.buffer)
    return ModelPlan(isa, steps, status, io, initial, spans, memory.place_buffers(spans) + OVERREAD)

"""The plan of a whole model: its calls in order, on buffers that have their places."""

from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from qnn.codegen.open_sizes import OpenSizes
from qnn.codegen.passes.open_sizes import given_names
from qnn.codegen.plan import memory, typical
from qnn.codegen.plan.aliasing import without_copies
from qnn.codegen.plan.bands.fitting import fit
from qnn.codegen.plan.call import Call, KernelPlan
from qnn.codegen.plan.outlining import Status
from qnn.codegen.plan.schedule import Scheduler, counted_steps
from qnn.codegen.plan.selection import Choose, select
from qnn.codegen.plan.task import Control, SizeGuard, flatten
from qnn.codegen.plan.transaction import Mark, marked
from qnn.codegen.plan.views import OVERREAD, Buffer, Space, View, aligned
from qnn.codegen.target import Isa
from qnn.dtypes import BOOL, Array
from qnn.ir import Dim, Graph, Size, dims
from qnn.ir.graph import all_nodes, bodies
from qnn.op import prim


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
    #: Those of known sizes.
    tensor_bytes: int
    sizes: OpenSizes | None

    @property
    def calls(self) -> list[Call]:
        return list(flatten(self.steps))


def plan_model(
    graph: Graph,
    isa: Isa,
    kernels: Sequence[type[KernelPlan]],
    choose: Choose,
    tensor_limit: int | None = None,
) -> ModelPlan:
    """Schedule a legalized graph, select its kernels, and place its buffers.

    With `tensor_limit` and no open size, inputs and outputs lie in the arena, and the plan
    is the fastest whose `tensor_bytes` are no more. If there is none, it is the smallest.
    """
    with typical.sizes_of(graph):
        return _plan(graph, isa, kernels, choose, tensor_limit)


def _plan(
    graph: Graph,
    isa: Isa,
    kernels: Sequence[type[KernelPlan]],
    choose: Choose,
    tensor_limit: int | None,
) -> ModelPlan:
    io = [
        View.dense(value.shape, value.dtype, Space.CALLER, index)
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

    first, last = ([x.buffer for x in (status.view, *ends)] for ends in (io[:inputs], io[inputs:]))
    if (tensor_limit is not None or isa.target.small) and not _has_open_sizes(graph):
        for view in io if tensor_limit is not None else ():
            view.buffer.space = Space.ARENA
        limit = None if tensor_limit is None else tensor_limit - OVERREAD
        (steps, spans, arena), sizes = fit(tasks, kernels, choose, first, last, limit), None
    else:
        steps = list(select(tasks, kernels, choose))
        spans = memory.lifetimes(steps, first, last)
        fixed = {buffer: span for buffer, span in spans.items() if isinstance(buffer.size, int)}
        areas = memory.share_areas({b: span for b, span in spans.items() if b not in fixed})
        arena, sizes = memory.largest_first(fixed), _open_sizes(graph, steps, status, areas)
    for buffer, place in arena.places.items():
        buffer.place = place
    return ModelPlan(isa, steps, status, io, initial, spans, arena.size + OVERREAD, sizes)


def _has_open_sizes(graph: Graph) -> bool:
    return bool(given_names(graph)) or any(True for _ in _defined(graph))


def _defined(graph: Graph) -> Iterator[tuple[str, Size | None]]:
    """Each size that the code gives a value, with its bound, which uses only earlier ones."""
    counted = counted_steps(graph)
    for node in graph.nodes:
        op = node.op
        if isinstance(op, prim.Scan):
            yield from ((name, None) for name in op.growing)
            if op.steps and op.steps in counted:
                yield op.steps, op.length
        for body in bodies(op):
            yield from _defined(body)
        if isinstance(op, prim.DefineSize):
            yield op.size, op.most
        elif isinstance(op, prim.If):
            for shape, x, y in zip(op.shapes, op.then.outputs, op.otherwise.outputs, strict=True):
                for size, one, other in zip(shape, x.shape, y.shape, strict=True):
                    if isinstance(size, Dim) and size.name is not None and size.name in op.varying:
                        yield size.name, dims.maximum(one, other)


def _open_sizes(
    graph: Graph,
    steps: Sequence[Call | Control[Call]],
    status: Status,
    areas: tuple[tuple[Size, ...], ...],
) -> OpenSizes | None:
    nodes = list(all_nodes(graph))
    defined = dict(_defined(graph))
    given = given_names(graph)
    if not (given or defined):
        return None
    start = next((step for step in steps if not isinstance(step, Mark)), None)
    first = start.statuses if isinstance(start, SizeGuard) else {}
    values = (*graph.inputs, *(value for node in nodes for value in node.outputs))
    volumes = dict.fromkeys(dims.product(x.shape) * x.dtype.itemsize for x in values)
    return OpenSizes(
        given=tuple(given),
        defined=defined,
        conditions={each: status.messages[number - 1] for each, number in first.items()},
        outputs=tuple(value.shape for value in graph.outputs),
        volumes=tuple(size for size in volumes if not isinstance(size, int)),
        areas=areas,
    )

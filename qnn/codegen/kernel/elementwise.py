"""The kernel for groups without a product or a row reduction, and for copies."""

import itertools
from collections.abc import Iterator

import attrs

from qnn.codegen.emit.access import BLOCK, Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, tilings
from qnn.codegen.plan.call import Call, Candidate, KernelPlan
from qnn.codegen.plan.epilogue import Epilogue, Pooled, Table
from qnn.codegen.plan.task import Task
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import MAX_SHUFFLED_STRIDE, merge_axes
from qnn.codegen.target import Isa
from qnn.ir import Size, dims

#: Elements in one work item.
_CHUNK = 2048
#: A last axis this short is unrolled, and the one before it runs in the lanes.
_SHORT_AXIS = 4
#: An epilogue this long keeps the CPU busy with one vector at a time.
_LONG_EPILOGUE = 40


def _is_strided(epilogue: Epilogue) -> bool:
    ends = (dims.bounds(view.strides[-1]) for view in epilogue.views)
    return any(low < 0 or high > 1 for low, high in ends)


def _lanes(isa: Isa, epilogue: Epilogue) -> int:
    """More lanes if nothing is wider than one or two bytes."""
    values = [epilogue.root, *(value for node in epilogue.nodes for value in node.inputs)]
    if _is_strided(epilogue) or epilogue.has(Table):
        return isa.lanes
    return isa.lanes * max(4 // max(value.dtype.itemsize for value in values), 1)


def _distance(stride: Size) -> int:
    return max(typical(stride), typical(-stride))


def _in_output_order(epilogue: Epilogue) -> Epilogue:
    output = epilogue.views[0]
    order = sorted(range(len(output.shape)), key=lambda axis: -_distance(output.strides[axis]))
    views = merge_axes([view.transpose(order) for view in epilogue.views], len(order))
    shape = views[0].shape
    return epilogue.over([view.split((1, 1, *shape)[-max(len(shape), 2) :]) for view in views])


def _transposed_axis(epilogue: Epilogue, lanes: int) -> int | None:
    """An axis along which an input is dense, if its elements along the last axis are far apart."""
    if typical(epilogue.shape[-1]) < lanes or len(epilogue.nodes) > _LONG_EPILOGUE:
        return None
    for view in epilogue.views:
        far = _distance(view.strides[-1]) > MAX_SHUFFLED_STRIDE
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if stride == 1 and typical(size) >= BLOCK and far:
                return axis
    return None


@attrs.frozen
class Elementwise(KernelPlan):
    takes_open_sizes = True

    lanes: int
    #: The last two axes, and the tiles of the last that make up one work item.
    rows: Tiling[Size]
    columns: Tiling[Size]
    chunks: Tiling[Size]
    epilogue: Epilogue

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Candidate]:
        if task.op is None and task.epilogue is not None and not task.epilogue.reduces_rows:
            yield Candidate.only(*_calls(task.isa, task.epilogue))

    @property
    def algorithm(self) -> str:
        if self.epilogue.has(Pooled):
            return "pool"
        return "map" if self.epilogue.cost > 1 or len(self.epilogue.views) > 2 else "copy"

    def emit(self, frame: Frame) -> None:
        fn, epilogue, columns, chunks = frame.fn, self.epilogue, self.columns, self.chunks
        points = [
            Point((*[0] * (len(epilogue.shape) - 2), row, start), count)
            for row in range(self.rows.tile)
            for start, count in row_points(columns.tile, self.lanes)
        ]
        with frame.items([*epilogue.shape[:-2], self.rows.count, chunks.count]) as (*outer, chunk):
            outer[-1] = self.rows.start(fn, outer[-1])
            first = fn.times(chunk, chunks.tile)
            with fn.loop(fn.at_most(fn.add(first, chunks.tile), columns.count), start=first) as at:
                indices = [*outer, columns.start(fn, at.index)]
                if frame.isa.target.small:  # LLVM would give each vector a pointer, and spill them
                    indices = [fn.opaque(index) for index in indices]
                Cursor(frame, epilogue, indices, self.lanes).store(points)


def _calls(isa: Isa, epilogue: Epilogue) -> Iterator[Call]:
    epilogue = _in_output_order(epilogue)
    rank = len(epilogue.shape)
    *_, rows, length = epilogue.shape
    unrolled = 1
    if isinstance(length, int) and length <= _SHORT_AXIS and typical(rows) >= isa.lanes:
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        epilogue = epilogue.map_views(lambda view: view.transpose(swapped))
        unrolled, rows, length = length, length, rows
    elif (axis := _transposed_axis(epilogue, isa.lanes)) is not None:
        order = (*(other for other in range(rank - 1) if other != axis), axis, rank - 1)
        epilogue = epilogue.map_views(lambda view: view.transpose(order))
        unrolled, rows = BLOCK, epilogue.shape[-2]
    lanes = _lanes(isa, epilogue)
    while isinstance(length, int) and lanes > isa.lanes and lanes // 2 >= length:
        lanes //= 2
    long = len(epilogue.nodes) > _LONG_EPILOGUE
    strided = _is_strided(epilogue)
    vectors = 1 if long or strided else 4
    width = vectors * lanes
    if isinstance(length, int) and length < width + lanes * (unrolled != BLOCK):
        width = length
    elements, per_vector = (
        dims.product(epilogue.shape),
        epilogue.cost / 2 + (lanes if strided else 1),
    )
    cycles = typical(elements) / min(lanes, typical(length)) * per_vector
    cases = itertools.product(
        tilings(rows, unrolled), tilings(length, width, min(width, isa.lanes))
    )
    for (down, tall), (columns, wide) in cases:
        alone = epilogue.has(Pooled) and not isa.target.small
        together = 1 if alone else max(_CHUNK // columns.tile, 1)
        chunks = Tiling(columns.count, int(min(dims.bounds(columns.count)[1], together)))
        used = lanes if columns.tile == width else isa.lanes
        plan = Elementwise(used, down, columns, chunks, epilogue)
        yield Call.of(plan, elements, cycles, (*tall, *wide))

"""The kernel for groups without a product or a row reduction, and for copies."""

import math

from qnn.codegen.emit.access import BLOCK, MAX_SHUFFLED_STRIDE, Point, row_points
from qnn.codegen.emit.cursor import Cursor
from qnn.codegen.emit.frame import Frame, Kernel, Tiling
from qnn.codegen.plan.epilogue import Epilogue, Pooled
from qnn.codegen.plan.views import merge_axes

#: Elements in one work item.
_CHUNK = 2048
#: A last axis this short is unrolled, and the one before it runs in the lanes.
_SHORT_AXIS = 4
#: An epilogue this long keeps the CPU busy with one vector at a time.
_LONG_EPILOGUE = 40


def _lanes(frame: Frame, epilogue: Epilogue) -> int:
    """More lanes if nothing is wider than one or two bytes."""
    values = [epilogue.root, *(value for node in epilogue.nodes for value in node.inputs)]
    strided = any(view.strides[-1] not in (0, 1) for view in epilogue.views)
    if strided or epilogue.tables:
        return frame.isa.lanes
    return frame.isa.lanes * max(4 // max(value.dtype.itemsize for value in values), 1)


def _in_output_order(epilogue: Epilogue) -> Epilogue:
    output = epilogue.views[0]
    order = sorted(range(len(output.shape)), key=lambda axis: -abs(output.strides[axis]))
    views = merge_axes([view.transpose(order) for view in epilogue.views], len(order))
    shape = views[0].shape
    return epilogue.over([view.split((1, 1, *shape)[-max(len(shape), 2) :]) for view in views])


def _transposed_axis(epilogue: Epilogue, lanes: int) -> int | None:
    """An axis along which an input is dense, if its elements along the last axis are far apart."""
    if epilogue.shape[-1] < lanes or len(epilogue.nodes) > _LONG_EPILOGUE:
        return None
    for view in epilogue.views:
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if stride == 1 and size >= BLOCK and abs(view.strides[-1]) > MAX_SHUFFLED_STRIDE:
                return axis
    return None


def emit_elementwise(frame: Frame, epilogue: Epilogue) -> Kernel:
    epilogue = _in_output_order(epilogue)
    rank = len(epilogue.shape)
    *_, rows, length = epilogue.shape
    unrolled = 1
    if length <= _SHORT_AXIS and rows >= frame.isa.lanes:
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        epilogue = epilogue.map_views(lambda view: view.transpose(swapped))
        unrolled, rows, length = length, length, rows
    elif (axis := _transposed_axis(epilogue, frame.isa.lanes)) is not None:
        order = (*(other for other in range(rank - 1) if other != axis), axis, rank - 1)
        epilogue = epilogue.map_views(lambda view: view.transpose(order))
        unrolled, rows = BLOCK, epilogue.shape[-2]
    lanes = _lanes(frame, epilogue)
    while lanes > frame.isa.lanes and lanes // 2 >= length:
        lanes //= 2
    long = len(epilogue.nodes) > _LONG_EPILOGUE
    strided = any(view.strides[-1] not in (0, 1) for view in epilogue.views)
    vectors = 1 if long or strided else 4
    width = vectors * lanes
    if length < width + lanes * (unrolled != BLOCK):
        width = length
    points = [
        Point((*[0] * (rank - 2), row, start), count)
        for row in range(unrolled)
        for start, count in row_points(width, lanes)
    ]
    slow = any(isinstance(leaf, Pooled) for leaf in epilogue.leaves.values())
    steps = Tiling(length, width)
    chunks = Tiling(steps.count, min(steps.count, 1 if slow else max(_CHUNK // width, 1)))
    fn = frame.fn
    bands = Tiling(rows, unrolled)
    with frame.items([*epilogue.shape[:-2], bands.count, chunks.count]) as (*outer, chunk):
        outer[-1] = bands.start(fn, outer[-1])
        first = fn.times(chunk, chunks.tile)
        with fn.loop(fn.at_most(fn.add(first, chunks.tile), steps.count), start=first) as loop:
            Cursor(frame, epilogue, [*outer, steps.start(fn, loop.index)], lanes).store(points)
    elements = math.prod(epilogue.shape)
    name = "pool" if slow else "map" if epilogue.cost > 1 or len(epilogue.views) > 2 else "copy"
    per_vector = epilogue.cost / 2 + (lanes if strided else 1)
    return frame.finish(name, elements, elements / min(lanes, length) * per_vector)

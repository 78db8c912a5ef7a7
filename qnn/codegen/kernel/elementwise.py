"""The kernel for groups without a product or a row reduction, and for copies."""

import math

from qnn.codegen.kernel.access import Point, row_points
from qnn.codegen.kernel.cursor import Cursor
from qnn.codegen.kernel.expression import Expression, Pooled
from qnn.codegen.kernel.frame import Frame, Kernel, Tiling
from qnn.codegen.views import merge_axes

#: Elements in one work item.
_CHUNK = 2048
#: A last axis this short is unrolled, and the one before it runs in the lanes.
_SHORT_AXIS = 4
#: An expression this long keeps the CPU busy with one vector at a time.
_LONG_EXPRESSION = 40


def _lanes(frame: Frame, expression: Expression) -> int:
    """More lanes if nothing is wider than one or two bytes."""
    values = [expression.root, *(value for node in expression.nodes for value in node.inputs)]
    strided = any(view.strides[-1] not in (0, 1) for view in expression.views)
    if strided or expression.tables:
        return frame.isa.lanes
    return frame.isa.lanes * max(4 // max(value.dtype.itemsize for value in values), 1)


def _in_output_order(expression: Expression) -> Expression:
    output = expression.views[0]
    order = sorted(range(len(output.shape)), key=lambda axis: -abs(output.strides[axis]))
    views = merge_axes([view.transpose(order) for view in expression.views], len(order))
    shape = views[0].shape
    return expression.over([view.split((1, 1, *shape)[-max(len(shape), 2) :]) for view in views])


def emit_elementwise(frame: Frame, expression: Expression) -> Kernel:
    expression = _in_output_order(expression)
    rank = len(expression.shape)
    *_, rows, length = expression.shape
    unrolled = 1
    if length <= _SHORT_AXIS and rows >= frame.isa.lanes:
        swapped = (*range(rank - 2), rank - 1, rank - 2)
        expression = expression.map_views(lambda view: view.transpose(swapped))
        unrolled, rows, length = length, length, rows
    lanes = _lanes(frame, expression)
    while lanes > frame.isa.lanes and lanes // 2 >= length:
        lanes //= 2
    long = len(expression.nodes) > _LONG_EXPRESSION
    strided = any(view.strides[-1] not in (0, 1) for view in expression.views)
    vectors = 1 if long or strided else 4
    width = vectors * lanes
    if length < width + lanes:
        width = length
    points = [
        Point((*[0] * (rank - 2), row, start), count)
        for row in range(unrolled)
        for start, count in row_points(width, lanes)
    ]
    slow = any(isinstance(leaf, Pooled) for leaf in expression.leaves.values())
    steps = Tiling(length, width)
    chunks = Tiling(steps.count, min(steps.count, 1 if slow else max(_CHUNK // width, 1)))
    fn = frame.fn
    with frame.items([*expression.shape[:-2], rows // unrolled, chunks.count]) as (*outer, chunk):
        first = fn.times(chunk, chunks.tile)
        with fn.loop(fn.at_most(fn.add(first, chunks.tile), steps.count), start=first) as loop:
            Cursor(frame, expression, [*outer, steps.start(fn, loop.index)], lanes).store(points)
    elements = math.prod(expression.shape)
    name = "pool" if slow else "map" if expression.cost > 1 or len(expression.views) > 2 else "copy"
    per_vector = expression.cost / 2 + (lanes if strided else 1)
    return frame.finish(name, elements, elements / min(lanes, length) * per_vector)

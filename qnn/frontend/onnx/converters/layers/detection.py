"""NonMaxSuppression and RoiAlign."""

import numpy as np

from qnn.dtypes import FLOAT32, INT32, INT64
from qnn.errors import ModelError
from qnn.frontend.common.selection import true_positions
from qnn.frontend.onnx.call import OnnxNode
from qnn.frontend.onnx.layout import Permuted, b, channels_last, reshaped
from qnn.frontend.onnx.registry import converter
from qnn.ir import Value, const, dims
from qnn.op import nn
from qnn.op.nn.selection.sorting import along_rows


def _candidates(call: OnnxNode, scores: Value, least: Value) -> tuple[Value, Value]:
    """The boxes of each row that are over the threshold, and their scores. Few usually are."""
    (rows, size), passed = scores.shape, b.gt(scores, least)
    counts = b.reduce("sum", b.cast(passed, INT32), [1])
    slots = b.iota(call.scope.sizes.define(b.max(b.reduce("max", counts, [0]), 0), size))
    positions, _ = nn.NonZero().apply(b.reshape(passed, (rows * size,)))
    used, starts = b.lt(slots, counts), nn.Cumulative(0, exclusive=True)(counts)
    found = b.cast(b.gather(positions, b.select(used, starts + slots, 0), 0), INT32)
    indices = b.select(used, found - b.reshape(b.iota(rows) * b.size(size, INT32), (rows, 1)), 0)
    return indices, b.select(used, along_rows(b, scores, indices), -np.inf)


@converter("NonMaxSuppression", folds=False)
def suppress(call: OnnxNode) -> Value:
    boxes, scores = call.value(0), call.value(1)
    if scores.rank != 3 or not dims.may_match(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise ModelError(f"boxes of the shape {boxes.shape} do not fit scores of {scores.shape}")
    batch, classes, size = scores.shape
    rows, per_image = batch * classes, b.size(dims.maximum(classes, 1), INT32)
    boxes, scores = b.reshape(boxes, (batch * size, 4)), b.reshape(scores, (rows, size))
    overlap = reshaped(call.value(3), ()) if call.has(3) else const(0, FLOAT32)
    if call.has(4):
        indices, scores = _candidates(call, scores, reshaped(call.value(4), ()))
    else:
        indices = b.broadcast(b.iota(size), scores.shape)
        scores = b.max(scores, np.finfo(FLOAT32).min)
    firsts = b.reshape(b.iota(rows) / per_image * b.size(size, INT32), (rows, 1))
    boxes = b.gather(boxes, firsts + indices, 0)
    if call.flag("center_point_box"):
        centers, halves = b.slice(boxes, 2, 0, 2), b.slice(boxes, 2, 2, 2) / 2
        boxes = b.concat([centers - halves, centers + halves], 2)

    most, room = call.entry(2) if call.has(2) else 0, scores.shape[1]
    if isinstance(most, Value):
        most = call.scope.sizes.define(b.clamp(most, 0, b.size(room, INT64)), size)
    most = room if dims.bounds(most)[0] >= 2**31 - 1 else dims.minimum(dims.maximum(most, 0), room)
    taken, _ = nn.NonMaxSuppression(most).apply(boxes, scores, overlap, const(-np.inf, FLOAT32))

    at = b.reshape(b.cast(true_positions(call.scope.sizes, b.ge(taken, 0)), INT32), (-1, 1))
    row = at / b.size(dims.maximum(most, 1), INT32)
    slot = row * b.size(room, INT32) + b.gather(b.reshape(taken, (rows * most,)), at, 0)
    box, image = b.gather(b.reshape(indices, (rows * room,)), slot, 0), row / per_image
    return b.cast(b.concat([image, row - image * per_image, box], 1), INT64)


@converter("RoiAlign")
def roi_align(call: OnnxNode) -> Permuted:
    x, regions, ratio = call.laid(0), call.value(1), call.integer("sampling_ratio", 0)
    modes = ("half_pixel", "output_half_pixel") if call.opset >= 16 else ("output_half_pixel",)
    op = nn.RoiAlign(
        (call.integer("output_height", 1), call.integer("output_width", 1)),
        max(ratio, 0),
        scale=call.number("spatial_scale", 1.0),
        half_pixel=call.choice("coordinate_transformation_mode", *modes) == "half_pixel",
        mode="mean" if call.choice("mode", "avg", "max") == "avg" else "max",
    )
    return Permuted(op(x.arranged(channels_last(4)), regions, call.value(2)), channels_last(4))

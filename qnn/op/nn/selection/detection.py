"""The end of an SSD detector: decode the boxes, then suppress those that overlap better ones."""

import functools
import math

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array
from qnn.ir import Op, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.selection.ranking import TopK, first_where
from qnn.op.support.checks import require, require_dtype, require_rank

#: The score of a box that is out of the running.
_OUT = -np.inf


@define_op("nn.decode_boxes")
@attrs.frozen
class DecodeBoxes(Op):
    """Turns each anchor's offsets into the corners (top, left, bottom, right) of a box.

    Rows of `offsets` and `anchors`, and the `scales` that divide the offsets, are y, x, height and
    width. The offsets of height and width are logarithms. It works in float64, as TFLite does.
    """

    scales: tuple[float, ...]

    def infer(self, offsets: Tensor, anchors: Tensor) -> Tensor:
        _require_boxes("offsets", offsets)
        require(anchors == offsets, "anchors", anchors, str(offsets))
        usable = len(self.scales) == 4 and all(0 < abs(scale) < math.inf for scale in self.scales)
        require(usable, "scales", self.scales, "four finite numbers, none zero")
        return offsets

    def reference(self, offsets: Array, anchors: Array) -> Array:
        moves = offsets / np.array(self.scales)
        centers = moves[:, :2] * anchors[:, 2:] + anchors[:, :2]
        halves = np.exp(moves[:, 2:]) * anchors[:, 2:] / 2
        return np.concatenate([centers - halves, centers + halves], 1)


def _require_boxes(role: str, boxes: Tensor) -> None:
    require_dtype(role, boxes, FLOAT32)
    require(boxes.shape[1:] == (4,) and boxes.shape[0] != 0, role, boxes, "rows of four numbers")


def _exp(b: Builder, x: Value) -> Value:
    """exp in float64, to an error that rounding to float32 hides."""
    x = b.clamp(x, -700.0, 700.0)
    doublings = b.round(x / math.log(2), "even")
    rest = x - doublings * math.log(2)
    series = rest * (1 / math.factorial(12))
    for power in range(11, 0, -1):
        series = (series + 1 / math.factorial(power)) * rest
    return (series + 1) * b.bitcast((b.cast(doublings, INT64) + 1023) << 52, FLOAT64)


@lowering(DecodeBoxes)
def move_and_stretch(b: Builder, op: DecodeBoxes, offsets: Value, anchors: Value) -> Value:
    # Each coordinate gets a row, so that the work runs along the many boxes.
    offsets, anchors = (b.cast(b.transpose(v, (1, 0)), FLOAT64) for v in (offsets, anchors))
    scales = np.reshape(op.scales, (2, 2, 1))
    origins, sizes = b.slice(anchors, 0, 0, 2), b.slice(anchors, 0, 2, 2)
    centers = b.cast(b.slice(offsets, 0, 0, 2) / scales[0] * sizes + origins, FLOAT32)
    halves = b.cast(_exp(b, b.slice(offsets, 0, 2, 2) / scales[1]) * 0.5 * sizes, FLOAT32)
    return b.transpose(b.concat([centers - halves, centers + halves], 0), (1, 0))


@define_op("nn.select_detections")
@attrs.frozen
class SelectDetections(Op):
    """Non-maximum suppression of `boxes` (n, 4), which have `scores` (n, classes).

    It takes up to `count` boxes that reach `min_score`, the best first, and skips any whose
    intersection over union with a taken box exceeds `max_overlap`. With `per_class`, a box only
    suppresses its own class, and a class has at most that many. Otherwise a box runs on its best
    score and is reported under its best `labels` classes. Ties go to the lower class, then box.

    The results are the boxes, classes and scores, zero where unused, and the number taken.
    """

    count: int
    min_score: float
    max_overlap: float
    per_class: int | None = None
    labels: int = 1

    def infer(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        _require_boxes("boxes", boxes)
        require_dtype("scores", scores, FLOAT32)
        require_rank("scores", scores, 2, "(boxes, classes)")
        fits = dims.may_equal(scores.shape[0], boxes.shape[0]) and scores.shape[1] != 0
        require(fits, "scores", scores, f"a row for each of the {boxes.shape[0]} boxes")
        require(self.count > 0, "count", self.count, "a positive integer")
        require(0 < self.max_overlap <= 1, "max_overlap", self.max_overlap, "over 0, up to 1")
        require(self.per_class is None or self.per_class > 0, "per_class", self.per_class, "over 0")
        (most,) = dims.static(scores.shape[1:]) if self.per_class is None else (1,)
        require(0 < self.labels <= most, "labels", self.labels, f"from 1 to {most}")
        slots = (self.count, self.labels)
        return tuple(Tensor(shape, FLOAT32) for shape in ((*slots, 4), slots, slots, ()))

    def reference(self, boxes: Array, scores: Array) -> tuple[Array, ...]:
        rows = scores.T if self.per_class else scores.max(1)[None]
        taken: list[tuple[int, int]] = []
        for flat in np.argsort(-rows, None, kind="stable"):
            row, box = divmod(int(flat), len(boxes))
            if len(taken) == self.count or not rows[row, box] >= self.min_score:
                break
            rivals = [other for group, other in taken if group == row]
            clear = all(_overlap(boxes[box], boxes[other]) <= self.max_overlap for other in rivals)
            if clear and len(rivals) != self.per_class:
                taken.append((row, box))
        found = np.zeros((self.count, self.labels, 6))
        for slot, (row, box) in enumerate(taken):
            labels = [row] if self.per_class else np.argsort(-scores[box], kind="stable")
            found[slot] = [[*boxes[box], at, scores[box, at]] for at in labels[: self.labels]]
        return found[..., :4], found[..., 4], found[..., 5], np.array(float(len(taken)))


def _overlap(one: Array, other: Array) -> float:
    """The intersection over union of two boxes."""
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])
    shared, areas = sides.clip(0).prod(), [(box[2:] - box[:2]).prod() for box in (one, other)]
    return float(shared / (sum(areas) - shared)) if min(areas) > 0 else 0.0


def _overlapping(b: Builder, limit: float, sides: list[Value], box: Value) -> Value:
    """Which boxes overlap the one at index `box` by more than `limit`."""
    top, left, bottom, right, areas = sides
    own = [b.gather(side, box, 0) for side in sides]
    height = b.max(b.min(own[2], bottom) - b.max(own[0], top), 0.0)
    shared = height * b.max(b.min(own[3], right) - b.max(own[1], left), 0.0)
    return b.gt(shared / (own[4] + areas - shared), limit) & b.gt(b.min(own[4], areas), 0.0)


def _take_best(
    b: Builder, op: SelectDetections, carries: list[Value], _: list[Value], given: list[Value]
) -> tuple[list[Value], list[Value]]:
    """Take the best box of any row, and strike its rivals from that row alone.

    A row's best score and its number of taken boxes are carried, and one bit for each struck box.
    """
    (heads, counts, struck), (rows, *sides) = carries, given
    score = b.reduce("max", heads, [0])
    row = first_where(b, b.eq(heads, score))
    word, bit = row >> 5, 1 << (row & 31)
    scores, marks = (
        b.reshape(b.gather(table, at, 0), rows.shape[1:])
        for table, at in ((rows, row), (struck, word))
    )
    live = b.select(b.eq(marks & bit, 0), scores, _OUT)
    box = first_where(b, b.eq(live, score))
    rivals = _overlapping(b, op.max_overlap, sides, box) | b.eq(b.iota(rows.shape[1]), box)

    this_row = b.eq(b.iota(rows.shape[0]), row)
    this_word = b.reshape(b.eq(b.iota(struck.shape[0]), word), (-1, 1))
    counts = counts + b.cast(this_row, INT32)
    head = b.reduce("max", b.select(rivals, _OUT, live), [0])
    heads = b.select(this_row, b.select(b.lt(counts, op.per_class or op.count), head, _OUT), heads)
    return [heads, counts, struck | b.select(this_word & rivals, bit, 0)], [score, row, box]


def _suppress(b: Builder, op: SelectDetections, boxes: Value, rows: Value) -> list[Value]:
    """The score, the row and the box of each detection, as columns."""
    rows = b.select(b.ge(rows, op.min_score), rows, _OUT)
    groups, size = rows.shape
    planes = b.transpose(boxes, (1, 0))
    top, left, bottom, right = (b.reshape(b.slice(planes, 0, at, 1), (size,)) for at in range(4))
    carries = [
        b.reshape(b.reduce("max", rows, [1]), (groups,)),
        b.broadcast(b.const(0, INT32), (groups,)),
        b.broadcast(b.const(0, INT32), ((groups + 31) // 32, size)),
    ]
    given = [rows, top, left, bottom, right, (bottom - top) * (right - left)]
    return b.scan(functools.partial(_take_best, b, op), carries, [], given, length=op.count)[1]


@lowering(SelectDetections)
def suppress_greedily(b: Builder, op: SelectDetections, boxes: Value, scores: Value) -> list[Value]:
    if op.per_class:
        score, label, box = _suppress(b, op, boxes, b.transpose(scores, (1, 0)))
        reported = score
    else:
        best = b.reshape(b.reduce("max", scores, [1]), (1, -1))
        score, _, box = _suppress(b, op, boxes, best)
        reported, label = TopK(op.labels).apply(b.gather(scores, b.reshape(box, (-1,)), 0))
    used = b.gt(score, _OUT)
    corners = b.select(b.reshape(used, (-1, 1, 1)), b.gather(boxes, box, 0), 0.0)
    return [
        b.broadcast(corners, (op.count, op.labels, 4)),
        b.select(used, b.cast(label, FLOAT32), 0.0),
        b.select(used, reported, 0.0),
        b.reshape(b.reduce("sum", b.cast(used, FLOAT32), [0]), ()),
    ]

"""Non-maximum suppression, in many independent rows at once."""

import attrs
import numpy as np

from qnn.dtypes import FLOAT32, INT32, Array
from qnn.ir import Op, Size, Tensor, Value, define_op, dims
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.elementwise.functions import Exp
from qnn.op.nn.selection.ranking import first_where
from qnn.op.nn.selection.sorting import along_rows
from qnn.op.support.checks import require, require_dtype, require_rank

#: The score of a box that is out of the running.
_OUT = -np.inf


@define_op("nn.non_max_suppression")
@attrs.frozen
class NonMaxSuppression(Op):
    """Takes up to `count` boxes from each row of `boxes` (rows, n, 4), by their `scores`.

    A box is two opposite corners. It is taken, the best and then the first, if its score is over
    `min_score` and its intersection over union with each taken box is at most `max_overlap`, or
    with `strict` less. A positive `sigma` also multiplies the score by exp(-overlap² / 2 sigma)
    for each. The results are the int32 indices, -1 where unused, and the scores, 0 where unused.
    """

    count: Size
    strict: bool = False

    def infer(
        self,
        boxes: Tensor,
        scores: Tensor,
        max_overlap: Tensor,
        min_score: Tensor,
        sigma: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        require_rank("scores", scores, 2, "(rows, boxes)")
        require_dtype("scores", scores, FLOAT32)
        usable = boxes.dtype == FLOAT32 and dims.may_match(boxes.shape, (*scores.shape, 4))
        require(usable, "boxes", boxes, f"four float32 for each of {scores}")
        for role, x in (("max_overlap", max_overlap), ("min_score", min_score), ("sigma", sigma)):
            require(x in (None, Tensor((), FLOAT32)), role, x, "one float32")
        shape = (scores.shape[0], self.count)
        return Tensor(shape, INT32), Tensor(shape, FLOAT32)

    def reference(
        self, boxes: Array, scores: Array, max_overlap: Array, min_score: Array, sigma: float = 0.0
    ) -> tuple[Array, Array]:
        shape = dims.static((len(scores), self.count))
        indices, taken = np.full(shape, -1, INT32), np.zeros(shape, scores.dtype)
        for row, live in enumerate(np.where(scores > min_score, scores, _OUT)):
            low, high = np.sort(boxes[row].reshape(-1, 2, 2), 1).transpose(1, 0, 2)
            areas = (high - low).prod(1)
            for slot in range(shape[1]):
                if not (live > min_score).any():
                    break
                indices[row, slot] = best = live.argmax()
                taken[row, slot], live[best] = live[best], _OUT
                shared = (np.minimum(high, high[best]) - np.maximum(low, low[best])).clip(0).prod(1)
                overlaps = shared / np.where(shared > 0, areas + areas[best] - shared, 1)
                live *= np.exp(-0.5 / sigma * overlaps**2) if sigma > 0 else 1
                live[overlaps >= max_overlap if self.strict else overlaps > max_overlap] = _OUT
        return indices, taken


def _overlaps(b: Builder, sides: list[Value], box: Value) -> Value:
    """Each box's intersection over union with the one at the index `box` of its row."""
    top, left, bottom, right, areas = sides
    own = [along_rows(b, side, box) for side in sides]
    height = b.max(b.min(own[2], bottom) - b.max(own[0], top), 0.0)
    shared = height * b.max(b.min(own[3], right) - b.max(own[1], left), 0.0)
    return b.select(b.gt(shared, 0.0), shared / (own[4] + areas - shared), 0.0)


@lowering(NonMaxSuppression)
def take_best_and_strike(
    b: Builder, op: NonMaxSuppression, boxes: Value, scores: Value, *limits: Value
) -> list[Value]:
    rows, size = scores.shape
    unused = [b.broadcast(x, (rows, op.count)) for x in (b.const(-1, INT32), b.const(0, FLOAT32))]
    if 0 in (rows, size, op.count):
        return unused

    def step(
        carries: list[Value], slots: list[Value], given: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        (_, live, *results), (max_overlap, min_score, *sigma) = carries, given[5:]
        score = b.reduce("max", live, [1])
        box = first_where(b, b.eq(live, score))
        overlaps = _overlaps(b, given[:5], box)
        struck = (b.ge if op.strict else b.gt)(overlaps, max_overlap) | b.eq(b.iota(size), box)
        for each in sigma:
            live = live * Exp()(b.select(b.gt(each, 0.0), -0.5 / each, 0.0) * overlaps * overlaps)
            struck = struck | b.le(live, min_score) | b.ne(live, live)
        used, slot = b.gt(score, _OUT), b.reshape(slots[0], (1,))
        taken = b.select(used, box, -1), b.select(used, score, 0.0)
        results = [b.scatter(old, slot, new, 1) for old, new in zip(results, taken, strict=True)]
        goes_on = b.gt(b.reshape(b.reduce("max", score, [0]), ()), _OUT)
        return [goes_on, b.select(struck, _OUT, live), *results], []

    planes = b.transpose(boxes, (2, 0, 1))
    y1, x1, y2, x2 = (b.reshape(b.slice(planes, 0, at, 1), scores.shape) for at in range(4))
    top, left, bottom, right = b.min(y1, y2), b.min(x1, x2), b.max(y1, y2), b.max(x1, x2)
    given = [top, left, bottom, right, (bottom - top) * (right - left), *limits]
    carries = [b.const(True, bool), b.select(b.gt(scores, limits[1]), scores, _OUT), *unused]
    slots = b.iota(dims.minimum(op.count, size))
    return b.scan(step, carries, [slots], given, conditional=True)[0][2:]

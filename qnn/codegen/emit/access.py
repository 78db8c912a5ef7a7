"""Loading and storing vectors along the last axis of a view, whatever its stride."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from qnn.codegen.llvm.text import Function, Pointer, Vec
from qnn.codegen.plan.views import MAX_SHUFFLED_STRIDE, OVERREAD, View
from qnn.dtypes import BOOL, UINT8
from qnn.ir import Dim, Size, dims

#: The vectors that `load_block` takes.
BLOCK = 4


class Point(NamedTuple):
    """A vector's place, relative to a tile's first element, and how many of its lanes count."""

    offsets: tuple[int, ...]
    valid: int

    def distance(self, view: View) -> Size:
        """In bytes."""
        steps = zip(self.offsets, view.strides, strict=True)
        return sum(offset * stride for offset, stride in steps if offset) * view.dtype.itemsize


def row_points(length: int, lanes: int) -> list[tuple[int, int]]:
    """The start and the lane count of each vector that covers `length` elements."""
    return [(start, min(lanes, length - start)) for start in range(0, length, lanes)]


def load(
    fn: Function, view: View, pointer: Pointer, count: int, lanes: int, fixed: bool = True
) -> Vec:
    """Load `count` elements. The remaining lanes hold anything."""
    dtype = UINT8 if view.dtype == BOOL else view.dtype
    stride = view.strides[-1]
    if isinstance(stride, Dim) and count > 1 and dims.bounds(stride) == (0, 1):
        dense, repeated = (
            functools.partial(
                load, fn, view.restride([count], [step]), pointer, count, lanes, fixed
            )
            for step in (1, 0)
        )
        return fn.either(fn.compare_indices("ne", stride, 0), dense, repeated)
    if stride == 0 or count == 1:
        x = fn.load_splat(pointer, dtype, lanes, fixed)
    elif isinstance(stride, int) and 0 < stride <= MAX_SHUFFLED_STRIDE:
        needed, whole = (count - 1) * stride + 1, lanes * stride
        overreads = view.may_overread and (whole - needed) * dtype.itemsize <= OVERREAD
        wide = fn.load(pointer, dtype, whole if overreads else needed, fixed)
        x = fn.shuffle(wide, [min(lane * stride, wide.lanes - 1) for lane in range(lanes)])
    else:
        x = Vec("zeroinitializer", dtype, lanes)
        for lane in range(count):
            place = pointer.plus(lane * stride * dtype.itemsize)
            x = fn.insert(x, fn.load_element(place, dtype, fixed), lane)
    return fn.compare("ne", x, 0) if view.dtype == BOOL else x


def is_far(stride: Size) -> bool:
    """Whether lanes this far apart are loaded one by one."""
    low, high = dims.bounds(stride)
    return low < 0 or high > MAX_SHUFFLED_STRIDE


def load_block(
    fn: Function, view: View, base: Pointer, points: Sequence[Point], lanes: int
) -> list[Vec] | None:
    """Load and transpose, if the points are neighbours in memory and their lanes are far apart."""
    count, width, first = len(points), view.dtype.itemsize, points[0].distance(view)
    neighbours = all(point.distance(view) == first + at * width for at, point in enumerate(points))
    whole = count == BLOCK <= lanes and all(point.valid == lanes for point in points)
    if not (neighbours and whole) or not is_far(view.strides[-1]) or view.dtype == BOOL:
        return None
    rows = [
        fn.load(base.plus(first + lane * view.strides[-1] * width), view.dtype, count)
        for lane in range(lanes)
    ]
    return transposed(fn, [fn.concat(rows[at::count]) for at in range(count)])


def transposed(fn: Function, level: list[Vec]) -> list[Vec]:
    """Two rounds of zips transpose each group of four lanes of four vectors."""
    for _ in range(2):
        level = [
            zipped for at in (0, 1) for zipped in fn.zip_blocks(level[at], level[at + 2], BLOCK)
        ]
    return level


def store(
    fn: Function, view: View, base: Pointer, points: Sequence[Point], x: Vec, lanes: int
) -> None:
    """Store the vectors that lie end to end in `x`, joining whatever is adjacent in memory."""
    x = fn.resize(x, UINT8) if x.dtype == BOOL else x
    width = x.dtype.itemsize
    lane_at = {
        point.distance(view) + lane * view.strides[-1] * width: index * lanes + lane
        for index, point in enumerate(points)
        for lane in range(point.valid)
    }
    runs: list[tuple[Size, list[int]]] = []
    for place in sorted(lane_at, key=_order):
        if not runs or place != runs[-1][0] + len(runs[-1][1]) * width:
            runs.append((place, []))
        runs[-1][1].append(lane_at[place])
    for place, run in runs:
        fn.store(base.plus(place), fn.shuffle(x, run))


def _order(place: Size) -> tuple[str, int]:
    """Places that lie a known distance apart come together."""
    if isinstance(place, int):
        return "", place
    open_, fixed = dims.split_constant(place)
    return str(open_), fixed

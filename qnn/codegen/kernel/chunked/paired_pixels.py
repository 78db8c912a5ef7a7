"""Scales a chunk of a pixel's terms, and lays it out for a tile.

The pixels of a tile take turns, a span of terms at a time, so that the tile reads one stream. One
more span follows each pixel's terms: the sum of x0 x1 for either vector, and the pixel's scale.
"""

import functools

from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, like, splat
from qnn.dtypes import FLOAT32, INT32

SPAN = 4
#: The place of the scale in the last span.
SCALE = 2
#: The terms that are handled at a time.
LANES = 16
_LEAST_NORMAL, _ONE, _EXPONENT = 1 << 23, 127 << 23, 255 << 23


def lay_out(
    fn: Function, x: Pointer, scales: Pointer, count: int, result: Pointer, pitch: int
) -> None:
    """`scales` are those of the weights' terms. Each term moves `result` on by `pitch` bytes."""
    zero, add = splat(0, FLOAT32, LANES), functools.partial(fn.binary, "fadd")

    def terms(index: Index) -> Vec:
        places = (fn.advance(each, index, 4 * LANES) for each in (x, scales))
        return fn.binary("fmul", *(fn.load(place, FLOAT32, LANES) for place in places))

    with fn.loop(count // LANES, [splat(0, INT32, LANES), zero]) as loop:
        size, (most, total) = fn.intrinsic("fabs", terms(loop.index)), loop.values
        loop.values = [fn.maximum(most, fn.bitcast(size, INT32)), add(total, size)]
    most = fn.fold(loop.values[0], fn.maximum)
    mean = fn.bitcast(fn.binary("fmul", fn.fold(loop.values[1], add), 1 / count), INT32)
    # The geometric mean of these two is near the root mean square, and cannot overflow.
    scale = fn.binary("and", fn.binary("lshr", fn.binary("add", most, mean), 1), _EXPONENT)
    scale = fn.clamp(scale, _LEAST_NORMAL, 2 * _ONE - _LEAST_NORMAL)
    inverse = fn.bitcast(fn.binary("sub", like(scale, 2 * _ONE), scale), FLOAT32)
    inverse = fn.shuffle(inverse, [0] * LANES)
    with fn.loop(count // LANES, [zero]) as loop:
        values = fn.binary("fmul", terms(loop.index), inverse)
        place = fn.advance(result, loop.index, pitch * LANES)
        for index, span in enumerate(_spans(fn, values)):
            fn.store(place.plus(index * SPAN * pitch), span)
        partners = fn.shuffle(values, [lane ^ SPAN // 2 for lane in range(LANES)])
        loop.values = [add(loop.values[0], fn.binary("fmul", values, partners))]
    last = result.plus(count * pitch)
    fn.store(last, fn.shuffle(functools.reduce(add, _spans(fn, loop.values[0])), range(SCALE)))
    # Terms of zero give exactly zero.
    fn.store(last.plus(4 * SCALE), fn.select(fn.compare("eq", most, 0), most, scale))


def _spans(fn: Function, x: Vec) -> list[Vec]:
    return [fn.shuffle(x, range(first, first + SPAN)) for first in range(0, x.lanes, SPAN)]

"""Turns a wide convolution of an image, with a stride of 2, into one that Winograd's forms take.

Each square of 2 by 2 pixels becomes one pixel with four times the channels. A filter of 7 by 7 is
then one of 4 by 4, with a stride of 1.
"""

import numpy as np

from qnn.dtypes import Array
from qnn.ir import Value, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.support import window

_b = Builder()

#: The transforms pay only if so many filters share them.
_LEAST_FILTERS = 16
_LEAST_SIDE = 16


def is_wide_stem(op: prim.Conv, x: Value, w: Array) -> bool:
    filters, *taps, channels = w.shape
    if (op.strides, op.dilation, op.groups) != ((2, 2), (1, 1), 1) or x.dtype.itemsize > 1:
        return False
    is_image = all(isinstance(side, int) and side >= _LEAST_SIDE for side in x.shape[1:3])
    is_wide = all(5 <= count <= 8 for count in taps)
    suits = is_image and is_wide and 3 <= channels <= 4 and filters >= _LEAST_FILTERS
    # The transform multiplies weights by up to 256, and they must then fit 16 bits.
    return suits and bool(w.min() >= -127 and w.max() <= 127)


def by_phases(op: prim.Conv, x: Value, zero: Value, w: Array) -> tuple[Value, Array]:
    """The padded input and the weights, which must have no zero point."""
    batch, (*sides, channels) = x.shape[0], dims.static(x.shape[1:])
    halves = [-(-count // 2) for count in w.shape[1:3]]
    margins = [dims.static(each) for each in window.pad_widths(op.padding)[1:3]]
    squares, widths = [], []
    for axis, (side, (before, after)) in enumerate(zip(sides, margins, strict=True)):
        squares.append((before + side + after - w.shape[axis + 1]) // 2 + halves[axis])
        widths.append((before, 2 * squares[-1] - before - side))
        if widths[-1][1] < 0:  # no window reaches the last pixel
            x, widths[-1] = _b.slice(x, axis + 1, 0, side - 1), (before, 0)
    x = _b.pad(x, [(0, 0), *widths, (0, 0)], zero)
    x = _b.reshape(x, (batch, squares[0], 2, squares[1], 2 * channels))
    x = _b.reshape(_b.transpose(x, (0, 1, 3, 2, 4)), (batch, *squares, 4 * channels))
    w = np.pad(w, [(0, 0), *((0, count % 2) for count in w.shape[1:3]), (0, 0)])
    w = w.reshape(len(w), halves[0], 2, halves[1], 2 * channels).swapaxes(2, 3)
    return x, w.reshape(len(w), *halves, 4 * channels)

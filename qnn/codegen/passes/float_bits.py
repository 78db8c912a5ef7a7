"""Spares a float rescale its conversion: the bias lifts a sum to where its bits are a float's.

From 2^23 to 2^24, float32 counts in ones. So x + lift, with 0x4B000000 - 2^23 added to it, is that
number as a float. The rescale's offset must then take lift * factor off again. It has too few bits
for that unless the lift is just right, which is a congruence to solve.
"""

import numpy as np

from qnn.codegen.passes.ranges import Bounds
from qnn.dtypes import FLOAT32, FLOAT64, INT64, Array

_LEAST, _MOST, _BITS_OF_LEAST = 2**23, 2**24, 0x4B000000
#: Places in the window of offsets. About two in five give a lift that is in range.
_TRIES = (np.arange(1, 49) ** 2 * 0.6180339887) % 1


def lifted(x: Bounds, factor: Array, floor: Array, ceiling: Array) -> tuple[Array, Array] | None:
    """By channel, what to add to x, and the new offset. None if some channel has no such pair.

    Any offset from `floor` to just under `ceiling` would suit the plain form.
    """
    least, most = (
        np.broadcast_to(end - bound.astype(INT64), factor.shape)[:, None]
        for end, bound in zip((_LEAST, _MOST), x, strict=True)
    )
    # The new offset is a multiple of 2^exponent, and the factor is `odd` times `unit`.
    fraction, exponent = np.frexp(np.where(factor > 0, factor, 0.5).astype(FLOAT64)[:, None])
    mantissa = np.ldexp(fraction, 24).astype(INT64)
    power = mantissa & -mantissa
    odd, unit, modulus = mantissa // power, np.ldexp(power, exponent - 24), _MOST // power
    inverse = odd
    for _ in range(3):  # Newton's steps, from 3 bits to 24
        inverse = inverse * (2 - odd * inverse % _MOST) % _MOST
    low, high = floor[:, None], ceiling[:, None]
    units = np.ceil((low + (high - low) * _TRIES) / unit)
    lifts = least + (units.astype(INT64) % modulus * inverse - least) % modulus
    is_dead = (factor == 0)[:, None]
    lifts, wanted = np.where(is_dead, least, lifts), np.where(is_dead, low, units * unit)
    offsets = wanted - lifts * factor.astype(FLOAT64)[:, None]
    suits = (lifts <= most) & (wanted < high) & (offsets == offsets.astype(FLOAT32))
    if not suits.any(1).all():
        return None
    chosen = np.arange(len(factor)), suits.argmax(1)
    return lifts[chosen] + _BITS_OF_LEAST - _LEAST, offsets[chosen]

"""Statistics by channel, for equalization, bias correction and the groups of a convolution."""

from __future__ import annotations

import functools

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ptq.profiler.histogram import EXACT_ARRAY

# Float addition depends on its order, so sums are kept as whole numbers of this unit.
_UNIT = 2.0**-32
#: Without the sums of squares, a channel's range is taken to span this many standard deviations.
_DEVIATIONS = 8


@attrs.frozen
class Channels:
    """The range and the sum of each index of a tensor's last axis, over `count` rows."""

    count: int
    low: Array = attrs.field(eq=EXACT_ARRAY)
    high: Array = attrs.field(eq=EXACT_ARRAY)
    sums: tuple[int, ...]
    #: In the square of the unit. A profile of version 1 has none.
    squares: tuple[int, ...] = ()

    @classmethod
    def of(cls, values: Array) -> Channels:
        """Measure `values`, which are not empty. An infinity counts as zero."""
        rows = values.reshape(-1, values.shape[-1])
        low, high = rows.min(axis=0), rows.max(axis=0)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return cls.of(np.where(np.isfinite(rows), rows, 0))
        sums = np.rint(rows.sum(axis=0, dtype=np.float64) / _UNIT)
        squares = np.rint(np.einsum("rc,rc->c", rows, rows, dtype=np.float64) / _UNIT**2)
        # Adding zero turns -0.0, which `min` would keep or not by its order, into 0.0.
        low, high = low.astype(float) + 0.0, high.astype(float) + 0.0
        return cls(len(rows), low, high, tuple(map(int, sums)), tuple(map(int, squares)))

    @property
    def mean(self) -> Array:
        return np.asarray(np.array(self.sums, float) * _UNIT / self.count)

    @functools.cached_property
    def variance(self) -> Array:
        if not self.squares:
            return np.asarray(((self.high - self.low) / _DEVIATIONS) ** 2)
        power = np.array(self.squares, float) * _UNIT**2 / self.count
        return np.asarray(np.maximum(power - self.mean**2, 0))

    def transformed(self, shift: Array, gain: Array) -> Channels:
        """The statistics of (x - shift) * gain."""
        ends, mean = (
            [(end - shift) * gain for end in (self.low, self.high)],
            (self.mean - shift) * gain,
        )
        power = self.variance * gain**2 + mean**2
        sums, squares = (tuple(map(int, x * self.count)) for x in (mean / _UNIT, power / _UNIT**2))
        return Channels(self.count, np.minimum(*ends), np.maximum(*ends), sums, squares)

    def merge(self, other: Channels) -> Channels:
        return Channels(
            self.count + other.count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            tuple(a + b for a, b in zip(self.sums, other.sums, strict=True)),
            tuple(a + b for a, b in zip(self.squares, other.squares, strict=False)),
        )

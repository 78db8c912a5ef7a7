"""A histogram whose bins never move, so that merging is only adding counts."""

from __future__ import annotations

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import Array

# A bin is a float32's sign, exponent and first five fraction bits: 32 bins to an octave.
_DROPPED_BITS = 18
_SIGN = 1 << (31 - _DROPPED_BITS)
#: Bins are numbered along the real line, from -BINS to BINS - 1. Those beyond hold no numbers.
BINS = 0x7F800000 >> _DROPPED_BITS
_BLOCK = 1 << 15  # keeps the temporaries of counting in the cache

EXACT_ARRAY = attrs.cmp_using(eq=np.array_equal)


def _magnitude(index: Array) -> Array:
    edges = (np.minimum(index, BINS) << _DROPPED_BITS).astype(np.uint32).view(np.float32)
    return edges.astype(np.float64)


@attrs.frozen
class Histogram:
    """The distribution of a tensor's values. Zeros and infinities are counted outside the bins."""

    #: The least and the greatest finite value; both 0 if there was none.
    low: float
    high: float
    #: The bins that are not empty, in rising order, and how many values each holds.
    bins: Array = attrs.field(eq=EXACT_ARRAY)
    counts: Array = attrs.field(eq=EXACT_ARRAY)
    zeros: int = 0
    infinities: int = 0

    @classmethod
    def of(cls, values: ArrayLike) -> Histogram:
        """Count `values`. NaN counts as an infinity."""
        with np.errstate(over="ignore"):
            flat = np.asarray(values, np.float32).ravel(order="K")
        tally = np.zeros(2 * _SIGN, np.int64)
        zeros = 0
        for start in range(0, flat.size, _BLOCK):
            block = flat[start : start + _BLOCK]
            tally += np.bincount(block.view(np.uint32) >> _DROPPED_BITS, minlength=2 * _SIGN)
            zeros += int(np.count_nonzero(block == 0))
        # Denormal numbers share the first bin of either sign with zero. Count them as positive.
        tally[0] += tally[_SIGN] - zeros
        tally[_SIGN] = 0
        ordered = np.concatenate([tally[_SIGN : _SIGN + BINS][::-1], tally[:BINS]])
        used = np.flatnonzero(ordered)
        infinities = flat.size - zeros - int(ordered.sum())
        finite = flat[np.isfinite(flat)] if infinities else flat
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        return cls(low + 0.0, high + 0.0, used - BINS, ordered[used], zeros, infinities)

    @property
    def total(self) -> int:
        """The number of finite values."""
        return int(self.counts.sum()) + self.zeros

    def merge(self, other: Histogram) -> Histogram:
        tally = np.zeros(2 * BINS, np.int64)
        tally[self.bins + BINS] = self.counts
        tally[other.bins + BINS] += other.counts
        used = np.flatnonzero(tally)
        filled = [each for each in (self, other) if each.total] or [self]
        return Histogram(
            min(each.low for each in filled),
            max(each.high for each in filled),
            used - BINS,
            tally[used],
            self.zeros + other.zeros,
            self.infinities + other.infinities,
        )

    def edges(self) -> tuple[Array, Array]:
        """The left and the right edge of each bin, drawn in to the values that were seen."""
        index = np.where(self.bins < 0, -1 - self.bins, self.bins)
        inner, outer = _magnitude(index), _magnitude(index + 1)
        left = np.where(self.bins < 0, -outer, inner)
        right = np.where(self.bins < 0, -inner, outer)
        return np.clip(left, self.low, self.high), np.clip(right, self.low, self.high)

    def below(self, limits: ArrayLike) -> Array:
        """How many nonzero values are at most each limit, taking them as even within a bin."""
        if not self.bins.size:
            return np.zeros(np.shape(limits))
        return np.asarray(np.interp(np.asarray(limits, float), *self._cumulative(), left=0))

    def quantile(self, fraction: float) -> float:
        """The value under which this fraction of the nonzero values lies."""
        if not self.bins.size:
            return 0.0
        points, counts = self._cumulative()
        return float(np.interp(fraction * counts[-1], counts, points))

    def _cumulative(self) -> tuple[Array, Array]:
        after = np.cumsum(self.counts)
        points = np.stack(self.edges(), axis=1).ravel()
        return points, np.stack([after - self.counts, after], axis=1).ravel()

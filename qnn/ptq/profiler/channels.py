"""Statistics by channel, for bias correction and for the groups of a convolution."""

from __future__ import annotations

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ptq.profiler.histogram import EXACT_ARRAY

# Float addition depends on its order, so sums are kept as whole numbers of this unit.
_UNIT = 2.0**-32


@attrs.frozen
class Channels:
    """The range and the sum of each index of a tensor's last axis, over `count` rows."""

    count: int
    low: Array = attrs.field(eq=EXACT_ARRAY)
    high: Array = attrs.field(eq=EXACT_ARRAY)
    sums: tuple[int, ...]

    @classmethod
    def of(cls, values: Array) -> Channels:
        """Measure `values`, which are not empty. An infinity counts as zero."""
        rows = values.reshape(-1, values.shape[-1])
        low, high = rows.min(axis=0), rows.max(axis=0)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            return cls.of(np.where(np.isfinite(rows), rows, 0))
        sums = np.rint(rows.sum(axis=0, dtype=np.float64) / _UNIT)
        # Adding zero turns -0.0, which `min` would keep or not by its order, into 0.0.
        return cls(
            len(rows), low.astype(float) + 0.0, high.astype(float) + 0.0, tuple(map(int, sums))
        )

    @property
    def mean(self) -> Array:
        return np.asarray(np.array(self.sums, float) * _UNIT / self.count)

    def merge(self, other: Channels) -> Channels:
        return Channels(
            self.count + other.count,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            tuple(a + b for a, b in zip(self.sums, other.sums, strict=True)),
        )

"""Choosing the range of a tensor from its histogram."""

from collections.abc import Callable

import numpy as np

from qnn.dtypes import Array
from qnn.ptq.profiler.histogram import Histogram
from qnn.ptq.quantizer.ranges.schema import Schema

Range = tuple[float, float]

#: The share of the nonzero values that "percentile" clips at either end.
_TAIL = 1e-4
#: The fractions of the whole range that the searches try, widest first so that it wins a tie.
_SHRINKS = 2.0 ** -np.concatenate([np.arange(0, 3, 1 / 24), np.arange(3, 12, 1 / 4)])
_CELLS_PER_STEP = 8
#: Unseen data reaches further than the profile did, so "mse" clips only for a clear gain.
_WORTHWHILE = 0.9


def minmax(histogram: Histogram, schema: Schema) -> Range:
    """Everything that was seen."""
    return min(histogram.low, 0.0), max(histogram.high, 0.0)


def percentile(histogram: Histogram, schema: Schema) -> Range:
    """All but the outermost 0.01% at either end."""
    return min(histogram.quantile(_TAIL), 0.0), max(histogram.quantile(1 - _TAIL), 0.0)


def mse(histogram: Histogram, schema: Schema) -> Range:
    """The range with the least squared error, from rounding and from clipping together."""
    low, high = minmax(histogram, schema)
    for _ in range(2):
        high *= _SHRINKS[np.argmin(_squared_error(histogram, schema, low, high * _SHRINKS))]
        low *= _SHRINKS[np.argmin(_squared_error(histogram, schema, low * _SHRINKS, high))]
    if schema.name != "asymmetric":
        # Both ends move together here, which moving one at a time cannot find.
        shrink = _SHRINKS[
            np.argmin(_squared_error(histogram, schema, low * _SHRINKS, high * _SHRINKS))
        ]
        low, high = low * shrink, high * shrink
    whole = minmax(histogram, schema)
    errors = _squared_error(histogram, schema, *np.transpose([whole, (low, high)]))
    return (float(low), float(high)) if errors[1] < _WORTHWHILE * errors[0] else whole


def _squared_error(
    histogram: Histogram, schema: Schema, lows: Array | float, highs: Array | float
) -> Array:
    lows, highs = np.broadcast_arrays(lows, highs)
    qtype = schema.activation(lows, highs, axis=0)
    limits = np.iinfo(qtype.dtype)
    step, zero = qtype.scales(2), qtype.zero_points(2)
    centres = np.mean(histogram.edges(), axis=0)
    clipped = centres - np.clip(centres, (limits.min - zero) * step, (limits.max - zero) * step)
    # A value much smaller than a step rounds to zero, and is wrong only by its own size.
    rounded = np.minimum(step**2 / 12, centres**2)
    return np.asarray((clipped**2 + rounded) @ histogram.counts)


def kl(histogram: Histogram, schema: Schema) -> Range:
    """The range whose quantized distribution has the least Kullback-Leibler divergence."""
    low, high = minmax(histogram, schema)
    if low == high or schema.dtype.itemsize > 1:
        return low, high  # 16-bit steps are finer than the bins, so only clipping would show
    peak = max(-low, high)
    # Divergence ignores how far a value moves, so it would happily clip a heavy tail.
    least = max(-histogram.quantile(10 * _TAIL), histogram.quantile(1 - 10 * _TAIL))
    limits = [limit for limit in peak * _SHRINKS if limit >= least] or [peak]
    ranges = [(max(low, -float(limit)), min(high, float(limit))) for limit in limits]
    return min(ranges, key=lambda each: _divergence(histogram, *each))


def _divergence(histogram: Histogram, low: float, high: float) -> float:
    """Between the values, outliers moved to the ends, and those inside as 256 steps show them."""
    below = histogram.below(np.linspace(low, high, 256 * _CELLS_PER_STEP + 1))
    inside = np.diff(below)
    actual = inside.copy()
    actual[0] += below[0]
    actual[-1] += histogram.counts.sum() - below[-1]
    used = (actual > 0).reshape(256, -1)
    level = inside.reshape(256, -1).sum(axis=1) / np.maximum(used.sum(axis=1), 1)
    shown = np.maximum(np.repeat(level, _CELLS_PER_STEP), 1e-2)[used.ravel()]
    p, q = actual[used.ravel()] / actual.sum(), shown / shown.sum()
    return float(p @ np.log(p / q))


CALIBRATIONS: dict[str, Callable[[Histogram, Schema], Range]] = {
    "minmax": minmax,
    "percentile": percentile,
    "kl": kl,
    "mse": mse,
}

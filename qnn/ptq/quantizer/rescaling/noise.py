"""Estimates from a profile how much noise 8 bits add to a layer, with its channels rescaled.

Channels are taken as independent, and rounding errors as uniform.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from qnn.dtypes import Array
from qnn.ptq.profiler.channels import Channels
from qnn.ptq.profiler.histogram import Histogram

#: A channel that the profile saw little of may still reach this share of a typical one's effect.
_DORMANT = 0.25
#: As a feature, it may detect what the profile never met. It may reach the first share of the
#: effect of a strong channel, which is one at the second quantile.
_UNMET, _STRONG = 0.5, 0.9
_MOST_GAIN = 4096.0
#: How far a widened channel may overshoot what the profile saw, at the least.
_ROOM = 1.5
#: A feature whose range is more standard deviations than this fires seldom, and may fire harder.
#: Its room grows in proportion, to twice as much at most.
_USUAL_SPAN = 10.0
#: A milder rescaling leaves more room for unseen values, which is worth this factor of noise.
_TOLERATED = 1.25
#: Under this many rows, each channel's range is a rough guess, and gets more room.
_MANY_ROWS = 2000


@attrs.frozen
class Reader:
    """A layer's weights as (group, filter, input channel), summed over taps."""

    squares: Array
    peaks: Array
    taps: int
    #: What a squared error in each filter's result costs, as (group, filter).
    importance: Array

    @staticmethod
    def of(w: Array, groups: int, importance: Array | None) -> "Reader":
        taps = w.reshape(groups, len(w) // groups, -1, w.shape[-1]).astype(np.float64)
        costs = np.ones(len(w)) if importance is None else importance
        squares, peaks = np.square(taps).sum(2), np.abs(taps).max(2)
        return Reader(squares, peaks, taps.shape[2], costs.reshape(groups, -1))

    @property
    def sensitivity(self) -> Array:
        """What a squared error in each input channel costs."""
        return np.asarray(np.einsum("gfc,gf->gc", self.squares, self.importance).ravel())

    def noise(self, variance: Array, gain: Array, step: float) -> float:
        """The output's noise over its signal, if the input times `gain` is rounded to `step`."""
        sensitivity, groups = self.sensitivity, len(self.squares)
        from_data = sensitivity @ gain**-2 * step**2 / 12
        weight_steps = (self.peaks / gain.reshape(groups, 1, -1)).max(2) / 127
        power = (variance * gain**2).reshape(groups, -1).sum(1) * self.taps
        from_weights = (weight_steps**2 * self.importance).sum(1) @ power / 12
        signal = sensitivity @ variance
        return float((from_data + from_weights) / signal) if signal > 0 else 0.0


@attrs.frozen
class Estimate:
    """A layer's noise over its signal."""

    static: float
    #: With a scale for each token of its input, and no rescaling. Infinite but for a dense layer.
    per_token: float
    #: The key of its input.
    input: str


@attrs.frozen
class Rescaling:
    """A tensor as (x - shift) * gain, and the noise that each of its readers then has."""

    gain: Array
    shift: Array
    noises: tuple[float, ...]

    @property
    def noise(self) -> float:
        return sum(self.noises)

    @staticmethod
    def of(x: Channels, readers: Sequence[Reader], gain: Array, shift: Array) -> "Rescaling":
        low, high = ((end - shift) * gain for end in (x.low, x.high))
        step = (high.max(initial=0) - low.min(initial=0)) / 255
        return Rescaling(gain, shift, tuple(each.noise(x.variance, gain, step) for each in readers))


def as_it_is(x: Channels, readers: Sequence[Reader]) -> Rescaling:
    return Rescaling.of(x, readers, np.ones_like(x.low), np.zeros_like(x.low))


def per_token(x: Channels, values: Histogram, reader: Reader) -> float:
    """The reader's noise if every row of x has a scale of its own.

    A row is taken as independent draws from `values`, which overrates outliers that come together.
    """
    centres, reach = np.mean(values.edges(), axis=0), 0.0
    for sizes, counts in ((centres, values.counts), (-centres[::-1], values.counts[::-1])):
        sizes, counts = sizes[sizes > 0], counts[sizes > 0]
        beyond = counts.sum() - np.cumsum([0, *counts])
        is_greatest = np.diff((1 - beyond / max(values.total, 1)) ** len(x.low))
        reach += math.sqrt(is_greatest @ sizes**2)
    return reader.noise(x.variance, np.ones_like(x.low), reach / 255)


def rescalings(
    x: Channels, readers: Sequence[Reader], centered: bool, wary: bool
) -> Iterator[Rescaling]:
    """Ways to widen the narrow channels. None outgrows the widest, and no gain is under 1.

    If `wary`, the channels are features, and keep room for what the profile never met.
    """
    shift = (x.low + x.high) / 2 if centered else np.zeros_like(x.low)
    spans = np.maximum(x.high - shift, 0) - np.minimum(x.low - shift, 0)
    effects = np.sqrt(sum(each.sensitivity / (each.sensitivity.max() or 1) for each in readers))
    if not (alive := spans * effects > 0).any():
        return
    reaches, widest = (spans * effects)[alive], spans.max()
    least, extra = _DORMANT * np.median(reaches), np.ones_like(spans)
    if wary:
        least = _UNMET * np.quantile(reaches, _STRONG)
        extra = ((x.high - x.low) / np.sqrt(x.variance + 1e-60) / _USUAL_SPAN).clip(1, 2)
    spans = np.maximum(spans, least / np.maximum(effects, 1e-30))
    room = widest / spans / _ROOM / (extra if x.count >= _MANY_ROWS else 2)
    for power in (0, 0.25, 0.5, 0.75, 1):
        yield Rescaling.of(x, readers, np.clip(room**power, 1, _MOST_GAIN), shift)


def mildest_good(options: Iterable[Rescaling]) -> Rescaling | None:
    listed = list(options)
    least = min((each.noise for each in listed), default=0)
    return next((each for each in listed if each.noise <= _TOLERATED * least), None)


def decibels(noise: float) -> float:
    return -10 * math.log10(noise) if noise > 0 else math.inf

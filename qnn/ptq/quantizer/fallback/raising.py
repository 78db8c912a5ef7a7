"""Chooses the few layers that get more than 8 bits unasked."""

import statistics
from collections.abc import Iterable, Mapping

import attrs

from qnn.ptq.quantizer.rescaling.noise import decibels
from qnn.ptq.quantizer.settings import Settings

_MOST_RAISED = 0.15
#: A layer is raised if its own noise is estimated to leave fewer dB than this.
_TOO_COARSE = 24.0
#: Where the others together leave fewer dB than the first, so is one the second under their median.
_NOISY_MODEL, _OUTLIER = 17.0, 2.5
#: One that cannot be raised draws a warning under this many.
_RUINOUS = 17.0
#: A measured op is raised if it causes the first share of the noise, and such ops the second.
_HEAVY, _TOGETHER = 0.06, 0.5


def room(settings: Settings, layers: int) -> int:
    """How many layers may be raised."""
    return int(_MOST_RAISED * layers) if settings.equalize and not settings.integers_only else 0


def by_estimate(noises: Mapping[str, float], most: int) -> tuple[list[str], dict[str, float]]:
    """The layers to raise, and the dB of the ruinous ones that are left."""
    levels = {key: decibels(noises[key]) for key in sorted(noises, key=lambda key: -noises[key])}
    least = _TOO_COARSE
    if decibels(sum(noises[key] for key in levels if levels[key] >= least)) < _NOISY_MODEL:
        least = max(least, statistics.median(levels.values()) - _OUTLIER)
    chosen = [key for key in list(levels)[:most] if levels[key] < least]
    return chosen, {k: level for k, level in levels.items() if level < _RUINOUS and k not in chosen}


def by_measure(errors: Mapping[str, float], most: int) -> list[str]:
    """`errors` has the error that each op causes alone, worst first."""
    total = sum(error**2 for error in errors.values())
    chosen = [key for key in list(errors)[:most] if errors[key] ** 2 > _HEAVY * total]
    return chosen if sum(errors[key] ** 2 for key in chosen) >= _TOGETHER * total else []


def raised(settings: Settings, keys: Iterable[str], fallback: str) -> Settings:
    if fallback == "int16":
        return attrs.evolve(settings, in_int16=settings.in_int16.union(keys))
    return attrs.evolve(settings, in_float=settings.in_float.union(keys))

"""Chooses the few layers that get more than 8 bits unasked."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import attrs

from qnn.ptq.quantizer.rescaling.noise import Estimate, decibels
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


def by_estimate(layers: Mapping[str, Estimate], most: int) -> list[str]:
    """The layers to raise."""
    levels = _levels(layers)
    least = _TOO_COARSE
    if decibels(sum(layers[key].static for key in levels if levels[key] >= least)) < _NOISY_MODEL:
        least = max(least, statistics.median(levels.values()) - _OUTLIER)
    return [key for key in list(levels)[:most] if levels[key] < least]


def ruinous(layers: Mapping[str, Estimate], spared: Collection[str]) -> dict[str, float]:
    """The dB of the layers that are left far too coarse, worst first."""
    return {
        k: level for k, level in _levels(layers).items() if level < _RUINOUS and k not in spared
    }


def _levels(layers: Mapping[str, Estimate]) -> dict[str, float]:
    worst_first = sorted(layers, key=lambda key: -layers[key].static)
    return {key: decibels(layers[key].static) for key in worst_first}


def per_token(layers: Mapping[str, Estimate], chosen: Collection[str]) -> frozenset[str]:
    """The layers to give a scale for each token, so that those of `chosen` need no float.

    That keeps them at the speed of int8, but leaves some noise. The other layers that gain most
    follow until they have made up for it. Where they cannot, the noisiest of `chosen` are left out.
    """
    # The readers of one tensor go together, so that it is rounded once.
    readers: dict[str, list[str]] = defaultdict(list)
    for key, layer in layers.items():
        if key not in chosen:
            readers[layer.input].append(key)
    gains = {
        tuple(keys): sum(layers[key].static - layers[key].per_token for key in keys)
        for keys in readers.values()
    }
    spare, owed = sum(gain for gain in gains.values() if gain > 0), 0.0
    found: set[str] = set()
    for key in sorted(chosen, key=lambda key: layers[key].per_token):
        if owed + layers[key].per_token < spare:
            owed += layers[key].per_token
            found.add(key)
    for keys in sorted(gains, key=lambda keys: -gains[keys] / len(keys)):
        if owed > 0 and gains[keys] > 0:
            owed -= gains[keys]
            found.update(keys)
    return frozenset(found)


def by_measure(errors: Mapping[str, float], most: int) -> list[str]:
    """`errors` has the error that each op causes alone, worst first."""
    total = sum(error**2 for error in errors.values())
    chosen = [key for key in list(errors)[:most] if errors[key] ** 2 > _HEAVY * total]
    return chosen if sum(errors[key] ** 2 for key in chosen) >= _TOGETHER * total else []


def raised(settings: Settings, keys: Iterable[str], fallback: str) -> Settings:
    if fallback == "int16":
        return attrs.evolve(settings, in_int16=settings.in_int16.union(keys))
    return attrs.evolve(settings, in_float=settings.in_float.union(keys))

"""An order of a product's input channels that keeps large weights out of one 16-bit sum.

`vpmaddubsw` is exact for any input if the positive weights that meet add up to 128 at most, and so
do the negative ones. Neighbours by chance often break that, but a layer with few filters has a
partner for nearly every channel. Pairs are then paired up in turn, for the longer chains.
"""

import numpy as np

from qnn.dtypes import FLOAT32, INT16, UINT8, Array

#: Partners are sought among this many channels, or up to twice as many.
_WINDOW = 48
#: With more filters, too few channels have a partner.
_MAX_FILTERS = 320
_LIMIT, _LEVELS = 128, 3


def matched_order(w: Array) -> Array | None:
    """For weights shaped (channel, filter). None if no order is likely to help."""
    channels, filters = w.shape
    if channels % 8 or filters > min(_MAX_FILTERS, 2 * channels):
        return None
    loads = np.concatenate([w, -w], 1).clip(0, _LIMIT).astype(UINT8)
    alike = max(channels // _WINDOW - 1, 0) * _WINDOW
    parts = np.arange(alike).reshape(-1, _WINDOW), np.arange(alike, channels)[None]
    return np.concatenate([_ordered(loads, part) for part in parts if part.size])


def _ordered(loads: Array, windows: Array) -> Array:
    loads, chains = loads[windows], windows[..., None]
    for _ in range(_LEVELS):
        if chains.shape[1] % 4:
            break
        picks = np.arange(len(loads))[:, None, None], _partners(loads)
        chains = chains[picks].reshape(len(chains), chains.shape[1] // 2, -1)
        loads = np.minimum(loads[picks].sum(2, dtype=INT16), _LIMIT).astype(UINT8)
    # The two halves of a lane take turns at the pairs of a step.
    return chains.reshape(-1, 2, chains.shape[2] // 2, 2).swapaxes(1, 2).reshape(-1)


def _partners(loads: Array) -> Array:
    """Greedy pairs, shaped (window, pair, 2). Those with the most clashes choose first."""
    count, size, _ = loads.shape
    clashes = np.stack([(each[:, None] > _LIMIT - each).any(-1) for each in loads])
    # Among partners that do not clash, the least alike leaves most room for the next level.
    likeness = np.einsum("wif,wjf->wij", *[np.square(loads, dtype=FLOAT32)] * 2)
    costs = clashes + likeness / (likeness.max() + 1)
    need, windows = costs.sum(2), np.arange(count)
    pairs = np.empty((count, size // 2, 2), np.intp)
    for pair in pairs.swapaxes(0, 1):
        pair[:, 0] = first = need.argmax(1)
        need[windows, first] = -np.inf
        pair[:, 1] = second = np.where(need > -np.inf, costs[windows, first], np.inf).argmin(1)
        need[windows, second] = -np.inf
    return pairs

"""Chooses the next token from the logits."""

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.llm.options import real_number, whole_number


class Sampler:
    """Applies the temperature, then top-k, top-p and min-p, and draws from what is left."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, min_p: float, seed: int | None
    ) -> None:
        self._temperature = real_number("temperature", temperature)
        self._top_k = 0 if top_k is None else whole_number("top_k", top_k, 0)
        self._top_p = real_number("top_p", top_p, 1)
        self._min_p = real_number("min_p", min_p, 1)
        self._random = np.random.default_rng(
            None if seed is None else whole_number("seed", seed, 0)
        )

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise ModelError(f"a logit is {logits[best]}, so the model's weights are damaged")
        if self._temperature == 0:
            return best
        ids = np.arange(len(logits))
        if 0 < self._top_k < len(logits):
            least = np.partition(logits, -self._top_k)[-self._top_k]
            ids = _best_first(np.flatnonzero(logits >= least), logits)[: self._top_k]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / self._temperature)
        kept = np.flatnonzero(weights >= self._min_p)
        if self._top_p < 1:
            total = weights.sum()
            # Those below this weigh too little to be needed, even all together. That spares a sort.
            floor = min((1 - self._top_p) * total / len(weights), 1)
            kept = _best_first(kept[weights[kept] >= floor], weights)
            kept = kept[: np.searchsorted(weights[kept].cumsum(), self._top_p * total) + 1]
        sums = weights[kept].cumsum()
        return int(ids[kept[np.searchsorted(sums, (1 - self._random.random()) * sums[-1])]])


def _best_first(indices: Array, scores: Array) -> Array:
    return np.asarray(indices[np.argsort(-scores[indices], kind="stable")])

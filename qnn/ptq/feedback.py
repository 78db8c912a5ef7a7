"""Rounds a layer's weights so as to keep its output close, as GPTQ does (Frantar et al., 2022).

Columns are rounded one at a time, and the ones that remain make up for each one's error, as far as
the layer's inputs are correlated.
"""

import attrs
import numpy as np

from qnn.dtypes import Array

#: The columns whose errors reach the later ones in one matrix product.
_RUN = 64
#: Added to the Hessian's diagonal, as a share of its mean. It guards against too few samples.
DAMPING = 0.01


@attrs.frozen
class Grid:
    """The values that weights may take: scale * integer + offset, from `low` to `high`.

    `scale` and `offset` broadcast against the weights. A scale may be negative or zero.
    """

    scale: Array
    offset: Array | float
    low: int
    high: int

    def nearest(self, weights: Array) -> Array:
        """The nearest integers, as floats."""
        steps = np.rint((weights - self.offset) * reciprocal(self.scale))
        return np.asarray(np.clip(steps, self.low, self.high))


def reciprocal(values: Array) -> Array:
    """1 / values, but 0 where that is too large to be finite."""
    with np.errstate(divide="ignore", over="ignore"):
        inverse = 1 / np.asarray(values)
    return np.where(np.isfinite(inverse), inverse, 0)


def damped(hessian: Array, share: float = DAMPING) -> Array:
    result = np.array(hessian, np.float64)
    result[np.diag_indices_from(result)] += share * (np.diag(result).mean() or 1)
    return result


class Feedback:
    """Rounds any weights (out, in) whose inputs x (samples, in) gave `hessian` = x.T @ x."""

    def __init__(self, hessian: Array, damping: float = DAMPING) -> None:
        hessian = damped(hessian, damping)
        # The columns that matter most go first, while many others can still make up for them.
        self._order = np.argsort(-np.diag(hessian), kind="stable")
        backwards = self._order[::-1]
        factor = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)])[::-1, ::-1]
        pivots = np.diag(factor)
        #: Row j has the share of each earlier column's error that column j takes on.
        self._shares = np.ascontiguousarray((factor / pivots).T, np.float32)
        #: What a squared error in each column costs, once the others have made up for it.
        self.importance = np.square(pivots / pivots.max())[np.argsort(self._order)]

    def round(self, weights: Array, grid: Grid) -> Array:
        """Return the integers, as int32."""
        wanted, scale, inverse, offset = (
            np.asarray(np.broadcast_to(each, weights.shape).T[self._order], np.float32)
            for each in (weights, grid.scale, reciprocal(grid.scale), grid.offset)
        )
        wanted -= offset
        integers, errors = np.empty_like(wanted), np.empty_like(wanted)
        for start in range(0, len(wanted), _RUN):
            run = slice(start, start + _RUN)
            targets = wanted[run] + self._shares[run, :start] @ errors[:start]
            for j, target in enumerate(targets, start):
                target += self._shares[j, start:j] @ errors[start:j]
                integers[j] = np.minimum(
                    np.maximum(np.rint(target * inverse[j]), grid.low), grid.high
                )
                errors[j] = wanted[j] - integers[j] * scale[j]
        return np.ascontiguousarray(integers[np.argsort(self._order)].T, np.int32)

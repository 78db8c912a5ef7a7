"""The primitive that stores at run-time indices."""

from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import BOOL, Array
from qnn.ir import Tensor, define_op, dims
from qnn.op.prim.base import Primitive
from qnn.op.prim.movement import require_in_range
from qnn.op.support.checks import require, require_arithmetic

Combination: TypeAlias = Literal["none", "sum", "prod", "max", "min"]
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.fmax, "min": np.fmin}


@define_op("prim.scatter")
@attrs.frozen
class Scatter(Primitive):
    """x, with entry i of `updates` along `axis` stored at `indices[i]`, for each i in turn.

    `combine` joins the old entry to the new one, as the elementwise primitives do. An index
    outside [0, size) is an error. Native code stores into x itself, if nothing reads x afterwards.
    """

    axis: int
    combine: Combination = "none"

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        known = get_args(Combination)
        require(self.combine in known, "combine", self.combine, ", ".join(known))
        if self.combine != "none":
            require(x.dtype != BOOL, "x", x, "numbers, to combine")
            require_arithmetic("x", x)
        usable = indices.rank == 1 and indices.dtype.kind in "iu"
        require(usable, "indices", indices, "a list of integers")
        axis = dims.normalize_axis(self.axis, x.rank)
        wanted = Tensor((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
        fits = dims.may_match(updates.shape, wanted.shape)
        require(fits and updates.dtype == x.dtype, "updates", updates, str(wanted))
        moves = self.combine == "none" and x.qtype == updates.qtype and x.channel_axis != axis
        return x if moves else Tensor(x.shape, x.dtype)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        require_in_range(indices, x.shape[self.axis])
        result, places = x.copy(), indices.astype(np.intp)
        entries, new = np.moveaxis(result, self.axis, 0), np.moveaxis(updates, self.axis, 0)
        if self.combine == "none":
            places, last = np.unique(places[::-1], return_index=True)
            entries[places] = new[::-1][last]
            return result
        _UFUNCS[self.combine].at(entries, places, new)
        return np.where(x != x, x, result)

"""Ops that write elements by index. An index that is out of range is an error."""

from typing import get_args

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT64, UINT8, Array
from qnn.ir import Op, Tensor, Value, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.movement.indices import (
    ByElements,
    ByTuples,
    Indexed,
    checked,
    require_integers,
    require_movable,
)
from qnn.op.prim.scatter import Combination
from qnn.op.support.checks import require

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class Scattering(Indexed):
    __slots__ = ()
    reduction: Combination

    def infer(self, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        known = get_args(Combination)
        require(self.reduction in known, "reduction", self.reduction, ", ".join(known))
        require(x.qtype is None or self.reduction == "none", "x", x, "no QType with a reduction")
        wanted = Tensor(self.picked_shape(x, indices), x.element)
        usable = dims.may_match(updates.shape, wanted.shape) and updates.element == x.element
        require(usable, "updates", updates, str(wanted))
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        result, key = x.copy(), self.key(x.shape, indices)
        if self.reduction == "none":
            result[key] = updates
        else:
            _UFUNCS[self.reduction].at(result, key, updates)
        return result


@define_op("nn.scatter_nd")
@attrs.frozen
class ScatterND(ByTuples, Scattering):
    """x, with `updates` written in order where `nn.gather_nd` would read, or combined with it."""

    reduction: Combination = "none"


@define_op("nn.scatter_elements")
@attrs.frozen
class ScatterElements(ByElements, Scattering):
    """x, with `updates` written in order where `nn.gather_elements` would read, or combined."""

    reduction: Combination = "none"


@lowering(ScatterND)
@lowering(ScatterElements)
def store_rows(b: Builder, op: Scattering, x: Value, indices: Value, updates: Value) -> Value:
    if x.dtype == BOOL and op.reduction != "none":
        logic = attrs.evolve(op, reduction="max" if op.reduction in ("sum", "max") else "min")  # type: ignore[call-arg]
        return b.cast(logic(b.cast(x, UINT8), indices, b.cast(updates, UINT8)), BOOL)
    positions, shape = op.positions(b, x.shape, indices)
    count = dims.product(positions.shape)
    entries = b.reshape(updates, (count, *shape[1:]))
    stored = b.scatter(
        b.reshape(x, shape), b.reshape(positions, (count,)), entries, 0, op.reduction
    )
    return b.reshape(stored, x.shape)


@define_op("nn.update_cache")
@attrs.frozen
class UpdateCache(Op):
    """`cache`, with `update` written along `axis` from a start.

    `starts` is a scalar, or has one for each entry of the first axis. An update that passes the
    end is an error, unless it is `circular` and goes on at the front.
    """

    axis: int
    circular: bool = False

    def infer(self, cache: Tensor, update: Tensor, starts: Tensor) -> Tensor:
        require_movable(cache)
        require_integers("starts", starts)
        axis = dims.normalize_axis(self.axis, cache.rank)
        usable = update.rank == cache.rank and update.element == cache.element
        usable = usable and dims.bounds(cache.shape[axis] - update.shape[axis])[1] >= 0
        others = [(*each.shape[:axis], *each.shape[axis + 1 :]) for each in (update, cache)]
        usable = usable and dims.may_match(*others)
        require(usable, "update", update, f"a part of {cache} along axis {axis}")
        by_entry = axis > 0 and dims.may_match(starts.shape, cache.shape[:1])
        require(starts.rank == 0 or by_entry, "starts", starts, "one, or one for each entry")
        return cache

    def reference(self, cache: Array, update: Array, starts: Array) -> Array:
        result, axis = cache.copy(), self.axis % cache.ndim
        steps = np.indices(update.shape)[axis] + starts.reshape(-1, *[1] * (cache.ndim - 1))
        size = cache.shape[axis]
        steps = prim.Gather(0).evaluate(np.arange(size), steps % size if self.circular else steps)
        np.put_along_axis(result, steps, update, axis)
        return result


@lowering(UpdateCache)
def store_steps(b: Builder, op: UpdateCache, cache: Value, update: Value, starts: Value) -> Value:
    axis = op.axis % cache.rank
    outer, size, count = cache.shape[:axis], cache.shape[axis], update.shape[axis]
    steps = b.reshape(b.cast(starts, INT64), (-1, 1)) + b.iota(count, INT64)
    if op.circular:
        period = b.size(dims.maximum(size, 1), INT64)
        steps = steps - steps / period * period
        steps = b.select(b.lt(steps, 0), steps + period, steps)
    if steps.shape[0] == 1:
        return b.scatter(cache, b.reshape(steps, (count,)), update, axis)
    lines, rest = dims.product(outer), cache.shape[axis + 1 :]
    firsts = b.reshape(b.iota(lines, INT64), (outer[0], dims.product(outer[1:]), 1))
    places = firsts * b.size(size, INT64) + b.reshape(checked(b, steps, size), (outer[0], 1, count))
    rows, entries = (b.reshape(x, (lines * x.shape[axis], *rest)) for x in (cache, update))
    return b.reshape(b.scatter(rows, b.reshape(places, (lines * count,)), entries, 0), cache.shape)

"""Ops that write elements by index. An index that is out of range is an error."""

from typing import Literal, TypeAlias, get_args

import attrs
import numpy as np

from qnn.dtypes import BOOL, INT32, INT64, UINT8, Array
from qnn.ir import Op, Tensor, Value, const, define_op, dims
from qnn.op import prim
from qnn.op.builder import Builder
from qnn.op.lowering import lowering
from qnn.op.nn.movement.indices import (
    ByElements,
    ByTuples,
    Indexed,
    checked,
    coordinate,
    fits,
    require_integers,
    require_movable,
)
from qnn.op.support.checks import require

Combination: TypeAlias = Literal["none", "sum", "prod", "max", "min"]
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
        usable = fits(updates.shape, wanted.shape) and updates.element == x.element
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
    if count == 0:
        return x
    rows, updates = b.reshape(b.raw(x), shape), b.reshape(b.raw(updates), (count, *shape[1:]))
    own = coordinate(b, shape, 0)
    positions = checked(b, b.reshape(positions, (count,)), shape[0])
    if op.reduction == "none":
        if indices.data is not None and dims.is_static(x.shape):
            key = op.key(dims.static(x.shape), indices.data)
            writers = np.full(dims.static(x.shape)[: len(key)], -1, INT32)
            writers[key] = np.arange(*dims.static([count])).reshape(np.broadcast(*key).shape)
            writer = const(writers)
        else:
            hits = b.eq(coordinate(b, (shape[0], 1), 0), positions)
            writer = b.reduce("max", b.select(hits, b.iota(count), -1), [1])
        updates = b.pad(updates, [(0, 1), *[(0, 0)] * (len(shape) - 1)], 0)
        written = b.gather(updates, b.reshape(b.max(writer, 0), shape[:1]), 0)
        return b.reshape(b.select(b.ge(b.reshape(writer, own.shape), 0), written, rows), x.shape)
    combine = {"sum": Value.__add__, "prod": Value.__mul__, "max": b.max, "min": b.min}[
        op.reduction
    ]

    def step(
        state: list[Value], entry: list[Value], fixed: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        return [b.select(b.eq(fixed[0], entry[0]), combine(state[0], entry[1]), state[0])], []

    return b.reshape(b.scan(step, [rows], [positions, updates], [own])[0][0], x.shape)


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
        require(usable and fits(*others), "update", update, f"a part of {cache} along axis {axis}")
        by_entry = axis > 0 and fits(starts.shape, cache.shape[:1])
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
    if count == 0:
        return cache
    starts = b.cast(b.reshape(starts, (*starts.shape, *[1] * axis)), INT64)
    sources = b.iota(size, INT64) - (
        starts if op.circular else checked(b, starts, size - count + 1)
    )
    if op.circular:
        period = b.size(size, INT64)
        sources = sources - sources / period * period
        sources = b.select(b.lt(sources, 0), sources + period, sources)
    lines, rest = dims.product(outer), cache.shape[axis + 1 :]
    inside = b.ge(sources, 0) & b.lt(sources, b.size(count, INT64))
    first = b.reshape(b.iota(lines, INT64), (*outer, 1)) * b.size(count, INT64)
    rows = b.reshape(update, (lines * count, *rest))
    written = b.gather(rows, first + b.select(inside, sources, 0), 0)
    return b.select(b.reshape(inside, (*inside.shape, *[1] * len(rest))), written, cache)

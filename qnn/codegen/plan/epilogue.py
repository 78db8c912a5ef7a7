"""A group's arithmetic, cut loose from the graph and its data: a value over leaves that read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs

from qnn.codegen.plan.proofs import Proof
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import View
from qnn.ir import Node, Shape, Size, Value
from qnn.op import prim
from qnn.op.prim.anchor import Reduction


@attrs.frozen
class Read:
    """Elements in memory. Leaves refer to views by their index in `Epilogue.views`."""

    view: int


@attrs.frozen
class Indexed:
    """A gather: `view`, moved by `stride` elements for each unit of `indices`."""

    view: int
    indices: int
    stride: Size
    size: Size
    #: The extras that hold the status word and its code for a bad index, if there can be one.
    error: tuple[int, int] | None


@attrs.frozen
class Pooled:
    """A reduction over `taps`, each a count and a stride, at every element of `view`."""

    view: int
    kind: Reduction
    taps: tuple[tuple[Size, Size], ...]


@attrs.frozen
class Scalar:
    """One constant for all elements, by its index in `Epilogue.extras`."""

    extra: int


@attrs.frozen
class Table:
    """What a `prim.lut` looks up in, by its index in `Epilogue.extras`."""

    extra: int


Leaf = Read | Indexed | Pooled | Scalar | Table


class Narrowing(NamedTuple):
    """The root is the int32 `wide` without loss, and `wide` is `unclamped` between two limits."""

    wide: Value
    unclamped: Value
    #: Scalars of the root's dtype, or None where saturating does as well.
    low: Value | None
    high: Value | None


@attrs.frozen
class Epilogue:
    """Its values keep only the last axis of their shapes, and data only if they are immediates."""

    #: All of one shape, which the kernel iterates over. The first is the output.
    views: tuple[View, ...]
    #: The views that are not iterated over.
    extras: tuple[View, ...]
    #: The fields below as text, by which epilogues are compared.
    listing: str
    root: Value = attrs.field(eq=False)
    nodes: list[Node] = attrs.field(eq=False)
    leaves: dict[Value, Leaf] = attrs.field(eq=False)
    proofs: dict[Node, Proof] = attrs.field(eq=False)
    narrowing: Narrowing | None = attrs.field(eq=False)
    #: The result of the group's conv or matmul, and a leaf that it should start its sum from.
    accumulator: Value | None = attrs.field(eq=False)
    start: Value | None = attrs.field(eq=False)

    @property
    def shape(self) -> Shape:
        return self.views[0].shape

    @functools.cached_property
    def cost(self) -> int:
        """Roughly, the instructions per vector."""
        pooled = [leaf for leaf in self.leaves.values() if isinstance(leaf, Pooled)]
        taps = sum(math.prod(typical(count) for count, _ in leaf.taps) for leaf in pooled)
        return len(self.nodes) + 2 * taps + 1

    @property
    def reduces_rows(self) -> bool:
        return any(isinstance(node.op, prim.Reduce) for node in self.nodes)

    def has(self, kind: type[Leaf]) -> bool:
        return any(isinstance(leaf, kind) for leaf in self.leaves.values())

    def is_same_for_all_pixels(self, value: Value) -> bool:
        leaf = self.leaves.get(value)
        return isinstance(leaf, Read) and not any(self.views[leaf.view].strides[:-1])

    def over(self, views: Sequence[View]) -> Epilogue:
        return attrs.evolve(self, views=tuple(views))

    def map_views(self, change: Callable[[View], View]) -> Epilogue:
        return self.over([change(view) for view in self.views])


def fold_pixels(epilogue: Epilogue, factor: int) -> Epilogue | None:
    """Treat each `factor` neighbouring pixels as one, with that many times the channels."""
    *outer, width, channels = epilogue.shape
    shape = (*outer, width // factor, channels * factor)
    if width % factor:
        return None
    views = []
    for view in epilogue.views:
        folded = view.reshape(shape)
        if folded is None and view.buffer.data is not None and not any(view.strides[:-1]):
            if not (last := view.restride(view.shape[-1:], view.strides[-1:])).is_static:
                return None
            row = last.array()
            folded = View.of(row.reshape(1, -1).repeat(factor, 0).reshape(-1)).broadcast(shape)
        if folded is None:
            return None
        views.append(folded)
    return epilogue.over(views)

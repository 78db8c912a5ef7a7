"""Equal tiles over an axis, whose length may be open."""

from __future__ import annotations

from typing import Generic, TypeVar

import attrs

from qnn.codegen.llvm.text import Function, Index
from qnn.codegen.plan.views import ceil_div
from qnn.ir import Size, dims
from qnn.ir.dims import Condition

Length = TypeVar("Length", bound=Size, covariant=True)


@attrs.frozen
class Tiling(Generic[Length]):
    """Equal tiles over one axis. The last one steps back to fit, and redoes some elements."""

    length: Length
    tile: int

    @property
    def count(self) -> Length:
        return ceil_div(self.length, self.tile)  # type: ignore[return-value]

    def __str__(self) -> str:
        return f"{self.length} in tiles of {self.tile}"

    def start(self, fn: Function, index: Index) -> Index:
        start = fn.times(index, self.tile)
        return fn.at_most(start, self.length - self.tile) if self.length % self.tile else start

    def starts(self: Tiling[int]) -> list[int]:
        return [min(index * self.tile, self.length - self.tile) for index in range(self.count)]


def least_length(length: Size) -> int:
    """The least that a length can be, unless it is 0."""
    return int(max(dims.bounds(length)[0], dims.common_factor(length), 1))


def tilings(length: Size, *tiles: int) -> list[tuple[Tiling[Size], tuple[Condition, ...]]]:
    """The widest of these tiles that fits, or else tiles of 1.

    An open length gives several, each with the conditions under which it is the one.
    """
    # A length of 0 needs none.
    least = least_length(length)
    most = max(dims.bounds(length)[1], 1)
    found: list[tuple[Tiling[Size], tuple[Condition, ...]]] = []
    shorter: list[Condition] = []
    for tile in sorted({1, *(tile for tile in tiles if tile <= most)}, reverse=True):
        fits = [Condition(tile, "<=", length)] if tile > least else []
        found.append((Tiling(length, tile), (*fits, *shorter)))
        if not fits:
            break
        shorter = [Condition(length, "<=", tile - 1)]
    return found

"""A product cut into tiles, and the order in which they run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from qnn.codegen.emit.frame import Frame
from qnn.codegen.emit.tiling import Tiling, tilings
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.product import Product
from qnn.codegen.llvm.text import Index
from qnn.codegen.plan.typical import typical
from qnn.codegen.plan.views import ceil_div
from qnn.codegen.target import Isa
from qnn.ir import Shape, Size, dims
from qnn.ir.dims import Condition

#: Between a tile this long and a single pixel there is one more.
_LONG_TILE = 16


@attrs.frozen
class Grid:
    #: The axes before the rows. Each index of the first `own` has weights of its own.
    outer: Shape
    own: int
    rows: Tiling[Size]
    columns: Tiling[Size]
    blocks: Tiling[Size]
    #: How many pixel tiles in a row meet one block of filters.
    share: Size
    #: How many blocks one tile takes. A lone pixel needs several to keep the CPU busy.
    together: int = 1

    @staticmethod
    def cases(
        isa: Isa, product: Product, tile: gemm_cost.Tile, blocks: Tiling[Size], block_bytes: Size
    ) -> Iterator[tuple[Grid, tuple[Condition, ...]]]:
        """The grid of this tile, and narrower ones for open axes that turn out shorter than it."""
        *outer, height, width = pixels = product.epilogue.shape[:-1]
        axes = enumerate(zip(pixels, product.w.strides, strict=False))
        own = max((axis + 1 for axis, (size, stride) in axes if stride and size != 1), default=0)
        per_pixel = min(
            abs(typical(product.x.strides[-2])) or typical(product.run), typical(product.terms)
        )
        input_bytes = dims.product(pixels[own:]) * per_pixel * product.x.dtype.itemsize
        for (rows, tall), (columns, wide), (filters, deep) in itertools.product(
            tilings(height, tile.rows),
            tilings(width, tile.columns, tile.columns // 4 if tile.columns >= _LONG_TILE else 1),
            tilings(blocks.length, blocks.tile, min(blocks.tile, isa.lanes)),
        ):
            tiles = dims.product((*outer[own:], rows.count, columns.count))
            share = gemm_cost.pixel_tiles_per_pass(
                isa, tiles, input_bytes, typical(block_bytes), typical(filters.count)
            )
            yield Grid(tuple(outer), own, rows, columns, filters, share), (*tall, *wide, *deep)

    def __str__(self) -> str:
        tiles = f"rows {self.rows}, columns {self.columns}, filters {self.blocks}"
        return f"{list(self.outer)}, {tiles}, {self.share} in a pass"

    @property
    def tile(self) -> str:
        return f"{self.rows.tile * self.columns.tile}x{self.together * self.blocks.tile}"

    @contextmanager
    def each_tile(self, frame: Frame) -> Iterator[tuple[list[Index], Index, Index]]:
        """Give a tile's first pixel, its block of filters, and its place among `share` tiles."""
        fn, own = frame.fn, self.own
        sizes = [*self.outer[own:], self.rows.count, self.columns.count]
        tiles, blocks = dims.product(sizes), Tiling(self.blocks.count, self.together)
        passes = ceil_div(tiles, self.share)
        with frame.items([*self.outer[:own], passes, blocks.count, self.share]) as item:
            *groups, pass_, block, member = item
            first = fn.times(pass_, self.share)
            first = fn.at_most(first, tiles - self.share) if tiles % self.share else first
            *outer, row, column = fn.unravel(fn.add(first, member), sizes)
            pixel = [*groups, *outer, self.rows.start(fn, row), self.columns.start(fn, column)]
            yield pixel, blocks.start(fn, block), member

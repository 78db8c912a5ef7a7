"""A product cut into tiles, and the order in which they run."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from qnn.codegen.emit.frame import Frame, Tiling
from qnn.codegen.kernel import gemm_cost
from qnn.codegen.kernel.product import Product
from qnn.codegen.llvm.text import Index
from qnn.codegen.target import Isa


@attrs.frozen
class Grid:
    #: The axes before the rows. Each index of the first `own` has weights of its own.
    outer: tuple[int, ...]
    own: int
    rows: Tiling
    columns: Tiling
    blocks: Tiling
    #: How many pixel tiles in a row meet one block of filters.
    share: int

    @staticmethod
    def of(
        isa: Isa, product: Product, tile: gemm_cost.Tile, blocks: Tiling, block_bytes: int
    ) -> Grid:
        *outer, height, width = pixels = product.epilogue.shape[:-1]
        axes = enumerate(zip(pixels, product.w.strides, strict=False))
        own = max((axis + 1 for axis, (size, stride) in axes if stride and size > 1), default=0)
        rows, columns = Tiling(height, tile.rows), Tiling(width, tile.columns)
        tiles = math.prod(outer[own:]) * rows.count * columns.count
        per_pixel = min(abs(product.x.strides[-2]) or product.run, product.terms)
        input_bytes = math.prod(pixels[own:]) * per_pixel * product.x.dtype.itemsize
        share = gemm_cost.pixel_tiles_per_pass(isa, tiles, input_bytes, block_bytes, blocks.count)
        return Grid(tuple(outer), own, rows, columns, blocks, share)

    def __str__(self) -> str:
        tiles = f"rows {self.rows}, columns {self.columns}, filters {self.blocks}"
        return f"{list(self.outer)}, {tiles}, {self.share} in a pass"

    @property
    def tile(self) -> str:
        return f"{self.rows.tile * self.columns.tile}x{self.blocks.tile}"

    @contextmanager
    def each_tile(self, frame: Frame) -> Iterator[tuple[list[Index], Index, Index]]:
        """Give a tile's first pixel, its block of filters, and its place among `share` tiles."""
        fn, own = frame.fn, self.own
        sizes = [*self.outer[own:], self.rows.count, self.columns.count]
        passes = Tiling(math.prod(sizes), self.share)
        with frame.items([*self.outer[:own], passes.count, self.blocks.count, self.share]) as item:
            *groups, pass_, block, member = item
            *outer, row, column = fn.unravel(fn.add(passes.start(fn, pass_), member), sizes)
            pixel = [*groups, *outer, self.rows.start(fn, row), self.columns.start(fn, column)]
            yield pixel, block, member

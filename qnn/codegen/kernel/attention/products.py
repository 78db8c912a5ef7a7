"""Attention's two products, for one tile of rows and one block of keys."""

from collections.abc import Callable, Iterable, Iterator

import attrs

from qnn.codegen.emit import access
from qnn.codegen.emit.frame import Frame
from qnn.codegen.kernel.attention.softmax import Softmax
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.plan.views import Space, View, aligned, ceil_div
from qnn.dtypes import FLOAT16, FLOAT32, INT16
from qnn.ir import dims

#: The keys of a block. Blocks begin at its multiples, which decides the order of every sum.
KEYS = 128
_LINE = 64
_UNROLLED = 4


@attrs.frozen
class Tiles:
    rows: int
    key_vectors: int
    value_vectors: int
    #: Whether a block's keys and values are first laid out as float32 panels, for many tiles.
    packs: bool


@attrs.frozen
class Matrix:
    """float32 rows in scratch memory."""

    start: Pointer
    #: In bytes.
    stride: int

    def below(self, fn: Function, row: Index) -> "Matrix":
        return Matrix(fn.advance(self.start, row, self.stride), self.stride)

    def at(self, fn: Function, row: Index, column: Index = 0) -> Pointer:
        return fn.advance(fn.advance(self.start, row, self.stride), column, 4)


def covering(fn: Function, count: Index, size: int) -> Index:
    return fn.quotient(fn.add(count, size - 1), size)


class Products:
    """`keys` and `values` are one head's. `begin` moves on to a block."""

    def __init__(self, frame: Frame, math: Softmax, tiles: Tiles, keys: View, values: View) -> None:
        self.fn, self.isa, self.lanes = frame.fn, frame.isa, frame.isa.lanes
        self.math, self.tiles, self.keys, self.values = math, tiles, keys, values
        self.depth, self.width = dims.static((keys.shape[-1], values.shape[-1]))
        self.panel = tiles.key_vectors * self.lanes
        self._key_stride = keys.strides[-2] * keys.dtype.itemsize
        self._value_stride = values.strides[-2] * values.dtype.itemsize
        # What lies past a row could be subnormal, and so slow.
        self._exact_values = View.dense([self.width], values.dtype, Space.CALLER)
        self._packed_keys = frame.scratch(tiles.packs * 4 * KEYS * self.depth)
        whole = aligned(self.width, tiles.value_vectors * self.lanes)
        self._packed_values = frame.scratch(tiles.packs * 4 * KEYS * whole)

    def begin(self, keys: Pointer, values: Pointer, count: Index) -> None:
        self._keys, self._values, self._count = keys, values, count
        if self.tiles.packs:
            self._pack_keys()
            self._pack_values()

    def score(self, queries: Matrix, scores: Matrix, count: Index) -> None:
        """Store the products of the tile's queries with at least `count` keys."""
        fn, tiles, vectors = self.fn, self.tiles, self.tiles.key_vectors
        zeros = [splat(0, FLOAT32, self.lanes)] * (tiles.rows * vectors)
        for first, rows in self._panels(count, ragged=not tiles.packs):
            totals = zeros
            for trips, start, terms in self._depths():
                with fn.loop(trips, totals) as loop:
                    at = fn.add(fn.times(loop.index, terms), start)
                    if tiles.packs:
                        places = (
                            self._packed_key(first, at).plus(4 * self.panel * term)
                            for term in range(terms)
                        )
                        by_term = (self._floats(place, vectors) for place in places)
                    else:
                        self._prefetch_values(first, loop.index)
                        columns = [self._columns(rows, each, at, terms) for each in range(vectors)]
                        by_term = (list(row) for row in zip(*columns, strict=True))
                    for term, row in enumerate(by_term):
                        loop.values = self._step(loop.values, queries, at, term, row)
                totals = loop.values
            for index, total in enumerate(totals):
                row_start = scores.at(fn, index // vectors, first)
                fn.store(row_start.plus(4 * self.lanes * (index % vectors)), total)

    def mix(self, weights: Matrix, count: Index, decays: Matrix, sums: Matrix) -> None:
        """Multiply each row of `sums` by its decay, and add its weighted values."""
        fn, lanes = self.fn, self.lanes
        for column, width in self._value_panels():
            vectors = ceil_div(width, lanes)
            totals = [splat(0, FLOAT32, lanes)] * (self.tiles.rows * vectors)
            done: Index = 0
            for keys in (_UNROLLED, 1) if self.tiles.packs else (1,):
                trips = fn.quotient(fn.subtract(count, done), keys)
                with fn.loop_if_any(trips, totals, 0) as loop:
                    key = fn.add(fn.times(loop.index, keys), done)
                    for step in range(keys):
                        row = self._value_row(key, step, column, width)
                        loop.values = self._step(loop.values, weights, key, step, row)
                totals, done = loop.values, fn.times(trips, keys)
            for index, total in enumerate(totals):
                place = sums.at(fn, index // vectors, column).plus(4 * lanes * (index % vectors))
                decay = fn.load_splat(decays.at(fn, index // vectors), FLOAT32, lanes, fixed=False)
                fn.store(place, self.math.multiply_add(self._floats(place, 1)[0], decay, total))

    def _step(
        self, totals: list[Vec], left: Matrix, at: Index, shift: int, row: Iterable[Vec]
    ) -> list[Vec]:
        """Add the outer product of a column of `left` and `row`.

        Either side is loaded as it is iterated over. Only the shorter one stays in registers.
        """
        fn, rows, new = self.fn, self.tiles.rows, list(totals)
        vectors = len(totals) // rows
        places = (left.at(fn, index, at).plus(4 * shift) for index in range(rows))
        column = enumerate(fn.load_splat(each, FLOAT32, self.lanes, fixed=False) for each in places)
        if rows < vectors:
            kept = list(column)
            pairs = ((y, x) for x in enumerate(row) for y in kept)
        else:
            kept = list(enumerate(row))
            pairs = ((y, x) for y in column for x in kept)
        for (down, factor), (across, x) in pairs:
            index = down * vectors + across
            new[index] = self.math.multiply_add(factor, x, totals[index])
        return new

    def _floats(self, place: Pointer, count: int) -> list[Vec]:
        places = (place.plus(4 * self.lanes * at) for at in range(count))
        return [self.fn.load(each, FLOAT32, self.lanes, fixed=False) for each in places]

    def _widened(self, x: Vec) -> Vec:
        return self.isa.widen_halves(self.fn, x._replace(dtype=INT16)) if x.dtype == FLOAT16 else x

    # Keys

    def _depths(self) -> list[tuple[int, int, int]]:
        """The loops over a head's size: their trips, their start, and the terms of a trip."""
        whole, rest = divmod(self.depth, access.BLOCK)
        loops = (whole, 0, access.BLOCK), (1, self.depth - rest, rest)
        return [each for each in loops if each[0] and each[2]]

    def _panels(
        self, count: Index, ragged: bool
    ) -> Iterator[tuple[Index, Callable[[int], Pointer]]]:
        """Loop over panels, and give each one's first key and where each of its keys lies.

        With `ragged`, a last panel has code of its own, in which the last key repeats.
        """
        fn, stride = self.fn, self._key_stride
        whole = fn.quotient(count, self.panel) if ragged else covering(fn, count, self.panel)
        with fn.loop_if_any(whole, (), 0) as loop:
            base = fn.advance(self._keys, first := fn.times(loop.index, self.panel), stride)
            yield first, lambda key: base.plus(key * stride)
        if ragged:
            rest, last = fn.times(whole, self.panel), fn.add(count, -1)
            with fn.when(fn.compare_indices("slt", rest, count)):
                keys = (fn.at_most(fn.add(rest, key), last) for key in range(self.panel))
                yield rest, [fn.advance(self._keys, key, stride) for key in keys].__getitem__

    def _columns(
        self, rows: Callable[[int], Pointer], vector: int, at: Index, terms: int
    ) -> list[Vec]:
        """For each of a few terms, that term of a vector's worth of keys."""
        fn, dtype, block = self.fn, self.keys.dtype, access.BLOCK
        keys = range(vector * self.lanes, (vector + 1) * self.lanes)
        pieces = [fn.load(fn.advance(rows(key), at, dtype.itemsize), dtype, terms) for key in keys]
        pieces = [fn.shuffle(x, [min(lane, terms - 1) for lane in range(block)]) for x in pieces]
        level = [self._widened(fn.concat(pieces[start::block])) for start in range(block)]
        return access.transposed(fn, level)[:terms]

    def _packed_key(self, first: Index, term: Index) -> Pointer:
        panel = self.fn.advance(self._packed_keys, first, 4 * self.depth)
        return self.fn.advance(panel, term, 4 * self.panel)

    def _pack_keys(self) -> None:
        fn = self.fn
        for first, rows in self._panels(self._count, ragged=True):
            for trips, start, terms in self._depths():
                with fn.loop(trips) as loop:
                    at = fn.add(fn.times(loop.index, terms), start)
                    for vector in range(self.tiles.key_vectors):
                        place = self._packed_key(first, at).plus(4 * self.lanes * vector)
                        for term, x in enumerate(self._columns(rows, vector, at, terms)):
                            fn.store(place.plus(4 * self.panel * term), x)

    # Values

    def _value_panels(self) -> Iterator[tuple[Index, int]]:
        """Loop over runs of columns, and give each one's start and width."""
        width = self.tiles.value_vectors * self.lanes
        whole, rest = divmod(self.width, width)
        if whole:
            with self.fn.loop(whole) as loop:
                yield self.fn.times(loop.index, width), width
        if rest:
            yield whole * width, rest

    def _packed_value(self, key: Index, column: Index) -> Pointer:
        panel = self.fn.advance(self._packed_values, column, 4 * KEYS)
        return self.fn.advance(panel, key, 4 * self.lanes * self.tiles.value_vectors)

    def _stored_values(self, key: Index, column: Index, width: int) -> Iterator[Vec]:
        fn, size, lanes = self.fn, self.values.dtype.itemsize, self.lanes
        row = fn.advance(fn.advance(self._values, key, self._value_stride), column, size)
        for at, count in access.row_points(width, lanes):
            yield self._widened(
                access.load(fn, self._exact_values, row.plus(at * size), count, lanes)
            )

    def _value_row(self, key: Index, step: int, column: Index, width: int) -> Iterable[Vec]:
        if self.tiles.packs:
            place = self._packed_value(key, column)
            pitch = 4 * self.lanes * self.tiles.value_vectors
            return self._floats(place.plus(step * pitch), ceil_div(width, self.lanes))
        self._prefetch_keys(key, column, width)
        return self._stored_values(key, column, width)

    def _pack_values(self) -> None:
        with self.fn.loop(self._count) as loop:
            for column, width in self._value_panels():
                place = self._packed_value(loop.index, column)
                for at, x in enumerate(self._stored_values(loop.index, column, width)):
                    self.fn.store(place.plus(4 * self.lanes * at), x)

    # A few rows wait on memory, so each product fetches what the next one reads.

    def _prefetch_values(self, first: Index, trip: Index) -> None:
        fn, share = self.fn, self.panel * access.BLOCK * self.values.dtype.itemsize
        if self.values.strides[-2] == self.depth:
            ahead = fn.advance(fn.advance(self._values, first, self._value_stride), trip, share)
            for offset in range(0, share, _LINE):
                fn.prefetch(ahead.plus(offset))

    def _prefetch_keys(self, key: Index, column: Index, width: int) -> None:
        fn, size = self.fn, self.keys.dtype.itemsize
        ahead = fn.advance(fn.advance(self._keys, key, self._key_stride), column, size)
        for offset in range(0, width * size, _LINE):
            fn.prefetch(ahead.plus(KEYS * self._key_stride + offset))

"""The sums of a tile of a depthwise layer, as products of *pairs*: two pixels, side by side.

An odd filter would waste half a product in each column of each output. Two outputs that lie one
above the other share one instead. For a height of 3, with rows d and weights w:

    s  = (d1, d2) . (w0, w2)
    y0 = s + (d0, d1) . (w0, w1 - w0)
    y1 = s + (d2, d3) . (w1 - w2, w2)
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qnn.codegen.emit.routine import Argument, call_routine
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec, splat
from qnn.codegen.target import Isa
from qnn.dtypes import INT16, INT32, UINT8

#: A row and a column: of the tile's input, of its output, or of the filter.
Place = tuple[int, int]
Pair = tuple[Place, Place]
#: A filter's tap, and maybe another that is taken off it. Empty for a weight of zero.
Weight = tuple[Place, ...]


class _Term(NamedTuple):
    pixels: Pair
    weights: tuple[Weight, Weight]
    #: The outputs that it is part of.
    outputs: tuple[Place, ...]


class Tile(NamedTuple):
    """A filter without dilation, its strides, and the outputs that are summed together."""

    height: int
    width: int
    down: int
    across: int
    rows: int
    columns: int

    @property
    def weights(self) -> tuple[tuple[Weight, Weight], ...]:
        """What each vector of packed weights holds."""
        return tuple(sorted({term.weights for term in _terms(self)}))

    @property
    def instructions(self) -> int:
        return _instructions(self)

    def sum(self, fn: Function, isa: Isa, **arguments: Argument) -> None:
        """Leave `sums` shaped (block, row, column, lane), for some `blocks` of channels."""
        call_routine(fn, isa, f"pairs.{'.'.join(map(str, self))}", _sum, self, arguments)


@functools.lru_cache(1024)
def _terms(tile: Tile) -> tuple[_Term, ...]:
    """Two rows of outputs at a time, in the order in which their input's columns come."""
    shares = tile.down == 1 and tile.height % 2 == 1 < tile.height and tile.rows % 2 == 0
    found: list[_Term] = []
    for top in range(0, tile.rows, 2):
        tops = [top] if shares else range(top, min(top + 2, tile.rows))
        places = itertools.product(tops, range(tile.columns))
        terms = (term for at in places for term in (_shared if shares else _own)(tile, at))
        found += sorted(terms, key=lambda term: max(column for _, column in term.pixels))
    return tuple(found)


def _shared(tile: Tile, upper: Place) -> Iterator[_Term]:
    (top, left), last = upper, tile.height - 1
    lower = (top + 1, left)
    for tap in range(tile.width):
        d = [(top + row, left * tile.across + tap) for row in range(last + 2)]
        w: list[Weight] = [((row, tap),) for row in range(last + 1)]
        above, below = [w[0], w[1] + w[0], *w[2:last]], [*w[1 : last - 1], w[-2] + w[-1], w[-1]]
        for at in range(0, last, 2):
            yield _Term((d[at], d[at + 1]), (above[at], above[at + 1]), (upper,))
            yield _Term((d[at + 2], d[at + 3]), (below[at], below[at + 1]), (lower,))
        # In this order, each pixel keeps the half that it has in its other pair.
        yield _Term((d[last], d[1]), (w[last], w[0]), (upper, lower))


def _own(tile: Tile, output: Place) -> Iterator[_Term]:
    """Taps pair up down the columns, and then along the row that is left."""
    top, left = output[0] * tile.down, output[1] * tile.across
    rows = list(range(tile.height))
    # With a stride of two, neighbouring outputs can leave the same row of the input.
    spare = [rows.pop(0 if output[0] % 2 else -1)] if tile.height % 2 else []
    taps = [(row, column) for column in range(tile.width) for row in rows]
    taps += itertools.product(spare, range(tile.width))
    for at in range(0, len(taps), 2):
        first, second = taps[at], taps[min(at + 1, len(taps) - 1)]
        pixels = (top + first[0], left + first[1]), (top + second[0], left + second[1])
        yield _Term(pixels, ((first,), (second,) if second != first else ()), (output,))


@functools.lru_cache(1024)
def _instructions(tile: Tile) -> int:
    """To multiply and add, and to make the pairs: one where others hold both halves, or two."""
    count = 2 * len(_terms(tile))
    firsts, seconds = set[Place](), set[Place]()
    for first, second in dict.fromkeys(term.pixels for term in _terms(tile)):
        count += 1 if first == second or (first in firsts and second in seconds) else 2
        firsts.add(first)
        seconds.add(second)
    return count


def _sum(
    tile: Tile,
    fn: Function,
    isa: Isa,
    *,
    x: Pointer,
    down: Index,
    across: Index,
    w: Pointer,
    sums: Pointer,
    blocks: Index,
    last: Index,
) -> None:
    """`down` and `across` are the bytes between pixels, and `last` is where a block may start."""
    terms, weights, lanes = _terms(tile), tile.weights, isa.lanes
    ends = {output: term for term in terms for output in term.outputs}
    size, zeros = lanes * INT32.itemsize, splat(0, INT32, lanes)
    with fn.loop(blocks) as block:
        corner = fn.advance(x, fn.at_most(fn.times(block.index, lanes), last), 1)
        filters = fn.advance(w, block.index, len(weights) * size)
        results = fn.advance(sums, block.index, tile.rows * tile.columns * size)
        pairs, totals = _Pairs(fn, isa, corner, down, across), dict[tuple[Place, ...], Vec]()
        for term in terms:
            pair, place = pairs[term.pixels], filters.plus(weights.index(term.weights) * size)
            total = totals.get(term.outputs, zeros)
            total = isa.dot_pair(fn, total, pair, fn.load_afresh(place, INT16, 2 * lanes))
            totals[term.outputs] = total = isa.pinned(fn, total)
            for row, column in term.outputs if ends[term.outputs[0]] is term else ():
                own = totals[((row, column),)]
                whole = total if own is total else fn.binary("add", total, own)
                fn.store(results.plus((row * tile.columns + column) * size), whole)


class _Pairs:
    """Makes each pair once, and where it can, of the halves of two others."""

    def __init__(self, fn: Function, isa: Isa, x: Pointer, down: Index, across: Index) -> None:
        self._fn, self._isa, self._down, self._across = fn, isa, down, across
        self._columns = [x]
        self._made: dict[Pair, Vec] = {}
        self._halves: dict[tuple[Place, int], Vec] = {}

    def __getitem__(self, pair: Pair) -> Vec:
        if pair not in self._made:
            self._made[pair] = made = self._make(pair)
            for half in (0, 1) if pair[0] != pair[1] else (0,):
                self._halves[pair[half], half] = made
        return self._made[pair]

    def _pixel(self, place: Place) -> Pointer:
        # Multiples of the stride would take a register each.
        while len(self._columns) <= place[1]:
            self._columns.append(self._fn.advance(self._columns[-1], self._across, 1))
        return self._fn.advance(self._columns[place[1]], self._down, place[0])

    def _make(self, pair: Pair) -> Vec:
        fn, isa = self._fn, self._isa
        if pair[0] == pair[1]:
            alone = fn.load_afresh(self._pixel(pair[0]), UINT8, isa.lanes)
            return fn.bitcast(fn.resize(alone, INT32), INT16)
        low, high = (self._halves.get((pair[half], half)) for half in (0, 1))
        if low is None or high is None:
            return isa.byte_pairs(fn, *map(self._pixel, pair))
        order = [lane + lane % 2 * low.lanes for lane in range(low.lanes)]
        return isa.pinned(fn, fn.shuffle(low, order, high))

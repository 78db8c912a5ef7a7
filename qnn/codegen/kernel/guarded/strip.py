"""How a strip of pixels lies in scratch memory, between the guard and the products.

Both work on d, the activation less a centre. If that may be negative, the roles in the dot step
change: d is signed, and the weights are stored plus 128. Each 16-bit sum then starts from -128
times the sum of its d. It may wrap on the way, since only its end value has to fit.

A record that fails the guard is cut into two hexadecimal digits, which never do: 16 terms of
15 * 128 fit 16 bits. The low digit takes its place, and the high one joins a list. Where many
pixels fail even the shortest span, they are all *widened*, and multiplied in 16 bits.
"""

from __future__ import annotations

import attrs

from qnn.codegen.kernel.guarded.weights import DEPTH, SPANS, STEPS, TERMS
from qnn.codegen.llvm.text import Function, Index, Pointer, Vec
from qnn.codegen.plan.views import aligned, ceil_div
from qnn.codegen.target import ChainStep
from qnn.dtypes import INT16, INT32
from qnn.ir import Size, dims

#: An entry of the list is a record, then the byte offsets of its weights and of its totals.
ENTRY_BYTES, ENTRY_WEIGHTS, ENTRY_TOTALS = 64, 56, 60
#: A widened record is its even terms, then its odd ones.
WIDE_BYTES = TERMS * INT16.itemsize
#: The guard's verdict on a record is two words: the span, and how many of those there are.
VERDICT_BYTES, WIDENED = 8, 0
#: A span is given up for the next once more than one in this many pixels fail.
TOLERATED = {8: 12, 4: 12, 2: 5, 1: 4}


@attrs.frozen
class Strip:
    step: ChainStep
    signed: bool
    #: The register tile. Its vectors are one block of filters.
    pixels: int
    vectors: int
    lanes: int

    @property
    def kind(self) -> str:
        return "signed" if self.signed else "unsigned"

    @property
    def spans(self) -> tuple[int, ...]:
        """A lone step needs only the test of the pairs, and no word to start from."""
        return SPANS if self.signed else (*SPANS, 1)

    @property
    def record_bytes(self) -> int:
        """One pixel's terms, and if they are signed, a word to start each span from."""
        return TERMS + self.signed * DEPTH * STEPS // min(SPANS)

    @property
    def total_bytes(self) -> int:
        """One pixel's totals for one block, and as well one step's weights."""
        return self.vectors * self.lanes * DEPTH

    @property
    def tile_bytes(self) -> int:
        return self.pixels * self.total_bytes

    @property
    def block_bytes(self) -> int:
        """The weights of one record for one block."""
        return STEPS * self.total_bytes

    def share(self, pixels: Size, capacity: int) -> Size:
        """The pixels in each strip but the last: whole tiles, shared out evenly."""
        return aligned(ceil_div(pixels, dims.maximum(ceil_div(pixels, capacity), 1)), self.pixels)


def steps_of(terms: int) -> int:
    """The steps that a record of so many terms takes: whole spans of the shortest kind."""
    return min(aligned(ceil_div(terms, DEPTH), min(SPANS)), STEPS)


def even_and_odd(fn: Function, x: Vec) -> list[Vec]:
    """The bytes at the even and at the odd places, as int16."""
    words, is_signed = fn.bitcast(x, INT16), x.dtype.kind == "i"
    if not is_signed:
        return [fn.binary("and", words, 255), fn.binary("lshr", words, 8)]
    return [fn.binary("ashr", each, 8) for each in (fn.binary("shl", words, 8), words)]


def load_word(fn: Function, place: Pointer) -> Index:
    return fn.as_index(fn.load_element(place, INT32, fixed=False))


def store_word(fn: Function, place: Pointer, value: Index) -> None:
    fn.do(f"store i32 {fn.as_word(value)}, ptr {fn.address(place)}")

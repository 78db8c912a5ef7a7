"""The cores without the DSP extension: Thumb-2's M3 and M33, and Thumb-1's M0 and M23."""

import attrs

from qnn.codegen.llvm.text import Function, Vec
from qnn.codegen.target.isa import Scalar, TowardZero
from qnn.codegen.target.strips import PlainDots
from qnn.dtypes import INT64, UINT8, UINT32
from qnn.target import Target


@attrs.frozen
class _Thumb2Dots(PlainDots):
    tiles = ((4, 2), (3, 2), (2, 2), (1, 6), (1, 4), (1, 2))

    @property
    def spares_counter(self) -> bool:
        return self.pixels * self.filters < 8

    @property
    def instructions(self) -> tuple[float, float]:
        gathering, multiplying = super().instructions
        return gathering, multiplying - self.pixels * self.filters  # `mla` adds as well


@attrs.frozen
class _Thumb1Dots(PlainDots):
    """There are eight registers, and only an unsigned load takes a constant offset."""

    tiles = ((1, 4), (1, 3), (1, 2))
    weights = UINT8
    depthwise_registers = 5
    cramped = True

    @property
    def span(self) -> int:
        """A load of a byte reaches 31 bytes from its pointer."""
        return 8

    @property
    def spares_counter(self) -> bool:
        return self.filters < 4


class Thumb2(Scalar):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.strip_dots = _Thumb2Dots
        self.toward_zero = TowardZero.IN_WORDS
        self.narrows_together = False


class Thumb1(Thumb2):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.strip_dots = _Thumb1Dots

    def multiply_high(self, fn: Function, x: Vec, y: Vec, addend: Vec, shift: int) -> Vec:
        """From the products of halves: the library's routine multiplies all 64 bits."""
        (x_low, y_low), (x_high, y_high) = (
            [fn.binary(opcode, each, operand) for each in (x, y)]
            for opcode, operand in (("and", 0xFFFF), ("ashr", 16))
        )
        carry = fn.binary("lshr", fn.binary("mul", x_low, y_low), 16)
        first = fn.binary("add", fn.binary("mul", x_high, y_low), carry)
        second = fn.binary("add", fn.binary("mul", x_low, y_high), fn.binary("and", first, 0xFFFF))
        high = fn.binary("mul", x_high, y_high)
        for part in (first, second):
            high = fn.binary("add", high, fn.binary("ashr", part, 16))
        low = fn.resize(fn.binary("mul", x, y)._replace(dtype=UINT32), INT64)
        product = fn.binary("or", fn.binary("shl", fn.resize(high, INT64), 32), low)
        return fn.resize(fn.binary("lshr", fn.binary("add", product, addend), shift), x.dtype)

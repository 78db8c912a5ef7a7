"""Matrix units: eight registers of up to 16 rows of 64 bytes, and a product of two into a third.

A kernel uses registers 0 to 3 for sums, 4 and 5 for pixels, and 6 and 7 for weights.
"""

import numpy as np

from qnn.codegen.llvm.text import Function, Pointer, splat
from qnn.codegen.target.steps import outlined, portable_dot
from qnn.dtypes import INT8, INT32, UINT8, Array

ROWS, ROW_BYTES, LANES = 16, 64, 16
SUMS, PIXELS, WEIGHTS = 0, 4, 6


class MatrixUnit:
    """The portable twin, whose registers are memory on the stack."""

    def __init__(self, fn: Function, rows: int, depth: int) -> None:
        """Each product takes `rows` pixels of `depth` bytes."""
        self.fn = fn
        #: The rows and the bytes a row of each register.
        self.shapes = [(rows, ROW_BYTES)] * 4 + [(rows, depth)] * 2 + [(depth // 4, ROW_BYTES)] * 2

    def configuration(self) -> Array:
        """What `ldtilecfg` reads: palette 1, then each register's bytes a row, then its rows."""
        block = np.zeros(64, UINT8)
        block[0] = 1
        block[48:56], block[16:32:2] = zip(*self.shapes, strict=True)
        return block

    def begin(self, configuration: Pointer) -> None:
        self._memory = Pointer(self.fn.at_entry(f"alloca [{8 * ROWS * ROW_BYTES} x i8], align 64"))

    def end(self) -> None:
        pass

    def _register(self, index: int) -> Pointer:
        return self._memory.plus(index * ROWS * ROW_BYTES)

    def zero(self, register: int) -> None:
        with self.fn.loop(ROWS) as row:
            place = self.fn.advance(self._register(register), row.index, ROW_BYTES)
            self.fn.store(place, splat(0, INT32, LANES))

    def _copy(self, register: int, source: tuple[Pointer, int], to: tuple[Pointer, int]) -> None:
        fn, (rows, size) = self.fn, self.shapes[register]
        with fn.loop(rows) as row:
            loaded = fn.load(fn.advance(source[0], row.index, source[1]), INT32, size // 4, False)
            fn.store(fn.advance(to[0], row.index, to[1]), loaded)

    def load(self, register: int, at: Pointer, stride: int) -> None:
        self._copy(register, (at, stride), (self._register(register), ROW_BYTES))

    def store(self, register: int, at: Pointer, stride: int) -> None:
        self._copy(register, (self._register(register), ROW_BYTES), (at, stride))

    def multiply(self, sums: int, pixels: int, weights: int) -> None:
        """Add the products of uint8 pixels and int8 weights."""
        fn = self.fn
        with fn.loop(self.shapes[sums][0]) as row:
            place, x = (fn.advance(self._register(r), row.index, ROW_BYTES) for r in (sums, pixels))
            with fn.loop(self.shapes[weights][0], [fn.load(place, INT32, LANES, False)]) as loop:
                word = fn.load_splat(fn.advance(x, loop.index, 4), INT32, LANES, False)
                at = fn.advance(self._register(weights), loop.index, ROW_BYTES)
                w = fn.load(at, INT8, ROW_BYTES, False)
                loop.values = [
                    outlined(portable_dot)(fn, loop.values[0], fn.bitcast(word, UINT8), w)
                ]
            fn.store(place, loop.values[0])


class Amx(MatrixUnit):
    def _call(self, name: str, *operands: int | str) -> None:
        typed = [f"i8 {each}" if isinstance(each, int) else each for each in operands]
        self.fn.do(self.fn.declare("void", f"llvm.x86.{name}", typed))

    def begin(self, configuration: Pointer) -> None:
        # The configuration belongs to the thread, and any other code may have changed it.
        self._call("ldtilecfg", f"ptr {self.fn.address(configuration)}")

    def end(self) -> None:
        self._call("tilerelease")

    def zero(self, register: int) -> None:
        self._call("tilezero", register)

    def load(self, register: int, at: Pointer, stride: int) -> None:
        self._call("tileloadd64", register, f"ptr {self.fn.address(at)}", f"i64 {stride}")

    def store(self, register: int, at: Pointer, stride: int) -> None:
        self._call("tilestored64", register, f"ptr {self.fn.address(at)}", f"i64 {stride}")

    def multiply(self, sums: int, pixels: int, weights: int) -> None:
        self._call("tdpbusd", sums, pixels, weights)

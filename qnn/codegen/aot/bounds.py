"""Open sizes in an object file: each has an upper bound, and the memory is laid out for those."""

from collections.abc import Mapping

import attrs

from qnn.codegen.llvm.sizes import SizeWriter
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.open_sizes import Layout, OpenSizes
from qnn.codegen.program import Program
from qnn.errors import InputError
from qnn.ir import Shape, Size, dims
from qnn.ir.intervals import Interval, Intervals
from qnn.resources import limits

OUT_OF_BOUNDS = "a size is negative, or above the bound that the model was built with"


@attrs.frozen(eq=False)
class Bounds:
    sizes: OpenSizes
    ranges: Mapping[str, Interval]
    layout: Layout

    @staticmethod
    def of(program: Program, bounds: Mapping[str, int]) -> "Bounds | None":
        if (sizes := program.sizes) is None:
            return None
        ranges = sizes.capped({name: (0, most) for name, most in bounds.items()})
        for name in (name for name in sizes.defined if name not in ranges):
            raise InputError(
                f"the size {name!r} depends on the data, and nothing limits it; "
                "give it an upper bound with --bound, or with build(..., bounds=...)"
            )
        layout = sizes.layout(program.tensor_bytes, ranges)
        limits.check("arena_bytes", layout.arena_bytes(1), "the model's arena")
        return Bounds(sizes, ranges, layout)

    @property
    def names(self) -> list[str]:
        """The caller's array: the sizes that it gives, then those of data that outputs have."""
        shown = set[str]().union(*(dims.names(n) for shape in self.sizes.outputs for n in shape))
        return [*self.sizes.given, *(name for name in self.sizes.defined if name in shown)]

    def most(self, size: Size) -> int:
        return Intervals(self.ranges).most(size)

    def fill_table(self, fn: Function, status: int) -> Pointer:
        """Make the program's table from `%sizes`, or return `status` if one is out of bounds."""
        table = Pointer(fn.at_entry(f"alloca i64, i32 {len(self.layout.table)}"))
        values: list[Index] = list(self.layout.table)
        for at, name in enumerate(self.sizes.given):
            size = _read(fn, at)
            with fn.when(fn.emit(f"icmp ugt i32 {size}, {self.ranges[name][1]}")):
                fn.return_now(f"i32 {status}")
            values[at] = fn.emit(f"zext i32 {size} to i64")
        for at, value in enumerate(values):
            fn.do(f"store i64 {value}, ptr {fn.address(table.plus(8 * at))}")
        return table

    def report(self, fn: Function, table: Pointer) -> None:
        """Copy the sizes that data has defined to `%sizes`."""
        for at, name in enumerate(self.names):
            if name in self.sizes.defined:
                wide = fn.load_scalar(table.plus(8 * self.sizes.names.index(name)), "i64", False)
                place = fn.address(Pointer("%sizes", 4 * at))
                fn.do(f"store i32 {fn.emit(f'trunc i64 {wide} to i32')}, ptr {place}")

    def write_shapes(self, fn: Function, shapes: list[Shape]) -> None:
        """Store the shape that `%tensor` numbers at `%shape`, and return its elements, or -1."""
        names = self.names
        fn.size_writer = SizeWriter(fn, lambda name: fn.as_index(_read(fn, names.index(str(name)))))
        for number, shape in enumerate(shapes):
            with fn.when(fn.emit(f"icmp eq i32 %tensor, {number}")):
                for axis, size in enumerate(shape):
                    word = fn.as_word(fn.index(size))
                    fn.do(f"store i32 {word}, ptr {fn.address(Pointer('%shape', 4 * axis))}")
                fn.return_now(f"i32 {fn.as_word(fn.index(dims.product(shape)))}")
        fn.do("ret i32 -1")


def _read(fn: Function, at: int) -> str:
    return fn.load_scalar(Pointer("%sizes", 4 * at), "i32", fixed=False)

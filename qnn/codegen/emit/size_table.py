"""The entry point's reads and writes of the table of open sizes."""

from collections.abc import Callable

from qnn.codegen.llvm.sizes import SizeWriter
from qnn.codegen.llvm.text import Function, Index, Pointer
from qnn.codegen.open_sizes import OpenSizes, range_names
from qnn.codegen.plan.call import Call
from qnn.codegen.plan.task import Define, SizeGuard
from qnn.ir import Size
from qnn.ir.dims import Formula


class SizeTable:
    def __init__(self, fn: Function, sizes: OpenSizes, table: Pointer) -> None:
        self._fn = fn
        self._places = {name: table.plus(8 * at) for at, name in enumerate(sizes.names)}
        self.forget()

    def forget(self) -> None:
        """Read the table afresh from here on: it may change, and registers are few."""
        self.writer = self._fn.size_writer = SizeWriter(self._fn, self._read)

    def _read(self, name: str | Formula) -> Index:
        assert isinstance(name, str)
        wide = self._load(self._places[name])
        return wide if self._fn.index_type == "i64" else self._fn.emit(f"trunc i64 {wide} to i32")

    def _load(self, place: Pointer) -> str:
        return self._fn.load_scalar(place, "i64", fixed=False)

    def _wide(self, size: Size) -> Index:
        index = self.writer(size)
        is_wide = self._fn.index_type == "i64" or isinstance(index, int)
        return index if is_wide else self._fn.emit(f"sext i32 {index} to i64")

    def _unless(self, holds: str, status: Index, first: Callable[[], None] = lambda: None) -> None:
        with self._fn.exits() as leave:
            leave(holds)
            first()
            self._fn.return_now(f"i32 {status}")

    def guard(self, step: SizeGuard[Call]) -> None:
        for condition, status in step.statuses.items():
            self._unless(self.writer.holds(condition), status)

    def define(self, step: Define[Call], stored: Pointer | None, status: Pointer) -> None:
        fn, values = self._fn, {}
        # After an error, the data may be anything.
        error = fn.load_scalar(status, "i32", fixed=False)
        self._unless(fn.emit(f"icmp eq i32 {error}, 0"), error)
        for name, source in step.sizes.items():
            if source is None:
                assert stored is not None
                value = values[name] = self._load(stored)
                self._unless(fn.emit(f"icmp sge i64 {value}, 0"), step.status)
                if step.most is not None:
                    most = self._wide(step.most)
                    self._unless(fn.emit(f"icmp sle i64 {value}, {most}"), step.status)
            else:
                values[name] = str(self._wide(source))

        def write() -> None:
            for name, value in values.items():
                fn.do(f"store i64 {value}, ptr {fn.address(self._places[name])}")

        for name, value in values.items():
            for end, predicate in zip(range_names(name), ("sge", "sle"), strict=True):
                inside = fn.emit(f"icmp {predicate} i64 {value}, {self._load(self._places[end])}")
                self._unless(inside, step.no_room, write)
        if step.takes_effect:
            write()

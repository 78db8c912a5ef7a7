"""What a program with open sizes asks of its caller: a table of int64, and memory to match.

The table holds the sizes of the inputs, then those that data defines, which the program writes,
then the range provided for each of the latter, then where things lie in the arena. If data defines
a size outside its range, the program writes it and fails.
"""

from collections.abc import Mapping

import attrs

from qnn.codegen.program import ALIGNMENT, OVERREAD
from qnn.ir import Shape, Size, dims
from qnn.ir.dims import Condition
from qnn.ir.intervals import Interval, Intervals
from qnn.resources import limits

#: No size of a model has a name that starts with a null.
SCRATCH_PLACE, SCRATCH_BYTES = "\0scratch", "\0scratch bytes"


def area_name(area: int) -> str:
    return f"\0area {area}"


def range_names(name: str) -> tuple[str, str]:
    return f"\0least {name}", f"\0most {name}"


@attrs.frozen
class Layout:
    """The table for some sizes, and the memory that goes with it."""

    table: tuple[int, ...]
    tensor_bytes: int
    scratch_bytes: int
    #: The elements that each output needs room for.
    outputs: tuple[int, ...]

    def arena_bytes(self, workers: int) -> int:
        return self.tensor_bytes + workers * self.scratch_bytes


@attrs.frozen(eq=False)
class OpenSizes:
    given: tuple[str, ...]
    #: The most that each can be, where that is known.
    defined: Mapping[str, Size | None]
    #: What the given sizes must meet, and the complaint if they do not. The program checks too.
    conditions: Mapping[Condition, str]
    outputs: tuple[Shape, ...]
    #: The bytes of each tensor, stored or not. While they are within the limit, no index overflows.
    volumes: tuple[Size, ...]
    #: The sizes of the buffers that take turns in each area of the arena.
    areas: tuple[tuple[Size, ...], ...]
    #: The bytes that a worker needs for each kernel.
    scratch: tuple[Size, ...] = ()

    @property
    def names(self) -> list[str]:
        """The entries of the table."""
        ranges = (end for name in self.defined for end in range_names(name))
        areas = map(area_name, range(len(self.areas)))
        return [*self.given, *self.defined, *ranges, *areas, SCRATCH_PLACE, SCRATCH_BYTES]

    def complaint(self, sizes: Mapping[str, int]) -> str | None:
        """Why the program does not take these sizes, or None if it does."""
        value_of = dims.Evaluation(sizes)
        broken = (text for each, text in self.conditions.items() if not each.holds(value_of))
        return next(broken, None)

    def capped(self, ranges: Mapping[str, Interval]) -> dict[str, Interval]:
        """Without the values that a size cannot have. One with no range gets all that it can."""
        capped = dict(ranges)
        for name, most in self.defined.items():
            if most is not None and dims.names(most) <= capped.keys():
                limit = Intervals(capped).most(most)
                low, high = capped.get(name, (0, limit))
                capped[name] = min(low, limit), min(high, limit)
        return capped

    def layout(self, start: int, ranges: Mapping[str, Interval]) -> Layout:
        """Provide for all sizes in these ranges. The areas follow the first `start` bytes."""
        most = Intervals(ranges).most
        limits.check("arena_bytes", max(map(most, self.volumes), default=0), "a tensor")
        places = [_aligned(start)]
        for sizes in self.areas:
            places.append(places[-1] + _aligned(max(map(most, sizes))))
        end = places.pop() + OVERREAD
        scratch = _aligned(max(map(most, self.scratch), default=0))
        table = (
            *(ranges[name][0] for name in (*self.given, *self.defined)),
            *(each for name in self.defined for each in ranges[name]),
            *(*places, end, scratch),
        )
        room = tuple(most(dims.product(shape)) for shape in self.outputs)
        return Layout(table, end, scratch, room)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT

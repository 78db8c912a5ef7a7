"""Provides memory for the sizes that data defines, which are known only once a call is under way.

Each such size has a range. A run that leaves it stops there, and is made again with a wider one.
"""

from collections.abc import Callable, Mapping, Sequence

from qnn.codegen.open_sizes import Layout, OpenSizes
from qnn.errors import LimitError
from qnn.ir.intervals import Interval

FIRST_RANGE = (0, 64)
#: A loop that only just fits would otherwise run again for every step that it takes.
_SPARE_ATTEMPTS = 8


class Ranges:
    """The ranges of one call. `lay_out` refuses those that take more memory than is allowed."""

    def __init__(
        self,
        sizes: OpenSizes,
        start: Mapping[str, Interval],
        lay_out: Callable[[Mapping[str, Interval]], Layout],
    ) -> None:
        self._sizes, self._lay_out = sizes, lay_out
        #: The values that have turned up outside their ranges.
        self._seen: dict[str, Interval] = {}
        self._attempts = _SPARE_ATTEMPTS + 2 * len(sizes.defined)
        self._provide(dict(start), dict.fromkeys(sizes.defined, 0))

    def values(self, table: Sequence[int]) -> dict[str, int]:
        return dict(zip((*self._sizes.given, *self._sizes.defined), table, strict=False))

    def widen(self, values: Mapping[str, int]) -> bool:
        """Provide for the values that a run left in the table. False if it already does."""
        roomy = dict(self.ranges)
        for name in self._sizes.defined:
            (low, high), value = self.ranges[name], values[name]
            if not low <= value <= high:
                least, most = self._seen.get(name, (value, value))
                self._seen[name] = min(least, value), max(most, value)
                # Sizes that grew alike are mostly one length. Each would stop a run of its own.
                has_grown = low == 0 and high > FIRST_RANGE[1]
                for other in self._sizes.defined:
                    if other == name or (has_grown and self.ranges[other] == (low, high)):
                        roomy[other] = 0, max(roomy[other][1], 2 * value)
        if roomy == self.ranges:
            return False
        self._provide(roomy, values)
        return True

    def _provide(self, roomy: dict[str, Interval], values: Mapping[str, int]) -> None:
        try:
            self.ranges, self.layout = roomy, self._lay_out(roomy)
        except LimitError:
            self._attempts -= 1
            if self._attempts < 0:
                raise
            exact = {name: (values[name], values[name]) for name in self._sizes.defined}
            self.ranges = roomy | exact | self._seen
            self.layout = self._lay_out(self.ranges)

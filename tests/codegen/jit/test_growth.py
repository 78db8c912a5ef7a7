"""Ranges for the sizes that data defines."""

from types import SimpleNamespace

from qnn.codegen.jit.growth import FIRST_RANGE, Ranges


def test_sizes_that_grew_alike_grow_together():
    start = {"a": (0, 160), "b": (0, 160), "c": (0, 270), "d": FIRST_RANGE, "e": FIRST_RANGE}
    ranges = Ranges(SimpleNamespace(defined=tuple(start)), start, dict)
    assert ranges.widen(dict.fromkeys(start, 0) | {"a": 200, "d": 100})
    assert ranges.layout == start | {"a": (0, 400), "b": (0, 400), "d": (0, 200)}
    assert not ranges.widen(dict.fromkeys(start, 0) | {"a": 200, "b": 200})

"""Hypothesis strategies and checkers for ops, built in or not. Needs `pip install hypothesis`."""

from qnn.testing.call import Call
from qnn.testing.checkers import assert_native_equals_interpreter, assert_near_reference
from qnn.testing.strategies import arrays, calls, qtypes, shapes

__all__ = [
    "Call",
    "arrays",
    "assert_native_equals_interpreter",
    "assert_near_reference",
    "calls",
    "qtypes",
    "shapes",
]

"""Overrides a built-in lowering: a requantize by a power of two becomes one rounding shift.

Run it with `python examples/shift_requantize.py`. Add `target="avx2"` to the decorator to
override the rule for that target alone.
"""

import math

import numpy as np

import qnn


@qnn.lowering("qnn.requantize")
def as_shift(b, op, x):
    """Where this declines, the built-in rule takes over."""
    if op.rounding is not qnn.Rounding.HALF_AWAY or x.qtype.channels or op.out.channels:
        return b.decline("it needs one scale and ties away from zero")
    (before, old), (after, new) = math.frexp(x.qtype.scale), math.frexp(op.out.scale)
    if before != after or not 0 < new - old < 32:
        return b.decline("the ratio is no power of two below 1")
    return b.narrow(b.shr_round(b.centered(x), new - old), op.out)


def main():
    x = qnn.input("x", (4,), qnn.QType("int32", scale=0.25))
    shifted = qnn.op.requantize(x, qnn.QType("int8", scale=1.0)).named("shifted")
    scaled = qnn.op.requantize(x, qnn.QType("int8", scale=0.75)).named("scaled")
    graph = qnn.Graph([x], [shifted, scaled])
    qnn.transform.canonicalize(graph, trace=print)
    print(*qnn.compile(graph)(np.int32([-6, 5, 6, 1000])))


if __name__ == "__main__":
    main()

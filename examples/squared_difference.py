"""A new quantized op in one file: its attrs, type rule, meaning and lowering.

Run it with `python examples/squared_difference.py`.
"""

import attrs
import numpy as np

import qnn


@qnn.define_op("acme.squared_difference")
@attrs.frozen
class SquaredDifference(qnn.Op):
    """(x - y)^2, for 8-bit x and y that broadcast and have one scale each."""

    free_output = True  # a requantize that follows may merge into `out`
    out: qnn.QType

    def infer(self, x, y):
        for role, operand in (("x", x), ("y", y)):
            if operand.qtype is None or operand.qtype.channels or operand.dtype.itemsize != 1:
                raise qnn.GraphError(f"{role} is {operand}; takes 8 bits with one scale")
        return qnn.Tensor(qnn.broadcast(x.shape, y.shape), self.out)

    def reference(self, x, y):
        return (x - y) ** 2


@qnn.lowering(SquaredDifference)
def through_floats(b, op, x, y):
    """A rule may emit any op, not only primitives."""
    difference = qnn.op.dequantize(x) - qnn.op.dequantize(y)
    return qnn.op.quantize(difference * difference, op.out)


@qnn.lowering(SquaredDifference)
def with_shared_scale(b, op, x, y):
    """Registered last, so tried first."""
    if x.qtype.scale != y.qtype.scale:
        return b.decline("the scales differ")
    difference = b.centered(x) - b.centered(y)
    return b.rescale(difference * difference, x.qtype.scale**2, op.out)


def main():
    x = qnn.input("x", (4,), qnn.QType("int8", scale=0.5))
    y = qnn.input("y", (4,), qnn.QType("int8", scale=0.5, zero_point=10))
    graph = qnn.Graph([x, y], [SquaredDifference(qnn.QType("uint8", scale=0.25))(x, y)])
    print(graph)
    print(qnn.compile(graph)(np.int8([1, 2, 3, 100]), np.int8([10, 10, 10, 10])))


if __name__ == "__main__":
    main()

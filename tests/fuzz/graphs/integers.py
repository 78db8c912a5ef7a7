"""Graphs of plain integers, small or over the whole range of their type."""

import numpy as np
from onnx import helper

from tests.fuzz.graphs.draft import need
from tests.fuzz.graphs.moves import concat, convolution, matrix, move, some_axis

DTYPES = (np.int32, np.int32, np.int64, np.int64, np.uint8, np.int8, np.int16, np.uint32)
BINARY = "Add Sub Mul Min Max BitwiseAnd BitwiseOr BitwiseXor"


def operand(g, x):
    return g.partner(x) if g.chance(0.6) else g.whole(x.dtype, *g.broadcast_shape(x), most=100)


def unary(g, x):
    if g.chance(0.3):
        return g("Clip", x, *np.sort(g.whole(x.dtype, 2, most=100)))
    return g(g.pick("Abs", "Neg", "Sign", "BitwiseNot", "Relu"), x)


def binary(g, x):
    y = operand(g, x)
    return g(g.pick(*BINARY.split()), *g.pick((x, y), (y, x)))


def divide(g, x):
    divisors = g.whole(x.dtype, *g.broadcast_shape(x), most=20)
    # The least integer over -1 traps.
    divisors = np.where(np.isin(divisors, (0, -1)), 7, divisors).astype(x.dtype)
    return g(g.pick("Div", "Mod"), x, divisors)


def select(g, x):
    comparison = g.pick("Less", "Equal", "GreaterOrEqual")
    return g("Where", g(comparison, x, operand(g, x)), x, operand(g, x))


def cast(g, x):
    return g("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(g.pick(*DTYPES))))


def reduce(g, x):
    kind = g.pick("Sum", "Max", "Min", "Mean", "L1")
    # ONNX does not say what a sum that overflows is.
    need(kind in ("Max", "Min") or all(np.abs(v.astype(float)).sum() < 2**31 for v in x.values))
    return g(f"Reduce{kind}", x, g.rng.permutation(x.rank)[:2], keepdims=g.between(0, 1))


def scan(g, x):
    if g.chance(0.5):
        return g("CumSum", x, np.array(some_axis(g, x)), reverse=g.between(0, 1))
    last = g.between(0, 1)
    return g(g.pick("ArgMax", "ArgMin"), x, axis=some_axis(g, x), select_last_index=last)


def product(g, x):
    if x.dtype.itemsize > 1:
        return g("MatMul", x, g.whole(x.dtype, *matrix(g, x), most=9))
    shape, attributes = convolution(g, x) if g.chance(0.5) else (matrix(g, x), {})
    operands = x, g.whole(x.dtype, *shape), g.whole(x.dtype), g.whole(x.dtype)
    return g("ConvInteger" if attributes else "MatMulInteger", *operands, **attributes)


STEPS = (unary, binary, binary, divide, select, cast, reduce, scan, product, concat, *[move] * 4)


class Integers:
    def __init__(self, g):
        self.g, dtype, most = g, g.pick(*DTYPES), g.pick(5, 1000, None)
        g.tensors += g.add_inputs(lambda *shape: g.whole(dtype, *shape, most=most))

    def step(self, x):
        return self.g.run(self.g.pick(*STEPS)(self.g, x))

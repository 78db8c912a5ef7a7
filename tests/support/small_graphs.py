"""Graphs that are quick to compile, each with one feature that running a model must handle."""

import numpy as np

import qnn
from qnn.ir import State

INPUT = qnn.QType("int8", 0.05, 3)


def affine(shape=(2, 3), dtype="float32", by=2):
    """y = x * by + 1."""
    x = qnn.input("x", shape, dtype)
    return qnn.Graph([x], [(x * by + 1).named("y")])


def sum_and_difference():
    a, b = (qnn.input(name, (4,), "int32") for name in "ab")
    return qnn.Graph([a, b], [(a + b).named("sum"), (a - b).named("difference")])


def accumulator(shape=(1, 4)):
    """Returns its input plus its state, which starts at 5 and grows by 1 in each call."""
    x, count = qnn.input("x", shape, "int32"), qnn.input("count", (4,), "int32")
    return qnn.Graph([x], [x + count], [State(count, count + 1, np.full(4, 5, np.int32))])


def look_up():
    """Returns 10 times each index, for indices under 6."""
    ids = qnn.input("ids", (3,), "int32")
    return qnn.Graph([ids], [qnn.Builder().gather(qnn.const(np.arange(6) * 10, "int32"), ids, 0)])


def convolution(size=8, channels=5, seed=0):
    rng = np.random.default_rng(seed)
    x = qnn.input("x", (1, size, size, channels), INPUT)
    weights = rng.integers(-127, 128, (channels, 3, 3, channels))
    total = qnn.op.conv2d(x, qnn.const(weights, qnn.QType("int8", 0.01)), padding=(1, 1, 1, 1))
    return qnn.Graph([x], [qnn.op.requantize(total, qnn.QType("int8", 0.06 * channels**0.5, -4))])


def large_convolution():
    """Large enough for threads."""
    return convolution(size=40, channels=32)


def random_input(graph, seed=0):
    (value,) = graph.inputs
    return np.random.default_rng(seed).integers(-128, 128, value.shape).astype(value.dtype)

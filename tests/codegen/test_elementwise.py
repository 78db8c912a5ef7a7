import itertools
import operator

import numpy as np
import pytest

import qnn
from qnn.codegen.generate import stages
from tests.support.native import TARGETS, Case, every_family
from tests.support.random_layers import pick

b = qnn.Builder()
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
FLOATS = ["float32", "float64"]


def edges(dtype):
    if np.dtype(dtype).kind == "f":
        sizes = [0, 0.49999997, 0.5, 1.5, 2.5, 127.5, 255.5, 2**23 + 1, 2**31, 2**32, 1e19, np.inf]
        return np.array([*sizes, *(-size for size in sizes), np.nan], dtype)
    bits, limits = 8 * np.dtype(dtype).itemsize, np.iinfo(dtype)
    values = [0, 1, 2, 3, 6, bits - 1, bits, -1, -2, -3, -6, limits.max // 2 + 1, limits.min + 1]
    return np.array([v for v in [*values, limits.min, limits.max] if v >= limits.min], dtype)


@every_family
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_every_op_on_every_pair_of_edge_values(dtype, target):
    case, kind = Case(), np.dtype(dtype).kind
    x, y = (case.given(each.ravel()) for each in np.meshgrid(edges(dtype), edges(dtype)))
    ops = [operator.add, operator.sub, operator.mul, operator.truediv, b.min, b.max]
    ops += [b.eq, b.ne, b.lt, b.le, lambda x, y: b.select(b.lt(x, 1), x, y), lambda x, _: b.abs(x)]
    if kind == "f":
        modes = ["even", "away", "floor", "ceil", "trunc"]
        ops += [lambda x, _, mode=mode: b.round(x, mode) for mode in modes]
        ops += [lambda x, _: b.sqrt(x), *[lambda x, y: b.fma(x, y, x)] * (dtype == "float32")]
    else:
        ops += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift]
        ops += [lambda x, _: b.clz(x), lambda x, _: x / 7, lambda x, _: x >> 3]
        ops += [b.shr_round, lambda x, _: b.shr_round(x, 2)] * (kind == "i")
        ops += [b.mulh_round] * (dtype in ("int16", "int32"))
    outputs = [op(x, y) for op in ops]
    outputs += [b.cast(x, other) for other in ["bool", *INTEGERS, *FLOATS] if other != dtype]
    case.check(outputs, target)


@every_family
def test_broadcasts_and_ragged_rows(target):
    case, outputs = Case(), []
    shapes = [(1,), (3,), (67,), (40, 3), (5, 1, 17), (2, 3, 4, 5), (4099,)]
    for shape, dtype in zip(shapes, itertools.cycle(["int8", "float32", "int16"])):
        thin = [size if at % 2 else 1 for at, size in enumerate(shape)]
        x, y = case.input(shape, dtype), case.input(thin, dtype)
        outputs.append(b.max(x * y, case.random(shape[-1:], dtype)))
    case.check(outputs, target)


@every_family
def test_tables_clamp_their_index(target):
    case = Case()
    tables = [(256, "int8"), (513, "int16"), (7, "float32"), (300, "int32"), (40, "int64")]
    index = case.input((3, 37), "int32", -20, 600)
    outputs = [b.lut(index, case.random((size,), dtype)) for size, dtype in tables]
    outputs.append(b.lut(case.input((50,), "uint8"), case.input((90,), "uint8")))
    every = case.given(np.arange(-9, 300, dtype=np.int32))
    outputs += [b.lut(every, case.random((256,), dtype)) for dtype in ("int8", "uint8")]
    case.check(outputs, target)


@every_family
@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_a_long_function_of_16_bits_becomes_a_table(dtype, target):
    case = Case()
    x = case.given(np.resize(edges(dtype), 50))
    y = b.cast(x, "int32")
    for _ in range(10):
        y = b.shr_round(b.mulh_round(y * 77777, 1518500250), 9) ^ b.cast(x, "int32")
    outputs = [y, (y >> 12) + case.input((50,), "int32")]
    case.check(outputs, target)
    tabulated = dict(stages(qnn.Graph(case.values, outputs), TARGETS[target]))["tabulate"]
    assert "mulh_round" not in str(tabulated)


@every_family
def test_an_index_that_wraps_below_zero_is_clamped_too(target):
    case, table = Case(), np.arange(1, 257, dtype=np.int32)
    index = b.cast(case.given(np.arange(256, dtype=np.uint8)), "int8")
    case.check([b.lut(index, table)], target, [[*range(1, 129), *[1] * 128]])


def test_ranges_allow_for_integers_that_float64_rounds():
    case, large = Case(), 2**60
    x, y = (b.cast(case.given(np.uint8(each)), "int64") for each in ([0, 255], [0, 0]))
    small = (x + (large + 100)) - (y * 0 + large)
    ones = b.reshape(b.clamp(x, 1, 1), (1, 2))
    total = b.matmul(ones, qnn.const(np.int64([[large + 100], [-large]])), dtype="int64")
    case.check([b.min(small, 300), b.min(total, 50)], "generic", [[100, 300], [[50]]])
    model = qnn.compile(qnn.Graph(case.values, [b.gather(qnn.const(np.arange(300)), small, 0)]))
    with pytest.raises(qnn.InputError, match="out of range"):
        model(*case.arrays)


def random_arithmetic(case):
    """A chain of the steps that the range-based rewrites look for, with constants near limits."""
    shape = (9, 21)
    x = case.input(shape, pick(case, "int8", "uint8", "int16", "int32"))
    for _ in range(pick(case, 4, 8, 12)):
        if x.dtype.kind == "f":
            y = pick(case, 0.0, 255.0, -3.5, 0.37, 1e9, -128.0)
            rounded = b.round(x, pick(case, "even", "away", "floor"))
            whole = b.cast(rounded, pick(case, "int32", "int32", "int64", "uint8"))
            x = pick(case, x * y, x + y, b.max(x, y), b.min(x, y), b.fma(x, y, 3.0), whole, whole)
            continue
        limits, sizes = np.iinfo(x.dtype), pick(case, (), (), shape[1:])
        reach = min(pick(case, 3, 130, 40000, 2**31), limits.max)
        y = case.random(sizes, x.dtype, max(-reach, limits.min), reach)
        count = case.random(sizes, x.dtype, 0, pick(case, 3, limits.bits - 1))
        dtype = pick(case, "int8", "uint8", "int16", "int32", "int32", "int64", "float32")
        steps = [x + y, x - y, x * y, b.min(x, y), b.max(x, y), x << count, x >> count]
        steps += [b.cast(x, dtype), b.cast(x, dtype), x + case.input(shape, x.dtype)]
        steps += [b.saturate(x, dtype)] * 2 if dtype != "float32" else []
        if x.dtype == "int32":
            halved = b.mulh_round(x << pick(case, 1, 15), 2**30)
            steps += [halved, b.shr_round(b.mulh_round(x, 1518500250), count)]
        x = pick(case, *steps)
    return x


@every_family
def test_random_arithmetic(target):
    case = Case(len(target))
    case.check([random_arithmetic(case) for _ in range(25)], target)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("length", [21, 256, 257])
def test_the_first_and_the_last_extreme_byte(length, dtype):
    case, limits = Case(), np.iinfo(dtype)
    x = case.rng.choice([limits.min, 0, 1, limits.max], (9, length)).astype(dtype)
    x[0], x[1], x[1, -1], x[2], x[2, -1] = 1, 1, limits.max, 1, limits.min
    given, outputs, wanted = case.given(x), [], []
    for op, find in (qnn.op.nn.ArgMax, np.argmax), (qnn.op.nn.ArgMin, np.argmin):
        outputs += [op(axis=1, last=last, keepdims=False)(given) for last in (False, True)]
        wanted += [find(x, 1), length - 1 - find(x[:, ::-1], 1)]
    case.check(outputs, "avx2", wanted)

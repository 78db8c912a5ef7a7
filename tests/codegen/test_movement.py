import pytest

import qnn
from qnn.codegen.generate import plan
from tests.support.native import TARGETS, Case, every_family
from tests.support.random_layers import pick

b = qnn.Builder()


def moved(case, x):
    """x after one random step that a view may or may not be able to express."""
    axis = int(case.rng.integers(x.rank))
    size, rank = x.shape[axis], x.rank
    match case.rng.integers(9):
        case 0:
            return b.transpose(x, case.rng.permutation(rank).tolist())
        case 1:
            return b.reshape(x, pick(case, (-1, x.shape[0]), (1, x.shape[-1], -1), x.shape[::-1]))
        case 2:
            step = pick(case, 1, 2, 5, -1, -3)
            count = -(-size // abs(step))
            return b.slice(x, axis, 0 if step > 0 else size - 1, count, step)
        case 3:
            widths = [case.rng.integers(3, size=2).tolist() for _ in range(rank)]
            return b.pad(x, widths, case.random((), x.dtype))
        case 4:
            return b.concat([x, case.input(x.shape, x.dtype), x][: pick(case, 2, 3)], axis)
        case 5:
            indices = case.random(pick(case, (3,), (9,)), "int32", 0, size - 1)
            return b.gather(x, pick(case, case.given, qnn.const)(indices), axis)
        case 6 if rank < 4:
            return b.broadcast(b.reshape(x, (*x.shape, 1)), (*x.shape, pick(case, 2, 3)))
        case 7 if x.dtype.kind != "b":
            return b.reduce("max", x, [axis])
    return x ^ case.input(x.shape, x.dtype) if x.dtype.kind != "f" else x * 2


def random_movement(case):
    shape = [pick(case, 1, 2, 3, 7, 18) for _ in range(pick(case, 1, 2, 3, 3))]
    x = case.input(shape, pick(case, "int8", "int16", "float32", "int64", "bool"))
    for _ in range(4):
        x = moved(case, x)
    return x


@every_family
@pytest.mark.parametrize("seed", range(2))
def test_random_chains_of_movement(seed, target):
    case = Case([seed, len(target)])
    case.check([random_movement(case) for _ in range(8)], target)


@every_family
def test_transposes_by_blocks(target):
    case = Case()
    kinds = [
        ("float32", (2, 19, 37)),
        ("int8", (1, 64, 6)),
        ("int16", (3, 16, 16)),
        ("int64", (1, 17, 5)),
    ]
    case.check([b.transpose(case.input(shape, dtype), (0, 2, 1)) for dtype, shape in kinds], target)


def random_reduction(case):
    shape = [pick(case, 1, 2, 5, 8, 21, 70) for _ in range(pick(case, 1, 2, 3))]
    dtype, wide = pick(
        case, ("int8", "int32"), ("uint8", "uint8"), ("int16", "int64"), ("float32",) * 2
    )
    x, kind = case.input(shape, dtype), pick(case, "sum", "max", "min")
    axes = [axis for axis in range(len(shape)) if pick(case, True, False)] or [-1]
    reduced = b.reduce(kind, x, axes, wide)
    centered = b.cast(x, wide) - reduced
    return pick(case, reduced, centered, centered + b.reduce("max", centered, [-1]))


def random_window(case):
    x = case.input((2, 9, 11, pick(case, 1, 3, 16, 37)), pick(case, "int8", "uint8", "int16"))
    kind, dtype = pick(case, ("max", None), ("min", None), ("sum", "int32"))
    size, strides = pick(case, (2, 2), (3, 3), (4, 5), (1, 3)), pick(case, (1, 1), (2, 2), (3, 1))
    return b.reduce_window(kind, x, size, strides, pick(case, (1, 1), (2, 2)), dtype)


@every_family
def test_random_reductions(target):
    case = Case(len(target))
    outputs = [make(case) for make in (random_reduction, random_reduction, random_window) * 5]
    case.check(outputs, target, sums=True)


@every_family
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_whose_carries_swap(reverse, target):
    case = Case()
    w = qnn.const(case.random((9, 9), "int8"))

    def step(carries, entries, invariants):
        total = b.matmul(carries[0], w) + entries[0] + invariants[0]
        return [carries[1], b.cast(total >> 6, "int8")], [total]

    carries = [case.input((2, 9), "int8") for _ in range(2)]
    others = [case.input((5, 2, 9), "int32")], [case.input((9,), "int32")]
    last, stacked = b.scan(step, carries, *others, reverse=reverse)
    case.check([*last, *stacked], target)


def test_padding_and_concatenation_copy_nothing():
    case = Case()
    x = case.input((1, 8, 8, 16), "float32")
    w = [qnn.const(case.random((n, 2, 2, 16), "float32")) for n in (8, 8, 4)]
    joined = b.concat([b.conv(x, each) for each in w[:2]], 3)
    names = case.algorithms([b.conv(joined, w[2], padding=(1, 1, 1, 1))], "avx2")
    assert [name.split()[0] for name in names] == ["gemm", "gemm", "border", "gemm"]


def test_the_arena_of_a_chain_holds_two_tensors():
    x = y = qnn.input("x", (64, 256), "float32")
    for _ in range(10):
        y = b.matmul(y, qnn.const(Case().random((256, 256), "float32")))
    assert plan(qnn.Graph([x], [y]), TARGETS["avx2"]).tensor_bytes < 2.1 * 64 * 256 * 4

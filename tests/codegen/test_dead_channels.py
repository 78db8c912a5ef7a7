import numpy as np
import pytest

import qnn
from qnn.codegen.generate import make_legal
from qnn.codegen.passes.channel_order import matched_order
from qnn.op import prim
from tests.support.native import TARGETS, Case

b = qnn.Builder()


def narrowed(case, total):
    bias = qnn.const(case.random(total.shape[-1:], "int32", -999, 999))
    return b.cast((total + bias) >> 7, "int8")


def conv(case, x, filters, unread=(), **options):
    """Its weights equal their zero points, which differ by filter, in the `unread` channels."""
    zero = case.random((filters,), "int8", -5, 5)
    w = case.random((filters, 3, 3, x.shape[-1] // options.get("groups", 1)), "int8", -100, 100)
    w[..., list(unread)] = zero[:, None, None, None]
    zeros = {"x_zero": qnn.const(np.int8(3)), "w_zero": qnn.const(zero)}
    return narrowed(case, b.conv(x, qnn.const(w), padding=(1, 1, 1, 1), **zeros, **options))


def filters_of(case, outputs):
    legal = make_legal(qnn.Graph(case.values, outputs), TARGETS["avx2"])
    products = (node for node in legal.nodes if isinstance(node.op, prim.Conv | prim.MatMul))
    return [node.outputs[0].shape[-1] for node in products]


def test_unread_channels_go_from_a_pool_a_depthwise_layer_and_its_producer():
    case = Case()
    x = conv(case, conv(case, case.input((1, 6, 6, 5), "int8"), 40), 40, groups=40)
    x = b.reduce_window("max", x, (2, 2), (2, 2))
    outputs = [conv(case, x, 12, unread=range(1, 30))]
    assert filters_of(case, outputs) == [16, 16, 12]
    case.check(outputs, "avx2")


@pytest.mark.parametrize(("other", "kept"), [("reader", 24), ("output", 32), ("sum", 32)])
def test_both_sides_of_an_add_keep_what_anything_reads(other, kept):
    case = Case()
    x = case.input((1, 4, 4, 8), "int8")
    left = conv(case, x, 32)
    outputs = [conv(case, left + conv(case, x, 32), 8, unread=range(8, 32))]
    if other == "reader":
        outputs.append(conv(case, left, 8, unread=range(20)))
    else:
        outputs.append(left if other == "output" else b.reduce("sum", left, [-1], "int32"))
    assert filters_of(case, outputs)[:2] == [kept, kept]
    case.check(outputs, "avx2")


def test_a_channel_that_only_dropped_filters_read_goes_too():
    case = Case()
    first, second, third = (case.random((32, 32), "int8") for _ in range(3))
    third[8:], second[16:, :8] = 0, 0
    x = case.input((3, 32), "int8")
    for w in (first, second, third):
        x = narrowed(case, b.matmul(x, qnn.const(w)))
    assert filters_of(case, [x]) == [16, 8, 32]
    case.check([x], "avx2")


def test_zero_float_weights_still_pass_a_nan_on():
    case = Case()
    first, second = case.random((4, 32), "float32"), case.random((32, 4), "float32")
    first[0, 31], second[8:] = np.nan, 0
    y = b.matmul(b.matmul(case.input((2, 4), "float32"), qnn.const(first)), qnn.const(second))
    case.check([y], "avx2", [np.full((2, 4), np.nan)])


def test_channels_are_ordered_so_that_no_pair_of_weights_saturates():
    case = Case()
    x, first = case.input((40, 16), "uint8"), case.random((16, 152), "int8")
    hidden = b.cast(b.clamp(b.matmul(x, qnn.const(first)) >> 7, 0, 255), "uint8")
    w = np.clip(case.rng.normal(0, 36, (152, 24)), -127, 127).astype(np.int8)

    def saturating(rows):
        return np.count_nonzero(np.abs(rows.astype(int).reshape(-1, 2, 24).sum(1)) > 128)

    order = matched_order(w.astype(int))
    assert sorted(order) == list(range(152))
    assert saturating(w[order]) == 0 < saturating(w)
    total = b.matmul(hidden, qnn.const(w))
    assert case.algorithms([total], "avx2")[-1].startswith("gemm int8/1 ")
    wanted = np.clip(case.arrays[0].astype(np.int64) @ first >> 7, 0, 255) @ w
    case.check([total], "avx2", [wanted])

import attrs
import numpy as np
import pytest

import qnn
from qnn.api.binaries import program_for
from qnn.codegen import generate as pipeline
from qnn.codegen.emit.module import emit_program
from qnn.codegen.generate import plan
from qnn.codegen.kernel import excess
from qnn.codegen.kernel.gemm import Gemm
from qnn.codegen.kernel.table import KERNELS
from qnn.codegen.plan.model import plan_model
from qnn.codegen.plan.packing import Packing, Weights
from qnn.codegen.plan.text import format_model
from qnn.codegen.target import isa_for
from tests.support.native import TARGETS, Case

b = qnn.Builder()
AVX2 = TARGETS["avx2"]


def dense(case, x, w=None):
    w = case.random((64, 64), "int8") if w is None else w
    total = b.matmul(x, qnn.const(w)) + qnn.const(case.random((64,), "int32", -999, 999))
    return b.cast((total >> 9) ^ int(case.random((), "int32", 130, 250)), "int8")


def planned(case, outputs, target=AVX2):
    return plan(qnn.Graph(case.values, outputs), target)


def weight_keys(model):
    buffers = [buffer for call in model.calls for buffer, _ in call.operands]
    return {buffer.packing.key for buffer in buffers if isinstance(buffer, Weights)}


def test_layers_that_differ_only_in_data_have_one_plan_emitted_once(monkeypatch):
    case = Case()
    outputs = [dense(case, case.input((1, 64), "int8")) for _ in range(3)]
    products = [c.plan for c in planned(case, outputs).calls if isinstance(c.plan, Gemm)]
    assert len(products) == 3 and len(set(products)) == 1
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        products[0].packed = False

    emitted, emit = [], Gemm.emit
    monkeypatch.setattr(Gemm, "emit", lambda *args: emitted.append(emit(*args)))
    case.check(outputs, AVX2.twin())
    assert len(emitted) == 1


def test_what_changes_the_code_changes_the_plan():
    """Each pair has one shape and the same ops, and differs in a proof or in an immediate."""
    case = Case()
    x, y = (case.input((40,), "int32") for _ in range(2))
    pairs = [
        (x >> (y & 29), x >> (y & 93)),
        (x / ((y & 5) + 3), x / ((y & 5) + -3)),
        (x >> 5, x >> 6),
        (x + 1, x + 2),
    ]
    outputs = [value for pair in pairs for value in pair]
    for first, second in pairs:
        assert planned(case, [first]).calls[0].plan != planned(case, [second]).calls[0].plan
    assert planned(case, [x + 11]).calls[0].plan == planned(case, [x + 13]).calls[0].plan
    case.check(outputs, "avx2")


def test_planning_writes_no_code_and_packs_nothing(monkeypatch):
    monkeypatch.setattr("qnn.codegen.llvm.text.Function.__init__", None)
    monkeypatch.setattr(Packing, "run", None)
    case = Case()
    x = case.input((1, 16, 16, 16), "int8")
    y = b.conv(x, qnn.const(case.random((16, 3, 3, 16), "int8")), padding=(1, 1, 1, 1))
    text = format_model(planned(case, [y.named("layer")]))
    assert ": winograd F(4x4)" in text and ": border" in text and "weights:" in text
    assert "# layer" in text and " at 0x" not in text


@pytest.mark.parametrize("target", ["avx2", "amx"])
def test_every_candidate_gives_the_same_integers(target, monkeypatch):
    case = Case()
    x = case.input((1, 6, 6, 16), "uint8")
    w, filters = (case.random((16, 3, 3, depth), "int8", -20, 20) for depth in (16, 1))
    outputs = [b.conv(x, qnn.const(w)), b.conv(x, qnn.const(filters), groups=16)]
    counts, algorithms = [1], set()

    def generate_with(index):
        def choose(task, candidates):
            counts.append(len(candidates))
            return candidates[min(index, len(candidates) - 1)]

        def generate(graph, target, timed):
            model = plan_model(graph, isa_for(target), KERNELS, choose)
            algorithms.update(call.plan.algorithm.split()[0] for call in model.calls)
            return emit_program(model)

        return generate

    index = 0
    while index < max(counts):
        monkeypatch.setattr("qnn.api.binaries.generate_legal", generate_with(index))
        case.check(outputs, target)
        index += 1
    assert index > 4 and algorithms >= {"gemm", "winograd", "depthwise"}


def test_packed_weights_are_named_by_content_and_layout():
    w = Case().random((64, 64), "int8")
    other = w.copy()
    other[63, 63] ^= 1

    def keys(rows, w, target=AVX2):
        case = Case()
        return weight_keys(planned(case, [dense(case, case.input((rows, 64), "int8"), w)], target))

    assert keys(48, w) == keys(96, w.copy()) != set()
    assert not keys(48, w) & keys(48, other)
    assert not keys(48, w) & keys(48, w.T)
    assert not keys(48, w) & keys(48, w, TARGETS["neon"])


def test_equal_weights_and_large_tables_are_stored_once():
    case = Case()
    w, table = case.random((128, 128), "float32"), case.random((1 << 14, 2), "float32")
    outputs = []
    for _ in range(3):
        outputs.append(b.matmul(case.input((4, 128), "float32"), qnn.const(w)))
        outputs.append(b.gather(qnn.const(table), case.input((5,), "int32", 0, 9999), axis=0))
    program = program_for(qnn.Graph(case.values, outputs), AVX2)
    assert program.constants.nbytes < 1.1 * (w.nbytes + table.nbytes)
    case.check(outputs, "avx2", sums=True)


def test_excess_weights_are_estimated_once_for_each_step(monkeypatch):
    asked, rate = [], excess._rate
    monkeypatch.setattr(excess, "_rates", {})
    monkeypatch.setattr(excess, "_rate", lambda *args: asked.append(args[1]) or rate(*args))
    case = Case()
    w = qnn.const(case.random((32, 3, 3, 8), "int8", -9, 9))
    model = planned(case, [b.conv(case.input((1, 9, 9, 8), "uint8"), w, strides=(3, 3))])
    assert "int8/" in model.calls[-1].plan.algorithm
    assert [limits.span for limits in asked] == [1, 2, 4]


@pytest.mark.parametrize("target", ["avx2", "neon"])
def test_excess_weights_outside_the_sample_are_replayed(target):
    case = Case()
    w = case.random((64, 80), "int8", -3, 3)
    w[:, 79] = -128
    x = np.stack([np.full(64, end, np.int8) for end in (-128, 127)] * 4)
    total = b.matmul(case.given(x), qnn.const(w))
    assert any("+" in name for name in case.algorithms([total], target))
    case.check([total], target, [x @ w.astype(np.int64)])


def test_a_task_that_no_kernel_supports_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(pipeline, "KERNELS", [k for k in pipeline.KERNELS if k is not Gemm])
    case = Case()
    y = b.matmul(case.input((2, 3), "float32"), case.input((3, 4), "float32")).named("scores")
    with pytest.raises(qnn.UnsupportedError, match="prim.matmul 'scores' has no kernel"):
        planned(case, [y])

"""No plug-in meets stale code, and one that a model does not use costs it nothing."""

import attrs
import numpy as np
import pytest

import qnn
from qnn.frontend import onnx, tflite
from qnn.op import nn
from tests.plugins.test_converters import X, onnx_file, tflite_file, times

ONNX, TFLITE = onnx_file("Relu(x)"), tflite_file("RELU")
#: A model, a decorator, and where the function that it takes finds x.
HOOKS = {
    "onnx": (ONNX, lambda: onnx.converter("Relu"), lambda call: call.value(0)),
    "tflite": (TFLITE, lambda: tflite.converter("RELU"), lambda call: call.input(0)),
    "lowering": (ONNX, lambda: qnn.lowering("nn.relu"), lambda b, op, x: x),
    "kernel": (ONNX, lambda: qnn.external_kernel("nn.relu"), lambda b, op, x: x),
    "rule": (TFLITE, lambda: qnn.rule("nn.relu", exact=True, stage="import"), lambda b, op, x: x),
    "emitted op": (
        ONNX,
        lambda: qnn.rule("prim.max", exact=True, stage="peephole"),
        lambda b, op, x, y: x,
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_an_added_changed_or_removed_function_is_seen(register, work, name):
    data, decorator, operand = HOOKS[name]
    assert qnn.compile(data)(X).tolist() == [0, 2]
    register(decorator(), lambda *arguments: times(operand(*arguments), factor))
    for factor, emits in [(2, True), (3, True), (2, False)]:
        work.clear()
        assert qnn.compile(data)(X).tolist() == [-factor, 2 * factor]
        assert ("emit" in work) == emits
    register.undo()
    work.clear()
    assert qnn.compile(data)(X).tolist() == [0, 2]
    assert work == []


def test_a_function_that_declined_is_asked_again(register):
    def maybe(call):
        return call.value(0) if accepts else call.decline("no")

    register(onnx.converter("Relu"), maybe)
    for accepts in (False, True):
        assert qnn.compile(ONNX)(X).tolist() == ([-1, 2] if accepts else [0, 2])


def test_a_converter_that_changes_the_interface_is_seen(register):
    assert qnn.compile(ONNX).outputs[0].shape == (2,)
    register(onnx.converter("Relu"), lambda call: qnn.op.reshape(call.value(0), (1, 2)))
    assert qnn.compile(ONNX).outputs[0].shape == (1, 2)


def test_a_rule_for_an_op_in_a_loop_is_seen(register):
    def step(carries, entries, _):
        return [nn.Relu()(carries[0] + entries[0])], []

    x = qnn.input("x", (2,), "float32")
    last, _ = qnn.Builder().scan(step, [qnn.const(-5, "float32")], [x], [])
    graph = qnn.Graph([x], last)
    assert qnn.compile(graph)(X) == 2
    register(qnn.lowering("nn.relu"), lambda b, op, x: x)
    assert qnn.compile(graph)(X) == -4


def test_what_a_model_does_not_use_leaves_the_fast_path_on(register, work):
    qnn.compile(ONNX)

    @qnn.define_op("acme.unused")
    @attrs.frozen
    class Unused(qnn.Op):
        pass

    for decorator in (
        qnn.lowering(Unused),
        qnn.lowering("qnn.requantize"),
        qnn.external_kernel("qnn.lstm"),
        qnn.rule("nn.gelu", exact=True),
        onnx.converter("acme.Unused", "Conv"),
        tflite.converter("RELU"),
    ):
        register(decorator, lambda *arguments: None)
    work.clear()
    assert qnn.compile(ONNX)(X).tolist() == [0, 2]
    assert work == []


def test_a_changed_dot_step_is_seen():
    class Scaled(qnn.Isa):
        def __init__(self, target):
            super().__init__(target)
            self.word_step = qnn.DotStep("int16", "int16", "int32", 1, multiply_and_add)

    def multiply_and_add(fn, total, x, w):
        product = fn.binary("mul", fn.resize(x, total.dtype), fn.resize(w, total.dtype))
        return fn.binary("add", total, fn.binary("mul", product, factors[-1]))

    x, w = qnn.input("x", (4, 16), qnn.QType("int8", 1.0)), np.full((16, 16), 3)
    graph = qnn.Graph([x], [qnn.op.dense(x, qnn.const(w, x.qtype))])
    target, factors = attrs.evolve(qnn.find_target("generic"), isa=Scaled), []
    for factor in (1, 2):
        factors.append(factor)
        assert (qnn.compile(graph, target=target)(np.ones((4, 16), "int8")) == 48 * factor).all()

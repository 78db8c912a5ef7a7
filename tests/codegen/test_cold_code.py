"""The JIT does not optimize the code between long kernels, and results stay the same."""

import re

import numpy as np

import qnn
from qnn.codegen.generate import generate_legal, make_legal


def classifier(batch=1, side=32):
    random, scaled = np.random.default_rng(0), qnn.QType("int8", 0.05, 3)
    x = qnn.input("x", (batch, side, side, 32), scaled)
    w = qnn.const(random.integers(-127, 128, (64, 3, 3, 32)), qnn.QType("int8", 0.0005))
    y = qnn.op.requantize(qnn.op.conv2d(x, w, padding=[1] * 4), scaled)
    y = qnn.op.max_pool2d(y, (1, 1), strides=(8, 8))
    y = qnn.op.softmax(qnn.op.mean(y, (1, 2)), qnn.QType("int8", 1 / 256, -128))
    return qnn.Graph([x], [y])


def llvm_ir(graph, jit=True):
    target = qnn.find_target("avx2")
    return generate_legal(make_legal(graph, target), target, False, weights_apart=jit).llvm_ir


def cold(text):
    return set(re.findall(r"@([a-z_]+)[\d.]*\(.* optnone", text))


def test_only_the_entry_point_of_long_kernels_is_cold():
    assert cold(llvm_ir(classifier())) == cold(llvm_ir(classifier("n"))) - {"part"} == {"qnn_run"}
    assert not cold(llvm_ir(classifier(side=1)))
    assert not cold(llvm_ir(classifier(), jit=False))


def test_results_are_the_interpreters():
    graph = classifier()
    x = np.random.default_rng(1).integers(-128, 128, graph.inputs[0].shape, np.int8)
    np.testing.assert_array_equal(qnn.compile(graph)(x), qnn.interpret(graph, x))

"""The registry of targets, through a target from outside the package."""

import re

import attrs
import numpy as np
import pytest

import qnn
from qnn import plugins, testing
from qnn import target as registry
from qnn.api import inspection
from qnn.cli import main
from qnn.codegen.target import isa_for
from qnn.op.lowering import remove_lowering
from tests.support import small_graphs as graphs
from tests.support.native import TARGETS


def backwards(fn, total, x, w):
    """Four products a lane, last first. `xor` with 0 leaves a mark in the IR."""
    products = fn.binary("mul", fn.resize(x, total.dtype), fn.resize(w, total.dtype))
    for first in (3, 2, 1, 0):
        total = fn.binary("add", total, fn.shuffle(products, range(first, x.lanes, 4)))
    return fn.binary("xor", total, 0)


class Acme(qnn.Isa):
    def __init__(self, target):
        super().__init__(target)
        self.byte_step = qnn.DotStep("int8", "int8", "int32", 4, backwards)


ACME = qnn.Target(name="acme", isa=Acme)
MARK = "splat (i32 0)"


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TARGETS", registry.registered_targets())
    yield
    plugins.withdraw(Acme)


def marks(graph, target):
    lines = inspection.llvm_ir(graph, target).splitlines()
    return sum("= xor" in line and line.endswith(MARK) for line in lines)


def test_a_new_target_runs_its_own_step_and_its_twin_does_not():
    qnn.define_target(ACME)
    graph = graphs.convolution(channels=16)
    assert qnn.targets()[-2:] == ["acme", "generic"]
    assert marks(graph, "acme") > 0 == marks(graph, ACME.twin())
    testing.assert_native_equals_interpreter(
        graph, graphs.random_input(graph), targets=["acme", ACME.twin()]
    )


def test_a_target_can_be_the_best():
    qnn.define_target(ACME, before=qnn.targets()[0])
    assert qnn.compile(graphs.affine()).target == "acme"


def test_a_lowering_can_be_for_a_new_target():
    qnn.define_target(ACME)
    x = qnn.input("x", (2,), qnn.QType("int8", 1.0))
    graph = qnn.Graph([x], [qnn.op.requantize(x, qnn.QType("int8", 2.0))])
    rule = qnn.lowering("qnn.requantize", target="acme")(lambda b, op, x: b.raw(x))
    try:
        found = [qnn.compile(graph, target=name)(np.int8([4, 8])) for name in ("acme", "generic")]
    finally:
        remove_lowering(rule)
    assert np.array_equal(found, [[4, 8], [2, 4]])


def test_a_target_brings_its_triple_and_is_the_default_there(tmp_path, capsys):
    qnn.define_target(attrs.evolve(ACME, triples=("aarch64-freebsd",), default=True))
    qnn.save(graphs.convolution(), tmp_path / "m.qnn")
    command = ["build", str(tmp_path / "m.qnn"), "-o", str(tmp_path), "--triple"]
    assert main([*command, "arm64-unknown-freebsd"]) == 0
    assert "acme on aarch64-unknown-freebsd" in capsys.readouterr().out
    assert main([*command, "aarch64-linux-gnu", "--target", "acme"]) == 1
    assert "takes i8mm, neondot, neon, generic" in capsys.readouterr().err


def test_one_name_serves_several_triples():
    triples = ("x86_64-linux", "thumbv6m-none-eabi", "armv7em-none-eabihf")
    found = [qnn.find_target("generic", triple) for triple in triples]
    assert [(each.cpu, each.pointer_bytes) for each in found] == [
        ("x86-64", 8),
        ("cortex-m0", 4),
        ("cortex-m4", 4),
    ]


@pytest.mark.parametrize("name", TARGETS)
def test_a_twin_has_the_steps_of_its_target(name):
    def shape(isa):
        steps = (*isa.matrix_steps, isa.word_step, isa.float_step)
        return [(each.name, each.depth, each.cost) for each in steps], isa.matrix_unit is None

    assert shape(isa_for(TARGETS[name].twin())) == shape(isa_for(TARGETS[name]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "native"}, "other than 'native'"),
        ({"name": "generic"}, "already defined"),
        ({"name": "avx2", "triples": ("amd64-linux",)}, "already defined"),
        ({"triples": "x86_64-linux"}, "expected a tuple of strings"),
        ({"isa": None}, "a subclass of Isa"),
        ({"vector_bytes": 12}, "vector_bytes of"),
        ({"pointer_bytes": 2}, "pointer_bytes of"),
        ({"registers": 0}, "at least 4 registers"),
        ({"features": ("+avx",)}, "without a sign"),
        ({"options": ("avx",)}, "start with"),
    ],
)
def test_a_bad_target_is_refused(changes, message):
    with pytest.raises(qnn.TargetError, match=message):
        qnn.define_target(attrs.evolve(ACME, **changes))


def test_a_step_of_the_wrong_types_is_refused():
    class Wrong(qnn.Isa):
        def __init__(self, target):
            super().__init__(target)
            self.word_step = qnn.DotStep("int8", "int8", "int32", 4, backwards)

    with pytest.raises(qnn.TargetError, match="word_step of the target 'acme' must be"):
        qnn.compile(graphs.affine(), target=attrs.evolve(ACME, isa=Wrong))


def test_indices_are_as_wide_as_a_pointer():
    for triple, width in (("thumbv7m-none-eabi", "32"), ("x86_64-linux", "64")):
        text = inspection.llvm_ir(graphs.convolution(), qnn.find_target("generic", triple))
        assert set(re.findall(r"(?:phi|getelementptr i8, ptr \S+) i(\d+)", text)) == {width}

import ctypes
import os
import signal
from types import SimpleNamespace

import pytest
from llvmlite import binding

import qnn
from qnn import triples
from qnn.codegen import llvm
from qnn.codegen.llvm import compiler
from qnn.codegen.target import host
from qnn.codegen.target.machine import Machine
from qnn.target import find_target

HOST = host.machine_for(find_target("generic"))
ADD = """
define void @add(ptr %p) {
  %x = load <16 x i32>, ptr %p
  %y = mul <16 x i32> %x, %x
  store <16 x i32> %y, ptr %p
  ret void
}
"""


def calling(name):
    return f"declare void @{name}()\ndefine void @f() {{\ncall void @{name}()\nret void\n}}"


@pytest.mark.parametrize(("name", "widest"), [("avx2", "y"), ("avxvnni", "y"), ("avx512", "z")])
def test_registers_are_as_wide_as_the_target_whatever_the_host(name, widest):
    text = llvm.assembly(ADD, host.machine_for(find_target(name)))
    assert [width for width in "xyz" if f"%{width}mm" in text] == [widest]


def test_a_misspelt_intrinsic_is_an_error():
    with pytest.raises(qnn.QnnError, match="llvm.x86.vpdpbsud, which LLVM does not know"):
        llvm.object_code(calling("llvm.x86.vpdpbsud"), HOST)


def test_an_undefined_symbol_is_an_error():
    with pytest.raises(qnn.QnnError, match="does not link"):
        llvm.Library(llvm.object_code(calling("no_such_function"), HOST), ["f"])


@pytest.mark.parametrize("text", ["nonsense", "define void @f() {\n%a = add i8 %a, 1\nret void\n}"])
def test_invalid_ir_is_an_error(text):
    with pytest.raises(qnn.QnnError, match="LLVM refused"):
        llvm.object_code(text, HOST)


def test_ctrl_c_waits_until_llvm_is_done():
    finished = []
    with pytest.raises(KeyboardInterrupt), llvm.compiler._undisturbed():
        signal.raise_signal(signal.SIGINT)
        finished.append(llvm.object_code(ADD, HOST))
    assert finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(
    ("triple", "has_dsp"),
    [
        ("thumbv7m-none-eabi", False),
        ("thumbv7em-none-eabi", True),
        ("thumbv8m.base-none-eabi", False),
        ("thumbv8m.main-none-eabi", False),
        ("thumbv8m.main-none-eabihf", False),
    ],
)
def test_dsp_instructions_are_used_only_where_every_chip_has_them(triple, has_dsp):
    widening_add = """define i32 @f(i32 %sum, i8 %byte) {
      %wide = sext i8 %byte to i32
      %result = add i32 %sum, %wide
      ret i32 %result
    }"""
    machine = Machine.of(find_target("generic", triple), triples.normalize(triple))
    assert ("sxtab" in llvm.assembly(widening_add, machine)) == has_dsp


def object_files(early, functions):
    with llvm.Compilation(HOST, 3) as compilation:
        compilation.start(early)
        compilation.end("\n".join(functions))
        return compilation.object_files()


def test_a_module_in_parts_links_and_runs_as_one(monkeypatch):
    monkeypatch.setattr("qnn.codegen.llvm.splitting._LEAST_CHARACTERS", 1)
    chain = [
        f"define internal i32 @add{n}(i32 %x) nounwind {{\n  %y = call i32 @add{n - 1}(i32 %x)\n"
        f"  %z = add i32 %y, {n}\n  ret i32 %z\n}}"
        for n in range(1, 10)
    ]
    ends = [
        "define internal i32 @add0(i32 %x) {\n  ret i32 %x\n}",
        "define i32 @f(i32 %x) {\n  %y = call i32 @add9(i32 %x)\n  ret i32 %y\n}",
    ]
    codes = object_files([ends[0], *chain[:4]], chain + ends)
    assert len(codes) == 1 if HOST.scattered else len(codes) > 5
    library = llvm.Library(codes, ["f"])
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(library.addresses["f"])(100) == 145


@pytest.mark.parametrize("change", ["gone", "other arguments"])
def test_one_thread_compiles_if_llvmlite_changes(monkeypatch, change):
    functions = [f"define i32 @f{n}() {{\n  ret i32 {n}\n}}" for n in range(3)]
    llvm.object_code(functions[0], HOST)
    real = binding.ffi.lib.LLVMPY_TargetMachineEmitToMemory

    def emit(*arguments):
        return real(*arguments)

    if change == "other arguments":
        emit._cfn = SimpleNamespace(argtypes=[*real.argtypes, ctypes.c_int], restype=real.restype)
    monkeypatch.setitem(binding.ffi.lib._fntab, "LLVMPY_TargetMachineEmitToMemory", emit)
    monkeypatch.setattr(compiler, "_unlocked_emit", compiler._unlocked_emit.__wrapped__)
    monkeypatch.setattr("qnn.codegen.llvm.splitting._LEAST_CHARACTERS", 1)
    (code,) = object_files(functions[:1], functions)
    library = llvm.Library(code, ["f2"])
    assert ctypes.CFUNCTYPE(ctypes.c_int)(library.addresses["f2"])() == 2


def long_function(name):
    adds = "".join(f"  %v{n + 1} = mul i32 %v{n}, %v{n // 2}\n" for n in range(1000))
    return f"define i32 @{name}(i32 %v0) {{\n{adds}  ret i32 %v1000\n}}"


def test_an_error_midway_leaves_no_job_and_no_option_behind():
    with pytest.raises(qnn.QnnError, match="refused"), llvm.Compilation(HOST, 2) as compilation:
        compilation.start([long_function(f"f{n}") for n in range(8)])
        compilation.end("define i32 @wrong() {\n  ret i64 0\n}")
    assert not compiler._jobs
    assert not any(compiler._options.values())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_the_parts_that_are_under_way():
    functions = [long_function(f"f{n}") for n in range(4)]
    with llvm.Compilation(HOST, 2) as compilation:
        compilation.start(functions)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(bool(compiler._jobs) or not llvm.assembly(functions[0], HOST))
        compilation.end("\n".join(functions))
        assert llvm.Library(compilation.object_files(), ["f0", "f3"]).addresses["f3"]
    assert os.waitpid(child, 0)[1] == 0

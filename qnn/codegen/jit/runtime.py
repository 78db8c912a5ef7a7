"""Compiles and links call.ll and pool.ll, once in a process."""

import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from typing import Any

import numpy as np

from qnn.codegen import llvm
from qnn.codegen.jit import cache, layouts
from qnn.codegen.target import host
from qnn.errors import TargetError
from qnn.resources import beside
from qnn.triples import architecture_of

#: The spin-loop hint of each architecture. Arm's `yield` does nothing on most cores.
_PAUSES = {
    "x86_64": "call void @llvm.x86.sse2.pause()",
    "aarch64": "call void @llvm.aarch64.isb(i32 15)",
}
_METH_FASTCALL = 0x80

#: Workers and built-in functions use these until the process ends.
_immortal: list[object] = []


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def python_function(name: str, result: Any, *parameters: Any) -> Any:
    """A function of Python's C API, leaving the shared `ctypes.pythonapi` entry as it is."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def allocate_forever(size: int) -> int:
    """Return the address of zeroed memory that outlives the interpreter."""
    calloc = python_function("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    if (address := calloc(1, size)) is None:
        raise MemoryError
    return int(address)


def new_builtin(plan: ctypes.Structure) -> Any:
    """Return a built-in function that runs `call` of call.ll with this plan, and keeps it alive."""
    pointer = ctypes.c_void_p
    new = python_function("PyCFunction_NewEx", ctypes.py_object, pointer, ctypes.py_object, pointer)
    return new(_method(), np.frombuffer(memoryview(plan).cast("B"), np.uint8), None)


def run(plan: ctypes.Structure, addresses: Sequence[int]) -> None:
    """Run a plan on the inputs, outputs and ticks at these addresses."""
    function = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
        _library().addresses["run"]
    )
    function(ctypes.byref(plan), (ctypes.c_void_p * len(addresses))(*addresses))


def read_ticks() -> int:
    """Read the clock that timed programs count in."""
    return int(ctypes.CFUNCTYPE(ctypes.c_int64)(_library().addresses["ticks"])())


def call_ir() -> str:
    return f"%Head = type [{layouts.HEAD_WORDS} x i64]\n{_source('call.ll')}"


def pool_ir(architecture: str) -> str:
    pause = _PAUSES.get(architecture, "")
    return f"{_source('pool.ll')}\ndefine internal void @pause() nounwind {{\n{pause}\nret void }}"


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


@contextlib.contextmanager
def compiling_meanwhile(threads: int) -> Iterator[None]:
    """Let another core compile what calls on this many threads need, unless that is done."""
    needed = [_library, pool] if threads > 1 else [_library]
    with ThreadPoolExecutor(1) as executor:
        for library in needed:
            if not library.cache_info().currsize:
                beside(executor, library)  # an error comes again when it is used
        yield


@functools.cache
def _library() -> llvm.Library:
    return _linked(call_ir(), ["call", "run", "ticks"])


@functools.cache
def pool() -> llvm.Library:
    return _linked(pool_ir(architecture_of(llvm.host_triple())), ["hold_team", "parallel_for"])


def _linked(text: str, exports: Sequence[str]) -> llvm.Library:
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        raise TargetError("running a model needs a 64-bit Python; `qnn build` serves 32-bit CPUs")
    code = cache.object_code(text, host.machine_for(host.resolve("generic")))
    _immortal.append(library := llvm.Library(code, exports, _imports(text)))
    return library


@functools.cache
def _method() -> int:
    function = _library().addresses["call"]
    method = _MethodDef.from_address(allocate_forever(ctypes.sizeof(_MethodDef)))
    method.name, method.function, method.flags = b"model", function, _METH_FASTCALL
    _immortal.append(method)
    return ctypes.addressof(method)


def _imports(text: str) -> dict[str, int]:
    """The addresses of all that the IR declares."""
    if sys.platform == "win32":
        yield_core = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_core = ctypes.CDLL(None).sched_yield
    names = re.findall(r"^declare \w+ @(Py(?!Array)\w+)", text, re.MULTILINE)
    functions = {name: ctypes.pythonapi[name] for name in names} | {"yield_core": yield_core}
    return {
        **{name: ctypes.cast(f, ctypes.c_void_p).value or 0 for name, f in functions.items()},
        # Any address will do for a function that is never called.
        "PyArray_NewFromDescr": layouts.array_constructor() or 1,
    }

"""Everything that qnn asks of LLVM: compiling IR, and linking objects into this process."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import llvmlite
from llvmlite import binding

from qnn.codegen.llvm.induction import reduce_strength
from qnn.codegen.llvm.splitting import split
from qnn.errors import QnnError, TargetError
from qnn.resources import beside

VERSION: str = llvmlite.__version__

_lock = threading.RLock()
#: The trackers and linkers of libraries that were freed while LLVM was busy.
_unused: list[tuple[Any, Any]] = []

if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM from a thread that was halfway through a call.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Machine(Protocol):
    """The processor to compile for, as LLVM spells it."""

    @property
    def triple(self) -> str: ...
    @property
    def cpu(self) -> str: ...
    @property
    def features(self) -> str: ...
    @property
    def abi(self) -> str: ...
    @property
    def bare_metal(self) -> bool: ...
    @property
    def scattered(self) -> bool: ...


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Hold off forks and Ctrl-C, which could leave llvmlite locked or free an object twice."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        with _lock:
            yield
        return
    interrupts = []
    try:
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
        with _lock:
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupts:
            handler(*interrupts[0])


@functools.cache
def _initialize(triple: str) -> None:
    """The other back ends take memory, so they wait for a triple that needs them."""
    if triple == host_triple():
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()


@functools.cache
def host_triple() -> str:
    with _undisturbed():
        return str(binding.get_process_triple())


@functools.cache
def host_features() -> frozenset[str]:
    """The features that both this CPU and its operating system support."""
    with _undisturbed():
        try:
            features = binding.get_host_cpu_features()
        except RuntimeError:
            return frozenset()
    return frozenset(name for name, present in features.items() if present)


def object_code(llvm_ir: str, machine: Machine) -> bytes:
    """Compile IR as it stands: the kernels gain nothing from LLVM's optimizer."""
    return object_files(llvm_ir, machine, 1)[0]


def object_files(llvm_ir: str, machine: Machine, threads: int) -> tuple[bytes, ...]:
    """The same in parts, which up to `threads` threads compile, and which one `Library` links."""
    # The linker that scatters sections has only been tried on a single object.
    parts = split(llvm_ir, 1 if machine.scattered or _unlocked_emit() is None else threads)
    pending, declared = [], []
    with (
        _options_for(machine),
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(threads) as pool,
    ):
        for part in parts:
            module, emitter = stack.enter_context(_parsed(part, machine))
            declared += [each.name for each in module.functions]
            if part is not parts[-1]:
                pending.append(beside(pool, _emit, module, emitter))
        last = _emit(module, emitter)
        codes = (*(each() for each in pending), last)
    # LLVM takes an intrinsic that it does not know for a function defined elsewhere.
    for name in dict.fromkeys(declared):
        if name.startswith("llvm.") and any(name.encode() + b"\0" in code for code in codes):
            raise QnnError(f"the generated code calls {name}, which LLVM does not know")
    return codes


@functools.cache
def _unlocked_emit() -> Any:
    """The C function behind `emit_object`, or None unless llvmlite has it as this file expects.

    llvmlite holds one lock around every call, though LLVM needs none between contexts.
    """
    try:
        ffi = binding.ffi
        function = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        machine, module, text = ffi.LLVMTargetMachineRef, ffi.LLVMModuleRef, ctypes.c_char_p
        expected = [machine, module, ctypes.c_int, ctypes.POINTER(text), ffi.LLVMMemoryBufferRef]
        return function if [*function.argtypes, function.restype] == expected else None
    except (AttributeError, TypeError):
        return None


def _emit(module: Any, emitter: Any) -> bytes:
    if (emit := _unlocked_emit()) is None:
        return bytes(emitter.emit_object(module))
    library = binding.ffi.lib
    with binding.ffi.OutputString() as error:
        buffer = emit(emitter, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(llvm_ir: str, machine: Machine) -> str:
    with _options_for(machine), _parsed(llvm_ir, machine) as (module, emitter):
        return str(emitter.emit_assembly(module))


def sections(code: bytes) -> list[tuple[str, int]]:
    """The name and size of each section of an object file."""
    with _undisturbed(), binding.ObjectFileRef.from_data(code) as file:
        # The name of one of WebAssembly's custom sections runs on into its content.
        return [((s.name() or b"").decode(errors="replace"), s.size()) for s in file.sections()]


def _is_reduced_here(machine: Machine) -> bool:
    """Whether `reduce_strength` stands in for LLVM's pass, as it does where both were timed."""
    return machine.triple.startswith("x86_64")


@contextlib.contextmanager
def _options_for(machine: Machine) -> Iterator[None]:
    """LLVM's options belong to the process, and other users of llvmlite expect the defaults."""
    with _undisturbed():
        binding.set_option("qnn", f"-disable-lsr={int(_is_reduced_here(machine))}")
        try:
            yield
        finally:
            binding.set_option("qnn", "-disable-lsr=0")


@contextlib.contextmanager
def _parsed(llvm_ir: str, machine: Machine) -> Iterator[tuple[Any, Any]]:
    llvm_ir = reduce_strength(llvm_ir) if _is_reduced_here(machine) else llvm_ir
    # Types and constants live as long as their context, so each module has its own.
    with _undisturbed(), _emitter(machine) as emitter, binding.create_context() as context:
        header = f'target datalayout = "{emitter.target_data}" target triple = "{machine.triple}" '
        try:
            with binding.parse_assembly(header + llvm_ir, context) as module:
                module.verify()
                yield module, emitter
        except RuntimeError as error:
            raise QnnError(f"LLVM refused the generated code: {error}") from None


def _emitter(machine: Machine) -> Any:
    _initialize(machine.triple)
    try:
        target = binding.Target.from_triple(machine.triple)
    except RuntimeError:
        raise TargetError(f"LLVM cannot compile for the triple {machine.triple!r}") from None
    return target.create_target_machine(
        machine.cpu,
        machine.features,
        opt=2,
        reloc="static" if machine.bare_metal or machine.scattered else "pic",
        codemodel="large" if machine.scattered else "small",
        abiname=machine.abi,
    )


class Library:
    """Object files linked into this process. Their code lasts as long as this object does."""

    def __init__(
        self,
        code: bytes | Sequence[bytes],
        exports: Sequence[str],
        imports: Mapping[str, int] | None = None,
    ) -> None:
        builder = binding.JITLibraryBuilder().add_current_process()
        for each in [code] if isinstance(code, bytes) else code:
            builder.add_object_img(each)
        for name in exports:
            builder.export_symbol(name)
        for name, address in (imports or {}).items():
            builder.import_symbol(name, address)
        with _undisturbed():
            _initialize(host_triple())
            # A linker never forgets a library's name, so each library has its own linker.
            linker = binding.create_lljit_compiler(
                use_jit_link=sys.platform != "win32", suppress_errors=False
            )
            try:
                tracker = builder.link(linker, "qnn")
            except RuntimeError as error:
                linker.close()
                raise QnnError(f"the generated code does not link: {error}") from None
            self.addresses: dict[str, int] = {name: tracker[name] for name in exports}
            # At exit, a daemon thread may still be running the code.
            weakref.finalize(self, _unlink, tracker, linker).atexit = False


def _unlink(tracker: Any, linker: Any) -> None:
    # The collector may call this on a worker, for which the lock's holder is waiting.
    _unused.append((tracker, linker))
    if _lock.acquire(blocking=False):
        try:
            with _undisturbed():
                while _unused:
                    for each in _unused.pop():
                        each.close()
        finally:
            _lock.release()

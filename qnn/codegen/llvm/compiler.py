"""Everything that qnn asks of LLVM: compiling IR, and linking objects into this process."""

import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol, Self

import llvmlite
from llvmlite import binding

from qnn.codegen.llvm.induction import reduce_strength
from qnn.codegen.llvm.splitting import Dealer, items_of
from qnn.errors import QnnError, TargetError

VERSION: str = llvmlite.__version__

_lock = threading.RLock()
#: The trackers and linkers of libraries that were freed while LLVM was busy.
_unused: list[tuple[Any, Any]] = []
#: The jobs that threads have in hand. They start under the lock, but run without it.
_jobs: set[Future[Any]] = set()
#: LLVM's options belong to the process, and other users of llvmlite expect the defaults.
_options = {"disable-lsr": False}


def _before_fork() -> None:
    _lock.acquire()
    wait(_jobs.copy())
    _jobs.clear()


if hasattr(os, "register_at_fork"):
    # A child must not inherit LLVM from a thread that was halfway through a call.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_lock.release, after_in_child=_lock.release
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
    with _undisturbed(), Compilation(machine, 1) as compilation:
        compilation.end(llvm_ir)
        return compilation.object_files()[0]


class Compilation:
    """Compiles one module in parts, which one `Library` links, while the caller does other work.

    `threads` counts the caller's, which joins in when it asks for the object files.
    """

    def __init__(self, machine: Machine, threads: int) -> None:
        self._machine, self._stack = machine, contextlib.ExitStack()
        # The linker that scatters sections has only been tried on a single object.
        self._threads = 1 if machine.scattered or _unlocked_emit() is None else threads
        self._pool, self._dealer = ThreadPoolExecutor(max(self._threads - 1, 1)), Dealer()
        #: Each module, and its job if a worker may take it.
        self._parts: list[tuple[Any, Future[Any] | None]] = []
        #: Those that no thread is using.
        self._emitters: list[Any] = []
        self._layout, self._intrinsics = "", set[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with _undisturbed(), self._stack:
            self._pool.shutdown(cancel_futures=True)
            if not _jobs:
                _set_options(None)

    def start(self, items: Iterable[str]) -> None:
        """Begin on functions that the module will have, given with all that they call."""
        for part in self._dealer.add(items) if self._threads > 1 else ():
            self._submit(part)

    def end(self, llvm_ir: str) -> None:
        """Give the whole module."""
        self._intrinsics = set(re.findall(r"declare [^@]*@(llvm\.[\w.]+)", llvm_ir))
        items = items_of(llvm_ir) if self._threads > 1 else None
        for part in [*self._dealer.add(items), *self._dealer.rest()] if items else [llvm_ir]:
            self._submit(part)

    def object_files(self) -> tuple[bytes, ...]:
        codes = []
        for module, job in reversed(self._parts):
            with _undisturbed():
                if job is None or job.cancel():
                    _set_options(self._machine)
                    codes.append(_bytes_of(self._emit(module)))
                else:
                    codes.append(_bytes_of(job.result()))
        # LLVM takes an intrinsic that it does not know for a function defined elsewhere.
        for name in sorted(self._intrinsics):
            if any(name.encode() + b"\0" in code for code in codes):
                raise QnnError(f"the generated code calls {name}, which LLVM does not know")
        return tuple(codes)

    def _submit(self, llvm_ir: str) -> None:
        with _undisturbed():
            if len(self._parts) < self._threads:
                emitter = self._stack.enter_context(_emitter(self._machine))
                self._layout = self._layout or str(emitter.target_data)
                self._emitters.append(emitter)
            module = self._stack.enter_context(_parsed(llvm_ir, self._machine, self._layout))
            self._parts.append((module, self._job(module) if self._threads > 1 else None))

    def _job(self, module: Any) -> Future[Any] | None:
        _set_options(self._machine)
        try:
            _jobs.add(job := self._pool.submit(self._emit, module))
        except RuntimeError:  # the main thread has returned, or no thread can start
            self._pool.shutdown(cancel_futures=True)
            return None
        job.add_done_callback(_jobs.discard)
        return job

    def _emit(self, module: Any) -> Any:
        """LLVM's buffer, or else bytes. A worker waits for the GIL after each call: so just one."""
        emitter = self._emitters.pop()
        try:
            if (emit := _unlocked_emit()) is None:
                return emitter.emit_object(module)
            with binding.ffi.OutputString() as error:
                if buffer := emit(emitter, module, 1, error):
                    return buffer
                raise QnnError(f"LLVM refused the generated code: {error}")
        finally:
            self._emitters.append(emitter)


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


def _bytes_of(buffer: Any) -> bytes:
    if isinstance(buffer, bytes):
        return buffer
    library = binding.ffi.lib
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def assembly(llvm_ir: str, machine: Machine) -> str:
    with _undisturbed(), _emitter(machine) as emitter, contextlib.ExitStack() as stack:
        module = stack.enter_context(_parsed(llvm_ir, machine, str(emitter.target_data)))
        stack.callback(_set_options, None)
        _set_options(machine)
        return str(emitter.emit_assembly(module))


def sections(code: bytes) -> list[tuple[str, int]]:
    """The name and size of each section of an object file."""
    with _undisturbed(), binding.ObjectFileRef.from_data(code) as file:
        # The name of one of WebAssembly's custom sections runs on into its content.
        return [((s.name() or b"").decode(errors="replace"), s.size()) for s in file.sections()]


def _is_reduced_here(machine: Machine) -> bool:
    """Whether `reduce_strength` stands in for LLVM's pass, as it does where both were timed."""
    return machine.triple.startswith("x86_64")


def _set_options(machine: Machine | None) -> None:
    """Under the lock. None restores the defaults."""
    if (wanted := machine is not None and _is_reduced_here(machine)) != _options["disable-lsr"]:
        wait(_jobs.copy())
        binding.set_option("qnn", f"-disable-lsr={int(wanted)}")
        _options["disable-lsr"] = wanted


@contextlib.contextmanager
def _parsed(llvm_ir: str, machine: Machine, layout: str) -> Iterator[Any]:
    """To be entered and left under the lock."""
    llvm_ir = reduce_strength(llvm_ir) if _is_reduced_here(machine) else llvm_ir
    header = f'target datalayout = "{layout}" target triple = "{machine.triple}" '
    # Types and constants live as long as their context, so each module has its own.
    with binding.create_context() as context:
        try:
            with binding.parse_assembly(header + llvm_ir, context) as module:
                module.verify()
                yield module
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

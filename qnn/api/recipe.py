"""From a model to a binary: out of the cache if possible, and otherwise by compiling it.

An entry that is keyed on a model's source lists the topics that its compile met, and holds only
while no plug-in has a say in them. Otherwise the key is the graph that the plug-ins helped to make.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import attrs

from qnn import files, plugins
from qnn.api import pinning, tuning
from qnn.api.loading import ModelFile
from qnn.codegen import llvm
from qnn.codegen.generate import generate_legal, make_legal
from qnn.codegen.jit import cache, memory
from qnn.codegen.jit.call import Binary
from qnn.codegen.jit.weights import WeightStore
from qnn.codegen.passes.foreign import imports_of
from qnn.codegen.plan.selection import Choose, cheapest
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Graph, Value
from qnn.ir.flat import fingerprint
from qnn.ir.graph import all_nodes
from qnn.ir.measure import check_limits
from qnn.ir.ownership import snapshot
from qnn.op.nn.random import is_seeded
from qnn.resources import beside, limits, refusing_when_memory_ends
from qnn.target import Target

Sizes: TypeAlias = tuple[tuple[str, int], ...]

_RECENT = 3
#: With more, the largest function and the parsing decide the time.
_LLVM_THREADS = 8


@attrs.frozen(eq=False)
class Interface:
    """What a caller sees of a graph. The values hold no nodes, and so keep no weights alive."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    has_state: bool
    is_random: bool

    @staticmethod
    def of(graph: Graph) -> "Interface":
        inputs, outputs = (
            tuple(Value(value.type, value.name) for value in values)
            for values in (graph.inputs, graph.outputs)
        )
        return Interface(inputs, outputs, bool(graph.states), is_seeded(graph))


class Unparsed(Protocol):
    """A model that is turned into a graph only when the cache cannot help, such as a file."""

    @property
    def digest(self) -> str: ...

    def parse(self) -> Graph: ...


class Recipe:
    """A model and a target, and the packed weights that all its binaries share.

    With `tuned_threads`, kernels are chosen by their time on that many threads.
    """

    @refusing_when_memory_ends()
    def __init__(
        self, source: Graph | Unparsed, target: Target, tuned_threads: int | None = None
    ) -> None:
        if isinstance(source, ModelFile) and source.may_name_other_files:
            source = source.parse()
        elif isinstance(source, Graph) and source.states:
            # Unlike constants, these are still the caller's arrays.
            states = [attrs.evolve(each, initial=snapshot(each.initial)) for each in source.states]
            source = Graph(source.inputs, source.outputs, states, definitions=source.definitions)
        self.source = source
        self.target = target
        self._tuned_threads = tuned_threads
        self._graph: Graph | None = None
        #: What the graph holds, and what importing it met.
        self._topics: set[str] = set()
        self._digest = None if cache.folder() is None else _digest_of(source)
        files.release_pages()
        self._weights = WeightStore(self._key(self._digest, "weights", target))
        #: The binaries that are in use, and the last few in case they are again.
        self._binaries: WeakValueDictionary[Sizes, Binary] = WeakValueDictionary()
        self._recent: deque[Binary] = deque(maxlen=_RECENT)
        #: The sizes that each binary is made for, and why. None until that is known.
        self._pinned: dict[str, str] | None = None
        #: Held to compile.
        self.lock = threading.RLock()
        self.interface = self._interface()

    def graph(self) -> Graph:
        if self._graph is None:
            with plugins.recording(self._topics):
                graph = self.source if isinstance(self.source, Graph) else self.source.parse()
                for node in all_nodes(graph):
                    plugins.meet(type(node.op))
            self._graph = graph
        return self._graph

    @refusing_when_memory_ends()
    def binary(self, sizes: Mapping[str, int]) -> Binary:
        """Return a binary that takes these sizes of the open dimensions."""
        with self.lock:
            binary = self._binary(sizes, self._pinned_sizes() if sizes else {})
            if (open_sizes := binary.program.sizes) and open_sizes.complaint(sizes):
                # Nearly always, the type rules then say what is wrong.
                binary = self._binary(sizes, dict.fromkeys(sizes, ""))
            return binary

    def _pinned_sizes(self) -> dict[str, str]:
        if self._pinned is None:
            entry = _read_unless_extended(self._key(self._digest, "pinned", self.target))
            self._pinned = entry[0] if entry else pinning.image_sizes(self.graph())
        return self._pinned

    def _binary(self, sizes: Mapping[str, int], pinned: dict[str, str]) -> Binary:
        if binary := self._binaries.get(_only(pinned, sizes)):
            return binary
        binary = self._cached_binary(self._binary_key(_only(pinned, sizes)))
        binary = binary or self._make(sizes, pinned)
        self._binaries[_only(pinned, sizes)] = binary
        self._recent.append(binary)
        # The graph holds a second copy of the weights, and is quick to import again.
        self._graph = None
        files.release_pages()
        memory.trim()
        return binary

    def _binary_key(self, what: object, digest: str | None = "") -> str | None:
        code_for = (self.target, host.machine_for(self.target))
        tuned_for = self._tuned_threads and (self._tuned_threads, host.cpu_name())
        return self._key(self._digest if digest == "" else digest, what, code_for, tuned_for)

    def _make(self, sizes: Mapping[str, int], pinned: dict[str, str]) -> Binary:
        graph, topics = self.graph(), set(self._topics)

        def compile_(specialized: Graph) -> Binary:
            with plugins.recording(topics):
                legal = _legal(specialized, self.target)
            if self._digest is None or not plugins.have_a_say(topics):
                return self._compile(legal, specialized, sizes)
            key = self._binary_key("legal", fingerprint(legal))
            if hit := self._cached_binary(key):
                # The C functions are this process's own.
                program = attrs.evolve(hit.program, imports=imports_of(legal))
                return attrs.evolve(hit, program=program)
            return _stored(key, self._compile(legal, specialized, sizes), set())

        binary = pinning.with_fewest_pinned(graph, sizes, pinned, compile_)
        if plugins.have_a_say(topics):
            return binary
        if pinned is self._pinned and (key := self._key(self._digest, "pinned", self.target)):
            cache.write(key, (pinned, topics))
        return _stored(self._binary_key(_only(pinned, sizes)), binary, topics)

    def _compile(self, legal: Graph, graph: Graph, sizes: Mapping[str, int]) -> Binary:
        store, threads = self._weights, self._tuned_threads
        winners = _tuned(legal, graph, self.target, sizes, threads) if threads else None
        held = store.recall()
        program = _checked(generate_legal(legal, self.target, False, winners or store.choose, True))
        # LLVM lets go of the GIL, so the weights are packed meanwhile.
        with ThreadPoolExecutor(1) as pool:
            compiled = beside(pool, _binary, program, graph, self.target)
            places, new = store.add(program.weights)
        binary = attrs.evolve(compiled(), places=places).linked(store)
        assert binary is not None
        del held, new  # the binary keeps those that it reads
        return binary

    def _cached_binary(self, key: str | None) -> Binary | None:
        entry = _read_unless_extended(key)
        return Binary.of_record(*entry).linked(self._weights) if entry else None

    def _interface(self) -> Interface:
        if isinstance(self.source, Graph) or self._digest is None:
            return Interface.of(self.graph())
        key = cache.key_of("interface", self._digest, _limits())
        entry = _read_unless_extended(key)
        interface: Interface = entry[0] if entry else Interface.of(self.graph())
        if not (entry or plugins.have_a_say(self._topics)):
            cache.write(key, (interface, self._topics))
        return interface

    def _key(self, digest: str | None, *parts: object) -> str | None:
        if digest is None or not plugins.is_built_in(self.target.isa):
            return None
        return cache.key_of(digest, parts, _limits())


def _only(names: Mapping[str, str], sizes: Mapping[str, int]) -> Sizes:
    return tuple(sorted((name, sizes[name]) for name in names))


def _stored(key: str | None, binary: Binary, topics: set[str]) -> Binary:
    if key:
        cache.write(key, (binary.record(), topics), binary.program.constants)
    return binary


def _read_unless_extended(key: str | None) -> tuple[Any, Array] | None:
    if key is None or (entry := cache.read(key)) is None:
        return None
    (record, topics), constants = entry
    return None if plugins.have_a_say(topics) else (record, constants)


@refusing_when_memory_ends()
def program_for(graph: Graph, target: Target, *, timed: bool = False) -> Program:
    """Generate code for a graph that is within the limits."""
    return _checked(generate_legal(_legal(graph, target), target, timed))


def programs_for(graph: Graph, target: Target) -> Callable[[int], Program]:
    """Give a function that generates code for a limit on the bytes of the tensors."""
    legal = _legal(graph, target)
    return lambda limit: _checked(generate_legal(legal, target, False, tensor_limit=limit))


def compile_binary(graph: Graph, target: Target, *, timed: bool = False) -> Binary:
    return _binary(program_for(graph, target, timed=timed), graph, target)


@refusing_when_memory_ends()
def timed_binary(
    graph: Graph, target: Target, sizes: Mapping[str, int], tuned_threads: int | None
) -> Binary:
    legal = _legal(graph, target)
    winners = _tuned(legal, graph, target, sizes, tuned_threads) if tuned_threads else None
    return _timed(legal, graph, target, winners or cheapest)


def _timed(legal: Graph, graph: Graph, target: Target, choose: Choose) -> Binary:
    return _binary(_checked(generate_legal(legal, target, True, choose)), graph, target)


def _tuned(
    legal: Graph, graph: Graph, target: Target, sizes: Mapping[str, int], threads: int
) -> Choose | None:
    return tuning.tune(legal, sizes, threads, functools.partial(_timed, legal, graph, target))


def _legal(graph: Graph, target: Target) -> Graph:
    check_limits(graph)
    return make_legal(graph, target)


def _checked(program: Program) -> Program:
    limits.check("arena_bytes", program.arena_bytes(1), "the model's arena")
    return program


def _binary(program: Program, graph: Graph, target: Target) -> Binary:
    machine = host.machine_for(target)
    if plugins.is_built_in(target.isa):
        code = llvm.object_files(program.llvm_ir, machine, min(host.usable_cores(), _LLVM_THREADS))
    else:
        # A plug-in's target has a say up to the last line of the IR, so only LLVM's work is kept.
        code = (cache.object_code(program.llvm_ir, machine),)
    return Binary(
        code,
        attrs.evolve(program, llvm_ir="", weights=()),
        tuple(value.type for value in graph.inputs),
        tuple(value.type for value in graph.outputs),
    )


def _digest_of(source: Graph | Unparsed) -> str | None:
    return fingerprint(source) if isinstance(source, Graph) else source.digest


def _limits() -> list[int]:
    """A hit skips the checks, so it must come from a compile under the same limits."""
    return [limits.current(name) for name in attrs.fields_dict(type(limits))]

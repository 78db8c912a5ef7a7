"""Finds a model's binary for given sizes: among those in use, in the cache, or by compiling.

An entry that is keyed on a model's source lists the topics that its compile met, and holds only
while no plug-in has a say in them. Otherwise the key is the graph that the plug-ins helped to make.
"""

import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

import attrs

from qnn import files, plugins
from qnn.api import binaries, pinning
from qnn.api.loading import ModelFile
from qnn.codegen.jit import cache, memory
from qnn.codegen.jit.call import Binary
from qnn.codegen.jit.weights import WeightStore
from qnn.codegen.passes.foreign import imports_of
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Graph, Value
from qnn.ir.flat import fingerprint
from qnn.ir.graph import all_nodes
from qnn.ir.ownership import snapshot
from qnn.op.nn.random import is_seeded
from qnn.resources import collecting_seldom, limits, refusing_when_memory_ends
from qnn.target import Target

Sizes: TypeAlias = tuple[tuple[str, int], ...]

_RECENT = 3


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
        binary = self._cached_binary(self._binary_key(self._digest, _only(pinned, sizes)))
        binary = binary or self._make(sizes, pinned)
        self._binaries[_only(pinned, sizes)] = binary
        self._recent.append(binary)
        # The graph holds a second copy of the weights, and is quick to import again.
        self._graph = None
        files.release_pages()
        memory.trim()
        return binary

    def _binary_key(self, digest: str | None, what: object) -> str | None:
        code_for = (self.target, host.machine_for(self.target))
        tuned_for = self._tuned_threads and (self._tuned_threads, host.cpu_name())
        return self._key(digest, what, code_for, tuned_for)

    @collecting_seldom()
    def _make(self, sizes: Mapping[str, int], pinned: dict[str, str]) -> Binary:
        graph, topics = self.graph(), set(self._topics)

        def compile_(specialized: Graph) -> Binary:
            with plugins.recording(topics):
                legal = binaries.legalized(specialized, self.target)
            is_extended = self._digest is not None and plugins.have_a_say(topics)
            key = self._binary_key(fingerprint(legal), "legal") if is_extended else None
            if hit := self._cached_binary(key):
                # The C functions are this process's own.
                program = attrs.evolve(hit.program, imports=imports_of(legal))
                return attrs.evolve(hit, program=program)
            made = binaries.linked_binary(
                legal, specialized, self.target, sizes, self._tuned_threads, self._weights
            )
            return _stored(key, made, set())

        binary = pinning.with_fewest_pinned(graph, sizes, pinned, compile_)
        if plugins.have_a_say(topics):
            return binary
        if pinned is self._pinned and (key := self._key(self._digest, "pinned", self.target)):
            cache.write(key, (pinned, topics))
        return _stored(self._binary_key(self._digest, _only(pinned, sizes)), binary, topics)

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


def _digest_of(source: Graph | Unparsed) -> str | None:
    return fingerprint(source) if isinstance(source, Graph) else source.digest


def _limits() -> list[int]:
    """A hit skips the checks, so it must come from a compile under the same limits."""
    return [limits.current(name) for name in attrs.fields_dict(type(limits))]

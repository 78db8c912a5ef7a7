"""From a model to a binary: out of the cache if possible, and otherwise by compiling it.

An entry that is keyed on a model's source lists the topics that its compile met, and holds only
while no plug-in has a say in them. Otherwise the key is the graph that the plug-ins helped to make.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from qnn import plugins
from qnn.api.loading import ModelFile
from qnn.codegen import llvm
from qnn.codegen.generate import generate_legal, make_legal
from qnn.codegen.jit import cache, memory
from qnn.codegen.jit.call import Binary
from qnn.codegen.passes.foreign import imports_of
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.dtypes import Array
from qnn.ir import Graph, Value
from qnn.ir.flat import fingerprint
from qnn.ir.graph import all_nodes
from qnn.ir.measure import check_limits
from qnn.ir.ownership import snapshot
from qnn.resources import limits, refusing_when_memory_ends
from qnn.target import Target
from qnn.transform.specialization import specialize


@attrs.frozen(eq=False)
class Interface:
    """What a caller sees of a graph. The values hold no nodes, and so keep no weights alive."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    has_state: bool

    @staticmethod
    def of(graph: Graph) -> "Interface":
        inputs, outputs = (
            tuple(Value(value.type, value.name) for value in values)
            for values in (graph.inputs, graph.outputs)
        )
        return Interface(inputs, outputs, bool(graph.states))


class Recipe:
    """A graph or a file, and a target. A file is imported only when the cache cannot help."""

    @refusing_when_memory_ends()
    def __init__(self, source: Graph | ModelFile, target: Target) -> None:
        if isinstance(source, ModelFile) and source.may_name_other_files:
            source = source.parse()
        elif isinstance(source, Graph) and source.states:
            # Unlike constants, these are still the caller's arrays.
            states = [attrs.evolve(each, initial=snapshot(each.initial)) for each in source.states]
            source = Graph(source.inputs, source.outputs, states, definitions=source.definitions)
        self.source = source
        self.target = target
        self._graph: Graph | None = None
        #: What the graph holds, and what importing it met.
        self._topics: set[str] = set()
        self._digest = None if cache.folder() is None else _digest_of(source)
        self.interface = self._interface()
        if isinstance(source, ModelFile):
            source.set_aside()

    def graph(self) -> Graph:
        if self._graph is None:
            with plugins.recording(self._topics):
                graph = self.source if isinstance(self.source, Graph) else self.source.parse()
                for node in all_nodes(graph):
                    plugins.meet(type(node.op))
            self._graph = graph
        return self._graph

    def forget_graph(self) -> None:
        """Free what was imported from a file."""
        self._graph = None

    @refusing_when_memory_ends()
    def binary(self, sizes: Mapping[str, int]) -> Binary:
        """Return the binary for these sizes of the open dimensions."""
        code_for = (self.target, host.machine_for(self.target))
        key = self._key(self._digest, sorted(sizes.items()), code_for)
        if hit := _cached_binary(key):
            return hit
        graph, topics = self.graph(), set(self._topics)
        with plugins.recording(topics):
            graph = specialize(graph, sizes)
            legal = _legal(graph, self.target)
        if key and plugins.have_a_say(topics):
            key, topics = self._key(fingerprint(legal), "legal", code_for), set()
            if hit := _cached_binary(key):
                # The C functions are this process's own.
                program = attrs.evolve(hit.program, imports=imports_of(legal))
                return attrs.evolve(hit, program=program)
        program = _program(legal, self.target, timed=False)
        del legal  # and its weights, before LLVM takes its memory
        binary = _binary(program, graph, self.target)
        if key:
            record = binary.with_constants(np.empty(0, np.uint8))
            cache.write(key, (record, topics), binary.program.constants)
        return binary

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


def _cached_binary(key: str | None) -> Binary | None:
    entry = _read_unless_extended(key)
    return Binary.with_constants(*entry) if entry else None


def _read_unless_extended(key: str | None) -> tuple[Any, Array] | None:
    if key is None or (entry := cache.read(key)) is None:
        return None
    (record, topics), constants = entry
    return None if plugins.have_a_say(topics) else (record, constants)


@refusing_when_memory_ends()
def program_for(graph: Graph, target: Target, *, timed: bool = False) -> Program:
    """Generate code for a static graph that is within the limits."""
    return _program(_legal(graph, target), target, timed)


def compile_binary(graph: Graph, target: Target, *, timed: bool = False) -> Binary:
    return _binary(program_for(graph, target, timed=timed), graph, target)


def _legal(graph: Graph, target: Target) -> Graph:
    check_limits(graph)
    return make_legal(graph, target)


def _program(legal: Graph, target: Target, timed: bool) -> Program:
    program = generate_legal(legal, target, timed)
    limits.check("arena_bytes", program.arena_bytes(1), "the model's arena")
    return program


def _binary(program: Program, graph: Graph, target: Target) -> Binary:
    # A plug-in's target has a say up to the last line of the IR, so only LLVM's work can be kept.
    make_code = llvm.object_code if plugins.is_built_in(target.isa) else cache.object_code
    return Binary(
        make_code(program.llvm_ir, host.machine_for(target)),
        attrs.evolve(program, llvm_ir="", constants=memory.copy_of(program.constants)),
        tuple(value.type for value in graph.inputs),
        tuple(value.type for value in graph.outputs),
    )


def _digest_of(source: Graph | ModelFile) -> str | None:
    if isinstance(source, Graph):
        return fingerprint(source)
    return hashlib.sha256(source.data).hexdigest()


def _limits() -> list[int]:
    """A hit skips the checks, so it must come from a compile under the same limits."""
    return [limits.current(name) for name in attrs.fields_dict(type(limits))]

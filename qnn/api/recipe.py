"""From a model to a binary: out of the cache if possible, and otherwise by compiling it."""

import hashlib
from collections.abc import Mapping

import attrs
import numpy as np

from qnn.api.loading import ModelFile
from qnn.codegen import llvm
from qnn.codegen.generate import generate
from qnn.codegen.jit import cache, memory
from qnn.codegen.jit.call import Binary
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.ir import Graph, Value
from qnn.ir.flat import fingerprint
from qnn.ir.measure import check_limits
from qnn.ir.ownership import snapshot
from qnn.op.lowering import has_third_party_code
from qnn.resources import limits, refusing_when_memory_ends
from qnn.rewrite.pipeline import added_rules, run
from qnn.target import Target
from qnn.transform.pipelines import TO_PRIMITIVES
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
            source = Graph(source.inputs, source.outputs, states)
        self.source = source
        self.target = target
        self._graph: Graph | None = None
        self._digest = None if cache.folder() is None else _digest_of(source)
        self.interface = self._interface()
        if isinstance(source, ModelFile):
            source.set_aside()

    def graph(self) -> Graph:
        if self._graph is None:
            self._graph = self.source if isinstance(self.source, Graph) else self.source.parse()
        return self._graph

    def forget_graph(self) -> None:
        """Free what was imported from a file."""
        self._graph = None

    @refusing_when_memory_ends()
    def binary(self, sizes: Mapping[str, int]) -> Binary:
        """Return the binary for these sizes of the open dimensions."""
        key = self._binary_key(sizes)
        if key and (entry := cache.read(key)):
            hit: Binary = entry[0]
            return hit.with_constants(entry[1])
        binary = compile_binary(specialize(self.graph(), sizes), self.target)
        if key:
            cache.write(key, binary.with_constants(np.empty(0, np.uint8)), binary.program.constants)
        return binary

    def _interface(self) -> Interface:
        if isinstance(self.source, Graph) or self._digest is None or _is_extended():
            return Interface.of(self.graph())
        key = cache.key_of("interface", self._digest, _limits())
        entry = cache.read(key)
        interface: Interface = entry[0] if entry else Interface.of(self.graph())
        if not entry:
            cache.write(key, interface)
        return interface

    def _binary_key(self, sizes: Mapping[str, int]) -> str | None:
        if self._digest is None:
            return None
        lowered: str | None = ""
        if _is_extended():
            # A rule may depend on anything, so only what it emits can tell that it has changed.
            graph = specialize(self.graph(), sizes)
            check_limits(graph)
            lowered = fingerprint(run(TO_PRIMITIVES, graph, self.target))
        if lowered is None:
            return None
        code_for = (self.target, host.machine_for(self.target))
        return cache.key_of(self._digest, lowered, sorted(sizes.items()), code_for, _limits())


@refusing_when_memory_ends()
def program_for(graph: Graph, target: Target, *, timed: bool = False) -> Program:
    """Generate code for a static graph that is within the limits."""
    check_limits(graph)
    program = generate(graph, target, timed=timed)
    limits.check("arena_bytes", program.arena_bytes(1), "the model's arena")
    return program


def compile_binary(graph: Graph, target: Target, *, timed: bool = False) -> Binary:
    program = program_for(graph, target, timed=timed)
    return Binary(
        llvm.object_code(program.llvm_ir, host.machine_for(target)),
        attrs.evolve(program, llvm_ir="", constants=memory.copy_of(program.constants)),
        tuple(value.type for value in graph.inputs),
        tuple(value.type for value in graph.outputs),
    )


def _is_extended() -> bool:
    return has_third_party_code() or bool(added_rules())


def _digest_of(source: Graph | ModelFile) -> str | None:
    if isinstance(source, Graph):
        return fingerprint(source)
    return hashlib.sha256(source.data).hexdigest()


def _limits() -> list[int]:
    """A hit skips the checks, so it must come from a compile under the same limits."""
    return [limits.current(name) for name in attrs.fields_dict(type(limits))]

"""From a graph to a program or a binary, within the limits and with no cache of models."""

import functools
from collections.abc import Callable, Mapping

import attrs

from qnn import plugins
from qnn.api import tuning
from qnn.codegen import llvm
from qnn.codegen.generate import generate_legal, make_legal
from qnn.codegen.jit import cache
from qnn.codegen.jit.call import Binary
from qnn.codegen.jit.weights import WeightStore
from qnn.codegen.plan.selection import Choose, cheapest
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.ir import Graph
from qnn.ir.measure import check_limits
from qnn.resources import limits, refusing_when_memory_ends
from qnn.target import Target

#: With more, the largest function and the parsing decide the time.
_LLVM_THREADS = 8


@refusing_when_memory_ends()
def program_for(graph: Graph, target: Target) -> Program:
    """Generate code for a graph that is within the limits."""
    return _checked(generate_legal(legalized(graph, target), target, False))


def programs_for(graph: Graph, target: Target) -> Callable[[int], Program]:
    """Give a function that generates code for a limit on the bytes of the tensors."""
    legal = legalized(graph, target)
    return lambda limit: _checked(generate_legal(legal, target, False, tensor_limit=limit))


@refusing_when_memory_ends()
def timed_binary(
    graph: Graph, target: Target, sizes: Mapping[str, int], tuned_threads: int | None
) -> Binary:
    legal = legalized(graph, target)
    winners = _tuned(legal, graph, target, sizes, tuned_threads)
    return _timed(legal, graph, target, winners or cheapest)


def linked_binary(
    legal: Graph,
    graph: Graph,
    target: Target,
    sizes: Mapping[str, int],
    tuned_threads: int | None,
    store: WeightStore,
) -> Binary:
    """A binary that reads its packed weights from `store`, which gains those that it lacks."""
    winners = _tuned(legal, graph, target, sizes, tuned_threads)
    held = store.recall()
    # Other cores run LLVM while this one chooses the later kernels, and then packs the weights.
    with _compilation(target) as compilation:
        choose = winners or store.choose
        program = _checked(
            generate_legal(legal, target, False, choose, True, None, compilation.start)
        )
        compilation.end(program.llvm_ir)
        places, new = store.add(program.weights)
        binary = _binary(compilation.object_files(), program, graph)
    linked = attrs.evolve(binary, places=places).linked(store)
    assert linked is not None
    del held, new  # the binary keeps those that it reads
    return linked


def _timed(legal: Graph, graph: Graph, target: Target, choose: Choose) -> Binary:
    return binary_of(_checked(generate_legal(legal, target, True, choose)), graph, target)


def _tuned(
    legal: Graph, graph: Graph, target: Target, sizes: Mapping[str, int], threads: int | None
) -> Choose | None:
    if not threads:
        return None
    return tuning.tune(legal, sizes, threads, functools.partial(_timed, legal, graph, target))


def legalized(graph: Graph, target: Target) -> Graph:
    check_limits(graph)
    return make_legal(graph, target)


def _checked(program: Program) -> Program:
    limits.check("arena_bytes", program.arena_bytes(1), "the model's arena")
    return program


def binary_of(program: Program, graph: Graph, target: Target) -> Binary:
    with _compilation(target) as compilation:
        compilation.end(program.llvm_ir)
        return _binary(compilation.object_files(), program, graph)


def _compilation(target: Target) -> llvm.Compilation:
    machine = host.machine_for(target)
    if plugins.is_built_in(target.isa):
        return llvm.Compilation(machine, min(host.usable_cores(), _LLVM_THREADS))
    # A plug-in's target has a say up to the last line of the IR, so only LLVM's work is kept.
    return cache.CachedCompilation(machine)


def _binary(code: tuple[bytes, ...], program: Program, graph: Graph) -> Binary:
    return Binary(
        code,
        attrs.evolve(program, llvm_ir="", weights=()),
        tuple(value.type for value in graph.inputs),
        tuple(value.type for value in graph.outputs),
    )

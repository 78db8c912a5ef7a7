"""`qnn.build`."""

import contextlib
import numbers
import re
from collections.abc import Mapping
from pathlib import Path

import attrs

from qnn import files
from qnn.api.binaries import program_for, programs_for
from qnn.api.loading import Source, as_graph
from qnn.codegen import llvm
from qnn.codegen.aot import budget, footprint, objects, sources
from qnn.codegen.aot.bounds import Bounds
from qnn.codegen.aot.bundle import Bundle
from qnn.codegen.passes.open_sizes import given_names
from qnn.codegen.program import Program
from qnn.codegen.target import host
from qnn.codegen.target.machine import Machine
from qnn.errors import InputError, ModelError, TargetError
from qnn.ir import Graph
from qnn.ir.graph import all_nodes
from qnn.resources import refusing_when_memory_ends
from qnn.target import Target, default_target, find_target, targets_for
from qnn.transform.specialization import with_batch_of_one
from qnn.triples import architecture_of, normalize


@attrs.frozen
class Build:
    """What `qnn.build` wrote, and what it needs to run. Sizes are in bytes."""

    object_file: Path
    header: Path
    example: Path
    target: str
    triple: str
    cpu_features: tuple[str, ...]
    #: Code, constants and routines.
    flash_bytes: int
    constant_bytes: int
    #: On one thread.
    arena_bytes: int
    state_bytes: int
    #: The inputs and outputs, unless they lie in the arena.
    io_bytes: int
    #: An upper bound, which is known only for microcontrollers.
    stack_bytes: int | None
    #: The C compiler's arithmetic that a microcontroller's code calls, as gcc 12 has it.
    routine_bytes: int = 0
    layers: tuple[footprint.Layer, ...] = attrs.field(default=(), repr=False)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes + self.io_bytes + (self.stack_bytes or 0)


@refusing_when_memory_ends()
def build(
    graph: Graph | Source,
    folder: files.PathLike,
    *,
    target: str | None = None,
    triple: str | None = None,
    name: str = "model",
    softfp: bool = False,
    bounds: Mapping[str, int] | None = None,
    ram: int | None = None,
) -> Build:
    """Write `NAME.o`, `NAME.h` and an example `main.c` for a graph, or anything that `load` takes.

    `triple` names another platform than this one, such as "aarch64-linux-gnu". The default target
    is this CPU's best or, for another architecture, the triple's default. With `softfp`, an
    Arm triple that passes floats in integer registers still computes them in hardware.

    `bounds` gives the most that open sizes may be, by name, and the C function then takes those
    sizes. An open first dimension without a bound is built as 1.

    `ram` bounds the arena, state, inputs, outputs and stack together, in bytes. The inputs and
    outputs then lie in the arena, and layers run in bands of rows as far as that needs.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise InputError(
            f"the name {name!r} cannot start a C identifier; "
            "expected a letter, then up to 99 letters, digits and underscores"
        )
    if ram is not None and (
        isinstance(ram, bool) or not isinstance(ram, numbers.Integral) or ram < 0
    ):
        raise InputError(f"ram is {ram!r}; expected a number of bytes")
    folder = files.as_path(folder)
    chosen, machine = _with_softfp(target, triple) if softfp else _platform(target, triple)
    graph = as_graph(graph)
    bounds = _checked(bounds, graph)
    graph = with_batch_of_one(graph, bounds)

    def bundled(program: Program) -> Bundle:
        ports, most = (graph.inputs, graph.outputs), Bounds.of(program, bounds)
        return Bundle(name, program, *ports, chosen, machine, most, inside=ram is not None)

    if ram is None:
        bundle = bundled(program_for(graph, chosen))
    else:
        program_within = programs_for(graph, chosen)
        bundle = budget.within(int(ram), lambda limit: bundled(program_within(limit)))
    program, code = bundle.program, objects.object_file(bundle)
    routines = footprint.routine_bytes(bundle, code)
    result = Build(
        object_file=folder / f"{name}.o",
        header=folder / f"{name}.h",
        example=folder / "main.c",
        target=chosen.name,
        triple=machine.triple,
        cpu_features=machine.requires,
        flash_bytes=footprint.object_bytes(code) + routines,
        constant_bytes=program.constants.size,
        arena_bytes=bundle.arena_bytes,
        state_bytes=program.initial_state.size,
        io_bytes=0 if bundle.inside else sum(map(bundle.size_in_bytes, bundle.ports.values())),
        stack_bytes=footprint.stack_bytes(bundle),
        routine_bytes=routines,
        layers=footprint.layers(bundle, code),
    )
    header, example = sources.header(bundle).encode(), sources.example(bundle).encode()
    _write_all(folder, {result.object_file: code, result.header: header, result.example: example})
    return result


def _checked(bounds: Mapping[str, int] | None, graph: Graph) -> dict[str, int]:
    if not isinstance(bounds, Mapping | None):
        raise InputError(f"bounds is {bounds!r}; expected a dict from names of sizes to integers")
    names = [*given_names(graph), *(name for node in all_nodes(graph) for name in node.op.defines)]
    for name, most in (bounds or {}).items():
        if name not in names:
            raise InputError(f"bounds names {name!r}, but the model's open sizes are {names}")
        if not (isinstance(most, numbers.Integral) and 0 <= most < 2**31):
            raise InputError(f"the bound of {name!r} is {most!r}; expected 0 to {2**31 - 1}")
    return {name: int(most) for name, most in (bounds or {}).items()}


def _platform(target: str | None, triple: str | None) -> tuple[Target, Machine]:
    if triple is None:
        chosen = host.resolve("native" if target is None else target)
        return chosen, host.machine_for(chosen, jit=False)
    if target is None:
        target = default_target(triple).name
        if architecture_of(triple) == architecture_of(llvm.host_triple()):
            offered = targets_for(triple)
            target = next((t.name for t in host.runnable_targets() if t in offered), target)
    chosen = find_target(host.resolve(target).name, triple)
    return chosen, Machine.of(chosen, normalize(triple))


def _with_softfp(target: str | None, triple: str | None) -> tuple[Target, Machine]:
    """The code of the triple's `hf` sibling, with the calling convention of the triple itself."""
    if triple is None or not normalize(triple).endswith("eabi"):
        raise TargetError(f"softfp needs a triple that ends in eabi, and was given {triple!r}")
    try:
        targets_for(f"{triple}hf")
    except TargetError:
        raise TargetError(f"softfp: no floating-point unit can be added to {triple!r}") from None
    chosen, machine = _platform(target, f"{triple}hf")
    return chosen, attrs.evolve(machine, triple=normalize(triple))


def _write_all(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Replace no file until all are written, so that a header never meets another's object."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelError(f"cannot make the folder {folder}: {error.strerror}") from None
    with contextlib.ExitStack() as stack:
        for path, data in contents.items():
            file = stack.enter_context(files.replacing(path))
            file.write(data)
            file.flush()

"""The generated code and the time that each step of it takes, for the command line to show."""

import functools
import time
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.api import pinning
from qnn.api.arguments import as_arrays
from qnn.api.binaries import program_for, timed_binary
from qnn.api.step_clock import StepClock
from qnn.codegen import llvm
from qnn.codegen.jit import runtime
from qnn.codegen.program import StepInfo
from qnn.codegen.target import host
from qnn.ir import Graph, dims
from qnn.target import Target
from qnn.transform.specialization import bind_sizes, specialize


@attrs.frozen
class StepTime:
    step: StepInfo
    operations: int
    seconds: float


def llvm_ir(graph: Graph, target: str | Target = "native") -> str:
    """Return the LLVM IR of a static graph, for any target."""
    return program_for(graph, host.resolve(target)).llvm_ir


def assembly(graph: Graph, target: str | Target = "native") -> str:
    """Return the assembly of a static graph, whether or not this CPU can run the target."""
    return llvm.assembly(llvm_ir(graph, target), host.machine_for(host.resolve(target)))


def step_times(
    graph: Graph,
    inputs: Sequence[ArrayLike],
    *,
    target: str | Target = "native",
    threads: int | None = None,
    tune: bool = False,
    seconds: float = 0.5,
) -> list[StepTime]:
    """Run a graph for about `seconds`, and return the median time of each kernel call."""
    resolved = host.resolve(target)
    host.require_runnable(resolved)
    arrays = as_arrays(graph.inputs, inputs)
    sizes = bind_sizes(graph, [array.shape for array in arrays])
    count = host.thread_count(threads)
    tuned = count if tune else None
    make = functools.partial(timed_binary, target=resolved, sizes=sizes, tuned_threads=tuned)
    binary = pinning.with_fewest_pinned(graph, sizes, pinning.image_sizes(graph), make)
    if binary.program.sizes and binary.program.sizes.complaint(sizes):
        binary = make(specialize(graph, sizes))
    clock = StepClock(binary, sizes, count)

    samples: list[list[int]] = []
    first_tick, start = runtime.read_ticks(), time.perf_counter()
    while len(samples) < 3 or time.perf_counter() < start + seconds:
        samples.append(clock.run(arrays).tolist())
    tick = (time.perf_counter() - start) / max(1, runtime.read_ticks() - first_tick)
    medians = np.median(samples, axis=0) * tick
    # What data defines is not known here, so the operations that depend on it count as none.
    value_of = dims.Evaluation(dict.fromkeys(clock.executable.ranges, 0) | sizes)
    return [
        StepTime(step, max(value_of(step.operations), 0), seconds)
        for step, seconds, ran in zip(
            binary.program.steps, medians.tolist(), np.any(samples, 0), strict=True
        )
        if ran or binary.program.sizes is None
    ]

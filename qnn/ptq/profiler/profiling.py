"""`qnn.ptq.profile`."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

from qnn.errors import InputError
from qnn.ir import Graph
from qnn.ptq import engines
from qnn.ptq.batches import Batch, calls
from qnn.ptq.profiler.distribution import profile_on
from qnn.ptq.profiler.observation import Observer
from qnn.ptq.profiler.profiles import Profile
from qnn.ptq.source.naming import as_kinds
from qnn.ptq.source.preparation import prepare


def profile(
    graph: Graph,
    batches: Iterable[Batch],
    do_not_lower: Iterable[str] | None = (),
    executor: Executor | None = None,
    *,
    engine: str = "native",
    progress: bool = True,
    carry_state: bool = True,
    feed_back: Mapping[str, str] | None = None,
) -> Profile:
    """Run a float graph over `batches`, and record what each tensor and each component held.

    A batch is an array, a tuple in input order or a dict by name, of any number of samples.
    `do_not_lower` lists op kinds whose components are not wanted. `executor` shares out the work.
    `engine` is "native" or "interpreter". The progress bar shows only on a terminal.

    A model with state takes the samples as one stream, unless `carry_state` is false. `feed_back`
    maps inputs to the outputs that become them at the next call. A stream runs in this process.
    """
    prepared, _ = prepare(graph)
    engines.check_engine(engine)
    if executor is not None and not callable(getattr(executor, "submit", None)):
        raise InputError(
            f"executor is a {type(executor).__name__}; expected a concurrent.futures.Executor"
        )
    observer = Observer.of(prepared, as_kinds("do_not_lower", do_not_lower, graph))
    work = calls(observer.graph, batches, "profiling" if progress else None)
    loops = _feedback(prepared, feed_back, len(observer.taps))
    if loops or (carry_state and prepared.states):
        return observer.profile(engines.stream(observer.graph, engine, loops), work)
    if executor is not None:
        return profile_on(executor, observer, engine, work)
    return observer.profile(engines.runner(observer.graph, engine), work)


def _feedback(graph: Graph, given: Mapping[str, str] | None, first: int) -> dict[int, int]:
    """The place of the output that feeds each input, where outputs are counted from `first`."""
    if not isinstance(given, Mapping | None):
        raise InputError(f"feed_back is {given!r}; expected a dict from inputs to outputs")
    inputs, outputs = ([x.name for x in values] for values in (graph.inputs, graph.outputs))
    loops = {}
    for taker, giver in (given or {}).items():
        for role, name, known in (("input", taker, inputs), ("output", giver, outputs)):
            if name not in known:
                raise InputError(f"feed_back: {name!r} is no {role}; the {role}s are {known}")
        loops[inputs.index(taker)] = first + outputs.index(giver)
    return loops

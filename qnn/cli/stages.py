"""What `inspect --stage` prints."""

import collections
import itertools
from collections.abc import Callable
from typing import TypeVar

from qnn.api import inspection, pinning
from qnn.cli.arguments import usual_sizes, with_usual_sizes
from qnn.codegen.generate import plan, stages
from qnn.codegen.plan.text import format_model
from qnn.codegen.target import host
from qnn.errors import InputError
from qnn.ir import Graph
from qnn.rewrite.outcome import Attempt
from qnn.rewrite.pipeline import run, tracing
from qnn.transform.pipelines import TO_PRIMITIVES

Result = TypeVar("Result")


def pinned_sizes(graph: Graph, target: str) -> dict[str, str]:
    """The sizes that are compiled for one value at a time, and why. Unsupported ops raise."""
    resolved, pinned = host.resolve(target), pinning.image_sizes(graph)

    def attempt(graph: Graph) -> None:
        if graph.is_static:
            next(result for name, result in stages(graph, resolved) if name == "canonicalize")
        else:
            plan(graph, resolved)

    _as_compiled(graph, pinned, attempt)
    return pinned


def _as_compiled(graph: Graph, pinned: dict[str, str], make: Callable[[Graph], Result]) -> Result:
    try:
        return pinning.with_fewest_pinned(graph, usual_sizes(graph), pinned, make)
    except InputError as error:
        if str(error).startswith("the model does not take"):
            raise InputError(f"{error}; choose the sizes with --shape") from None
        raise


def trace_of(load: Callable[[], Graph], target: str) -> str:
    """Each rule that loading and compiling try, pass by pass. Equal lines are counted."""
    attempts: list[Attempt] = []
    with tracing(attempts.append):
        run(TO_PRIMITIVES, with_usual_sizes(load()), host.resolve(target))
    lines = []
    for stage, group in itertools.groupby(attempts, lambda attempt: attempt.stage):
        lines.append(f"# {stage}")
        counts = collections.Counter(map(str, group))
        lines += [line if n == 1 else f"{line} (x{n})" for line, n in counts.items()]
    return "\n".join(lines)


def text_of(stage: str, load: Callable[[], Graph], target: str) -> str:
    if stage == "trace":
        return trace_of(load, target)
    graph = load()
    if stage == "import":
        return str(graph)
    return _as_compiled(graph, pinning.image_sizes(graph), lambda x: _text(stage, x, target))


def _text(stage: str, graph: Graph, target: str) -> str:
    match stage:
        case "plan":
            return format_model(plan(graph, host.resolve(target)))
        case "llvm":
            return inspection.llvm_ir(graph, target)
        case "asm":
            return inspection.assembly(graph, target)
    names = ["import", "trace"]
    for name, result in stages(graph, host.resolve(target)):
        if name == stage:
            return str(result)
        names.append(name)
    names += ["plan", "llvm", "asm"]
    if stage == "list":
        return "\n".join(names)
    raise InputError(f"the stage {stage!r} is unknown; expected one of {', '.join(names)}")

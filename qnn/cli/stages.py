"""What `inspect --stage` prints."""

import collections
import itertools
from collections.abc import Callable

from qnn.api import inspection
from qnn.cli.arguments import with_usual_sizes
from qnn.codegen.generate import plan, stages
from qnn.codegen.plan.text import format_model
from qnn.codegen.target import host
from qnn.errors import InputError
from qnn.ir import Graph
from qnn.rewrite.outcome import Attempt
from qnn.rewrite.pipeline import run, tracing
from qnn.transform.pipelines import TO_PRIMITIVES


def lower(graph: Graph, target: str) -> Graph:
    """The passes up to canonicalization, which finds any op that is not supported."""
    passes = stages(with_usual_sizes(graph), host.resolve(target))
    return next(result for name, result in passes if name == "canonicalize")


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
    match stage:
        case "import":
            return str(graph)
        case "plan":
            return format_model(plan(with_usual_sizes(graph), host.resolve(target)))
        case "llvm":
            return inspection.llvm_ir(with_usual_sizes(graph), target)
        case "asm":
            return inspection.assembly(with_usual_sizes(graph), target)
    names = ["import", "trace"]
    for name, result in stages(with_usual_sizes(graph), host.resolve(target)):
        if name == stage:
            return str(result)
        names.append(name)
    names += ["plan", "llvm", "asm"]
    if stage == "list":
        return "\n".join(names)
    raise InputError(f"the stage {stage!r} is unknown; expected one of {', '.join(names)}")

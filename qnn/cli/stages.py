"""What `inspect --stage` prints."""

from qnn.api import inspection
from qnn.cli.arguments import with_usual_sizes
from qnn.codegen.generate import plan, stages
from qnn.codegen.plan.text import format_model
from qnn.codegen.target import host
from qnn.errors import InputError
from qnn.ir import Graph
from qnn.transform.canonicalization import Trace, canonicalize


def lower(graph: Graph, target: str, trace: Trace | None = None) -> Graph:
    return canonicalize(with_usual_sizes(graph), target=host.resolve(target).name, trace=trace)


def text_of(stage: str, graph: Graph, target: str) -> str:
    match stage:
        case "import":
            return str(graph)
        case "trace":
            attempts: list[object] = []
            lower(graph, target, attempts.append)
            return "\n".join(map(str, attempts))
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

"""`qnn.compile` and `qnn.targets`."""

from qnn.api.loading import ModelFile, Source
from qnn.api.model import Model
from qnn.codegen.target import host
from qnn.ir import Graph
from qnn.target import Target


def compile(
    graph: Graph | Source,
    *,
    target: str | Target = "native",
    threads: int | None = None,
    tune: bool = False,
) -> Model:
    """Compile a graph, or anything that `load` takes, to native code.

    `target` is "native" or a name from `targets()`. `threads=None` uses the cores that the process
    may use. A model with open dimensions is compiled at its first call, once for all their sizes
    but an image's height and width. `tune` times each kernel's candidates on this CPU, which takes
    several compiles, and caches the winners.
    """
    return Model(
        graph if isinstance(graph, Graph) else ModelFile.read(graph), target, threads, tune
    )


def targets() -> list[str]:
    """Return the names of the targets that this CPU can run, best first."""
    return [target.name for target in host.runnable_targets()]

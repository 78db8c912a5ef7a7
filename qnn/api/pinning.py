"""Which open sizes a model's code is made for one value at a time, and why. Most never are."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from qnn.codegen.passes.open_sizes import given_names
from qnn.errors import LimitError
from qnn.ir import Graph, dims
from qnn.ir.graph import all_nodes
from qnn.transform.specialization import specialize

Result = TypeVar("Result")

_IMAGE = "it is an image's height or width, which the convolutions are tuned for"


def image_sizes(graph: Graph) -> dict[str, str]:
    """The sizes that leave both axes of a sliding window open, each with the reason to pin it."""
    found: set[str] = set()
    for node in all_nodes(graph):
        if hasattr(node.op, "dilation") and node.outputs[0].rank == 4:
            down, across = map(dims.names, node.outputs[0].shape[1:3])
            found |= down | across if down and across else set()
    return {name: _IMAGE for name in given_names(graph) if name in found}


def with_fewest_pinned(
    graph: Graph, sizes: Mapping[str, int], pinned: dict[str, str], make: Callable[[Graph], Result]
) -> Result:
    """Apply `make` with the `pinned` sizes filled in. Those that it cannot leave open are added."""
    blamed: dict[str, str] = {}
    while True:
        known = {name: size for name, size in sizes.items() if name in pinned or name in blamed}
        specialized = specialize(graph, known)
        try:
            result = make(specialized)
        except (LimitError, MemoryError):
            raise
        except Exception as error:  # a plug-in's lowering may fail in any way on an open size
            if not (left := sizes.keys() - known.keys()):
                raise
            named = left & dims.names(error.size) if isinstance(error, dims.OpenSizeError) else ()
            blamed |= dict.fromkeys(sorted(named or left), _reason(error))
        else:
            pinned |= blamed
            return result


def _reason(error: Exception) -> str:
    text = str(error).partition("; pin it with")[0]
    return f"a step needs its value ({text or type(error).__name__})"

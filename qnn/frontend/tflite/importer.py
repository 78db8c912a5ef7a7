"""The entry points of the TFLite importer."""

from collections import Counter
from collections.abc import Mapping, Sequence

from qnn.errors import InputError, UnsupportedError
from qnn.frontend.tflite import converters  # noqa: F401 (registers them)
from qnn.frontend.tflite.conversion import Conversion
from qnn.frontend.tflite.model import Subgraph
from qnn.frontend.tflite.reader import read
from qnn.frontend.tflite.registry import CONVERTERS
from qnn.ir import Graph

REFERENCES = ("litert", "tflite-micro")


def import_tflite(
    data: bytes, *, shapes: Mapping[str, Sequence[int]] | None = None, reference: str = "litert"
) -> Graph:
    """Convert a TFLite file. `reference` names the runtime whose integers to reproduce."""
    if reference not in REFERENCES:
        raise InputError(f"reference is {reference!r}; expected 'litert' or 'tflite-micro'")
    subgraphs = read(data)
    missing = [f"{name} (x{count})" for name, count, known in _support(subgraphs) if not known]
    if missing:
        raise UnsupportedError(f"the model has unsupported operators: {', '.join(missing)}")
    return Conversion(subgraphs, reference).graph([t.shape for t in subgraphs[0].inputs])


def operator_support(data: bytes) -> list[tuple[str, int, bool]]:
    """List a file's operators by name, each with its count and whether the importer knows it."""
    return _support(read(data))


def _support(subgraphs: Sequence[Subgraph]) -> list[tuple[str, int, bool]]:
    counts = Counter(operator.name for subgraph in subgraphs for operator in subgraph.operators)
    return [(name, count, name in CONVERTERS) for name, count in sorted(counts.items())]

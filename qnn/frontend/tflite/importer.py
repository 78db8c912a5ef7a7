"""The entry points of the TFLite importer."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from qnn.errors import InputError, ModelError, UnsupportedError
from qnn.frontend.tflite import converters  # noqa: F401 (registers them)
from qnn.frontend.tflite.batching import BatchedConversion
from qnn.frontend.tflite.conversion import Conversion
from qnn.frontend.tflite.file.model import Operator, Subgraph, TensorInfo
from qnn.frontend.tflite.file.reader import read
from qnn.frontend.tflite.registry import CONVERTERS
from qnn.ir import Graph, Shape, dims

REFERENCES = ("litert", "tflite-micro")


def import_tflite(
    data: bytes, *, shapes: Mapping[str, Sequence[int]] | None = None, reference: str = "litert"
) -> Graph:
    """Convert a TFLite file. `reference` names the runtime whose integers to reproduce.

    As in LiteRT, the batch has the size that the file declares until `shapes` gives another. Only
    a file that leaves some other axis open becomes a graph with open dimensions.
    """
    if reference not in REFERENCES:
        raise InputError(f"reference is {reference!r}; expected 'litert' or 'tflite-micro'")
    subgraphs = read(data)
    missing = [f"{name} (x{count})" for name, count, known in _support(subgraphs) if not known]
    if missing:
        raise UnsupportedError(f"the model has unsupported operators: {', '.join(missing)}")
    for operator in _operators(subgraphs):
        if operator.unknown:
            raise UnsupportedError(f"{operator.label}: {operator.unknown} is not supported")
    inputs = subgraphs[0].inputs
    _check_shapes(inputs, shapes or {})
    pinned = [tuple((shapes or {}).get(tensor.name, tensor.shape)) for tensor in inputs]
    if not shapes and any(axis for tensor in inputs for axis in tensor.open_axes):
        # Not every operator takes open sizes. Then the declared ones hold, until `shapes` is given.
        with contextlib.suppress(ModelError, UnsupportedError):
            return Conversion(subgraphs, reference).graph(list(map(_open_shape, inputs)))
        try:
            return _convert(subgraphs, reference, pinned)
        except ModelError as error:
            declared = {tensor.name: tensor.shape for tensor in inputs if tensor.open_axes}
            advice = f"give the open dimensions of {declared} other sizes with shapes="
            raise ModelError(f"{error}; {advice}") from None
    return _convert(subgraphs, reference, pinned)


def _open_shape(tensor: TensorInfo) -> Shape:
    names = {axis: f"{tensor.name}_{axis}" if axis else "batch" for axis in tensor.open_axes}
    return dims.as_shape(names.get(axis, size) for axis, size in enumerate(tensor.shape))


def _check_shapes(inputs: Sequence[TensorInfo], shapes: Mapping[str, Sequence[int]]) -> None:
    by_name = {tensor.name: tensor for tensor in inputs}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(f"shapes names {name!r}, but the model's inputs are {list(by_name)}")
        tensor = by_name[name]
        free = {*tensor.open_axes, *([0] if tensor.shape[:1] == (1,) else [])}
        fits = len(shape) == len(tensor.shape) and all(
            size == tensor.shape[axis] or (axis in free and size > 0)
            for axis, size in enumerate(shape)
        )
        if not fits:
            wanted = ", ".join("any" if at in free else str(n) for at, n in enumerate(tensor.shape))
            raise InputError(f"shapes[{name!r}] is {tuple(shape)}; expected ({wanted})")


def _convert(
    subgraphs: Sequence[Subgraph], reference: str, shapes: Sequence[tuple[int, ...]]
) -> Graph:
    """Convert for these input shapes, which may have another batch size than the file's."""
    inputs = list(zip(subgraphs[0].inputs, shapes, strict=True))
    grown = {t: shape[0] for t, shape in inputs if t.shape[:1] == (1,) and shape[0] != 1}
    single = Conversion(subgraphs, reference)
    graph = single.graph([(1, *s[1:]) if t in grown else s for t, s in inputs])
    if not grown:
        return graph
    batch = max(grown.values())
    try:
        if set(grown.values()) != {batch}:
            raise UnsupportedError("the inputs' first sizes differ")
        return BatchedConversion(subgraphs, reference, single.values, batch).graph(shapes)
    except (ModelError, UnsupportedError) as error:
        problem = error
    if all(0 in tensor.open_axes for tensor in grown):
        # The file says that it takes any batch. Believe it if every output grows to match.
        with contextlib.suppress(ModelError, UnsupportedError):
            whole = Conversion(subgraphs, reference).graph(shapes)
            pairs = zip(whole.outputs, graph.outputs, strict=True)
            if all(dims.product(y.shape) == dims.product(x.shape) * batch for y, x in pairs):
                return whole
    raise InputError(f"the model is written for a batch of 1, and cannot take {batch}: {problem}")


def operator_support(data: bytes) -> list[tuple[str, int, bool]]:
    """List a file's operators by name, each with its count and whether the importer knows it."""
    return _support(read(data))


def _support(subgraphs: Sequence[Subgraph]) -> list[tuple[str, int, bool]]:
    counts = Counter(operator.name for operator in _operators(subgraphs))
    return [(name, count, bool(CONVERTERS.find(name))) for name, count in sorted(counts.items())]


def _operators(subgraphs: Sequence[Subgraph]) -> Iterator[Operator]:
    """Those of the subgraphs that the first can reach: not of the file's other signatures."""
    pending, unseen = [0], set(range(1, len(subgraphs)))
    while pending:
        for operator in subgraphs[pending.pop()].operators:
            yield operator
            pending += unseen.intersection(operator.callees)
            unseen.difference_update(operator.callees)

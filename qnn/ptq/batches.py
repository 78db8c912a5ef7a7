"""Cuts a user's batches into the calls that a graph takes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Dim, Graph, Size, Value, dims

Batch: TypeAlias = ArrayLike | Sequence[ArrayLike] | Mapping[str, ArrayLike]

#: An open batch is cut where its outputs would have more elements than this.
_MOST_ELEMENTS = 2**25


@attrs.frozen
class CallInputs:
    #: The number of the batch that it came from.
    batch: int
    arrays: tuple[Array, ...]
    #: The first rows that are data. The rest repeat them, to fill a batch of a fixed size.
    samples: int

    def copy(self) -> "CallInputs":
        """The caller may fill the same buffers with its next batch."""
        return attrs.evolve(self, arrays=tuple(array.copy() for array in self.arrays))


def calls(
    graph: Graph, batches: Iterable[Batch], progress: str | None = None
) -> Iterator[CallInputs]:
    """Read `batches` once. `progress` labels a bar, which shows only on a terminal."""
    if isinstance(batches, str | bytes | Mapping) or not isinstance(batches, Iterable):
        raise InputError(f"batches is a {type(batches).__name__}; expected an iterable of batches")
    empty = True
    with progress_bar(progress, len(batches) if isinstance(batches, Sized) else None) as bar:
        for index, batch in enumerate(batches):
            try:
                arrays = _arrays(graph.inputs, batch)
            except InputError as error:
                raise InputError(f"batch {index}: {error}") from None
            for call in _cut(graph, index, arrays):
                empty = False
                yield call
            bar.update()
    if empty:
        raise InputError("there is no data: the batches are empty, or were read already")


def progress_bar(label: str | None, total: int | None, unit: str = "batch") -> Any:
    from tqdm import tqdm  # which `import qnn` should not wait for

    return tqdm(desc=label, total=total, unit=unit, leave=False, disable=None if label else True)


def _arrays(inputs: Sequence[Value], batch: Any) -> list[Array]:
    names = [value.name for value in inputs]
    if isinstance(batch, Mapping):
        if set(batch) != set(names):
            raise InputError(f"got the inputs {list(batch)}; the model takes {names}")
        batch = tuple(batch[name] for name in names)
    elif isinstance(batch, list) and (len(inputs) > 1 or _is_one_call(inputs[0], batch)):
        batch = tuple(batch)
    given = batch if isinstance(batch, tuple) else (batch,)
    if len(given) != len(inputs):
        raise InputError(f"got {len(given)} arrays; the model takes {len(inputs)}: {names}")
    return [_array(value, each) for value, each in zip(inputs, given, strict=True)]


def _is_one_call(value: Value, batch: list[Any]) -> bool:
    return len(batch) == 1 and getattr(batch[0], "ndim", None) == value.rank


def _array(value: Value, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {value.name!r} is not an array: {error}") from None
    if isinstance(given, list) and np.can_cast(array.dtype, value.dtype, "same_kind"):
        array = array.astype(value.dtype)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        found = "NaN" if np.isnan(array).any() else "an infinity"
        raise InputError(f"the tensor {value.name!r} holds {found}")
    return array[None] if array.ndim == value.rank - 1 else array


def _cut(graph: Graph, index: int, arrays: list[Array]) -> Iterator[CallInputs]:
    # Inputs that fit as they are, such as a table that every sample shares, are not cut.
    pairs = list(zip(graph.inputs, arrays, strict=True))
    cut = [value.rank == array.ndim > 0 and value.shape[0] != len(array) for value, array in pairs]
    rows = {(value.shape[0], len(a)) for (value, a), flag in zip(pairs, cut, strict=True) if flag}
    # A batch without a name of its own, as one whose name is repeated, follows one of its length.
    unnamed = {Dim.named(f"{value.name}[0]") for value in graph.inputs}
    named = {row for row in rows if row[0] not in unnamed}
    rows = named if {n for _, n in named} == {n for _, n in rows} else rows
    if len(rows) != 1:
        yield CallInputs(index, tuple(arrays), len(arrays[0]) if arrays and arrays[0].ndim else 1)
        return
    ((declared, count),) = rows
    step = declared if isinstance(declared, int) else _open_step(graph, arrays, declared, count)
    for start in range(0, count, step or 1):
        samples = min(step, count - start)
        taken = start + np.arange(step) % max(samples, 1)
        parts = (a[taken] if flag else a for a, flag in zip(arrays, cut, strict=True))
        yield CallInputs(index, tuple(parts), samples)


def _open_step(graph: Graph, arrays: list[Array], declared: Size, count: int) -> int:
    """The largest equal share of the rows that keeps a call's outputs small."""
    sizes: dict[str, Size] = {}
    for value, array in zip(graph.inputs, arrays, strict=True):
        for size, actual in zip(value.shape, array.shape, strict=False):
            if isinstance(size, Dim) and size.name is not None:
                sizes[size.name] = actual
    if not isinstance(declared, Dim) or any(declared in x.shape[1:] for x in graph.inputs):
        return count
    elements = dims.substitute(sum(dims.product(value.shape) for value in graph.outputs), sizes)
    parts = math.ceil(elements / _MOST_ELEMENTS) if isinstance(elements, int) else 1
    return next(step for step in range(count // max(parts, 1) or 1, 0, -1) if count % step == 0)

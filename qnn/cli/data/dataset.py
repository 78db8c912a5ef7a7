"""Matches the files that a user names to a graph's inputs."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from qnn.cli.data import arrays, folders, images, tables
from qnn.cli.data.feed import Feed, Source, fit
from qnn.cli.data.labels import LABEL_KEYS, named_labels, usual_labels
from qnn.cli.data.options import DataOptions
from qnn.dtypes import Array
from qnn.errors import InputError
from qnn.ir import Graph, Value
from qnn.ptq.accuracy.comparison import require_classes

_RAW = (".bin", ".raw")
_ARRAYS = (".npy", ".npz", *_RAW)
_KINDS = (images.SUFFIXES, _ARRAYS, tables.SUFFIXES)
_SUFFIXES = ", ".join(itertools.chain(*_KINDS))


class Dataset:
    """Batches for a graph, each a tuple in input order. It may be read any number of times.

    Opening it reads only headers and tables, and reading it holds one batch in memory.
    """

    def __init__(
        self, graph: Graph, paths: Sequence[str | os.PathLike[str]], options: DataOptions
    ) -> None:
        self._options = options
        self._groups = [
            _fit_together(graph.inputs, sources, options)
            for sources in _sources(graph.inputs, [Path(path) for path in paths], options)
        ]

    def __len__(self) -> int:
        """The number of batches."""
        return sum(math.ceil(n / (feeds[0].entries or 1)) for feeds, n in self._shares())

    @property
    def samples(self) -> int:
        return sum(count for _, count in self._shares())

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        for feeds, count in self._shares():
            first = feeds[0]
            starts = range(0, count, first.entries or 1)
            for start, batch in zip(starts, zip(*feeds, strict=True), strict=False):
                is_open = first.shape[:1] == (-1,)
                yield tuple(array[: count - start] for array in batch) if is_open else batch

    def _shares(self) -> Iterator[tuple[list[Feed], int]]:
        """Each group of feeds, with the number of its samples that the limit leaves."""
        left = self._options.limit or math.inf
        for feeds in self._groups:
            first = feeds[0]
            count = int(min(first.samples, left))
            if first.shape[:1] != (-1,):
                count += -count % (first.entries or 1)
            if count > 0:
                yield feeds, count
            left = max(left - count, 0)

    def labels(self, source: str | None = None, classes: int | None = None) -> Array | None:
        """One class per sample, each of them below `classes`.

        `source` is a file, a folder or a key. Without it, the usual places are tried and None is an
        answer.
        """
        feeds = [group[0] for group in self._groups]
        found = named_labels(source, feeds, classes) if source else usual_labels(feeds, classes)
        if found is None:
            return None
        if classes is not None:
            require_classes(found, classes)
        return found[: self.samples]


def _sources(
    inputs: Sequence[Value], paths: Sequence[Path], options: DataOptions
) -> Iterator[list[Source]]:
    """Yield lists with one source for each input."""
    listed = [_files(path) for path in paths]
    files = [file for each in listed for file in each]
    if len(inputs) == 1:
        for are_images, run in itertools.groupby(files, _is_image):
            for some in [list(run)] if are_images else [[file] for file in run]:
                yield [_open(some, inputs[0], options)]
    elif inputs and all(file.suffix.lower() == ".npz" for file in files):
        for file in files:
            stored = arrays.open_npz(file)
            yield [
                arrays.pick(stored, _keys(value, index), file, f"input {value.name!r}")
                for index, value in enumerate(inputs)
            ]
    elif len(paths) == len(inputs):
        for path, some in zip(paths, listed, strict=True):
            if len(some) > 1 and not _is_image(some[0]):
                raise InputError(f"{path} holds several arrays; expected one for each input")
        yield [_open(some, value, options) for some, value in zip(listed, inputs, strict=True)]
    else:
        names = ", ".join(repr(value.name) for value in inputs)
        raise InputError(
            f"got {len(paths)} files for {len(inputs)} inputs ({names}); "
            "expected one file for each, or .npz files with arrays of those names"
        )


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def _files(path: Path) -> list[Path]:
    """The file itself, or a folder's images, or else its arrays or tables. Strays are skipped."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    visible = list(folders.walk(path))
    for suffixes in _KINDS:
        if found := [file for file in visible if file.suffix.lower() in suffixes]:
            return found
    raise InputError(f"the folder {path} holds no {_SUFFIXES} file")


def _open(files: Sequence[Path], value: Value, options: DataOptions) -> Source:
    path = files[0]
    suffix = path.suffix.lower()
    if _is_image(path):
        return images.open_images(files, value, options)
    if suffix == ".npy":
        return arrays.open_npy(path)
    if suffix in _RAW:
        return arrays.open_raw(path, value)
    if suffix in tables.SUFFIXES:
        return tables.open_table(path, value)
    if suffix != ".npz":
        raise InputError(f"{path} is not a {_SUFFIXES} file")
    stored = arrays.open_npz(path)
    if options.key is not None:
        return arrays.pick(stored, [options.key], path, f"input {value.name!r}")
    keys = [*_keys(value, 0), "x"]
    if len(others := [key for key in stored if key not in LABEL_KEYS]) == 1:
        keys += others
    return arrays.pick(stored, keys, path, f"input {value.name!r}; choose one with --key")


def _keys(value: Value, index: int) -> list[str]:
    return [value.name, f"input_{index}", f"arr_{index}"]


def _fit_together(
    inputs: Sequence[Value], sources: Sequence[Source], options: DataOptions
) -> list[Feed]:
    def fit_all(options: DataOptions) -> list[Feed]:
        return [fit(*pair, options) for pair in zip(inputs, sources, strict=True)]

    feeds = fit_all(options)
    if len({(feed.entries, feed.samples, feed.shape[:1] == (-1,)) for feed in feeds}) == 1:
        return feeds
    # The first axes are not one batch, so they must not be cut.
    feeds = fit_all(attrs.evolve(options, batch_size=None))
    if {feed.calls for feed in feeds} == {1}:
        return [_uncut(feed) for feed in feeds]
    if len({feed.calls for feed in feeds}) > 1:
        counts = ", ".join(f"{feed.samples} in {feed.source}" for feed in feeds)
        raise InputError(f"the inputs have different numbers of samples: {counts}")
    return feeds


def _uncut(feed: Feed) -> Feed:
    shape = tuple(feed.source.shape[0] if size == -1 else size for size in feed.shape)
    return attrs.evolve(feed, entries=None, shape=shape)

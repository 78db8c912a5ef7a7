"""The class of each sample, from wherever a user keeps it."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from qnn.cli.data import arrays, folders, tables
from qnn.cli.data.arrays import StoredArray
from qnn.cli.data.feed import Feed
from qnn.cli.data.images import Images
from qnn.cli.data.tables import Row, Table
from qnn.dtypes import Array
from qnn.errors import InputError

LABEL_KEYS = ("y", "labels", "label")


def named_labels(source: str, feeds: Sequence[Feed], classes: int | None) -> Array:
    """The labels in the file, folder or array that `source` names."""
    path, files, total = Path(source), _files(feeds), sum(feed.samples for feed in feeds)
    if path.is_file():
        if path.suffix.lower() == ".npy":
            return _stored(arrays.open_npy(path), total)
        if path.suffix.lower() == ".npz":
            return _stored(
                arrays.pick(arrays.open_npz(path), LABEL_KEYS, path, "the labels"), total
            )
        return _class_numbers(_listed(path, files, total), total, source)
    if (labels := _within(feeds, [source])) is not None:
        return labels
    if not path.is_dir():
        raise InputError(f"{source!r} is not a file, a folder or an array of the .npz data")
    return folders.folder_labels(path, files, classes)


def usual_labels(feeds: Sequence[Feed], classes: int | None) -> Array | None:
    """The labels that come with the data. Nobody asked for these, so unfit ones only warn."""
    try:
        if (labels := _within(feeds, LABEL_KEYS)) is not None:
            return labels
        files = _files(feeds)
        homes = {folders.absolute(file).parent for file in files}
        if len(homes) < 2 or len({home.anchor for home in homes}) > 1:
            return None
        root = Path(os.path.commonpath(list(homes)))
        labels = folders.folder_labels(root, files, classes)
        if classes is None or labels.max() >= classes:
            raise InputError(f"the folders of {root} are not the model's classes, counted from 0")
        return labels
    except InputError as error:
        warnings.warn(f"accuracy is not measured: {error}", stacklevel=1)
        return None


def _files(feeds: Sequence[Feed]) -> list[Path]:
    """The file that each sample is in."""
    files: list[Path] = []
    for feed in feeds:
        source = feed.source
        paths = source.paths if isinstance(source, Images) else [source.path] * feed.samples
        files += paths[: feed.samples]
    return files


def _within(feeds: Sequence[Feed], keys: Sequence[str]) -> Array | None:
    """The labels inside the data's own files, if each has them."""
    parts = []
    for feed in feeds:
        source = feed.source
        if isinstance(source, Table) and source.label_column is not None:
            names, rows = tables.read_table(source.path)
            if keys is LABEL_KEYS or names[source.label_column] == keys[0].lower():
                labels = _column(rows, source.label_column)
                parts.append(_class_numbers(labels, feed.samples, str(source)))
        elif isinstance(source, StoredArray) and source.key is not None:
            stored = arrays.open_npz(source.path)
            found = [stored[key] for key in keys if key in stored and key != source.key]
            # Integers come first: a float y beside them is a target of another kind.
            found.sort(key=lambda array: array.dtype.kind not in "iu")
            parts += [_stored(array, feed.samples) for array in found[:1]]
    return np.concatenate(parts) if len(parts) == len(feeds) else None


def _stored(array: StoredArray, samples: int) -> Array:
    return _class_numbers(next(array.chunks(None)), samples, str(array))


def _class_numbers(labels: Array, samples: int, origin: str) -> Array:
    rows = labels.ndim == 2 and len(labels) == samples and labels.shape[1] > 1
    if rows and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return np.asarray(labels.argmax(axis=1))
    if labels.size != samples:
        raise InputError(
            f"{origin} has labels of the shape {labels.shape}; expected {samples} integers, "
            "one for each sample"
        )
    labels = labels.ravel()
    with np.errstate(invalid="ignore"):
        numbers = labels.astype(np.int64)
    if (odd := np.flatnonzero(numbers != labels)).size:
        raise InputError(
            f"{origin} has {labels[odd[0]]} for sample {odd[0]}; expected a class number"
        )
    return numbers


def _listed(path: Path, files: Sequence[Path], samples: int) -> Array:
    """The labels of a text file, in the order of the samples."""
    names, unread = tables.read_table(path)
    rows = list(unread)
    first = rows[0]
    columns = [at for at in range(len(first.cells)) if any(row.cells[at] for row in rows)]
    numeric = [at for at in columns if tables.is_number(first.cells[at])]
    if len(rows) == 1 < samples and numeric == columns:
        return np.concatenate([_column(rows, at) for at in columns])
    named = [names.index(name) for name in tables.LABEL_COLUMNS if name in names]
    if not named and len(columns) > 2:
        raise InputError(
            f"{first} has {len(columns)} columns; name the one of classes 'label' in a first line"
        )
    column = (named or numeric[-1:] or columns[-1:])[0]
    labels = _column(rows, column)
    others = [at for at in columns if at != column]
    # Samples that share a file have no names of their own.
    for at in others if len(set(files)) == samples else []:
        if order := _rows_of_files(rows, at, files, at not in numeric and len(others) == 1):
            return labels[order]
    if not others:
        return labels
    keys = [row.cells[others[0]] for row in rows]
    if all(map(tables.is_number, keys)):
        places = np.array([row.number(others[0], "expected a sample's number") for row in rows])
        counts = places.min() in (0, 1) and (np.diff(np.sort(places)) == 1).all()
        if counts and len(others) == 1:
            return labels[np.argsort(places)]
        if not named:
            raise InputError(
                f"{first} has {' and '.join(first.cells)}, and the first column does not count the "
                "samples; name the column with the classes 'label' in a first line"
            )
    return labels


def _column(rows: Iterable[Row], column: int) -> Array:
    fix = "expected a class number, which is the place of the class in the model's output, from 0"
    labels = []
    for row in rows:
        labels.append(row.number(column, fix))
        if labels[-1] % 1:
            raise InputError(f"{row} has {row.cells[column]!r}; {fix}")
    return np.array(labels)


def _rows_of_files(
    rows: Sequence[Row], column: int, files: Sequence[Path], required: bool
) -> list[int] | None:
    """The row that names each file, by any end of its path, with or without the suffix."""
    places: dict[tuple[str, ...], list[int]] = {}
    for at, row in enumerate(rows):
        places.setdefault(Path(row.cells[column].replace("\\", "/")).parts, []).append(at)
    order, missing = [], []
    for file in map(folders.absolute, files):
        forms = (file.parts, file.with_suffix("").parts)
        ends = (parts[start:] for start in range(len(file.parts)) for parts in forms)
        if found := next((places[end] for end in ends if end in places), None):
            if len(found) > 1:
                raise InputError(f"{rows[found[1]]} names {file.name} again; keep one line for it")
            order.append(found[0])
        else:
            missing.append(file)
    if missing and (required or order):
        raise InputError(
            f"{rows[0].path} has no line for {missing[0]}; line {rows[0].line} names "
            f"{rows[0].cells[column]!r}. Name each file as it is, by its path within the data"
        )
    if not missing and len(set(order)) < len(files):
        row = rows[int(np.bincount(order).argmax())]
        raise InputError(
            f"{row} has {row.cells[column]!r}, which fits several files; add its folder"
        )
    return None if missing else order

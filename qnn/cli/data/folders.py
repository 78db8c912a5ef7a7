"""The files under a folder, and the classes that its subfolders stand for."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qnn.dtypes import Array
from qnn.errors import InputError


def walk(folder: Path, above: Sequence[Path] = ()) -> Iterator[Path]:
    """The visible files in sorted order. Links are followed, unless they lead back up."""
    above = [*above, folder.resolve()]
    for path in _visible(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and not _leads_up(path, above):
            yield from walk(path, above)
        elif not path.exists():
            warnings.warn(f"{path} is skipped: it is a link that leads nowhere", stacklevel=1)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def _leads_up(path: Path, above: Sequence[Path]) -> bool:
    target = path.resolve()
    return any(folder.is_relative_to(target) for folder in above)


def absolute(path: Path) -> Path:
    """Links stay unresolved, since a link's own name and place tell its class."""
    return Path(os.path.abspath(path))


def folder_labels(root: Path, files: Sequence[Path], classes: int | None) -> Array:
    """Each file's class: the number that names its subfolder, or that folder's place by name."""
    above = [root.resolve()]
    names = sorted(p.name for p in _visible(root) if p.is_dir() and not _leads_up(p, above))
    homes = []
    for file in files:
        home = next(
            (each for each in absolute(file).parents[:-1] if each.parent.samefile(root)), None
        )
        if home is None or home.name not in names:
            raise InputError(f"{file} is in no class folder of {root}")
        homes.append(home.name)
    if all(home.isdecimal() for home in homes):
        return np.array([int(home) for home in homes])
    if classes not in (None, len(names)):
        raise InputError(
            f"{root} has {len(names)} folders and the model has {classes} classes; "
            "name each folder by its class number, or pass --labels FILE"
        )
    shown = ", ".join(f"{name}={at}" for at, name in enumerate(names[:3])) + ", ..." * (
        len(names) > 3
    )
    warnings.warn(f"the classes are taken to be the folders in sorted order: {shown}", stacklevel=1)
    return np.searchsorted(names, homes)

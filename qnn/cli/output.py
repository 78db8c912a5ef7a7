"""Reports, as aligned tables or as JSON."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qnn.ir import Value

_NUMERIC = re.compile(r"-?[\d.,]+(e[-+]?\d+)? ?(%|x|ms|s|dB|[KMG]?i?B)?|-|-?inf|")


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def show(text: str = "", end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end=end)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> str:
    """Align the rows under the header. Columns of numbers are aligned to the right."""
    body = [[printable(" ".join(str(cell).split())) for cell in row] for row in rows]
    lines = body if header is None else [list(header), *body]
    columns = []
    for cells in zip(*lines, strict=True):
        numeric = header is not None and all(map(_NUMERIC.fullmatch, cells[1:]))
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))


def shortened(name: str, width: int = 44) -> str:
    """The end of a long name, which is the part that tells layers apart."""
    return name if len(name) <= width else "..." + name[3 - width :]


def counts_text(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} x{count}" for name, count in counts.items()) or "none"


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def describe(value: Value) -> dict[str, Any]:
    """A value's name and type, for a JSON report."""
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    report = {"name": value.name, "shape": shape, "dtype": value.dtype.name}
    if (qtype := value.qtype) is None:
        return report
    return report | {"scale": qtype.scale, "zero_point": qtype.zero_point, "axis": qtype.axis}


def show_json(report: Mapping[str, object]) -> None:
    """Print strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_plain(report), indent=2))


def _plain(item: object) -> object:
    if isinstance(item, np.ndarray | np.generic):
        item = item.tolist()
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item

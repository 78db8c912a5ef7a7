"""A profile as JSON, and back. The reader trusts nothing in the file."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from qnn.dtypes import Array
from qnn.errors import ModelError
from qnn.ptq.profiler.channels import Channels
from qnn.ptq.profiler.histogram import BINS, Histogram

FORMAT = "qnn-profile"
VERSION = 2

Entry = TypeVar("Entry")

_MOST = 2**53  # counts stay exact as floats, and far from overflowing when merged
_LARGEST = float(np.finfo(np.float32).max)


def encode(
    tensors: Mapping[str, Histogram],
    channels: Mapping[str, Channels],
    checksums: Mapping[str, int],
    samples: int,
) -> bytes:
    """One entry to a line, in the order of their names, so that equal profiles are equal files."""

    def section(entries: Mapping[str, object]) -> str:
        lines = [
            f"{json.dumps(name)}: {json.dumps(entries[name], separators=(',', ':'))}"
            for name in sorted(entries)
        ]
        return "{\n" + ",\n".join(lines) + "\n}"

    fields = {
        "format": json.dumps(FORMAT),
        "version": VERSION,
        "samples": samples,
        "checksums": section(checksums),
        "tensors": section({name: _histogram_json(each) for name, each in tensors.items()}),
        "channels": section({name: _channels_json(each) for name, each in channels.items()}),
    }
    body = ",\n".join(f'"{key}": {text}' for key, text in fields.items())
    return f"{{\n{body}\n}}\n".encode()


def _histogram_json(histogram: Histogram) -> dict[str, object]:
    return {
        "min": histogram.low,
        "max": histogram.high,
        "zeros": histogram.zeros,
        "infinities": histogram.infinities,
        "histogram": {"bins": histogram.bins.tolist(), "counts": histogram.counts.tolist()},
    }


def _channels_json(channels: Channels) -> dict[str, object]:
    low, high = channels.low.tolist(), channels.high.tolist()
    totals = {"sums": channels.sums, "squares": channels.squares}
    return {"count": channels.count, "min": low, "max": high, **totals}


def decode(data: bytes) -> tuple[dict[str, Histogram], dict[str, Channels], dict[str, int], int]:
    """Return what `encode` was given."""
    try:
        document = json.loads(data)  # which tells the encoding, and skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise ModelError(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelError(f'it lacks "format": "{FORMAT}"')
    if not 1 <= (version := _whole(document, "version")) <= VERSION:
        raise ModelError(f"it has version {version}; this qnn reads versions 1 to {VERSION}")
    checksums = _field(document, "checksums", dict)
    return (
        _section(document, "tensors", _histogram),
        _section(document, "channels", _channels),
        {name: _whole(checksums, name) for name in checksums},
        _whole(document, "samples"),
    )


def _section(document: Any, key: str, read: Callable[[Any], Entry]) -> dict[str, Entry]:
    entries = {}
    for name, stored in _field(document, key, dict).items():
        try:
            entries[name] = read(stored)
        except ModelError as error:
            raise ModelError(f"in the entry {name!r} of its {key}, {error}") from None
    return entries


def _histogram(stored: Any) -> Histogram:
    low, high = (_reals([_field(stored, key, int, float)], key)[0] for key in ("min", "max"))
    tally = _field(stored, "histogram", dict)
    bins = np.array(_wholes(tally, "bins", -BINS, BINS - 1), np.int64)
    counts = _wholes(tally, "counts", 1, _MOST)
    _require(low <= high, '"min" is above "max"')
    _require(len(bins) == len(counts), '"bins" and "counts" differ in length')
    _require((np.diff(bins) > 0).all(), '"bins" are not in rising order')
    _require(sum(counts) <= _MOST, '"counts" are too large')
    outside = _whole(stored, "zeros"), _whole(stored, "infinities")
    return Histogram(float(low), float(high), bins, np.array(counts, np.int64), *outside)


def _channels(stored: Any) -> Channels:
    low, high = (_reals(_field(stored, key, list), key) for key in ("min", "max"))
    count, sums = _whole(stored, "count"), _wholes(stored, "sums", -(2**256), 2**256)
    _require(count > 0 and len(low) == len(high) == len(sums) > 0, "some channels are missing")
    _require((low <= high).all(), '"min" is above "max"')
    squares = _wholes(stored, "squares", 0, 2**400) if "squares" in stored else []
    _require(len(squares) in (0, len(sums)), "some squares are missing")
    return Channels(count, low, high, tuple(sums), tuple(squares))


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def _field(entry: Any, key: str, *types: type) -> Any:
    _require(isinstance(entry, dict) and key in entry, f'"{key}" is missing')
    _require(type(entry[key]) in types, f'"{key}" is a {type(entry[key]).__name__}')
    return entry[key]


def _whole(entry: Any, key: str) -> int:
    number: int = _field(entry, key, int)
    _require(0 <= number <= _MOST, f'"{key}" is out of range')
    return number


def _wholes(entry: Any, key: str, least: int, most: int) -> list[int]:
    items: list[int] = _field(entry, key, list)
    usable = all(type(item) is int and least <= item <= most for item in items)
    _require(usable, f'"{key}" holds something that is no integer, or is out of range')
    return items


def _reals(items: list[Any], key: str) -> Array:
    usable = all(type(item) in (int, float) and abs(item) <= _LARGEST for item in items)
    _require(usable, f'"{key}" holds something that is no finite float32')
    return np.array(items, float)

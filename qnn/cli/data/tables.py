"""Text files of rows and columns, and their rows as samples."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import numpy as np

from qnn.dtypes import Array, DType
from qnn.errors import InputError
from qnn.ir import Value

SUFFIXES = (".csv", ".tsv")
LABEL_COLUMNS = ("label", "labels", "class", "target", "y")

#: A comma between digits that cannot be one between thousands.
_DECIMAL_COMMA = re.compile(r"\d,(?!\d{3}\b)\d|\b0,\d")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_MISSING = re.compile(r"#?n/?a|null|#.*[!?]")


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


@attrs.frozen
class Row:
    path: Path
    line: int
    cells: Sequence[str]
    decimal_comma: bool

    def __str__(self) -> str:
        return f"line {self.line} of {self.path}"

    def number(self, column: int, fix: str) -> float:
        cell = self.cells[column]
        try:
            number = float(cell.replace(",", ".") if self.decimal_comma else cell)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise InputError(f"{self} has {cell!r} in column {column + 1}; {fix}")
        return number


def read_rows(path: Path) -> Iterator[Row]:
    """Rows of equal length, less empty ones and # comments."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as that ({error})") from None
    # A comment's # stands alone, unlike that of a spreadsheet's #DIV/0!.
    lines = ["" if line.split()[:1] == ["#"] else line for line in text.split("\n")]
    start = next((line.strip() for line in lines if line.strip()), "")
    delimiter = next((each for each in "\t;," if each in start), " ")
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    if all(line.endswith(delimiter) for line in lines if line):
        lines = [line[:-1] for line in lines]
    decimal_comma = delimiter != "," and bool(_DECIMAL_COMMA.search(text))
    decimal_comma = decimal_comma and not re.search(r"\d\.\d", text)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first = None
    try:
        for cells in reader:
            row = Row(path, reader.line_num, [cell.strip() for cell in cells], decimal_comma)
            if not any(row.cells):
                continue
            first = first or row
            if len(cells) != len(first.cells):
                raise InputError(
                    f"{row} has {len(cells)} columns, but line {first.line} has "
                    f"{len(first.cells)}; remove any title or note, or start it with '# '"
                )
            yield row
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path} cannot be read: {error}") from None


def read_table(path: Path) -> tuple[list[str], Iterator[Row]]:
    """The names of the columns in lower case, if the first row has them, and the other rows."""
    rows = read_rows(path)
    head = list(itertools.islice(rows, 2))
    names = [cell.lower() for cell in head[0].cells] if head else []
    # pandas leaves the name of its index empty, and numbers the columns that have no names.
    numbered = names == ["", *map(str, range(len(names) - 1))]
    has_values = any(is_number(name) or _MISSING.fullmatch(name) for name in names)
    if numbered or not has_values or set(names) & set(LABEL_COLUMNS):
        del head[:1]
    else:
        names = []
    if not head:
        raise InputError(f"{path} has no rows of numbers")
    return names, itertools.chain(head, rows)


@attrs.frozen(eq=False)
class Table:
    """Looks like a stored array with a sample in each row."""

    path: Path
    array: Array
    #: The column that was left out because it holds the labels.
    label_column: int | None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> DType:
        return self.array.dtype

    def chunks(self, entries: int | None) -> Iterator[Array]:
        step = entries or len(self.array)
        return (self.array[start : start + step] for start in range(0, len(self.array), step))


def open_table(path: Path, value: Value) -> Table:
    sizes = [size for size in value.shape[value.rank > 1 :] if size != 1] or [1]
    if len(sizes) > 1:
        raise InputError(
            f"the rows of {path} are vectors, but input {value} is not; use a .npy file"
        )
    width = sizes[0] if isinstance(sizes[0], int) else None
    names, rows = read_table(path)
    first = next(rows)
    if not any(map(is_number, first.cells)):
        raise InputError(
            f"{first} has {max(first.cells, key=len)!r} and no number; "
            "above the samples, keep only one line of column names"
        )
    columns = [at for at in range(len(first.cells)) if not names or names[at]]
    label = _label_column(names, columns, width)
    columns = [at for at in columns if at != label]
    if width not in (None, len(columns)):
        raise InputError(
            f"{first} has {len(columns)} values, but input {value.name!r} takes {width}; "
            "keep one column for each, and name any column of classes 'label' in a first line"
        )
    if not names and len(columns) > 2 and first.cells == list(map(str, columns)):
        raise InputError(
            f"{first} is 0, 1, 2..., which may be a sample or the names of the columns; "
            "write 0.0 for a sample, or delete the line"
        )
    fix = "expected a number such as -1234.5"
    array = np.stack(
        [
            np.array([row.number(at, fix) for at in columns])
            for row in itertools.chain([first], rows)
        ]
    )
    # From 2**53 on, a float may not be the integer that was written.
    if (
        value.dtype.kind != "f"
        and not value.qtype
        and ((array % 1 == 0) & (abs(array) < 2**53)).all()
    ):
        array = array.astype(np.int64)
    return Table(path, array, label)


def _label_column(names: Sequence[str], columns: Sequence[int], width: int | None) -> int | None:
    for name in LABEL_COLUMNS:
        if name in names:
            at = names.index(name)
            # A y may also be a feature, as in x, y, z.
            if name != "y" or (len(columns) - 1 == width and at in (columns[0], columns[-1])):
                return at
    return None

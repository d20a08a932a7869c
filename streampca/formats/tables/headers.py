"""Where a CSV's table begins, and its names, in the files that DuckDB's reader leaves in doubt.

Left to skip lines by itself, it drops all the rows above one that has a field too many.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from ...storage.tables.text import TextReader
from .spelling import look_numeric

Row = Sequence[str | None]

UNNAMED_INDEX = "__index_level_0__"
HEAD_ROWS = 200
STRICT: dict[str, object] = {"skiprows": 0}
PADDED: dict[str, object] = {"null_padding": True, "parallel": False, "header": False}


class Header(NamedTuple):
    """How to read the file, what its columns are called, and how many rows lie above the data."""

    options: dict[str, object]
    read_as: list[str]
    names: list[str]
    skip: int = 0

    @property
    def overflow(self) -> str:
        """The column, if any, that is there only for rows that are longer than the header."""
        is_padded = self.skip and "null_padding" in self.options
        return self.names[-1] if is_padded and is_unnamed(self.names[-1]) else ""


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column\d+|Unnamed: 0|", name))


def _filled(row: Row) -> int:
    return len(row) - row.count(None)


def _numbers(row: Row) -> list[str]:
    cells = pa.array(row, pa.string())
    return cells.filter(look_numeric(cells)).to_pylist()


def _is_axis(row: Row, below: Sequence[Row]) -> bool:
    """Whether numbers are names, such as pandas' 0, 1, 2, or years, or wavelengths."""

    def is_regular(row: Row) -> bool:
        try:
            steps = np.diff([float(cell.replace(",", ".")) for cell in _numbers(row)])
        except ValueError:
            return False
        is_even = len(steps) > 1 and np.allclose(steps, steps[0])
        return bool(abs(np.sign(steps).sum()) == len(steps) and (is_even or len(steps) > 9))

    counts = [cell for cell in row if cell and cell.isdigit()]
    if len(counts) == len(_numbers(row)) and counts == list(map(str, range(len(counts)))):
        return len(counts) > 1
    lacks_corner = row[0] is None and None not in row[1:] and all(each[0] for each in below)
    return lacks_corner or (is_regular(row) and not any(map(is_regular, below)))


def _header_row(rows: Sequence[Row]) -> int | None:
    """The fullest row of text above the first row of numbers, or that row if it is an axis."""
    most = max(map(_filled, rows), default=0)
    full = [at for at, row in enumerate(rows) if 2 * _filled(row) > most]
    first = next((at for at in full if _numbers(rows[at])), None)
    above = [at for at in full if first is None or at < first]
    if above:
        at = max(above, key=lambda at: _filled(rows[at]))
        if first is None or _filled(rows[at]) >= _filled(rows[first]) - 1:
            return at
    below = [] if first is None else rows[first + 1 : first + 30]
    return first if first is not None and below and _is_axis(rows[first], below) else None


def _names(given: Row) -> list[str]:
    names = [(name or "").strip() or f"column{at}" for at, name in enumerate(given)]
    if is_unnamed(names[0]) and not all(map(is_unnamed, names)):
        names[0] = UNNAMED_INDEX
    return names


def _dialect(read: TextReader) -> tuple[dict[str, object], list[str]]:
    """The least lenient way in which the file is a table: a title or a note is a short row."""
    for options in (STRICT, PADDED):
        with suppress(duckdb.InvalidInputException):
            if len(columns := read(**options).columns) > 1 or options == PADDED:
                return options, columns
    options = {**PADDED, "strict_mode": False}  # for line endings of two kinds
    return options, read(**options).columns


def find_header(read: TextReader) -> Header:
    options, columns = _dialect(read)
    if 2 * sum(map(is_unnamed, columns)) <= len(columns):
        return Header(options, columns, _names(columns))

    def head() -> list[Row]:
        relation = read(all_varchar=True, **options | {"header": False})
        return list(relation.limit(HEAD_ROWS).fetchall())

    rows = head()
    for separator in ";\t":  # it may have parted the rows at their decimal commas
        parted = (any(re.search(rf"{separator}[-+]?\d", x or "") for x in row) for row in rows)
        if 2 * sum(parted) > len(rows):
            options = {**PADDED, "sep": separator}
            rows = head()
    options = {**options, "header": False}
    columns = read(**options).columns
    if (at := _header_row(rows)) is None:
        return Header(options, columns, columns)
    names = rows[at]
    # R leaves out the field above its row names.
    if "null_padding" in options and _filled(names[:-1]) == _filled(names) == len(names) - 1:
        last = [row[-1] for row in rows[at + 1 :]]
        names = [None, *names[:-1]] if 2 * _filled(last) > len(last) else names
    return Header(options, columns, _names(names), at + 1)

"""The labels of an output's rows, as Arrow columns that are read a piece at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..formats.labels import Coordinate, Labels
from ..formats.tables.columns import DIMS, TITLE
from ..formats.times import instants
from ..sources.selections import as_array
from ..storage.arrays import Session, StoredArray
from ..storage.parts import Rows
from ..storage.tables.arrays import TableColumn

REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")


def _loaded(coordinate: Coordinate) -> pa.Array:
    """Flattened. CF times become dates, or text if their calendar has days that ours lacks."""
    values, attrs = coordinate.load().ravel(), coordinate.attrs
    if values.dtype.kind != "M" and (times := instants(values, attrs)) is not None:
        calendar = attrs.get("calendar", "standard").lower()
        if calendar in REAL_CALENDARS:
            return pa.array(times)
        import cftime

        counts = times.astype("M8[us]").view(np.int64)
        values = cftime.num2date(counts, "microseconds since 1970-01-01", calendar)
    if values.dtype != object:
        return pa.array(values)
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError:
        return pa.array([None if each is None else str(each) for each in values], pa.string())


def _columns(part: Labels, numbered: bool) -> dict[str, Coordinate]:
    """By the names that they are written under. `numbered` keeps an index that merely counts."""
    found: dict[str, Coordinate] = {}
    for each in part.coords:
        name = each.attrs.get(TITLE, each.name) if part.dims == DIMS[:1] else each.name
        is_index = part.dims == DIMS[:1] and each.name == DIMS[0]
        if is_index and name == each.name and not numbered and _merely_counts(each):
            continue
        found.setdefault(each.name if name in found else name, each)
    return found


def _merely_counts(index: Coordinate) -> bool:
    if isinstance(column := index.values, TableColumn):
        implied = column.table.implied.get(column.column)
        return isinstance(implied, range) and implied == range(len(implied))
    if isinstance(index.values, StoredArray) or index.values.dtype.kind not in "iu":
        return False
    return np.array_equal(values := index.load(), np.arange(len(values)))


def _common(kinds: set[pa.DataType]) -> pa.DataType:
    try:
        schemas = [pa.schema([("", kind)]) for kind in kinds]
        kind = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
    return pa.string() if kind == pa.null() else kind


class Ids:
    """Rising rows are streamed. For any other order, each column is held whole."""

    def __init__(self, parts: Sequence[Labels], rows: Rows) -> None:
        self.parts, self.rows = parts, rows
        self.starts = np.cumsum([0, *(part.size for part in parts)])
        self.rising = isinstance(rows, range) or bool((rows[1:] >= rows[:-1]).all())
        self.columns = [_columns(part, False) for part in parts]
        # Only the first of several batches counts from 0.
        if any(c.name == DIMS[0] for columns in self.columns for c in columns.values()):
            self.columns = [_columns(part, True) for part in parts]
        self.session, self.part = Session(), 0
        self.held: dict[Coordinate, pa.Array] = {}
        kinds: dict[str, set[pa.DataType]] = {}
        for at, columns in enumerate(self.columns):
            for name, each in columns.items() if parts[at].size else ():
                kind = (
                    getattr(each.values, "type", None)
                    if isinstance(each.values, TableColumn)
                    else None
                )
                kinds.setdefault(name, set()).add(kind or self._take(at, each, np.arange(1)).type)
        self.types = {name: _common(found) for name, found in kinds.items()}

    def _take(self, at: int, coordinate: Coordinate, rows: np.ndarray) -> pa.Array:
        if self.rising and at != self.part:
            self.close()
            self.part = at
        part, values = self.parts[at], coordinate.values
        if self.rising and isinstance(values, TableColumn):
            return values.take(rows, self.session)
        is_plain = not (coordinate.member or coordinate.unknown or coordinate.categories)
        if (
            self.rising
            and is_plain
            and isinstance(values, StoredArray)
            and values.shape == part.shape == (part.size,)
        ):
            piece = values.read((slice(int(rows[0]), int(rows[-1]) + 1),), self.session)
            return _loaded(replace(coordinate, values=piece[rows - rows[0]]))
        if coordinate not in self.held:
            if isinstance(values, TableColumn):
                self.held[coordinate] = values.take(np.arange(part.size), self.session)
            else:
                self.held[coordinate] = _loaded(coordinate)
        cells = dict(zip(part.dims, np.unravel_index(rows, part.shape or 1), strict=False))
        places = np.zeros_like(rows)
        for dim in coordinate.dims:
            places = places * part.sizes[dim] + cells[dim]
        return self.held[coordinate].take(places)

    def at(self, positions: slice) -> list[pa.Array]:
        """Each column's values for some rows of the output. A part that lacks one gives nulls."""
        rows = as_array(self.rows[positions])
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        pieces = {name: [pa.nulls(0, kind)] for name, kind in self.types.items()}
        edges = rows.searchsorted(self.starts)
        for at in np.flatnonzero(np.diff(edges)).tolist():
            own = rows[edges[at] : edges[at + 1]] - self.starts[at]
            for name, kind in self.types.items():
                column = self.columns[at].get(name)
                values = self._take(at, column, own) if column else pa.nulls(len(own))
                pieces[name].append(values.cast(kind))
        return [pa.concat_arrays(each).take(np.argsort(order)) for each in pieces.values()]

    def close(self) -> None:
        self.session.close()
        self.session, self.held = Session(), {}

"""A table's columns as stored arrays: a matrix of its features, and each other column alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ..arrays import Box, Session, StoredArray, extent
from .table import Table

BATCH_BYTES = 2**20  # small enough to be copied while it is still in the cache
LEAST_BATCH_ROWS = 256  # of separate columns, each of which costs a call
COLUMN_BATCH_ROWS = 2**12


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def storage_of(values: pa.Array) -> pa.Array:
    return getattr(values, "storage", values)


def float_dtype(kinds: Sequence[pa.DataType]) -> np.dtype:
    """Any column may hold nulls, so integers need room for NaN."""
    sizes = (kind.byte_width if pa.types.is_floating(kind) else 8 for kind in kinds)
    return np.dtype(f"f{max(sizes, default=8)}")


def vector_lengths(vectors: pa.Array) -> np.ndarray:
    """Of the vectors that are not null."""
    return pc.list_value_length(storage_of(vectors)).drop_null().to_numpy()


def vector_matrix(vectors: pa.Array, width: int, where: str, first: int) -> np.ndarray:
    """Nulls become NaN. The vectors are those of `where`, from its row `first`."""
    vectors = storage_of(vectors)
    present = vectors.is_valid().to_numpy(zero_copy_only=False)
    lengths = vector_lengths(vectors)
    if len(odd := np.flatnonzero(lengths != width)):
        raise DataError(
            f"row {first + np.flatnonzero(present)[odd[0]]} of {where} has {lengths[odd[0]]} "
            f"values, but the first has {width}; give all one length, or make this one null"
        )
    values = vectors.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    if len(values) == len(vectors):
        return values
    whole = np.full((len(vectors), width), np.nan)
    whole[present] = values
    return whole


def _column_matrix(batch: pa.RecordBatch) -> np.ndarray:
    try:
        return batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
    except pa.ArrowTypeError, pa.ArrowNotImplementedError:  # booleans, decimals and halves
        return np.array([c.cast(pa.float64(), safe=False) for c in batch.columns]).T


class _TableArray(StoredArray):
    sequential = True
    seconds_per_byte = 6e-10

    def __init__(self, table: Table, name: str) -> None:
        self.table, self.name = table, name
        if table.origin:
            self.watch(*table.origin)
        self.portable = table.portable


class TableMatrix(_TableArray):
    """Some columns of numbers, or with `width`, one column of vectors."""

    def __init__(self, table: Table, columns: Sequence[str], width: int | None = None) -> None:
        super().__init__(table, table.name)
        self.columns, self.is_vector = tuple(columns), width is not None
        kinds = [table.schema.field(name).type for name in columns]
        if self.is_vector:
            kinds = [getattr(kinds[0], "storage_type", kinds[0]).value_type]
        self.dtype, self.shape = float_dtype(kinds), (table.groups[-1], width or len(columns))
        across = (0, self.shape[1]) if self.is_vector else range(self.shape[1] + 1)
        self.grid = (table.groups, across)
        self.row_bytes = max(1, self.shape[1]) * self.dtype.itemsize
        self.step = max(1 if self.is_vector else LEAST_BATCH_ROWS, BATCH_BYTES // self.row_bytes)

    def read(self, box: Box, session: Session) -> np.ndarray:
        rows, across = box
        if self.is_vector:
            columns, out = self.columns, session.space.buffer("table", extent(box), self.dtype)
        else:
            columns = self.columns[across]
            out = session.space.buffer("table", extent(box)[::-1], self.dtype).T
        done, where = 0, f"{columns[0]!r} in {self.name}"
        for batch in self.table.read(rows, columns, self.step, session):
            if self.is_vector:
                values = vector_matrix(batch[0], self.shape[1], where, rows.start + done)[:, across]
            else:
                values = _column_matrix(batch)
            out[done : (done := done + len(batch))] = values
        session.tally.values += done * (self.shape[1] if self.is_vector else len(columns))
        if session.tally.checksums:
            place = (self.token, rows.start, rows.stop, across.start, across.stop)
            session.tally.checksums.note(place, out.ravel("K").view(np.uint8))
        return out

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        columns = self.columns if self.is_vector else self.columns[: size[1]]
        row_bytes = self.row_bytes if self.is_vector else len(columns) * self.dtype.itemsize
        # A batch, with Parquet's two levels for each value, in buffers that grow by doubling.
        batch = 8 * min(self.step, self.shape[0]) * row_bytes
        reader = self.table.reader_bytes(columns, row_bytes)
        return super().read_bytes(size, threads) + batch + reader

    def fingerprint(self) -> Iterator[object]:
        yield from super().fingerprint()
        yield self.columns


def _plain(values: pa.Array) -> np.ndarray:
    """As NumPy: a gap is False in a mask, and else NaN, NaT or None."""
    kind = values.type
    if pa.types.is_boolean(kind):
        values = values.fill_null(False)
    elif pa.types.is_decimal(kind):
        values = values.cast(pa.float64())
    elif pa.types.is_integer(kind) and values.null_count:
        ends = (abs(end or 0) for end in pc.min_max(values).as_py().values())
        if max(ends) > 2**53:  # ids that floats would round
            return np.array(values.to_pylist(), object)
    return values.to_numpy(zero_copy_only=False)


class TableColumn(_TableArray):
    """An id or a side column. Integers with gaps are read as floats, whatever `dtype` says."""

    def __init__(self, table: Table, column: str) -> None:
        super().__init__(table, f"{column!r} in {table.name}")
        self.column, self.shape, self.grid = column, (table.groups[-1],), (table.groups,)
        kind = table.schema.field(column).type
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        # Few of Arrow's functions take views.
        views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
        self.type = views.get(kind, kind)
        self.dtype = _plain(pa.nulls(0, self.type)).dtype

    def _typed(self, values: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(values.type):
            return values.dictionary.cast(self.type).take(values.indices)
        return values.cast(self.type)

    def take(self, rows: np.ndarray, session: Session) -> pa.Array:
        """Some rising rows, in the table's own type. Those between them are never held."""
        pieces, start = [pa.nulls(0, self.type)], int(rows[0]) if len(rows) else 0
        span = slice(start, int(rows[-1]) + 1 if len(rows) else 0)
        for batch in self.table.read(span, (self.column,), COLUMN_BATCH_ROWS, session):
            first, last = rows.searchsorted([start, start + len(batch)])
            pieces.append(self._typed(batch[0]).take(rows[first:last] - start))
            start += len(batch)
        return pa.concat_arrays(pieces)

    def read(self, box: Box, session: Session) -> np.ndarray:
        return _plain(self.take(np.arange(box[0].start, box[0].stop), session))

    def read_all(self) -> np.ndarray:
        self.verify()
        return super().read_all()

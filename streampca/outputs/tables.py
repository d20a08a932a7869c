"""Results as a table, Parquet or CSV, beside the ids of their samples."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..formats.tables.columns import vector_name
from ..storage.tables.arrays import storage_of
from .ids import Ids
from .sinks import Array, Sink, Target

ROW_GROUP_BYTES = 2**22
FORMULA = r"^(?:[\t\r]|\s*[-+=@])"
PLAIN_NUMBER = r"^[-+]?\d+(?:\.\d+)?$"


def _column_names(target: Target) -> list[str]:
    width = math.prod(target.shape[1:])
    if target.name == "scores":
        return [f"PC{at + 1}" for at in range(width)]
    names = target.description.columns.names if target.name == "data" else None
    if names is not None and len(set(names)) == len(names) == width:
        return list(names)
    return [target.name] if width == 1 else [f"{target.name}{at + 1}" for at in range(width)]


@dataclass(eq=False)
class TableSink(Sink):
    """Takes rows in order, and emits them with their ids once it has `least_bytes` of them."""

    ids: Ids
    dtype: np.dtype
    names: list[str]
    as_vectors: bool
    least_bytes: int
    emit: Callable[[pa.Table], None] = field(init=False)
    held: list[pa.RecordBatch] = field(default_factory=list)

    def batch(self, position: int, values: Array) -> pa.RecordBatch:
        if self.as_vectors:
            flat = pa.array(values.astype(self.dtype).ravel())
            columns = [pa.FixedSizeListArray.from_arrays(flat, values.shape[1])]
        else:
            columns = list(map(pa.array, values.T.astype(self.dtype, "C")))
        names = []
        for name in self.ids.types:
            while name in self.names or name in names:
                name += "_"
            names.append(name)
        ids = self.ids.at(slice(position, position + len(values)))
        return pa.record_batch([*ids, *columns], [*names, *self.names])

    def write(self, position: int, values: Array) -> None:
        self.held.append(self.batch(position, values.reshape(len(values), -1)))
        if sum(batch.nbytes for batch in self.held) >= self.least_bytes:
            self.flush()

    def flush(self) -> None:
        if self.held:
            self.emit(pa.Table.from_batches(self.held))
        self.held = []
        pa.default_memory_pool().release_unused()


@contextmanager
def _sink(
    target: Target, vector: str | None, least_bytes: int
) -> Iterator[tuple[TableSink, pa.Table]]:
    """A sink, and what it will emit but without rows."""
    names = [vector] if vector else _column_names(target)
    with closing(Ids(target.samples, target.rows)) as ids:
        sink = TableSink(ids, target.dtype, names, bool(vector), least_bytes)
        yield sink, pa.table(sink.batch(0, np.empty((0, math.prod(target.shape[1:])))))


@contextmanager
def parquet(target: Target) -> Iterator[Sink]:
    vector = vector_name(target.features) if target.name in ("scores", "data") else None
    with _sink(target, vector, ROW_GROUP_BYTES) as (sink, empty), open(target.draft, "wb") as file:
        ids = empty.column_names[: len(sink.ids.types)]  # floats gain nothing from a dictionary
        with pyarrow.parquet.ParquetWriter(
            file, empty.schema, use_dictionary=ids, write_page_checksum=True
        ) as writer:
            sink.emit = writer.write_table
            yield sink
            sink.flush()


def _inert(values: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    kind = storage_of(values).type
    if kind.num_fields or kind != values.type or "binary" in str(kind):
        cells = (x.hex() if isinstance(x, bytes) else x and str(x) for x in values.to_pylist())
        values = pa.array([cell or None for cell in cells], pa.string())
    elif kind not in (pa.string(), pa.large_string()):
        return values
    values = values.cast(pa.string())
    runs = pc.and_not(*(pc.match_substring_regex(values, p) for p in (FORMULA, PLAIN_NUMBER)))
    return pc.if_else(runs, pc.binary_join_element_wise("'", values, ""), values)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    names = _inert(pa.array(table.column_names)).to_pylist()
    return pa.table([_inert(column.combine_chunks()) for column in table.columns], names)


@contextmanager
def csv(target: Target) -> Iterator[Sink]:
    with (
        _sink(target, None, 0) as (sink, empty),
        open(target.draft, "wb") as file,
        pyarrow.csv.CSVWriter(file, _for_spreadsheets(empty).schema) as writer,
    ):
        sink.emit = lambda table: writer.write_table(_for_spreadsheets(table))
        yield sink

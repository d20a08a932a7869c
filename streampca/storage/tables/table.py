"""A table: named columns that are read forwards, from the start of a group of rows."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import pyarrow as pa

from ...errors import ReadError, StreamPCAError
from ..arrays import Boundaries, Session
from ..locations import Location, Stamp

Batches = Generator[pa.RecordBatch]


@contextmanager
def decoding(name: str) -> Iterator[None]:
    try:
        yield
    except StreamPCAError, MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ReadError(f"{name} is truncated or damaged: {error}") from None


class Table(ABC):
    """A small picklable description. `groups` are the rows at which reading can begin."""

    name: str
    schema: pa.Schema
    groups: Boundaries
    origin: tuple[Location, Stamp] | None = None
    portable = True
    # Columns that are not stored: one value for all rows, or a range.
    implied: Mapping[str, pa.Scalar | range] = {}
    # Columns that are stored as another type than `schema` gives them.
    converters: Mapping[str, Callable[[pa.Array], pa.Array]] = {}

    @abstractmethod
    def batches(self, group: int, columns: Sequence[str], rows: int) -> Batches:
        """Stored columns from a group to the end, about `rows` at a time if there is a choice."""

    def reader_bytes(self, columns: Sequence[str], row_bytes: int) -> int:
        """The memory that `batches` takes, besides a batch of the size that is asked for."""
        return 0

    def imply(self, name: str, value: pa.Scalar | range) -> None:
        if name not in self.schema.names:
            kind = pa.int64() if isinstance(value, range) else value.type
            self.schema = self.schema.append(pa.field(name, kind))
            self.implied = {**self.implied, name: value}

    def read(self, rows: slice, columns: tuple[str, ...], step: int, session: Session) -> Batches:
        """A range of rows in pieces. A session carries on from where it last read these columns."""
        cursor = session.keep(
            (id(self), columns),
            lambda: session.enter_context(closing(_Cursor(self, columns, step))),
        )
        return cursor.read(rows.start, rows.stop)

    def scan(self, columns: Sequence[str], step: int) -> Batches:
        with Session() as session:
            yield from self.read(slice(0, self.groups[-1]), tuple(columns), step, session)


class _Cursor:
    def __init__(self, table: Table, columns: tuple[str, ...], step: int) -> None:
        self.table, self.columns, self.step = table, columns, step
        self.batches: Batches | None = None
        self.held: pa.RecordBatch = None
        self.start = self.stop = 0  # of the held batch

    def read(self, start: int, stop: int) -> Batches:
        table = self.table
        if self.columns[0] in table.implied:  # which are read alone
            value = table.implied[self.columns[0]]
            is_range = isinstance(value, range)
            values = pa.array(value[start:stop]) if is_range else pa.repeat(value, stop - start)
            yield pa.record_batch([values], self.columns)
            return
        while start < stop:
            self._reach(start)
            piece = self.held.slice(start - self.start, min(stop - start, self.step))
            start += len(piece)
            if table.converters:
                pairs = zip(self.columns, piece.columns, strict=True)
                values = [table.converters.get(name, lambda x: x)(each) for name, each in pairs]
                piece = pa.record_batch(values, self.columns)
            yield piece
        if stop == table.groups[-1]:
            self.close()

    def _reach(self, row: int) -> None:
        table = self.table
        group = bisect_right(table.groups, row) - 1
        if self.batches is None or row < self.start or table.groups[group] > self.stop:
            self.close()
            self.batches = table.batches(group, self.columns, self.step)
            self.start = self.stop = table.groups[group]
        with decoding(table.name):
            while self.stop <= row:
                self.held = None  # so that two are never held
                self.held = next(self.batches, None)
                if self.held is None:
                    raise OSError(f"it ends before row {row}")
                self.start, self.stop = self.stop, self.stop + len(self.held)

    def close(self) -> None:
        if self.batches is not None:
            self.batches.close()
        self.batches = self.held = None


class MemoryTable(Table):
    portable = False

    def __init__(self, values: pa.Table, name: str) -> None:
        self.values, self.name, self.schema = values, name, values.schema
        self.groups = range(len(values) + 1)

    def batches(self, group: int, columns: Sequence[str], rows: int) -> Batches:
        yield from self.values.select(columns).slice(group).to_reader(rows)

"""Parquet and Arrow IPC files."""

import io
import itertools
import os
from collections.abc import Sequence
from operator import methodcaller

import pyarrow as pa

from ..arrays import largest_step
from ..locations import LocalLocation, Location
from .table import Batches, Table, decoding

PAGE_BYTES = 2**20 + 2**17
# These keep pages and dictionaries to a megabyte. Others may write a row group as one page.
SMALL_PAGE_WRITERS = ("parquet-cpp", "parquet-mr", "parquet-rs", "Polars")
# A page is held as it was read and decompressed, beside the dictionary in both forms.
PAGES_HELD = 4
LOCAL_BUFFER_BYTES = 2**14
REMOTE_BUFFER_BYTES = 2**23  # for all the columns together


class RangeFile(io.RawIOBase):
    """A location as a file that fetches just what is asked for."""

    def __init__(self, location: Location, size: int | None) -> None:
        if size is None:
            raise OSError("its server does not give the file's size")
        self.location, self.size, self.position = location, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self.position)
        data = self.location.read(self.position, left if size < 0 else min(size, left))
        self.position += len(data)
        return data.tobytes()


class _FileTable(Table):
    def __init__(self, location: Location) -> None:
        self.name, self.location, self.portable = location.name, location, location.portable
        self.origin = location, (stamp := location.stamp())
        self.size = stamp[0]

    def _open(self, mapped: bool = False) -> pa.NativeFile:
        if isinstance(self.location, LocalLocation):
            return (pa.memory_map if mapped else pa.OSFile)(os.fsencode(self.location.path))
        return pa.PythonFile(RangeFile(self.location, self.size), "r")


class ParquetTable(_FileTable):
    def __init__(self, location: Location) -> None:
        import pyarrow.parquet as pq

        super().__init__(location)
        with decoding(self.name), self._open() as file:
            parquet = pq.ParquetFile(file)
            self.schema, metadata = parquet.schema_arrow, parquet.metadata
        groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        self.groups = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self.footer_bytes = metadata.serialized_size
        self.page_bytes: dict[str, int] = {}
        small = (metadata.created_by or "").startswith(SMALL_PAGE_WRITERS)
        names = set(self.schema.names)
        for group in sorted(groups, key=lambda group: group.total_byte_size)[-1:]:
            for chunk in map(group.column, range(group.num_columns)):
                name, size = chunk.path_in_schema, chunk.total_uncompressed_size
                while name and name not in names:  # a leaf of a list
                    name = name.rpartition(".")[0]
                self.page_bytes[name] = min(size, PAGE_BYTES) if small else size

    def _buffer_bytes(self, columns: int) -> int:
        return max(LOCAL_BUFFER_BYTES, REMOTE_BUFFER_BYTES * self.location.remote // columns)

    def batches(self, group: int, columns: Sequence[str], rows: int) -> Batches:
        import pyarrow.parquet as pq

        with self._open() as file:
            # Unbuffered or pre-buffered, it would hold a row group's columns whole.
            parquet = pq.ParquetFile(
                file,
                buffer_size=self._buffer_bytes(len(columns)),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            for at in range(group, len(self.groups) - 1):
                for batch in parquet.iter_batches(rows, [at], columns, use_threads=False):
                    yield batch.select(columns)

    def reader_bytes(self, columns: Sequence[str], row_bytes: int) -> int:
        pages = PAGES_HELD * sum(self.page_bytes.get(name, 0) for name in columns)
        return pages + len(columns) * self._buffer_bytes(len(columns)) + 10 * self.footer_bytes


class IpcTable(_FileTable):
    """The file format, which is Feather 2, or else the stream format, which is one group."""

    def __init__(self, location: Location, is_stream: bool = False) -> None:
        super().__init__(location)
        self.is_stream = is_stream
        # Mapped, so that counting the rows touches few values.
        with decoding(self.name), self._open(mapped=True) as file:
            self.schema = self.stored_schema = self._reader(file, []).schema
            flat = [at for at, kind in enumerate(self.schema.types) if not kind.num_fields]
            edges = [0, *itertools.accumulate(map(len, self._stored(file, 0, flat[:1])))]
        self.batch_rows = largest_step(edges)
        self.groups = [0, edges[-1]] if is_stream else edges

    def _reader(self, file: pa.NativeFile, fields: list[int]) -> pa.RecordBatchReader:
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(file, options=options)

    def _stored(self, file: pa.NativeFile, group: int, fields: list[int]) -> Batches:
        reader = self._reader(file, fields)
        if self.is_stream:
            yield from reader
        else:
            yield from map(reader.get_batch, range(group, reader.num_record_batches))

    def batches(self, group: int, columns: Sequence[str], rows: int) -> Batches:
        fields = sorted(map(self.stored_schema.get_field_index, columns))
        with self._open() as file:
            yield from map(methodcaller("select", columns), self._stored(file, group, fields))

    def reader_bytes(self, columns: Sequence[str], row_bytes: int) -> int:
        """A record batch is read whole, and may be compressed."""
        share = (self.size or 0) * self.batch_rows // max(1, self.groups[-1])
        return 2 * self.batch_rows * row_bytes + share

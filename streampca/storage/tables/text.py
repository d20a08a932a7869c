"""CSV and TSV. DuckDB parses a file once, into a temporary Arrow file that the passes read."""

import bz2
import glob
import lzma
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from ...errors import DataError, ReadError, WriteError
from ..locations import LocalLocation, Location
from .files import IpcTable, RangeFile

GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "<NA>"]
BATCH_BYTES = 2**21
BUFFER_BYTES = 2**22  # by default each thread holds several of 32 MB
MOST_THREADS = 4  # each holds buffers, and the memory ceiling is not known while opening
# DuckDB has gzip and zstd.
_OTHER_COMPRESSIONS: dict[str, Any] = {".bz2": bz2.open, ".xz": lzma.open}


class TextReader:
    """DuckDB's reader on one local file."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, path: str) -> None:
        self.connection, self.path = connection, glob.escape(path)

    def __call__(self, **options: Any) -> duckdb.DuckDBPyRelation:
        """Columns are numbers or text, since it would round a fraction among integers."""
        return self.connection.read_csv(
            self.path,
            auto_type_candidates=["DOUBLE", "VARCHAR"],
            # What it would guess for these can swallow rows without a word.
            quotechar='"',
            comment="",
            hive_partitioning=False,
            sample_size=2048,
            buffer_size=BUFFER_BYTES,
            **{"na_values": GAPS, **options},
        )

    @staticmethod
    def batches(relation: duckdb.DuckDBPyRelation) -> pa.RecordBatchReader:
        return relation.to_arrow_reader(max(64, BATCH_BYTES // (8 * len(relation.columns))))


def _failure(name: str, error: Exception) -> Exception:
    cause = str(error).partition("Possible")[0].partition("The search space")[0]
    cause = " ".join(cause.split())[:400]
    if "Invalid unicode" in str(error):
        return DataError(f"{name} is not UTF-8 text; save it again as CSV in UTF-8")
    return DataError(
        f"{name} cannot be read as a table. Give every row the same number of fields, close "
        f"every quote, and use one kind of line ending. DuckDB says: {cause}"
    )


@contextmanager
def reading(location: Location) -> Iterator[TextReader]:
    with ExitStack() as stack:
        suffix = os.path.splitext(location.name)[1]
        decompress = _OTHER_COMPRESSIONS.get(suffix.lower())
        path = location.name
        if decompress or not isinstance(location, LocalLocation):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="streampca-"))
            path = os.path.join(folder, "table.csv" if decompress else f"table{suffix}")
            try:
                file: Any = RangeFile(location, location.stamp()[0])
                with open(path, "wb") as copy:
                    shutil.copyfileobj(decompress(file) if decompress else file, copy, 2**23)
            except (EOFError, OSError, lzma.LZMAError) as error:
                raise ReadError(f"{location.name} could not be unpacked: {error}") from None
        threads = min(MOST_THREADS, pa.cpu_count())
        settings = {"threads": threads, "autoinstall_known_extensions": False}
        connection = stack.enter_context(duckdb.connect(config=settings))
        connection.execute("SET enable_progress_bar = false")
        try:
            yield TextReader(connection, path)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if isinstance(error, WriteError):
                raise
            raise _failure(location.name, error) from None


class ParsedTable(IpcTable):
    """Batches that were parsed from a file. They are kept on disk for as long as this object."""

    def __init__(
        self, location: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
    ) -> None:
        origin = location, location.stamp()
        handle, path = tempfile.mkstemp(prefix="streampca-", suffix=".arrow")
        os.close(handle)
        weakref.finalize(self, os.remove, path)
        with pa.OSFile(path, "w") as file, pa.ipc.new_file(file, schema) as writer:
            for batch in batches:
                try:
                    writer.write_batch(batch)
                except OSError as error:
                    raise WriteError(
                        f"the parsed copy of {location.name} cannot be written: {error}. Set "
                        "TMPDIR to a folder with more room"
                    ) from None
        super().__init__(LocalLocation(path))
        self.name, self.origin, self.portable = location.name, origin, False

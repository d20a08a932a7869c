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
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from ...errors import DataError, ReadError, WriteError
from ..locations import LocalLocation, Location
from .files import IpcTable, RangeFile

BATCH_BYTES = 2**21
BUFFER_BYTES = 2**22  # by default each thread holds several of 32 MB
HEAD_LINES = 200
MOST_THREADS = 4  # each holds buffers, and the memory ceiling is not known while opening
# DuckDB has gzip and zstd.
_OTHER_COMPRESSIONS: dict[str, Any] = {".bz2": bz2.open, ".xz": lzma.open}


OPTIONS = {
    # Its guess makes a sample of names that are numbers, or that stand above decimal commas.
    "header": True,
    # What it would guess for these can swallow rows without a word.
    "quote": '"',
    "escape": '"',
    "comment": "",
    "nullstr": ["", "NA"],  # each costs time in every field, so rarer ones are left as text
    "buffer_size": BUFFER_BYTES,
}
# Numbers or text, since it would round a late fraction among integers.
SNIFFING = {"auto_type_candidates": ["DOUBLE", "VARCHAR"], "sample_size": 2048}
READING = {"auto_detect": False, "hive_partitioning": False}
WHOLE_LINES = {"columns": {"line": "VARCHAR"}, "delim": "\x1e\x1f", "quote": "", "header": False}


class Layout(NamedTuple):
    """What DuckDB's sniffer found, under the names of its reader's options."""

    delim: str
    skip: int
    columns: dict[str, str]


class TextFile:
    """DuckDB's reader on one local file. `head` is its first lines, as they stand."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, path: str, name: str) -> None:
        self.connection, self.path, self.name = connection, glob.escape(path), name
        lines = self._call("read_csv", strict_mode=False, **READING, **WHOLE_LINES)
        self.head = [line or "" for (line,) in lines.limit(HEAD_LINES).fetchall()]

    def _call(self, function: str, **given: object) -> duckdb.DuckDBPyRelation:
        options = OPTIONS | given
        # As variables, since the result of a query with parameters is held whole.
        for key, value in {"path": self.path, **options}.items():
            self.connection.execute(f'SET VARIABLE "{key}" = ?', [value])
        arguments = ", ".join(f"\"{key}\" = getvariable('{key}')" for key in options)
        return self.connection.sql(f"FROM {function}(getvariable('path'), {arguments})")

    def sniff(self, **known: object) -> Layout:
        found = self._call("sniff_csv", **SNIFFING, **known)
        ((delim, skip, columns),) = found.select("Delimiter, SkipRows, Columns").fetchall()
        return Layout(delim, skip, {each["name"]: each["type"] for each in columns})

    def batches(self, layout: Layout, keeps_na: bool) -> pa.RecordBatchReader:
        options = READING | layout._asdict() | ({"nullstr": ""} if keeps_na else {})
        rows = self._call("read_csv", **options)
        return rows.to_arrow_reader(max(64, BATCH_BYTES // (8 * len(layout.columns))))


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
def reading(location: Location) -> Iterator[TextFile]:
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
            yield TextFile(connection, path, location.name)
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

"""The formats of tables, recognised before pyarrow or DuckDB is imported."""

import re
from urllib.parse import unquote

from ...storage.locations import Location
from ...storage.tables import needing_tables
from ..foreign import is_a
from ..item import Item
from ..variable import Variable
from . import frames

TEXT_FILE = re.compile(r"\.(csv|tsv|tab|txt)(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
IPC_STREAM = b"\xff\xff\xff\xff"


def partitions(location: Location) -> dict[str, int | str | None]:
    """What Hive's folders, named key=value, say about the rows of a file in them."""
    found: dict[str, int | str | None] = {}
    for folder in re.split(r"[/\\]", location.name)[-2::-1]:
        key, equals, text = map(unquote, folder.partition("="))
        if not (key and equals):
            break
        value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
        found = {key: None if text == "__HIVE_DEFAULT_PARTITION__" else value, **found}
    return found


class ColumnarFiles:
    def find(self, item: Item) -> Variable | None:
        head = item.head or b""
        is_stream = head.startswith(IPC_STREAM) and item.name.endswith((".arrow", ".arrows"))
        is_parquet = head.startswith(b"PAR1") and not head[:8].decode("latin-1").isprintable()
        if not (is_stream or is_parquet or head.startswith(b"ARROW1\0\0")):
            return None
        with needing_tables(f"reading {item.name}"):
            import pyarrow as pa

            from ...storage.tables.files import IpcTable, ParquetTable
            from .arrow import describe
        table = ParquetTable(item.data) if is_parquet else IpcTable(item.data, is_stream)
        for key, value in partitions(item.data).items():
            table.imply(key, pa.scalar(value))
        return describe(table, item)


class TextFiles:
    def find(self, item: Item) -> Variable | None:
        if not (item.head and TEXT_FILE.search(item.name)):
            return None
        with needing_tables(f"reading {item.name}"):
            from .text import describe_text
        return describe_text(item)


class Frames:
    def find(self, item: Item) -> Variable | None:
        data = item.data
        if is_a(data, "pandas", "DataFrame"):
            return frames.pandas_frame(item)
        if is_a(data, "dask.dataframe", "DataFrame"):
            return frames.dask_frame(item)
        if is_a(data, "polars", "DataFrame") and all(map(frames.is_plain, data.dtypes)):
            return frames.polars_frame(item)
        if not (is_a(data, "polars", "DataFrame") or is_a(data, "pyarrow", "Table", "RecordBatch")):
            return None
        with needing_tables("a Polars column that is not of numbers, booleans or text"):
            import pyarrow as pa

            from ...storage.tables.table import MemoryTable
            from .arrow import describe
        return describe(MemoryTable(pa.table(data), item.name), item)

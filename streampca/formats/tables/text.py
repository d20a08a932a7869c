"""What a CSV or TSV file means, once DuckDB has parted it into rows and fields."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ...storage.tables.table import Table
from ...storage.tables.text import ParsedTable, TextReader, reading
from ..item import Item
from ..variable import Variable
from .arrow import describe
from .columns import NoRowsError, named_ids
from .headers import UNNAMED_INDEX, Header, find_header, is_unnamed
from .spelling import TOTALS, Survey, converters


def _is_filled(column: pa.Array) -> pa.Array:
    if column.type != pa.string():
        return column.is_valid()
    # Backticks are the fence of a table that was copied from Markdown.
    return pc.not_equal(pc.utf8_trim(column, " \t`"), "").fill_null(False)


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(_is_filled(column).false_count for column in batch.columns):
        return batch
    return batch.filter(reduce(pc.or_, map(_is_filled, batch.columns)))


def _parse(
    read: TextReader, header: Header, item: Item, texts: Collection[str]
) -> tuple[ParsedTable, list[Survey]]:
    """With these columns as text, and the others as DuckDB takes them."""
    pairs = zip(header.read_as, header.names, strict=True)
    options = dict(header.options)
    if types := {own: "VARCHAR" for own, name in pairs if name in texts}:
        options["dtype"] = types
    if named_ids(header.names, item.roles):  # of which NA may be one; the surveys know the gaps
        options["na_values"] = [""]
    reader = read.batches(read(**options))
    schema = pa.schema(zip(header.names, reader.schema.types, strict=True))
    surveys = {at: Survey(each.name) for at, each in enumerate(schema) if each.type == pa.string()}

    def batches() -> Iterator[pa.RecordBatch]:
        skip, has_labels = header.skip, UNNAMED_INDEX in header.names
        for whole in reader:
            batch = whole.slice(min(skip, len(whole))).rename_columns(header.names)
            skip = max(0, skip - len(whole))
            for at, survey in surveys.items():
                survey.add(batch[at])
            # Among numbers alone, an empty row cannot be told from a sample that is missing.
            has_labels = has_labels or not all(each.is_numeric for each in surveys.values())
            yield _without_empty_rows(batch) if has_labels else batch

    return ParsedTable(item.data, schema, batches()), list(surveys.values())


def _parsed(
    read: TextReader, header: Header, item: Item, named: Collection[str]
) -> tuple[ParsedTable, list[Survey]]:
    """As text throughout, if some numbers are spelled in a way that DuckDB does not read.

    Beside decimal commas, what it takes for 3.75 may be 3.750 for 3750.
    """
    try:
        table, surveys = _parse(read, header, item, named)
        has_commas = any(each.marks and "," in each.marked for each in surveys)
        if not has_commas or len(surveys) == len(header.names):
            return table, surveys
    except (duckdb.ConversionException, OSError) as error:
        if "Conversion Error" not in str(error):
            raise
    return _parse(read, header, item, header.names)


def _check_rows(table: Table, header: Header, labels: Sequence[Survey]) -> None:
    if not (rows := table.groups[-1]):
        raise NoRowsError(f"{table.name} has no rows below its header")
    if len(header.names) == 1 and labels and not labels[0].is_numeric:
        raise DataError(
            f"{table.name} is one column of text, {header.names[0][:60]!r}. Part its fields by "
            "commas, semicolons or tabs; or for spaces, pass numpy.loadtxt(path) or "
            "pandas.read_csv(path, sep=r'\\s+')"
        )
    if stray := next((each.last for each in labels if each.name == header.overflow), None):
        raise DataError(
            f"a row of {table.name} has more fields than its header, and ends in {stray!r}; put "
            "quotes around any field that holds the separator"
        )
    for each in labels:
        if rows > 2 and each.totals == 1 and each.last.strip().lower() in TOTALS:
            raise DataError(
                f"the last row of {table.name} is called {each.last!r}, so it seems to add up the "
                "others. Delete it, or rename it if it is a sample"
            )


def describe_text(item: Item) -> Variable:
    with reading(item.data) as read:
        header = find_header(read)
        ids = {UNNAMED_INDEX, *named_ids(header.names, item.roles)}
        # Named columns are read as text, so that a long integer or a leading zero is kept.
        table, surveys = _parsed(read, header, item, {*ids, *item.roles.sides, header.overflow})
    _check_rows(table, header, surveys)
    table.converters = converters(surveys, ids, item.roles.sides, item.name)
    nothing = pa.array([], pa.string())
    types = {name: convert(nothing).type for name, convert in table.converters.items()}
    # A separator at the end of each line makes a column without a name or a value.
    blank = {each.name for each in surveys if not each.cells and is_unnamed(each.name)}
    fields = (each for each in table.schema if each.name not in blank)
    table.schema = pa.schema((each.name, types.get(each.name, each.type)) for each in fields)
    labels = [each.name for each in surveys if types.get(each.name) in (None, pa.string())]
    return describe(table, item, [UNNAMED_INDEX], labels)

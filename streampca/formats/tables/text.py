"""What a CSV or TSV file means, once DuckDB has parted it into rows and fields."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ...storage.tables.table import Table
from ...storage.tables.text import Layout, ParsedTable, TextFile, reading
from ..item import Item
from ..variable import Variable
from .arrow import describe
from .columns import NoRowsError, named_ids
from .layout import check_top, is_unnamed, layout_of
from .spelling import TOTALS, Survey, converters

UNNAMED_INDEX = "__index_level_0__"


def _is_filled(column: pa.Array) -> pa.Array:
    if column.type != pa.string():
        return column.is_valid()
    return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    if not all(_is_filled(column).false_count for column in batch.columns):
        return batch
    return batch.filter(reduce(pc.or_, map(_is_filled, batch.columns)))


def _parse(
    file: TextFile, layout: Layout, names: list[str], item: Item, texts: Collection[str]
) -> tuple[ParsedTable, list[Survey]]:
    """With these columns as text, and the others as DuckDB takes them."""
    pairs = zip(names, layout.columns.items(), strict=True)
    columns = {own: "VARCHAR" if name in texts else kind for name, (own, kind) in pairs}
    # NA may be an id. Elsewhere the surveys know it for a gap.
    reader = file.batches(layout._replace(columns=columns), bool(named_ids(names, item.roles)))
    schema = pa.schema(zip(names, reader.schema.types, strict=True))
    surveys = {at: Survey(each.name) for at, each in enumerate(schema) if each.type == pa.string()}

    def batches() -> Iterator[pa.RecordBatch]:
        has_labels = UNNAMED_INDEX in names
        for parsed in reader:
            batch = parsed.rename_columns(names)
            for at, survey in surveys.items():
                survey.add(batch[at])
            # Among numbers alone, an empty row cannot be told from a sample that is missing.
            has_labels = has_labels or not all(each.is_numeric for each in surveys.values())
            yield _without_empty_rows(batch) if has_labels else batch

    return ParsedTable(item.data, schema, batches()), list(surveys.values())


def _parsed(
    file: TextFile, layout: Layout, names: list[str], item: Item, named: Collection[str]
) -> tuple[ParsedTable, list[Survey]]:
    """As text throughout, if some numbers are spelled in a way that DuckDB does not read.

    Beside decimal commas, what it takes for 3.75 may be 3.750 for 3750.
    """
    try:
        table, surveys = _parse(file, layout, names, item, named)
        has_commas = any(each.marks and "," in each.marked for each in surveys)
        if not has_commas or len(surveys) == len(names):
            return table, surveys
    except (duckdb.ConversionException, OSError) as error:
        if "Conversion Error" not in str(error):
            raise
    return _parse(file, layout, names, item, names)


def _check_rows(table: Table, labels: Sequence[Survey]) -> None:
    if not (rows := table.groups[-1]):
        raise NoRowsError(f"{table.name} has no rows below its header")
    for each in labels:
        if rows > 2 and each.totals == 1 and each.last.strip().lower() in TOTALS:
            raise DataError(
                f"the last row of {table.name} is called {each.last!r}, so it seems to add up the "
                "others. Delete it, or rename it if it is a sample"
            )


def describe_text(item: Item) -> Variable:
    with reading(item.data) as file:
        layout = layout_of(file)
        names = list(layout.columns)
        if is_unnamed(names[0]):
            names[0] = UNNAMED_INDEX
        ids = {UNNAMED_INDEX, *named_ids(names, item.roles)}
        # Named columns are read as text, so that a long integer or a leading zero is kept.
        table, surveys = _parsed(file, layout, names, item, {*ids, *item.roles.sides})
    texts = {each.name for each in surveys if not (each.cells and each.is_numeric)}
    # An empty corner above names or whole numbers marks a header, whatever follows it.
    has_index = any(
        each.name == UNNAMED_INDEX
        and each.cells == table.groups[-1]
        and (each.exact or not each.is_numeric)
        for each in surveys
    )
    texts.add(UNNAMED_INDEX)
    check_top(file, layout, [name for name in names if name not in texts], has_index)
    _check_rows(table, surveys)
    table.converters = converters(surveys, ids, item.roles.sides, item.name)
    nothing = pa.array([], pa.string())
    types = {name: convert(nothing).type for name, convert in table.converters.items()}
    # A separator at the end of each line makes a column without a name or a value.
    blank = {each.name for each in surveys if not each.cells and is_unnamed(each.name)}
    fields = (each for each in table.schema if each.name not in blank)
    table.schema = pa.schema((each.name, types.get(each.name, each.type)) for each in fields)
    labels = [each.name for each in surveys if types.get(each.name) in (None, pa.string())]
    return describe(table, item, [UNNAMED_INDEX], labels)

"""What a table of Arrow's types means, whether it is a file or an Arrow or Polars object."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pyarrow as pa

from ...errors import DataError
from ...storage.arrays import Box, Session
from ...storage.memory import MemoryArray
from ...storage.tables.arrays import TableColumn, TableMatrix, is_list, storage_of
from ...storage.tables.table import Table
from ..item import Item
from ..labels import Coordinate
from ..variable import Variable
from .columns import (
    DIMS,
    SAMPLED_ROWS,
    Kind,
    NoRowsError,
    along_rows,
    choose,
    table_variable,
    vector_width,
)

_NUMBERS = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal
_TEXTS = pa.string(), pa.large_string(), pa.string_view()


def kind_of(kind: pa.DataType) -> Kind:
    stored = getattr(kind, "storage_type", kind)
    if is_list(stored) and pa.types.is_floating(stored.value_type):
        return Kind.VECTORS
    if is_list(stored) and pa.types.is_integer(stored.value_type):
        return Kind.LISTS
    if any(test(kind) for test in _NUMBERS):
        return Kind.NUMBER
    return Kind.TEXT if kind in _TEXTS else Kind.OTHER if stored.num_fields else Kind.LABEL


def _pandas_index(table: Table) -> list[str]:
    """The columns that hold it. A range is only described, and is stale once rows are dropped."""
    names = []
    for each in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(each, dict):
            rows = range(each["start"], each["stop"], each["step"])
            name = "__index_level_0__" if each["name"] is None else str(each["name"])
            if len(rows) != table.groups[-1]:
                continue
            table.imply(each := name, rows)
        names.append(each)
    return names


class _HeldMatrix(MemoryArray):
    def _slice(self, box: Box) -> np.ndarray:
        with Session() as session:
            return self.values.read(box, session)


def describe(
    table: Table, item: Item, index: Sequence[str] = (), labels: Sequence[str] = ()
) -> Variable:
    """`index` and `labels` are columns that the format knows to be no features."""
    index, roles = [*index, *_pandas_index(table)], item.roles
    names, types = table.schema.names, table.schema.types
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{item.name} has several columns named {repeated[0]!r}; rename them")
    known = dict.fromkeys([*labels, *table.implied], Kind.LABEL) | dict.fromkeys(index, Kind.INDEX)
    if roles.first and roles.first.names is not None:  # one shard's column may be all null
        untyped = {name for name, kind in zip(names, types, strict=True) if kind == pa.null()}
        known |= dict.fromkeys(untyped.intersection(roles.first.names), Kind.NUMBER)
    kinds = [known.get(name) or kind_of(kind) for name, kind in zip(names, types, strict=True)]

    @cache
    def head(at: int) -> pa.Array | list[str]:
        present = (storage_of(batch[0]) for batch in table.scan([names[at]], SAMPLED_ROWS))
        values: pa.Array = next((each for each in present if each.null_count < len(each)), [])
        return [
            each.as_py() if kinds[at] is Kind.TEXT else each for each in values if each.is_valid
        ]

    if not table.groups[-1] and table.origin:
        raise NoRowsError(f"{item.name} has no rows")
    choice = choose(names, kinds, head, item.dataset, roles, item.name)
    chosen = [names[at] for at in choice.features]
    features: str | list[Coordinate] = [Coordinate(DIMS[1], DIMS[1:], np.array(chosen, object))]
    width = None
    if choice.is_vector:
        features, (at,) = chosen[0], choice.features
        width = getattr(types[at], "list_size", 0)
        width = width or vector_width(head(at), features, roles, item.name)
    matrix = TableMatrix(table, chosen, width)
    columns = {
        at: along_rows(names[at], TableColumn(table, names[at]), types[at])
        for at in choice.ids + choice.sides
    }
    levels = [columns[at] for at in choice.ids if kinds[at] is Kind.INDEX]
    for at, level in enumerate(levels):
        if level.name.startswith("__index_level_"):  # as pandas stores a level without a name
            levels[at] = replace(level, name=f"index_level_{at}" if len(levels) > 1 else DIMS[0])
    return table_variable(
        matrix if table.origin else _HeldMatrix(matrix, item.name),
        features,
        levels,
        [columns[at] for at in choice.ids if kinds[at] is not Kind.INDEX],
        [columns[at] for at in choice.sides],
        roles,
    )

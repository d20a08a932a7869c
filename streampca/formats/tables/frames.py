"""pandas, Dask and plain Polars frames. Only a column of vectors needs pyarrow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import methodcaller
from typing import Any

import numpy as np

from ...errors import UnsupportedDataError
from ...options import Data
from ...storage.arrays import Box
from ...storage.memory import MemoryArray, with_room_for_gaps
from ...storage.tables import needing_tables
from ..foreign_labels import index_coordinates, labelled
from ..item import Item
from ..labels import Coordinate
from ..variable import Variable
from .columns import DIMS, SAMPLED_ROWS, Kind, along_rows, choose, table_variable, vector_width

Convert = Callable[[Data, int], np.ndarray]  # some rows of a frame, and the number of the first


def _numbers(dtype: np.dtype, rows: Data, first: int) -> np.ndarray:
    plain = all(isinstance(each, np.dtype) for each in set(rows.dtypes))
    return rows.to_numpy(dtype) if plain else rows.to_numpy(dtype, na_value=np.nan)


def _vectors(dtype: np.dtype, width: int, where: str, rows: Data, first: int) -> np.ndarray:
    with needing_tables("a column of vectors"):
        import pyarrow as pa

        from ...storage.tables.arrays import vector_matrix
    column, kind = rows.iloc[:, 0], pa.large_list(pa.from_numpy_dtype(dtype))
    try:
        vectors = pa.array(column.astype(object), kind, from_pandas=True)
    except pa.ArrowException as error:
        raise UnsupportedDataError(f"{where} holds other things than vectors: {error}") from None
    return vector_matrix(vectors, width, where, first).astype(dtype, copy=False)


class _PandasFrame(MemoryArray):
    def __init__(self, frame: Data, name: str, dtype: np.dtype, width: int, convert: Convert):
        super().__init__(frame, name, dtype)
        self.shape, self.convert = (len(frame), width), convert

    def _slice(self, box: Box) -> np.ndarray:
        if self.values.shape == self.shape:
            return self.convert(self.values.iloc[box], box[0].start)
        return self.convert(self.values.iloc[box[0]], box[0].start)[:, box[1]]


def _plain_column(column: Data, is_side: bool) -> Data:
    """With zoned times in UTC, and a gap as False in a mask. An id is never rounded to a float."""
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        return column
    if getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None):
        return column.dt.tz_convert(None)
    if dtype.kind in "iu" and not is_side:
        return column.astype(object)
    return column.fillna(False).astype(bool) if dtype.kind == "b" else column


def _plain_dtype(dtype: Any) -> Any:
    """A nullable column needs room for NaN."""
    if isinstance(dtype, np.dtype):
        return dtype
    return getattr(dtype, "numpy_dtype", float) if dtype.kind == "f" else float


def _kind(dtype: Any, head: Callable[[], Sequence[Data]]) -> Kind:
    if dtype.kind in "biuf":
        return Kind.NUMBER
    if dtype.kind not in "OU" or dtype == "category":
        return Kind.LABEL
    first = next(iter(head()), "")
    if not isinstance(first, list | tuple | np.ndarray):
        return Kind.OTHER if isinstance(first, dict | set) else Kind.TEXT
    numbers = (x for each in head()[:3] if np.iterable(each) for x in each if x is not None)
    found = {np.dtype(each).kind for each in set(map(type, numbers))}
    if not found or not found <= set("iuf"):
        return Kind.OTHER
    return Kind.VECTORS if "f" in found else Kind.LISTS


def _frame(
    item: Item,
    sample: Callable[[], Data],
    index: list[Coordinate],
    array: Callable[[Data, str, np.dtype, int, Convert], Data],
) -> Variable:
    frame, name, roles = item.data, item.name, item.roles
    names, dtypes = frame.columns.tolist(), frame.dtypes.tolist()

    @cache
    def head(at: int) -> list[Data]:
        return sample().iloc[:, at].dropna().iloc[:SAMPLED_ROWS].tolist()

    kinds = [Kind.NUMBER] * len(names)
    for at in (at for at, dtype in enumerate(dtypes) if dtype.kind not in "biuf"):
        if dtypes[at].kind == "c":
            raise UnsupportedDataError(f"the column {names[at]!r} of {name} has complex numbers")
        kinds[at] = _kind(dtypes[at], partial(head, at))
    choice = choose(names, kinds, head, item.dataset, roles, name)
    whole = choice.features == list(range(len(names)))
    chosen = frame if whole else frame.iloc[:, choice.features]
    features: str | list[Coordinate]
    if choice.is_vector:
        (at,) = choice.features
        features, width = str(names[at]), vector_width(head(at), names[at], roles, name)
        stored = getattr(getattr(dtypes[at], "pyarrow_dtype", None), "value_type", None)
        narrow = {"float": "f4", "halffloat": "f2"}.get(str(stored))
        dtype = np.dtype(narrow or getattr(head(at)[0], "dtype", "f8"))
        dtype = with_room_for_gaps(dtype) if dtype.kind != "O" else np.dtype(float)
        convert = partial(_vectors, dtype, width, f"{features!r} in {name}")
    else:
        features, width = index_coordinates(chosen.columns, DIMS[1]), len(choice.features)
        dtype = np.result_type(bool, *map(_plain_dtype, {dtypes[at] for at in choice.features}))
        # Dask's dtypes may be a guess from the first rows, and integers then hide gaps.
        dtype = dtype if array is _PandasFrame else with_room_for_gaps(dtype)
        convert = partial(_numbers, dtype)
    if len(index) == 1 and isinstance(frame.index.name, str):
        index = [replace(index[0], name=frame.index.name)]

    def column(at: int) -> Coordinate:
        values = frame.iloc[:, [at]][names[at]] if array is _dask_array else frame.iloc[:, at]
        plain = _plain_column(values, str(names[at]) in roles.sides)
        return along_rows(names[at], plain, values.dtype)

    ids, sides = list(map(column, choice.ids)), list(map(column, choice.sides))
    values = array(chosen, name, dtype, width, convert)
    return table_variable(values, features, index, ids, sides, roles)


def pandas_frame(item: Item) -> Variable:
    index = index_coordinates(item.data.index, DIMS[0])
    return _frame(item, lambda: item.data, index, _PandasFrame)


def is_plain(polars_dtype: Any) -> bool:
    return str(polars_dtype).startswith(("Float", "Int", "UInt", "Boolean", "String"))


class _PolarsFrame(MemoryArray):
    def _slice(self, box: Box) -> np.ndarray:
        return np.asarray(self.values[box].to_numpy(), self.dtype)


def polars_frame(item: Item) -> Variable:
    """One whose columns are all plain. Arrow's types describe the others."""
    frame, roles, names = item.data, item.roles, item.data.columns
    kinds = [Kind.TEXT if each.to_python() is str else Kind.NUMBER for each in frame.dtypes]

    def head(at: int) -> list[Data]:
        return frame[:, at].drop_nulls().head(SAMPLED_ROWS).to_list()

    def column(at: int) -> Coordinate:
        values, kind = frame[:, at], frame.dtypes[at].to_python()
        if kind is int and values.has_nulls() and at in choice.ids:  # which floats would round
            return along_rows(names[at], np.array(values.to_list(), object))
        return along_rows(
            names[at], (values.fill_null(False) if kind is bool else values).to_numpy()
        )

    choice = choose(names, kinds, head, item.dataset, roles, item.name)
    chosen = frame[:, choice.features]
    dtype = "f4" if set(map(str, chosen.dtypes)) == {"Float32"} else "f8"
    features = [Coordinate(DIMS[1], DIMS[1:], np.array(chosen.columns, object))]
    ids, sides = list(map(column, choice.ids)), list(map(column, choice.sides))
    return table_variable(_PolarsFrame(chosen, item.name, dtype), features, [], ids, sides, roles)


def _dask_array(frame: Data, name: str, dtype: np.dtype, width: int, convert: Convert) -> Data:
    import dask.array as da
    from dask import delayed

    parts = (delayed(convert, pure=True)(part, 0) for part in frame.to_delayed())
    return da.concatenate([da.from_delayed(part, (np.nan, width), dtype) for part in parts])


def dask_frame(item: Item) -> Variable:
    """Its index and ids are computed only if they are matched or written."""
    first = item.data.partitions[0]
    sample = cache(lambda: first.map_partitions(methodcaller("head", SAMPLED_ROWS)).compute())
    return _frame(item, sample, [along_rows(DIMS[0], item.data.index)], _dask_array)


def pandas_series(data: Data, name: str) -> Variable:
    column = labelled(data)
    labels = column.labels
    return Variable(MemoryArray(column.values, name), labels.dims, None, labels.coords)


def dask_series(data: Data, name: str) -> Variable:
    return Variable(data.to_dask_array(), DIMS[:1], None, [along_rows(DIMS[0], data.index)])

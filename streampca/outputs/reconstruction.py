"""A reconstruction in the form of its input: its order of features, its axes and its class."""

import sys
from dataclasses import dataclass, replace

import numpy as np

from ..formats.foreign import is_a
from ..formats.labels import Labels
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace
from ..options import Data, ModelOptions, RunOptions
from ..sources.batches import Batches
from ..sources.features import Features
from ..sources.lazy import LazySource
from ..sources.source import Source
from . import descriptions, labelled
from .layout import Layout
from .mapping import BlockFunction, RowFunction, laid_out, map_rows

# Attributes that tell how values were stored, and would be applied to the new ones.
_OF_STORAGE = {
    "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "valid_range",
    "valid_min", "valid_max", "actual_range",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class _Rearranged:
    """A function's columns in another order. Those that it does not give are NaN."""

    function: BlockFunction
    columns: np.ndarray  # the function's, or -1

    def __call__(self, block: Block, space: Workspace) -> np.ndarray:
        values = self.function(block, space).take(self.columns, axis=1)
        values[:, self.columns < 0] = np.nan
        return values


def _in_order_of(source: Source, rows: RowFunction, features: Features) -> RowFunction:
    """Absent features are the scan's to refuse."""
    assert rows.model
    places = features.columns_in(source, rows.model.used_numbers, lenient=True)
    used = np.flatnonzero(rows.model.feature_mask)
    if places is None or (source.shape[1] == rows.width and np.array_equal(places, used)):
        return rows
    columns = np.full(source.shape[1], -1)
    columns[places[places >= 0]] = used[places >= 0]
    return replace(rows, function=_Rearranged(rows.function, columns), width=len(columns))


def like_input(
    rows: RowFunction, opened: Source | Batches, features: Features, options: ModelOptions
) -> RowFunction:
    """From a function that gives the model's features. A stream follows its first batch."""
    assert rows.model
    first = opened.head if isinstance(opened, Batches) else opened
    columns = first.features.loaded() if isinstance(opened, Batches) else first.features
    description = descriptions.data(len(rows.model.components), columns, options, as_input=True)
    return replace(_in_order_of(first, rows, features), description=description)


def _of_unknown_length(function: RowFunction, source: LazySource, run: RunOptions) -> Data:
    """Dask reshapes only arrays of a known size."""
    rows, part = map_rows(function, source, run, None), source.sample_labels[0]
    layout = Layout(function.described(), [replace(part, shape=(0, *part.shape[1:]))], range(0))
    rest = source.array.shape[1:]
    chunks, new = (rows.chunks[0], *rest), range(2, 1 + len(rest))
    meta = np.empty((0,) * len(chunks), rows.dtype)
    shaped = rows.map_blocks(np.reshape, (-1, *rest), chunks=chunks, new_axis=new, meta=meta)
    return shaped.transpose(layout.order)


def _like_data_array(
    data: Data, values: Data, layout: Layout, whole: bool, same_units: bool
) -> Data:
    """The `whole` of a DataArray keeps even the coordinates that span samples and features."""
    if whole:
        result = type(data)(values, data.coords, data.dims, attrs=dict(layout.description.attrs))
    else:
        result = labelled.data_array(values, layout)
        scalars = (key for key, each in data.coords.items() if not each.dims)
        result = result.assign_coords(
            {k: data[k].variable for k in scalars if k not in result.coords}
        )
    kept = {key: data.attrs[key] for key in data.attrs if same_units and key not in _OF_STORAGE}
    return result.rename(data.name).assign_attrs(kept)


def _like_pandas(frame: Data, values: np.ndarray, source: Source) -> Data:
    """Columns that are no features, such as ids, are kept as they are."""
    pandas, rows = sys.modules["pandas"], source.rows_in_order()
    by_rows = source.features.dims == ("column",)
    columns = source.features if by_rows else source.sample_labels[0]
    levels, numeric = [c.values for c in columns.index("column")], np.ones(frame.shape[1], bool)
    if columns.size < frame.shape[1]:
        numeric = frame.columns.isin(list(zip(*levels, strict=True)) if levels[1:] else levels[0])
    if not by_rows:
        return pandas.DataFrame(values, frame.index, frame.columns[numeric][rows], copy=False)
    index = frame.index if source.chosen is None else frame.index[rows]
    result = pandas.DataFrame(values, index, copy=False)
    for at in np.flatnonzero(~numeric).tolist():
        result.insert(at, -1 - at, frame.iloc[rows, at].array)
    result.columns = frame.columns
    return result


def _like_arrow(native: Data, values: np.ndarray, features: Labels, rows: np.ndarray) -> Data:
    import narwhals as nw

    frame, names = nw.from_native(native, eager_only=True), features.names
    assert names is not None
    columns = zip(names, np.asfortranarray(values).T, strict=True)
    new = (nw.new_series(*column, backend=frame.implementation) for column in columns)
    return frame[rows].with_columns(*new).to_native()


def in_memory(
    rows: RowFunction,
    data: Data,
    opened: Source | Batches,
    run: RunOptions,
    selected: bool,
    same_units: bool,
) -> Data:
    """In the class of `data`, which was opened with `sel` if it is `selected`."""
    if isinstance(opened, LazySource) and opened.stored_rows is None:
        return _of_unknown_length(rows, opened, run)
    values, layout = laid_out(rows, opened, run)
    if isinstance(opened, Batches):
        return values
    if is_a(data, "xarray", "DataArray"):
        whole = not selected and opened.chosen is None
        return _like_data_array(data, values, layout, whole, same_units)
    if is_a(data[0] if isinstance(data, list | tuple) else data, "xarray", "DataArray", "Dataset"):
        return labelled.data_array(values, layout)
    if not opened.features.coords:  # such as those in a column of vectors
        return values
    if is_a(data, "pandas", "DataFrame"):
        return _like_pandas(data, values, opened)
    if is_a(data, "polars", "DataFrame") or is_a(data, "pyarrow", "Table"):
        return _like_arrow(data, values, opened.features, opened.rows_in_order())
    return values

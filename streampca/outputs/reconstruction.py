"""A reconstruction in the form of its input: its order of features, its axes and its class."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..formats.foreign import is_a
from ..formats.labels import Labels
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace
from ..model.results import Model
from ..options import Data, ModelOptions, PathLike
from ..sources.batches import Batches
from ..sources.features import Features
from ..sources.lazy import LazySource
from ..sources.source import Source
from . import descriptions, labelled
from .layout import Layout
from .mapping import BlockFunction, Output, RowFunction, laid_out, map_rows, opened_for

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


def _in_order_of(
    source: Source, rows: RowFunction, model: Model, features: Features
) -> RowFunction:
    places, used = features.columns_in(source, model.used_numbers), model.feature_mask.nonzero()[0]
    if places is None or (source.shape[1] == rows.width and np.array_equal(places, used)):
        return rows
    columns = np.full(source.shape[1], -1)
    columns[places] = used
    return replace(rows, function=_Rearranged(rows.function, columns), width=len(columns))


def _of_unknown_length(rows: Data, source: LazySource, layout: Layout) -> Data:
    """Dask reshapes only arrays of a known size."""
    rest = source.array.shape[1:]
    chunks, new = (rows.chunks[0], *rest), range(2, 1 + len(rest))
    meta = np.empty((0,) * len(chunks), rows.dtype)
    shaped = rows.map_blocks(np.reshape, (-1, *rest), chunks=chunks, new_axis=new, meta=meta)
    return shaped.transpose(layout.order)


def _like_data_array(
    data: Data, values: Data, layout: Layout, whole: bool, same_units: bool
) -> Data:
    """The `whole` of a DataArray keeps even the coordinates that span samples and features."""
    if not is_a(data, "xarray", "DataArray"):
        return labelled.data_array(values, layout)
    attrs = dict(layout.description.attrs)
    attrs |= {key: data.attrs[key] for key in data.attrs if same_units and key not in _OF_STORAGE}
    if whole:
        return type(data)(values, data.coords, data.dims, data.name, attrs)
    result = labelled.data_array(values, layout).rename(data.name).assign_attrs(attrs)
    scalars = {
        k: c.variable for k, c in data.coords.items() if not c.dims and k not in result.coords
    }
    return result.assign_coords(scalars)


def _like_pandas(frame: Data, values: np.ndarray, source: Source) -> Data:
    """Columns that are no features, such as ids, are kept as they are."""
    pandas, rows = sys.modules["pandas"], source.rows_in_order()
    by_rows = source.features.dims == ("column",)
    levels = [c.values for c in (source.features if by_rows else source.sample_labels[0]).coords]
    if len(levels[0]) == frame.shape[1]:
        numeric = np.ones(frame.shape[1], bool)
    else:
        numeric = frame.columns.isin(levels[0] if len(levels) == 1 else zip(*levels, strict=True))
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
    if names is None:
        return values
    columns = zip(names, np.asfortranarray(values).T, strict=True)
    new = (nw.new_series(*column, backend=frame.implementation) for column in columns)
    return frame[rows].with_columns(*new).to_native()


def reconstruct(
    rows: RowFunction,
    model: Model,
    features: Features,
    options: ModelOptions,
    data: Data,
    out: PathLike | None,
    overwrite: bool,
    labeled: bool,
    keywords: Mapping[str, object],
) -> Data:
    """`rows` gives the model's features. A stream's result follows its first batch."""
    opened, run = opened_for(rows, data, features.labels, keywords)
    output = Output.of(out, overwrite, opened, labeled)
    first = opened.head if isinstance(opened, Batches) else opened
    columns = first.features.loaded() if isinstance(opened, Batches) else first.features
    description = descriptions.data(len(model.components), columns, options, as_input=True)
    rows = replace(_in_order_of(first, rows, model, features), description=description)
    if output:
        return map_rows(rows, opened, run, output)
    given = data[0] if isinstance(data, list | tuple) else data
    if labeled or is_a(given, "xarray", "DataArray", "Dataset"):
        whole = all(keywords.get(option) is None for option in ("samples", "sel"))
        return _like_data_array(data, *laid_out(rows, opened, run), whole, not options.preprocess)
    if isinstance(opened, LazySource) and opened.stored_rows is None:
        part = opened.sample_labels[0]
        layout = Layout(description, [replace(part, shape=(0, *part.shape[1:]))], range(0))
        return _of_unknown_length(map_rows(rows, opened, run, None), opened, layout)
    values, _ = laid_out(rows, opened, run)
    if is_a(data, "pandas", "DataFrame"):
        return _like_pandas(data, values, first)
    if is_a(data, "polars", "DataFrame") or is_a(data, "pyarrow", "Table"):
        return _like_arrow(data, values, first.features, first.rows_in_order())
    return values

"""Results with their labels: as xarray DataArrays, and in AnnData's slots."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from ..errors import DataError, needing
from ..formats.foreign_labels import index_coordinates
from ..formats.labels import Coordinate, Labels
from ..model.results import Model
from ..options import Data, ModelOptions
from ..sources.alignment import align, positions, rows_beside
from ..sources.batches import Batches
from ..sources.building import Request
from ..sources.cursor import values_of
from ..sources.features import Features
from ..sources.lazy import LazySource, counted
from ..sources.opening import open_source
from ..sources.selections import as_array
from ..sources.source import Source
from . import descriptions
from .layout import COMPONENT, Layout, unused_name
from .loadings import against_scores

if TYPE_CHECKING:
    from anndata import AnnData
    from pandas import DataFrame
    from xarray import DataArray, Variable


def _xarray() -> ModuleType:
    with needing("xarray", "labelled results are xarray DataArrays"):
        import xarray
    return xarray


@cache
def component_labels(count: int) -> Labels:
    return Labels((count,), (COMPONENT,))


def component_columns(source: Source, count: int) -> np.ndarray | None:
    """Where each component is among the columns of some scores; None if they are in order."""
    given, places = source.features.loaded(), None
    if given.coords:
        numbers = np.arange(count)
        if given.names is not None and all(re.fullmatch(r"PC\d+", name) for name in given.names):
            numbers = np.array([f"PC{number + 1}" for number in numbers], object)
        wanted = Labels((count,), (COMPONENT,), (Coordinate(COMPONENT, (COMPONENT,), numbers),))
        places = align(given, wanted, source.name, "components")
    if source.shape[1] != count:
        raise DataError(
            f"{source.name} has {source.shape[1]} columns, but the model has {count} components"
        )
    return places


def _variable(coordinate: Coordinate) -> Variable:
    """With CF times decoded, by the units of the file that they came from."""
    xarray = _xarray()
    variable = xarray.Variable(coordinate.dims, coordinate.load(), dict(coordinate.attrs))
    try:
        return xarray.coders.CFDatetimeCoder().decode(variable).load()
    except ValueError:  # units such as "months since", which have no dates
        return variable


def _array(values: Data, labels: Labels, name: str, attrs: Mapping[str, str]) -> DataArray:
    """Each MultiIndex is put together again."""
    coords = {coordinate.name: _variable(coordinate) for coordinate in labels.coords}
    array = _xarray().DataArray(values, coords, labels.dims, name, dict(attrs))
    for dim in labels.dims:
        levels = [each.name for each in labels.index(dim) if each.is_level]
        array = array.set_index({dim: levels}) if len(levels) > 1 else array
    return array


def data_array(values: Data, layout: Layout) -> DataArray:
    """`values` are in the layout's shape."""
    return _array(values, layout.labels(), layout.description.name, layout.description.attrs)


def components(
    model: Model, features: Features, options: ModelOptions, scaling: str | None = None
) -> DataArray:
    """Unused features, such as land, are NaN, so that maps show them as blank."""
    own, count = features.labels, len(model.components)
    what = descriptions.of_what(own)
    if scaling is None:
        values = np.where(model.feature_mask, model.components, np.nan)
        attrs = {"long_name": f"principal components of {what}", "units": "1"}
    else:
        values = against_scores(model, options, scaling)
        attrs = {"long_name": f"{scaling} of {what} with the standardised scores"}
        attrs |= descriptions.units(own, options) if scaling == "covariance" else {"units": "1"}
    dim = unused_name(COMPONENT, [*own.dims, *(each.name for each in own.coords)])
    numbers = replace(descriptions.numbered_components(count).coords[0], name=dim, dims=(dim,))
    labels = Labels((count, *own.shape), (dim, *own.dims), (*own.coords, numbers))
    return _array(values.reshape(labels.shape), labels, "components", attrs)


def _stored_frames(path: Data) -> dict[str, DataFrame]:
    """A local AnnData's own tables, which know more of their columns' types than labels do."""
    import anndata
    import h5py
    import zarr

    if not isinstance(path, str | os.PathLike):
        return {}
    with h5py.File(path) if h5py.is_hdf5(path) else nullcontext({}) as root:
        if any(os.path.exists(os.path.join(path, name)) for name in ("zarr.json", ".zgroup")):
            root = zarr.open_group(path, mode="r")
        return {
            dim: anndata.io.read_elem(root[dim])
            for dim in ("obs", "var")
            if dim in root and root[dim].attrs.get("encoding-type") == "dataframe"
        }


def _frame(labels: Labels, stored: DataFrame | None) -> DataFrame:
    """The names and columns along an axis: the `stored` table, if it is of this axis."""
    import pandas

    names = labels.names
    names = np.arange(labels.size).astype(str) if names is None else names
    if stored is not None and np.array_equal(stored.index, names):
        return stored
    columns = {each.name: each.load() for each in labels.columns if len(labels.dims) == 1}
    return pandas.DataFrame(columns, pandas.Index(names, dtype=object))


def anndata_without_values(path: Data, source: Source | Batches) -> AnnData:
    """A new AnnData with the `obs` and `var` of the samples and features that were opened."""
    with needing("anndata", "to_anndata needs anndata"):
        import anndata
        import pandas
    if not isinstance(source, Source):
        raise DataError("to_anndata needs an AnnData or files, and not batches")
    stored = _stored_frames(path)
    obs = pandas.concat(_frame(part, stored.get("obs")) for part in source.sample_labels)
    obs = obs if source.chosen is None else obs.iloc[source.rows_in_order()].copy()
    return anndata.AnnData(obs=obs, var=_frame(source.features, stored.get("var")))


def _scores_of_cells(scores: Data, adata: AnnData, count: int) -> np.ndarray:
    source = counted(open_source(scores, Request(expected=component_labels(count))))
    cells = Labels((adata.n_obs,), ("obs",), tuple(index_coordinates(adata.obs_names, "obs")))
    try:
        rows = as_array(rows_beside(source.row_labels(), [cells], "the scores"))
    except DataError as error:
        raise DataError(
            f"{error}. For this AnnData, subset it to the samples that were transformed"
        ) from None
    columns = component_columns(source, count)
    if isinstance(scores, np.ndarray) and not np.ma.isMA(scores):  # which is in order already
        return np.array(scores, source.dtype).reshape(len(rows), count)
    values = source.computed() if isinstance(source, LazySource) else values_of(source)
    return values[rows][:, slice(None) if columns is None else columns].astype(source.dtype)


def fill_anndata(
    adata: AnnData, scores: Data, model: Model, features: Features, options: ModelOptions
) -> None:
    """Everything is checked before anything is written. Cells and genes are matched by name."""
    count = len(model.components)
    scores = _scores_of_cells(scores, adata, count)
    used, names = np.flatnonzero(model.feature_mask), np.asarray(adata.var_names, object)
    places = used
    if features.names is not None and not np.array_equal(features.names, names):
        places = positions([names], [features.names[used]], "the AnnData", "features")
    elif adata.n_vars != features.total:
        raise DataError(
            f"the AnnData has {adata.n_vars} variables, but the model has {features.total}"
        )
    loadings = np.zeros((adata.n_vars, count))
    loadings[places] = model.components[:, used].T
    # scanpy's ingest looks here for the genes that the loadings are over.
    chosen = np.isin(np.arange(adata.n_vars), places)
    flags = (name for name in adata.var if adata.var[name].dtype == bool)
    masks = [name for name in flags if not chosen.all() and (adata.var[name] == chosen).all()]
    mask = "highly_variable" if "highly_variable" in masks else next(iter(masks), None)
    adata.obsm["X_pca"], adata.varm["PCs"] = scores, loadings
    adata.uns["pca"] = {
        "variance": model.explained_variance.copy(),
        "variance_ratio": model.explained_variance_ratio.copy(),
        "params": {"zero_center": options.center, "use_highly_variable": mask == "highly_variable"}
        | ({"mask_var": mask} if mask else {}),
    }

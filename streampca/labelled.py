"""Results with their labels: as xarray DataArrays, and in AnnData's slots."""

import os
from typing import Any

import numpy as np

from .errors import DataError, MissingExtraError
from .features import Features, positions
from .io.labels import Labels
from .io.opening import Batches, Request, open_source
from .io.source import Source
from .model import Model
from .options import ModelOptions, ReadOptions

COMPONENT = "component"


def _xarray() -> Any:
    try:
        import xarray
    except ImportError as error:
        raise MissingExtraError("labelled results are xarray DataArrays; install xarray") from error
    return xarray


def component_labels(count: int) -> Labels:
    return Labels((count,), (COMPONENT,))


def _coordinates(labels: Labels) -> Any:
    """A dataset of coordinates alone, with CF times decoded by each file's own units."""
    xarray = _xarray()
    variables = {c.name: (c.dims, c.load(), dict(c.attrs)) for c in labels.coords}
    for dim, size in zip(labels.dims, labels.shape, strict=True):
        variables[f"__size_of_{dim}"] = ((dim,), np.zeros(size, bool), {})
    plain = xarray.Dataset(coords=variables)
    try:
        return xarray.decode_cf(plain, decode_timedelta=False).load()
    except ValueError:  # units such as "months since", which have no dates
        return plain


def _array(values: Any, dims: tuple[str, ...], coordinates: Any, name: str) -> Any:
    coords = {
        key: c.variable for key, c in coordinates.coords.items() if not key.startswith("__size_of_")
    }
    coords[COMPONENT] = np.arange(values.shape[dims.index(COMPONENT)])
    return _xarray().DataArray(values, coords, dims, name)


def components(model: Model, features: Features) -> Any:
    """Unused features, such as land, are NaN, so that maps show them as blank."""
    values = np.where(model.feature_mask, model.components, np.nan).reshape(
        -1, *features.labels.shape
    )
    return _array(
        values, (COMPONENT, *features.labels.dims), _coordinates(features.labels), "components"
    )


def scores(values: Any, data: Source | Batches) -> Any:
    xarray = _xarray()
    if isinstance(data, Batches) or not data.sample_labels[0].dims:
        return _array(values, ("sample", COMPONENT), xarray.Dataset(), "scores")
    if data.stored_rows is None:
        values.compute_chunk_sizes()
        return _array(
            values, (data.sample_labels[0].dims[0], COMPONENT), xarray.Dataset(), "scores"
        )
    dims, pieces = (
        data.sample_labels[0].dims,
        [_coordinates(labels) for labels in data.sample_labels],
    )
    if len({(labels.dims, labels.shape[1:]) for labels in data.sample_labels}) > 1:
        return _array(values, ("sample", COMPONENT), xarray.Dataset(), "scores")
    shared = set.intersection(*(set(piece.coords) for piece in pieces))
    pieces = [piece.drop_vars(set(piece.coords) - shared) for piece in pieces]
    whole = (
        xarray.concat(pieces, dims[0], coords="minimal", compat="override", join="override")
        if len(pieces) > 1
        else pieces[0]
    )
    if data.chosen is None:
        return _array(
            values.reshape(*data.sample_shape, -1) if len(dims) > 1 else values,
            (*dims, COMPONENT),
            whole,
            "scores",
        )
    dim = dims[0] if len(dims) == 1 else "sample"
    places = np.unravel_index(data.rows_in_order(), [whole.sizes[name] for name in dims])
    picked = whole.isel(
        {name: xarray.Variable(dim, place) for name, place in zip(dims, places, strict=True)}
    )
    return _array(values, (dim, COMPONENT), picked, "scores")


def fill_anndata(
    adata: Any, scores: Any, model: Model, features: Features, options: ModelOptions
) -> None:
    """Everything is checked before anything is written. Genes are matched by name."""
    if isinstance(scores, str | os.PathLike):
        scores = open_source(scores, Request(ReadOptions())).arrays[0].read_all()
    scores, count = np.asarray(scores), len(model.components)
    if scores.shape != (adata.n_obs, count):
        raise DataError(
            f"the scores have shape {scores.shape}, but the AnnData needs {(adata.n_obs, count)}; "
            "subset it to the samples that were transformed"
        )
    used, names = np.flatnonzero(model.feature_mask), np.asarray(adata.var_names, object)
    places = used
    if features.names is not None and not np.array_equal(features.names, names):
        places = positions(names, features.names[used], "the AnnData")
    elif adata.n_vars != features.total:
        raise DataError(
            f"the AnnData has {adata.n_vars} variables, but the model has {features.total}"
        )
    loadings = np.zeros((adata.n_vars, count))
    loadings[places] = model.components[:, used].T
    adata.obsm["X_pca"], adata.varm["PCs"] = scores, loadings
    adata.uns["pca"] = {
        "variance": model.explained_variance.copy(),
        "variance_ratio": model.explained_variance_ratio.copy(),
        "params": {"zero_center": options.center},
    }

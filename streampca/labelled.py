"""Results with their labels: as xarray DataArrays, and in AnnData's slots."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import DataError, MissingExtraError
from .features import Features, positions
from .io.labels import Coordinate, Labels
from .io.opening import Batches, Request, open_source
from .io.source import Source
from .model import Model
from .options import ModelOptions, ReadOptions

COMPONENT = "component"
SAMPLE = "sample"


def _xarray() -> Any:
    try:
        import xarray
    except ImportError as error:
        raise MissingExtraError("labelled results are xarray DataArrays; install xarray") from error
    return xarray


def component_labels(count: int) -> Labels:
    return Labels((count,), (COMPONENT,))


def _variable(coordinate: Coordinate) -> Any:
    """With CF times decoded, by the units of the file that they came from."""
    xarray = _xarray()
    variable = xarray.Variable(coordinate.dims, coordinate.load(), dict(coordinate.attrs))
    try:
        return xarray.coders.CFDatetimeCoder().decode(variable).load()
    except ValueError:  # units such as "months since", which have no dates
        return variable


def _variables(labels: Labels) -> dict[str, Any]:
    return {coordinate.name: _variable(coordinate) for coordinate in labels.coords}


def _array(values: Any, dims: Sequence[str], coords: dict[str, Any], axis: int, name: str) -> Any:
    """`values` has the axes `dims` and, at `axis`, that of the components."""
    dim = "pc" if COMPONENT in (*dims, *coords) else COMPONENT
    coords = {**coords, dim: np.arange(values.shape[axis])}
    return _xarray().DataArray(values, coords, (*dims[:axis], dim, *dims[axis:]), name)


def components(model: Model, features: Features) -> Any:
    """Unused features, such as land, are NaN, so that maps show them as blank."""
    labels = features.labels
    values = np.where(model.feature_mask, model.components, np.nan).reshape(-1, *labels.shape)
    return _array(values, labels.dims, _variables(labels), 0, "components")


def _on_one_grid(parts: Sequence[Labels]) -> bool:
    """Whether stacked parts differ only along their first axis."""
    rest = [part.part(range(1, len(part.dims))).loaded() for part in parts]
    same_axes = all(part.dims == parts[0].dims for part in parts)
    return same_axes and not any(map(rest[0].difference, rest[1:]))


def _flattened(labels: Labels, dim: str) -> dict[str, Any]:
    """Each coordinate with a value for every sample."""
    sizes = dict(zip(labels.dims, labels.shape, strict=True))
    return {
        name: _xarray().Variable(dim, variable.set_dims(sizes).values.ravel(), variable.attrs)
        for name, variable in _variables(labels).items()
    }


def _joined(parts: Sequence[dict[str, Any]], dim: str) -> dict[str, Any]:
    """The coordinates that all parts have, end to end."""
    concat = _xarray().Variable.concat
    return {
        name: concat([part[name] for part in parts], dim) if dim in first.dims else first
        for name, first in parts[0].items()
        if all(name in part and part[name].dtype.kind in _alike(first) for part in parts)
    }


def _alike(variable: Any) -> str:
    return "iuf" if variable.dtype.kind in "iuf" else variable.dtype.kind


def scores(values: Any, data: Source | Batches) -> Any:
    """On the input's sample axes, or along one axis where the samples no longer fill a grid."""
    if isinstance(data, Batches):
        return _array(values, [SAMPLE], {}, 1, "scores")
    parts, dims = data.sample_labels, data.sample_labels[0].dims
    dim = dims[0] if len(dims) == 1 else SAMPLE
    if data.stored_rows is None:  # xarray needs the length
        return _array(values.compute_chunk_sizes(), [dim], {}, 1, "scores")
    if len(dims) > 1 and data.chosen is None and _on_one_grid(parts):
        values = values.reshape(*data.sample_shape, values.shape[1])
        coords = _joined([_variables(part) for part in parts], dims[0])
        return _array(values, dims, coords, len(dims), "scores")
    coords = _joined([_flattened(part, dim) for part in parts], dim)
    if data.chosen is not None:
        rows = data.rows_in_order()
        coords = {name: variable[rows] for name, variable in coords.items()}
    return _array(values, [dim], coords, 1, "scores")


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

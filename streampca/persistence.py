"""Model files: HDF5 with a format version and no pickle. `docs/model-files.md` has the layout."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .errors import NotFoundError, OptionError, ReadError
from .features import Features
from .fitting import STATE_KINDS, Fitted
from .io import records
from .io.atomic import check_target, local_path, new_hdf5, replacing
from .io.labels import Coordinate, Labels
from .model import Info, Model
from .options import ModelOptions, PathLike

FORMAT = "streampca-model"
VERSION = 1
_KINDS = (*STATE_KINDS, Model, Info, Features, Labels, Coordinate, ModelOptions)


def _is_model_file(path: Path) -> bool:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            return str(file.attrs.get("format")) == FORMAT
    except OSError:
        return False


def save(path: PathLike, fitted: Fitted, options: ModelOptions, overwrite: bool) -> None:
    """`fitted.state`, if any, must be finished."""
    if any(map(callable, options.preprocess)):
        raise OptionError(
            "a model whose preprocess has a callable cannot be saved, since loading a model file runs no code. "
            "Use the named steps, or pickle the model"
        )
    target = local_path(path, "path")
    check_target(target, overwrite or _is_model_file(target))
    file: Any
    with replacing(target, durable=True) as draft, new_hdf5(draft) as file:
        file.attrs.update(
            format=FORMAT,
            format_version=VERSION,
            epsilon=fitted.epsilon,
            absent_chunks=fitted.absent_chunks,
        )
        if fitted.model:
            records.write_fields(file, fitted.model)
        records.write(file, "options", replace(options, features=None, feature_factor=None))
        records.write(file, "features", fitted.features)
        records.write(file, "state", fitted.state)


def _check_shapes(fitted: Fitted) -> None:
    """The compiled kernels trust these shapes."""
    features, model, state = fitted.features, fitted.model, fitted.state
    total, width = features.total, features.width
    expected: list[tuple[Any, tuple[int, ...]]] = [(features.factor, (width,))] * (
        features.factor is not None
    )
    if (
        features.chosen is not None
        and not 0 <= features.chosen.min() <= features.chosen.max() < total
    ):
        raise ValueError("the chosen features are out of range")
    if model:
        count = len(model.components)
        expected += [(model.components, (count, total))] + [(model.bounds, (2, total))] * (
            model.bounds is not None
        )
        per_component = (
            "explained_variance",
            "explained_variance_ratio",
            "singular_values",
            "whitening",
        )
        per_feature = ("mean", "var", "scale", "feature_mask", "shift", "remainder", "multiplier")
        expected += [(getattr(model, name), (count,)) for name in per_component]
        expected += [(getattr(model, name), (total,)) for name in per_feature]
    if state and len(state.summary.squares):
        summary: Any = state.summary
        vectors = (
            summary.squares,
            summary.moments.shift,
            summary.moments.remainder,
            state.present,
            state.ragged,
        )
        expected += [(vector, (width,)) for vector in vectors]
        if hasattr(summary, "scatter"):
            expected.append((summary.scatter, (width, width)))
            summary.scatter = np.ascontiguousarray(summary.scatter, np.float64)
        else:
            expected.append((summary.factor, (min(len(summary.factor), summary.size), width)))
    if not (model or state) or any(np.shape(array) != shape for array, shape in expected):
        raise ValueError("an array is absent or has the wrong shape")


def load(path: PathLike) -> tuple[Fitted, ModelOptions]:
    import h5py

    source = local_path(path, "path")
    if not source.exists():
        raise NotFoundError(f"{source} does not exist")
    try:
        with h5py.File(source, "r") as file:
            if str(file.attrs.get("format")) != FORMAT:
                raise ReadError(f"{source} is an HDF5 file, but not a streampca model")
            if (version := file.attrs["format_version"]) > VERSION:
                raise ReadError(
                    f"{source} has model format {version}, and this release reads up to {VERSION}; upgrade streampca"
                )
            model = records.read_fields(file, _KINDS) if "kind" in file.attrs else None
            options, features, state, epsilon, absent = (
                records.read(file, name, _KINDS)
                for name in ("options", "features", "state", "epsilon", "absent_chunks")
            )
        fitted = Fitted(features, float(epsilon), model, state, int(absent))
        _check_shapes(fitted)
        factor = None if features.factor is None else features.widen(features.factor, 1)
        return fitted, replace(options, features=features.chosen, feature_factor=factor)
    except (OSError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        if isinstance(error, ReadError):
            raise
        raise ReadError(
            f"{source} is not a streampca model file, or is truncated or damaged: {error}"
        ) from None

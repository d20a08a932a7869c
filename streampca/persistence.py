"""Model files: HDF5 with a format version and no pickle. `docs/model-files.md` has the layout.

Every stored name is spelled out here, so that renaming a field elsewhere cannot change the format.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DataError, NotFoundError, OptionError, ReadError
from .features import Features
from .fitting import Fitted
from .io.atomic import check_target, local_path, new_hdf5, replacing
from .io.labels import Coordinate, Labels
from .io.records import read_array, write_array
from .kernels.workspace import aligned
from .model import Info, Model
from .options import ModelOptions, PathLike
from .summaries.accumulator import Accumulator
from .summaries.audit import Audit
from .summaries.covariance import Covariance
from .summaries.low_rank import LowRank, stack_rows
from .summaries.moments import Moments

Array = np.ndarray

FORMAT = "streampca-model"
VERSION = 1

_PER_COMPONENT = ("explained_variance", "explained_variance_ratio", "singular_values", "whitening")
_PER_FEATURE = ("mean", "var", "scale", "shift", "remainder", "multiplier")
_FLAGS = ("center", "scale", "whiten")
_SETTINGS = ("solver", "ddof", "missing", "max_passes")
_OPTIONAL_SETTINGS = ("clip", "sketch_size", "tol")
_INFO = (
    "solver", "precision", "passes", "variance_error_bound", "absent_chunks",
    "missing_samples", "missing_features", "dropped_samples", "dropped_features",
)  # fmt: skip
_ROW_COUNTS = ("rows", "empty_rows", "dropped_rows")


def _fields(record: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _put(group: Any, values: Mapping[str, Any]) -> None:
    """Arrays become datasets, and the rest attributes. None is left out."""
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            write_array(group, name, value, checksum=True)
        elif value is not None:
            group.attrs[name] = np.uint8(value) if isinstance(value, bool) else value


def _scalars(group: Any, *names: str) -> dict[str, Any]:
    return {name: np.asarray(group.attrs[name]).item() for name in names}


def _array(group: Any, name: str, *shape: int | None, dtype: Any = np.float64) -> Array:
    """A dataset of this shape, where None is any length. The compiled kernels trust shapes."""
    values = read_array(group, name)
    fits = all(n in (None, m) for n, m in zip(shape, values.shape, strict=False))
    if values.ndim != len(shape) or not fits:
        raise ValueError(f"{group[name].name} has shape {values.shape}, not {shape}")
    return values.astype(dtype, copy=False)


def _optional(group: Any, name: str, *shape: int | None) -> Array | None:
    return _array(group, name, *shape) if name in group else None


def _write_options(group: Any, options: ModelOptions) -> None:
    _put(group, _fields(options, *_FLAGS, *_SETTINGS, *_OPTIONAL_SETTINGS))
    count, seed = options.n_components or "all", options.random_state
    _put(group, {"random_state": seed if seed < 2**63 else str(seed)})
    _put(group, {"n_components": count, "preprocess": json.dumps(options.preprocess)})


def _read_options(group: Any, features: Features) -> ModelOptions:
    given = [name for name in _OPTIONAL_SETTINGS if name in group.attrs]
    settings = _scalars(group, "n_components", *_SETTINGS, *given)
    settings |= {name: bool(group.attrs[name]) for name in _FLAGS}
    if settings["n_components"] == "all":
        settings["n_components"] = None
    # By name where possible, so that fitting afresh on columns in another order picks the same.
    chosen, names = features.chosen, features.names
    named = chosen is not None and names is not None and len(set(names)) == len(names)
    return ModelOptions(
        **settings,
        random_state=int(group.attrs["random_state"]),
        preprocess=json.loads(group.attrs["preprocess"]),
        features=features.narrow(np.asarray(names)) if named else chosen,
        feature_factor=None if features.factor is None else features.widen(features.factor, 1),
    )


def _write_features(group: Any, features: Features) -> None:
    labels = features.labels
    _put(group, {"shape": np.array(labels.shape, np.int64), "dims": np.array(labels.dims, object)})
    _put(group, {"selected": features.widen(np.ones(features.width, bool), False)})
    _put(group, {"factor": features.factor})
    stored = group.create_group("coordinates")
    for at, each in enumerate(labels.coords):
        _put(stored, {str(at): each.values})
        described = {"dims": json.dumps(each.dims), "attributes": json.dumps(each.attrs)}
        _put(stored[str(at)], {"name": each.name, **described})
        if features.names is not None and each.name == labels.dims[0]:
            group["names"] = stored[str(at)]  # a second link to it, for other readers


def _read_features(group: Any) -> Features:
    shape = _array(group, "shape", None, dtype=int).tolist()
    sizes = dict(zip(_array(group, "dims", len(shape), dtype=object), shape, strict=True))
    stored, coords = group["coordinates"], []
    for at in map(str, range(len(stored))):
        values, attrs = read_array(stored, at), stored[at].attrs
        dims = tuple(json.loads(attrs["dims"]))
        coords.append(Coordinate(attrs["name"], dims, values, json.loads(attrs["attributes"])))
    features = Features(Labels(tuple(shape), tuple(sizes), tuple(coords)))
    selected = _array(group, "selected", features.total, dtype=bool)
    features.chosen = None if selected.all() else np.flatnonzero(selected)
    features.factor = _optional(group, "factor", features.width)
    return features


def _write_model(file: Any, model: Model) -> None:
    _put(file, _fields(model, "components", "feature_mask", "bounds", *_PER_COMPONENT))
    _put(file, _fields(model, "noise_variance", "n_samples_seen", *_PER_FEATURE))
    _put(file.create_group("info"), _fields(model.info, "residuals", *_INFO))


def _read_model(file: Any, total: int) -> Model:
    components, info = _array(file, "components", None, total), file["info"]
    values = _scalars(file, "noise_variance", "n_samples_seen")
    values |= {name: _array(file, name, len(components)) for name in _PER_COMPONENT}
    values |= {name: _array(file, name, total) for name in _PER_FEATURE}
    return Model(
        components=components,
        feature_mask=_array(file, "feature_mask", total, dtype=bool),
        bounds=_optional(file, "bounds", 2, total),
        info=Info(residuals=_optional(info, "residuals", None), **_scalars(info, *_INFO)),
        **values,
    )


def _write_state(group: Any, state: Accumulator) -> None:
    summary = state.summary
    _put(group, _fields(state, *_ROW_COUNTS))
    if len(state.present):
        _put(group, _fields(state, "present", "ragged"))
    if isinstance(summary, LowRank):
        _put(group, {"solver": "incremental", "sketch_size": summary.size})
        _put(group, _fields(summary, "dropped", "multiplier"))
        sums = {"factor": summary.factor}
    else:
        assert isinstance(summary, Covariance)
        _put(group, {"solver": "covariance"})
        sums = {"scatter": summary.scatter}
        if summary.audit:
            _put(group.create_group("audit"), _fields(summary.audit, "error", "probe_scale"))
    if len(summary.squares):
        _put(group, _fields(summary.moments, "shift", "remainder", "weight"))
        _put(group, {"squares": summary.squares, **sums})


def _read_summary(group: Any, width: int) -> Covariance | LowRank:
    summary: Covariance | LowRank = Covariance()
    if group.attrs["solver"] == "incremental":
        size, dropped = _scalars(group, "sketch_size", "dropped").values()
        multiplier = _optional(group, "multiplier", width)
        summary = LowRank(size=int(size), multiplier=multiplier, dropped=dropped)
    if "weight" not in group.attrs:  # no row has had a positive weight yet
        return summary
    shift, remainder = _array(group, "shift", width), _array(group, "remainder", width)
    summary.moments = Moments(shift, remainder, float(group.attrs["weight"]))
    summary.squares = _array(group, "squares", width)
    if isinstance(summary, LowRank):
        summary.factor = _array(group, "factor", None, width)
        if len(summary.factor) > stack_rows(summary.size, width):
            raise ValueError(f"/state/factor has too many rows for sketch_size {summary.size}")
        return summary
    scatter = _array(group, "scatter", width, width)
    summary.scatter = aligned(scatter.shape)
    summary.scatter[:] = scatter
    if "audit" in group:
        audit = group["audit"]
        error = _array(audit, "error", None, width)
        summary.audit = Audit(error, _array(audit, "probe_scale", width))
    return summary


def _read_state(group: Any, width: int, missing: str) -> Accumulator:
    state = Accumulator(_read_summary(group, width), missing, **_scalars(group, *_ROW_COUNTS))
    if state.rows or "present" in group:
        state.present = _array(group, "present", width, dtype=bool)
        state.ragged = _array(group, "ragged", width, dtype=bool)
    return state


def is_model_file(path: Path) -> bool:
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
            "a model whose preprocess has a callable cannot be saved, since loading a model file "
            "runs no code. Use the named steps, or pickle the model"
        )
    target = local_path(path, "path")
    check_target(target, overwrite or is_model_file(target))
    file: Any
    with replacing(target, durable=True) as draft, new_hdf5(draft) as file:
        _put(file, {"format": FORMAT, "format_version": VERSION})
        _put(file, {"input_epsilon": fitted.epsilon, "absent_chunks": fitted.absent_chunks})
        _write_options(file.create_group("options"), options)
        try:
            _write_features(file.create_group("features"), fitted.features)
        except ValueError as error:  # HDF5 text is UTF-8 without NUL
            raise DataError(f"a feature's label cannot be saved; rename it: {error}") from None
        if fitted.model:
            _write_model(file, fitted.model)
        if fitted.state:
            _write_state(file.create_group("state"), fitted.state)


def _read(file: Any) -> tuple[Fitted, ModelOptions]:
    features = _read_features(file["features"])
    options = _read_options(file["options"], features)
    model = state = None
    if "state" in file:
        state = _read_state(file["state"], features.width, options.missing)
    if "info" in file or not state:
        model = _read_model(file, features.total)
    epsilon, absent = _scalars(file, "input_epsilon", "absent_chunks").values()
    return Fitted(features, epsilon, model, state, absent), options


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
                    f"{source} has model format {version}, and this release reads up to "
                    f"{VERSION}; upgrade streampca"
                )
            return _read(file)
    except ReadError:
        raise
    except (OSError, KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ReadError(
            f"{source} is not a streampca model file, or is truncated or damaged: {error}"
        ) from None

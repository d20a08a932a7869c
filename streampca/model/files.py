"""Model files: HDF5 with a format version and no pickle. `docs/model-files.md` has the layout.

Every stored name is spelled out here or in `schema.py`, so that renaming a field elsewhere cannot
change the format.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import DataError, NotFoundError, OptionError, ReadError
from ..formats.labels import Coordinate, Labels
from ..kernels.dense import read_only
from ..kernels.effects import Design
from ..kernels.workspace import aligned
from ..options import CHOICES, ModelOptions, PathLike
from ..solvers import format_1
from ..solvers.schema import SCHEMA
from ..sources.features import Features
from ..storage.atomic import check_target, local_path
from ..storage.hdf5 import records
from ..storage.hdf5.records import read_array, write_array
from ..storage.hdf5.sealed import HDF5_SIGNATURE, reading_sealed, user_block, writing_sealed
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import Covariance
from ..summaries.low_rank import LowRank, stack_rows
from ..summaries.moments import exact_sum
from .fitting import Fitted
from .results import Info, Model

if TYPE_CHECKING:
    from h5py import Group

Array = np.ndarray

FORMAT = "streampca-model"
VERSION = 2

_PER_COMPONENT = ("explained_variance", "explained_variance_ratio", "singular_values", "whitening")
_PER_FEATURE = ("mean", "var", "scale", "shift", "remainder", "multiplier")
_INFO = (
    "solver", "precision", "passes", "variance_error_bound", "absent_chunks",
    "missing_samples", "missing_features", "dropped_samples", "dropped_features",
)  # fmt: skip


def _fields(record: object, *names: str) -> dict[str, object]:
    return {name: getattr(record, name) for name in names}


def _put(group: Group, values: Mapping[str, object]) -> None:
    """Arrays become datasets, and the rest attributes. None is left out."""
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            write_array(group, name, value)
        elif value is not None:
            group.attrs[name] = np.uint8(value) if isinstance(value, bool) else value


def _scalars(group: Group, *names: str) -> dict[str, Any]:
    return {name: np.asarray(group.attrs[name]).item() for name in names}


def _array(group: Group, name: str, *shape: int | None, dtype: type = np.float64) -> Array:
    """A dataset of this shape, where None is any length. The compiled kernels trust shapes."""
    values = read_array(group, name)
    fits = all(n in (None, m) for n, m in zip(shape, values.shape, strict=False))
    if values.ndim != len(shape) or not fits:
        raise ValueError(f"{group[name].name} has shape {values.shape}, not {shape}")
    return values.astype(dtype, copy=False)


def _optional(group: Group, name: str, *shape: int | None) -> Array | None:
    return _array(group, name, *shape) if name in group else None


def _write_options(group: Group, options: ModelOptions) -> None:
    """Each under its keyword. Those that refer to features or side columns are kept elsewhere."""
    count, seed = options.n_components or "all", options.random_state
    spelled = {"n_components": count, "preprocess": json.dumps(options.preprocess)}
    spelled |= {"random_state": seed if seed < 2**63 else str(seed)}
    elsewhere = dict.fromkeys(("features", "feature_factor", "groups", "covariates"))
    _put(group, vars(options) | spelled | elsewhere)


def _read_options(group: Group, features: Features, design: Design | None) -> ModelOptions:
    settings = _scalars(group, *group.attrs)
    flags = (name for name, value in settings.items() if type(value) is int)
    settings |= {name: bool(settings[name]) for name in flags if True in CHOICES.get(name, ())}
    settings["random_state"] = int(settings["random_state"])
    settings["preprocess"] = json.loads(settings["preprocess"])
    if settings["n_components"] == "all":
        settings["n_components"] = None
    # By name where possible, so that fitting afresh on columns in another order picks the same.
    chosen, names = features.chosen, features.names
    named = chosen is not None and names is not None and len(set(names)) == len(names)
    return ModelOptions(
        **settings,
        features=features.narrow(np.asarray(names)) if named else chosen,
        feature_factor=features.labelled_factor(),
        groups=(design and design.groups) or None,
        covariates=(design and design.named and design.covariates) or None,
    )


def _write_features(group: Group, features: Features) -> None:
    labels = features.labels
    _put(group, {"shape": np.array(labels.shape, np.int64), "dims": np.array(labels.dims, object)})
    _put(group, {"selected": features.widen(np.ones(features.width, bool), False)})
    _put(group, {"factor": features.factor, "quantity": json.dumps(dict(labels.quantity))})
    _put(group, {"aside": json.dumps(labels.aside)})
    _put(group, {"preprocess": json.dumps(features.preprocess) if features.preprocess else None})
    stored = group.create_group("coordinates")
    for at, each in enumerate(labels.coords):
        _put(stored, {str(at): each.values})
        described = {"dims": json.dumps(each.dims), "attributes": json.dumps(each.attrs)}
        _put(stored[str(at)], {"name": each.name, "is_level": each.is_level, **described})
        if features.names is not None and each.name == labels.dims[0]:
            group["names"] = stored[str(at)]  # a second link to it, for other readers


def _read_features(group: Group) -> Features:
    shape = _array(group, "shape", None, dtype=int).tolist()
    sizes = dict(zip(_array(group, "dims", len(shape), dtype=object), shape, strict=True))
    stored, coords = group["coordinates"], []
    for at in map(str, range(len(stored))):
        values, attrs = read_only(read_array(stored, at)), stored[at].attrs
        dims = tuple(json.loads(attrs["dims"]))
        own, is_level = json.loads(attrs["attributes"]), bool(attrs.get("is_level"))
        coords.append(Coordinate(attrs["name"], dims, values, own, is_level=is_level))
    quantity = json.loads(group.attrs.get("quantity", "{}"))
    aside = tuple(json.loads(group.attrs.get("aside", "[]")))
    features = Features(Labels(tuple(shape), tuple(sizes), tuple(coords), (), quantity, aside))
    selected = _array(group, "selected", features.total, dtype=bool)
    features.chosen = None if selected.all() else np.flatnonzero(selected)
    features.factor = _optional(group, "factor", features.width)
    found = json.loads(group.attrs.get("preprocess", "[]"))
    features.preprocess = ModelOptions(preprocess=found).preprocess
    return features


def _write_model(file: Group, model: Model) -> None:
    _put(file, _fields(model, "components", "feature_mask", "bounds", *_PER_COMPONENT))
    _put(file, _fields(model, "noise_variance", "n_samples_seen", *_PER_FEATURE))
    _put(file, _fields(model, "resolution"))
    records.write(file, "effects", model.effects, SCHEMA)
    _put(file.create_group("info"), _fields(model.info, "residuals", *_INFO))


def _read_model(file: Group, total: int) -> Model:
    components, info = _array(file, "components", None, total), file["info"]
    values = _scalars(file, "noise_variance", "n_samples_seen")
    values |= {name: _array(file, name, len(components)) for name in _PER_COMPONENT}
    values |= {name: _array(file, name, total) for name in _PER_FEATURE}
    if "resolution" in file.attrs:
        values |= _scalars(file, "resolution")
    if "effects" in file:
        values["effects"] = records.build(records.read_tree(file["effects"]), SCHEMA)
    return Model(
        components=components,
        feature_mask=_array(file, "feature_mask", total, dtype=bool),
        bounds=_optional(file, "bounds", 2, total),
        info=Info(residuals=_optional(info, "residuals", None), **_scalars(info, *_INFO)),
        **values,
    )


def _check_shapes(state: Accumulator, width: int) -> None:
    """The compiled kernels trust them. What no row has reached yet is empty."""
    summary, some = state.summary, width if state.rows or len(state.present) else 0
    sums = width if summary.moments.weight or len(summary.squares) else 0
    shapes: dict[str, tuple[Array | None, tuple[int, ...]]] = {
        "present": (state.present, (some,)),
        "ragged": (state.ragged, (some,)),
        "squares": (summary.squares, (sums,)),
        "shift": (summary.moments.shift, (sums,)),
        "remainder": (summary.moments.remainder, (sums,)),
    }
    if isinstance(summary, LowRank):
        rows = min(len(summary.factor), stack_rows(summary.size or width, width))
        shapes["factor"] = summary.factor, (rows, width) if sums else (0,)
        shapes["multiplier"] = summary.multiplier, (width,)
    elif isinstance(summary, Covariance):
        shapes["scatter"] = summary.scatter, (width, width) if sums else (0,)
        if audit := summary.audit:
            shapes["error"] = audit.error, (len(audit.error), width)
            shapes["probe_scale"] = audit.probe_scale, (width,)
        if rounding := summary.rounding:
            shapes |= {name: (steps, (width,)) for name, steps in vars(rounding).items()}
    else:
        raise ValueError("/state holds no summary that can be continued")
    for name, (values, shape) in shapes.items():
        if values is not None and values.shape != shape:
            raise ValueError(f"{name} in /state has shape {values.shape}, not {shape}")


def _read_state(file: Group, width: int, missing: str) -> Accumulator:
    tree, old = records.read_tree(file["state"]), file.attrs["format_version"] == 1
    state: Accumulator = records.build(format_1.state_tree(tree, missing) if old else tree, SCHEMA)
    _check_shapes(state, width)
    if isinstance(state.summary, Covariance):
        scatter, state.summary.scatter = state.summary.scatter, aligned(state.summary.scatter.shape)
        state.summary.scatter[:] = scatter
    elif isinstance(state.summary, LowRank):
        state.summary.concealed = not old
    return state


def is_model_file(path: Path) -> bool:
    """Damaged or not. Of format 1 only names are read, since damaged text can make HDF5 hang."""
    import h5py

    try:
        if not (head := user_block(path)).startswith(HDF5_SIGNATURE):
            return head.startswith(f"{FORMAT} ".encode())
        with h5py.File(path, "r") as file:
            return all(name in file.attrs for name in ("format", "format_version", "input_epsilon"))
    except OSError, KeyError, RuntimeError:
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
    with writing_sealed(target, FORMAT) as file:
        _put(file, {"format": FORMAT, "format_version": VERSION})
        _put(file, {"input_epsilon": fitted.epsilon, "absent_chunks": fitted.absent_chunks})
        _put(file, {"design": fitted.design and json.dumps(fitted.design._asdict())})
        _write_options(file.create_group("options"), options)
        try:
            _write_features(file.create_group("features"), fitted.features)
        except ValueError as error:  # HDF5 text is UTF-8 without NUL
            raise DataError(f"a feature's label cannot be saved; rename it: {error}") from None
        if fitted.model:
            _write_model(file, fitted.model)
        if fitted.state:
            records.write(file, "state", fitted.state, SCHEMA)


def _read(file: Group) -> tuple[Fitted, ModelOptions]:
    features = _read_features(file["features"])
    design = None
    if "design" in file.attrs:
        stored = json.loads(file.attrs["design"])
        design = Design(stored["groups"], tuple(stored["covariates"]), stored["named"])
    options = _read_options(file["options"], features, design)
    model = state = None
    if "state" in file:
        state = _read_state(file, features.width, options.missing)
    if "info" in file or not state:
        model = _read_model(file, features.total)
        shift, remainder = exact_sum(model.shift, model.remainder)  # format 1's shift was a sample
        model = replace(model, shift=shift, remainder=remainder)
    epsilon, absent = _scalars(file, "input_epsilon", "absent_chunks").values()
    return Fitted(features, epsilon, model, state, absent, design), options


def load(path: PathLike) -> tuple[Fitted, ModelOptions]:
    source = local_path(path, "path")
    if not source.exists():
        raise NotFoundError(f"{source} does not exist")
    try:
        with reading_sealed(source, FORMAT) as file:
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

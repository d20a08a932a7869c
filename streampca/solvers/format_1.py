"""What format 1 of model files and checkpoints did differently, turned into today's form."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from ..passes.identity import Verbatim, digest, is_installed
from ..storage.hdf5.records import KIND

# The options that a checkpoint's hash ran over, in its order, with their defaults.
_OPTIONS = {
    "n_components": "auto", "solver": "auto", "center": True, "scale": False, "whiten": False,
    "clip": None, "ddof": 1, "features": None, "feature_factor": None, "preprocess": (),
    "missing": "error", "sketch_size": None, "tol": None, "max_passes": None, "random_state": 0,
    "float32_allowed": True,
}  # fmt: skip
_NO_WEIGHT: dict[str, object] = {"weight": 0.0, "mean_weight": 1.0}
_CONSTANTS = int | float | str | tuple | np.ndarray | np.generic


def _hashed(item: object) -> object:
    """A function was its code and constants. One that uses anything else cannot be recognised."""
    if isinstance(item, FunctionType):
        used = [item.__globals__.get(name) for name in item.__code__.co_names]
        used += [cell.cell_contents for cell in item.__closure__ or ()]
        constants = [
            value if isinstance(value, _CONSTANTS) else "unknown"
            for value in used
            if value is not None and not (isinstance(value, ModuleType) and is_installed(value))
        ]
        item = [item.__code__, constants, item.__defaults__, item.__kwdefaults__]
    elif isinstance(item, partial):
        item = [item.func, item.args, item.keywords]
    elif isinstance(item, dict):
        item = list(item.items())
    elif callable(item):
        import cloudpickle

        return Verbatim(cloudpickle.dumps(item))
    return [_hashed(inner) for inner in item] if isinstance(item, tuple | list) else item


def identity(data: Iterable[object], given: Mapping[str, object]) -> dict[str, str]:
    """A checkpoint's hashes. An option that did not exist then makes them match nothing."""
    options = (_hashed(value) for value in {**_OPTIONS, **given}.values())
    return {"data": digest(data), "options": digest(options)}


def state_tree(flat: Mapping[str, Any], missing: str) -> dict[str, Any]:
    """A model file's `/state`, which had everything in one group and left out what was empty."""
    sums = ("shift", "remainder", "squares", "scatter", "factor")
    empty = {} if "weight" in flat else dict.fromkeys(sums, np.zeros(0)) | _NO_WEIGHT
    flat = {"present": np.zeros(0), "ragged": np.zeros(0), **empty, **flat}
    summary = {**flat, "moments": {**flat, KIND: "Moments"}, KIND: "Covariance"}
    if flat["solver"] == "incremental":
        summary |= {KIND: "LowRank", "size": flat["sketch_size"]}
    if "audit" in flat:
        summary["audit"] = {**flat["audit"], KIND: "Audit"}
    return {**flat, KIND: "Accumulator", "missing": json.dumps(missing), "summary": summary}

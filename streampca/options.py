"""The three groups of options: of the model, of the reading and of the run.

Each group is a frozen record that checks itself, and a `TypedDict` that lets editors complete
the keywords.
"""

import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np

from .errors import OptionError, UnknownOptionError
from .sizes import parse_size

Components: TypeAlias = int | float | Literal["auto"] | None
Solver: TypeAlias = Literal["auto", "covariance", "incremental", "krylov", "gram"]
Missing: TypeAlias = Literal["error", "mean", "drop_samples", "drop_features"]
Unwritten: TypeAlias = Literal["error", "fill", "skip"]
Join: TypeAlias = Literal["exact", "override"]
Precision: TypeAlias = Literal["auto", "float64"]
Step: TypeAlias = str | Mapping[str, float] | Callable[[Any], Any]
Axes: TypeAlias = int | str | Sequence[int | str]
PathLike: TypeAlias = str | os.PathLike[str]

AUTO_COMPONENTS = 50

# What other libraries call our options.
_OTHER_NAMES = {
    **dict.fromkeys(("n_comps", "n_pcs", "n_modes", "neofs", "k"), "n_components"),
    "zero_center": "center",
    "max_value": "clip",
    "mask_var": "features",
    "layer": "dataset",
    "standardize": "scale",
    "weights": "sample_weight",
    "seed": "random_state",
}


def _require(holds: object, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise OptionError(f"{name}={value!r} is not valid; give {wanted}")


def _require_choice(name: str, value: object, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices.__args__:
        _require(False, name, value, f"one of {choices.__args__}")


def _is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_between(value: Any, low: float, high: float = math.inf) -> bool:
    number = isinstance(value, int | float | np.integer | np.floating)
    return number and not isinstance(value, bool) and bool(low < value < high)


def _checked_step(step: Any) -> Step:
    if isinstance(step, Mapping) and set(step) == {"normalize_total"}:
        total = step["normalize_total"]
        _require(_is_between(total, 0), "normalize_total", total, "a positive number")
        return {"normalize_total": float(total)}
    known = callable(step) or (isinstance(step, str) and step in ("log1p", "l2"))
    _require(known, "preprocess", step, '"log1p", "l2", {"normalize_total": 1e4} or a callable')
    return step


class ModelKeywords(TypedDict, total=False):
    solver: Solver
    center: bool
    scale: bool
    whiten: bool
    clip: float | None
    ddof: float
    features: Any
    feature_factor: Any
    preprocess: Step | Sequence[Step] | None
    missing: Missing
    sketch_size: int | None
    tol: float | None
    max_passes: int
    random_state: int


@dataclass(frozen=True, eq=False)
class ModelOptions:
    """What is computed. Saved with the model and repeated by `transform`."""

    n_components: Components = "auto"
    solver: Solver = "auto"
    center: bool = True
    scale: bool = False
    whiten: bool = False
    clip: float | None = None
    ddof: float = 1
    features: Any = None
    feature_factor: Any = None
    preprocess: Any = ()
    missing: Missing = "error"
    sketch_size: int | None = None
    tol: float | None = None
    max_passes: int = 50
    random_state: int = 0

    def __post_init__(self) -> None:
        steps = () if self.preprocess is None else self.preprocess
        steps = steps if isinstance(steps, list | tuple) else [steps]
        object.__setattr__(self, "preprocess", tuple(map(_checked_step, steps)))
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value.item())
        k, sketch = self.n_components, self.sketch_size
        _require(
            k is None
            or _is_count(k)
            or _is_between(k, 0, 1)
            or (isinstance(k, str) and k == "auto"),
            "n_components",
            k,
            'a count of at least 1, a share of the variance between 0 and 1, None or "auto"',
        )
        _require_choice("solver", self.solver, Solver)
        _require_choice("missing", self.missing, Missing)
        for name in ("center", "scale", "whiten"):
            _require(isinstance(flag := getattr(self, name), bool), name, flag, "True or False")
        if self.clip is not None:
            _require(_is_between(self.clip, 0), "clip", self.clip, "a positive number")
            _require(self.scale, "clip", self.clip, "scale=True too: it limits standardised values")
        _require(_is_between(self.ddof, -1) and self.ddof >= 0, "ddof", self.ddof, "0 or more")
        if sketch is not None:
            least = k if isinstance(k, int) else 1
            _require(_is_count(sketch, least), "sketch_size", sketch, f"a count of {least} or more")
        _require(self.tol is None or _is_between(self.tol, 0, 1), "tol", self.tol, "0 < tol < 1")
        _require(_is_count(self.max_passes), "max_passes", self.max_passes, "a positive count")
        _require(_is_count(self.random_state, 0), "random_state", self.random_state, "an integer")

    @property
    def share(self) -> float | None:
        """The share of the variance to explain, if that is how components are counted."""
        return self.n_components if isinstance(self.n_components, float) else None

    def count(self, available: int) -> int:
        """Components to return where `available` exist; for a share, the most it could take."""
        if isinstance(self.n_components, int):
            return self.n_components
        if self.n_components != "auto":
            return available
        kept = self.sketch_size if self.solver == "incremental" else None
        return min(available, AUTO_COMPONENTS, kept or available)


class ReadKeywords(TypedDict, total=False):
    dataset: str | None
    sample_axes: Axes | None
    samples: Any
    unwritten: Unwritten
    missing_values: float | Sequence[float] | None
    join: Join
    storage_options: Mapping[str, Any] | None


@dataclass(frozen=True, eq=False)
class ReadOptions:
    """Which part of the data is the matrix. Holds for one call."""

    dataset: str | None = None
    sample_axes: Axes | None = None
    samples: Any = None
    unwritten: Unwritten = "error"
    missing_values: Any = None
    join: Join = "exact"
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _require_choice("unwritten", self.unwritten, Unwritten)
        _require(isinstance(self.dataset, str | None), "dataset", self.dataset, "an array's name")
        if not isinstance(self.storage_options, Mapping | None):  # its value may be a secret
            raise OptionError("storage_options is not valid; give a dict")
        _require_choice("join", self.join, Join)
        if (marks := self.missing_values) is not None:
            marks = list(marks) if isinstance(marks, Iterable) else [marks]
            numbers = all(isinstance(mark, Real) for mark in marks)
            _require(numbers, "missing_values", self.missing_values, "numbers, or () for none")
            object.__setattr__(self, "missing_values", tuple(np.asarray(m).item() for m in marks))

    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))
        return {f.name: v for f, v in values if type(v) is not type(f.default) or v != f.default}

    def of_opening(self) -> list[str]:
        """The given options that cannot be applied to a source that is open already."""
        later = {"samples", "join", "storage_options", self.unwritten == "skip" and "unwritten"}
        return [name for name in self.given() if name not in later]


class PassKeywords(ReadKeywords, total=False):
    memory: int | str | None
    n_jobs: int | None
    client: Any
    progress: bool | Callable[[int, Any], object] | None
    device: str


class FitKeywords(PassKeywords, total=False):
    sample_weight: Any
    checkpoint: PathLike | None
    precision: Precision


class StatsKeywords(PassKeywords, total=False):
    sample_weight: Any
    preprocess: Step | Sequence[Step] | None
    ddof: float


class AllKeywords(ModelKeywords, FitKeywords, total=False):
    pass


@dataclass(frozen=True, eq=False)
class RunOptions:
    """How a pass is made. Holds for one call."""

    memory: Any = None
    n_jobs: int | None = None
    client: Any = None
    progress: bool | Callable[[int, Any], object] | None = None
    device: str = "cpu"
    sample_weight: Any = None
    checkpoint: PathLike | None = None
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        if self.memory is not None:
            object.__setattr__(self, "memory", parse_size(self.memory))
        if isinstance(self.n_jobs, Integral) and self.n_jobs == -1:
            object.__setattr__(self, "n_jobs", None)
        jobs, progress, client = self.n_jobs, self.progress, self.client
        _require(jobs is None or _is_count(jobs), "n_jobs", jobs, "a count, or -1 for all cores")
        _require(
            callable(progress) or isinstance(progress, bool | None),
            "progress",
            progress,
            "True, False or a callable (done, total)",
        )
        _require(
            client is None or client is False or hasattr(client, "scheduler_info"),
            "client",
            client,
            "a dask.distributed.Client, or False for local threads",
        )
        _require(
            str(self.device) == "cpu", "device", self.device, '"cpu": streampca has no GPU kernels'
        )
        _require_choice("precision", self.precision, Precision)


def check_keywords(keywords: Mapping[str, Any], allowed: Any, *more: str) -> None:
    """Refuse any keyword that is neither in the `TypedDict` called `allowed` nor in `more`."""
    for name in keywords.keys() - allowed.__optional_keys__ - set(more):
        known = sorted([*allowed.__optional_keys__, *more])
        close = difflib.get_close_matches(_OTHER_NAMES.get(name, name), known, n=1, cutoff=0.7)
        close = ["n_components"] if _OTHER_NAMES.get(name) == "n_components" else close
        hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
        raise UnknownOptionError(f"{name!r} is not an option of this call; {hint}")


def pick(keywords: Mapping[str, Any], record: Any) -> dict[str, Any]:
    """The keywords that are fields of `record`."""
    return {name: keywords[name] for name in keywords.keys() & record.__dataclass_fields__.keys()}


def reading_and_run(keywords: Mapping[str, Any]) -> tuple[ReadOptions, RunOptions]:
    return ReadOptions(**pick(keywords, ReadOptions)), RunOptions(**pick(keywords, RunOptions))


def split_call(keywords: Mapping[str, Any], allowed: Any) -> tuple[ReadOptions, RunOptions]:
    """Check a call's keywords and sort them into the reading and the run."""
    check_keywords(keywords, allowed)
    return reading_and_run(keywords)

"""Every option, declared once: its type, default, check and help line.

The declarations are `TypedDict`s, so that editors complete the keywords. The records that the code
passes around, the command line's flags and the docstrings are all made from them.
"""

import difflib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import field, fields, make_dataclass
from numbers import Integral, Real
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    get_args,
    get_origin,
)

import numpy as np

from .errors import OptionError, UnknownOptionError
from .sizes import parse_size

type Components = int | float | Literal["auto"] | None
type Data = Any  # a path, an array, or any other library's object
type Step = str | Mapping[str, Data] | Callable[[Data], Data]
type PathLike = str | os.PathLike[str]

AUTO_COMPONENTS = 50
MEDIAN_TOTAL = {"normalize_total": "median"}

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


class Check(NamedTuple):
    """A value that is not the default goes through `convert`, and must then be `valid`."""

    wanted: str = ""
    valid: Callable[[Data], object] = lambda value: True
    convert: Callable[[Data], object] = lambda value: value


class Option(NamedTuple):
    """`help` serves the command line too, so Python's spellings belong in `check.wanted`."""

    default: object
    help: str
    check: Check = Check()
    secret: bool = False


def _require(holds: object, name: str, value: object, wanted: str) -> None:
    if not holds:
        raise OptionError(f"{name}={value!r} is not valid; give {wanted}")


def _is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_between(value: object, low: float, high: float = math.inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low < value < high


def _is_components(k: object) -> bool:
    return k is None or _is_count(k) or _is_between(k, 0, 1) or (isinstance(k, str) and k == "auto")


def _step(step: Step) -> Step:
    if isinstance(step, Mapping) and set(step) == {"normalize_total"}:
        total = step["normalize_total"]
        if isinstance(total, str) and total == "median":
            return MEDIAN_TOTAL
        _require(_is_between(total, 0), "normalize_total", total, 'a positive number or "median"')
        return {"normalize_total": float(total)}
    known = callable(step) or (isinstance(step, str) and step in ("log1p", "l2"))
    _require(known, "preprocess", step, _STEPS.wanted)
    return step


def _steps(given: Step | list[Step] | None) -> tuple[Step, ...]:
    steps = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return tuple(map(_step, steps))


def _marks(given: object) -> tuple[object, ...]:
    marks = given if isinstance(given, Iterable) else [given]
    return tuple(np.asarray(mark).tolist() for mark in marks)


def _names(given: object) -> object:
    return tuple(given) if isinstance(given, list) else given


def _are_names(names: object) -> bool:
    listed = names if isinstance(names, tuple) else (names,)
    return bool(listed) and all(isinstance(name, str) for name in listed)


_COMPONENTS = Check(
    'a count of at least 1, a share of the variance between 0 and 1, None or "auto"', _is_components
)
_COUNT = Check("a count", _is_count)
_SEED = Check("an integer", lambda v: _is_count(v, 0))
_POSITIVE = Check("a positive number", lambda v: _is_between(v, 0))
_NOT_NEGATIVE = Check("0 or more", lambda v: _is_between(v, -1) and v >= 0)
_TOLERANCE = Check("0 < tol < 1", lambda v: _is_between(v, 0, 1))
_STEPS = Check('"log1p", "l2", {"normalize_total": 1e4} or a callable', convert=_steps)
_FEATURES = Check("a mask, slice, indices, names, or the name of a boolean column of `var`")
_SAMPLES = Check("a mask, slice, indices, names, or the name of a boolean column")
_FACTOR = Check("an array of shape (d,), one that broadcasts, a DataArray, or 'coslat'")
_NAMES = Check("a name, or a list of names", _are_names, _names)
_GROUPS = Check('1-D data, or the name of a column or coordinate, such as "time.month"')
_COVARIATES = Check("1-D data, a column's name, a list of these, or an (n, p) array")
_MARKS = Check("numbers, or () for none", lambda v: all(isinstance(m, Real) for m in v), _marks)
_DICT = Check("a dict", lambda v: isinstance(v, Mapping))
_SIZE = Check('bytes, or text such as "512MB"', convert=parse_size)
_JOBS = Check(
    "a count, or -1 for all cores",
    lambda jobs: jobs is None or _is_count(jobs),
    lambda jobs: None if isinstance(jobs, Integral) and jobs == -1 else jobs,
)
_CLIENT = Check(
    "a dask.distributed.Client, or False for local threads",
    lambda client: client is False or hasattr(client, "scheduler_info"),
)
_BAR = Check("True, False or a callable (done, total)", lambda v: callable(v) or type(v) is bool)
_DEVICE = Check('"cpu": streampca has no GPU kernels', "cpu".__eq__, str)


class _Components(TypedDict, total=False):
    n_components: Annotated[
        Components, Option("auto", "How many to keep (k); auto is min(n, d, 50).", _COMPONENTS)
    ]


class _Variances(TypedDict, total=False):
    ddof: Annotated[float, Option(1, "Variances divide by n less this.", _NOT_NEGATIVE)]
    preprocess: Annotated[
        Step | Sequence[Step] | None,
        Option((), "One or more steps on each row, in order, before features are chosen.", _STEPS),
    ]


class _Design(TypedDict, total=False):
    groups: Annotated[Data, Option(None, "Centre each group on its own mean.", _GROUPS)]
    covariates: Annotated[Data, Option(None, "Remove these columns' linear fit.", _COVARIATES)]


class ModelKeywords(_Variances, _Design, total=False):
    solver: Annotated[
        str,
        Option("auto", "covariance, gram, krylov or incremental; auto goes by the data's size."),
    ]
    center: Annotated[bool, Option(True, "Subtract each feature's mean.")]
    scale: Annotated[
        Literal[True, False, "poisson", "binomial"],
        Option(False, "Divide each feature by its standard deviation, or scale counts or calls."),
    ]
    whiten: Annotated[bool, Option(False, "Give the scores unit variance.")]
    clip: Annotated[
        float | None, Option(None, "Limit scaled values to ± this, in one more pass.", _POSITIVE)
    ]
    features: Annotated[Data, Option(None, "The features to use; all by default.", _FEATURES)]
    feature_factor: Annotated[Data, Option(None, "Multiplies each feature after scaling.", _FACTOR)]
    missing: Annotated[
        Literal["error", "mean", "drop_samples", "drop_features"],
        Option("error", "What to do with scattered gaps. Empty samples and features are left out."),
    ]
    sketch_size: Annotated[
        int | None, Option(None, "Directions kept by incremental; max(3k, k+50) if unset.", _COUNT)
    ]
    tol: Annotated[float | None, Option(None, "The relative error that krylov seeks.", _TOLERANCE)]
    max_passes: Annotated[int, Option(50, "The most passes that krylov may make.", _COUNT)]
    random_state: Annotated[int, Option(0, "The seed of krylov's starting directions.", _SEED)]


class ReadKeywords(TypedDict, total=False):
    dataset: Annotated[
        str | Sequence[str] | None,
        Option(None, "The array to read in a file of several; more go side by side.", _NAMES),
    ]
    sample_axes: Annotated[
        int | str | Sequence[int | str] | None,
        Option(None, "The axes that index samples, by number or name. The rest are features."),
    ]
    samples: Annotated[Data, Option(None, "The samples to use; all by default.", _SAMPLES)]
    sel: Annotated[
        Mapping[str, object] | None,
        Option(None, "Choose by coordinate on sample and feature axes, as xarray does.", _DICT),
    ]
    ids: Annotated[
        str | Sequence[str] | None,
        Option(None, "A table's columns that identify samples, and are no features.", _NAMES),
    ]
    stack: Annotated[
        Literal["samples", "features"],
        Option("samples", "Put several files one after another, or side by side."),
    ]
    unwritten: Annotated[
        Literal["error", "fill", "skip"],
        Option("error", "Refuse samples that have no stored chunk, read the fill value, or skip."),
    ]
    missing_values: Annotated[
        float | Sequence[float] | None,
        Option(None, "Stored values that mean missing, in place of those a file declares.", _MARKS),
    ]
    join: Annotated[
        Literal["exact", "inner", "outer", "override"],
        Option(
            "exact",
            "Keep the features that all stacked files have (inner) or that any has (outer). "
            "override lets parts differ in variable, units or level, or repeat times.",
        ),
    ]
    absent: Annotated[
        Literal["error", "zero", "mean"],
        Option("error", "What stands in for a model's features that the data lacks."),
    ]
    storage_options: Annotated[
        Mapping[str, object] | None,
        Option(None, "fsspec's settings for a remote store; never saved.", _DICT, secret=True),
    ]


class _Resources(TypedDict, total=False):
    memory: Annotated[
        int | str | None,
        Option(None, "A ceiling for each process; a quarter of the machine's by default.", _SIZE),
    ]
    n_jobs: Annotated[int | None, Option(None, "Local threads; one a core by default.", _JOBS)]
    client: Annotated[object, Option(None, "Where to run; the active client by default.", _CLIENT)]
    progress: Annotated[
        bool | Callable[[int, int | None], object] | None,
        Option(None, "Show the rows done; by default only on a terminal or in a notebook.", _BAR),
    ]
    device: Annotated[str, Option("cpu", "Where to compute.", _DEVICE)]


class _Weights(TypedDict, total=False):
    sample_weight: Annotated[Data, Option(None, "Each sample's weight; 3 counts it 3 times.")]


class _Fitting(_Weights, total=False):
    checkpoint: Annotated[PathLike | None, Option(None, "A file from which the same call resumes.")]
    precision: Annotated[
        Literal["auto", "float64"],
        Option("auto", "auto lets large dense fits use cheaper products, whose error is checked."),
    ]


class PassKeywords(ReadKeywords, _Resources, total=False): ...


class MapKeywords(PassKeywords, _Design, total=False): ...


class RegressKeywords(PassKeywords, _Fitting, total=False): ...


class FitKeywords(MapKeywords, _Fitting, total=False): ...


class StatsKeywords(_Variances, PassKeywords, _Weights, total=False): ...


class AllKeywords(ModelKeywords, FitKeywords, total=False): ...


_HINTS = _Components.__annotations__ | AllKeywords.__annotations__
OPTIONS: dict[str, Option] = {name: get_args(hint)[1] for name, hint in _HINTS.items()}
_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
TYPES: dict[str, object] = {name: get_args(hint)[0] for name, hint in _HINTS.items()}
# The values of those options that have only a few.
CHOICES: dict[str, tuple[object, ...]] = {
    name: (True, False) if kind is bool else get_args(kind)
    for name, kind in TYPES.items()
    if kind is bool or get_origin(kind) is Literal
}


def _checked(name: str, value: object) -> object:
    _, _, check, secret = OPTIONS[name]
    value = check.convert(value.item() if isinstance(value, np.generic) else value)
    if choices := CHOICES.get(name):
        listed = any(type(value) is type(choice) and value == choice for choice in choices)
        _require(listed, name, value, f"one of {choices}")
    _require(check.valid(value), name, "***" if secret else value, check.wanted)
    return value


class _Record:
    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not _DEFAULTS.get(name, value):
                vars(self)[name] = _checked(name, value)

    def given(self) -> dict[str, Data]:
        """The options that differ from their defaults."""
        values = ((each, getattr(self, each.name)) for each in fields(self))  # type: ignore[arg-type]
        return {f.name: v for f, v in values if type(v) is not type(f.default) or v != f.default}


def _record(*groups: type) -> Any:
    """A frozen dataclass of some declared options, which checks itself."""
    declared = [(name, OPTIONS[name]) for group in groups for name in group.__annotations__]
    members = [(n, TYPES[n], field(default=o.default, repr=not o.secret)) for n, o in declared]
    return make_dataclass("Options", members, bases=(_Record,), frozen=True, eq=False)


class ModelOptions(_record(_Components, ModelKeywords)):  # type: ignore[misc]
    """What is computed. Saved with the model and repeated by `transform`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        k, sketch = self.n_components, self.sketch_size
        if self.clip is not None:
            _require(
                self.scale is True,
                "clip",
                self.clip,
                "scale=True too: it limits standardised values",
            )
        if self.scale == "poisson":
            wanted = '"error" or "drop_samples": a gap leaves the sums for scale="poisson" unknown'
            _require(self.missing in ("error", "drop_samples"), "missing", self.missing, wanted)
        if sketch and isinstance(k, int):
            _require(sketch >= k, "sketch_size", sketch, f"a count of {k} or more")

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


class ReadOptions(_record(ReadKeywords)):  # type: ignore[misc]
    """Which part of the data is the matrix. Holds for one call."""

    def of_opening(self) -> list[str]:
        """The given options that cannot be applied to a source that is open already."""
        later = {"samples", "join", "absent", "storage_options"}
        later |= {"unwritten"} if self.unwritten == "skip" else set()
        return [name for name in self.given() if name not in later]


class RunOptions(_record(_Resources, _Fitting, _Design)):  # type: ignore[misc]
    """How a pass is made. Holds for one call."""


DEFAULT_READING, DEFAULT_RUN = ReadOptions(), RunOptions()


def check_keywords(keywords: Mapping[str, object], allowed: type, *more: str) -> None:
    """Refuse any keyword that is neither in the `TypedDict` called `allowed` nor in `more`."""
    for name in keywords.keys() - allowed.__annotations__.keys() - set(more):
        known, meant = sorted([*allowed.__annotations__, *more]), _OTHER_NAMES.get(name, name)
        close = difflib.get_close_matches(meant, {*known, "n_components"} - {name}, 1, 0.7)
        hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
        raise UnknownOptionError(f"{name!r} is not an option of this call; {hint}")


def pick(keywords: Mapping[str, object], record: type) -> dict[str, Data]:
    """The keywords that are fields of `record`."""
    return {name: value for name, value in keywords.items() if hasattr(record, name)}


def split_call(
    keywords: Mapping[str, object], allowed: type, *more: str
) -> tuple[ReadOptions, RunOptions]:
    """Check a call's keywords, and pick those of the reading and of the run."""
    if not keywords:
        return DEFAULT_READING, DEFAULT_RUN
    check_keywords(keywords, allowed, *more)
    reading, run = pick(keywords, ReadOptions), pick(keywords, RunOptions)
    return ReadOptions(**reading) if reading else DEFAULT_READING, RunOptions(**run)


def _entry(name: str) -> str:
    default, text, check, _ = OPTIONS[name]
    choices = "{" + ", ".join(map(repr, CHOICES[name])) + "}, " if name in CHOICES else ""
    wanted = f"\n    Give {check.wanted}." if check.wanted else ""
    return f"{name} : {choices}default {default!r}\n    {text}{wanted}"


def documented[Documented](keywords: type, *more: str) -> Callable[[Documented], Documented]:
    """Put some options' entries in place of the line `{options}` in a numpydoc docstring."""

    def fill(public: Documented) -> Documented:
        entries = "\n".join(map(_entry, (*more, *keywords.__annotations__)))
        public.__doc__ = inspect.cleandoc(public.__doc__ or "").replace("{options}", entries)
        return public

    return fill

"""PCA of data larger than memory.

>>> import numpy as np, streampca
>>> X = np.random.default_rng(0).normal(size=(1000, 20))
>>> streampca.fit(X, 3).transform(X).shape
(1000, 3)

A path such as "data.zarr" goes wherever X does. Begin with `help(streampca.fit)`.
"""

from importlib import import_module
from types import ModuleType

from .api import Stats, fit, plan, stats, variable_features
from .api import open as open
from .errors import (
    ConvergenceError,
    DataError,
    MemoryLimitError,
    NotFittedError,
    NotFoundError,
    OptionError,
    OutputExistsError,
    PrecisionError,
    ReadError,
    StreamPCAError,
    WriteError,
)
from .estimator import StreamingPCA, load, merge
from .model.results import Info
from .regression import Regression, regress
from .solvers.planning import Plan
from .sources.source import Source

__version__ = "0.1.0"

# `open` is left out so that a star import does not hide the builtin.
__all__ = [
    "ConvergenceError",
    "DataError",
    "Info",
    "MemoryLimitError",
    "NotFittedError",
    "NotFoundError",
    "OptionError",
    "OutputExistsError",
    "Plan",
    "PrecisionError",
    "ReadError",
    "Regression",
    "Source",
    "Stats",
    "StreamPCAError",
    "StreamingPCA",
    "WriteError",
    "fit",
    "load",
    "merge",
    "plan",
    "regress",
    "stats",
    "variable_features",
]


def __getattr__(name: str) -> ModuleType:
    """The leaves, whose imports are slow, load when they are first named."""
    if name in ("plot", "report", "sklearn"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""What can be read from a `StreamingPCA`: its options, and its results."""

import copy
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ..errors import NotFittedError, OptionError
from ..kernels.dense import read_only
from ..options import OPTIONS, Data, ModelOptions, Step
from . import streams
from .fitting import Fitted
from .results import Info, Model

Array = np.ndarray

_IMMUTABLE = (str, int, float, type(None))


def _copied(value: Data) -> Data:
    if isinstance(value, tuple):
        return tuple(item if callable(item) else _copied(item) for item in value)
    try:
        return copy.deepcopy(value)
    except TypeError:  # an open dataset
        return np.array(value)


def unshared(options: ModelOptions) -> ModelOptions:
    """The same options, in arrays and dicts that nobody else holds."""
    duplicate = object.__new__(type(options))  # not made anew, which would check it again
    for name, value in vars(options).items():
        duplicate.__dict__[name] = value if isinstance(value, _IMMUTABLE) else _copied(value)
    return duplicate


def _option(name: str) -> property:
    def refuse(self: Attributes, value: object) -> None:
        raise OptionError(f"{name} is fixed once a model is made; make a new StreamingPCA")

    return property(
        lambda self: _copied(getattr(self._options, name)), refuse, doc=OPTIONS[name].help
    )


def _result(name: str, doc: str) -> Any:
    def get(self: Attributes) -> object:
        value = getattr(self._model, name)
        return read_only(value) if isinstance(value, np.ndarray) else value

    return property(get, doc=doc)


class Attributes:
    """The read-only half of `StreamingPCA`. A stream's results are solved when first read."""

    _options: ModelOptions
    _fitted: Fitted | None
    _reading: AbstractContextManager[object]  # held to read the state, and to replace `_fitted`

    @property
    def options(self) -> ModelOptions:
        """All the model's options."""
        return unshared(self._options)

    def changed_options(self) -> dict[str, Data]:
        """The options that differ from their defaults.

        Returns
        -------
        dict
            Each one's value, by its keyword.
        """
        return self.options.given()

    @property
    def _seen(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError("the model has seen no data yet; call fit or partial_fit first")
        return self._fitted

    @property
    def _model(self) -> Model:
        with self._reading:
            return streams.solved(self._seen, self._options)

    components_: Array = _result("components", "(k, d) orthonormal rows; zero in unused features.")
    explained_variance_: Array = _result("explained_variance", "(k,) variances, largest first.")
    explained_variance_ratio_: Array = _result("explained_variance_ratio", "(k,) shares of all.")
    singular_values_: Array = _result("singular_values", "(k,) of the centred, scaled data.")
    noise_variance_: float = _result("noise_variance", "The mean of the variances left out.")
    mean_: Array = _result("mean", "(d,) after `preprocess`, before scaling; NaN where unused.")
    var_: Array = _result("var", "(d,) with `ddof`, before scaling; NaN in unused features.")
    scale_: Array = _result("scale", "(d,) what each feature is divided by; ones without `scale`.")
    feature_mask_: Array = _result("feature_mask", "(d,) the features that are used.")

    @property
    def info_(self) -> Info:
        """How the model was computed, and how good it is."""
        info = self._model.info
        if info.residuals is None:
            return info
        return replace(info, residuals=read_only(info.residuals))

    @property
    def preprocess_(self) -> tuple[Step, ...]:
        """The steps of `preprocess`, with the number that the fit found for "median"."""
        return _copied(self._seen.features.preprocess or self._options.preprocess)

    @property
    def n_components_(self) -> int:
        """k, the number of components."""
        return len(self._model.components)

    @property
    def n_features_in_(self) -> int:
        """d, the number of features, used or not."""
        return self._seen.features.total

    @property
    def n_samples_seen_(self) -> int:
        """The rows used, whatever their weights."""
        state = self._seen.state
        return state.rows if state else self._model.n_samples_seen

    @property
    def feature_shape_(self) -> tuple[int, ...]:
        """The axes that were flattened into d."""
        return self._seen.features.labels.shape

    @property
    def feature_names_in_(self) -> Array:
        """(d,) names. Exists only if the data named its features."""
        if self._seen.features.names is None:
            raise AttributeError("the data that this model was fitted on did not name its features")
        return self._seen.features.names.copy()


for _each in fields(ModelOptions):
    setattr(Attributes, _each.name, _option(_each.name))

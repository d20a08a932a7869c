"""The options that refer to features, resolved against a data set's own."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .errors import DataError, OptionError, listing
from .io.labels import Labels, first_difference
from .io.objects import is_a
from .io.source import Source, selection

Array = np.ndarray


def _broadcast(value: Any, labels: Labels, option: str) -> Array:
    """One value for each feature, from an array over all or some of the feature axes."""
    if (
        is_a(value, "pandas", "Series")
        and labels.names is not None
        and set(labels.names) <= set(value.index)
    ):
        value = value if list(value.index) == list(labels.names) else value.loc[labels.names]
    if is_a(value, "xarray", "DataArray"):
        if not set(value.dims) <= set(labels.dims):
            raise OptionError(
                f"{option} has the axes {value.dims}, but the features have {labels.dims}"
            )
        for dim in value.dims:
            own = labels.coordinate(dim)
            if (
                own
                and dim in value.coords
                and first_difference(own.values, value[dim].values) is not None
            ):
                raise OptionError(
                    f"{option} has other {dim!r} coordinates than the data, or another order"
                )
        value = value.expand_dims([dim for dim in labels.dims if dim not in value.dims]).transpose(
            *labels.dims
        )
    values = np.asarray(value)
    width = math.prod(labels.shape)
    if values.shape == (width,):
        return values
    if values.ndim != len(labels.shape) or any(
        n not in (1, m) for n, m in zip(values.shape, labels.shape, strict=True)
    ):
        raise OptionError(
            f"{option} has shape {values.shape}; it needs ({width},), or as many axes as the features' "
            f"{labels.shape}, each of that length or 1"
        )
    return np.broadcast_to(values, labels.shape).ravel()


def positions(names: Array, wanted: Array, where: str) -> Array:
    """Where each wanted name is among `names`."""
    places: dict[str, int] = {}
    for at, name in enumerate(names):
        places[name] = -1 if name in places else at
    if absent := [repr(str(name)) for name in wanted if name not in places]:
        raise DataError(
            f"{where} lacks {len(absent)} of the features that are needed: {listing(absent)}"
        )
    if repeated := [repr(str(name)) for name in wanted if places[name] < 0]:
        raise DataError(
            f"{where} has several features named {listing(repeated)}; make the names unique"
        )
    return np.array([places[name] for name in wanted], np.intp)


def _chosen(choice: Any, source: Source, labels: Labels) -> Array:
    values = np.asarray(choice if not isinstance(choice, set) else list(choice))
    if isinstance(choice, str | slice):
        chosen = np.asarray(selection(choice, [source.features], "features"))
    elif values.dtype == bool:
        chosen = np.flatnonzero(_broadcast(choice, labels, "features"))
    elif values.dtype.kind in "UOT":
        if labels.names is None:
            raise OptionError(f"features gives names, but {source.name} does not name its features")
        chosen = positions(labels.names, values, source.name)
    else:
        chosen = np.asarray(selection(choice, [labels], "features"))
    if not len(chosen):
        raise OptionError("features selects nothing")
    return np.unique(chosen)


@dataclass(eq=False)
class Features:
    """A model's features: all their labels, the rising `chosen` ones, and those ones' `factor`."""

    labels: Labels
    chosen: Array | None = None
    factor: Array | None = None

    @classmethod
    def of(cls, source: Source, choice: Any, factor: Any) -> "Features":
        features = cls(source.features.loaded())
        if choice is not None:
            chosen = _chosen(choice, source, features.labels)
            features.chosen = chosen if len(chosen) < features.total else None
        if factor is not None:
            values = features.narrow(_broadcast(factor, features.labels, "feature_factor"))
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                raise OptionError(
                    "feature_factor must be finite numbers. For √cos(latitude), clip the cosine at 0: "
                    "rounding makes it negative at the poles"
                )
            features.factor = values.astype(np.float64)
        return features

    @cached_property
    def total(self) -> int:
        return math.prod(self.labels.shape)

    @cached_property
    def names(self) -> Array | None:
        return self.labels.names

    @property
    def width(self) -> int:
        return self.total if self.chosen is None else len(self.chosen)

    def narrow(self, values: Array) -> Array:
        return values if self.chosen is None else values[..., self.chosen]

    def widen(self, values: Array, fill: float) -> Array:
        if self.chosen is None:
            return values
        out = np.full((*values.shape[:-1], self.total), fill, values.dtype)
        out[..., self.chosen] = values
        return out

    def columns_in(self, source: Source, needed: Array | None) -> Array | None:
        """Where the `needed` features (None for all) are in other data: by name, if both have names."""
        theirs = source.features.loaded() if source.features.coords else source.features
        if self.names is not None and (names := theirs.names) is not None:
            if not np.array_equal(names, self.names):
                return positions(
                    names, self.names if needed is None else self.names[needed], source.name
                )
        elif source.shape[1] != self.total:
            raise DataError(
                f"{source.name} has {source.shape[1]} features, but the model has {self.total}"
            )
        elif len(theirs.shape) == len(self.labels.shape) and (
            difference := self.labels.difference(theirs)
        ):
            raise DataError(
                f"the features of the model and of {source.name} differ: they have {difference}"
            )
        return needed

    def difference(self, other: "Features") -> str | None:
        if difference := self.labels.difference(other.labels):
            return f"features: they have {difference}"
        for name, mine, theirs in (
            ("features", self.chosen, other.chosen),
            ("feature_factor", self.factor, other.factor),
        ):
            if not np.array_equal(mine, theirs):  # type: ignore[arg-type]
                return name
        return None

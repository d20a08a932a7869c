"""The options that refer to features, resolved against a data set's own."""

import math
from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .errors import DataError, OptionError, listing
from .io.foreign import is_a
from .io.labels import Coordinate, Labels, first_difference
from .io.memory import plain_array
from .io.nodes import as_text
from .io.objects import coordinates_of
from .io.source import Source, selection

Array = np.ndarray


def _plain(value: Any) -> Array:
    """As a NumPy array. A gap is False in a mask, and NaN among numbers."""
    if is_a(value, "pandas", "Series") and value.dtype.kind == "b":
        return value.to_numpy(bool, na_value=False)
    if is_a(value, "numpy.ma", "MaskedArray") and value.dtype == bool:
        return value.filled(False)
    return plain_array(list(value) if isinstance(value, Set) else value)


def _by_name(value: Any, labels: Labels, option: str) -> Array:
    """A DataArray's values with the features' axes, given that its coordinates are theirs."""
    if not set(value.dims) <= set(labels.dims):
        raise OptionError(
            f"{option} has the axes {value.dims}, but the features have {labels.dims}"
        )
    for given in coordinates_of(value):
        own = labels.coordinate(given.name)
        if own and first_difference(own.values, given.loaded(labels.dims).values) is not None:
            raise OptionError(
                f"{option} has other {given.name!r} coordinates than the data, or another order; "
                "align it with its sel or reindex_like"
            )
    absent = [dim for dim in labels.dims if dim not in value.dims]
    return value.expand_dims(absent).transpose(*labels.dims).values


def _own_names(value: Any) -> Array | None:
    """The text that labels a Series, or a DataArray of one axis."""
    if is_a(value, "pandas", "Series"):
        return Labels(value.shape, ("",), (Coordinate("", ("",), value.index),)).names
    if is_a(value, "xarray", "DataArray"):
        return Labels(value.shape, value.dims, tuple(coordinates_of(value))).names
    return None


def _broadcast(value: Any, labels: Labels, option: str) -> Array:
    """One value for each feature, from an array over all or some of the feature axes."""
    values, width = _plain(value), math.prod(labels.shape)
    if (given := _own_names(value)) is not None and (names := labels.names) is not None:
        return values if np.array_equal(given, names) else values[positions(given, names, option)]
    if is_a(value, "xarray", "DataArray") and labels.has_named_axes:
        values = _by_name(value, labels, option)
    if values.shape == (width,):
        return values
    sizes = zip(values.shape, labels.shape, strict=False)
    if values.ndim != len(labels.shape) or any(size not in (1, full) for size, full in sizes):
        raise OptionError(
            f"{option} has shape {values.shape}; it needs ({width},), or as many axes as the "
            f"features' {labels.shape}, each of that length or 1"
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
    values = _plain(choice)
    if isinstance(choice, str | slice):
        chosen = np.asarray(selection(choice, [source.features], "features"))
    elif values.dtype == bool:
        chosen = np.flatnonzero(_broadcast(choice, labels, "features"))
    elif values.dtype.kind in "SUOT":
        if labels.names is None:
            raise OptionError(f"features gives names, but {source.name} does not name its features")
        chosen = positions(labels.names, as_text(values).ravel(), source.name)
    else:
        chosen = np.asarray(selection(values, [labels], "features"))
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
                    "feature_factor must be finite numbers. For √cos(latitude), clip the cosine "
                    "at 0: rounding makes it negative at the poles"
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
        """Where the `needed` features (None for all) are in other data, by name if possible."""
        theirs = source.features.loaded()
        if self.names is not None and (names := theirs.names) is not None:
            if np.array_equal(names, self.names):
                return needed
            wanted = self.names if needed is None else self.names[needed]
            return positions(names, wanted, source.name)
        if source.shape[1] != self.total:
            raise DataError(
                f"{source.name} has {source.shape[1]} features, but the model has {self.total}"
            )
        # Flattened features may stand for a grid, and a grid for them.
        comparable = len(theirs.shape) == len(self.labels.shape)
        if comparable and (difference := self.labels.difference(theirs)):
            raise DataError(
                f"the features of the model and of {source.name} differ: they have {difference}"
            )
        return needed

    def used_in(self, source: Source | None, mask: Array) -> Array | None:
        """Where the features of a mask over all of them are in other data, or in a plain array."""
        needed = None if mask.all() else np.flatnonzero(mask)
        return self.columns_in(source, needed) if source else needed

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

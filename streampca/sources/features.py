"""The options that refer to features, resolved against a data set's own."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..errors import DataError, OptionError, listing
from ..formats.cf import certainty
from ..formats.foreign_labels import labelled
from ..formats.labels import Coordinate, Labelled, Labels
from ..options import Data, ModelOptions, Step
from ..storage.nodes import as_text
from .alignment import align, positions
from .selections import as_array, flag, selection
from .source import Source
from .steps import Steps
from .variants import are_variants, matched

Array = np.ndarray


def _broadcast(value: Data, labels: Labels, option: str) -> Array:
    """One value for each feature, from an array over all or some of the feature axes."""
    given = labelled(value)
    values = given.values
    if (places := align(given.labels, labels, option, "features")) is not None:
        return values.ravel()[places]
    if values.shape == (labels.size,):
        return values
    sizes = zip(values.shape, labels.shape, strict=False)
    if values.ndim != len(labels.shape) or any(size not in (1, full) for size, full in sizes):
        raise OptionError(
            f"{option} has shape {values.shape}; it needs ({labels.size},), or as many axes as the "
            f"features' {labels.shape}, each of that length or 1"
        )
    return np.broadcast_to(values, labels.shape).ravel()


def _root_cosines(latitude: Coordinate, labels: Labels) -> Array:
    angles = latitude.load().astype(np.float64)
    angles = np.rad2deg(angles) if latitude.attrs.get("units", "").startswith("rad") else angles
    if (np.abs(angles) > 90.001).any():
        raise DataError(f"the latitude {latitude.name!r} reaches {np.nanmax(np.abs(angles)):g}°")
    roots = np.sqrt(np.clip(np.cos(np.deg2rad(angles)), 0, 1))
    return np.broadcast_to(labels.spread(roots, latitude), labels.shape).ravel()


def _coslat(labels: Labels) -> Array:
    """√cos(latitude). Variables on staggered grids each have their own, and NaN in the others."""
    surest = max((certainty(c, "latitude") for c in labels.coords), default=0)
    found = [c for c in labels.coords if 0 < certainty(c, "latitude") == surest]
    roots = np.array([_root_cosines(latitude, labels) for latitude in found])
    if not found or np.isfinite(roots).sum(axis=0).max() > 1:
        names = listing(repr(c.name) for c in found or labels.coords) or "none"
        raise OptionError(
            f'feature_factor="coslat" needs one latitude in the features\' coordinates, but they '
            f"have {'several' if found else 'only these'}: {names}. Give the factor as an array"
        )
    return np.fmax.reduce(roots)


def _present(own: Labels, theirs: Labels) -> Array:
    """Which of some features along one axis the others include."""
    mine, others = ([c.keys.tolist() for c in each.index(each.dims[0])] for each in (own, theirs))
    known = set(zip(*others, strict=True))
    return np.array([label in known for label in zip(*mine, strict=True)], bool)


def _flagged(name: str, source: Source) -> Array:
    mask, *others = (flag(name, f, "features") for f in source.other_features or [source.features])
    if not all(np.array_equal(mask, other) for other in others):
        raise DataError(
            f"the files of {source.name} disagree on the column {name!r}; "
            "give `features` as one mask or list of names"
        )
    return mask


def _chosen(choice: Data, source: Source, labels: Labels) -> Array:
    values = labelled(choice).values
    if isinstance(choice, str):
        chosen = np.flatnonzero(_flagged(choice, source))
    elif values.dtype == bool:
        chosen = np.flatnonzero(_broadcast(choice, labels, "features"))
    elif values.dtype.kind in "SUOT" and not isinstance(choice, slice):
        if labels.names is None:
            raise OptionError(f"features gives names, but {source.name} does not name its features")
        chosen = positions([labels.names], [as_text(values).ravel()], source.name, "features")
    else:
        chosen = as_array(selection(choice, [labels], "features"))
    if not len(chosen):
        raise OptionError("features selects nothing")
    return np.unique(chosen)


def _goes_by_name(labels: Labels) -> bool:
    """Whether the order of features is arbitrary, unlike that of a grid or a spectrum."""
    if len(labels.dims) != 1 or not (index := labels.index(labels.dims[0])):
        return False
    return labels.dims == ("column",) or any(each.keys.dtype == object for each in index)


@dataclass(eq=False)
class Features:
    """A model's features: all their labels, the rising `chosen` ones, and those ones' `factor`."""

    labels: Labels
    chosen: Array | None = None
    factor: Array | None = None
    preprocess: tuple[Step, ...] = ()  # in place of the option, once a fit has found its medians

    @classmethod
    def of(cls, source: Source, choice: Data, factor: Data) -> Features:
        features = cls(source.features.loaded())
        if choice is not None:
            chosen = _chosen(choice, source, features.labels)
            features.chosen = chosen if len(chosen) < features.total else None
        return features if factor is None else features.with_factor(factor)

    def with_factor(self, factor: Data) -> Features:
        if factor is None:
            return replace(self, factor=None)
        if isinstance(factor, str) and factor == "coslat":
            factor = _coslat(self.labels)
        values = self.narrow(_broadcast(factor, self.labels, "feature_factor"))
        if values.dtype.kind not in "biuf" or np.isinf(values).any():
            raise OptionError("feature_factor must be finite numbers")
        return replace(self, factor=values.astype(np.float64))

    @cached_property
    def total(self) -> int:
        return self.labels.size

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

    def columns_in(
        self, source: Source, needed: Array | None, lenient: bool = False
    ) -> Array | None:
        """Where the `needed` features (None for all) are in other data, by label if possible.

        If `lenient`, named features that it lacks are at -1.
        """
        own, theirs = self.labels, source.features
        unlabelled = not (theirs.coords or theirs.quantity)
        if unlabelled and own.shape == theirs.shape and len(own.shape) == 1:
            return needed
        theirs = theirs.loaded()
        if are_variants(own) and are_variants(theirs):
            return matched(own, theirs, needed, source.name, lenient).columns
        if difference := own.other_quantity(theirs):
            raise DataError(
                f"the model and {source.name} differ in {difference}. "
                'If that is meant, pass join="override"'
            )
        same_rank = len(own.shape) == len(theirs.shape)
        difference = own.difference(theirs) if same_rank else None
        # A stacked axis may stand for a grid, and a grid for it.
        restacked = not same_rank and any(c.is_level for c in (*own.coords, *theirs.coords))
        if restacked or (difference and _goes_by_name(own) and _goes_by_name(theirs)):
            wanted = own if needed is None else own.at(needed)
            if lenient and not restacked and (present := _present(wanted, theirs)).any():
                found = np.full(wanted.size, -1)
                wanted = wanted.at(np.flatnonzero(present))
                found[present] = align(theirs, wanted, source.name, "features")
                return found
            try:
                if (places := align(theirs, wanted, source.name, "features")) is not None:
                    return places
            except DataError as error:
                remedy = '. With absent="zero" or "mean", those values stand in for them'
                raise DataError(
                    f"{error}{remedy * (' lacks ' in str(error) and not lenient)}"
                ) from None
        if source.shape[1] != self.total:
            wider = bool(own.coords) and source.shape[1] > self.total
            raise DataError(
                f"{source.name} has {source.shape[1]} features, but the model has {self.total}"
                + ". If the fit had `sel`, give it here too" * wider
            )
        if difference:
            raise DataError(
                f"the features of the model and of {source.name} differ: they have {difference}"
            )
        return needed

    def steps(
        self, source: Source, options: ModelOptions, needed: Array | None, absent: str = "error"
    ) -> Steps:
        """What turns other data into the preprocessed `needed` features, absent ones as zeros."""
        preprocess, lenient = self.preprocess or options.preprocess, absent != "error"
        steps = Steps(preprocess, None, options.scale == "poisson", logged=source.logged)
        by_value = not preprocess or all(step == "log1p" for step in preprocess)
        if are_variants(self.labels) and are_variants(source.features):
            wanted = needed if by_value else None
            found = matched(self.labels, source.features, wanted, source.name, lenient)
            columns = found.columns if by_value or needed is None else found.columns[needed]
            steps.columns = None if np.array_equal(columns, np.arange(source.shape[1])) else columns
            steps.flipped = found.columns[found.flipped] if found.flipped.any() else None
        else:
            steps.columns = self.columns_in(source, needed, lenient)
        if by_value:
            return steps
        try:
            places = self.columns_in(source, None, lenient)
        except DataError as error:
            raise DataError(
                f"preprocess works on whole rows, so it needs even the unused features: {error}"
            ) from None
        if places is None or not any(map(callable, preprocess)):
            return steps
        order = np.concatenate([places, np.setdiff1d(np.arange(source.shape[1]), places)])
        return replace(
            steps, order=order, columns=np.arange(self.total) if needed is None else needed
        )

    def absent_in(self, source: Source, needed: Array | None) -> Array:
        """Which of the `needed` features other data lacks."""
        places = self.columns_in(source, needed, lenient=True)
        return np.flatnonzero(False if places is None else places < 0)

    def labelled_factor(self) -> Labelled | Array | None:
        """`feature_factor` in a form that follows the labels of whatever is fitted next."""
        if self.factor is None:
            return None
        values = self.widen(self.factor, 1)
        shaped = Labelled(values.reshape(self.labels.shape), self.labels)
        return shaped if self.labels.coords else values

    def difference(self, other: Features) -> str | None:
        if difference := self.labels.difference(other.labels):
            return f"features: they have {difference}"
        if difference := self.labels.other_quantity(other.labels):
            return difference
        if self.preprocess != other.preprocess:
            return (
                f"the median total: {list(self.preprocess)} and {list(other.preprocess)}. "
                "Give normalize_total the same number in both"
            )
        pairs = (self.chosen, other.chosen), (self.factor, other.factor)
        for name, (mine, theirs) in zip(("features", "feature_factor"), pairs, strict=True):
            if not np.array_equal(np.asarray(mine, float), np.asarray(theirs, float), True):
                return name
        return None

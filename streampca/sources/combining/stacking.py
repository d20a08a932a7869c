"""Sources one after another, given that they measure the same thing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...errors import DataError, UnsupportedDataError
from ...formats.labels import Coordinate, Labels
from ...formats.tables.columns import DIMS
from ..lazy import LazySource
from ..source import Source
from ..stored import StoredSource
from ..variants import are_variants
from .joins import joined

OVERRIDE = 'If that is meant, as for the members of an ensemble, pass join="override"'
JOIN = '. To match them by name, pass join="inner" or join="outer"'
BESIDE = '. If they hold the same people, as with a file for each chromosome, pass stack="features"'


def _common_features(sources: Sequence[Source], override: bool) -> Labels:
    """The most fully labelled features, which all the others must agree with."""
    fullest = max(sources, key=lambda source: len(source.features.coords))
    features = fullest.features.loaded()
    measured: dict[str, Source] = {}
    for source in sources:
        own = source.features
        if own is not fullest.features and (difference := features.difference(own.loaded())):
            remedy = BESIDE * are_variants(features) + JOIN * (features.names is not None)
            raise DataError(
                f"{fullest.name} and {source.name} cannot be stacked: "
                f"their features have {difference}{remedy}"
            )
        for key in own.quantity:
            first = measured.setdefault(key, source)
            if not override and (difference := first.features.other_quantity(own)):
                raise DataError(
                    f"{first.name} and {source.name} cannot be stacked: they differ in "
                    f"{difference}. {OVERRIDE}"
                )
    values = {key: {s.features.quantity.get(key) for s in sources} - {None} for key in measured}
    shared = {key: str(*found) for key, found in values.items() if len(found) == 1}
    return replace(fullest.features, quantity=shared)


def _times(labels: Labels) -> list[Coordinate]:
    """The coordinates of time that could tell a part's samples apart."""
    others = () if labels.dims == DIMS[:1] else labels.coords  # a table's dates may well repeat
    indexes = [c for dim in labels.dims for c in labels.index(dim)] or others
    found = [c for c in indexes if c.is_time and len(c.dims) <= 1]
    return found if all(c.dims == found[0].dims and _unit(c) for c in found) else []


def _unit(time: Coordinate) -> str | None:
    """Units without dates, such as months, compare only with themselves."""
    kind, units = time.keys.dtype.kind, time.attrs.get("units", "")
    return "dates" if kind == "M" else units if kind in "iuf" and " since " in units else None


def _repeats(keys: Sequence[np.ndarray]) -> np.ndarray:
    """The earlier and the later position of each repeat. A label has a value in each array."""
    order = np.lexsort(keys)
    same = np.all([each[order[1:]] == each[order[:-1]] for each in keys], axis=0)
    return np.array([order[:-1][same], order[1:][same]])


def _check_times(sources: Sequence[Source]) -> None:
    by_units: dict[tuple[str | None, ...], list[tuple[int, list[np.ndarray]]]] = {}
    for number, source in enumerate(sources):
        # If it has chosen rows, the caller has picked its samples.
        for times in map(_times, source.sample_labels if source.chosen is None else ()):
            keys = [time.keys.ravel() for time in times]
            keys = [k.astype("M8[us]").view("i8") if k.dtype.kind == "M" else k for k in keys]
            if keys and not _repeats(keys).size:
                by_units.setdefault(tuple(map(_unit, times)), []).append((number, keys))
    for parts in by_units.values():
        numbers, columns = zip(*parts, strict=True)
        owners = np.repeat(numbers, [len(keys[0]) for keys in columns])
        earlier, later = owners[_repeats([np.concatenate(c) for c in zip(*columns, strict=True)])]
        if (across := earlier != later).any():
            second = later[across].min()
            firsts = earlier[across & (later == second)]
            raise DataError(
                f"{sources[firsts[0]].name} and {sources[second].name} cannot be stacked: they "
                f"have {(firsts == firsts[0]).sum()} of their times in common. {OVERRIDE}"
            )


def stack(sources: Sequence[Source], join: str) -> Source:
    """With "override", they may differ in variable, units and level, and repeat times."""
    if len(sources) == 1:
        return sources[0]
    if any(isinstance(source, LazySource) for source in sources):
        raise UnsupportedDataError(
            "a list cannot stack Dask arrays; join them with dask.array.concatenate, "
            "or pass iter(list)"
        )
    override = join == "override"
    sources = joined(sources, join) if join in ("inner", "outer") else sources
    features = _common_features(sources, override)
    if not override:
        _check_times(sources)
    stacked = StoredSource(
        [part for source in sources for part in source.parts],
        [labels for source in sources for labels in source.sample_labels],
        features,
        epsilon=max(source.epsilon for source in sources),
        files=tuple(file for source in sources for file in source.files),
        other_features=[each for s in sources for each in s.other_features or [s.features]],
        logged=max(source.logged for source in sources),
    )
    if all(source.chosen is None for source in sources):
        return stacked
    starts = itertools.accumulate((source.stored_rows for source in sources), initial=0)
    return stacked.with_rows(
        np.concatenate([s.rows_in_order() + at for s, at in zip(sources, starts, strict=False)])
    )

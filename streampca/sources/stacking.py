"""Sources one after another, given that they measure the same thing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import DataError, UnsupportedDataError
from ..formats.labels import Labels
from .lazy import LazySource
from .source import Source
from .stored import StoredSource

OVERRIDE = 'If that is meant, as for the members of an ensemble, pass join="override"'


def _common_features(sources: Sequence[Source], override: bool) -> Labels:
    """The most fully labelled features, which all the others must agree with."""
    fullest = max(sources, key=lambda source: len(source.features.coords))
    features = fullest.features.loaded()
    measured: dict[str, Source] = {}
    for source in sources:
        own = source.features
        if own is not fullest.features and (difference := features.difference(own.loaded())):
            raise DataError(
                f"{fullest.name} and {source.name} cannot be stacked: "
                f"their features have {difference}"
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


def _times(labels: Labels) -> set[tuple[object, ...]]:
    """The instants that tell a part's samples apart; none if they do not."""
    indexes = [c for dim in labels.dims for c in labels.index(dim)] or labels.coords
    found = [c for c in indexes if c.is_time and len(c.dims) <= 1]
    keys = [c.keys.astype("M8[us]") if c.keys.dtype.kind == "M" else c.keys for c in found]
    if not found or any(c.dims != found[0].dims for c in found):
        return set()
    # Units without dates, such as months, compare only with themselves.
    units = [c.attrs.get("units", "") * (c.keys.dtype.kind != "M") for c in found]
    if any(
        c.keys.dtype.kind != "M" and " since " not in u for c, u in zip(found, units, strict=True)
    ):
        return set()
    times = {(*each, *units) for each in zip(*(k.ravel().tolist() for k in keys), strict=True)}
    return times if len(times) == keys[0].size else set()


def _check_times(sources: Sequence[Source]) -> None:
    seen: dict[tuple[object, ...], str] = {}
    for source in sources:
        if source.chosen is not None:  # the caller has picked its samples
            continue
        times = set().union(*map(_times, source.sample_labels))
        if repeated := times & seen.keys():
            time = min(repeated, key=str)
            raise DataError(
                f"{seen[time]} and {source.name} cannot be stacked: they have {len(repeated)} "
                f"of their times in common. {OVERRIDE}"
            )
        seen.update(dict.fromkeys(times, source.name))


def stack(sources: Sequence[Source], override: bool) -> Source:
    """With `override`, they may differ in variable, units and level, and repeat times."""
    if len(sources) == 1:
        return sources[0]
    if any(isinstance(source, LazySource) for source in sources):
        raise UnsupportedDataError(
            "a list cannot stack Dask arrays; join them with dask.array.concatenate, "
            "or pass iter(list)"
        )
    features = _common_features(sources, override)
    if not override:
        _check_times(sources)
    stacked = StoredSource(
        [part for source in sources for part in source.parts],
        [labels for source in sources for labels in source.sample_labels],
        features,
        epsilon=max((source.epsilon or 0 for source in sources), default=0) or None,
        files=tuple(file for source in sources for file in source.files),
        other_features=[each for s in sources for each in s.other_features or [s.features]],
        logged=any(source.logged for source in sources),
    )
    if all(source.chosen is None for source in sources):
        return stacked
    starts = itertools.accumulate((source.stored_rows for source in sources), initial=0)
    return stacked.with_rows(
        np.concatenate([s.rows_in_order() + at for s, at in zip(sources, starts, strict=False)])
    )

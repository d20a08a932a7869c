"""Giving stacked sources the same features: those that all of them name, or that any does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ...errors import DataError, listing, needing
from ...formats.labels import Coordinate, Deferred, Labels, concatenated
from ...options import Data
from ..source import Source
from .reindexed import ReindexedPart


def _index(source: Source, join: str) -> Data:
    with needing("pandas", f'join="{join}" matches names with pandas'):
        import pandas as pd
    labels = source.features
    if len(labels.dims) != 1 or not (levels := labels.index(labels.dims[0])):
        raise DataError(
            f'join="{join}" matches features by their names along one axis, which {source.name} '
            "does not have. For a grid, choose a common region with `sel`"
        )
    keys = [level.keys for level in levels]
    return pd.Index(keys[0]) if len(keys) == 1 else pd.MultiIndex.from_arrays(keys)


def _column_at(column: Coordinate, places: np.ndarray) -> np.ndarray:
    values = column.load()[places]
    return np.where(places < 0, np.zeros_like(values), values)


def _with_features(source: Source, joint: Labels, places: np.ndarray, fill: float) -> Source:
    own, present = source.features, np.flatnonzero(places >= 0)
    if difference := joint.at(present).difference(own.at(places[present])):
        raise DataError(
            f"{source.name} cannot be joined: features of the same name have {difference}"
        )

    def relabelled(labels: Labels) -> Labels:
        columns = tuple(
            Coordinate(c.name, joint.dims, Deferred(partial(_column_at, c, places), c.values.dtype))
            for c in labels.columns
        )
        return replace(joint, columns=columns, quantity=labels.quantity, aside=labels.aside)

    parts = source.parts
    if not np.array_equal(places, np.arange(own.size)):
        fill = fill if len(present) < len(places) else 0.0
        parts = [ReindexedPart(part, None, places, fill) for part in parts]
    others = list(map(relabelled, source.other_features))
    return source.changed(parts=parts, features=relabelled(own), other_features=others)


def joined(sources: Sequence[Source], join: str) -> Sequence[Source]:
    """For stacking. The order of the features, and what fills in, are `anndata.concat`'s."""
    first = max((source.features for source in sources), key=lambda f: len(f.coords)).loaded()
    if not any(first.difference(source.features.loaded()) for source in sources):
        return sources
    indexes = [_index(source, join) for source in sources]
    for source, index in zip(sources, indexes, strict=True):
        if not index.is_unique:
            raise DataError(
                f"{source.name} has several features named "
                f"{listing(map(repr, index[index.duplicated()]))}, so join={join!r} cannot match "
                "them; make the names unique"
            )
    names = reduce(lambda a, b: a.intersection(b) if join == "inner" else a.union(b), indexes)
    if not len(names):
        raise DataError(
            f"{sources[0].name} and the others have no feature in common, so "
            'join="inner" leaves none; join="outer" keeps them all'
        )
    places = [index.get_indexer(names) for index in indexes]
    # Each feature has the labels that the first source to hold it gives it.
    origins, start = np.full(len(names), -1), 0
    for index, own in zip(indexes, places, strict=True):
        origins = np.where((origins < 0) & (own >= 0), start + own, origins)
        start += len(index)
    joint = concatenated([source.features for source in sources]).at(origins)
    fill = 0.0 if any(source.sparse for source in sources) else np.nan
    return [_with_features(s, joint, own, fill) for s, own in zip(sources, places, strict=True)]

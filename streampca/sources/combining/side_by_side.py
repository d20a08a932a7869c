"""Sources side by side: variables or files that describe the same samples."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import DataError, OptionError, UnsupportedDataError
from ...formats.encoding import Encoding
from ...formats.labels import Coordinate, Deferred, Labels, concatenated
from ...options import Data
from ...storage.memory import unmasked
from ...storage.nodes import as_text
from ...storage.parts import Part
from ..lazy import LazySource, counted
from ..source import Source
from ..stored import StoredSource
from .beside import BesidePart, members_of
from .reindexed import ReindexedPart

VARIABLE, FEATURE = "variable", "feature"


def of_one_member(expected: Labels | None) -> Labels | None:
    """What a model that was fitted on variables side by side expects of each."""
    if expected is None or expected.dims[:1] != (VARIABLE,) or len(expected.dims) == 1:
        return expected
    return replace(expected.part(range(1, len(expected.dims))), aside=expected.aside)


def _told_apart(parts: Sequence[Labels]) -> list[str] | None:
    """A name for each part: its variable or its level, if these differ."""
    for key in (key for key in parts[0].quantity if key != "units"):
        names = [part.quantity.get(key, "") for part in parts]
        if all(names) and len(set(names)) == len(names):
            return names
    return None


def _end_to_end(columns: Sequence[Coordinate]) -> np.ndarray:
    return np.concatenate([column.load() for column in columns])


def _along_one_axis(parts: Sequence[Labels]) -> Labels:
    """As for a file for each chromosome."""
    joint, columns = concatenated(parts), []
    for first in parts[0].columns:
        if len(each := [c for part in parts if (c := part.column(first.name))]) == len(parts):
            values = Deferred(partial(_end_to_end, each), first.values.dtype)
            columns.append(Coordinate(first.name, joint.dims, values))
    return replace(joint, columns=tuple(columns))


def _flattened(parts: Sequence[Labels], names: Coordinate) -> Labels:
    """Different grids, as a MultiIndex of the variable and of every axis that any of them has."""
    flat = []
    for part in parts:
        bare = (dim for dim in part.dims if not part.index(dim))
        counts = (Coordinate(dim, (dim,), np.arange(part.sizes[dim])) for dim in bare)
        flat.append(replace(part, coords=(*part.coords, *counts)).at(None))
    owners = np.repeat(names.values, [part.size for part in parts])
    coords = [Coordinate(names.name, (FEATURE,), owners, is_level=True)]
    for name, like in {c.name: c for part in flat for c in part.coords}.items():
        found = [each.load() if (each := part.coordinate(name)) else None for part in flat]
        numeric = all(values is None or values.dtype.kind in "biuf" for values in found)
        pieces = [
            np.full(part.size, np.nan if numeric else "") if values is None else values
            for part, values in zip(flat, found, strict=True)
        ]
        values = np.concatenate(pieces if numeric else list(map(as_text, pieces)))
        is_level = like.is_level or any(name in part.dims for part in parts)
        own = f"{name}_" if name == FEATURE else name
        coords.append(Coordinate(own, (FEATURE,), values, like.attrs, is_level=is_level))
    return Labels((len(owners),), (FEATURE,), tuple(coords))


def _features(parts: Sequence[Labels], names: Sequence[str] | None) -> Labels:
    first, names = parts[0], names or _told_apart(parts)
    aside = tuple(dict.fromkeys(name for part in parts for name in part.aside))
    if names is None and all(len(part.dims) == 1 for part in parts):
        shared = set.intersection(*(set(part.quantity.items()) for part in parts))
        return replace(_along_one_axis(parts), quantity=dict(sorted(shared)), aside=aside)
    names, dim = names or [str(at) for at in range(len(parts))], VARIABLE
    while any(dim in part.dims or part.coordinate(dim) for part in parts):
        dim += "_"
    variable = Coordinate(dim, (dim,), np.array(names, object))
    grids = [part.loaded() for part in parts]
    if all(grid.dims == first.dims and not grids[0].difference(grid) for grid in grids):
        fullest = max(parts, key=lambda part: len(part.coords))
        shape, dims = (len(parts), *first.shape), (dim, *first.dims)
        labels = Labels(shape, dims, (variable, *fullest.coords), fullest.columns)
    else:
        labels = _flattened(grids, variable)
    quantity = {
        f"{key} of {name}": value
        for name, part in zip(names, parts, strict=True)
        for key, value in part.quantity.items()
    }
    return replace(labels, quantity=quantity, aside=aside)


def _common(sources: Sequence[Source], own: Sequence[Labels]) -> Labels:
    """The fullest of the sources' labels for the same samples, with all their side columns."""
    at = max(range(len(own)), key=lambda at: len(own[at].coords))
    fullest = own[at].loaded()
    for source, labels in zip(sources, own, strict=True):
        if labels is not own[at] and (difference := fullest.difference(labels.loaded())):
            raise DataError(
                f"{sources[at].name} and {source.name} cannot be put side by side: their samples "
                f"have {difference}. They need the same samples in the same order; `sel` can "
                "choose those that they share"
            )
    alike = (labels for labels in own[::-1] if labels.dims == fullest.dims)
    return replace(own[at], columns=tuple({c.name: c for s in alike for c in s.columns}.values()))


def _ends(source: Source) -> list[int]:
    return list(itertools.accumulate((labels.size for labels in source.sample_labels), initial=0))


def _samples(sources: Sequence[Source]) -> tuple[list[int], list[Labels]]:
    """The rows at which any source begins a file, and the labels of the samples between them."""
    ends = _ends(sources[0])
    if all(_ends(source) == ends for source in sources):
        by_file = zip(*(source.sample_labels for source in sources), strict=True)
        return ends, [_common(sources, own) for own in by_file]
    labels = _common(sources, [concatenated(source.sample_labels) for source in sources])
    ends = sorted({end for source in sources for end in _ends(source)})
    return ends, [labels.at(np.arange(*span)) for span in itertools.pairwise(ends)]


def _pieces(source: Source, ends: list[int]) -> list[Sequence[Part]]:
    """For the rows between each two ends, the members of the part that holds them."""
    if (own := _ends(source)) == ends:
        return [members_of(part) for part in source.parts]
    pieces: list[Sequence[Part]] = []
    for start, stop in itertools.pairwise(ends):
        at = int(np.searchsorted(own, start, "right")) - 1
        rows = np.arange(start, stop) - own[at]
        pieces.append([ReindexedPart(member, rows) for member in members_of(source.parts[at])])
    return pieces


def _decoded(encoding: Encoding, chunk: Data) -> np.ndarray:
    return encoding.decode(unmasked(chunk)).astype(encoding.dtype, copy=False)


def _lazy(sources: Sequence[LazySource], samples: Labels, features: Labels) -> Source:
    import dask.array as da

    arrays = []
    for source in sources:
        array, axes = source.array, source.sample_ndim
        if encoding := source.encoding:
            array = array.map_blocks(partial(_decoded, encoding), meta=np.empty(0, encoding.dtype))
        if array.ndim != axes + 1:
            array = array.rechunk(dict.fromkeys(range(axes, array.ndim), -1))
            array = array.reshape(*array.shape[:axes], source.shape[1])
        arrays.append(array)
    joint = LazySource(
        (),
        [samples],
        features,
        files=tuple(file for source in sources for file in source.files),
        array=da.concatenate(arrays, axis=-1),
        sample_ndim=sources[0].sample_ndim,
    )
    return joint.changed(rounding=max(source.rounding for source in sources))


def side_by_side(sources: Sequence[Source], names: Sequence[str] | None = None) -> Source:
    """`names` are those of the variables. Without, they are found in the sources if need be."""
    if len(sources) == 1:
        return sources[0]
    if picked := [source for source in sources if source.chosen is not None and source.shape[0]]:
        raise OptionError(
            f"{picked[0].name} was opened with `samples`, so it cannot be put beside others; "
            "give `samples` to the call that puts them side by side"
        )
    sources = list(map(counted, sources))
    ends, samples = _samples(sources)
    features = _features([source.features for source in sources], names)
    lazy = [source for source in sources if isinstance(source, LazySource)]
    if lazy and len(lazy) < len(sources):
        raise UnsupportedDataError(
            "a Dask array goes side by side only with other Dask arrays; chunk all of them or none"
        )
    if lazy:
        return _lazy(lazy, samples[0], features)
    across = zip(*(_pieces(source, ends) for source in sources), strict=True)
    return StoredSource(
        [BesidePart([member for members in row for member in members]) for row in across],
        samples,
        features,
        sources[0].chosen,
        epsilon=max(source.rounding for source in sources),
        files=tuple(file for source in sources for file in source.files),
        logged=any(source.logged for source in sources),
    )

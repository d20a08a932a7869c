"""Reading only some columns of a part, where that leaves chunks or files unread."""

import itertools
from dataclasses import replace

import numpy as np

from ...storage.parts import DensePart, Part
from ..decoded import DecodedPart
from .beside import BesidePart
from .reindexed import ReindexedPart
from .subsets import Subset, cells_of, is_chunked


def _dense(part: DensePart, columns: np.ndarray) -> Part | None:
    array, axes = part.array, part.column_axes
    if not axes or not is_chunked(array):
        return None
    shape, picks = [array.shape[axis] for axis in axes], {}
    places = list(np.unravel_index(columns, shape))
    for at, axis in enumerate(axes):
        cells = cells_of(array.grid[axis], np.arange(shape[at]))
        if not (needed := np.isin(cells, cells[places[at]])).all():
            picks[axis] = np.flatnonzero(needed)
            places[at], shape[at] = picks[axis].searchsorted(places[at]), len(picks[axis])
    if not picks:
        return None
    smaller = replace(part, array=Subset(array, picks, (), axes))
    if smaller.shape[1] == len(columns):
        return smaller
    return ReindexedPart(smaller, None, np.ravel_multi_index(places, shape))


def _beside(part: BesidePart, columns: np.ndarray) -> Part | None:
    starts = itertools.accumulate((member.shape[1] for member in part.members), initial=0)
    members, spared = [], False
    for member, start in zip(part.members, starts, strict=False):
        own = columns[(columns >= start) & (columns < start + member.shape[1])] - start
        smaller = narrowed(member, own) if len(own) else None
        spared |= not len(own) or smaller is not None
        members += [smaller or ReindexedPart(member, None, own)] if len(own) else []
    return BesidePart(members) if spared else None


def narrowed(part: Part, columns: np.ndarray) -> Part | None:
    """A part of these rising columns alone; None if it would read all that this one does."""
    if isinstance(part, DensePart):
        return _dense(part, columns)
    if isinstance(part, BesidePart):
        return _beside(part, columns)
    if isinstance(part, DecodedPart):
        stored = narrowed(part.stored, columns if part.columns is None else part.columns[columns])
        return stored and DecodedPart(stored, part.encoding)
    return None

"""Matching two labelled things. Position is used only where one of them has no labels."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import DataError, listing
from ..formats.labels import Coordinate, Labels, comparable, first_difference, same_labels, unlike

Array = np.ndarray

BY_POSITION = "; to go by position, give a plain NumPy array"


def _is_count(keys: Array) -> bool:
    """Whether labels are 0, 1, 2, ..., as pandas numbers what has none."""
    return keys.dtype.kind in "iu" and np.array_equal(keys, np.arange(len(keys)))


def _coded(own: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Integers that are equal where the labels are, and a look-up that gives -1 for others."""
    if own.dtype == object:
        table: dict[str, int] = {}
        codes = np.array([table.setdefault(key, len(table)) for key in own], np.intp)
        return codes, lambda wanted: np.array([table.get(key, -1) for key in wanted], np.intp)
    distinct, codes = np.unique(own, return_inverse=True)

    def look_up(wanted: Array) -> Array:
        above = np.minimum(distinct.searchsorted(wanted), len(distinct) - 1)
        below = np.maximum(above - 1, 0)
        near = [same_labels(distinct[at], wanted) for at in (above, below)]
        return np.where(near[0], above, np.where(near[1], below, -1))

    return codes, look_up


class _Index:
    """Labels that are sorted or hashed once, to be searched many times."""

    def __init__(self, own: Sequence[Array]) -> None:
        self._size, self._levels = len(own[0]), []
        joint = np.zeros(self._size, np.intp)
        for keys in own if self._size else ():
            codes, in_level = _coded(keys)
            joint, in_joint = _coded(joint * self._size + codes)
            self._levels.append((in_level, in_joint))
        _, self.first, self.counts = np.unique(joint, return_index=True, return_counts=True)

    def codes(self, wanted: Sequence[Array]) -> Array:
        """Where each label is in `first` and `counts`; -1 if it is absent."""
        joint = np.full(len(wanted[0]), 0 if self._size else -1, np.intp)
        for (in_level, in_joint), keys in zip(self._levels, wanted, strict=False):
            codes = in_level(keys)
            joint = in_joint(np.where((joint < 0) | (codes < 0), -1, joint * self._size + codes))
        return joint


Indexes = dict[tuple[object, ...], _Index]  # by the coordinates and the dtypes of their keys


def positions(
    own: Sequence[Array] | _Index, wanted: Sequence[Array], where: str, what: str
) -> Array:
    """Where each wanted label is among one's own. A label has a value in each of the arrays."""
    index = own if isinstance(own, _Index) else _Index(own)
    theirs = index.codes(wanted)

    def shown(flagged: Array) -> str:
        places = np.flatnonzero(flagged)[:11]
        return listing(repr(" ".join(str(keys[at]) for keys in wanted)) for at in places)

    if (absent := theirs < 0).any():
        raise DataError(
            f"{where} lacks {absent.sum()} of the {what} that are needed: {shown(absent)}"
        )
    if (repeated := index.counts[theirs] > 1).any():
        raise DataError(
            f"{where} has several {what} named {shown(repeated)}; make the names unique"
        )
    return index.first[theirs]


def _lookup(
    own: Sequence[Coordinate],
    theirs: Sequence[Coordinate],
    target: Labels,
    where: str,
    what: str,
    indexes: Indexes,
) -> Array | None:
    """The position along one axis for each of the target's cells; None if it has no labels."""
    if not own or len(own) != len(theirs):
        return None
    mine, wanted = zip(*map(comparable, own, theirs, strict=True), strict=True)
    spread = np.broadcast_arrays(*map(target.spread, wanted, theirs, strict=True))
    wanted = tuple(keys.ravel() for keys in spread)
    if any(map(unlike, mine, wanted, strict=True)):
        if _is_count(mine[0]) or _is_count(wanted[0]):
            return None
        raise DataError(
            f"{where} is labelled like {mine[0][0]!r}, but the {what} like {wanted[0][0]!r}"
            + BY_POSITION
        )
    same_size = len(mine[0]) == len(wanted[0])
    if same_size and all(at is None for at in map(first_difference, mine, wanted, strict=True)):
        return np.arange(len(mine[0])).reshape(spread[0].shape)
    key = (*own, *(keys.dtype for keys in mine))
    indexes[key] = indexes.get(key) or _Index(mine)
    found = positions(indexes[key], wanted, where, what)
    if same_size and len(np.unique(found)) < len(found):
        raise DataError(f"the {what} have labels that repeat, unlike {where}{BY_POSITION}")
    return found.reshape(spread[0].shape)


def align(
    given: Labels, target: Labels, where: str, what: str, indexes: Indexes | None = None
) -> Array | None:
    """For each cell of `target` in C order, the flat position of the same cell in `given`.

    `given` may have its axes and labels in another order, have further labels, and lack axes,
    along which it is repeated. None means that only position can match the two. In messages,
    `where` names `given`, and `what` the target's cells. `indexes` keeps work for the next call.
    """
    flat, found = np.zeros((1,) * len(target.shape), np.intp), False
    single = len(given.dims) == len(target.dims) == 1
    for dim, size in zip(given.dims, given.shape, strict=True):
        own, axis = given.index(dim), target.dims[0] if single else dim
        named = [each for c in own if (each := target.coordinate(c.name)) and each.dims]
        theirs = named if own and len(named) == len(own) else target.index(axis)
        places = _lookup(own, theirs, target, where, what, {} if indexes is None else indexes)
        if places is None:
            if single or not (given.has_named_axes and target.has_named_axes):
                return None
            if len(given.dims) == 1 and dim not in target.dims and size == target.size:
                return None
            if dim not in target.dims or size not in (1, target.shape[target.dims.index(dim)]):
                raise DataError(
                    f"{where} has the axes {given.sizes}, but the {what} have {target.sizes}"
                )
            places = target.spread(np.arange(size), Coordinate(dim, (dim,), None))
        flat, found = flat * size + places, True
    return np.broadcast_to(flat, target.shape).ravel() if found else None


def _counts_rows(labels: Labels) -> bool:
    index = labels.index(labels.dims[0]) if len(labels.dims) == 1 else ()
    return len(index) == 1 and _is_count(index[0].keys)


class Follower:
    """Finds the rows of a side column that go with each part of a stack, or batch of a stream."""

    def __init__(self, labels: Labels, name: str, whole: str = "the batches have") -> None:
        self._whole = whole
        self.labels, self.name, self.size = labels, name, labels.size
        self._seen, self._parts = 0, 0
        self._taken: Array | None = None  # by label
        self._in_step = self._numbered = False
        self._counts_rows = _counts_rows(labels)
        self._indexes: Indexes = {}

    def rows_for(self, part: Labels) -> range | Array:
        start, self._seen, self._parts = self._seen, self._seen + part.size, self._parts + 1
        following = range(start, self._seen)
        # Each of several frames may number its rows from 0, which then labels nothing.
        if self._taken is None and self._counts_rows and _counts_rows(part):
            self._numbered = True
        elif self._continues(part, following):
            pass
        elif (rows := align(self.labels, part, self.name, "samples", self._indexes)) is not None:
            return self._take(rows)
        else:
            self._in_step = True
        if self._seen > self.size:
            raise self._other_length(" or more" if self._parts > 1 else "")
        return following

    def _continues(self, part: Labels, rows: range) -> bool:
        """Whether the next labels are the part's, in which case they may also repeat."""
        if len(self.labels.dims) != 1 or len(part.dims) != 1 or rows.stop > self.size:
            return False
        own, theirs = self.labels.index(self.labels.dims[0]), part.index(part.dims[0])
        pairs = map(comparable, own, theirs, strict=True)
        return 0 < len(own) == len(theirs) and all(
            not unlike(a, b) and first_difference(a[rows.start : rows.stop], b) is None
            for a, b in pairs
        )

    def _take(self, rows: Array) -> Array:
        if self._taken is None:
            self._taken = np.zeros(self.size, bool)
        if self._taken[rows].any():
            raise DataError(f"the samples have labels that repeat, unlike {self.name}{BY_POSITION}")
        self._taken[rows] = True
        return rows

    def _other_length(self, more: str = "") -> DataError:
        return DataError(f"{self.name} has {self.size} rows, but {self._whole} {self._seen}{more}")

    def finish(self) -> None:
        by_position = self._in_step or (self._numbered and self._parts > 1)
        if by_position and self._seen != self.size:
            raise self._other_length()


def joined(pieces: Sequence[range | Array]) -> range | Array:
    """Rows one after another; a range if they simply count from 0."""
    total = sum(map(len, pieces))
    if all(isinstance(piece, range) for piece in pieces):
        return range(total)
    rows = np.concatenate([np.asarray(piece, np.intp) for piece in pieces])
    return range(total) if _is_count(rows) else rows


def rows_beside(given: Labels, parts: Sequence[Labels], name: str) -> range | Array:
    """The row of a side column for each sample of a stack."""
    follower = Follower(given, name, "the data has")
    rows = joined([follower.rows_for(part) for part in parts])
    follower.finish()
    return rows

"""What the options `samples` and `features` pick."""

from collections.abc import Sequence

import numpy as np

from ..errors import OptionError, listing
from ..formats.foreign_labels import labelled
from ..formats.labels import Labels, concatenated
from ..storage.parts import Rows
from .alignment import positions, rows_beside


def as_array(rows: Rows) -> np.ndarray:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def flag(name: str, labels: Labels, option: str) -> np.ndarray:
    """A boolean column, such as one of an AnnData's `obs`."""
    column = labels.column(name)
    if column and (values := column.load()).dtype == bool:
        return np.broadcast_to(labels.spread(values, column), labels.shape).ravel()
    flags = (c.name for c in (*labels.columns, *labels.coords) if c.values.dtype.kind == "b")
    raise OptionError(
        f"{option}={name!r} is not a boolean column of the data; it has: {listing(flags) or 'none'}"
    )


def _positions(values: np.ndarray, size: int, option: str) -> np.ndarray:
    if values.dtype == bool:
        if values.size != size:
            raise OptionError(
                f"{option} is a mask of shape {values.shape}, but there are {size} {option}"
            )
        return np.flatnonzero(values)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise OptionError(
            f"{option} must be a boolean mask, a slice or integers, "
            f"not {values.dtype} {values.shape}"
        )
    if values.size == size > 2 and np.isin(values, (0, 1)).all():
        raise OptionError(
            f"{option} holds only 0 and 1, which would be indices; for a mask, use .astype(bool)"
        )
    if len(outside := values[(values < -size) | (values >= size)]):
        raise OptionError(f"{option} has the index {outside[0]}, but there are {size} {option}")
    return values.astype(np.intp) % max(1, size)


def are_names(values: np.ndarray) -> bool:
    return values.size > 0 and values.dtype.kind in "UOT" and isinstance(values.flat[0], str)


def sample_names(parts: Sequence[Labels], wanted: Sequence[str]) -> np.ndarray:
    """The samples' text labels. Of several, such as family and person, those with most `wanted`."""
    texts = [c.keys for c in concatenated(parts).coords if c.keys.dtype == object]
    if not texts:
        raise OptionError(
            "samples gives names, but the data does not name its samples; for dates or numbers "
            "on a coordinate, use `sel`"
        )
    return max(texts, key=lambda names: len(set(wanted).intersection(names)))


def selection(
    choice: object, parts: Sequence[Labels], option: str, among: Rows | None = None
) -> Rows:
    """The positions that `samples` or `features` picks, in the order given.

    After an earlier choice, positions count `among` what that picked.
    """
    earlier = range(sum(part.size for part in parts)) if among is None else among
    if isinstance(choice, slice):
        try:
            return earlier[choice]
        except (TypeError, ValueError) as error:
            raise OptionError(f"{option}={choice} is not a slice of positions: {error}") from None
    if isinstance(choice, str):
        mask = np.concatenate([flag(choice, part, option) for part in parts])
    elif (given := labelled(choice)).values.dtype == bool and given.labels.has_named_axes:
        if among is not None and given.values.size == len(among) and not given.labels.coords:
            return as_array(among)[given.values.ravel()]
        mask = given.values.ravel()[as_array(rows_beside(given.labels, parts, option))]
    elif are_names(given.values):
        wanted, rows = given.values.ravel().astype(object), as_array(earlier)
        names = sample_names(parts, wanted.tolist())[rows]
        return rows[positions([names], [wanted], "the data", option)]
    else:
        picked = _positions(given.values, len(earlier), option)
        return picked if among is None else as_array(among)[picked]
    return np.flatnonzero(mask) if among is None else as_array(among)[mask[as_array(among)]]

"""What the options `samples` and `features` pick."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import OptionError, listing
from .labels import Labels


def selection(choice: Any, labels: Sequence[Labels], option: str) -> range | np.ndarray:
    """The positions that `samples` or `features` picks, in the order given."""
    size = sum(math.prod(part.shape) for part in labels)
    if isinstance(choice, slice):
        try:
            return range(size)[choice]
        except (TypeError, ValueError) as error:
            raise OptionError(f"{option}={choice} is not a slice of positions: {error}") from None
    if isinstance(choice, str):
        flags = [{flag.name: flag for flag in part.flags} for part in labels]
        if not all(choice in columns for columns in flags):
            raise OptionError(
                f"{option}={choice!r} is not a boolean column of the data; "
                f"it has: {listing(flags[0]) or 'none'}"
            )
        choice = np.concatenate([columns[choice].load() for columns in flags])
    values = np.asarray(choice)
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

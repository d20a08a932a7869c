"""What a convention finds in a file or object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .encoding import Encoding
from .labels import Coordinate


@dataclass(frozen=True, eq=False)
class Variable:
    """An array, in the axis order that its users know, with what the format says about it."""

    values: Any  # a StoredArray, a SparsePart or a Dask array
    dims: tuple[str, ...] | None = None
    sample_axes: tuple[int, ...] | None = None
    coords: Sequence[Coordinate] = ()
    side_columns: Sequence[Coordinate] = ()  # such as those of `obs` and `var`
    encoding: Encoding | None = None
    epsilon: float = 0.0
    files: tuple[str, ...] = ()
    quantity: Mapping[str, str] = field(default_factory=dict)
    columns: np.ndarray | None = None  # those of a stored matrix that are the data, rising
    logged: float = 0  # ln(base), if the file says that log1p has been applied

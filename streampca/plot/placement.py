"""Where the features along an axis go in a picture."""

from dataclasses import dataclass

import numpy as np

from ..formats.labels import Labels

Array = np.ndarray

HOLE = 1.75  # a step this many times those around it; one absent cell makes it 2
BLANK = -1


@dataclass(frozen=True, eq=False)
class Placement:
    positions: Array
    features: Array  # the one at each position, or BLANK
    label: str
    by_index: bool = False

    def arrange(self, values: Array, axis: int) -> Array:
        """The value at each position, with NaN in the holes."""
        arranged = values.take(self.features, axis)
        arranged.swapaxes(0, axis)[self.features == BLANK] = np.nan
        return arranged


def _in_one_piece(longitudes: Array) -> tuple[Array, Array]:
    """Longitudes from west to east, cut at the widest gap on the globe, and their order."""
    order = np.argsort(longitudes)
    rising = longitudes[order]
    gaps = np.diff(rising, append=rising[0] + 360)
    cut = int(gaps.argmax()) + 1
    if not 0 < gaps[-1] < gaps.max() > HOLE * np.median(gaps):
        return rising, order
    joined = np.concatenate([rising[cut:], rising[:cut] + 360])
    return joined - 360 * (rising[-1] > 180), np.roll(order, -cut)


def _with_blanks(positions: Array, features: Array) -> tuple[Array, Array]:
    """A blank one ordinary step inside each end of a hole, so the cells there keep their size."""
    steps = np.diff(positions)
    sizes = np.abs(steps).astype(np.float64)
    if len(sizes) < 3:
        return positions, features
    around = np.lib.stride_tricks.sliding_window_view(np.pad(sizes, 2, "reflect"), 5)
    usual = np.median(around, axis=1)
    # Steps that grow steadily, as on a logarithmic axis, go on growing at the ends.
    usual[[0, -1]] = np.maximum(usual[[0, -1]], sizes[[1, -2]] ** 2 / sizes[[2, -3]])
    holes = np.flatnonzero(sizes > HOLE * usual)
    inset = steps[holes] * np.minimum(usual / sizes, 0.5)[holes]
    blanks = np.column_stack([positions[holes] + inset, positions[holes + 1] - inset]).ravel()
    at = np.repeat(holes + 1, 2)
    return np.insert(positions, at, blanks), np.insert(features, at, BLANK)


def place(labels: Labels, axis: int) -> Placement:
    """By the axis's coordinate if it rises or falls throughout, and otherwise by index."""
    dim, indices = labels.dims[axis], np.arange(labels.shape[axis])
    coordinate = labels.coordinate(dim)
    if coordinate is not None and coordinate.values.dtype.kind in "iufM":
        values, order, units = coordinate.values, indices, coordinate.attrs.get("units")
        if values.dtype.kind != "M":
            values = values.astype(np.float64)
            if dim.lower() in ("lon", "longitude") or units == "degrees_east":
                values, order = _in_one_piece(values)
        if (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all():
            return Placement(*_with_blanks(values, order), f"{dim} ({units})" if units else dim)
    return Placement(indices, indices, "" if dim.startswith("dim_") else dim, by_index=True)

"""Where the features or samples along an axis go in a picture."""

from dataclasses import dataclass, replace

import numpy as np

from ..formats.cf import certainty
from ..formats.labels import Coordinate, Labels

Array = np.ndarray

HOLE = 1.75  # a step this many times those around it; one absent cell makes it 2
BLANK = -1

# Calendars of climate models, whose dates Matplotlib does not have.
DAYS_IN_YEAR = {"360_day": 360, "365_day": 365, "noleap": 365, "366_day": 366, "all_leap": 366}
_PRESSURES = ("Pa", "hPa", "mb", "mbar", "millibar", "millibars", "dbar")
_MICROSCOPE_UNITS = ("px", "Å", "nm", "um", "µm", "μm", "mm", "1/nm", "1/Å", "mrad")


@dataclass(frozen=True, eq=False)
class Placement:
    positions: Array
    indices: Array  # along the axis, of what is at each position, or BLANK
    label: str
    kind: str  # "index", "number", "time", "latitude" or "longitude"
    units: str = ""
    downwards: bool = False  # as a vertical axis
    names: Array | None = None

    def arrange(self, values: Array) -> Array:
        """The value at each position, with NaN in the holes."""
        return np.where(self.indices == BLANK, np.nan, values[self.indices])

    def every(self, step: int) -> Placement:
        return replace(self, positions=self.positions[::step], indices=self.indices[::step])


def kind_of(coordinate: Coordinate) -> str:
    """By the CF attributes, or else the usual names."""
    for kind in ("latitude", "longitude"):
        if certainty(coordinate, kind):
            return kind
    return "time" if coordinate.is_time or coordinate.name.lower() == "time" else "number"


def in_one_piece(longitudes: Array) -> tuple[Array, Array]:
    """Longitudes from west to east, cut at the widest gap on the globe, and their order."""
    order = np.argsort(longitudes)
    rising = longitudes[order]
    gaps = np.diff(rising, append=rising[0] + 360)
    cut = int(gaps.argmax()) + 1
    if not 0 < gaps[-1] < gaps.max() > HOLE * np.median(gaps):
        return rising, order
    joined = np.concatenate([rising[cut:], rising[:cut] + 360])
    return joined - 360 * (rising[-1] > 180), np.roll(order, -cut)


def _with_blanks(positions: Array, indices: Array) -> tuple[Array, Array]:
    """A blank one ordinary step inside each end of a hole, so the cells there keep their size."""
    steps = np.diff(positions)
    sizes = np.abs(steps).astype(np.float64)
    if len(sizes) < 3:
        return positions, indices
    around = np.lib.stride_tricks.sliding_window_view(np.pad(sizes, 2, "reflect"), 5)
    usual = np.median(around, axis=1)
    # Steps that grow steadily, as on a logarithmic axis, go on growing at the ends.
    usual[[0, -1]] = np.maximum(usual[[0, -1]], sizes[[1, -2]] ** 2 / sizes[[2, -3]])
    holes = np.flatnonzero(sizes > HOLE * usual)
    inset = steps[holes] * np.minimum(usual / sizes, 0.5)[holes]
    blanks = np.column_stack([positions[holes] + inset, positions[holes + 1] - inset]).ravel()
    at = np.repeat(holes + 1, 2)
    return np.insert(positions, at, blanks), np.insert(indices, at, BLANK)


def drawable_times(instants: Array, attrs: dict[str, str]) -> tuple[Array, str]:
    """Dates, or years if they are in a calendar of a climate model; and their units."""
    if not (days := DAYS_IN_YEAR.get(calendar := attrs.get("calendar", "").lower())):
        return instants, ""
    years = 1970 + (instants - np.datetime64(0, "D")) / np.timedelta64(days, "D")
    return years, f"years, {calendar} calendar"


def _by_coordinate(coordinate: Coordinate) -> Placement | None:
    """None unless it gives each entry a place of its own."""
    values, attrs, kind = coordinate.keys, coordinate.attrs, kind_of(coordinate)
    if values.dtype.kind not in "iufM":
        return None
    order, units = np.arange(len(values)), attrs.get("units", "")
    if values.dtype.kind == "M":
        values, units = drawable_times(values, attrs)
    else:
        values = values.astype(np.float64)
    if kind == "longitude":
        values, order = in_one_piece(values)
    elif kind == "time":  # files may be stacked in any order
        order = np.argsort(values, kind="stable")
        values = values[order]
    if not ((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()):
        return None
    label = coordinate.name if units in ("", "1") else f"{coordinate.name} ({units})"
    downwards = attrs.get("positive") == "down" or units in _PRESSURES + _MICROSCOPE_UNITS
    return Placement(*_with_blanks(values, order), label, kind, units, downwards)


def place(labels: Labels, axis: int) -> Placement:
    """By a coordinate that rises or falls throughout, and otherwise by index."""
    dim, indices = labels.dims[axis], np.arange(labels.shape[axis])
    along = [each for each in labels.coords if each.dims == (dim,)]
    own = labels.coordinate(dim)
    candidates = [each for each in along if each is not own and kind_of(each) != "number"]
    if own in along and own is not None:
        integers = own.keys.dtype.kind in "iu"
        counts = integers and np.array_equal(own.keys, indices)
        # pandas numbers the rows and columns that have no names, which places nothing.
        if not ((integers and dim == "index") or (counts and dim == "column")):
            candidates.insert(len(candidates) if counts else 0, own)
    by_index = Placement(
        indices, indices, "" if dim.startswith("dim_") else dim, "index", downwards=True
    )
    found = next(filter(None, map(_by_coordinate, candidates)), None)
    return found or replace(by_index, names=labels.part([axis]).names)


def on_the_globe(labels: Labels) -> tuple[Coordinate, Coordinate] | None:
    """The latitude and longitude, if the same axes carry both, as on a curvilinear grid."""
    found = {kind_of(each): each for each in labels.coords if each.dims}
    latitude, longitude = found.get("latitude"), found.get("longitude")
    if latitude and longitude and set(latitude.dims) == set(longitude.dims):
        return latitude.loaded(labels.dims), longitude.loaded(labels.dims)
    return None

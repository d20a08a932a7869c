"""Two axes of a grid as the plane of an image or a map."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from ..formats.labels import Labels
from .placement import BLANK, Placement, in_one_piece, kind_of, on_the_globe, place
from .style import shortened

Array = np.ndarray

RESAMPLED_PIXELS = 250_000


@dataclass(frozen=True, eq=False)
class Canvas:
    """The planes of a grid: one for each point of its other axes."""

    x: Placement
    y: Placement
    cells: Array  # (y, x): the flat position in the grid of each pixel of the first plane, or BLANK
    offsets: Array  # of each plane from the first
    others: Labels  # the axes that are not drawn

    def planes(self) -> Array:
        """(planes, y, x): the flat position in the grid of every pixel, or BLANK."""
        return np.where(self.cells == BLANK, BLANK, self.offsets[:, None, None] + self.cells)

    def within(self, pixels: int) -> Canvas:
        """With rows and columns left out evenly, until the planes have about so many pixels."""
        each = max(1, pixels // len(self.offsets))
        shorter = min(*self.cells.shape, math.isqrt(each))
        down, across = (
            math.ceil(size / (each // shorter if size == max(self.cells.shape) else shorter))
            for size in self.cells.shape
        )
        cells = self.cells[::down, ::across]
        return replace(self, x=self.x.every(across), y=self.y.every(down), cells=cells)

    def plane_name(self, plane: int) -> str:
        names = []
        indices = np.unravel_index(plane, self.others.shape)
        for dim, size, at in zip(self.others.dims, self.others.shape, indices, strict=True):
            coordinate = self.others.coordinate(dim)
            value = at if coordinate is None else coordinate.load()[at]
            text = f"{value:g}" if isinstance(value, float | np.floating) else value
            units = "" if coordinate is None else coordinate.attrs.get("units", "")
            if size > 1:
                names.append(
                    shortened(f"{dim.replace('dim_', 'axis ')} = {text} {units}".strip(), 48)
                )
        return ", ".join(names)


def _on_sphere(latitude: Array, longitude: Array) -> Array:
    north, east = np.broadcast_arrays(np.radians(latitude), np.radians(longitude))
    across = np.cos(north)
    return np.stack([across * np.cos(east), across * np.sin(east), np.sin(north)], axis=-1)


def _cell_radii(points: Array) -> Array:
    """Half of each cell's diagonal, by its nearer neighbours: the others may be across a fold."""
    sides = []
    for axis in (0, 1):
        steps = np.linalg.norm(np.diff(points, axis=axis, prepend=np.nan, append=np.nan), axis=-1)
        steps[steps == 0] = np.nan  # ocean models repeat the columns at the seam
        sides.append(np.fmin(np.delete(steps, 0, axis), np.delete(steps, -1, axis)))
    return np.hypot(*sides) / 2


def unwrapped(longitudes: Array) -> Array:
    """Scattered longitudes, without a seam through the region that they cover."""
    whole = np.unique(np.floor(longitudes[np.isfinite(longitudes)]))
    west = in_one_piece(whole)[0][0] if len(whole) else 0
    return (longitudes - west) % 360 + west


def _resampled(latitude: Array, longitude: Array) -> tuple[Placement, Placement, Array] | None:
    """A regular map in which each pixel shows the cell of a curvilinear grid that it lies in.

    Drawing the cells themselves would smear those at the seam and the poles across the map.
    """
    latitude = np.where(np.abs(latitude) <= 90, latitude, np.nan).astype(np.float64)
    points = _on_sphere(latitude, longitude.astype(np.float64))
    radii = 1.15 * _cell_radii(points).ravel()  # with room for cells that are not rectangles
    known = np.flatnonzero(np.isfinite(radii))
    if not len(known):
        return None
    north, east = latitude.ravel()[known], unwrapped(longitude.ravel()[known])
    margin = np.degrees(np.median(radii[known])) / 2
    ends = (
        (east.min() - margin, min(east.max() + margin, east.min() - margin + 360)),
        (max(north.min() - margin, -90), min(north.max() + margin, 90)),
    )
    step = math.sqrt(np.ptp(ends, axis=1).prod() / RESAMPLED_PIXELS)
    x, y = (np.arange(low + step / 2, high, step) for low, high in ends)
    distances, nearest = KDTree(points.reshape(-1, 3)[known]).query(
        _on_sphere(y[:, None], x), distance_upper_bound=radii[known].max()
    )
    cells = known[np.minimum(nearest, len(known) - 1)]
    return (
        Placement(x, np.arange(len(x)), "", "longitude"),
        Placement(y, np.arange(len(y)), "", "latitude"),
        np.where(distances <= radii[cells], cells, BLANK),
    )


def _drawn_axes(labels: Labels) -> list[int]:
    """The vertical and the horizontal: those of a map if there is one, or else the longest."""
    mapped = {
        dim
        for each in labels.coords
        if kind_of(each) in ("latitude", "longitude") or each.attrs.get("axis") in ("X", "Y")
        for dim in each.dims
    }

    def claim(axis: int) -> tuple[bool, bool, bool, int]:
        size = labels.shape[axis]
        return size > 1, labels.dims[axis] in mapped, labels.part([axis]).names is None, size

    return sorted(sorted(range(len(labels.dims)), key=claim)[-2:])


def _is_projected(labels: Labels) -> bool:
    return any(c.attrs.get("standard_name") == "projection_x_coordinate" for c in labels.coords)


def _sideways(along: Placement, dim: str) -> int:
    """How strongly custom puts an axis across the page."""
    by_kind = {"longitude": 3, "time": 2, "latitude": 1}.get(along.kind, 0)
    return by_kind or {"x": 2, "y": -1}.get(dim.lower(), 0)


def canvas_of(labels: Labels) -> Canvas:
    """For a grid with at least two axes that are longer than 1."""
    drawn = _drawn_axes(labels)
    others = [axis for axis in range(len(labels.dims)) if axis not in drawn]
    strides = [math.prod(labels.shape[axis + 1 :]) for axis in range(len(labels.dims))]

    def flat(axes: list[int]) -> Array:
        ranges = np.ix_(*(np.arange(labels.shape[axis]) * strides[axis] for axis in axes))
        return np.asarray(sum(ranges), np.intp)

    plane, offsets, rest = labels.part(drawn), flat(others).ravel(), labels.part(others)
    globe = None if _is_projected(plane) else on_the_globe(plane)
    if globe and len(globe[0].dims) == 2 and (found := _resampled(*(c.values for c in globe))):
        x, y, cells = found
        return Canvas(x, y, np.where(cells == BLANK, BLANK, flat(drawn).flat[cells]), offsets, rest)
    y, x = place(plane, 0), place(plane, 1)
    if _sideways(y, plane.dims[0]) > _sideways(x, plane.dims[1]):
        x, y, drawn = y, x, drawn[::-1]
    holes = (y.indices == BLANK)[:, None] | (x.indices == BLANK)
    cells = flat(drawn)[np.ix_(y.indices, x.indices)]
    return Canvas(x, y, np.where(holes, BLANK, cells), offsets, rest)

"""One component's loadings or scores, as bars, a line, an image or a map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from ..formats.labels import Coordinate
from .canvas import Canvas, unwrapped
from .placement import Placement
from .style import BLUE, GREY, LITERAL, RED, mark_axis, shortened, styled_axes

Array = np.ndarray

MOST_BARS = 20
MOST_PLANES = 3
MOST_NAMED_PLANES = 6
WIDTH = 4.7  # of a panel, in inches
LINE_HEIGHT = 2.5


@dataclass(frozen=True)
class Panel:
    """A picture that has yet to be given a place in a figure or on a page."""

    title: str
    height: float
    content: Callable[[Axes], None]

    def draw(self, ax: Axes) -> None:
        self.content(styled_axes(ax))
        ax.set_title(self.title, loc="left", fontsize="medium", **LITERAL)


def bars(title: str, values: Array, names: Array | None) -> Panel:
    shown, label = np.flatnonzero(~np.isnan(values)), "loading"
    if len(shown) > MOST_BARS:
        label = f"loading (the {MOST_BARS} largest of {len(shown):,})"
        shown = shown[np.argsort(-np.abs(values[shown]), kind="stable")[:MOST_BARS]]
        shown = shown[np.argsort(-values[shown], kind="stable")]  # each side's features together

    def draw(ax: Axes) -> None:
        places = np.arange(len(shown))
        ax.barh(places, values[shown], color=np.where(values[shown] < 0, BLUE, RED))
        ticks = [shortened(at if names is None else names[at]) for at in shown]
        ax.set_yticks(places, ticks, fontsize="small", **LITERAL)
        ax.axvline(0, color="black", linewidth=0.6)
        ax.set(xlabel=label, ylim=(len(shown) - 0.4, -0.6))
        ax.locator_params("x", nbins=5)

    return Panel(title, 1.0 + 0.15 * len(shown), draw)


def _frame(ax: Axes, along: Placement, quantity: str) -> None:
    ax.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    mark_axis(ax.xaxis, along, "feature" if quantity == "loading" else "sample")
    ax.set_ylabel(quantity)
    if len(along.positions) > 1:  # the whole axis, also where its ends are unused
        ax.set_xlim(along.positions.min(), along.positions.max())


def line(title: str, values: Array, along: Placement, quantity: str, joined: bool = True) -> Panel:
    def draw(ax: Axes) -> None:
        heights = along.arrange(values)
        alone = ~np.isnan(heights)
        if joined:
            width = 1.1 if len(heights) < 400 else 0.7
            ax.plot(along.positions, heights, color=BLUE, linewidth=width)
            # A line leaves out a value whose neighbours are both missing.
            present = np.pad(alone, 1)
            alone &= ~present[:-2] & ~present[2:]
        dots = {"color": BLUE, "ms": 3, "rasterized": True, "clip_on": False, "in_layout": False}
        ax.plot(along.positions[alone], heights[alone], ".", **dots)
        _frame(ax, along, quantity)

    return Panel(title, LINE_HEIGHT, draw)


def envelope(title: str, positions: Array, spread: Array, along: Placement) -> Panel:
    """A series too long to draw: the least, mean and greatest score in each stretch of it."""

    def draw(ax: Axes) -> None:
        least, mean, greatest = spread
        ax.vlines(positions, least, greatest, "#a3c2e3", linewidth=1, rasterized=True)
        ax.plot(positions, mean, color=BLUE, linewidth=0.7)
        _frame(ax, along, "score (range and mean)")

    return Panel(title, LINE_HEIGHT, draw)


def _colours(values: Array, quantity: str) -> tuple[dict[str, object], str]:
    """The keywords of a colour scale, and the ends of it that some values pass."""
    known = values[np.isfinite(values)]
    known = known if len(known) else np.zeros(1)
    least, most = low, high = known.min(), known.max()
    # A few hot pixels would leave the rest of a map of scores blank.
    if (
        quantity == "score"
        and len(known) > 1000
        and np.ptp(ends := np.quantile(known, [1e-3, 0.999]))
    ):
        low, high = ends
    if quantity == "score" and (least > 0 or most < 0):  # as the first is without centring
        name = "viridis"
    else:
        name, high = "RdBu_r", max(-low, high) or 1
        low = -high
    extend = ("neither", "min", "max", "both")[(least < low) + 2 * (most > high)]
    return {"cmap": colormaps[name].with_extremes(bad="0.7"), "vmin": low, "vmax": high}, extend


def _finish_plane(
    ax: Axes, drawn: ScalarMappable, x: Placement, y: Placement, quantity: str, extend: str
) -> None:
    mark_axis(ax.xaxis, x)
    mark_axis(ax.yaxis, y)
    ax.spines[:].set_visible(True)
    if y.downwards:
        ax.invert_yaxis()
    if aspect := _aspect(x, y):
        ax.set_aspect(aspect)
    bar = ax.figure.colorbar(drawn, cax=ax.inset_axes([1.03, 0, 0.035, 1]), extend=extend)
    bar.set_label(quantity)
    bar.formatter.set_powerlimits((-4, 5))
    bar.ax.yaxis.set_offset_position("left")


def _aspect(x: Placement, y: Placement) -> float | None:
    """What keeps shapes true, if both axes are lengths and the picture would not be a sliver."""
    if (x.kind, y.kind) == ("longitude", "latitude"):
        middle = (np.nanmin(y.positions) + np.nanmax(y.positions)) / 2
        aspect = 1 / math.cos(math.radians(min(abs(middle), 75)))
    elif x.kind == y.kind != "time" and x.units == y.units and x.names is y.names is None:
        aspect = 1
    else:
        return None
    return aspect if 1 / 7 <= aspect * _slope(x, y) <= 4 else None


def _slope(x: Placement, y: Placement) -> float:
    width, height = (np.nanmax(each.positions) - np.nanmin(each.positions) for each in (x, y))
    return height / width if width else math.inf


def _height(x: Placement, y: Placement) -> float:
    aspect = _aspect(x, y)
    return float(np.clip(0.75 + 3.3 * aspect * _slope(x, y), 1.6, 3.6)) if aspect else 3.0


def images(title: str, planes: Array, canvas: Canvas, quantity: str) -> list[Panel]:
    """The planes with the most in them. Levels share a scale; named variables have their own."""

    def draw(plane: Array, scale_of: Array, ax: Axes) -> None:
        colours, extend = _colours(scale_of, quantity)
        x, y = canvas.x, canvas.y
        mesh = ax.pcolormesh(x.positions, y.positions, plane, rasterized=True, **colours)
        _finish_plane(ax, mesh, x, y, quantity, extend)

    others = canvas.others
    named = any(others.part([axis]).names is not None for axis in range(len(others.dims)))
    order = np.argsort(-np.nansum(planes**2, axis=(1, 2)), kind="stable")
    return [
        Panel(
            ", ".join(filter(None, [title, canvas.plane_name(at)])),
            _height(canvas.x, canvas.y),
            partial(draw, planes[at], planes[at] if named else planes),
        )
        for at in np.sort(order[: MOST_NAMED_PLANES if named else MOST_PLANES])
    ]


def sites(title: str, values: Array, globe: tuple[Coordinate, Coordinate]) -> Panel:
    """Loadings at places that form no grid, such as stations or the cells of a mesh."""
    north, east, indices = globe[0].values, unwrapped(globe[1].values), np.arange(len(values))
    known = np.isfinite(north) & np.isfinite(east)
    x = Placement(east[known], indices[known], "", "longitude")
    y = Placement(north[known], indices[known], "", "latitude")

    def draw(ax: Axes) -> None:
        colours, extend = _colours(values, "loading")
        size = float(np.clip(20_000 / len(values), 0.5, 36))
        edges = {"edgecolors": "0.4", "linewidths": 0.3 if size > 15 else 0}
        dots = ax.scatter(
            x.positions, y.positions, size, values[known], rasterized=True, **edges, **colours
        )
        _finish_plane(ax, dots, x, y, "loading", extend)

    return Panel(title, _height(x, y), draw)

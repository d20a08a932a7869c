"""Loadings, as bars, spectra or images."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..estimator import StreamingPCA
from ..formats.labels import Labels
from ..sizes import ceil_div
from .placement import Placement, place
from .style import (
    BLUE,
    GREY,
    LITERAL,
    RED,
    checked_components,
    component_name,
    new_figure,
    shortened,
    styled_axes,
)

Array = np.ndarray

MOST_BARS = 20
MOST_SLICES = 3


def _draw_bars(ax: Axes, values: Array, names: Array | None) -> None:
    shown = np.flatnonzero(~np.isnan(values))
    label = "loading"
    if len(shown) > MOST_BARS:
        label = f"loading (the {MOST_BARS} largest of {len(shown):,})"
        shown = shown[np.argsort(-np.abs(values[shown]), kind="stable")[:MOST_BARS]]
    places = np.arange(len(shown))
    ax.barh(places, values[shown], color=np.where(values[shown] < 0, BLUE, RED))
    ticks = [shortened(at if names is None else names[at]) for at in shown]
    ax.set_yticks(places, ticks, fontsize="small", **LITERAL)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set(xlabel=label, ylim=(len(shown) - 0.4, -0.6))


def _draw_spectrum(ax: Axes, values: Array, along: Placement) -> None:
    values, positions = along.arrange(values, 0), along.positions
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.plot(positions, values, color=BLUE, linewidth=1.1)
    # A line leaves out a feature whose neighbours are both unused.
    unused = np.pad(np.isnan(values), 1, constant_values=True)
    alone = unused[:-2] & unused[2:] & ~unused[1:-1]
    ax.plot(positions[alone], values[alone], ".", color=BLUE, ms=3)
    ax.set_xlabel(shortened(along.label, 48) or "feature", **LITERAL)
    ax.set_ylabel("loading")
    ax.margins(x=0)


def _draw_image(ax: Axes, values: Array, labels: Labels, axes: list[int], reach: float) -> QuadMesh:
    y, x = (place(labels, axis) for axis in axes)
    mesh = ax.pcolormesh(
        x.positions,
        y.positions,
        x.arrange(y.arrange(values, 0), 1),
        cmap=colormaps["RdBu_r"].with_extremes(bad=GREY),
        vmin=-reach,
        vmax=reach,
        rasterized=True,
    )
    if y.by_index:
        ax.invert_yaxis()  # row 0 of an image is at the top
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    if x.by_index:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if x.by_index and y.by_index and max(values.shape) <= 4 * min(values.shape):
        ax.set_aspect("equal")
    ax.set_xlabel(shortened(x.label, 48), **LITERAL)
    ax.set_ylabel(shortened(y.label, 48), **LITERAL)
    return mesh


def _place_name(labels: Labels, axis: int, index: int) -> str:
    coordinate = labels.coordinate(labels.dims[axis])
    if coordinate is None:
        return shortened(f"{labels.dims[axis].replace('dim_', 'axis ')} = {index}")
    value = coordinate.values[index]
    return shortened(f"{labels.dims[axis]} = {f'{value:g}' if isinstance(value, float) else value}")


def _grid(figure: Figure, count: int, columns: int, panel: tuple[float, float]) -> list[Axes]:
    columns = min(count, columns)
    rows = ceil_div(count, columns)
    figure.set_size_inches(columns * panel[0], rows * panel[1])
    cells = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.08)
    return [styled_axes(figure.add_subplot(cells[at])) for at in range(count)]


def _draw_images(figure: Figure, values: Array, titles: list[str], labels: Labels) -> None:
    """The two longest axes as an image; of any others, the slices with the most loading."""
    shape = labels.shape
    drawn = sorted(sorted(range(len(shape)), key=lambda axis: shape[axis])[-2:])
    if labels.dims[drawn[0]].lower() in ("lon", "longitude", "x"):
        drawn.reverse()
    others = [axis for axis in range(len(shape)) if axis not in drawn]
    slices = values.reshape(-1, *shape).transpose([0, *(axis + 1 for axis in others + drawn)])
    slices = slices.reshape(len(values), -1, *slices.shape[-2:])
    each = min(slices.shape[1], MOST_SLICES)
    panel = (4.6, 3.3) if each < 3 else (3.5, 3.0)
    panels = iter(_grid(figure, len(values) * each, max(each, 2), panel))
    for title, images in zip(titles, slices, strict=True):
        strongest = np.argsort(-np.nansum(images**2, axis=(1, 2)), kind="stable")[:each]
        for at in np.sort(strongest):
            ax, indices = next(panels), np.unravel_index(at, [shape[axis] for axis in others])
            mesh = _draw_image(ax, images[at], labels, drawn, np.nanmax(np.abs(images)))
            where = [
                _place_name(labels, axis, int(index))
                for axis, index in zip(others, indices, strict=True)
                if shape[axis] > 1
            ]
            ax.set_title(", ".join([title, *where]), loc="left", fontsize="medium", **LITERAL)
        figure.colorbar(mesh, cax=ax.inset_axes([1.04, 0, 0.045, 1]))


def loadings(
    pca: StreamingPCA,
    components: int | Sequence[int] | None = None,
    *,
    figure: Figure | None = None,
) -> Figure:
    """A panel for each of some components. Unused features are blank.

    Features that have names, or are few, are bars. Others along one axis are a spectrum, and
    along more axes an image, placed by their coordinates.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    components : int or sequence of int, optional
        Counted from 0; the first four by default.
    figure : matplotlib Figure, optional
        An empty figure to resize and draw in.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    count = pca.n_components_
    components = range(min(count, 4)) if components is None else components
    chosen = checked_components(components, range(count))
    values = np.where(pca.feature_mask_, pca.components_[chosen], np.nan)
    titles = [component_name(at, pca) for at in chosen]
    labels = pca._seen.features.labels
    long_axes = [axis for axis, size in enumerate(labels.shape) if size > 1]
    figure = new_figure() if figure is None else figure
    if len(long_axes) > 1:
        _draw_images(figure, values, titles, labels)
        return figure
    line = labels.part(long_axes) if long_axes else labels
    along = place(line if long_axes else Labels((1,), ("dim_0",)), 0)
    names, used = line.names, int(pca.feature_mask_.sum())
    bars = names is not None or (along.by_index and used <= MOST_BARS)
    panel = (4.6, 1.2 + 0.16 * min(used, MOST_BARS)) if bars else (4.6, 2.6)
    for ax, row, title in zip(_grid(figure, len(chosen), 2, panel), values, titles, strict=True):
        if bars:
            _draw_bars(ax, row, names)
        else:
            _draw_spectrum(ax, row, along)
        ax.set_title(title, loc="left", fontsize="medium")
    return figure

"""Scores on two components: as points, or gathered into the cells of an image."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..errors import DataError
from ..estimator import StreamingPCA
from ..options import Data
from .colouring import UNKNOWN, Categories, Quantity, colouring
from .samples import Scores
from .style import BLUE, checked_components, component_name, styled_axes

Array = np.ndarray

MOST_POINTS = 20_000  # beyond this, scores are drawn as an image
MOST_BINS = 200


class _Cells:
    """A grid over all the finite scores on two components, which takes a pass to find."""

    def __init__(self, scores: Scores, chosen: Sequence[int]) -> None:
        self._scores, self._chosen = scores, chosen
        ends = np.array([(p.min(axis=0), p.max(axis=0)) for _, p in self._finite() if len(p)])
        if not len(ends):
            raise DataError(f"{scores.source.name} has no row of finite scores")
        self.bins = min(MOST_BINS, math.isqrt(scores.count // 2))  # sparser cells look like noise
        self.size = self.bins**2
        self.edges = [np.histogram_bin_edges(ends[..., axis], self.bins) for axis in (0, 1)]

    def _finite(self) -> Iterator[tuple[Array, Array]]:
        for rows, points in self._scores.pieces(self._chosen):
            kept = np.flatnonzero(np.isfinite(points).all(axis=1))
            yield rows.start + kept, points[kept]

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """Some rows, and the cell of each."""
        for rows, points in self._finite():
            x, y = (self.edges[at][1:-1].searchsorted(points[:, at], "right") for at in (0, 1))
            yield rows, y * self.bins + x

    def draw(self, ax: Axes, values: Array, **style: object) -> Data:
        image = values.reshape(self.bins, self.bins, *values.shape[1:])
        ax.use_sticky_edges = False
        return ax.pcolormesh(*self.edges, image, rasterized=True, **style)


def _draw_density(ax: Axes, cells: _Cells) -> None:
    counts = np.zeros(cells.size)
    for _, where in cells:
        counts += np.bincount(where, minlength=cells.size)
    mesh = cells.draw(ax, np.ma.masked_equal(counts, 0), norm=LogNorm())
    ticks = LogLocator(subs=(1, 3))
    bar = ax.figure.colorbar(mesh, ax=ax, ticks=ticks, format="{x:,.0f}", label="samples in a cell")
    bar.minorticks_off()


def _draw_means(ax: Axes, cells: _Cells, color: Quantity) -> None:
    sums, counts, occupied = np.zeros((3, cells.size))
    for rows, where in cells:
        known = np.isfinite(values := color.values[rows])
        sums += np.bincount(where[known], values[known], cells.size)
        counts += np.bincount(where[known], minlength=cells.size)
        occupied[where] = 1
    mesh = cells.draw(ax, sums / np.where(counts, counts, np.nan))
    color.explain(ax, mesh, "mean ")
    if (unknown := occupied * (counts == 0)).any():
        cells.draw(ax, np.where(unknown[:, None], UNKNOWN + (1,), 0.0))


def _draw_categories(ax: Axes, cells: _Cells, color: Categories) -> None:
    """Each cell shows one of its samples, drawn by lot: a blend would be in no legend."""
    kinds = len(color.names)
    counts = np.zeros(cells.size * kinds, np.intp)
    for rows, where in cells:
        counts += np.bincount(where * kinds + color.codes[rows], minlength=len(counts))
    running = counts.reshape(-1, kinds).cumsum(axis=1)
    totals = running[:, -1]
    lots = np.random.default_rng(0).random(cells.size) * totals
    winners = (running > lots[:, None]).argmax(axis=1)
    cells.draw(ax, np.column_stack([color.colours[winners], totals > 0]))
    color.explain(ax)


def _draw_points(ax: Axes, points: Array, color: Quantity | Categories | None) -> None:
    size = float(np.clip(12_000 / len(points), 1.5, 24))
    style = {"s": size, "linewidths": 0, "rasterized": True}
    if color is None:
        ax.scatter(*points.T, color=BLUE, alpha=0.75, **style)
    elif isinstance(color, Quantity):
        if (unknown := ~np.isfinite(color.values)).any():
            ax.scatter(*points[unknown].T, color=UNKNOWN, **style)
        color.explain(ax, ax.scatter(*points.T, c=color.values, **style))
    else:
        # In the order of the rows, the last category of a sorted file would hide the others.
        order = np.random.default_rng(0).permutation(len(points))
        ax.scatter(*points[order].T, c=color.colours[color.codes[order]], **style)
        color.explain(ax)


def draw_scores(
    scores: Scores,
    chosen: Sequence[int],
    pca: StreamingPCA | None,
    color: Quantity | Categories | None,
    ax: Axes | None,
) -> Figure:
    cells = _Cells(scores, chosen) if scores.count > MOST_POINTS else None
    ax = styled_axes(ax)
    if cells is None:
        _draw_points(ax, np.concatenate([points for _, points in scores.pieces(chosen)]), color)
    elif color is None:
        _draw_density(ax, cells)
    elif isinstance(color, Quantity):
        _draw_means(ax, cells, color)
    else:
        _draw_categories(ax, cells, color)
    ax.set(xlabel=component_name(chosen[0], pca), ylabel=component_name(chosen[1], pca))
    return ax.figure


def scores(
    values: Data,
    components: Sequence[int] | None = None,
    *,
    pca: StreamingPCA | None = None,
    color: Data = None,
    data: Data = None,
    ax: Axes | None = None,
) -> Figure:
    """The scores on two components: as points, or as an image of all if there are over 20,000.

    Parameters
    ----------
    values : array, path or labelled scores
        (n, k), read a block at a time. Labelled components go by their coordinate.
    components : pair of int, optional
        Counted from 0; the first two by default.
    pca : StreamingPCA, optional
        Adds each component's share to the labels.
    color : array (n,) or str, optional
        A number, date or category for each sample, or the name of a coordinate, an `obs` column,
        a table's column or a feature.
    data : path, array or Source, optional
        What was transformed, in which `color` is looked up.
    ax : matplotlib Axes, optional
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    opened = Scores(values, pca, data)
    held = sorted(opened.columns)
    components = held[:2] if components is None else components
    if len(held) < 2 or np.size(components) != 2:
        raise DataError(
            f"a picture of scores needs two components; got components={components!r} of "
            f"{opened.count} × {len(held)} scores"
        )
    chosen = checked_components(components, held)
    return draw_scores(opened, chosen, pca, None if color is None else colouring(color, opened), ax)

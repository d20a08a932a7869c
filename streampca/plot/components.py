"""Components, each with the picture that suits its features and the one that suits its samples."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..estimator import StreamingPCA
from ..formats.labels import Labels, numbered
from ..options import Data
from ..sizes import ceil_div
from . import panels
from .canvas import canvas_of
from .panels import Panel
from .placement import BLANK, Placement, on_the_globe, place
from .samples import Scores
from .style import checked_components, component_name, new_figure, shortened

Array = np.ndarray

MOST_PIXELS = 2**19  # of a component's map of scores
MOST_STEPS = 10_000  # of a series; a longer one is drawn as an envelope
STRETCHES = 600


def _line_of(labels: Labels) -> Labels | None:
    """The one axis that is longer than 1; None for a grid."""
    long_axes = [axis for axis, size in enumerate(labels.shape) if size > 1]
    if len(long_axes) > 1:
        return None
    return labels.part(long_axes or [0]) if labels.dims else Labels((1,), (numbered(0),))


def _along(line: Labels, title: str, values: Array) -> Panel:
    """Loadings on a single axis."""
    if line.size > 1 and (globe := on_the_globe(line)):
        return panels.sites(title, values, globe)
    along, few = place(line, 0), np.isfinite(values).sum() <= panels.MOST_BARS
    if along.names is not None or (along.kind == "index" and few):
        return panels.bars(title, values, along.names)
    return panels.line(title, values, along, "loading")


def loading_panels(pca: StreamingPCA, chosen: Sequence[int]) -> list[list[Panel]]:
    """The panels of each of some components."""
    values = np.where(pca.feature_mask_, pca.components_[list(chosen)], np.nan)
    rows = [(component_name(at, pca), row) for at, row in zip(chosen, values, strict=True)]
    labels = pca._seen.features.labels
    if (line := _line_of(labels)) is not None:
        return [[_along(line, title, row)] for title, row in rows]
    names, rest = labels.part([0]).names, _line_of(labels.part(range(1, len(labels.dims))))
    if names is not None and rest is not None and len(names) <= panels.MOST_NAMED_PLANES:
        return [  # a few variables side by side, each a spectrum or a set of stations
            [
                _along(rest, f"{title}, {shortened(name)}", part)
                for name, part in zip(names, row.reshape(len(names), -1), strict=True)
            ]
            for title, row in rows
        ]
    canvas = canvas_of(labels)
    cells = canvas.planes()
    return [
        panels.images(title, np.where(cells == BLANK, np.nan, row[cells]), canvas, "loading")
        for title, row in rows
    ]


def _at_cells(scores: Scores, chosen: Sequence[int], cells: Array, of_rows: Array | None) -> Array:
    """(components, *cells.shape): the scores at flat positions of a grid; NaN where it has none."""
    wanted, inverse = np.unique(cells, return_inverse=True)
    found = np.full((len(chosen), len(wanted)), np.nan)
    for rows, values in scores.pieces(chosen):
        here = np.arange(rows.start, rows.stop) if of_rows is None else of_rows[rows]
        at = np.minimum(wanted.searchsorted(here), len(wanted) - 1)
        hit = wanted[at] == here
        found[:, at[hit]] = values[hit].T
    return found[:, inverse.reshape(cells.shape)]


def _envelopes(scores: Scores, chosen: Sequence[int], along: Placement) -> tuple[Array, Array]:
    """The middles of equal stretches of a series, and each one's least, mean and greatest."""
    first, filled = along.positions.min(), along.indices != BLANK
    length, stretch = along.positions.max() - first, np.empty(scores.count, np.int16)
    shares = (along.positions[filled] - first) / length
    stretch[along.indices[filled]] = np.minimum(shares * STRETCHES, STRETCHES - 1)
    least, greatest = np.full((2, len(chosen), STRETCHES), np.nan)
    sums, counts = np.zeros((2, len(chosen), STRETCHES))
    for rows, values in scores.pieces(chosen):
        for at, column in enumerate(values.T):
            known = np.isfinite(column)
            where, column = stretch[rows][known], column[known]
            np.fmin.at(least[at], where, column)
            np.fmax.at(greatest[at], where, column)
            sums[at] += np.bincount(where, column, STRETCHES)
            counts[at] += np.bincount(where, minlength=STRETCHES)
    means = sums / np.where(counts, counts, np.nan)
    middles = first + length * ((np.arange(STRETCHES) + 0.5) / STRETCHES)
    return middles, np.stack([least, means, greatest], axis=1)


def is_arranged(scores: Scores, pca: StreamingPCA) -> bool:
    """Whether the samples form a grid or a series, as cells and the rows of a table do not."""
    if (line := _line_of(scores.layout()[0])) is None:
        return True
    along, frames = place(line, 0), _line_of(pca._seen.features.labels) is None
    return along.kind != "index" or (frames and along.names is None)


def score_panels(scores: Scores, pca: StreamingPCA, chosen: Sequence[int]) -> list[list[Panel]]:
    """The panels of each of some components, from one pass."""
    titles, (labels, of_rows) = [f"PC {at + 1} scores" for at in chosen], scores.layout()
    if (line := _line_of(labels)) is None:
        canvas = canvas_of(labels).within(MOST_PIXELS)
        maps = zip(titles, _at_cells(scores, chosen, canvas.planes(), of_rows), strict=True)
        return [panels.images(title, planes, canvas, "score") for title, planes in maps]
    along = place(line, 0)
    if scores.count > MOST_STEPS:
        middles, spreads = _envelopes(scores, chosen, along)
        pairs = zip(titles, spreads, strict=True)
        return [[panels.envelope(title, middles, spread, along)] for title, spread in pairs]
    series = np.concatenate([values for _, values in scores.pieces(chosen)]).T
    joined = is_arranged(scores, pca)
    pairs = zip(titles, series, strict=True)
    return [[panels.line(title, row, along, "score", joined)] for title, row in pairs]


def _figure_of(groups: list[list[Panel]], figure: Figure | None) -> Figure:
    """A row for each component, or two components to a row if each has one panel."""
    if (each := len(groups[0])) == 1:
        rows = [sum(groups[at : at + 2], []) for at in range(0, len(groups), 2)]
    else:
        width = ceil_div(each, ceil_div(each, 4))
        rows = [group[at : at + width] for group in groups for at in range(0, each, width)]
    heights = [max(panel.height for panel in row) for row in rows]
    figure = new_figure() if figure is None else figure
    figure.set_size_inches(len(rows[0]) * panels.WIDTH, sum(heights))
    cells = figure.add_gridspec(
        len(rows), len(rows[0]), height_ratios=heights, wspace=0.05, hspace=0.05
    )
    for down, row in enumerate(rows):
        for across, panel in enumerate(row):
            panel.draw(figure.add_subplot(cells[down, across]))
    return figure


def loadings(
    pca: StreamingPCA,
    components: int | Sequence[int] | None = None,
    *,
    figure: Figure | None = None,
) -> Figure:
    """A panel for each of some components. Unused features are blank.

    Features that have names, or are few, are bars. Others along one axis are a spectrum, and
    along more axes an image or a map, placed by their coordinates.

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
    held = range(pca.n_components_)
    chosen = checked_components(held[:4] if components is None else components, held)
    return _figure_of(loading_panels(pca, chosen), figure)


def modes(
    pca: StreamingPCA,
    scores: Data,
    components: int | Sequence[int] | None = None,
    *,
    data: Data = None,
    figure: Figure | None = None,
) -> Figure:
    """Loadings beside scores: a map and a time series, or a spectrum and a map.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    scores : array, path or labelled scores
        (n, k), read a block at a time in one pass.
    components : int or sequence of int, optional
        Counted from 0; the first four by default.
    data : path, array or Source, optional
        What was transformed, for the axes and coordinates of scores that have none. Its values
        are not read.
    figure : matplotlib Figure, optional
        An empty figure to resize and draw in.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    opened = Scores(scores, pca, data)
    held = sorted(opened.columns)
    chosen = checked_components(held[:4] if components is None else components, held)
    pairs = zip(loading_panels(pca, chosen), score_panels(opened, pca, chosen), strict=True)
    return _figure_of([left + right for left, right in pairs], figure)

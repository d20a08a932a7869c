"""Scores on two components, as points or as a density."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .. import api
from ..errors import DataError
from ..estimator import StreamingPCA
from ..formats.foreign_labels import labelled
from ..formats.labels import Labels
from ..kernels import blocks
from ..kernels.dense import row_slices
from ..options import Data, RunOptions
from ..outputs.labelled import COMPONENT
from ..outputs.mapping import RowFunction, map_rows
from ..sources.alignment import align
from ..sources.building import Request
from ..sources.lazy import counted
from ..sources.opening import open_source
from ..sources.scans import RowScan
from ..sources.source import Source
from .style import BLUE, LITERAL, checked_components, component_name, shortened, styled_axes

Array = np.ndarray

MOST_POINTS = 20_000  # beyond this, scores are drawn as a density
MOST_BINS = 200
ROWS_AT_ONCE = 2**21
MOST_CATEGORIES = 20
COMPONENT_AXES = (COMPONENT, "pc")


def _pairs(source: Source, columns: list[int]) -> Iterator[Array]:
    """Two columns of the scores, a bounded number of rows at a time."""

    def pick(block: blocks.Block, space: object) -> Array:
        return blocks.to_dense(block.data[:, columns])

    function = RowFunction(pick, 2, RowScan, "points", 2)
    for rows in row_slices(source.shape[0], ROWS_AT_ONCE):
        part = api.open(source, samples=rows)
        yield np.asarray(map_rows(function, part, RunOptions(progress=False), None), np.float64)


def _draw_density(ax: Axes, source: Source, columns: list[int]) -> None:
    def finite() -> Iterator[Array]:
        return (pair[np.isfinite(pair).all(axis=1)] for pair in _pairs(source, columns))

    ends = np.array([(pair.min(axis=0), pair.max(axis=0)) for pair in finite() if len(pair)])
    if not len(ends):
        raise DataError(f"{source.name} has no row of finite scores")
    bins = min(MOST_BINS, math.isqrt(source.shape[0] // 8))  # sparser cells look like noise
    edges = [np.histogram_bin_edges(ends[..., axis], bins) for axis in (0, 1)]
    counts = np.sum([np.histogramdd(pair, edges)[0] for pair in finite()], axis=0)
    mesh = ax.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0), norm=LogNorm(), rasterized=True)
    ticks = LogLocator(subs=(1, 3))
    bar = ax.figure.colorbar(mesh, ax=ax, ticks=ticks, format="{x:,.0f}", label="samples in a cell")
    bar.minorticks_off()


def _draw_points(ax: Axes, points: Array, color: Array | None) -> None:
    size = float(np.clip(12_000 / len(points), 1, 24))
    style = {"s": size, "linewidths": 0, "alpha": 0.75, "rasterized": True}
    if color is None:
        ax.scatter(*points.T, color=BLUE, **style)
        return
    if color.dtype.kind in "iuf":
        ax.figure.colorbar(ax.scatter(*points.T, c=color, **style), ax=ax)
        return
    names, codes = np.unique(color.astype(str), return_inverse=True)
    palette = np.array(color_sequences["tab10" if len(names) <= 10 else "tab20"])
    ax.scatter(*points.T, c=palette[codes % len(palette)], **style)
    if len(names) <= MOST_CATEGORIES:
        marks = [ax.plot([], [], "o", color=shade)[0] for shade in palette[: len(names)]]
        legend = ax.legend(
            marks, [""] * len(names), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
        )
        # Set afterwards, because a legend hides labels that begin with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=shortened(name), **LITERAL)


def open_scores(values: Data) -> Source:
    """Labelled scores have a sample at each point of all axes but that of the components."""
    renamed = "pc" in getattr(values, "dims", ())  # where the samples have a `component`
    by_name_alone = Labels((0,), ("pc" if renamed else COMPONENT,))
    return counted(open_source(values, Request(expected=by_name_alone), "the scores"))


def _components_in(source: Source, pca: StreamingPCA | None) -> list[int]:
    """Which component each column of some scores holds."""
    width, dims = source.shape[1], source.features.dims
    named = len(dims) == 1 and dims[0] in COMPONENT_AXES
    coordinate = source.features.coordinate(dims[0]) if named else None
    if coordinate is None:
        if pca is not None and pca.n_components_ != width:
            raise DataError(
                f"{source.name} has {width} columns, but the model has {pca.n_components_} "
                "components"
            )
        return list(range(width))
    numbers: list[int] = coordinate.load().tolist()
    limit = math.inf if pca is None else pca.n_components_
    if len({at for at in numbers if isinstance(at, int) and 0 <= at < limit}) < width:
        raise DataError(
            f"the scores have {dims[0]}={shortened(numbers, 60)}; these must be distinct indices "
            f"of components, from 0{'' if pca is None else f' to {limit - 1}'}"
        )
    return numbers


def _for_each_sample(color: Data, source: Source) -> Array:
    given, count = labelled(color), source.shape[0]
    if (rows := align(given.labels, source.row_labels(), "color", "samples")) is not None:
        return given.values.ravel()[rows]
    if given.values.shape not in ((count,), source.sample_shape):
        raise DataError(f"color has shape {given.values.shape}, but there are {count} samples")
    return given.values.ravel()


def scores(
    values: Data,
    components: Sequence[int] | None = None,
    *,
    pca: StreamingPCA | None = None,
    color: Data = None,
    ax: Axes | None = None,
) -> Figure:
    """The scores on two components: as points, or as a density if there are over 20,000.

    Parameters
    ----------
    values : array, path or labelled scores
        (n, k), read a block at a time. Labelled components go by their coordinate.
    components : pair of int, optional
        Counted from 0; the first two by default.
    pca : StreamingPCA, optional
        Adds each component's share to the labels.
    color : array (n,), optional
        A number or a category for each sample. With it, many samples are thinned to a
        seeded random subset in place of a density.
    ax : matplotlib Axes, optional
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    source = open_scores(values)
    (count, width), held = source.shape, _components_in(source, pca)
    components = sorted(held)[:2] if components is None else components
    if not count or width < 2 or np.size(components) != 2:
        raise DataError(
            f"a picture of scores needs some rows and two components; got components={components!r}"
            f" of {count} × {width} scores"
        )
    color = None if color is None else _for_each_sample(color, source)
    chosen = checked_components(components, held)
    columns, ax = [held.index(at) for at in chosen], styled_axes(ax)
    if count > MOST_POINTS and color is None:
        _draw_density(ax, source, columns)
    else:
        shown = np.arange(count)
        if count > MOST_POINTS:
            shown = np.sort(np.random.default_rng(0).choice(count, MOST_POINTS, replace=False))
            ax.set_title(f"{MOST_POINTS:,} of {count:,} samples", loc="right", fontsize="small")
        points = np.concatenate(list(_pairs(source.select(shown), columns)))
        _draw_points(ax, points, None if color is None else color[shown])
    ax.set(xlabel=component_name(chosen[0], pca), ylabel=component_name(chosen[1], pca))
    return ax.figure

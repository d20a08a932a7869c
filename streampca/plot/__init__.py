"""Pictures of a model and its scores. Each function returns the matplotlib figure that it drew in.

Arguments count components from 0, as `components_` does; labels count them from 1.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import api
from ..errors import DataError, MissingExtraError, OptionError
from ..estimator import StreamingPCA
from ..formats.foreign_labels import labelled
from ..formats.labels import Labels
from ..kernels import blocks
from ..kernels.dense import row_slices
from ..options import RunOptions
from ..outputs.display import printable
from ..outputs.labelled import COMPONENT
from ..outputs.mapping import RowFunction, map_rows
from ..sizes import ceil_div
from ..sources.alignment import align
from ..sources.building import Request
from ..sources.lazy import counted
from ..sources.opening import open_source
from ..sources.source import Source
from ..sources.steps import Steps
from .placement import Placement, place

try:
    import matplotlib
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter
except ImportError as error:
    raise MissingExtraError("pictures need matplotlib; install streampca[plot]") from error

__all__ = ["loadings", "scores", "scree"]

Array = np.ndarray

MOST_POINTS = 20_000  # beyond this, scores are drawn as a density
MOST_BINS = 200
ROWS_AT_ONCE = 2**21
NEGLIGIBLE_SHARE = 1e-15
MOST_BARS = 20
MOST_SLICES = 3
MOST_CATEGORIES = 20
COMPONENT_AXES = (COMPONENT, "pc")
BLUE, RED, GREY = "#2b6cb0", "#c0452f", "#d9d9d9"
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def _short(name: object, limit: int = 32) -> str:
    text = printable(name)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def _new_figure() -> Any:
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained")


def _axes(ax: Any) -> Any:
    ax = _new_figure().add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _component_name(index: int, pca: StreamingPCA | None) -> str:
    share = "" if pca is None else f" ({pca.explained_variance_ratio_[index]:.1%})"
    return f"PC {index + 1}{share}"


def _checked_components(components: Any, available: Sequence[int]) -> list[int]:
    chosen = np.ravel(components).tolist()
    if not chosen or not all(isinstance(at, int) and at in available for at in chosen):
        last = len(available) - 1
        which = f"from 0 to {last}" if max(available) == last else f"among {sorted(available)}"
        raise OptionError(f"components={components!r} is not valid; give indices {which}")
    return chosen


def scree(pca: StreamingPCA, *, log: bool = False, ax: Any = None) -> Any:
    """Each component's share of the variance, and their running total."""
    shares = pca.explained_variance_ratio_
    numbers, few = np.arange(1, len(shares) + 1), len(shares) <= 60
    ax = _axes(ax)
    if few:
        ax.bar(numbers, shares, color=BLUE, label="each")
    else:
        ax.stairs(shares, np.arange(len(shares) + 1) + 0.5, fill=True, color=BLUE, label="each")
    ax.plot(
        numbers, shares.cumsum(), color=RED, marker="o" if few else "", ms=3, label="cumulative"
    )
    if log:
        ax.set_yscale("log")
        # A variance that is only rounding would squeeze the others into the top of the picture.
        ax.set_ylim(shares[shares > NEGLIGIBLE_SHARE].min(initial=1) / 3, 1.5)
    else:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="component", ylabel="share of the variance", axisbelow=True)
    ax.set_xlim(0.4, len(shares) + 0.6)
    ax.grid(axis="y", color=GREY, linewidth=0.6)
    ax.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return ax.figure


def _pairs(source: Source, columns: list[int]) -> Iterator[Array]:
    """Two columns of the scores, a bounded number of rows at a time."""

    def pick(block: blocks.Block, space: object) -> Array:
        return blocks.to_dense(block.data[:, columns])

    function = RowFunction(pick, 2, lambda _: Steps(), "points", 2)
    for rows in row_slices(source.shape[0], ROWS_AT_ONCE):
        part = api.open(source, samples=rows)
        yield np.asarray(map_rows(function, part, RunOptions(progress=False), None), np.float64)


def _draw_density(ax: Any, source: Source, columns: list[int]) -> None:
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


def _draw_points(ax: Any, points: Array, color: Array | None) -> None:
    size = float(np.clip(12_000 / len(points), 1, 24))
    style = {"s": size, "linewidths": 0, "alpha": 0.75, "rasterized": True}
    if color is None:
        ax.scatter(*points.T, color=BLUE, **style)
        return
    if color.dtype.kind in "iuf":
        ax.figure.colorbar(ax.scatter(*points.T, c=color, **style), ax=ax)
        return
    names, codes = np.unique(color.astype(str), return_inverse=True)
    palette = np.array(matplotlib.color_sequences["tab10" if len(names) <= 10 else "tab20"])
    ax.scatter(*points.T, c=palette[codes % len(palette)], **style)
    if len(names) <= MOST_CATEGORIES:
        marks = [ax.plot([], [], "o", color=shade)[0] for shade in palette[: len(names)]]
        legend = ax.legend(
            marks, [""] * len(names), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
        )
        # Set afterwards, because a legend hides labels that begin with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=_short(name), **_LITERAL)


def open_scores(values: Any) -> Source:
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
            f"the scores have {dims[0]}={_short(numbers, 60)}; these must be distinct indices of "
            f"components, from 0{'' if pca is None else f' to {limit - 1}'}"
        )
    return numbers


def _for_each_sample(color: Any, source: Source) -> Array:
    given, count = labelled(color), source.shape[0]
    if (rows := align(given.labels, source.row_labels(), "color", "samples")) is not None:
        return given.values.ravel()[rows]
    if given.values.shape not in ((count,), source.sample_shape):
        raise DataError(f"color has shape {given.values.shape}, but there are {count} samples")
    return given.values.ravel()


def scores(
    values: Any,
    components: Sequence[int] | None = None,
    *,
    pca: StreamingPCA | None = None,
    color: Any = None,
    ax: Any = None,
) -> Any:
    """The scores on two components, by default the first: as points, or a density if they are many.

    `values` is an array, a file or labelled scores, whose components go by their coordinate.
    `pca` adds each component's share to the labels. `color` has a number or a category for each
    sample; with it, many samples are thinned to a seeded random subset in place of a density.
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
    chosen = _checked_components(components, held)
    columns, ax = [held.index(at) for at in chosen], _axes(ax)
    if count > MOST_POINTS and color is None:
        _draw_density(ax, source, columns)
    else:
        shown = np.arange(count)
        if count > MOST_POINTS:
            shown = np.sort(np.random.default_rng(0).choice(count, MOST_POINTS, replace=False))
            ax.set_title(f"{MOST_POINTS:,} of {count:,} samples", loc="right", fontsize="small")
        points = np.concatenate(list(_pairs(source.select(shown), columns)))
        _draw_points(ax, points, None if color is None else color[shown])
    ax.set(xlabel=_component_name(chosen[0], pca), ylabel=_component_name(chosen[1], pca))
    return ax.figure


def _draw_bars(ax: Any, values: Array, names: Array | None) -> None:
    shown = np.flatnonzero(~np.isnan(values))
    label = "loading"
    if len(shown) > MOST_BARS:
        label = f"loading (the {MOST_BARS} largest of {len(shown):,})"
        shown = shown[np.argsort(-np.abs(values[shown]), kind="stable")[:MOST_BARS]]
    places = np.arange(len(shown))
    ax.barh(places, values[shown], color=np.where(values[shown] < 0, BLUE, RED))
    ticks = [_short(at if names is None else names[at]) for at in shown]
    ax.set_yticks(places, ticks, fontsize="small", **_LITERAL)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.set(xlabel=label, ylim=(len(shown) - 0.4, -0.6))


def _draw_spectrum(ax: Any, values: Array, along: Placement) -> None:
    values, positions = along.arrange(values, 0), along.positions
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.plot(positions, values, color=BLUE, linewidth=1.1)
    # A line leaves out a feature whose neighbours are both unused.
    unused = np.pad(np.isnan(values), 1, constant_values=True)
    alone = unused[:-2] & unused[2:] & ~unused[1:-1]
    ax.plot(positions[alone], values[alone], ".", color=BLUE, ms=3)
    ax.set_xlabel(_short(along.label, 48) or "feature", **_LITERAL)
    ax.set_ylabel("loading")
    ax.margins(x=0)


def _draw_image(ax: Any, values: Array, labels: Labels, axes: list[int], reach: float) -> Any:
    y, x = (place(labels, axis) for axis in axes)
    mesh = ax.pcolormesh(
        x.positions,
        y.positions,
        x.arrange(y.arrange(values, 0), 1),
        cmap=matplotlib.colormaps["RdBu_r"].with_extremes(bad=GREY),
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
    ax.set_xlabel(_short(x.label, 48), **_LITERAL)
    ax.set_ylabel(_short(y.label, 48), **_LITERAL)
    return mesh


def _place_name(labels: Labels, axis: int, index: int) -> str:
    coordinate = labels.coordinate(labels.dims[axis])
    if coordinate is None:
        return _short(f"{labels.dims[axis].replace('dim_', 'axis ')} = {index}")
    value = coordinate.values[index]
    return _short(f"{labels.dims[axis]} = {f'{value:g}' if isinstance(value, float) else value}")


def _grid(figure: Any, count: int, columns: int, panel: tuple[float, float]) -> list[Any]:
    columns = min(count, columns)
    rows = ceil_div(count, columns)
    figure.set_size_inches(columns * panel[0], rows * panel[1])
    cells = figure.add_gridspec(rows, columns, wspace=0.06, hspace=0.08)
    return [_axes(figure.add_subplot(cells[at])) for at in range(count)]


def _draw_images(figure: Any, values: Array, titles: list[str], labels: Labels) -> None:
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
            ax.set_title(", ".join([title, *where]), loc="left", fontsize="medium", **_LITERAL)
        figure.colorbar(mesh, cax=ax.inset_axes([1.04, 0, 0.045, 1]))


def loadings(
    pca: StreamingPCA, components: int | Sequence[int] | None = None, *, figure: Any = None
) -> Any:
    """A panel for each of `components`, by default the first four. Unused features are blank.

    Features that have names, or are few, are bars. Others along one axis are a spectrum, and
    along more axes an image, placed by their coordinates. An empty `figure` is resized and used.
    """
    count = pca.n_components_
    components = range(min(count, 4)) if components is None else components
    chosen = _checked_components(components, range(count))
    values = np.where(pca.feature_mask_, pca.components_[chosen], np.nan)
    titles = [_component_name(at, pca) for at in chosen]
    labels = pca._seen.features.labels
    long_axes = [axis for axis, size in enumerate(labels.shape) if size > 1]
    figure = _new_figure() if figure is None else figure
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

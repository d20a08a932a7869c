"""A model as one HTML page that needs no other file, script or network."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path

import numpy as np

from .errors import OptionError
from .estimator import StreamingPCA
from .options import Data, PathLike
from .outputs import display
from .plot.colouring import Categories, colouring
from .plot.components import is_arranged, loading_panels, score_panels
from .plot.panels import WIDTH, Panel
from .plot.samples import Scores
from .plot.scatter import draw_scores
from .plot.variances import draw_scree, rank_of
from .storage.atomic import check_target, local_path, replacing

# isort: split
# After `plot`, which says how to install matplotlib.
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

SHOWN_LOADINGS = 6
SHOWN_VARIANCES = 12
STEEP = 30  # the ratio of the first variance to the median one that calls for a logarithmic axis

# By this beginning a report is known, and may be replaced unasked.
_OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="streampca report">
"""

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a202c; background: white;
       max-width: 60rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin-bottom: 0 }
h1 + p { color: #4a5568; margin-top: .25rem }
h2 { font-size: 1.15rem; margin-top: 2rem; border-bottom: 1px solid #e2e8f0 }
img { max-width: 100%; display: block }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .6rem; text-align: right; white-space: nowrap }
thead th { border-bottom: 1px solid #a0aec0 }
tbody tr:nth-child(even) { background: #f4f6f9 }
summary { cursor: pointer; color: #2b6cb0; margin: .5rem 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.5rem }
dt { color: #4a5568 }
dd { margin: 0 }
.beside { display: flex; flex-wrap: wrap; gap: 1.5rem; align-items: start }
.key { flex: 1 1 18rem; font-size: .85rem }
.key ul { list-style: none; padding: 0; margin: 0; columns: 11rem }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr));
          gap: .5rem 1.5rem; align-items: start }
.panels + .panels { border-top: 1px solid #edf2f7; margin-top: .5rem; padding-top: .5rem }
.panels img { width: 100%; max-width: 32rem }
@media (max-width: 30rem) { dl { display: block } dd { margin-bottom: .4rem }
                            th, td { padding: .1rem .35rem } }
"""


def _text(value: object) -> str:
    return escape(display.printable(value))


def _picture(description: str, size: tuple[float, float], draw: Callable[[Axes], object]) -> str:
    """As SVG with real text, which the browser can set in any script."""
    figure, svg = Figure(figsize=size, layout="constrained"), io.BytesIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "streampca"}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{_text(description)}" src="data:image/svg+xml;base64,{data}">'


def _facts(pca: StreamingPCA) -> str:
    info = pca.info_
    shape = " × ".join(f"{size:,}" for size in pca.feature_shape_ or (1,))
    facts = {
        "Samples": f"{pca.n_samples_seen_:,}",
        "Features": f"{shape}, of which {pca.feature_mask_.sum():,} used",
        "Options": display.changed_options(pca) or "the defaults",
        "Solver": f"{info.solver}, with {info.precision} precision",
        "Passes over the data": f"{info.passes:.3g}",
        "Bound on each variance's error": f"{info.variance_error_bound:.3g}",
    }
    left_out = {
        "Samples with no values": info.missing_samples,
        "Features with no values": info.missing_features,
        "Samples dropped for gaps": info.dropped_samples,
        "Features dropped for gaps": info.dropped_features,
        "Chunks read as the fill value": info.absent_chunks,
    }
    facts |= {name: f"{count:,}" for name, count in left_out.items() if count}
    entries = (f"<dt>{name}</dt><dd>{_text(value)}</dd>" for name, value in facts.items())
    return f"<dl>{''.join(entries)}</dl>"


def _findings(pca: StreamingPCA, rank: int | None) -> str:
    """What the scree plot shows, in words."""
    found = []
    if rank is not None:
        found.append(
            f"If the noise is of one size in all features, the estimated rank (the number of "
            f"components that stand above it) is {rank:,}."
        )
    shown = min(SHOWN_LOADINGS, SHOWN_LOADINGS if rank is None else rank)
    gaps = -np.diff(pca.explained_variance_)[:shown]
    close = np.flatnonzero(gaps < pca.sampling_error()[: len(gaps)]) + 1
    if runs := [run for run in np.split(close, np.flatnonzero(np.diff(close) > 1) + 1) if len(run)]:
        which = ", and of ".join(
            f"components {run[0]} {'to' if len(run) > 1 else 'and'} {run[-1] + 1}" for run in runs
        )
        found.append(
            f"The variances of {which} are within a sampling error of the next, so "
            "other samples could mix their patterns."
        )
    found.append("The error bars assume independent samples.")
    return f"<p>{' '.join(found)}</p>"


def _variances(pca: StreamingPCA) -> str:
    variances, rank = pca.explained_variance_, rank_of(pca)
    log = bool(variances[0] > STEEP * np.median(variances) > 0)
    picture = _picture(
        "Scree plot", (5.4, 3.6), partial(draw_scree, pca, pca.sampling_error(), rank, log)
    )
    section = f'<div class="beside">{picture}{display.variance_table(pca, SHOWN_VARIANCES)}</div>'
    if pca.n_components_ > SHOWN_VARIANCES:
        table = display.variance_table(pca)
        section += f"<details><summary>Every component</summary>{table}</details>"
    return _findings(pca, rank) + section


def _panels(groups: list[list[Panel]]) -> str:
    """Each panel is an image of its own, so that a narrow screen can stack them."""
    return "".join(
        '<div class="panels">'
        + "".join(_picture(each.title, (WIDTH, each.height), each.draw) for each in group)
        + "</div>"
        for group in (groups if len(groups[0]) > 1 else [sum(groups, [])])
    )


def _key(categories: Categories) -> str:
    """As text of the page, where a legend in the picture would shrink with it on a phone."""
    entries = "".join(
        f'<li><span style="color: {to_hex(colour)}">●</span> {_text(name)}</li>'
        for name, colour in zip(categories.names, categories.colours, strict=True)
    )
    return f'<div class="key"><b>{_text(categories.title)}</b><ul>{entries}</ul></div>'


def _points(pca: StreamingPCA, scores: Scores, color: Data) -> str:
    chosen = sorted(scores.columns)[:2]
    colours = None if color is None else colouring(color, scores)

    def draw(ax: Axes) -> None:
        draw_scores(scores, chosen, pca, colours, ax)
        if legend := ax.get_legend():
            legend.remove()

    picture = _picture(f"Scores on components {chosen[0] + 1} and {chosen[1] + 1}", (5.4, 4), draw)
    key = _key(colours) if isinstance(colours, Categories) else ""
    return f'<div class="beside">{picture}{key}</div>'


def _open(pca: StreamingPCA, scores: Data, data: Data, color: Data) -> Scores | None:
    if scores is None and (data is not None or color is not None):
        raise OptionError("data and color describe the samples of the scores; give scores too")
    opened = None if scores is None else Scores(scores, pca, data)
    if opened and color is not None and len(opened.columns) < 2:
        raise OptionError("color needs scores on two components, but these have one; leave it out")
    return opened


def _page(pca: StreamingPCA, scores: Scores | None, color: Data, title: str) -> str:
    # First, so that a mistake in `color` is found before the other pictures are drawn.
    points = _points(pca, scores, color) if scores and len(scores.columns) > 1 else ""
    sections = {"Variance": _variances(pca)}
    if scores and (is_arranged(scores, pca) or not points):
        shown = sorted(scores.columns)[:SHOWN_LOADINGS]
        pairs = zip(loading_panels(pca, shown), score_panels(scores, pca, shown), strict=True)
        sections["Components"] = _panels([left + right for left, right in pairs])
        sections["Scores"] = points
    else:
        sections["Scores"] = points
        sections["Loadings"] = _panels(
            loading_panels(pca, range(pca.n_components_)[:SHOWN_LOADINGS])
        )
    sections["The fit"] = _facts(pca)
    body = "\n".join(f"<h2>{name}</h2>\n{part}" for name, part in sections.items() if part)
    return (
        f'{_OPENING}<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>{_text(title)}</h1>\n<p>{_text(display.summary(pca))}</p>\n{body}\n</html>\n"
    )


def page(
    pca: StreamingPCA,
    *,
    scores: Data = None,
    data: Data = None,
    color: Data = None,
    title: str = "Principal components",
) -> str:
    """The report on a model: its variances, its loadings and how it was fitted.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    scores : anything that `plot.scores` takes, optional
        Adds pictures of them: as series or maps where the samples form one, and as points.
    data : path, array or Source, optional
        What was transformed, for the coordinates and columns that the scores lack.
    color : array (n,) or str, optional
        Colours the points, as in `plot.scores`.
    title : str
        The page's heading.

    Returns
    -------
    str
        The HTML.
    """
    return _page(pca, _open(pca, scores, data, color), color, title)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING.encode()


def write(
    pca: StreamingPCA,
    path: PathLike,
    *,
    scores: Data = None,
    data: Data = None,
    color: Data = None,
    title: str = "Principal components",
    overwrite: bool = False,
) -> Path:
    """Write `page` to a file, atomically.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    path : path
        A local file.
    scores : anything that `plot.scores` takes, optional
        Adds pictures of them: as series or maps where the samples form one, and as points.
    data : path, array or Source, optional
        What was transformed, for the coordinates and columns that the scores lack.
    color : array (n,) or str, optional
        Colours the points, as in `plot.scores`.
    title : str
        The page's heading.
    overwrite : bool, default False
        Replace any file. Only another report is replaced unasked.

    Returns
    -------
    Path
        The file that was written.
    """
    target = local_path(path, "path")
    opened = _open(pca, scores, data, color)
    check_target(target, overwrite or _is_report(target), opened.paths() if opened else ())
    html = _page(pca, opened, color, title)
    with replacing(target, durable=True) as draft:
        draft.write_bytes(html.encode())
    return target

"""A model as one HTML page that needs no other file, script or network."""

import base64
import io
import warnings
from collections.abc import Callable
from html import escape
from pathlib import Path

from . import plot
from .estimator import StreamingPCA
from .options import Data, PathLike
from .outputs import display
from .plot.scatter import open_scores
from .storage.atomic import check_target, local_path, replacing

# isort: split
# After `plot`, which says how to install matplotlib.
from matplotlib import rc_context
from matplotlib.figure import Figure

SHOWN_LOADINGS = 6
SHOWN_VARIANCES = 12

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
"""


def _text(value: object) -> str:
    return escape(display.printable(value))


def _picture(description: str, draw: Callable[[Figure], object]) -> str:
    """As SVG with real text, which the browser can set in any script."""
    figure, svg = Figure(figsize=(5.6, 3.8), layout="constrained"), io.BytesIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "streampca"}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw(figure)
        figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    data = base64.b64encode(svg.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/svg+xml;base64,{data}">'


def _facts(pca: StreamingPCA) -> str:
    info = pca.info_
    shape = " × ".join(f"{size:,}" for size in pca.feature_shape_ or (1,))
    facts = {
        "Samples": f"{pca.n_samples_seen_:,}",
        "Features": f"{shape}, of which {pca.feature_mask_.sum():,} used",
        "Options": display.changed_options(pca) or "the defaults",
        "Solver": f"{info.solver}, with {info.precision} products",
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


def _variances(pca: StreamingPCA) -> str:
    scree = _picture("Scree plot", lambda figure: plot.scree(pca, ax=figure.add_subplot()))
    section = f'<div class="beside">{scree}{display.variance_table(pca, SHOWN_VARIANCES)}</div>'
    if pca.n_components_ > SHOWN_VARIANCES:
        table = display.variance_table(pca)
        section += f"<details><summary>Every component</summary>{table}</details>"
    return section


def page(pca: StreamingPCA, *, scores: Data = None, title: str = "Principal components") -> str:
    """The report on a model: its variances, its loadings and how it was fitted.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    scores : anything that `plot.scores` takes, optional
        Adds a picture of the first two.
    title : str
        The page's heading.

    Returns
    -------
    str
        The HTML.
    """
    shown = range(min(pca.n_components_, SHOWN_LOADINGS))
    sections = {"Variance": _variances(pca)}
    if scores is not None:
        sections["Scores"] = _picture(
            "Scores on the first two components",
            lambda figure: plot.scores(scores, pca=pca, ax=figure.add_subplot()),
        )
    sections["Loadings"] = _picture(
        "Loadings of the first components", lambda figure: plot.loadings(pca, shown, figure=figure)
    )
    sections["The fit"] = _facts(pca)
    body = "\n".join(f"<h2>{name}</h2>\n{content}" for name, content in sections.items())
    return (
        f'{_OPENING}<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(title)}</title>\n<style>{_STYLE}</style>\n"
        f"<h1>{_text(title)}</h1>\n<p>{_text(display.summary(pca))}</p>\n{body}\n</html>\n"
    )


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
        Adds a picture of the first two.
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
    source = None if scores is None else open_scores(scores)
    inputs = () if source is None else source.paths()
    check_target(target, overwrite or _is_report(target), inputs)
    html = page(pca, scores=source, title=title)
    with replacing(target, durable=True) as draft:
        draft.write_bytes(html.encode())
    return target

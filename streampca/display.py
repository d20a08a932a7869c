"""A model as text, and as a table for notebooks."""

from html import escape
from typing import Any

from .errors import StreamPCAError

SHOWN_COMPONENTS = 10


def _call(pca: Any) -> str:
    def brief(value: Any) -> str:
        return (
            f"<{len(value)} values>"
            if hasattr(value, "__len__") and len(repr(value)) > 60
            else repr(value)
        )

    return f"StreamingPCA({', '.join(f'{name}={brief(value)}' for name, value in pca.changed_options().items())})"


def summary(pca: Any) -> str:
    """One line on what was fitted, or on why there are no results."""
    try:
        info = pca.info_
    except StreamPCAError as error:
        return str(error)
    return (
        f"{pca.n_components_} components of {pca.n_samples_seen_:,} samples × {pca.n_features_in_:,} features explain "
        f"{pca.explained_variance_ratio_.sum():.1%} of the variance ({info.solver} solver, {info.passes:.3g} "
        f"pass{'' if round(info.passes, 2) == 1 else 'es'})"
    )


def variance_rows(pca: Any, most: int | None = None) -> list[tuple[str, str, str, str]]:
    """A heading, then each component's variance, share and cumulative share."""
    ratios = pca.explained_variance_ratio_
    columns = zip(pca.explained_variance_[:most], ratios, ratios.cumsum(), strict=False)
    rows = [
        (str(at), f"{v:.6g}", f"{share:.2%}", f"{total:.2%}")
        for at, (v, share, total) in enumerate(columns, 1)
    ]
    return [("component", "variance", "share", "cumulative"), *rows]


def variance_table(pca: Any, most: int | None = None) -> str:
    heading, *rows = variance_rows(pca, most)
    cells = [
        f"<th>{'</th><th>'.join(heading)}</th>",
        *(f"<td>{'</td><td>'.join(row)}</td>" for row in rows),
    ]
    return f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"


def text(pca: Any) -> str:
    return f"{_call(pca)}\n  {summary(pca)}"


def html(pca: Any) -> str:
    try:
        table = variance_table(pca, SHOWN_COMPONENTS)
    except StreamPCAError:
        table = ""
    return f"<div><code>{escape(_call(pca))}</code><p>{escape(summary(pca))}</p>{table}</div>"

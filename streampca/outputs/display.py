"""A model as text, and as a table for notebooks and reports."""

from html import escape

from ..errors import StreamPCAError
from ..model.attributes import Attributes
from ..options import Data

SHOWN_COMPONENTS = 10


def printable(value: object) -> str:
    """Text with its control characters, line breaks included, written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def counted(count: float, noun: str, plural: str = "") -> str:
    number = f"{count:,}" if isinstance(count, int) else f"{count:.3g}"
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def brief(value: Data) -> str:
    """An option's value, on one short line."""
    text = repr(value)
    if (len(text) > 60 or "\n" in text) and hasattr(value, "__len__"):
        size = value.size if hasattr(value, "shape") else len(value)
        return f"<{counted(int(size), 'value')}>"
    return text


def changed_options(pca: Attributes) -> str:
    return ", ".join(f"{name}={brief(value)}" for name, value in pca.changed_options().items())


def summary(pca: Attributes) -> str:
    """One line on what was fitted, or on why there are no results."""
    try:
        info = pca.info_
    except StreamPCAError as error:
        return str(error)
    how = f"{info.solver} solver, {counted(info.passes, 'pass', 'passes')}"
    if info.variance_error_bound:
        how += f", variances within {info.variance_error_bound:.3g}"
    samples = counted(int(pca.n_samples_seen_), "sample")
    return (
        f"{counted(pca.n_components_, 'component')} of {samples} × "
        f"{counted(pca.n_features_in_, 'feature')}, with "
        f"{pca.explained_variance_ratio_.sum():.1%} of the variance ({how})"
    )


def variance_rows(pca: Attributes, most: int | None = None) -> list[tuple[str, str, str, str]]:
    """A heading, then each component's variance, share and cumulative share."""
    ratios = pca.explained_variance_ratio_[:most]
    columns = zip(pca.explained_variance_[:most], ratios, ratios.cumsum(), strict=True)
    rows = [
        (str(number), f"{variance:.6g}", f"{share:.2%}", f"{total:.2%}")
        for number, (variance, share, total) in enumerate(columns, 1)
    ]
    return [("component", "variance", "share", "cumulative"), *rows]


def variance_table(pca: Attributes, most: int | None = None) -> str:
    heading, *rows = variance_rows(pca, most)
    if left := pca.n_components_ - len(rows):
        rows.append((f"{left:,} more", "", "", ""))
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return (
        f"<table><thead><tr><th>{'</th><th>'.join(heading)}</th></tr></thead>"
        f"<tbody>{body}</tbody></table>"
    )


def text(pca: Attributes) -> str:
    return f"StreamingPCA({changed_options(pca)})\n  {summary(pca)}"


def html(pca: Attributes) -> str:
    try:
        table = variance_table(pca, SHOWN_COMPONENTS)
    except StreamPCAError:
        table = ""
    call = f"StreamingPCA({changed_options(pca)})"
    return f"<div><code>{escape(call)}</code><p>{escape(summary(pca))}</p>{table}</div>"

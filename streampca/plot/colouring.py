"""A side column as the colours of samples."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgb
from matplotlib.dates import date2num

from ..options import Data
from ..sizes import ceil_div
from ..storage.files import natural_order
from .placement import drawable_times
from .samples import Scores
from .style import LITERAL, mark_dates, shortened

Array = np.ndarray

MOST_CLASSES = 20  # integers with more values than this are quantities
UNKNOWN = to_rgb("0.8")
_PAIRS, _SHADES = color_sequences["tab20"], color_sequences["tab20b"]
# Strong colours first, and no grey, which is for samples without a category.
PALETTE = [
    c for c in (*_PAIRS[::2], *_SHADES[::4], *_PAIRS[1::2], *_SHADES[2::4]) if len(set(c)) > 1
]
MOST_CATEGORIES = len(PALETTE)


@dataclass(frozen=True, eq=False)
class Quantity:
    values: Array  # NaN where unknown
    title: str
    is_time: bool

    def explain(self, ax: Axes, drawn: ScalarMappable, statistic: str = "") -> None:
        bar = ax.figure.colorbar(drawn, ax=ax)
        bar.set_label(statistic + (self.title or "color"), **LITERAL)
        bar.formatter.set_useOffset(False)
        if self.is_time:
            mark_dates(bar.ax.yaxis)


@dataclass(frozen=True, eq=False)
class Categories:
    codes: Array
    names: list[str]
    colours: Array  # (names, 3)
    title: str

    def explain(self, ax: Axes) -> None:
        marks = [ax.plot([], [], "o", color=colour)[0] for colour in self.colours]
        legend = ax.legend(
            marks,
            [""] * len(marks),
            frameon=False,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=ceil_div(len(marks), 16),
            fontsize="small",
            alignment="left",
            handletextpad=0,
            columnspacing=0.5,
            labelspacing=0.3,
        )
        legend.set_title(self.title)
        legend.get_title().set(**LITERAL)
        # Set afterwards, because a legend hides labels that begin with an underscore.
        for text, name in zip(legend.get_texts(), self.names, strict=True):
            text.set(text=shortened(name, 32 if len(marks) <= 16 else 18), **LITERAL)


def _categories(values: Array, title: str) -> Categories:
    """The commonest get a colour each. The others share grey with those that are missing."""
    counts = Counter(values)
    # pandas's NA cannot be compared, so all that stand for a gap are known by their text.
    gaps = {
        v for v in counts if not isinstance(v, str) and str(v) in ("nan", "None", "<NA>", "NaT")
    }
    known = [value for value, _ in counts.most_common() if value not in gaps]
    shown = sorted(known[:MOST_CATEGORIES], key=lambda value: natural_order(str(value)))
    code_of = {value: code for code, value in enumerate(shown)}
    codes = np.fromiter((code_of.get(value, len(shown)) for value in values), np.uint8, len(values))
    names, colours = list(map(str, shown)), PALETTE[: len(shown)]
    rest = [f"{len(known) - len(shown):,} others"] * (len(known) > len(shown))
    if grey := ", ".join(rest + ["missing"] * bool(gaps)):
        names, colours = [*names, grey], [*colours, UNKNOWN]
    return Categories(codes, names, np.array(colours), title)


def colouring(color: Data, scores: Scores) -> Quantity | Categories:
    values = scores.beside(color, "color")
    name = color if isinstance(color, str) else getattr(color, "name", None)
    title, kind = shortened(name) if isinstance(name, str) else "", values.dtype.kind
    if kind == "M":
        column = scores.samples.sample_labels[0].column(color) if isinstance(color, str) else None
        values, units = drawable_times(values, column.attrs if column else {})
        if units:
            return Quantity(values, f"{title} ({units})", False)
        return Quantity(date2num(values), title, True)
    declared = str(getattr(color, "dtype", "")) == "category"
    classes = kind in "iu" and len(np.unique(values)) <= MOST_CLASSES
    if kind not in "iuf" or classes or declared:
        return _categories(values, title)
    return Quantity(values, title, False)

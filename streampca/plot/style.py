"""What all the pictures share: colours, axes and the names of components."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from ..errors import OptionError
from ..estimator import StreamingPCA
from ..outputs.display import printable
from .placement import Placement

BLUE, RED, GREY = "#2b6cb0", "#c0452f", "#d9d9d9"
LITERAL = {"parse_math": False, "usetex": False}
MOST_TICK_NAMES = 24


def shortened(name: object, limit: int = 32) -> str:
    text = printable(name)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def new_figure() -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(layout="constrained")


def styled_axes(ax: Axes | None) -> Axes:
    ax = new_figure().add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def degrees(value: float, kind: str) -> str:
    value = round(value, 6) if kind == "latitude" else round((value + 180) % 360 - 180, 6)
    sides = "SN" if kind == "latitude" else "WE"
    return f"{abs(value):g}°{'' if abs(value) in (0, 180) else sides[bool(value > 0)]}"


class _Degrees(MaxNLocator):
    """Only as many ticks as have room once a map has its shape, which may be a thin strip."""

    def __call__(self) -> Sequence[float]:
        assert isinstance(self.axis, Axis)
        room = self.axis.get_tick_space() if self.axis.axis_name == "y" else 6
        self.set_params(nbins=min(6, max(2, room)))
        return super().__call__()


def mark_dates(axis: Axis) -> None:
    locator = AutoDateLocator(minticks=3, maxticks=7)
    axis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator))


def mark_axis(axis: Axis, along: Placement, unnamed: str = "") -> None:
    """Give an axis the ticks and the label that suit its coordinate."""
    if along.kind in ("latitude", "longitude"):
        span = np.ptp(along.positions)
        axis.set_major_locator(_Degrees(steps=[1.5, 3, 6, 9] if span > 100 else [1, 2, 3, 5, 10]))
        axis.set_major_formatter(lambda value, _: degrees(value, along.kind))
        return
    axis.set_label_text(shortened(along.label, 48) or unnamed, **LITERAL)
    if along.names is not None and len(along.names) <= MOST_TICK_NAMES:
        names = [shortened(name) for name in along.names[along.indices]]
        slant = 90 if axis.axis_name == "x" else 0
        axis.set_ticks(along.positions, names, fontsize="small", rotation=slant, **LITERAL)
    elif along.positions.dtype.kind == "M":
        mark_dates(axis)
    else:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=along.kind == "index"))
        axis.set_major_formatter(ScalarFormatter(useOffset=False))


def component_name(index: int, pca: StreamingPCA | None) -> str:
    if pca is None:
        return f"PC {index + 1}"
    share = 100 * pca.explained_variance_ratio_[index]
    return f"PC {index + 1} ({share:{'.1f' if share >= 1 else '.2g'}}%)"


def checked_components(components: int | Sequence[int], available: Sequence[int]) -> list[int]:
    chosen = np.ravel(components).tolist()
    if not chosen or not all(isinstance(at, int) and at in available for at in chosen):
        last = len(available) - 1
        which = f"from 0 to {last}" if max(available) == last else f"among {sorted(available)}"
        raise OptionError(f"components={components!r} is not valid; give indices {which}")
    return chosen

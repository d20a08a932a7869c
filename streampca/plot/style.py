"""What all the pictures share: colours, axes and the names of components."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..errors import OptionError
from ..estimator import StreamingPCA
from ..outputs.display import printable

BLUE, RED, GREY = "#2b6cb0", "#c0452f", "#d9d9d9"
LITERAL = {"parse_math": False, "usetex": False}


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


def component_name(index: int, pca: StreamingPCA | None) -> str:
    share = "" if pca is None else f" ({pca.explained_variance_ratio_[index]:.1%})"
    return f"PC {index + 1}{share}"


def checked_components(components: int | Sequence[int], available: Sequence[int]) -> list[int]:
    chosen = np.ravel(components).tolist()
    if not chosen or not all(isinstance(at, int) and at in available for at in chosen):
        last = len(available) - 1
        which = f"from 0 to {last}" if max(available) == last else f"among {sorted(available)}"
        raise OptionError(f"components={components!r} is not valid; give indices {which}")
    return chosen

"""The scree plot."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..estimator import StreamingPCA
from .style import BLUE, GREY, RED, styled_axes

NEGLIGIBLE_SHARE = 1e-15


def scree(pca: StreamingPCA, *, log: bool = False, ax: Axes | None = None) -> Figure:
    """Each component's share of the variance, and their running total.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    log : bool, default False
        Use a logarithmic axis.
    ax : matplotlib Axes, optional
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    shares = pca.explained_variance_ratio_
    numbers, few = np.arange(1, len(shares) + 1), len(shares) <= 60
    ax = styled_axes(ax)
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

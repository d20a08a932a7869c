"""The scree plot."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..errors import StreamPCAError
from ..estimator import StreamingPCA
from .style import BLUE, GREY, RED, styled_axes

NEGLIGIBLE_SHARE = 1e-15


def _percent(share: float, tick: object) -> str:
    return f"{100 * share:.4g}%"


def rank_of(pca: StreamingPCA) -> int | None:
    """None where the model cannot tell."""
    try:
        return pca.estimate_rank()
    except StreamPCAError:
        return None


def scree(
    pca: StreamingPCA,
    *,
    log: bool = False,
    n_effective: float | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Each component's share of the variance with its sampling error, and the estimated rank.

    The running total has its own axis, on the right.

    Parameters
    ----------
    pca : StreamingPCA
        A fitted model.
    log : bool, default False
        Use a logarithmic axis.
    n_effective : float, optional
        The number of independent samples, as for `StreamingPCA.sampling_error`.
    ax : matplotlib Axes, optional
        Where to draw; a new figure by default.

    Returns
    -------
    matplotlib Figure
        The one that was drawn in.
    """
    return draw_scree(pca, pca.sampling_error(n_effective), rank_of(pca), log, ax)


def draw_scree(
    pca: StreamingPCA, sampling_errors: np.ndarray, rank: int | None, log: bool, ax: Axes | None
) -> Figure:
    shares, variances = pca.explained_variance_ratio_, pca.explained_variance_
    errors = sampling_errors * shares[0] / (variances[0] or 1)
    count = len(shares)
    numbers, few = np.arange(1, count + 1), count <= 60
    ax, label = styled_axes(ax), "share ± sampling error"
    if few and not log:
        marks = {"elinewidth": 0.9, "capsize": 2.5 if count <= 25 else 0}
        each = ax.bar(numbers, shares, yerr=errors, color="#6b9bd1", error_kw=marks, label=label)
    else:  # on a logarithmic axis, the length of a bar means nothing
        style = {"color": BLUE, "ms": 3.5 if few else 1.5, "elinewidth": 0.7}
        each = ax.errorbar(numbers, shares, errors, fmt="o", label=label, **style)
    if log:
        ax.set_yscale("log")
        # A variance that is only rounding would squeeze the others into the top of the picture.
        ax.set_ylim(shares[shares > NEGLIGIBLE_SHARE].min(initial=1) / 3, 2 * (shares[0] or 1))
        ax.yaxis.set_minor_formatter("")
    else:
        ax.set_ylim(0)
    ax.yaxis.set_major_formatter(_percent)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.set(xlabel="component", ylabel="share of the variance", axisbelow=True)
    ax.set_xlim(0.4, count + 0.6)
    ax.grid(axis="y", color=GREY, linewidth=0.6)

    total = ax.twinx()
    total.plot(numbers, shares.cumsum(), color=RED, lw=1.1, marker="." if count <= 25 else "")
    total.set_ylim(0, 1.05 * (shares.sum() or 1))
    total.set_ylabel("cumulative", color=RED)
    total.tick_params(axis="y", colors=RED)
    total.yaxis.set_major_formatter(_percent)
    total.spines[["top", "left", "bottom"]].set_visible(False)

    handles = [each]
    if rank is not None:
        # Beyond the last component the line is out of sight, and its legend gives the number.
        label = f"estimated rank: {rank:,}"
        handles.append(ax.axvline(rank + 0.5, color="0.25", ls="--", lw=1, label=label))
    above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderpad": 0}
    ax.legend(handles=handles, frameon=False, ncols=2, fontsize="small", **above)
    return ax.figure

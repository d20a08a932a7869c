"""Ranking genes by how much more they vary than others of their abundance, as scanpy does.

"seurat" is the method of Satija et al. (2015), and "seurat_v3" that of Stuart et al. (2019).
Scores are rounded, so that genes that tie do so however the data is stored.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import DataError, needing

Array = np.ndarray

BINS = 20
SPAN = 0.3  # the share of the genes in each local fit
LEAST_GENES = 20  # that vary; fewer leave a local fit under twice its three coefficients
DECIMALS = 9


def _dispersion_scores(mean: Array, variance: Array) -> Array:
    """log(variance / mean), standardised among the genes of similar mean. NaN if undefined."""
    level, varies = np.log1p(mean), variance > 0
    bins = np.linspace(level.min(), level.max(), BINS + 1)[1:-1].searchsorted(level)
    scores = np.full(len(mean), np.nan)
    for members in (varies & (bins == each) for each in np.unique(bins[varies])):
        dispersions = np.log(variance[members] / mean[members])
        if len(dispersions) == 1:
            scores[members] = 1
        elif (spread := dispersions.std(ddof=1)) > 10**-DECIMALS:
            scores[members] = (dispersions - dispersions.mean()) / spread
    return scores.round(DECIMALS)


def _reaching_top(scores: Array, n: int) -> Array:
    """The n highest, and any that tie with the last of them."""
    return scores >= np.sort(scores[~np.isnan(scores)])[-n:].min(initial=np.inf)


def _first(n: int, *keys: Array) -> Array:
    """A mask of the n least by the first key, then the next. NaN comes last."""
    chosen = np.zeros(len(keys[0]), bool)
    chosen[np.lexsort(keys[::-1])[:n]] = True
    return chosen


def most_dispersed(mean: Array, variance: Array, n: int) -> Array:
    return _reaching_top(_dispersion_scores(mean, variance), n)


def most_often_dispersed(batches: Sequence[tuple[Array, Array]], n: int) -> Array:
    """By the batches that choose a gene, then its mean score (0 where unseen), then its place."""
    scores = np.zeros((len(batches), len(batches[0][0])))
    votes = np.zeros(scores.shape[1], int)
    for own, (mean, variance) in zip(scores, batches, strict=True):
        if (seen := mean > 0).any():
            own[seen] = _dispersion_scores(mean[seen], variance[seen])
            votes[seen] += _reaching_top(own[seen], n)
    average = np.ma.masked_invalid(scores).mean(axis=0).filled(np.nan).round(DECIMALS)
    return _first(n, -votes, -average)


def load_loess() -> Callable:
    with needing("scikit-misc", 'flavor="seurat_v3" fits a loess curve with scikit-misc'):
        from skmisc.loess import loess
    return loess


def expected_variance(mean: Array, variance: Array, where: str) -> Array:
    """The trend of variance with mean, on logarithmic axes; 1 for a constant gene."""
    varies, expected = variance > 0, np.ones(len(mean))
    remedy = 'Use flavor="seurat", or larger groups'
    if varies.sum() < LEAST_GENES:
        raise DataError(
            f'only {varies.sum()} features vary in {where}, and flavor="seurat_v3" needs '
            f"{LEAST_GENES} to fit their trend. {remedy}"
        )
    curve = load_loess()(np.log10(mean[varies]), np.log10(variance[varies]), span=SPAN, degree=2)
    try:
        curve.fit()
    except ValueError as error:
        raise DataError(
            f'flavor="seurat_v3" cannot fit a trend to {where}, where too many features have the '
            f"same mean (loess: {error}). {remedy}, or leave out the rarest features"
        ) from None
    expected[varies] = 10**curve.outputs.fitted_values
    return expected


def best_ranked(scores: Array, n: int) -> Array:
    """By a gene's median rank in the batches that choose it, then by how many do."""
    # Rare genes often tie, and NumPy's default sort would order them by the processor's kind.
    ranks = np.argsort(-scores.round(DECIMALS), axis=1, stable=True).argsort(axis=1)
    median = np.ma.median(np.ma.masked_greater_equal(ranks.astype(float), n), axis=0)
    return _first(n, median.filled(np.nan), -(ranks < n).sum(axis=0))

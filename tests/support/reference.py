"""The independent reference, and the accuracy promise as assertions."""

from pathlib import Path

import numpy as np

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"


def planted(rows, width, *, seed=0, decay=0.7, noise=0.1, offset=3.0, dtype=np.float64):
    """Random orthogonal directions with falling spread, plus noise and an offset."""
    rng = np.random.default_rng(seed)
    rank = min(width, 30)
    directions = np.linalg.qr(rng.standard_normal((width, rank)))[0].T
    spread = 10 * np.arange(1, rank + 1) ** -decay
    signal = (rng.standard_normal((rows, rank)) * spread) @ directions
    return (signal + noise * rng.standard_normal((rows, width)) + offset).astype(dtype)


def scaled(data, *, center=True, scale=False, factor=1.0, clip=None, ddof=1):
    """The matrix whose SVD is the right answer."""
    values = np.asarray(data.toarray() if hasattr(data, "toarray") else data, np.float64)
    centred = values - values[0]
    centred -= centred.mean(axis=0)
    out = centred if center else values
    if scale:
        spread = centred.std(axis=0, ddof=ddof)
        out = out / np.where(spread > 0, spread, 1)
    if clip:
        out = np.clip(out, -clip, clip)
        out = out - out.mean(axis=0) if center else out
    return out * factor


def variances(data, ddof=1, **options):
    matrix = scaled(data, ddof=ddof, **options)
    return np.linalg.svd(matrix, compute_uv=False) ** 2 / (len(matrix) - ddof)


def assert_accurate(pca, data, *, floor=1e-9, ddof=1, **options):
    """`data` holds the used samples and features. Variances are checked down to `floor` × λ₁."""
    matrix = scaled(data, ddof=ddof, **options)
    expected = variances(data, ddof, **options)[: pca.n_components_]
    found, vectors = pca.explained_variance_, pca.components_[:, pca.feature_mask_]
    assert (found >= 0).all()
    np.testing.assert_array_less(
        np.abs(found - expected), 1e-5 * np.maximum(expected, floor * expected[0])
    )
    residual = (vectors @ matrix.T) @ matrix / (len(matrix) - ddof) - found[:, None] * vectors
    assert np.linalg.norm(residual, axis=1).max() <= 1e-5 * expected[0]
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=1e-9)
    assert not pca.components_[:, ~pca.feature_mask_].any()


def assert_within_bound(pca, data, **options):
    """Each true variance lies between the reported one and that plus the reported bound."""
    expected = variances(data, **options)[: pca.n_components_]
    slack = 1e-5 * expected + 1e-13 * expected[0]
    assert (pca.explained_variance_ <= expected + slack).all()
    assert (expected <= pca.explained_variance_ + pca.info_.variance_error_bound + slack).all()


def seasonal(rows, width):
    """Planted data under a monthly cycle and a trend a hundred times its size; months; days."""
    rng, time = np.random.default_rng(1), np.arange(rows, dtype=float)
    month = np.arange(rows) // 15 % 12
    known = 300 * rng.standard_normal((12, width))[month]
    known += np.outer(time / rows, 300 * rng.standard_normal(width))
    return planted(rows, width) + known, month, time


def residuals(data, groups=None, covariates=None):
    """What NumPy's least squares leaves, with a mean for each group or else one for all."""
    values = np.asarray(data, np.float64)
    groups = np.zeros(len(values)) if groups is None else np.asarray(groups)
    design = (groups[:, None] == np.unique(groups)).astype(float)
    if covariates is not None:
        design = np.column_stack([design, covariates - np.mean(covariates, axis=0)])
    for _ in range(2):  # the second round takes out the first one's rounding
        values = values - design @ np.linalg.lstsq(design, values)[0]
    return values

"""Covariance and correlation maps, against eofs and against their definition."""

import numpy as np
import pytest
import xarray as xr
from eofs.standard import Eof
from reference import planted

import streampca

X = planted(60, 12)
X = X - X.mean(axis=0) + np.linspace(-1, 1, 12) * X.std(axis=0)
FIELD = xr.DataArray(X.reshape(60, 3, 4), dims=("time", "lat", "lon"), attrs={"units": "K"})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("ddof", [0, 1])
def test_maps_equal_those_of_eofs(center, ddof):
    field, factor = FIELD.copy(), np.array([[0.0], [1], [0.3]])
    field[:, 1, 0], field[:, 2, 1] = np.nan, 2.0  # land, and a constant
    pca = streampca.fit(field, 3, feature_factor=factor, center=center, ddof=ddof, whiten=True)

    def eof():  # anew, since its covariance maps change its data
        return Eof(field.values.copy(), factor, center, ddof)

    signs = np.sign(np.sum(eof().pcs(npcs=3) * pca.transform(field), axis=0))[:, None, None]
    covariance, correlation = map(pca.components_labeled, ["covariance", "correlation"])
    np.testing.assert_allclose(covariance, signs * eof().eofsAsCovariance(3), atol=1e-9)
    np.testing.assert_allclose(correlation, signs * eof().eofsAsCorrelation(3), atol=1e-9)
    assert (covariance.units, correlation.units) == ("K", "1")


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "incremental"])
@pytest.mark.parametrize("center", [True, False])
def test_scaled_weighted_maps_are_in_the_datas_units(solver, center):
    counts, factor = np.arange(60) % 3, np.linspace(-1, 2, 12)
    options = {"scale": True, "feature_factor": factor, "center": center, "solver": solver}
    pca = streampca.fit(X, 3, sample_weight=counts, **options)
    scores = pca.transform(X) / np.sqrt(pca.explained_variance_)
    both = np.repeat(np.hstack([scores, X]), counts, axis=0).T
    for scaling, measure in (("covariance", np.cov), ("correlation", np.corrcoef)):
        np.testing.assert_allclose(
            pca.components_labeled(scaling), measure(both)[:3, 3:], atol=1e-6
        )


def test_maps_of_anomalies():
    months, trend = np.arange(60) % 12, np.arange(60.0)
    design = np.column_stack([np.eye(12)[months], trend])
    anomalies = X - design @ np.linalg.lstsq(design, X)[0]
    pca = streampca.fit(X, 3, groups=months, covariates=trend)
    scores = pca.transform(X, groups=months, covariates=trend) / np.sqrt(pca.explained_variance_)
    for scaling, measure in (("covariance", np.cov), ("correlation", np.corrcoef)):
        expected = measure(scores.T, anomalies.T)[:3, 3:]
        np.testing.assert_allclose(pca.components_labeled(scaling), expected, atol=1e-8)


def test_an_iterative_solver_leaves_blank_what_it_has_not_resolved():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(200, 20)) / np.arange(1, 21) @ rng.normal(size=(20, 900))
    data += 0.3 * rng.normal(size=data.shape)
    factor = np.sqrt(np.cos(np.linspace(-np.pi / 2, np.pi / 2, 900)))  # 8e-9 at the poles
    pca = streampca.fit(data, 3, feature_factor=factor, solver="krylov")
    found, expected = (
        pca.components_labeled("correlation"),
        np.corrcoef(pca.transform(data).T, data.T),
    )
    np.testing.assert_allclose(found[:, 1:-1], expected[:3, 4:-1], atol=0.02)
    assert found[:, [0, -1]].isnull().all()


@pytest.mark.parametrize(
    "data, options, scaling, message",
    [
        (X, {}, "regression", "must be None"),
        (X, {"scale": True, "clip": 2}, "covariance", "with clip"),
        (abs(X), {"scale": "poisson"}, "correlation", "poisson"),
        (X + 1e6, {"center": False}, "correlation", "center=True"),
    ],
)
def test_what_the_model_does_not_hold(data, options, scaling, message):
    with pytest.raises(streampca.OptionError, match=message):
        streampca.fit(data, 2, **options).components_labeled(scaling)


@pytest.mark.parametrize(
    "options, units",
    [({}, "K"), ({"whiten": True}, "1"), ({"scale": True}, "1"), ({"preprocess": "l2"}, None)],
)
def test_the_units_of_scores(options, units):
    scores = streampca.StreamingPCA(2, **options).fit_transform(FIELD, labeled=True)
    assert scores.attrs.get("units") == units

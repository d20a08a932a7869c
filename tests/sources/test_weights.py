"""Sample weights that are counts or shares, and factors for the features."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from streaming import agrees, sloped

import streampca

SOLVERS = ["covariance", "incremental", "krylov", "gram"]


def test_dropped_rows_take_their_weights_with_them():
    X, model = sloped(40, 4), streampca.StreamingPCA(2, missing="drop_samples")
    model.partial_fit(np.array([[1, np.nan, 1, 1]] * 5), sample_weight=np.full(5, 50.0))
    agrees(model.partial_fit(X), X)


def test_factor_may_be_nan_where_the_data_always_is():
    X, factor = sloped(30, 5), np.array([np.nan, 1, 1, 1, 1])
    X[:, 0] = np.nan
    agrees(streampca.fit(X, 2, feature_factor=factor), X[:, 1:])


def test_weights_that_sum_to_about_one():
    X = sloped(1000, 3)
    agrees(streampca.fit(X, 2, sample_weight=np.full(1000, 1.000001e-3)), X)


@pytest.mark.parametrize("size", [1, 1e-3, 1e-200])
@pytest.mark.parametrize("way", [*SOLVERS, "few rows", "stream", "merge", "file"])
def test_shares_follow_numpys_rule(way, size, tmp_path):
    X, shares = sloped(40, 130 if way == "few rows" else 8), np.random.default_rng(1).random(40)
    weights, options = shares * size, {"scale": True, "solver": way if way in SOLVERS else "auto"}
    if way == "stream":
        model = streampca.fit(iter(np.split(X, 8)), 3, sample_weight=weights, **options)
    elif way == "merge":
        halves = (slice(15), slice(15, None))
        parts = [streampca.fit(X[at], 3, sample_weight=shares[at], **options) for at in halves]
        model = streampca.merge(parts, [size, size])
    elif way == "file":
        streampca.fit(X[:15], 3, sample_weight=weights[:15], **options).save(tmp_path / "m.h5")
        model = streampca.load(tmp_path / "m.h5").partial_fit(X[15:], sample_weight=weights[15:])
    else:
        model = streampca.fit(X, 3, sample_weight=weights, **options)
    covariance = np.cov(X.T, aweights=shares)
    spread = np.sqrt(np.diag(covariance))
    assert_allclose(model.var_, spread**2)
    expected = np.linalg.eigvalsh(covariance / spread / spread[:, None])[:-4:-1]
    assert_allclose(model.explained_variance_, expected, rtol=1e-5)


def test_stats_count_the_shares_of_each_features_own_values():
    X, shares = sloped(40, 3), np.random.default_rng(1).random(40) / 20
    X[:25, 1] = np.nan
    expected = [np.cov(x[x == x], aweights=shares[x == x]) for x in X.T]
    for data in (X, iter(np.split(X, 4))):
        assert_allclose(streampca.stats(data, sample_weight=shares).var, expected)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    ("solver", "streamed"), [*((s, False) for s in SOLVERS), *((s, True) for s in SOLVERS[:2])]
)
def test_a_factor_may_be_nan_only_where_it_is_not_used(solver, streamed, scale, both_routes):
    X, factor = sloped(60, 20), np.r_[np.nan, np.arange(1.0, 20)]

    def fit():
        data = iter(np.split(X, 3)) if streamed else X
        return streampca.fit(data, 2, solver=solver, scale=scale, feature_factor=factor)

    with pytest.raises(streampca.OptionError, match="feature_factor is NaN"):
        fit()
    X[:, 0] = np.nan
    agrees(fit(), (X / (X.std(axis=0, ddof=1) if scale else 1) * factor)[:, 1:])
    assert np.isfinite(fit().transform(X)).all()

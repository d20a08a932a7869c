"""Every solver against the reference, alone and with each option."""

import numpy as np
import pytest
import scipy.sparse
from reference import assert_accurate, planted, scaled
from streaming import sloped

import streampca

SOLVERS = ["covariance", "incremental", "krylov", "gram"]


@pytest.fixture(params=SOLVERS)
def fit(request, both_routes):
    def fit(data, k=5, **options):
        sketch = {"sketch_size": 10**4} if request.param == "incremental" else {}
        pca = streampca.fit(data, k, solver=request.param, n_jobs=2, **sketch, **options)
        assert pca.info_.solver == request.param
        return pca

    return fit


@pytest.fixture(
    params=[np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_matrix],
    ids=["dense", "csr", "csc"],
)
def form(request):
    return request.param


def counts(rows=300, width=90):
    rng = np.random.default_rng(1)
    rates = rng.gamma(0.3, 1, (3, width))[rng.integers(3, size=rows)] * 0.3
    rates[:, :4] += 5  # stored in nearly every row
    return rng.poisson(rates).astype(np.float32)


@pytest.mark.parametrize("shape", [(700, 37), (45, 610)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_plain(fit, shape, dtype):
    data = planted(*shape, dtype=dtype)
    pca = fit(data)
    assert_accurate(pca, data)
    expected = scaled(data) @ pca.components_.T
    np.testing.assert_allclose(
        pca.transform(data), expected, atol=1e-5 * pca.explained_variance_[0] ** 0.5
    )
    np.testing.assert_allclose(pca.mean_, data.mean(axis=0, dtype=float))
    np.testing.assert_allclose(pca.var_, data.var(axis=0, dtype=float, ddof=1), rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"center": False},
        {"scale": True},
        {"scale": True, "clip": 1.5},
        {"scale": True, "center": False},
        {"ddof": 0},
    ],
    ids=str,
)
def test_centring_scaling_and_clipping(fit, form, options):
    data = counts()
    pca = fit(form(data), **options)
    assert_accurate(pca, data, **options)
    np.testing.assert_allclose(
        pca.transform(form(data)), scaled(data, **options) @ pca.components_.T, atol=2e-5
    )


def test_all_options_together(fit, form):
    data, rng = counts(), np.random.default_rng(2)
    samples, features = rng.random(300) < 0.8, rng.random(90) < 0.7
    weights, factor = rng.integers(0, 4, 300), rng.random(90) + 0.5
    pca = fit(
        form(data),
        samples=samples,
        features=features,
        sample_weight=weights,
        feature_factor=factor,
        preprocess=[{"normalize_total": 100}, "log1p"],
        scale=True,
        clip=3,
    )
    normalised = np.log1p(data / data.sum(axis=1, keepdims=True, dtype=float) * 100)
    repeated = np.repeat(normalised[samples], weights[samples], axis=0)[:, features]
    assert_accurate(pca, repeated, scale=True, clip=3, factor=factor[features])
    assert pca.n_samples_seen_ == samples.sum()


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("missing", ["mean", "drop_samples", "drop_features"])
def test_gaps(fit, form, missing, scale):
    data = planted(200, 60)
    data[[3, 150, 151], [7, 7, 30]] = np.nan
    data[:, 11] = data[40] = np.nan
    pca = fit(form(data), missing=missing, scale=scale)
    kept = np.delete(np.delete(data, 11, axis=1), 40, axis=0)
    gaps = np.isnan(kept)
    expected = {
        "mean": np.where(gaps, np.nanmean(kept, axis=0), kept),
        "drop_samples": kept[~gaps.any(axis=1)],
        "drop_features": kept[:, ~gaps.any(axis=0)],
    }[missing]
    assert_accurate(pca, expected, scale=scale)
    assert (pca.info_.missing_samples, pca.info_.missing_features) == (1, 1)
    blank = np.flatnonzero(np.isnan(pca.transform(form(data))).all(axis=1))
    assert blank.tolist() == ([3, 40, 150, 151] if missing == "drop_samples" else [40])


def test_land_needs_no_option_and_scattered_gaps_do(fit):
    data = planted(80, 100)
    data[:, 20:40] = np.nan
    assert_accurate(fit(data), np.delete(data, slice(20, 40), axis=1))
    data[66, 5] = np.nan
    with pytest.raises(streampca.DataError, match="row 66, feature 5 is missing"):
        fit(data)


def test_infinity_is_located(fit, form):
    data = counts()
    data[123, 45] = np.inf
    with pytest.raises(streampca.DataError, match="row 123, feature 45 is inf"):
        fit(form(data))


@pytest.mark.parametrize("share", [0.5, 0.9, 0.9995])
def test_share_of_the_variance(fit, share):
    data = planted(500, 260)
    pca = fit(data, share)
    total = pca.explained_variance_ratio_.cumsum()
    assert total[-1] >= share > np.append(0, total)[-2]
    assert_accurate(pca, data)


@pytest.mark.parametrize("shape", [(60, 9), (9, 60), (2, 2), (30, 1)])
def test_all_components(fit, shape):
    data = planted(*shape)
    pca = fit(data, None)
    assert pca.n_components_ == min(shape)
    assert_accurate(pca, data)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(data)), data, atol=1e-6)


def test_rank_below_k(fit):
    rng = np.random.default_rng(3)
    data = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 200))
    pca = fit(data, 10, whiten=True)
    assert_accurate(pca, data)
    np.testing.assert_allclose(
        pca.transform(data).std(axis=0, ddof=1), [1] * 3 + [0] * 7, atol=1e-5
    )


def test_constant_data(fit):
    pca = fit(np.full((20, 70), 0.1), 3, scale=True)
    assert not pca.explained_variance_.any() and not pca.explained_variance_ratio_.any()
    np.testing.assert_array_equal(pca.components_ @ pca.components_.T, np.eye(3))


def test_a_constant_feature_has_no_loading(fit, form):
    data = counts().astype(float)
    data[:, 5], data[:, 6] = 0.1, 0
    pca = fit(form(data), scale=True)
    assert not pca.components_[:, 5:7].any() and (pca.scale_[5:7] == 1).all()
    assert_accurate(pca, data, scale=True)


def test_spectrum_down_to_the_one_pass_floor(fit):
    rng = np.random.default_rng(4)
    left, right = (np.linalg.qr(rng.standard_normal((size, 10)))[0] for size in (400, 300))
    data = (left * np.logspace(0, -4.4, 10)) @ right.T + 1
    assert_accurate(fit(data, 10), data)


def test_repeated_variances(fit):
    rng = np.random.default_rng(5)
    left = np.linalg.qr(scaled(rng.standard_normal((300, 120))))[0]
    data = (left * np.repeat([5.0, 1.0], 60)) @ np.linalg.qr(rng.standard_normal((200, 120)))[0].T
    assert_accurate(fit(data, 8), data)


@pytest.mark.parametrize("size", [1e-22, 1e25])
def test_float32_at_the_ends_of_its_range(fit, size):
    data = (planted(600, 80) * size).astype(np.float32)
    assert_accurate(fit(data), data)


def test_timestamps_in_a_sparse_matrix(fit):
    data = counts().astype(float)
    data[:, 50] = 1.7e9 + np.arange(300) % 7
    pca = fit(scipy.sparse.csr_array(data))
    assert_accurate(pca, data)
    np.testing.assert_allclose(
        pca.transform(scipy.sparse.csr_array(data)), scaled(data) @ pca.components_.T, atol=1e-8
    )


def test_one_sign_rule_for_every_solver(fit):
    data = planted(200, 70)
    vectors = np.linalg.svd(scaled(data), full_matrices=False)[2][:5]
    signs = np.sign(vectors[np.arange(5), np.abs(vectors).argmax(axis=1)])
    np.testing.assert_allclose(fit(data).components_, vectors * signs[:, None], atol=1e-3)


def test_the_same_call_gives_the_same_bits(fit):
    data = planted(3000, 64, dtype=np.float32)
    np.testing.assert_array_equal(fit(data[:900]).components_, fit(data[:900]).components_)


def test_dense_and_sparse_parts_of_low_rank():
    X = np.tile(sloped(600, 2), 20)
    model = streampca.fit([X[:300], scipy.sparse.csr_array(X[300:])], 5)
    np.testing.assert_allclose(model.explained_variance_.sum(), X.var(0, ddof=1).sum())

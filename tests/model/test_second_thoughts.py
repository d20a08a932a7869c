"""`with_options`, `estimate_rank` and `sampling_error`: answers without another read."""

import numpy as np
import pytest
from eofs.standard import Eof
from reference import planted

import streampca
from streampca import OptionError

X = planted(600, 40) * np.linspace(1, 3, 40)
RESULTS = ["components_", "explained_variance_", "explained_variance_ratio_", "noise_variance_"]


def assert_same_model(found, expected, tolerance):
    for name in [*RESULTS, "singular_values_", "scale_", "var_"]:
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), atol=tolerance)
    np.testing.assert_allclose(found.transform(X), expected.transform(X), atol=100 * tolerance)


@pytest.mark.parametrize("solver", ["covariance", "incremental", "krylov", "gram"])
@pytest.mark.parametrize("changes", [{"n_components": 3}, {"n_components": 0.5, "whiten": True}])
def test_any_model_can_drop_components_and_whiten(tmp_path, solver, changes):
    streampca.fit(X, 8, solver=solver, tol=1e-9).save(tmp_path / "m.h5", state=False)
    pca = streampca.load(tmp_path / "m.h5")
    assert_same_model(pca.with_options(**changes), streampca.fit(X, **changes), 1e-6)
    assert pca.n_components_ == 8 and not pca.whiten


@pytest.mark.parametrize("rows", [12, 600])
@pytest.mark.parametrize(
    "changes",
    [
        {"n_components": 9},
        {"scale": True, "ddof": 0},
        {"feature_factor": np.arange(40.0)},
        {"feature_factor": None, "center": True},
    ],
)
def test_an_exact_state_can_be_rescaled_and_goes_on_by_itself(rows, changes):
    options = {"n_components": 4, "feature_factor": np.full(40, 2.0)}
    pca = streampca.fit(X[:rows], **options)
    other = pca.with_options(**changes)
    assert_same_model(other, streampca.fit(X[:rows], **options | changes), 1e-8)
    other.partial_fit(X)
    assert_same_model(other, streampca.fit(np.vstack([X[:rows], X]), **options | changes), 1e-7)
    assert_same_model(pca, streampca.fit(X[:rows], **options), 0)


@pytest.mark.parametrize(
    "options, changes",
    [
        ({}, {"center": False}),
        ({}, {"features": [0, 1, 2, 3, 4]}),
        ({}, {"preprocess": "l2"}),
        ({}, {"scale": "poisson"}),
        ({}, {"groups": np.arange(600) % 2}),
        ({"solver": "krylov"}, {"n_components": 5}),
        ({"solver": "gram"}, {"scale": True}),
        ({"solver": "incremental", "sketch_size": 10}, {"scale": True}),
        ({"scale": True, "clip": 3}, {"ddof": 0}),
    ],
)
def test_anything_else_needs_a_new_fit(options, changes):
    with pytest.raises(OptionError, match="a new fit is needed"):
        streampca.fit(X, 4, **options).with_options(**changes)


def test_tiny_variances_keep_their_digits():
    data = np.random.default_rng(0).standard_normal((500, 4)) * [1, 1e-3, 1e-7, 1e-8]
    turned = data @ np.linalg.qr(np.random.default_rng(1).standard_normal((4, 4)))[0]
    white = streampca.fit(turned, 4).with_options(n_components=3, whiten=True)
    np.testing.assert_allclose(white.transform(turned).var(axis=0, ddof=1), 1, rtol=1e-5)


def low_rank(rows, width, rank, noise=1.0):
    rng = np.random.default_rng(rank)
    signal = rng.standard_normal((rows, rank)) @ rng.standard_normal((rank, width))
    return signal + noise * rng.standard_normal((rows, width)) + 5


@pytest.mark.parametrize("solver", ["covariance", "krylov", "gram"])
@pytest.mark.parametrize("shape", [(900, 80), (200, 200), (60, 700)])
@pytest.mark.parametrize("rank, noise", [(0, 1), (7, 1), (7, 0)])
def test_the_planted_rank_is_found(solver, shape, rank, noise):
    data = low_rank(*shape, rank, noise)
    data[:, :9] = 0  # empty channels are no part of the noise
    assert streampca.fit(data, 12, solver=solver).estimate_rank() == rank


@pytest.mark.parametrize("shape", [(400, 100), (150, 149)])
def test_the_threshold_is_that_of_gavish_and_donoho(shape):
    data, ratio = planted(*shape, noise=1.3, decay=0.9), min(shape) / max(shape)
    singular = np.linalg.svd(data - data.mean(axis=0), compute_uv=False)
    omega = 0.56 * ratio**3 - 0.95 * ratio**2 + 1.82 * ratio + 1.43  # their equation 5
    expected = (singular > omega * np.median(singular)).sum()
    assert 2 < expected < 30 and streampca.fit(data, 2).estimate_rank() == expected


def test_a_model_whose_components_are_all_signal_cannot_tell():
    with pytest.raises(OptionError, match="fit more"):
        streampca.fit(low_rank(900, 80, 7), 5, solver="krylov").estimate_rank()


def test_sampling_errors_are_norths():
    pca = streampca.fit(X, 5)
    np.testing.assert_allclose(pca.sampling_error(), Eof(X).northTest(5))
    np.testing.assert_allclose(pca.sampling_error(150), 2 * pca.sampling_error())
    with pytest.raises(OptionError, match="n_effective=0"):
        pca.sampling_error(0)

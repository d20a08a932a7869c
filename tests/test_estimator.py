"""The estimator's attributes and methods, against scikit-learn's PCA and plain algebra."""

from dataclasses import fields
from fractions import Fraction

import numpy as np
import pytest
from reference import planted, scaled
from scipy import sparse
from sklearn.decomposition import PCA
from streaming import assert_same_bits, fed

import streampca
from streampca import DataError, NotFittedError, OptionError, StreamingPCA
from streampca.options import ModelOptions

DATA = planted(200, 10)
ROUTES = ["covariance", "incremental", "gram", "krylov", "batches"]


def fitted(route, data, count, **options):
    if route == "batches":
        return fed(np.array_split(data, 7), count, **options)
    return streampca.fit(data, count, solver=route, **options)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, strict=np.ndim(expected) > 0)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(("shape", "count"), [((200, 10), 4), ((200, 10), 0.8), ((15, 40), 5)])
@pytest.mark.parametrize("route", ROUTES)
def test_attributes_and_methods_are_scikit_learns(route, shape, count, whiten):
    data, new = planted(*shape), planted(9, shape[1], seed=1)
    ours = fitted(route, data, count, whiten=whiten)
    theirs = PCA(count, whiten=whiten, svd_solver="full").fit(data)
    for name in (
        "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_",
        "noise_variance_", "mean_", "n_components_", "n_features_in_",
    ):  # fmt: skip
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(ours.var_, data.var(axis=0, ddof=1))
    assert (ours.n_samples_seen_, ours.feature_shape_) == (shape[0], shape[1:])
    assert (ours.scale_ == 1).all() and ours.feature_mask_.all()
    scores = theirs.transform(new)
    assert_close(ours.transform(new), scores)
    assert_close(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    residual = new - theirs.inverse_transform(scores)
    assert_close(ours.reconstruction_error(new), (residual**2).sum(axis=1))
    matrix, level = ours.affine()
    assert_close(new @ matrix + level, scores)
    # With whitening, scikit-learn's is no longer the covariance of the data.
    assert_close(ours.get_covariance(), theirs.set_params(whiten=False).get_covariance())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("center", [True, False])
def test_methods_work_in_the_scaled_space_of_the_used_features(route, center):
    used, factor = np.arange(10) % 4 > 0, np.linspace(-1, 2.5, 10)
    options = {"center": center, "scale": True, "ddof": 0}
    pca = fitted(route, DATA, 3, features=used, feature_factor=factor, whiten=True, **options)
    matrix = scaled(DATA[:, used], factor=factor[used], **options)
    basis = pca.components_[:, used]
    scores = pca.transform(DATA)
    assert_close(scores, matrix @ basis.T / np.sqrt(pca.explained_variance_))
    assert_close(scores.T @ scores / 200, np.eye(3))
    assert_close(DATA @ pca.affine()[0] + pca.affine()[1], scores)
    assert_close(pca.scale_, np.where(used, DATA.std(axis=0), 1))
    assert_close(pca.mean_[used], DATA.mean(axis=0)[used])
    residual = matrix - matrix @ basis.T @ basis
    assert_close(pca.reconstruction_error(DATA), (residual**2).sum(axis=1))
    restored = pca.inverse_transform(scores)
    assert_close(restored[:, used], DATA[:, used] - residual * pca.scale_[used] / factor[used])
    assert np.isnan(restored[:, ~used]).all()
    covariance = pca.get_covariance()
    assert_close(np.trace(covariance), (matrix**2).sum() / 200)
    assert not covariance[~used].any()


def test_all_components_keep_everything():
    pca = streampca.fit(DATA, None)
    assert_close(pca.get_covariance(), np.cov(DATA.T))
    assert_close(pca.inverse_transform(pca.transform(DATA)), DATA)
    assert pca.noise_variance_ == 0
    with pytest.raises(OptionError, match="span all"):
        pca.reconstruction_error(DATA)


@pytest.mark.parametrize(("shape", "count"), [((200, 80), 50), ((30, 80), 30), ((200, 7), 7)])
def test_auto_is_at_most_50_components(shape, count):
    assert streampca.fit(planted(*shape)).components_.shape == (count, shape[1])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("given", "expected"), [("f4", "f4"), ("f8", "f8"), ("i2", "f8"), ("u1", "f8")]
)
def test_outputs_follow_the_inputs_dtype(given, expected, form):
    data = form(np.abs(10 * DATA).astype(given))
    pca = StreamingPCA(3)
    scores = pca.fit_transform(data)
    np.testing.assert_array_equal(scores, pca.transform(data))
    assert scores.dtype == pca.inverse_transform(scores).dtype == expected
    assert pca.reconstruction_error(data).dtype == expected
    assert pca.components_.dtype == pca.mean_.dtype == pca.explained_variance_.dtype == "f8"
    assert pca.transform(DATA.astype("f2")).dtype == "f4"


def test_no_rows_give_no_results():
    pca = streampca.fit(DATA, 3)
    assert pca.transform(DATA[:0]).shape == (0, 3)
    assert pca.inverse_transform(np.zeros((0, 3))).shape == (0, 10)
    assert pca.reconstruction_error(DATA[:0]).shape == (0,)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("direction", "positive"),
    [([1, -3, 2], 1), ([-1, 1, 0], 0), ([0, -1, 1.00005], 1), ([0, -1, 1.001], 2)],
)
def test_the_largest_entry_is_positive_and_the_first_wins_a_tie(route, direction, positive):
    data = np.outer(np.random.default_rng(0).standard_normal(30), direction)
    expected = np.sign(direction[positive]) * np.divide(direction, np.linalg.norm(direction))
    assert_close(fitted(route, data, 1).components_[0], expected)


@pytest.mark.parametrize("route", ["covariance", "incremental", "batches"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_direction_made_of_rounding_whitens_to_zero(route, dtype):
    data = (DATA[:, :2] @ planted(2, 5, offset=0)).astype(dtype)
    scores = fitted(route, data, None, whiten=True).transform(data)
    np.testing.assert_allclose(scores.std(axis=0, ddof=1), [1, 1, 0, 0, 0], atol=1e-4)


def test_the_coarsest_batch_with_rows_decides_what_is_rounding():
    data = DATA[:, :2] @ planted(2, 3, offset=0)
    mixed = fed([data[:100], data[100:].astype("f2")], whiten=True)
    assert not mixed.transform(DATA[:, :3])[:, 2].any()
    fine = data + 1e-3 * DATA[:, 2:5] / 3  # above the 1e-9 λ₁ that one pass resolves
    scores = fed([fine, fine[:0].astype("f2")], whiten=True).transform(fine)
    np.testing.assert_allclose(scores.var(axis=0, ddof=1), 1, rtol=1e-5)
    assert not fed([fine, fine[:1].astype("f2")], whiten=True).transform(fine)[:, 2].any()


@pytest.mark.parametrize("route", ROUTES)
def test_constant_data_has_no_variance(route):
    data = np.full((20, 4), 0.1)
    pca = fitted(route, data, 2, scale=True, whiten=True)
    assert not pca.explained_variance_ratio_.any() and not pca.transform(data).any()
    assert_close(pca.components_ @ pca.components_.T, np.eye(2))
    assert (pca.scale_ == 1).all()


def test_an_offset_costs_the_scores_no_digits():
    data = planted(300, 6, offset=1e12)
    pca = streampca.fit(data, 3)
    assert_close(pca.transform(data), scaled(data) @ pca.components_.T)


def test_a_sample_without_values_gives_a_row_of_nan():
    pca, data = streampca.fit(DATA, 3), DATA[:4].copy()
    data[1] = np.nan
    scores = pca.transform(data)
    for result in (scores, pca.inverse_transform(scores), pca.reconstruction_error(data)[:, None]):
        assert np.isnan(result[1]).all() and np.isfinite(result[[0, 2, 3]]).all()


def test_a_model_with_clip_is_not_affine():
    with pytest.raises(OptionError, match="clip"):
        streampca.fit(DATA, 3, scale=True, clip=2).affine()


def test_data_of_another_width_is_refused():
    pca = streampca.fit(DATA, 3)
    for method in (pca.transform, pca.reconstruction_error):
        with pytest.raises(DataError, match="9 features, but the model has 10"):
            method(DATA[:, :9])
    with pytest.raises(DataError, match="4 columns, but the model has 3"):
        pca.inverse_transform(DATA[:, :4])


def test_fit_starts_afresh_unless_it_fails():
    pca = fed([planted(50, 4)], 3).fit(DATA)
    with pytest.raises(DataError):
        pca.fit(np.full((9, 5), np.inf))
    assert_same_bits(pca, streampca.fit(DATA, 3))


def test_fit_transform_does_not_use_up_an_iterator():
    batches = iter([DATA])
    with pytest.raises(DataError, match="read only once"):
        StreamingPCA().fit_transform(batches)
    assert next(batches) is DATA


def test_a_model_without_data_says_so():
    pca = StreamingPCA(3)
    assert not hasattr(pca, "components_") and not hasattr(pca, "n_features_in_")
    calls = (pca.transform, pca.inverse_transform, pca.reconstruction_error)
    for call in (*(lambda c=c: c(DATA) for c in calls), pca.affine, pca.get_covariance):
        with pytest.raises(NotFittedError, match="no data yet"):
            call()
    assert not hasattr(pca.fit(DATA), "feature_names_in_")


@pytest.mark.parametrize("option", fields(ModelOptions), ids=lambda field: field.name)
def test_an_option_can_be_read_but_not_set(option):
    pca = StreamingPCA()
    assert getattr(pca, option.name) == option.default
    with pytest.raises(OptionError, match=f"{option.name} is fixed"):
        setattr(pca, option.name, option.default)


def test_numpy_scalars_are_options_too():
    pca = streampca.fit(DATA, np.int64(3), whiten=np.True_, ddof=np.float32(0), n_jobs=np.int32(-1))
    assert_same_bits(pca, streampca.fit(DATA, 3, whiten=True, ddof=0))


INVALID = {
    "n_components": [0, -1, 1.0, 2.5, np.nan, True, "mle", [2], Fraction(1, 2), 11],
    "solver": ["svd", None],
    "center": ["no", None, np.ones(10)],
    "scale": [np.ones(10)],
    "whiten": ["False"],
    "clip": [0, -1, True, 3],
    "ddof": [-1, -0.5, "1", np.nan, None, np.ones(2), 200],
    "features": [[10], np.ones(9, bool), [], ["a"]],
    "feature_factor": [np.ones(9), np.full(10, np.nan)],
    "preprocess": ["log", {"normalize_total": 0}, {"total": 1}, [1]],
    "missing": ["drop", None],
    "sketch_size": [0, 2, 4.5],
    "tol": [0, 1, "small"],
    "max_passes": [0, None],
    "random_state": [-1, 0.5],
    "dataset": [1],
    "unwritten": ["zero"],
    "storage_options": ["secret"],
    "memory": ["lots", -1],
    "n_jobs": [0, -2, 1.5, np.ones(2)],
    "client": ["cluster", np.ones(2)],
    "progress": ["yes", np.ones(2)],
    "device": ["cuda"],
    "precision": ["float32"],
    "checkpoint": [True],
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_option_is_refused_by_name(name):
    for value in INVALID[name]:
        with pytest.raises(ValueError, match=f"{name}|normalize_total") as raised:
            streampca.fit(DATA, **{"n_components": 3, name: value})
        assert isinstance(raised.value, streampca.StreamPCAError), value
        assert "secret" not in str(raised.value)


def test_an_unknown_option_gets_a_hint():
    with pytest.raises(TypeError, match="did you mean 'whiten'"):
        streampca.fit(DATA, whitten=True)
    with pytest.raises(OptionError, match="'memory' is not an option"):
        StreamingPCA(memory="1GB")
    with pytest.raises(OptionError, match="'sample_weight' is not an option"):
        streampca.fit(DATA).transform(DATA, sample_weight=np.ones(200))

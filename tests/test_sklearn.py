import pickle

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from reference import planted, variances
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from streampca.sklearn import IncrementalPCA
from streampca.solvers import covariance

X = planted(300, 8)
RESULTS = ["components_", "explained_variance_", "explained_variance_ratio_", "singular_values_"]


def assert_same(ours, theirs, names):
    for name in names:
        np.testing.assert_allclose(
            getattr(ours, name), getattr(theirs, name), 1e-8, 1e-10, err_msg=name
        )


@estimator_checks.parametrize_with_checks([IncrementalPCA(), IncrementalPCA(1, whiten=True)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_transformer_get_feature_names_out_pandas",
    ],
)
def test_scikit_learns_checks_of_names(name):
    getattr(estimator_checks, name)("IncrementalPCA", IncrementalPCA())


@pytest.mark.parametrize("batch_size", [None, 5])
def test_defaults_and_attributes_are_scikit_learns(batch_size):
    assert IncrementalPCA().get_params() == decomposition.IncrementalPCA().get_params()
    ours = IncrementalPCA(batch_size=batch_size).fit(X)
    theirs = decomposition.IncrementalPCA(batch_size=batch_size).fit(X)
    names = ["mean_", "var_", "batch_size_", "n_components_", "n_samples_seen_", "n_features_in_"]
    assert_same(ours, theirs, names + RESULTS * (batch_size is None))
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


def test_the_first_batch_sets_the_default_count():
    ours, theirs = IncrementalPCA(), decomposition.IncrementalPCA()
    for model in (ours, theirs):
        model.partial_fit(X[:3]).partial_fit(X[3:])
    assert ours.components_.shape == theirs.components_.shape == (3, 8)


@pytest.mark.parametrize("count", [3, 8])
@pytest.mark.parametrize("whiten", [False, True])
def test_batches_give_the_full_pca(count, whiten):
    ours = IncrementalPCA(count, whiten=whiten).fit(X[:100])
    for batch in np.array_split(X[100:], 150):
        ours.partial_fit(batch)
    full = decomposition.PCA(count, whiten=whiten, svd_solver="full").fit(X)
    assert_same(ours, full, [*RESULTS, "noise_variance_", "mean_"])
    scores = full.transform(X)
    np.testing.assert_allclose(ours.transform(X), scores, atol=1e-9)
    np.testing.assert_allclose(ours.inverse_transform(scores), full.inverse_transform(scores))
    # Whitening rescales scores; the model of the data is the same without it.
    plain = decomposition.PCA(count, svd_solver="full").fit(X)
    np.testing.assert_allclose(ours.get_covariance(), plain.get_covariance())
    np.testing.assert_allclose(ours.get_precision(), plain.get_precision())
    np.testing.assert_allclose(ours.score_samples(X + 1), plain.score_samples(X + 1))
    assert ours.score(X) == pytest.approx(plain.score(X))


def test_a_singular_model_has_no_precision():
    model = IncrementalPCA(8).fit(np.column_stack([X[:, :7], np.ones(300)]))
    assert model.score(X) == -np.inf
    with pytest.raises(ValueError, match="singular"):
        model.get_precision()


def test_sparse_input():
    data = scipy.sparse.random_array((200, 10), density=0.2, random_state=0)
    ours = IncrementalPCA(3).fit(data).partial_fit(data.tocsc())
    full = decomposition.PCA(3, svd_solver="full").fit(np.vstack([data.toarray()] * 2))
    assert_same(ours, full, RESULTS)
    np.testing.assert_allclose(ours.score_samples(data), full.score_samples(data.toarray()))


def test_a_wide_fit_can_be_continued():
    data = planted(60, 5000)
    model = IncrementalPCA(3).fit(data[:30]).partial_fit(data[30:])
    found, expected = model.explained_variance_, variances(data)[:3]
    assert (found <= expected * (1 + 1e-9)).all()
    assert (expected <= found * (1 + 1e-9) + model.info_.variance_error_bound).all()


def test_results_are_solved_once_and_only_when_read(monkeypatch):
    calls, solve = [], covariance.spectrum
    monkeypatch.setattr(covariance, "spectrum", lambda *args: calls.append(1) or solve(*args))
    model = IncrementalPCA(3)
    for row in X:
        model.partial_fit(row[None])
    assert (model.n_components_, model.n_samples_seen_, calls) == (3, 300, [])
    np.testing.assert_allclose(model.explained_variance_, variances(X)[:3])
    assert model.components_.shape == (3, 8) and len(calls) == 1


def test_a_refused_batch_changes_nothing():
    model = IncrementalPCA(3)
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan)
    with pytest.raises(NotFittedError):
        model.transform(X)
    model.partial_fit(X)
    for batch in (X[:, :5], X * np.nan, X + np.inf, X[0]):
        with pytest.raises(ValueError):
            model.partial_fit(batch)
    with pytest.raises(ValueError, match="n_components=3"):
        model.set_params(n_components=4).partial_fit(X)
    assert model.n_samples_seen_ == 300
    assert_same(pickle.loads(pickle.dumps(model)), decomposition.PCA(3).fit(X), RESULTS)


@pytest.mark.parametrize("bad", [{"n_components": 0.5}, {"n_components": 9}, {"batch_size": 0}])
def test_bad_parameters(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        IncrementalPCA(**bad).fit(X)


def test_pipeline_and_grid_search():
    frame, y = pd.DataFrame(X, columns=list("abcdefgh")), decomposition.PCA().fit_transform(X)[:, 2]
    pipeline = make_pipeline(IncrementalPCA(), LogisticRegression()).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"incrementalpca__n_components": [1, 3]}, cv=2)
    best = search.fit(frame, y > 0).best_estimator_
    assert list(best[0].feature_names_in_) == list("abcdefgh")
    assert list(best[0].transform(frame)) == [f"incrementalpca{at}" for at in range(3)]


@pytest.mark.parametrize("kind", ["path", "paths", "zarr", "hdf5", "dask"])
def test_stored_data_is_never_loaded_whole(tmp_path, kind):
    data = np.tile(planted(1000, 50, offset=100).astype(np.uint8), (4, 1))
    store = zarr.create_array(tmp_path / "x.zarr", data=data, chunks=(700, 50))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        stored = {
            "path": tmp_path / "x.zarr",
            "paths": [str(tmp_path / "x.zarr")],
            "zarr": store,
            "hdf5": file.create_dataset("x", data=data, chunks=(700, 50)),
            "dask": da.from_zarr(store),
        }[kind]
        with pytest.MonkeyPatch.context() as patch:
            for holder in (zarr.Array, h5py.Dataset, da.Array):
                patch.setattr(holder, "__array__", lambda *_, **__: pytest.fail("loaded whole"))
            model = IncrementalPCA(2)
            scores = model.fit_transform(stored)
            model.partial_fit(stored)
    assert (model.n_samples_seen_, model.n_features_in_) == (2 * len(data), 50)
    expected = decomposition.PCA(2).fit_transform(data[:1000].astype(float))
    np.testing.assert_allclose(scores[:1000], expected, atol=1e-7)

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr
from reference import planted
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import streampca


def linear(rows=400, width=6, targets=None, seed=0, offset=3.0):
    rng = np.random.default_rng(seed)
    x = planted(rows, width, seed=seed, offset=offset)
    coef = rng.standard_normal((width,) if targets is None else (width, targets))
    y = (x - offset) @ coef + 7
    return x, y + rng.standard_normal(y.shape)


def lstsq(x, y):
    """Minimum-norm coefficients in scikit-learn's shape, and the intercept."""
    x = np.asarray(x, np.float64)
    centred = x - x[0]
    centred -= centred.mean(axis=0)
    coef = np.linalg.lstsq(centred, y - y.mean(axis=0), rcond=1e-10)[0]
    return coef.T, y.mean(axis=0) - x.mean(axis=0) @ coef


def assert_least_squares(line, x, y, tol=1e-8):
    coef, intercept = lstsq(x, y)
    assert line.coef_.shape == coef.shape
    assert np.shape(line.intercept_) == np.shape(line.r2_) == np.shape(intercept)
    np.testing.assert_allclose(line.coef_, coef, atol=tol * np.abs(coef).max(), rtol=0)
    np.testing.assert_allclose(line.intercept_, intercept, rtol=100 * tol, atol=100 * tol)
    fitted = (x - x.mean(axis=0, dtype=np.float64)) @ coef.T + y.mean(axis=0)
    np.testing.assert_allclose(line.r2_, r2_score(y, fitted, multioutput="raw_values"), atol=tol)


@pytest.mark.parametrize("offset", [0, 1e4, 1e9])
@pytest.mark.parametrize("targets", [None, 1, 40])
def test_offset_data(offset, targets):
    x, y = linear(targets=targets, offset=offset)
    line = streampca.regress(x, y)
    assert_least_squares(line, x, y)
    centred = x - offset
    expected = LinearRegression().fit(centred, y).predict(centred)
    assert line.predict(x).shape == y.shape
    np.testing.assert_allclose(line.predict(x), expected, atol=1e-8)


def test_float32_with_an_offset(both_routes):
    x, y = linear(width=20, offset=1e3)
    x = x.astype(np.float32)
    assert_least_squares(streampca.regress(x, y), x, y)


def test_collinear_and_constant_features_get_the_minimum_norm():
    x, y = linear(targets=2)
    x = np.column_stack([x, 100 * x[:, 0], x[:, 1] - 3 * x[:, 2], np.full(len(x), 0.1)])
    line = streampca.regress(x, y)
    assert_least_squares(line, x, y)
    assert line.rank_ == 6


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_one_hot_features_get_the_minimum_norm(dtype):
    rng = np.random.default_rng(0)
    x = np.hstack([np.eye(n)[rng.integers(n, size=500)] for n in (3, 7)]).astype(dtype)
    y = x @ rng.standard_normal(10) + rng.standard_normal(500)
    line = streampca.regress(x, y)
    assert_least_squares(line, x, y)
    assert line.rank_ == 8


def test_collinearity_that_float32_has_blurred_is_still_seen():
    x, y = linear()
    x = np.column_stack([x, x[:, 0] + x[:, 1]])
    line = streampca.regress(x.astype(np.float32), y)
    assert line.rank_ == 6
    assert_least_squares(line, x, y, tol=1e-5)


def test_units_do_not_matter():
    x, y = linear()
    units = np.array([1e-12, 1e-6, 1, 1e3, 1e8, 1e12])
    np.testing.assert_allclose(streampca.regress(x * units, y).coef_ * units, lstsq(x, y)[0], 1e-8)


@pytest.mark.parametrize("pair", [1e-12, 1, 1e12])
def test_tiny_units_beside_collinear_features(pair):
    x, y = linear()
    x = np.column_stack([x, x[:, 3], x[:, 4] + x[:, 5]])
    units = np.array([1e-12, 1e-9, 1e6, pair, 1, 1, pair, 1])
    np.testing.assert_allclose(streampca.regress(x * units, y).coef_ * units, lstsq(x, y)[0], 1e-7)


def test_a_small_real_variation_of_a_coarse_feature_is_kept():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.standard_normal(500), 2000 + rng.integers(0, 20, 500)])
    x = x.astype(np.float32)
    y = x @ [1.0, 2.0] + rng.standard_normal(500)
    assert_least_squares(streampca.regress(x, y), x, y)


def test_more_features_than_rows():
    x, y = linear(rows=15, width=60, targets=2)
    line = streampca.regress(x, y)
    assert_least_squares(line, x, y)
    assert repr(line) == "<streampca.Regression: 15 samples, rank 14, mean R² 1>"
    np.testing.assert_allclose(line.predict(x), y, atol=1e-8)


def test_constant_data():
    x, y = linear()
    flat_x = streampca.regress(np.ones_like(x), y)
    assert (flat_x.rank_, flat_x.r2_, flat_x.coef_.any()) == (0, 0, False)
    assert flat_x.intercept_ == pytest.approx(y.mean())
    flat_y = streampca.regress(x, np.full(len(x), 0.1))
    assert (flat_y.intercept_, flat_y.r2_, flat_y.coef_.any()) == (0.1, 1, False)


def test_one_feature():
    x, y = linear(width=1)
    line = streampca.regress(x[:, 0], y)
    assert_least_squares(line, x, y)
    np.testing.assert_allclose(line.predict(x[:, 0]), x @ line.coef_ + line.intercept_)


def test_files(tmp_path, both_routes):
    x, y = linear(targets=3)
    zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(64, 4))
    with h5py.File(tmp_path / "y.h5", "w") as file:
        file.create_dataset("y", data=y, chunks=(50, 1))
        file["other"] = y[::-1]
    line = streampca.regress(tmp_path / "x.zarr", streampca.open(tmp_path / "y.h5", dataset="y"))
    assert_least_squares(line, x, y)
    line.predict(tmp_path / "x.zarr", out=tmp_path / "fitted.npy")
    np.testing.assert_allclose(np.load(tmp_path / "fitted.npy"), x @ line.coef_.T + line.intercept_)


def test_dask_arrays():
    x, y = linear()
    lazy = da.from_array(x, chunks=(90, 4))
    line = streampca.regress(lazy, da.from_array(y, chunks=70))
    assert_least_squares(line, x, y)
    np.testing.assert_allclose(line.predict(lazy).compute(), line.predict(x))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_sparse_features(layout):
    x = scipy.sparse.random_array((500, 30), density=0.05, format=layout, random_state=0)
    y = x @ np.arange(30.0) + np.random.default_rng(0).standard_normal(500)
    line = streampca.regress(x, y)
    assert_least_squares(line, x.toarray(), y)
    np.testing.assert_allclose(line.predict(x), x @ line.coef_ + line.intercept_, atol=1e-10)


def test_a_weight_repeats_its_row():
    x, y = linear(targets=2)
    weights = np.random.default_rng(0).integers(0, 4, len(x))
    repeated = x.repeat(weights, axis=0), y.repeat(weights, axis=0)
    assert_least_squares(streampca.regress(x, y, sample_weight=weights), *repeated)
    assert_least_squares(streampca.regress(x, y, sample_weight=weights * 1e-6), *repeated)


def test_chosen_samples_and_named_features():
    x, y = linear()
    frame = pd.DataFrame(x, columns=list("abcdef"))
    line = streampca.regress(frame, pd.Series(y), features=["b", "e"], samples=slice(0, None, 2))
    coef, intercept = lstsq(x[::2, [1, 4]], y[::2])
    np.testing.assert_allclose(line.coef_, [0, coef[0], 0, 0, coef[1], 0])
    np.testing.assert_allclose(line.predict(frame[["e", "b"]]), x[:, [1, 4]] @ coef + intercept)


def test_preprocessing_leaves_y_alone():
    x, y = linear(offset=50)
    line = streampca.regress(x, y, preprocess="log1p")
    assert_least_squares(line, np.log1p(x), y)
    np.testing.assert_allclose(line.predict(x), np.log1p(x) @ line.coef_ + line.intercept_)


def test_no_intercept():
    x, y = linear()
    line, expected = streampca.regress(x, y, center=False), LinearRegression(fit_intercept=False)
    np.testing.assert_allclose(line.coef_, expected.fit(x, y).coef_)
    assert (line.intercept_, line.r2_) == (0, pytest.approx(expected.score(x, y)))


@pytest.mark.parametrize("count", [1, 4, 0.9])
@pytest.mark.parametrize("scale", [False, True])
def test_regression_on_components(count, scale):
    x, y = linear(width=12, targets=2)
    scaled = x / x.std(axis=0) if scale else x
    scores = PCA(count, svd_solver="full").fit_transform(scaled)
    expected = LinearRegression().fit(scores, y).predict(scores)
    line = streampca.regress(x, y, count, scale=scale)
    assert line.rank_ == scores.shape[1]
    np.testing.assert_allclose(line.predict(x), expected, atol=1e-9)
    np.testing.assert_allclose(x @ line.coef_.T + line.intercept_, expected, atol=1e-9)
    np.testing.assert_allclose(line.r2_, r2_score(y, expected, multioutput="raw_values"))


def test_gaps():
    x, y = linear(targets=2)
    x[3, 1] = np.nan
    without = streampca.regress(x, y, missing="drop_features")
    np.testing.assert_allclose(np.delete(without.coef_, 1, 1), lstsq(np.delete(x, 1, 1), y)[0])
    kept = np.arange(len(x)) != 3
    assert_least_squares(streampca.regress(x, y, missing="drop_samples"), x[kept], y[kept])
    with pytest.raises(streampca.DataError, match="missing"):
        streampca.regress(x, y)


@pytest.mark.parametrize("missing", ["error", "drop_samples", "drop_features"])
def test_a_gap_in_y_is_refused_unless_its_sample_is_left_out(missing):
    x, y = linear()
    y[8] = np.nan
    with pytest.raises(streampca.DataError, match="y is not finite.*row 8"):
        streampca.regress(x, y, missing=missing)
    kept = np.isfinite(y)
    assert_least_squares(streampca.regress(x, y, samples=kept, missing=missing), x[kept], y[kept])


def test_mistakes_are_refused():
    x, y = linear()
    with pytest.raises(streampca.DataError, match="y has 399 rows.* 400"):
        streampca.regress(x, y[1:])
    with pytest.raises(streampca.DataError, match="needs y"):
        streampca.regress(x, None)
    with pytest.raises(streampca.DataError, match="overflow"):
        streampca.regress(x, y * 1e200)
    with pytest.raises(streampca.OptionError, match="n_components=7"):
        streampca.regress(x, y, 7)
    with pytest.raises(streampca.OptionError, match="whiten"):
        streampca.regress(x, y, whiten=True)
    with pytest.raises(streampca.OptionError, match="mean"):
        streampca.regress(x, y, missing="mean")
    with pytest.raises(streampca.DataError, match="5 features"):
        streampca.regress(x, y).predict(x[:, :5])

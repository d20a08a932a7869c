"""`streampca.stats`, against NumPy's functions that skip NaN."""

import warnings

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import planted
from scipy import sparse
from streaming import cuts, seeds, split

import streampca
from streampca import DataError


def assert_stats(found, data, weights=None, ddof=1):
    data = np.asarray(data, np.float64)
    weights = np.ones(len(data), int) if weights is None else weights
    counted, repeated = data[weights > 0], np.repeat(data, weights, axis=0)
    with warnings.catch_warnings(action="ignore"):  # about features without values
        low = np.nanmin(counted, axis=0)
        np.testing.assert_array_equal(found.min, low, strict=True)
        np.testing.assert_array_equal(found.max, np.nanmax(counted, axis=0), strict=True)
        mean, var = np.nanmean(repeated - low, axis=0), np.nanvar(repeated - low, 0, ddof=ddof)
    np.testing.assert_allclose(found.mean, low + mean, rtol=1e-13, atol=1e-12)
    np.testing.assert_allclose(found.var, var, rtol=1e-9)
    np.testing.assert_array_equal(found.n_nonzero, (np.abs(counted) > 0).sum(axis=0))
    np.testing.assert_array_equal(found.n_missing, np.isnan(counted).sum(axis=0))
    assert found.n_samples == len(data)


def awkward(seed=0, offset=0.0):
    """Zeros; a constant; gaps in the first half only; a single value; and no value."""
    rng, data = np.random.default_rng(seed), planted(120, 8, seed=seed, offset=offset)
    data[:, :2] *= rng.random((120, 2)) < 0.3
    data[:, 2] = 0.1
    data[:60, 3:5][rng.random((60, 2)) < 0.9] = np.nan
    data[:90, 5] = data[1:, 6] = data[:, 7] = np.nan
    return data


@given(cuts(120), seeds, st.booleans(), st.sampled_from([0, 1e12]), st.sampled_from([5, 6, 8]))
def test_any_split_into_dense_and_sparse_batches(places, seed, weighted, offset, width):
    rng, data = np.random.default_rng(seed), awkward(seed, offset)[:, :width]
    data = data[::-1] if seed % 2 else data
    weights = rng.integers(0, 4, 120) if weighted else None
    forms = [np.asarray, sparse.csr_array, sparse.csc_array]
    batches = (forms[rng.integers(3)](batch) for batch in split(data, places))
    assert_stats(streampca.stats(batches, sample_weight=weights), data, weights)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f4"])
def test_every_dtype(dtype, form, both_routes):
    data = np.random.default_rng(0).integers(-128, 128, (300, 5))
    data[::2, :3], data[:, 3], data[:, 4] = 0, np.abs(data[:, 3]) + 1, -np.abs(data[:, 4]) - 1
    data = data.astype(dtype)
    assert_stats(streampca.stats(form(data), ddof=0), data, ddof=0)


def test_files_and_dask_arrays(tmp_path, both_routes):
    data, weights = awkward(offset=1e9), np.arange(120) % 3 + 1
    zarr.create_array(tmp_path / "x.zarr", data=data, chunks=(16, 3))
    for each in (tmp_path / "x.zarr", da.from_array(data, (25, 4)), np.ma.masked_invalid(data)):
        assert_stats(streampca.stats(each, sample_weight=weights, n_jobs=2), data, weights)


def test_a_stored_zero_is_not_counted():
    matrix = sparse.csr_array(np.arange(1.0, 13).reshape(4, 3))
    matrix.data[::2] = 0
    assert_stats(streampca.stats(matrix), matrix.toarray())


def test_samples_and_preprocess_come_first():
    counts, kept = np.random.default_rng(0).poisson(1.0, (100, 30)), np.arange(100) % 3 > 0
    steps = [{"normalize_total": 64}, "log1p"]
    found = streampca.stats(sparse.csr_array(counts), samples=kept, preprocess=steps)
    expected = np.log1p(counts * (64 / counts.sum(axis=1, keepdims=True)))[kept]
    np.testing.assert_allclose(found.mean, expected.mean(axis=0))
    np.testing.assert_allclose(found.var, expected.var(axis=0, ddof=1))
    np.testing.assert_allclose(found.max, expected.max(axis=0))


def test_features_keep_their_names_and_shape():
    frame = pd.DataFrame(planted(50, 4), columns=list("abcd"))
    found = streampca.stats(iter([frame[:20], frame[20:][list("dcba")]]))
    assert_stats(found, frame)
    assert list(found.feature_names) == list("abcd")
    assert streampca.stats(np.ones((9, 2, 3)), sample_axes=0).feature_shape == (2, 3)
    assert_stats(streampca.stats(np.arange(9)), np.arange(9)[:, None])
    assert_stats(streampca.stats(frame[:1]), frame[:1])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (np.array([[1, 2], [np.nan, np.inf]]), {}, "row 1, feature 1 is inf"),
        (np.zeros((0, 3)), {}, "no rows"),
        (np.ones((2, 3)), {"sample_weight": [0, 0]}, "no rows of positive weight"),
        (np.ones((2, 3)), {"sample_weight": [1]}, "sample_weight has 1 rows"),
    ],
)
def test_bad_data_is_refused(data, options, message):
    with pytest.raises(DataError, match=message):
        streampca.stats(data, **options)

"""Inputs on which the obvious code is silently wrong, and the audit of float32 products."""

import pickle

import numpy as np
import pytest
from reference import assert_accurate, planted, scaled, variances

import streampca
from streampca.kernels import workspace
from streampca.passes import budgets
from streampca.summaries import trial

pytestmark = pytest.mark.usefixtures("both_routes")


def graded(rows, width, smallest):
    """Singular values that fall evenly from 1 to `smallest`."""
    rng = np.random.default_rng(0)
    left = np.linalg.qr(scaled(rng.standard_normal((rows, width))))[0]
    right = np.linalg.qr(rng.standard_normal((width, width)))[0]
    return (left * np.geomspace(1, smallest, width)) @ right


@pytest.mark.parametrize(
    ("dtype", "offset", "spread"),
    [("f4", 1e4, 1), ("f8", 1e5, 9e-6), ("f8", 1e12, 1), ("i8", 2**50, 100)],
)
def test_large_offsets(dtype, offset, spread):
    data = (offset + spread * np.random.default_rng(0).standard_normal((20_000, 18))).astype(dtype)
    pca = streampca.fit(data)
    assert_accurate(pca, data)
    np.testing.assert_allclose(pca.explained_variance_, spread**2, rtol=0.1)
    np.testing.assert_allclose(
        pca.transform(data), scaled(data) @ pca.components_.T, atol=1e-5 * spread
    )


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i1", "i2", ">u2", "i4", "u8", "f2", ">f4", ">f8", "g"]
)
def test_every_dtype_at_its_full_range(dtype):
    unit, dtype = np.random.default_rng(0).random((3000, 20)), np.dtype(dtype)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 6e4)
    data = (unit < 0.5 if dtype.kind == "b" else low + unit * float(high - low)).astype(dtype)
    assert_accurate(streampca.fit(data), data)


def awkward(kind):
    rng, rows = np.random.default_rng(0), 20_000
    data = planted(rows, 24)
    if kind == "collinear":
        data[:, 12:] = data[:, :12] + 1e-3 * rng.standard_normal((rows, 12))
    elif kind == "binary":
        data = (rng.random((rows, 1)) < 0.3) ^ (rng.random((rows, 24)) < 0.001)
    elif kind == "one-hot":
        data = np.eye(24)[np.minimum(rng.geometric(0.25, rows), 24) - 1]
    elif kind == "late outlier":
        data[-7] = 1e6
    elif kind == "first row outlier":
        data[0] = 1e6
    elif kind == "drifting mean":
        data += np.linspace(0, 1e4, rows)[:, None]
    elif kind == "late overflow":
        data[-500:] *= 1e25
    elif kind == "uneven scales":
        data *= np.geomspace(1e-3, 1e3, 24)
    return data.astype(np.float32)


KINDS = [
    "collinear", "binary", "one-hot", "late outlier", "first row outlier", "drifting mean",
    "late overflow", "uneven scales",
]  # fmt: skip


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("k", [3, 20])
@pytest.mark.parametrize("kind", KINDS)
def test_data_that_defeats_float32(kind, k, scale):
    data = awkward(kind)
    assert_accurate(streampca.fit(data, k, scale=scale), data, floor=1e-16, scale=scale)


@pytest.mark.parametrize("tiles", [True, False], ids=["own kernel where there is one", "BLAS"])
@pytest.mark.parametrize("kind", ["collinear", "late outlier", "uneven scales"])
def test_the_audit_alone_catches_float32(kind, tiles, as_large_job, monkeypatch):
    monkeypatch.setattr(trial, "SLAB_ERROR", 0)  # so that float32 is always tried
    if not tiles:
        monkeypatch.setattr(workspace, "vector_bytes", int)
    data = awkward(kind)
    pca = streampca.fit(data, 20)
    assert_accurate(pca, data)
    assert pca.info_.precision == "float64" and pca.info_.passes >= 2


def test_float32_is_used_only_where_it_is_safe_and_allowed(as_large_job):
    data = planted(30_000, 64, dtype=np.float32)
    fast, exact = streampca.fit(data, 10), streampca.fit(data, 10, precision="float64")
    assert (fast.info_.precision, fast.info_.passes, exact.info_.precision) == (
        "float32",
        1,
        "float64",
    )
    assert_accurate(fast, data)
    np.testing.assert_allclose(exact.explained_variance_, variances(data)[:10], rtol=1e-12)
    hopeless = streampca.fit(awkward("collinear"), 20)
    assert (hopeless.info_.precision, hopeless.info_.passes) == ("float64", 1)


@pytest.mark.parametrize("center", [True, False])
def test_a_second_pass_resolves_tiny_variances(center):
    data = graded(3000, 30, 1.1e-8)
    pca = streampca.fit(data, None, center=center)
    assert_accurate(pca, data, floor=1e-16, center=center)
    assert pca.info_.passes == 2


@pytest.mark.parametrize("k", [2, 0.9, None])
@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": True}])
def test_few_rows_of_many_features(k, options):
    data = np.repeat(graded(150, 120, 1e-7), 4, axis=1) + 1e-3
    data[:, 7] = 5e-3
    pca = streampca.fit(data, k, **options)
    assert_accurate(pca, data, floor=1e-16, **options)
    assert (pca.info_.solver, pca.info_.passes) == ("covariance", 1)


def test_a_model_of_few_rows_can_be_continued_merged_and_saved(tmp_path):
    data = planted(400, 300, offset=1e6)
    first, second, third = (streampca.fit(data[:90], 5) for _ in range(3))
    assert_accurate(first.partial_fit(data[90:]), data)
    assert_accurate(streampca.merge([second, streampca.fit(data[90:], 5)]), data)
    third.save(tmp_path / "model.h5")
    assert_accurate(streampca.load(tmp_path / "model.h5").partial_fit(data[90:]), data)
    assert_accurate(pickle.loads(pickle.dumps(third)).partial_fit(data[90:]), data)


@pytest.mark.parametrize("row", [20_003, 31_111, 39_999])
def test_a_gap_late_in_a_later_block_is_found(row, monkeypatch):
    monkeypatch.setattr(budgets, "MOST_BLOCK_ROWS", 10_000)
    data = planted(40_000, 48, dtype=np.float32)
    data[row, 17] = np.nan
    dropped = streampca.fit(data, 3, missing="drop_samples", n_jobs=1)
    assert_accurate(dropped, np.delete(data, row, axis=0))
    assert (dropped.n_samples_seen_, dropped.info_.dropped_samples) == (39_999, 1)
    narrowed = streampca.fit(data, 3, missing="drop_features", n_jobs=1)
    assert_accurate(narrowed, np.delete(data, 17, axis=1))
    for value, word in ((np.nan, "missing"), (-np.inf, "-inf")):
        data[row, 17] = value
        with pytest.raises(streampca.DataError, match=f"row {row}, feature 17 is {word}"):
            streampca.fit(data, 3, n_jobs=1)


def test_whitening_tiny_but_real_directions():
    data = graded(2000, 12, 3e-9)
    scores = streampca.fit(data, None, whiten=True).transform(data)
    np.testing.assert_allclose(np.cov(scores.T), np.eye(12), atol=1e-4)


def test_directions_made_of_rounding_whiten_to_zero():
    rng = np.random.default_rng(0)
    data = (rng.standard_normal((2000, 3)) @ rng.standard_normal((3, 8)) + 50).astype(np.float32)
    scores = streampca.fit(data, None, whiten=True).transform(data)
    np.testing.assert_allclose(scores.std(axis=0, ddof=1), [1] * 3 + [0] * 5, atol=1e-5)


def test_a_read_only_array_is_untouched():
    data = planted(500, 20)
    before = data.copy()
    data.flags.writeable = False
    streampca.fit(data, scale=True, clip=1, preprocess=[lambda block: block.__imul__(2)]).transform(
        data
    )
    np.testing.assert_array_equal(data, before)


def test_squares_that_overflow_are_an_error():
    with pytest.raises(streampca.DataError, match="overflow"):
        streampca.fit(planted(100, 5) * 1e200)

"""`groups` and `covariates`: the result is that of the same call on NumPy's residuals."""

import pickle

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from eofs.xarray import Eof
from reference import assert_accurate, assert_within_bound, planted, residuals, seasonal
from surroundings import store

import streampca
from streampca import DataError, OptionError

X, MONTH, TIME = seasonal(1500, 48)
BOTH = {"groups": MONTH, "covariates": TIME}
LEFT = residuals(X, **BOTH)
SOLVERS = ["covariance", "incremental", "krylov", "gram"]


def assert_same_scores(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.nanstd(expected[:, 0]))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("names", [["groups"], ["covariates"], ["groups", "covariates"]])
@pytest.mark.parametrize("scale", [False, True])
def test_every_solver_in_no_more_passes(tmp_path, both_routes, solver, names, scale):
    data, known = X.astype(np.float32), {name: BOTH[name] for name in names}
    path, left = store(tmp_path / "x.zarr", data, 64), residuals(data, **known)
    options = {"solver": solver, "scale": scale, "memory": "300MB"}
    pca = streampca.fit(path, 4, **options, **known)
    plain = streampca.fit(store(tmp_path / "left.zarr", left, 64), 4, **options)
    assert_accurate(pca, left, scale=scale)
    assert pca.info_.passes <= plain.info_.passes + (solver == "krylov")
    np.testing.assert_allclose(pca.var_, plain.var_, rtol=1e-5)
    assert_same_scores(pca.transform(path, **known), pca_scores(pca, left))


def pca_scores(pca, left):
    return (left - left.mean(axis=0)) / pca.scale_ @ pca.components_.T


def test_tiny_variances_under_a_large_offset_and_cycle():
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.standard_normal((6, 6)))[0]
    small = rng.standard_normal((1500, 6)) * 10.0 ** -np.arange(0, 7.2, 1.2) @ turn
    data = small + 100 * np.sin(MONTH)[:, None] + 1e3
    pca = streampca.fit(data, None, **BOTH)
    assert_accurate(pca, residuals(data, **BOTH), floor=1e-16)


@pytest.mark.parametrize("rows", [1, 7, 400])
def test_batches_bring_new_groups_in_any_order(rows):
    names, order = np.array([f"m{each}" for each in MONTH]), np.argsort(MONTH[:800])
    pca = streampca.StreamingPCA(4)
    for at in np.split(order, range(rows, len(order), rows)):
        pca.partial_fit(X[at], groups=list(names[at]), covariates=TIME[at])
    assert_accurate(pca, residuals(X[:800], MONTH[:800], TIME[:800]))


def test_columns_run_along_an_iterable():
    pca = streampca.fit(iter(np.split(X, 10)), 4, **BOTH)
    assert_accurate(pca, LEFT)
    assert_same_scores(pca.transform(iter(np.split(X, 6)), **BOTH), pca_scores(pca, LEFT))
    for call in (streampca.fit, pca.transform):
        with pytest.raises(DataError, match="groups has 1500 rows"):
            call(iter(np.split(X[:1000], 10)), **BOTH)


def test_a_truncated_stream_keeps_its_bound():
    options = {"solver": "incremental", "sketch_size": 8}
    assert_within_bound(streampca.fit(iter(np.split(X, 30)), 4, **options, **BOTH), LEFT)


def test_merging_saving_and_going_on(tmp_path):
    names = np.array(list("abcdefghijkl"))[MONTH]
    thirds = np.split(np.argsort(MONTH[::-1], kind="stable"), 3)
    fits = [streampca.fit(X[at], 4, groups=names[at], covariates=TIME[at]) for at in thirds]
    streampca.merge(fits[1::-1]).save(tmp_path / "m.h5")
    pca, last = streampca.load(tmp_path / "m.h5"), thirds[2]
    pca.partial_fit(X[last], groups=names[last], covariates=TIME[last])
    assert_accurate(pca, LEFT)
    pca.save(tmp_path / "m.h5", state=False)
    scores = streampca.load(tmp_path / "m.h5").transform(X, groups=names, covariates=TIME)
    assert_same_scores(scores, pca_scores(pca, LEFT))
    rows = np.concatenate([*thirds, thirds[0], thirds[0]])
    assert_accurate(streampca.merge(fits, [3, 1, 1]), residuals(X[rows], MONTH[rows], TIME[rows]))
    with pytest.raises(OptionError, match="differ in groups"):
        streampca.merge([fits[0], streampca.fit(X, 4)])


def test_a_weight_equals_repeated_rows():
    weights = np.random.default_rng(0).integers(0, 4, len(X))
    rows = np.repeat(np.arange(len(X)), weights)
    pca = streampca.fit(X, 4, sample_weight=weights, **BOTH)
    assert_accurate(pca, residuals(X[rows], MONTH[rows], TIME[rows]))


@pytest.mark.parametrize(
    "covariates",
    [
        np.column_stack([TIME, 2 * TIME + 5, np.ones(1500), MONTH == 3]),
        [TIME, TIME / 3],
        pd.DataFrame({"t": TIME, "again": TIME}),
        np.datetime64("1990-01-01") + TIME.astype("m8[D]"),
        1e9 + TIME,
        list(TIME),
    ],
)
def test_covariates_in_any_form_and_collinear(covariates):
    pca = streampca.fit(X, 4, groups=MONTH, covariates=covariates)
    assert_accurate(pca, LEFT)
    assert_same_scores(pca.transform(X, groups=MONTH, covariates=covariates), pca_scores(pca, LEFT))


def test_labelled_columns_go_by_label():
    index = [f"s{at}" for at in range(len(X))]
    frame, other = pd.DataFrame(X, index), np.cos(TIME)
    groups = pd.Series(MONTH, index).astype("category")[::-1]
    covariates = pd.DataFrame({"t": TIME, "c": other}, index).sample(frac=1, random_state=0)
    pca = streampca.fit(frame, 4, groups=groups, covariates=covariates)
    left = residuals(X, MONTH, np.column_stack([TIME, other]))
    assert_accurate(pca, left)
    scores = pca.transform(frame, groups=groups, covariates=covariates[["c", "t"]])
    assert_same_scores(scores, pca_scores(pca, left))


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_monthly_anomalies_equal_xarray_with_eofs(tmp_path, calendar):
    time = xr.date_range("1990-01-01", periods=len(X), freq="2D", calendar=calendar)
    coords = {"time": time, "lat": np.linspace(90, -60, 6), "lon": np.arange(8.0)}
    field = xr.DataArray(X.reshape(-1, 6, 8), coords, name="sst").where(lambda f: f.lon != 3)
    for year, part in field.groupby("time.year"):  # each counts its times from its own start
        part.to_netcdf(tmp_path / f"sst_{year}.nc")
    anomalies = field.groupby("time.month") - field.groupby("time.month").mean()
    roots = np.sqrt(np.cos(np.deg2rad(field.lat.values)))[:, None]
    peer = Eof(anomalies.drop_vars("month"), weights=roots)
    files = str(tmp_path / "sst_*.nc")
    for data in (files, field, field.chunk(time=100)):
        pca = streampca.fit(data, 3, groups="time.month", feature_factor="coslat")
        np.testing.assert_allclose(pca.explained_variance_, peer.eigenvalues(3), rtol=1e-9)
        assert_same_scores(abs(np.asarray(pca.transform(data))), abs(peer.pcs(npcs=3).values))
    streampca.fit(files, 3, groups="time.month", covariates="time").save(tmp_path / "m.h5")
    pca, left = streampca.load(tmp_path / "m.h5"), residuals(X, time.month, np.arange(len(X)))
    assert (pca.groups, pca.covariates) == ("time.month", ("time",))
    assert_accurate(pca, left[:, pca.feature_mask_])
    assert_same_scores(pca.transform(field[900:]), (left @ pca.components_.T)[900:])


@pytest.mark.parametrize("stored", ["h5ad", "zarr", "memory"])
def test_columns_of_obs_and_sparse_counts(tmp_path, stored):
    rng = np.random.default_rng(0)
    counts, weights = rng.poisson(0.4 + (MONTH % 3)[:, None] * rng.random(40)), 1 + MONTH % 2
    obs = {
        "batch": pd.Categorical(np.array(["x", "y", "z"])[MONTH % 3]),
        "depth": TIME,
        "w": weights,
    }
    data = anndata.AnnData(scipy.sparse.csr_matrix(counts), pd.DataFrame(obs, TIME.astype(str)))
    if stored != "memory":
        getattr(data, f"write_{stored}")(data := tmp_path / f"cells.{stored}")
    options = {"groups": "batch", "covariates": ["depth"], "preprocess": "log1p"}
    pca, left = streampca.fit(data, 3, **options), residuals(np.log1p(counts), MONTH % 3, TIME)
    assert_accurate(pca, left)
    assert_same_scores(
        pca.to_anndata(data).obsm["X_pca"] if stored != "memory" else pca.transform(data),
        pca_scores(pca, left),
    )
    assert_accurate(streampca.fit(data, 3, sample_weight="w"), np.repeat(counts, weights, 0))
    assert streampca.regress(data, "depth").r2_ == pytest.approx(
        streampca.regress(counts, TIME).r2_
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_gaps_and_clipping(solver):
    gappy = np.where(np.random.default_rng(0).random(X.shape) < 0.003, np.nan, X)
    gappy[:, 5] = gappy[9] = np.nan
    used, time = np.arange(48) != 5, np.where(np.arange(1500) == 9, np.nan, TIME)
    known, rows = {"groups": MONTH, "covariates": time}, ~np.isnan(gappy[:, used]).any(axis=1)
    dropped = streampca.fit(gappy, 4, solver=solver, missing="drop_samples", **known)
    assert_accurate(dropped, residuals(gappy[rows][:, used], MONTH[rows], TIME[rows]))
    left = np.zeros_like(X)
    for column in np.flatnonzero(used):
        has = ~np.isnan(gappy[:, column])
        left[has, column] = residuals(gappy[has, column, None], MONTH[has], TIME[has])[:, 0]
    filled = streampca.fit(gappy, 4, solver=solver, missing="mean", **known)
    assert_accurate(filled, np.delete(left, 9, 0)[:, used])
    left[9] = np.nan
    assert_same_scores(filled.transform(gappy, **known), left @ filled.components_.T)
    clipped = streampca.fit(X, 4, solver=solver, scale=True, clip=1.5, **BOTH)
    assert_accurate(clipped, LEFT, scale=True, clip=1.5)
    plain = streampca.fit(LEFT, 4, scale=True, clip=1.5)
    np.testing.assert_allclose(clipped.transform(X, **BOTH), plain.transform(LEFT), atol=1e-3)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
def test_along_feature_major_storage(tmp_path, solver):
    wide, month, time = seasonal(200, 3000)
    weights, powers = np.arange(200) % 3, np.column_stack([(2e3 + time) ** n for n in (1, 2, 3)])
    np.save(tmp_path / "x.npy", np.asfortranarray(wide))
    known, rows = {"groups": month, "covariates": powers}, np.repeat(np.arange(200), weights)
    pca = streampca.fit(tmp_path / "x.npy", 3, solver=solver, sample_weight=weights, **known)
    left = residuals(wide[rows], month[rows], np.vander(time[rows] / 100 - 1, 4)[:, :3])
    assert_accurate(pca, left)
    assert_same_scores(pca.transform(wide, **known)[rows], pca_scores(pca, left))


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_feature_that_is_all_effect_is_constant(solver):
    data = np.column_stack([X[:, :5], 0.1 * MONTH + 0.3 * TIME])
    pca = streampca.fit(data, 3, scale=True, solver=solver, **BOTH)
    assert (pca.var_[5], pca.scale_[5]) == (0, 1)
    assert_accurate(pca, np.column_stack([LEFT[:, :5], np.zeros(1500)]), scale=True)


def test_few_rows_and_a_dask_array():
    wide, month = planted(40, 300), MONTH[::20][:40]
    assert_accurate(streampca.fit(wide, 3, groups=month), residuals(wide, month))
    lazy = da.from_array(X, (200, 48))
    pca = streampca.fit(lazy, 4, **BOTH)
    assert_same_scores(pca.transform(lazy, **BOTH).compute(), pca_scores(pca, LEFT))


def test_a_pickle_holds_no_row_or_covariate():
    stored = pickle.dumps(streampca.fit(X, 4, groups=MONTH, covariates=TIME + 0.123))
    assert X[0, :2].tobytes() not in stored and (TIME + 0.123)[:2].tobytes() not in stored


@pytest.mark.parametrize(
    "options, message",
    [
        ({"groups": "month"}, "neither a file nor a column"),
        ({"groups": MONTH[1:]}, "groups has 1499 rows"),
        ({"groups": np.where(MONTH == 2, np.nan, MONTH)}, "groups has no finite value for .* row"),
        ({"groups": [None, *"ab" * 749, "a"]}, "row 0"),
        ({"covariates": np.where(MONTH == 2, np.inf, TIME)}, "covariates has no finite value"),
        ({"covariates": MONTH.astype(str)}, "give categories as `groups`"),
        ({"covariates": pd.DataFrame({"t": TIME, "site": "a"})}, "'site' holds no numbers"),
        ({"groups": MONTH, "scale": "poisson"}, "needs counts"),
    ],
)
def test_bad_columns(options, message):
    with pytest.raises(streampca.StreamPCAError, match=message):
        streampca.fit(X, 2, **options)


def test_a_model_asks_for_what_it_was_fitted_with():
    pca = streampca.fit(X, 2, groups=MONTH, samples=MONTH != 4)
    for call in (pca.transform, pca.partial_fit, pca.reconstruction_error):
        with pytest.raises(OptionError, match="pass these samples' groups="):
            call(X)
        with pytest.raises(OptionError, match="fitted without any"):
            call(X, **BOTH)
    with pytest.raises(DataError, match="has not seen: 4"):
        pca.transform(X, groups=MONTH)
    weighted = streampca.fit(X, 2, groups=MONTH, sample_weight=MONTH != 4)
    with pytest.raises(DataError, match="has used no sample"):
        weighted.transform(X, groups=MONTH)
    with pytest.raises(OptionError, match="not an affine map"):
        pca.affine()


def test_a_rejected_batch_leaves_no_group_behind():
    pca, bad = streampca.StreamingPCA(4), X[:50].copy()
    bad[-1, 0] = np.inf
    pca.partial_fit(X, groups=MONTH)
    with pytest.raises(DataError):
        pca.partial_fit(iter([bad[:25], bad[25:]]), groups=np.full(50, 99))
    assert_accurate(pca, residuals(X, MONTH))
    with pytest.raises(DataError, match="has not seen: 99"):
        pca.transform(X[:1], groups=[99])

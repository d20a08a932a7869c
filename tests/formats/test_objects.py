"""Data in memory, and how its axes and features are chosen and matched."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import assert_accurate, planted
from scipy import sparse

import streampca

X = planted(24, 6)
NAMES = list("abcdef")
FRAME = pd.DataFrame(X, columns=NAMES)
LAT, LON = [10.0, 50.0], [0.0, 1.0, 2.0]
GRID = xr.DataArray(X.reshape(24, 2, 3), {"lat": LAT, "lon": LON}, ("time", "lat", "lon"))
MASK = np.array([True, False, True, True, False, True])
HOLED = np.where(np.arange(X.size).reshape(X.shape) == 20, np.nan, X.round())


def cells(frame):
    return ad.AnnData(sparse.csr_matrix(frame.values), var=pd.DataFrame(index=frame.columns))


SAME_AS_X = {
    "lists": X.tolist,
    "rows": lambda: list(X),
    "series": lambda: [FRAME.iloc[at, :: -1 if at else 1] for at in range(24)],
    "unmasked": lambda: np.ma.array(X),
    "frame": lambda: FRAME,
    "nullable": lambda: FRAME.astype("Float64"),
    "text and dates": lambda: FRAME.assign(kind="x", day=pd.Timestamp("2020")),
    "repeated names": lambda: FRAME.set_axis(list("aabbcc"), axis=1),
    "xarray": lambda: GRID,
    "time last": lambda: GRID.transpose(..., "time"),
    "chunked": lambda: GRID.transpose("lat", "time", "lon").chunk(time=7, lon=2),
    "stacked": lambda: GRID.stack(place=("lat", "lon")),
    "dataset": lambda: xr.Dataset({"v": GRID, "mean": GRID.mean(("lat", "lon"))}),
    "anndata view": lambda: cells(pd.concat([FRAME, FRAME + 1]))[:24],
    "anndata of dask": lambda: ad.AnnData(xr.DataArray(X).chunk(7).data),
    "old sparse class": lambda: sparse.csc_matrix(X),
    **{
        form: lambda form=form: sparse.coo_array(X).asformat(form)
        for form in ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
    },
}


@pytest.mark.parametrize("make", SAME_AS_X.values(), ids=SAME_AS_X)
def test_every_container_gives_the_same_model_and_scores(make):
    pca = streampca.fit(make(), 3)
    assert_accurate(pca, X)
    np.testing.assert_allclose(pca.transform(make()), (X - X.mean(0)) @ pca.components_.T)


def test_xarray_that_is_still_on_disk(tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1000}
    GRID.to_dataset(name="v").to_netcdf(tmp_path / "v.nc", encoding={"v": packing})
    for options in ({}, {"mask_and_scale": False}, {"mask_and_scale": False, "chunks": 5}):
        with xr.open_dataset(tmp_path / "v.nc", **options) as data:
            assert_accurate(streampca.fit(data["v"], 3), X.round(2))
            assert not data["v"].variable._in_memory


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("chunks", [None, {}])
def test_the_files_behind_xarray_are_never_replaced(tmp_path, chunks):
    data, pca = GRID.to_dataset(name="v"), streampca.fit(GRID, 2)
    data.to_zarr(tmp_path / "all.zarr")
    data.isel(time=slice(12)).to_netcdf(tmp_path / "0.h5")
    data.isel(time=slice(12, None)).to_netcdf(tmp_path / "1.h5")
    stack = xr.open_mfdataset(
        [tmp_path / "0.h5", tmp_path / "1.h5"], combine="nested", concat_dim="time"
    )
    with stack, xr.open_zarr(tmp_path / "all.zarr", chunks=chunks) as store:
        for opened, name in ((store["v"], "all.zarr"), (stack["v"] * 2, "1.h5")):
            with pytest.raises(FileExistsError, match="input"):
                pca.transform(opened, out=tmp_path / name, overwrite=True)


def test_mixed_columns():
    frame = FRAME.round().astype({"a": "i1", "b": "Int64", "c": "f4"})
    frame = frame.assign(d=frame["d"] > 3, e=(frame["e"] > 3).astype("boolean"))
    assert_accurate(streampca.fit(frame, 3), frame.to_numpy(float))
    assert streampca.fit(frame, 3).transform(FRAME.astype("Float32")).dtype == np.float32


WITH_A_GAP = {
    "masked": lambda: np.ma.array(np.nan_to_num(HOLED).astype(int), mask=np.isnan(HOLED)),
    "masked rows": lambda: list(np.ma.array(X.round(), mask=np.isnan(HOLED))),
    "none": lambda: np.where(np.isnan(HOLED), None, HOLED).tolist(),
    "nullable": lambda: pd.DataFrame(HOLED).astype("Int32"),
}


@pytest.mark.parametrize("make", WITH_A_GAP.values(), ids=WITH_A_GAP)
def test_every_kind_of_gap_is_missing(make):
    assert_accurate(streampca.fit(make(), 3, missing="drop_samples"), np.delete(HOLED, 3, axis=0))
    with pytest.raises(streampca.DataError, match="missing="):
        streampca.fit(make())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FRAME.assign(size=["n/a", *map(str, range(23))]), "'size'.*numbers as text.*'n/a'"),
        (FRAME.assign(phase=1j), "'phase'.*complex"),
        (X.astype(complex), "complex"),
        (X.astype(object), r"astype\(float\)"),
        ([[1, 2], [3]], "differ in length"),
        ([], "empty"),
        (xr.DataTree(GRID.to_dataset(name="v")), "one variable"),
        ({"a": X}, "dict is not data"),
        (X[0], r"shape \(6,\).*Reshape"),
        (X[:, :0], "no features"),
        (GRID.values, r"sample_axes=0 gives 24 × 6; sample_axes=\(0, 1\) gives 48 × 3"),
        (xr.Dataset({"u": GRID, "v": GRID}), r"dataset=: 'u' \(24, 2, 3\), 'v'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_matrix_of_numbers(data, message):
    with pytest.raises(streampca.DataError, match=message):
        streampca.fit(data)


def test_a_loader_may_wrap_its_batches_but_not_add_labels():
    assert_accurate(streampca.fit(iter([[X[:9]], [X[9:]]]), 3), X)
    with pytest.raises(streampca.DataError, match="batch 0 is a tuple of 2 arrays"):
        streampca.fit(iter([(X, X)]))


# Matching by name


@pytest.mark.parametrize("container", [pd.DataFrame, cells])
def test_features_are_matched_by_name(container):
    pca = streampca.fit(cells(FRAME), 2, features=MASK, scale=True)
    expected = pca.transform(X)
    for frame in (FRAME[NAMES[::-1]], FRAME.assign(z=1.0)[["z", *NAMES]], FRAME[list("fdca")]):
        np.testing.assert_allclose(pca.transform(container(frame)), expected)
    with pytest.raises(streampca.DataError, match="lacks 2 .*'a', 'f'"):
        pca.transform(container(FRAME[list("bcde")]))


def test_extra_features_count_in_preprocessing():
    counts = FRAME.abs()
    pca = streampca.fit(counts, 2, preprocess=[{"normalize_total": 1}])
    wider = counts.assign(z=5.0)
    shares = wider.div(wider.sum(axis=1), axis=0)[NAMES].values
    expected = (shares - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(wider[["z", *NAMES[::-1]]]), expected)


def test_batches_are_matched_by_name_and_stacks_must_agree():
    first, turned = FRAME[:12], FRAME[12:][NAMES[::-1]]
    assert_accurate(streampca.fit(iter([first, turned]), 3), X)
    with pytest.raises(streampca.DataError, match="'a' and 'f' at position 0"):
        streampca.fit([first, turned])


def test_repeated_names_match_only_in_the_same_order():
    frame = FRAME.set_axis(list("aabcde"), axis=1)
    with pytest.raises(streampca.DataError, match="several features named 'a'"):
        streampca.fit(frame, 2).transform(frame.iloc[:, ::-1])


# Axes


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_model_infers_the_sample_axes(axis):
    cube = planted(3, 9).reshape(3, 3, 3)  # so that the shape alone tells nothing
    stored = np.moveaxis(cube, 0, axis)
    pca = streampca.fit(stored, 2, sample_axes=axis)
    expected = (cube.reshape(3, 9) - pca.mean_) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(stored), expected)
    np.testing.assert_allclose(pca.transform(cube.reshape(3, 9)), expected)
    np.testing.assert_allclose(pca.transform(cube[0]), expected[:1])


def test_a_grid_model_takes_other_layouts():
    pca = streampca.fit(GRID, 2)
    expected = (X - pca.mean_) @ pca.components_.T
    renamed = GRID.rename(lat="y", lon="x")
    for data in (X, X.reshape(4, 6, 2, 3), GRID.T, GRID.rename(time="member"), renamed):
        np.testing.assert_allclose(pca.transform(data), expected)
    with pytest.raises(streampca.DataError, match=r"shapes \(2, 3\) and \(3, 2\)"):
        pca.transform(GRID.values.transpose(0, 2, 1), sample_axes=0)


def test_a_transposed_matrix_is_a_mistake_unless_the_fitted_one_was():
    with pytest.raises(streampca.DataError, match="24 features, but the model has 6"):
        streampca.fit(X, 2).transform(X.T)
    pca = streampca.fit(X.T, 2, sample_axes=1)
    np.testing.assert_allclose(pca.transform(X.T), (X - X.mean(0)) @ pca.components_.T)


@pytest.mark.parametrize("axes", ["depth", 3, (0, "time")])
def test_sample_axes_that_do_not_exist(axes):
    with pytest.raises(streampca.OptionError, match="sample_axes="):
        streampca.fit(GRID, sample_axes=axes)


# features and feature_factor


@pytest.mark.parametrize(
    ("data", "features"),
    [
        (X, MASK),
        (X, MASK.tolist()),
        (X, [5, 0, 2, -3]),
        (X, np.ma.array(np.ones(6, bool), mask=~MASK)),
        (FRAME, list("fdca")),
        (FRAME, set("acdf")),
        (FRAME, FRAME.columns[MASK]),
        (FRAME, np.array(list("acdf"), "S")),
        (FRAME, pd.Series(MASK, NAMES)[::-1]),
        (FRAME, pd.Series(np.where(MASK, True, None), dtype="boolean")),
        (GRID, MASK.reshape(2, 3)),
        (GRID, MASK[None, :3]),
        (GRID, xr.DataArray(MASK[:3], {"lon": LON})),
        (GRID, GRID[0].copy(data=MASK.reshape(2, 3)).T),
    ],
)
def test_forms_of_features(data, features):
    pca = streampca.fit(data, 3, features=features)
    np.testing.assert_array_equal(pca.feature_mask_, MASK)
    assert_accurate(pca, X[:, MASK])


FACTOR = np.repeat([0.5, 3.0], 3)


@pytest.mark.parametrize(
    ("data", "factor"),
    [
        (X, FACTOR.tolist()),
        (FRAME, pd.Series(FACTOR, NAMES)[::-1]),
        (FRAME, xr.DataArray(FACTOR, {"gene": NAMES})[::-1]),
        (X, xr.DataArray(FACTOR, dims="gene")),
        (GRID, FACTOR),
        (GRID, [[0.5], [3.0]]),
        (GRID, xr.DataArray([0.5, 3.0], {"lat": LAT})),
        (GRID, xr.DataArray([3.0, 9.0, 0.5], {"lat": np.float32([50, 30, 10])})),
        (GRID, GRID[0].copy(data=FACTOR.reshape(2, 3)).T),
    ],
)
def test_forms_of_feature_factor(data, factor):
    pca = streampca.fit(data, 3, feature_factor=factor, features=MASK, scale=True)
    assert_accurate(pca, X[:, MASK], factor=FACTOR[MASK], scale=True)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {"features": MASK[:5]}, r"shape \(5,\)"),
        (X, {"features": MASK.astype(int)}, r"astype\(bool\)"),
        (X, {"features": [6]}, "index 6"),
        (X, {"features": []}, "selects nothing"),
        (X, {"features": ["a"]}, "does not name"),
        (FRAME, {"features": ["a", "z"]}, "'z'"),
        (FRAME, {"feature_factor": pd.Series(FACTOR, list("abcdez"))}, "'f'"),
        (X, {"feature_factor": FACTOR * np.inf}, "finite"),
        (X, {"feature_factor": np.ma.array(FACTOR, mask=MASK)}, "finite"),
        (GRID, {"feature_factor": [1, 2, 3]}, "as many axes"),
        (GRID, {"feature_factor": xr.DataArray([1, 2], dims="y")}, "axes"),
        (GRID, {"feature_factor": xr.DataArray([1, 2], {"lat": [10, 51]})}, "lacks 1 .*'50.0'"),
    ],
)
def test_features_and_factors_that_do_not_fit(data, options, message):
    with pytest.raises(ValueError, match=message) as caught:
        streampca.fit(data, 1, **options)
    assert isinstance(caught.value, streampca.StreamPCAError)

"""`out="x.nc"`, against what xarray and netCDF4 read."""

import anndata as ad
import dask.dataframe as dd
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import SAMPLES, planted

import streampca

X = planted(24, 6)
HOURS = pd.date_range("2001-12-20 00:30", periods=24, freq="7h")
IDS = [f"célula {at}" for at in range(24)]
FIELD = xr.DataArray(
    X.reshape(24, 2, 3),
    {
        "time": HOURS,
        "season": ("time", ["early"] * 12 + ["late"] * 12),
        "lat": (("x", "y"), np.arange(6.0).reshape(3, 2), {"units": "degrees_north"}),
    },
    ("time", "y", "x"),
    "sst",
    {"units": "°C"},
)
SCAN = xr.DataArray(
    X.reshape(4, 6, 6),
    {"row": list("wxyz"), "height": (("col", "row"), np.arange(24.0).reshape(6, 4))},
    ("row", "col", "band"),
)
LABELS = {
    "text": IDS,
    "nanoseconds": HOURS + pd.to_timedelta(np.arange(24), "ns"),
    "zoned": HOURS.tz_localize("Asia/Tokyo"),
    "no time": HOURS.where(np.arange(24) != 3),
    "durations": HOURS - HOURS[0],
    "flags": np.arange(24) > 9,
    "categories": pd.CategoricalIndex(list("abc") * 8),
    "levels": pd.MultiIndex.from_product([list("ab"), HOURS[:12]], names=["site", "when"]),
}
INPUTS = {
    "array": (lambda: X, {}),
    "float32": (lambda: X.astype("f4"), {"samples": slice(3, None, 4)}),
    "field": (lambda: FIELD, {}),
    "picked": (lambda: FIELD, {"samples": [9, 2, 2]}),
    "nothing": (lambda: FIELD, {"samples": slice(0, 0)}),
    "lazy": (lambda: FIELD.chunk(time=5), {}),
    "batches": (lambda: iter([FIELD[:7], FIELD[7:]]), {}),
    "model dates": (lambda: FIELD.convert_calendar("360_day", align_on="date"), {}),
    "grid": (lambda: SCAN, {"sample_axes": ("row", "col")}),
    "stacked grid": (lambda: [SCAN[:1], SCAN[1:]], {"sample_axes": ("row", "col")}),
    "off the grid": (lambda: SCAN, {"sample_axes": ("row", "col"), "samples": [7, 0]}),
    "Dask frame": (lambda: dd.from_pandas(pd.DataFrame(X, IDS), 3, sort=False), {}),
} | {name: (lambda at=at: pd.DataFrame(X, at), {}) for name, at in LABELS.items()}


@pytest.mark.parametrize("kind", INPUTS)
def test_the_file_is_the_labelled_result_and_reads_back(tmp_path, kind):
    make, options = INPUTS[kind]
    pca = streampca.fit(make(), 2, sample_axes=options.get("sample_axes"))
    out = pca.transform(make(), out=tmp_path / "pcs.nc", **options)
    expected = pca.transform(make(), labeled=True, **options).compute()
    found = xr.load_dataarray(out)
    if kind == "levels":
        found = found.set_index(index=["site", "when"])
    if kind == "categories":
        expected["index"] = expected["index"].astype(str)
    xr.testing.assert_identical(found, expected)
    assert found.dtype == expected.dtype
    scores = pca.transform(make(), **options)
    np.testing.assert_allclose(pca.inverse_transform(out), pca.inverse_transform(scores))


@pytest.mark.parametrize("calendar", ["standard", "noleap", "julian"])
def test_files_that_count_time_differently(tmp_path, calendar):
    field = FIELD.convert_calendar(calendar)
    for at, units in enumerate(["minutes since 1990-03-01", "days since 2001-12-01 12:00"]):
        encoding = {"time": {"units": units, "dtype": "f8"}}
        field[12 * at : 12 * at + 12].to_netcdf(tmp_path / f"in{at}.nc", encoding=encoding)
    out = streampca.StreamingPCA(2).fit_transform(tmp_path / "in*.nc", out=tmp_path / "pcs.nc")
    xr.testing.assert_equal(xr.load_dataarray(out)["time"], field["time"])
    with netCDF4.Dataset(out, "a") as file:
        time, scores = file["time"], file["scores"]
        assert str(netCDF4.num2date(time[-1], time.units, time.calendar)) == str(HOURS[-1])
        assert (scores.dimensions, scores.units) == (("time", "component"), "°C")
        file.history = "other programs can add to it"


def test_numbers_in_different_units_are_not_joined():
    parts = [
        FIELD[at : at + 12].assign_coords(age=("time", np.arange(12), {"units": units}))
        for at, units in ((0, "months since 1960-01"), (12, "months since 1961-01"))
    ]
    assert "age" not in streampca.StreamingPCA(2).fit_transform(parts, labeled=True).coords


def test_every_method_writes_it(tmp_path):
    pca = streampca.fit(FIELD, None, features=np.arange(6) > 0)
    scores = pca.transform(FIELD, out=tmp_path / "pcs.nc", labeled=True)
    back = xr.load_dataarray(pca.inverse_transform(scores, out=tmp_path / "back.nc"))
    xr.testing.assert_allclose(back, FIELD.where(FIELD["lat"] > 0).transpose(*FIELD.dims))
    assert (back.name, back.units, back["lat"].units) == ("sst", "°C", "degrees_north")
    y = X[:, :2] ** 2
    for method in (
        streampca.fit(FIELD, 2).reconstruction_error,
        streampca.regress(FIELD, y).predict,
    ):
        found = xr.load_dataarray(method(FIELD, out=tmp_path / "x.nc", overwrite=True))
        np.testing.assert_allclose(found, method(FIELD))
        np.testing.assert_array_equal(found["time"], HOURS)


def test_names_that_netcdf_cannot_have(tmp_path):
    coords = {"scores": ("a/b", np.arange(24)), "cell type": ("a/b", IDS)}
    data = xr.DataArray(X, coords, ("a/b", "x"))
    found = xr.load_dataarray(streampca.StreamingPCA(2).fit_transform(data, out=tmp_path / "s.nc"))
    assert (found.name, found.dims) == ("scores_", ("a_b", "component"))
    assert list(found["cell_type"].values) == IDS


def test_to_anndata_matches_the_files_cells_by_name(tmp_path):
    adata = ad.AnnData(X, pd.DataFrame(index=IDS))
    pca = streampca.fit(adata, 2)
    pca.to_anndata(adata, pca.transform(adata[::-1], out=tmp_path / "pcs.nc"))
    np.testing.assert_allclose(adata.obsm["X_pca"], pca.transform(X))


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample files")
@pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")
@pytest.mark.parametrize(
    "file, name", [("seaice_landmask.nc", "siconc"), ("sst_netcdf3.nc", "tos")]
)
def test_real_files_come_back_whole(tmp_path, file, name):
    pca = streampca.fit(SAMPLES / file, None, dataset=name)
    out = pca.reconstruct(SAMPLES / file, dataset=name, out=tmp_path / "back.nc")
    found, original = xr.load_dataarray(out), xr.load_dataset(SAMPLES / file)[name]
    scalars = [key for key, each in original.coords.items() if not each.dims]
    xr.testing.assert_allclose(found, original.drop_vars(scalars), atol=1e-3)
    assert (found.name, found.units) == (name, original.units)

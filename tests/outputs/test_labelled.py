"""Results that carry the input's axes and coordinates."""

import anndata as ad
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import planted

import streampca

X = planted(24, 6)
NAMES = ["CD4", "CD8A", "MS4A1", "NKG7", "LYZ", "TNF-α"]
DAYS = pd.date_range("2001-12-20", periods=24)
GRID = xr.DataArray(
    X.reshape(24, 2, 3),
    {
        "time": DAYS,
        "season": ("time", ["early"] * 12 + ["late"] * 12),
        "lat": ("lat", [10.0, 50.0], {"units": "degrees_north"}),
        "lon": [0, 1, 2],
        "area": (("lon", "lat"), np.arange(6.0).reshape(3, 2)),
    },
    ("time", "lat", "lon"),
    "sst",
)
MEMBERS = xr.DataArray(
    X.reshape(6, 4, 6), {"time": DAYS[:6], "member": list("wxyz")}, ("time", "member", "x")
)


def projected(pca):
    return (X - X.mean(0)) @ pca.components_.T


def assert_labels(found, original, names):
    for name in names:
        xr.testing.assert_equal(found[name].variable, original[name].variable)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("samples", [None, slice(3, 20, 2), [9, 2, 2, 17], np.arange(24) % 5 > 0])
def test_scores_have_the_coordinates_of_their_samples(lazy, samples):
    pca, rows = streampca.fit(GRID, 2), slice(None) if samples is None else samples
    scores = pca.transform(GRID.chunk(time=7) if lazy else GRID, samples=samples, labeled=True)
    assert scores.dims == ("time", "component")
    assert (scores.chunks is not None) == lazy
    assert_labels(scores, GRID[rows], ["time", "season"])
    np.testing.assert_allclose(scores, projected(pca)[rows])


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_stack_is_dated_by_each_files_own_units(tmp_path, calendar):
    grid = GRID.convert_calendar(calendar)
    grid[:10].to_netcdf(tmp_path / "part9.nc")
    grid[10:].to_netcdf(tmp_path / "part10.nc", format="NETCDF3_64BIT")
    pca = streampca.StreamingPCA(2)
    scores = pca.fit_transform(tmp_path / "part*.nc", labeled=True)
    assert_labels(scores, grid, ["time", "season"])
    assert_labels(pca.transform(grid, labeled=True), grid, ["time"])
    np.testing.assert_allclose(scores, projected(pca))
    picked = pca.transform(tmp_path / "part*.nc", samples=[20, 1], labeled=True)
    assert_labels(picked, grid[[20, 1]], ["time"])


def test_times_that_have_no_dates_stay_numbers(tmp_path):
    months = ("time", np.arange(24.0), {"units": "months since 1960-01-01"})
    GRID.assign_coords(time=months).to_netcdf(tmp_path / "months.nc")
    scores = streampca.StreamingPCA(2).fit_transform(tmp_path / "months.nc", labeled=True)
    np.testing.assert_array_equal(scores["time"], np.arange(24))


@pytest.mark.parametrize("data", [MEMBERS, MEMBERS.chunk(time=4), [MEMBERS[:2], MEMBERS[2:]]])
def test_several_sample_axes_keep_their_grid(data):
    pca = streampca.fit(MEMBERS, 2, sample_axes=("time", "member"))
    scores = pca.transform(data, labeled=True)
    assert scores.dims == ("time", "member", "component")
    assert_labels(scores, MEMBERS, ["time", "member"])
    np.testing.assert_allclose(scores, projected(pca).reshape(6, 4, 2))
    np.testing.assert_allclose(pca.inverse_transform(scores), pca.inverse_transform(projected(pca)))


def test_samples_that_fill_no_grid_are_each_labelled():
    pca = streampca.fit(MEMBERS, 2, sample_axes=("time", "member"))
    picked = pca.transform(MEMBERS, samples=[7, 0], labeled=True)
    assert picked.dims == ("sample", "component")
    assert list(picked["member"].values) == ["z", "w"]
    np.testing.assert_array_equal(picked["time"], DAYS[[1, 0]])
    others = pca.transform([MEMBERS[:1], MEMBERS[1:2, ::-1]], labeled=True)
    assert "".join(others["member"].values) == "wxyzzyxw"


def test_frames_arrays_and_batches():
    frame = pd.DataFrame(X, [f"row{at}" for at in range(24)], NAMES)
    pca = streampca.fit(frame, 2)
    assert list(pca.transform(frame, labeled=True)["index"].values) == list(frame.index)
    assert list(pca.components_labeled()["column"].values) == NAMES
    for data in (X, iter([X[:5], X[5:]]), [frame[:5], X[5:]], dd.from_pandas(frame, 2, sort=False)):
        np.testing.assert_allclose(pca.transform(data, labeled=True), projected(pca))


def test_maps_are_blank_where_features_are_unused():
    pca = streampca.fit(GRID.where(GRID["area"] != 3), 2)
    maps = pca.components_labeled()
    assert maps.dims == ("component", "lat", "lon")
    assert maps["lat"].attrs == {"units": "degrees_north"}
    assert (maps.isnull() == (GRID["area"] == 3)).all()
    np.testing.assert_array_equal(maps.fillna(0).values.reshape(2, 6), pca.components_)


@pytest.mark.parametrize(
    "labels",
    [
        NAMES,
        DAYS[:6],
        DAYS[:6] - DAYS[0],
        xr.date_range("2001-02-27", periods=6, calendar="360_day", use_cftime=True),
        np.arange(6, dtype=np.float32) / 3,
    ],
    ids=["text", "dates", "durations", "model dates", "numbers"],
)
def test_a_model_file_keeps_the_coordinates(tmp_path, labels):
    data = xr.DataArray(X, {"band": labels}, ("pixel", "band"))
    streampca.fit(data, 2, sample_axes="pixel").save(tmp_path / "model.h5")
    pca = streampca.load(tmp_path / "model.h5")
    assert_labels(pca.components_labeled(), data, ["band"])
    np.testing.assert_allclose(pca.transform(data.T), projected(pca))


@pytest.mark.parametrize("data", [GRID, GRID.stack(place=("lat", "lon"))], ids=["grid", "stacked"])
def test_a_loaded_model_has_the_same_maps_and_still_checks_them(tmp_path, data):
    pca = streampca.fit(data, 2)
    pca.save(tmp_path / "model.h5")
    loaded = streampca.load(tmp_path / "model.h5")
    xr.testing.assert_identical(loaded.components_labeled(), pca.components_labeled())
    np.testing.assert_array_equal(loaded.components_labeled()["lat"], data["lat"])
    with pytest.raises(streampca.DataError, match="differ"):
        loaded.transform(data[:, ::-1])


def test_an_axis_that_is_already_called_component():
    maps = streampca.fit(GRID.rename(lon="component"), 2).components_labeled()
    assert maps.sizes == {"pc": 2, "lat": 2, "component": 3}


def cells():
    return ad.AnnData(X, var=pd.DataFrame(index=NAMES))


@pytest.mark.parametrize("form", ["array", "labelled", "file", "none"])
def test_to_anndata_fills_scanpys_slots_by_gene_name(tmp_path, form):
    pca = streampca.fit(cells(), 2, features=NAMES[1:])
    adata = cells()[:, ::-1].copy()
    options = {"labelled": {"labeled": True}, "file": {"out": tmp_path / "scores.zarr"}}
    scores = None if form == "none" else pca.transform(adata, **options.get(form, {}))
    pca.to_anndata(adata, scores)
    adata.write_h5ad(tmp_path / "done.h5ad")
    adata = ad.read_h5ad(tmp_path / "done.h5ad")
    np.testing.assert_allclose(adata.obsm["X_pca"], projected(pca))
    np.testing.assert_array_equal(adata.varm["PCs"], pca.components_.T[::-1])
    np.testing.assert_array_equal(adata.uns["pca"]["variance"], pca.explained_variance_)
    np.testing.assert_array_equal(adata.uns["pca"]["variance_ratio"], pca.explained_variance_ratio_)


def test_to_anndata_writes_nothing_if_something_does_not_fit():
    pca = streampca.fit(cells(), 2)
    for adata, message in ((cells()[:5].copy(), "subset it"), (cells()[:, 1:].copy(), "'CD4'")):
        with pytest.raises(streampca.DataError, match=message):
            pca.to_anndata(adata, projected(pca))
        assert not (adata.obsm or adata.varm or adata.uns)

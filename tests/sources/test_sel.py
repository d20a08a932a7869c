"""Choosing by label equals xarray's choice, and reads no other chunk."""

import numpy as np
import pytest
import xarray as xr
import zarr
from meaning import cells, data
from numpy.testing import assert_array_equal
from reference import assert_accurate

import streampca
from streampca.passes.identity import digest
from streampca.sources.cursor import values_of


@pytest.fixture(scope="module", params=["standard", "360_day"])
def air(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("air")
    time = xr.date_range("2000", periods=36, freq="MS", calendar=request.param)
    coords = {"time": time, "lev": [850, 500], "lat": [60.0, 30, 0, -30], "lon": range(6)}
    whole = xr.DataArray(data(36, 48).reshape(36, 2, 4, 6), coords, name="air")
    for year, part in whole.groupby("time.year"):
        part.to_netcdf(folder / f"{year}.nc", encoding={"air": {"chunksizes": (5, 1, 2, 2)}})
    return folder / "*.nc", whole


@pytest.mark.parametrize("solver", ["covariance", "incremental", "krylov", "gram"])
@pytest.mark.parametrize("time", ["2001", slice("2000-04", "2001")])
def test_equals_xarray(air, solver, time):
    glob, whole = air
    sel = {"time": time, "lev": 500, "lon": [5, 0, 1]}
    box = whole.sel(sel).sel(lat=slice(30, -30))
    sel["lat"] = slice(-30, 30)
    for given in (glob, whole, whole.chunk(time=5)):
        pca = streampca.fit(given, 2, sel=sel, solver=solver)
        assert_accurate(pca, box.values.reshape(len(box), -1))
        assert_array_equal(pca.components_labeled().lon, [5, 0, 1])
    assert_array_equal(pca.transform(glob, sel=sel, labeled=True).time, box.time)
    years = (part for _, part in whole.groupby("time.year"))
    np.testing.assert_allclose(pca.transform(years, sel=sel), pca.transform(box), atol=1e-12)
    with pytest.raises(streampca.DataError, match="lev: '500' and '850'"):
        pca.transform(glob, sel=sel | {"lev": 850})


def test_bad_choices_and_unread_chunks(air):
    for sel, message in (
        ({"time": "1990"}, "nothing at 1990"),
        ({"lat": [0, 5]}, "nothing at 5"),
        ({"lat": slice(70, 80)}, "finds nothing"),
        ({"lon": slice(4, 1)}, "cross the end"),
        ({"height": 2}, "no such coordinate"),
    ):
        with pytest.raises(streampca.OptionError, match=message):
            streampca.open(air[0], sel=sel)
    assert streampca.fit(air[0], 2, sel={"lev": 500, "lon": [0, 5]}).info_.passes == 1 / 3


def test_samples_skip_chunks(tmp_path):
    X, rows = data(100, 6), np.r_[0:10, 90:100]
    zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(10, 2))
    pca = streampca.fit(tmp_path / "x.zarr", 2, samples=rows)
    assert_accurate(pca, X[rows])
    assert pca.info_.passes == 0.2


def test_cells_by_name():
    adata, names, genes = cells(30, 8), ["7", "2", "19", "4"], ["g5", "g1", "g2"]
    assert_array_equal(values_of(streampca.open(adata, samples=names)), adata[names].X.toarray())
    assert_accurate(streampca.fit(iter([adata[:9], adata[9:]]), 2, samples=names), adata[names].X)
    with pytest.raises(streampca.DataError, match="lacks 1 of the samples.*'x'"):
        streampca.open(adata, samples=["7", "x"])
    for solver in ("covariance", "gram"):
        pca = streampca.fit(adata, 2, sel={"obs": names, "var": genes}, solver=solver)
        assert_accurate(pca, adata[names, genes].X)


def test_each_choice_has_its_own_identity(air):
    adata = cells(30, 8)
    sources = [streampca.open(air[0], sel={"lev": lev}) for lev in (500, 850, 500)]
    sources += [streampca.open(adata, sel={"var": genes}) for genes in (["g1"], ["g2"])]
    first, other, again, *sparse = (digest(source.fingerprint()) for source in sources)
    assert first == again != other and sparse[0] != sparse[1]


def test_ids_must_name_something():
    with pytest.raises(streampca.OptionError, match="ids names 'id'"):
        streampca.open(data(9, 3), ids="id")

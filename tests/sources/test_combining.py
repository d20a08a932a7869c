"""Variables and files side by side, and stacks whose files name different features."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from meaning import cells, data
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_accurate
from scipy import sparse

import streampca
from streampca.options import ReadOptions
from streampca.sources.building import Request
from streampca.sources.cursor import values_of
from streampca.sources.opening import open_source

SOLVERS = ["covariance", "incremental", "krylov", "gram"]


@pytest.fixture(scope="module")
def winds(tmp_path_factory):
    """Two years in a file each, with other encodings and chunks for each variable."""
    folder, dims = tmp_path_factory.mktemp("winds"), ("time", "lat", "lon")
    time = xr.date_range("2000", periods=24, freq="MS")
    u, v = (data(24, 12, seed).reshape(24, 3, 4) for seed in (0, 1))
    variables = {"u": (dims, u, {"units": "m/s"}), "v": (dims, v), "p": (dims[:2], data(24, 3, 2))}
    whole = xr.Dataset(variables, {"time": time, "lat": [30.0, 0, -30], "lon": range(4)})
    packed = {"dtype": "i2", "scale_factor": 1e-3, "_FillValue": -32768, "chunksizes": (5, 3, 2)}
    for year, part in whole.groupby("time.year"):
        part.to_netcdf(folder / f"w_{year}.nc", encoding={"v": packed, "u": {"dtype": "f4"}})
    return folder, xr.concat([xr.load_dataset(p) for p in sorted(folder.iterdir())], "time")


def flat(whole, *names):
    return np.hstack([whole[name].values.reshape(whole.sizes["time"], -1) for name in names])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kind", ["glob", "file", "Dataset", "Dask"])
def test_variables_on_one_grid(winds, solver, kind):
    folder, whole = winds
    whole = whole.isel(time=slice(12)) if kind == "file" else whole
    given = {"glob": folder / "w_*.nc", "file": folder / "w_2000.nc", "Dataset": whole}.get(kind)
    given = whole.chunk(time=5, lon=2) if given is None else given
    pca = streampca.fit(given, 3, dataset=["u", "v"], solver=solver)
    assert_accurate(pca, flat(whole, "u", "v"))
    maps = pca.components_labeled()
    assert maps.dims == ("component", "variable", "lat", "lon")
    assert_array_equal(maps.sel(variable="v").values.reshape(3, -1), pca.components_[:, 12:])
    scores = pca.transform(given, dataset=["u", "v"], labeled=True)
    assert_array_equal(scores["time"], whole["time"])
    assert_allclose(scores, (flat(whole, "u", "v") - pca.mean_) @ pca.components_.T, atol=1e-5)


def test_a_query_is_checked_variable_by_variable(winds, tmp_path):
    folder, whole = winds
    streampca.fit(folder / "w_*.nc", 2, dataset=["u", "v"]).save(tmp_path / "model.h5")
    pca = streampca.load(tmp_path / "model.h5")
    with pytest.raises(streampca.DataError, match="'u' and 'v'"):
        pca.transform(whole, dataset=["v", "u"])
    with pytest.raises(streampca.DataError, match="units of u"):
        pca.transform(whole.assign(u=whole.u.assign_attrs(units="knots")), dataset=["u", "v"])
    expected = pca.transform(whole, dataset=["u", "v"])
    turned = whole.transpose("lon", "time", "lat")
    assert_allclose(pca.transform(turned, dataset=["u", "v"]), expected, atol=1e-12)
    years = (year for _, year in whole.groupby("time.year"))
    assert_allclose(pca.transform(years, dataset=["u", "v"]), expected, atol=1e-12)


def test_different_grids_give_a_map_each(winds, tmp_path):
    folder, whole = winds
    streampca.fit(folder / "w_*.nc", 2, dataset=["u", "p"]).save(tmp_path / "model.h5")
    pca = streampca.load(tmp_path / "model.h5")
    assert_accurate(pca, flat(whole, "u", "p"))
    u = pca.components_labeled().sel(variable="u").unstack().sel(lat=whole.lat)
    assert_array_equal(u.values.reshape(2, -1), pca.components_[:, :12])
    assert pca.transform(whole, dataset=["u", "p"]).shape == (24, 2)


def test_stacks_that_are_cut_differently(winds, tmp_path):
    _, whole = winds
    for name, cut in (("u", 7), ("v", 15)):
        whole[name][:cut].to_netcdf(tmp_path / f"{name}_1.nc")
        whole[name][cut:].to_netcdf(tmp_path / f"{name}_2.nc")
    globs = [tmp_path / "u_*.nc", tmp_path / "v_*.nc"]
    pca = streampca.fit(globs, 3, stack="features", samples=slice(2, None, 2))
    assert_accurate(pca, flat(whole, "u", "v")[2::2])
    assert_array_equal(pca.transform(globs, stack="features", labeled=True).time, whole.time)


def test_samples_must_agree(winds):
    u, v = winds[1].u, winds[1].v
    for other, message in ((v[::-1], "at position 0 of 'time'"), (v[1:], r"\(24,\) and \(23,\)")):
        with pytest.raises(streampca.DataError, match=f"side by side.*{message}"):
            streampca.open([u, other], stack="features")


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("kinds", ["csr csc csr", "csr dense csc"])
def test_a_file_for_each_chromosome(tmp_path, solver, kinds):
    whole = cells(40, 60)
    whole.var["good"] = np.arange(60) % 3 > 0
    for at, kind in enumerate(kinds.split()):
        part = whole[:, 20 * at : 20 * at + 20].copy()
        part.X = part.X.toarray().astype("i2") if kind == "dense" else part.X.asformat(kind)
        part.write_h5ad(tmp_path / f"chr{9 + at}.h5ad")
    options = {"stack": "features", "features": "good", "samples": slice(3, None)}
    pca = streampca.fit(tmp_path / "chr*.h5ad", 3, solver=solver, **options)
    assert_accurate(pca, whole[3:, whole.var["good"]].X)
    assert_array_equal(pca.feature_names_in_, whole.var_names)


def test_stores_of_features_are_read_once_when_transposed(tmp_path):
    X = data(20, 900)
    for at in range(3):
        rows = X[:, 300 * at : 300 * at + 300].T
        zarr.create_array(tmp_path / f"{at}.zarr", data=rows, chunks=(50, 20))
    options = {"stack": "features", "sample_axes": 1}
    turned = open_source(tmp_path / "*.zarr", Request(ReadOptions(**options))).transposed()
    assert len(turned.parts) == 3 and turned.band_rows == 50
    assert_array_equal(values_of(turned), X.T)
    pca = streampca.fit(tmp_path / "*.zarr", 3, solver="gram", **options)
    assert_accurate(pca, X)
    assert pca.info_.passes == 2


@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize("kinds", ["sparse sparse", "dense dense", "sparse dense"])
def test_joins_equal_anndata_concat(tmp_path, join, kinds):
    whole, rng, parts = cells(60, 30), np.random.default_rng(1), []
    for at, kind in enumerate(kinds.split()):
        part = whole[30 * at : 30 * at + 30, rng.permutation(30)[:24]].copy()
        part.X = part.X.toarray().astype("i4") if kind == "dense" else part.X
        part.write_h5ad(tmp_path / f"{at}.h5ad")
        parts.append(part)
    expected = anndata.concat(parts, join=join)
    values = expected.X.toarray() if sparse.issparse(expected.X) else expected.X
    source = streampca.open(tmp_path / "*.h5ad", join=join)
    assert_array_equal(source.feature_names, expected.var_names)
    assert_array_equal(values_of(source), values)
    for solver in SOLVERS:
        pca = streampca.fit(source, 3, solver=solver, missing="drop_features")
        assert_accurate(pca, values[:, np.isfinite(values).all(axis=0)])


def test_joined_frames_and_what_cannot_be_joined():
    a, b = (pd.DataFrame(data(9, 3, len(c)), columns=list(c[:3])) for c in ("abc", "dcb "))
    expected = pd.concat([a, b])
    assert_array_equal(values_of(streampca.open([a, b], join="outer")), expected)
    assert_array_equal(values_of(streampca.open([a, b], join="inner")), expected[["b", "c"]])
    for given, join, message in (
        ([a, b], "exact", 'join="inner"'),
        ([a, b.add_prefix("x")], "inner", "no feature in common"),
        ([a, b.set_axis(list("bbc"), axis=1)], "outer", "several features named 'b'"),
        ([data(9, 3), data(9, 4)], "outer", "by their names"),
        (iter([a, b]), "outer", "not an iterator"),
    ):
        with pytest.raises(streampca.StreamPCAError, match=message):
            streampca.open(given, join=join)

"""Files as each field's own library writes them."""

import pickle

import anndata as ad
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from reference import assert_accurate, planted
from scipy import sparse

import streampca

pytestmark = pytest.mark.filterwarnings("ignore")  # the writers' own

X = planted(24, 6)
COUNTS = np.random.default_rng(0).poisson(0.8, (24, 6)).astype(np.float32)
GENES = ["CD4", "CD8A", "MS4A1", "NKG7", "LYZ", "TNF-α"]
CELLS = [f"cell{at}" for at in range(24)]
KEEP = np.arange(24) % 3 > 0
VARIABLE = np.array([True, False, True, True, False, True])


def check(data, expected, names=None, **options):
    """The means pin down the order of the features, which the variances do not."""
    pca = streampca.fit(data, 3, **options)
    assert_accurate(pca, expected)
    np.testing.assert_allclose(pca.mean_[pca.feature_mask_], expected.mean(0, float), rtol=1e-6)
    assert pca.n_samples_seen_ == len(expected)
    assert names is None or list(pca.feature_names_in_) == names
    return pca


# AnnData


def annotated():
    unsure = pd.arrays.BooleanArray(np.ones(24, bool), mask=~KEEP)  # True under the gaps
    obs = pd.DataFrame({"keep": KEEP, "unsure": unsure, "kind": pd.Categorical(["a", "b"] * 12)})
    obs.index = pd.Index(CELLS, dtype="string", name="barcode")
    var = pd.DataFrame({"variable": VARIABLE}, pd.Index(GENES, dtype="string"))
    adata = ad.AnnData(sparse.csr_matrix(COUNTS), obs, var)
    adata.layers.update(dense=X, by_gene=sparse.csc_matrix(2 * COUNTS))
    adata.obsm["wide"] = planted(24, 9)
    adata.obsm["protein"] = pd.DataFrame(X[:, :4], adata.obs_names, list("dcba"))
    adata.raw = ad.AnnData(sparse.csr_matrix(X[:, :5]), var=pd.DataFrame(index=list("vwxyz")))
    return adata


@pytest.fixture(scope="module", params=["h5ad", "zarr 2", "zarr 3", "backed", "memory", "handle"])
def cells(request, tmp_path_factory):
    path, kind = tmp_path_factory.mktemp("cells") / "cells", request.param
    with ad.settings.override(allow_write_nullable_strings=True):
        if kind.startswith("zarr"):
            group = zarr.open_group(path, mode="w", zarr_format=int(kind[-1]))
            ad.io.write_elem(group, "/", annotated())
        else:
            annotated().write_h5ad(path, compression="gzip")
    if kind == "backed":
        backed = ad.read_h5ad(path, backed="r")
        yield backed
        backed.file.close()
    elif kind == "handle":
        with h5py.File(path) as file:
            yield file
    else:
        yield annotated() if kind == "memory" else path


def test_anndata_slots(cells):
    check(cells, COUNTS, GENES)
    check(cells, X, GENES, dataset="layers/dense")
    check(cells, 2 * COUNTS, GENES, dataset="layers/by_gene")
    for raw in ("raw", "raw/X"):
        check(cells, X[:, :5], list("vwxyz"), dataset=raw)
    check(cells, X[:, :4], list("dcba"), dataset="obsm/protein")
    assert not hasattr(check(cells, planted(24, 9), dataset="obsm/wide"), "feature_names_in_")


def test_anndata_boolean_columns(cells):
    pca = check(cells, COUNTS[KEEP][:, VARIABLE], samples="keep", features="variable")
    scores = pca.transform(cells, samples="unsure", labeled=True)
    assert list(scores["obs"].values) == list(np.array(CELLS)[KEEP])
    with pytest.raises(streampca.OptionError, match="'kind' is not a boolean.*keep, unsure"):
        streampca.fit(cells, samples="kind")


def test_anndata_lists_its_matrices_for_a_wrong_name(cells):
    with pytest.raises(streampca.StreamPCAError, match=r"'layers/dense' \(24, 6\)"):
        streampca.fit(cells, dataset="layers/counts")


def test_anndata_without_x(tmp_path):
    adata = ad.AnnData(obs=pd.DataFrame(index=CELLS), var=pd.DataFrame(index=GENES))
    adata.layers["counts"] = COUNTS
    adata.write_h5ad(tmp_path / "one.h5ad")
    for data in (adata, tmp_path / "one.h5ad"):
        check(data, COUNTS, GENES)
    adata.layers["scaled"] = X
    adata.write_h5ad(tmp_path / "two.h5ad")
    for data in (adata, tmp_path / "two.h5ad"):
        with pytest.raises(streampca.DataError, match="layers/counts.*layers/scaled"):
            streampca.fit(data)


def test_anndata_inside_a_group(tmp_path):
    path = tmp_path / "both.h5mu"
    with h5py.File(path, "w") as file:
        for key, values in (("rna", sparse.csr_matrix(COUNTS)), ("protein", X)):
            adata = ad.AnnData(values, var=pd.DataFrame(index=GENES))
            ad.io.write_elem(file.require_group("mod"), key, adata)
        ad.io.write_elem(file, "obs", adata.obs)
        ad.io.write_elem(file, "var", adata.var)
        file["obsm/X_umap"] = X[:, :2]
    check(path, COUNTS, GENES, dataset="mod/rna")
    check(path, X, GENES, dataset="mod/protein/X")
    with pytest.raises(streampca.DataError, match="mod/protein/X.*mod/rna/X"):
        streampca.fit(path)


def write_sparse(group, matrix, keys=("data", "indices", "indptr")):
    for key, values in zip(keys, (matrix.data, matrix.indices, matrix.indptr), strict=True):
        group[key] = values
    return group


def encoded(texts):
    return np.array([text.encode() for text in texts])


def test_old_anndata(tmp_path):
    path = tmp_path / "old.h5ad"
    with h5py.File(path, "w") as file:
        for key, matrix in (("X", sparse.csr_matrix(COUNTS)), ("raw.X", sparse.csc_matrix(X))):
            group = write_sparse(file.create_group(key), matrix)
            group.attrs.update(h5sparse_format=matrix.format, h5sparse_shape=matrix.shape)
        file["obs"] = np.rec.fromarrays([encoded(CELLS), KEEP], names="index,keep")
        file["var"] = np.rec.fromarrays([encoded(GENES), VARIABLE], names="index,variable")
        file["raw.var"] = np.rec.fromarrays([encoded("uvwxyz")], names="index")
        file["obsm"] = np.array([(row,) for row in X], [("X_pca", "f8", 6)])
    check(path, COUNTS[KEEP][:, VARIABLE], GENES, samples="keep", features="variable")
    check(path, X, list("uvwxyz"), dataset="raw.X")
    check(path, X, dataset="obsm/X_pca")


@pytest.mark.parametrize(("key", "names"), [("matrix", "features/name"), ("hg19", "gene_names")])
def test_10x(tmp_path, key, names):
    with h5py.File(tmp_path / "counts.h5", "w") as file:
        group = write_sparse(file.create_group(key), sparse.csc_matrix(COUNTS.T.astype(np.int32)))
        group.update({"shape": [6, 24], "barcodes": encoded(CELLS), names: encoded(GENES)})
    check(tmp_path / "counts.h5", COUNTS, GENES)
    with h5py.File(tmp_path / "counts.h5", "a") as file:
        file.copy(key, "mm10")
    with pytest.raises(streampca.DataError, match=f"{key}.*mm10"):
        streampca.fit(tmp_path / "counts.h5")
    check(tmp_path / "counts.h5", COUNTS, GENES, dataset="mm10")


def test_loom(tmp_path):
    with h5py.File(tmp_path / "cells.loom", "w") as file:
        file.create_dataset("matrix", data=COUNTS.T, chunks=(4, 4), compression="gzip")
        file.update({"layers/spliced": X.T, "row_attrs/Gene": GENES, "col_attrs/CellID": CELLS})
    check(tmp_path / "cells.loom", COUNTS, GENES)
    check(tmp_path / "cells.loom", X, GENES, dataset="layers/spliced")


# CF

CF_WRITERS = {
    "netcdf 3": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT"),
    "netcdf 4": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "zarr 2": lambda data, path: data.to_zarr(path, zarr_format=2),
    "zarr 3": lambda data, path: data.to_zarr(path, zarr_format=3),
}


@pytest.fixture(params=CF_WRITERS)
def write_cf(request, tmp_path):
    def write(data, name="field"):
        """The path, and the field as xarray decodes it."""
        CF_WRITERS[request.param](data, tmp_path / name)
        engine = "zarr" if request.param.startswith("zarr") else "netcdf4"
        values = xr.load_dataset(tmp_path / name, engine=engine)["sst"].transpose("time", ...)
        values = values.values.reshape(len(values), -1)
        return tmp_path / name, values[:, ~np.isnan(values).all(axis=0)]

    return write


def ocean(year=2000, shift=0, **encoding):
    values = (planted(12, 12, seed=year) + shift).reshape(12, 3, 4)
    values[:, 0, 1] = np.nan
    lat = np.array([-30.1, 0.0, 30.1])
    data = xr.Dataset(
        {
            "sst": (("time", "lat", "lon"), values),
            "edges": (("lat", "side"), np.c_[lat - 15, lat + 15]),
            "lon_bnds": (("lon", "side"), np.zeros((4, 2))),
        },
        {
            "time": pd.date_range(str(year), periods=12, freq="MS"),
            "lat": ("lat", lat, {"bounds": "edges"}),
            "lon": np.arange(4) * 90.0,
            "area": (("lat", "lon"), np.ones((3, 4))),
        },
    )
    data["sst"].encoding = encoding
    return data


@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"dtype": "f4", "_FillValue": 1e20},
        {"dtype": "f4", "missing_value": -999.9, "_FillValue": None},
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -32768},
        {"dtype": "i2", "scale_factor": 1e-3, "add_offset": -30.0, "_FillValue": -1}
        | {"_Unsigned": "true"},
    ],
    ids=["nan", "fill", "missing_value", "packed", "unsigned"],
)
def test_cf_decoding(write_cf, encoding):
    path, expected = write_cf(ocean(**encoding))
    pca = check(path, expected)
    assert pca.feature_shape_ == (3, 4)
    assert list(np.flatnonzero(~pca.feature_mask_)) == [1]


def test_time_need_not_be_first_or_be_called_time(write_cf):
    path, expected = write_cf(ocean().transpose("lat", "time", "lon", ...))
    check(path, expected)
    assert streampca.open(path, sample_axes=("lon", "lat")).sample_shape == (4, 3)
    ocean().transpose(..., "time").rename(time="date").to_netcdf(path.with_name("dated.nc"))
    check(path.with_name("dated.nc"), expected)


def test_each_file_of_a_stack_has_its_own_packing(write_cf, tmp_path):
    years = [
        write_cf(ocean(y, s, dtype="i2", scale_factor=f, add_offset=s, _FillValue=m), f"sst{y}")[1]
        for y, s, f, m in [(2000, 0.0, 0.01, -32768), (2001, 20.0, 0.002, 32767)]
    ]
    check(tmp_path / "sst*", np.concatenate(years))


def test_a_flipped_latitude_is_refused(write_cf):
    path, _ = write_cf(ocean())
    flipped, _ = write_cf(ocean(2001).isel(lat=slice(None, None, -1)), "flipped")
    for call in (lambda: streampca.fit([path, flipped]), lambda: check_transform(path, flipped)):
        with pytest.raises(streampca.DataError, match=r"flipped.*-30\.1.*30\.1.*'lat'"):
            call()


def check_transform(fitted, other):
    pca = streampca.fit(fitted, 2)
    np.testing.assert_allclose(pca.transform(other), pca.transform(fitted), atol=1e-12)


def test_one_grid_in_two_precisions_or_axis_orders_is_the_same_grid(write_cf):
    path, _ = write_cf(ocean())
    single = ocean().assign_coords(lat=ocean()["lat"].astype("f4"))
    check_transform(path, write_cf(single, "single")[0])
    check_transform(path, single.assign_coords(lat=single["lat"].astype("f8")))
    check_transform(path, write_cf(ocean().transpose("lon", "time", "lat", ...), "turned")[0])


def test_a_file_for_each_time_step(tmp_path):
    field = ocean()["sst"].fillna(0)[:4]
    for (kind, write), step in zip(CF_WRITERS.items(), field, strict=True):
        write(step.to_dataset(), tmp_path / kind)
    with pytest.raises(streampca.DataError, match=r"single time.*sample_axes=\(\)"):
        streampca.fit(tmp_path / "*")
    pca = check(tmp_path / "*", field.values.reshape(4, 12), sample_axes=())
    np.testing.assert_array_equal(pca.transform(tmp_path / "*", labeled=True)["time"], field.time)
    assert streampca.open(tmp_path / "netcdf 4").shape == (3, 4)


def test_text_coordinates_name_the_features(write_cf):
    data = xr.Dataset({"sst": (("station", "time"), X.T)}, {"station": GENES})
    check(write_cf(data)[0], X, GENES)


def test_several_variables_are_listed(write_cf):
    path, expected = write_cf(ocean().assign(ice=lambda data: 2 * data["sst"]))
    with pytest.raises(streampca.DataError, match=r"'ice' \(12, 3, 4\)") as caught:
        streampca.fit(path)
    assert "edges" not in str(caught.value)
    check(path, 2 * expected, dataset="ice")


def test_netcdf_groups_and_the_default_fill(tmp_path):
    path = tmp_path / "groups.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 7)
        file.createVariable("x", "f8", "x")[:] = np.arange(7) / 2
        for name, values in (("a", X), ("b", COUNTS)):
            variable = file.createGroup(name).createVariable("v", "f8", ("x", "time"), zlib=True)
            variable[:6, :24] = values.T
    pca = check(path, X, dataset="a/v")
    np.testing.assert_array_equal(pca.components_labeled()["x"], np.arange(7) / 2)
    check(path, COUNTS, dataset="/b")
    with xr.open_dataset(path, group="a") as data:
        check(data, X)
    with netCDF4.Dataset(path) as file:
        check(file["a/v"], X)


# pandas

STORE_OPTIONS = {
    "fixed": {},
    "fixed blosc": {"complib": "blosc:lz4", "complevel": 5},
    "table": {"format": "table"},
    "table zlib": {"format": "table", "complib": "zlib", "complevel": 5},
    "table bzip2": {"format": "table", "complib": "bzip2", "complevel": 5},
    "data columns": {"format": "table", "data_columns": ["LYZ", "CD4"]},
    "all data columns": {"format": "table", "data_columns": True},
}


def mixed_frame():
    frame = pd.DataFrame(X, pd.date_range("2020", periods=24), GENES)
    return frame.astype({"CD8A": "i4", "NKG7": "f4"}).assign(LYZ=KEEP)


@pytest.mark.parametrize("options", STORE_OPTIONS.values(), ids=STORE_OPTIONS)
def test_hdf_store_keeps_the_order_of_mixed_columns(tmp_path, options):
    frame = mixed_frame()
    frame.to_hdf(tmp_path / "store.h5", key="runs/first", **options)
    pca = check(tmp_path / "store.h5", frame.to_numpy(float), GENES)
    scores = pca.transform(tmp_path / "store.h5", labeled=True)
    np.testing.assert_array_equal(scores["index"], frame.index)


@pytest.mark.parametrize("form", ["fixed", "table"])
@pytest.mark.parametrize("labels", ["row levels", "column levels", "numbers", "text rows"])
def test_hdf_store_labels(tmp_path, form, labels):
    frame = mixed_frame()
    if labels == "row levels":
        frame.index = pd.MultiIndex.from_product([["a", "b"], range(12)], names=["run", None])
    elif labels == "column levels":
        frame.columns = pd.MultiIndex.from_product([["nose", "tail"], ["x", "y", "z"]])
    elif labels == "numbers":
        frame.columns = [5, 3, 4, 0, 1, 2]
    else:
        frame.index = CELLS
    frame.to_hdf(tmp_path / "store.h5", key="frame", format=form)
    check(tmp_path / "store.h5", frame.to_numpy(float))


@pytest.mark.parametrize("form", ["fixed", "table"])
def test_hdf_store_with_several_frames_or_other_columns(tmp_path, form):
    path = tmp_path / "store.h5"
    pd.DataFrame(X).to_hdf(path, key="plain", format=form)
    mixed_frame().assign(note="text").to_hdf(path, key="noted", format=form)
    mixed_frame().reset_index(names="day").to_hdf(path, key="dated", format=form)
    check(path, X, dataset="plain")
    with pytest.raises(streampca.DataError, match="dataset=.*'noted'.*'plain'"):
        streampca.fit(path)
    for key, column in (("noted", "note"), ("dated", "day")):
        with pytest.raises(streampca.DataError, match=f"columns {column} hold.*select_dtypes"):
            streampca.fit(path, dataset=key)


@pytest.mark.parametrize("shape", [(0, 6), (24, 0)])
def test_an_empty_hdf_store(tmp_path, shape):
    pd.DataFrame(np.ones(shape)).to_hdf(tmp_path / "store.h5", key="frame")
    with pytest.raises(streampca.DataError, match="empty DataFrame|no columns"):
        streampca.fit(tmp_path / "store.h5")


def test_pickled_labels_are_never_loaded(tmp_path):
    class Label:
        def __reduce__(self):
            return open, (str(tmp_path / "loaded"), "w")

    pd.DataFrame(X, columns=GENES).to_hdf(tmp_path / "store.h5", key="frame", format="table")
    with h5py.File(tmp_path / "store.h5", "a") as file:
        file["frame/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps([Label()], 0))
    check(tmp_path / "store.h5", X)
    assert not (tmp_path / "loaded").exists()


# MATLAB and instruments


def test_matlab(tmp_path):
    path = tmp_path / "workspace.mat"

    def put(file, key, values, kind="double"):
        file[key] = np.transpose(values)
        file[key].attrs["MATLAB_class"] = np.bytes_(kind)

    with h5py.File(path, "w", userblock_size=512) as file:
        put(file, "run/X", X)
        file["run"].attrs["MATLAB_class"] = np.bytes_("struct")
        put(file, "rate", [[50.0]])
        put(file, "times", np.ones((24, 1)))
        put(file, "notes", np.ones((30, 30), np.uint16), "char")
    check(path, X)
    with h5py.File(path, "a") as file:
        put(file, "movie", X.reshape(24, 2, 3).transpose(1, 2, 0))
        matrix = sparse.csc_matrix(COUNTS)
        matrix.indices, matrix.indptr = matrix.indices.astype("u8"), matrix.indptr.astype("u8")
        group = write_sparse(file.create_group("S"), matrix, ("data", "ir", "jc"))
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(24))
    check(path, X, dataset="run.X")
    check(path, X, dataset="movie", sample_axes=2)
    check(path, COUNTS, dataset="S")
    with pytest.raises(streampca.DataError, match=r"'S' \(24, 6\).*'movie' \(2, 3, 24\)"):
        streampca.fit(path)
    with pytest.raises(streampca.DataError, match="notes is a MATLAB char"):
        streampca.fit(path, dataset="notes")


@pytest.mark.parametrize("style", ["on the group", "on the dataset"])
def test_nexus(tmp_path, style):
    path = tmp_path / "scan.nxs"
    with h5py.File(path, "w") as file:
        file["entry/instrument/flat_field"] = np.ones((50, 50))
        file["entry"].attrs["NX_class"] = "NXentry"
        group = file.create_group("entry/data")
        group.update(counts=X.reshape(4, 6, 6), errors=np.ones((4, 6, 6)), energy=np.arange(6) * 2)
        group.attrs["NX_class"] = np.bytes_("NXdata")
        group["counts"].attrs["interpretation"] = "spectrum"
        if style == "on the group":
            group.attrs.update(signal="counts", axes=[".", ".", "energy"])
        else:
            group["counts"].attrs.update(signal=1, axes="y:x:energy")
    for dataset in (None, "entry", "entry/data", "entry/data/counts"):
        pca = check(path, X, dataset=dataset)
        np.testing.assert_array_equal(pca.components_labeled()["energy"], np.arange(6) * 2)
    with h5py.File(path, "a") as file:
        file.copy("entry", "again")
        file["again/data/counts"][...] *= 2
    with pytest.raises(streampca.DataError, match="again/data/counts.*entry/data/counts"):
        streampca.fit(path)
    with h5py.File(path, "a") as file:
        file.attrs["default"] = "again"
    check(path, 2 * X)


def test_hyperspy(tmp_path):
    path = tmp_path / "spectra.hspy"
    with h5py.File(path, "w") as file:
        signal = file.create_group("Experiments/__unnamed__")
        signal["data"] = X.reshape(4, 6, 6)
        signal["learning_results/loadings"] = np.ones((24, 24))
        for number, name in enumerate(["_None_", "x", "Energy loss"]):
            axis = signal.create_group(f"axis-{number}")
            axis.attrs.update(name=name, navigate=number < 2, offset=100.0, scale=0.5, units="eV")
    pca = check(path, X)
    assert pca.transform(path, labeled=True).sizes == {"dim_0": 4, "x": 6, "component": 3}
    np.testing.assert_array_equal(pca.components_labeled()["Energy loss"], 100 + np.arange(6) / 2)


def test_ann_benchmarks(tmp_path):
    with h5py.File(tmp_path / "glove.hdf5", "w") as file:
        file.update(train=X, test=COUNTS, neighbors=np.ones((24, 9)), distances=np.ones((24, 9)))
    check(tmp_path / "glove.hdf5", X)
    check(tmp_path / "glove.hdf5", COUNTS, dataset="test")


def test_a_plain_file_needs_dataset_only_where_several_could_be_meant(tmp_path):
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file.update({"run/x": X, "run/labels": np.arange(24), "version": 2})
    check(tmp_path / "plain.h5", X)
    with h5py.File(tmp_path / "plain.h5", "a") as file:
        file["other"] = COUNTS
    with pytest.raises(streampca.DataError, match=r"'other' \(24, 6\), 'run/x' \(24, 6\)"):
        streampca.fit(tmp_path / "plain.h5")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_path_inside_a_zarr_store_keeps_the_labels(tmp_path, zarr_format):
    values = np.random.default_rng(0).random((12, 3, 4))
    field = xr.DataArray(values, {"lat": [-10.0, 0.0, 10.0]}, ("time", "lat", "lon"), "sst")
    for name, array in (("a.zarr", field), ("flipped.zarr", field[:, ::-1])):
        array.to_dataset().to_zarr(tmp_path / name, zarr_format=zarr_format, consolidated=False)
    pca = streampca.fit(tmp_path / "a.zarr" / "sst", 2)
    with pytest.raises(streampca.DataError, match="lat"):
        pca.transform(tmp_path / "flipped.zarr" / "sst")

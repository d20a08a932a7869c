"""Files that other software wrote. They are not part of the project, so these skip without them."""

import pytest
from reference import SAMPLES

import streampca

pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not here")


@pytest.mark.parametrize(
    ("name", "options", "shape", "largest"),
    [
        ("pbmc68k_old.h5ad", {}, (700, 765), 167.9449),
        ("pbmc68k_old.h5ad", {"dataset": "X"}, (700, 765), 167.9449),
        ("pbmc68k_old.h5ad", {"dataset": "raw.X"}, (700, 765), 208.64561),
        ("pbmc68k_v3_sharded.zarr.zip", {}, (700, 765), 167.9449),
        ("csr_csc_dense.h5ad", {}, (50, 100), 8.3495789),
        ("csr_csc_dense.h5ad", {"dataset": "layers/csc_counts"}, (50, 100), 23.304692),
        ("tenx_v3.h5", {}, (1107, 507), 206.57671),
        ("seaice_landmask.nc", {"dataset": "siconc"}, (12, 104760), 11351.199),
        ("sst_netcdf3.nc", {}, (24, 30600), 1140.078),
        (
            "goes_packed_unsigned.nc",
            {"dataset": "HT", "missing": "drop_features"},
            (300, 500),
            75630.674,
        ),
        ("matlab_square.mat", {"dataset": "var1"}, (128, 128), 6.8722484),
        ("matlab_sparse.mat", {"dataset": "sparse_random"}, (3, 3), 8.0935355),
        ("pandas_table_pose.h5", {}, (2330, 12), 14855.662),
        ("z5py_v2_zlib.zarr", {"sample_axes": (0, 1)}, (262144, 3), 66109.16),
        ("v3_sharded_transposed.zarr", {"sample_axes": 0}, (16, 256), 75526.508),
        ("jzarr_v2_bigendian.zarr", {"unwritten": "fill"}, (1000, 1000), 34730.831),
        ("embeddings.parquet", {}, (100, 50), 4.7817745),
        ("decathlon.csv", {}, (41, 12), 2165.8706),
        ("penguins.csv", {"missing": "drop_samples"}, (342, 5), 14810.901),
    ],
)
def test_largest_singular_value(name, options, shape, largest):
    pca = streampca.fit(SAMPLES / name, **options)
    assert (pca.n_samples_seen_, pca.n_features_in_) == shape
    assert pca.singular_values_[0] == pytest.approx(largest, rel=2e-7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("goes_packed_unsigned.nc", {"dataset": "HT"}, "missing="),
        ("matlab_square.mat", {}, "var1.*var2"),
        ("jzarr_v2_bigendian.zarr", {}, "unwritten="),
    ],
)
def test_ambiguous_files_name_the_option(name, options, message):
    with pytest.raises(streampca.DataError, match=message):
        streampca.fit(SAMPLES / name, **options)


@pytest.mark.filterwarnings("ignore")  # anndata's, about the old layout
def test_old_anndata_has_the_names_of_its_categories():
    import anndata

    obs = anndata.read_h5ad(SAMPLES / "pbmc68k_old.h5ad").obs
    labels = streampca.open(SAMPLES / "pbmc68k_old.h5ad").row_labels()
    for name in obs:
        assert labels.column(name).load().tolist() == obs[name].tolist()

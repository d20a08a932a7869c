"""`reconstruct`: the input's shape, order, labels and class."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from distributed import Client
from reference import planted
from surroundings import load, store

import streampca
from streampca.outputs import arrays, flat
from streampca.passes import budgets

X = planted(35, 12)
NAMES = list("abcdefghijkl")
CUBE = xr.DataArray(
    X.reshape(5, 7, 3, 4),
    {"y": np.arange(5.0), "x": list("tuvwxyz"), "energy": ("energy", [1, 2, 4], {"units": "keV"})},
    ("y", "x", "energy", "angle"),
    "counts",
    {"units": "1/s"},
)
ORDERS = [(0, 1, 2, 3), (2, 3, 0, 1), (3, 0, 2, 1), (1, 3, 2, 0)]


def low_rank(values, count=3, multiplier=1.0):
    mean = values.mean(axis=0)
    left, sizes, right = np.linalg.svd((values - mean) * multiplier, full_matrices=False)
    return (left * sizes)[:, :count] @ right[:count] / multiplier + mean


CLEAN = CUBE.copy(data=low_rank(X).reshape(CUBE.shape))


def read(path):
    return xr.load_dataarray(path).values if path.suffix == ".nc" else load(path)


@pytest.fixture
def many_pieces(monkeypatch):
    """Blocks, chunks and tiles that line up neither with each other nor with the axes."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 300)
    monkeypatch.setattr(flat, "CHUNK_BYTES", 100)
    monkeypatch.setattr(budgets, "BLOCK_BYTES", 64)
    monkeypatch.setattr(budgets, "PARALLEL_WORK", 0)


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize("suffix", [".zarr", ".h5", ".npy", ".nc"])
def test_files_have_the_inputs_axes(tmp_path, many_pieces, order, suffix):
    data, axes = CUBE.values.transpose(order), (order.index(0), order.index(1))
    path = store(tmp_path / "in.zarr", data, 2)
    pca, expected = streampca.fit(path, 3, sample_axes=axes), CLEAN.values.transpose(order)
    out = pca.reconstruct(path, sample_axes=axes, out=tmp_path / f"out{suffix}", n_jobs=3)
    np.testing.assert_allclose(read(out), expected, atol=1e-9)
    np.testing.assert_allclose(pca.reconstruct(data), expected, atol=1e-9)
    np.testing.assert_allclose(pca.transform(out), pca.transform(data), atol=1e-9)


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_labelled_axes_in_another_order_than_the_models(tmp_path, order):
    pca = streampca.fit(CUBE, 3, sample_axes=("y", "x"))
    dims = tuple(CUBE.dims[axis] for axis in order)
    data, expected = CUBE.transpose(*dims), CLEAN.transpose(*dims)
    for given in (data, data.chunk(y=2), data.to_dataset()):
        found = pca.reconstruct(given)
        xr.testing.assert_allclose(found, expected)
        assert (found.name, found.units, bool(found.chunks)) == (
            "counts",
            "1/s",
            bool(given.chunks),
        )
    for name in ("out.nc", "out.h5"):
        out = pca.reconstruct(data, out=tmp_path / name)
        xr.testing.assert_allclose(xr.load_dataarray(out, engine="netcdf4"), expected)
        xr.testing.assert_allclose(pca.reconstruct(out, labeled=True), expected)
    with h5py.File(out) as file:
        assert file["counts"].dims[dims.index("energy")][0].attrs["units"] == b"keV"
    stored = zarr.open_array(pca.reconstruct(data, out=tmp_path / "out.zarr"))
    assert (stored.metadata.dimension_names, stored.attrs["units"]) == (dims, "1/s")
    np.testing.assert_allclose(stored[...], expected, atol=1e-9)
    np.testing.assert_allclose(pca.transform(tmp_path / "out.zarr"), pca.transform(data), atol=1e-9)


@pytest.mark.parametrize("suffix", [".zarr", ".npy", ".nc"])
def test_stacks_streams_chosen_samples_and_one_field(tmp_path, suffix):
    fields, clean = (each.stack(t=("y", "x")).reset_index("t") for each in (CUBE, CLEAN))
    pca, pieces = streampca.fit(fields, 3, sample_axes="t"), [fields[..., :9], fields[..., 9:]]
    cases = [
        (lambda: pieces, {}, clean),
        (lambda: iter(pieces), {}, clean),
        (lambda: fields, {"samples": [8, 1]}, clean[..., [8, 1]]),
        (lambda: fields, {"samples": []}, clean[..., :0]),
        (lambda: fields[..., 4], {}, clean[..., 4]),
        (lambda: CUBE.transpose("energy", "y", "angle", "x"), {"samples": [8, 1]}, None),
    ]
    for make, options, expected in cases:
        if expected is None:
            expected = clean[..., [8, 1]].rename(t="sample").transpose("energy", "sample", "angle")
        xr.testing.assert_allclose(pca.reconstruct(make(), labeled=True, **options), expected)
        out = pca.reconstruct(make(), out=tmp_path / f"out{suffix}", overwrite=True, **options)
        np.testing.assert_allclose(read(out), expected, atol=1e-9, strict=True)


def test_a_data_array_keeps_its_coordinates_and_the_attributes_that_hold():
    data = abs(CUBE).assign_coords(level=5, dose=CUBE.sum(["x", "angle"]))
    data.attrs |= {"valid_min": 0.0, "comment": "scan 7"}
    found = streampca.fit(data, 3, sample_axes=("y", "x")).reconstruct(data)
    xr.testing.assert_identical(found.coords.to_dataset(), data.coords.to_dataset())
    assert found.comment == "scan 7" and "valid_min" not in found.attrs
    logs = streampca.fit(data, None, sample_axes=("y", "x"), preprocess="log1p").reconstruct(data)
    xr.testing.assert_allclose(logs, np.log1p(data))
    assert "units" not in logs.attrs


def test_dask_stays_lazy_even_with_an_unknown_length():
    images = X.reshape(35, 3, 4)
    pca, calls = streampca.fit(images, 3, sample_axes=0), []
    lazy = da.from_array(images, (8, 2, 4)).map_blocks(lambda x: calls.append(1) or x, meta=images)
    keep = X[:, 0] > X[:, 0].mean()
    results = [pca.reconstruct(lazy), pca.reconstruct(lazy[da.from_array(keep, 8)])]
    assert not calls
    for found, rows in zip(results, [slice(None), keep], strict=True):
        np.testing.assert_allclose(found.compute(), low_rank(X).reshape(35, 3, 4)[rows], atol=1e-9)


def test_a_frame_keeps_its_index_its_order_of_columns_and_its_text(tmp_path):
    frame = pd.DataFrame(X, pd.date_range("2001", periods=35, tz="Asia/Tokyo"), NAMES)
    pca = streampca.fit(frame, 3, features=NAMES[2:])
    order = ["site", *NAMES[:0:-1], "extra"]  # without the unused "a"
    query = frame.assign(site=pd.Categorical(["north"] * 35), extra=1)[order]
    expected = query.assign(b=np.nan, extra=np.nan)
    expected[NAMES[2:]] = low_rank(X[:, 2:])
    pd.testing.assert_frame_equal(pca.reconstruct(query), expected)
    pd.testing.assert_frame_equal(
        pca.reconstruct(query, samples=[5, 2, 3]), expected.iloc[[5, 2, 3]]
    )
    batches = iter([query[:9], frame[9:]])
    found = load(pca.reconstruct(batches, out=tmp_path / "out.npy"))
    np.testing.assert_allclose(found, expected[order[1:]], atol=1e-9)
    for convert in (pl.from_pandas, pa.Table.from_pandas):
        table = convert(query.reset_index(drop=True))
        found = pca.reconstruct(table)
        assert type(found) is type(table)
        pd.testing.assert_frame_equal(found.to_pandas(), expected.reset_index(drop=True))
    nested = frame.set_axis(pd.MultiIndex.from_product([["p", "q"], NAMES[:6]]), axis=1)
    nested.insert(2, ("id", ""), "north")
    pd.testing.assert_frame_equal(streampca.fit(nested, None).reconstruct(nested), nested)
    turned = streampca.fit(frame.T, 3, sample_axes=1).reconstruct(frame.T, sample_axes=1)
    pd.testing.assert_frame_equal(turned, pd.DataFrame(low_rank(X), frame.index, NAMES).T)


def test_features_that_a_query_lacks_stay_absent():
    frame = pd.DataFrame(X, columns=NAMES)
    pca, query = streampca.fit(frame, 3), frame[NAMES[:0:-1]]
    expected = pca.reconstruct(frame.assign(a=frame["a"].mean()))[query.columns]
    pd.testing.assert_frame_equal(pca.reconstruct(query, absent="mean"), expected)
    with pytest.raises(streampca.DataError, match="lacks 1 .*'a'"):
        pca.reconstruct(query)


def test_scaling_is_undone_and_gaps_are_filled():
    data, factor = X.copy(), np.linspace(0.5, 2, 12)
    data[[3, 20], [1, 7]] = np.nan
    pca = streampca.fit(data, 3, whiten=True, scale=True, feature_factor=factor, missing="mean")
    filled = np.where(np.isnan(data), np.nanmean(data, axis=0), data)
    expected = low_rank(filled, 3, factor / filled.std(axis=0))
    np.testing.assert_allclose(pca.reconstruct(data), expected, atol=1e-9)


def test_on_a_cluster(tmp_path):
    data = CUBE.transpose("angle", "y", "energy", "x")
    data.to_netcdf(tmp_path / "in.nc", encoding={"counts": {"chunksizes": (4, 2, 3, 7)}})
    pca = streampca.fit(CUBE, 3, sample_axes=("y", "x"))
    with Client(n_workers=2, processes=False, dashboard_address=None) as client:
        for name in ("out.zarr", "out.nc"):
            out = pca.reconstruct(tmp_path / "in.nc", out=tmp_path / name, client=client)
            np.testing.assert_allclose(read(out), CLEAN.transpose(*data.dims), atol=1e-9)
        counts = store(tmp_path / "counts.zarr", np.tile(np.eye(100, dtype="u1"), (400, 1)), 40_000)
        pca, run = streampca.fit(counts, 2), {"client": client, "memory": "60MB"}
        with pytest.raises(streampca.MemoryLimitError, match="write to .zarr"):
            pca.reconstruct(counts, out=tmp_path / "counts.npy", **run)
        assert load(pca.reconstruct(counts, out=tmp_path / "big.zarr", **run)).shape == (
            40_000,
            100,
        )

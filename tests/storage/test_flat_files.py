import pickle

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import planted
from storage_checks import (
    assert_boxes_equal,
    assert_reads,
    dtypes,
    grids,
    open_files,
    reader,
    snapshot,
    values,
)

import streampca
from streampca.storage.flat import FlatArray
from streampca.storage.locations import LocalLocation

DATA = planted(120, 8)
VARIANTS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def saved(path, data=DATA):
    np.save(path, data)
    return path


@given(grids(), dtypes, st.sampled_from("CF"), st.sampled_from([(1, 0), (2, 0), (3, 0)]), st.data())
def test_npy_equals_numpy(tmp_path_factory, grid, dtype, order, version, data):
    path = tmp_path_factory.getbasetemp() / "boxes.npy"
    expected = np.asarray(values((*grid[0][1:], 40), dtype), order=order)
    with open(path, "wb") as file:
        np.lib.format.write_array(file, expected, version)
    assert_boxes_equal(data.draw, reader(path), expected)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "u4", "i8", "f2", ">f4", ">f8", "g"])
@pytest.mark.parametrize("order", "CF")
def test_every_real_dtype(tmp_path, both_routes, dtype, order):
    data = np.asarray(values((120, 8), dtype), order=order)
    assert assert_reads(saved(tmp_path / "x.npy", data), data).info_.passes == 1


@pytest.mark.parametrize("axes", [1, (0, 2), (2, 1)])
def test_sample_axes_of_a_fortran_file(tmp_path, both_routes, axes):
    data = np.asfortranarray(values((9, 50, 7)))
    moved = np.moveaxis(data, axes, range(np.size(axes)))
    expected = moved.reshape(np.prod(moved.shape[: np.size(axes)]), -1)
    assert_reads(saved(tmp_path / "x.npy", data), expected, sample_axes=axes)


def test_globs_stack_in_natural_order_and_lists_as_given(tmp_path, both_routes):
    (tmp_path / "day2").mkdir()
    (tmp_path / "day10").mkdir()
    names = ["day2/part1.npy", "day2/part9.npy", "day2/part10.npy", "day10/part1.npy"]
    pieces = np.split(DATA, [1, 50, 70])
    pieces[1] = pieces[1].astype(">f4")
    paths = [saved(tmp_path / name, piece) for name, piece in zip(names, pieces, strict=True)]
    before = snapshot(tmp_path)
    assert_reads(str(tmp_path / "day*/part*.npy"), np.vstack(pieces))
    assert_reads(tmp_path / "**/*.npy", np.vstack(pieces))
    assert_reads(paths[::-1], np.vstack(pieces[::-1]))
    assert snapshot(tmp_path) == before
    assert not open_files(tmp_path)


def test_a_name_that_looks_like_a_glob(tmp_path):
    saved(tmp_path / "run1.npy", 2 * DATA)
    assert_reads(saved(tmp_path / "run[1].npy"), DATA)
    assert_reads(f"file://{tmp_path}/run[1].npy", DATA)


VIEWS = {
    "whole": lambda x: x,
    "rows": lambda x: x[17:90],
    "every third row": lambda x: x[5::3],
    "columns": lambda x: x[:, 40:46],
    "every tenth column": lambda x: x[:, 1::10],
    "transposed": lambda x: x.T[3:, :9],
    "view of a view": lambda x: x[10:][5:, 2:].reshape(105, 2, 29)[:, 1],
    "reversed": lambda x: x[::-1],
    "computed": lambda x: 2 * x,
}


@pytest.mark.parametrize("view", VIEWS)
def test_memory_maps_and_their_views(tmp_path, both_routes, view):
    data = planted(120, 60)
    mapped = VIEWS[view](np.load(saved(tmp_path / "x.npy", data), mmap_mode="r"))
    assert (type(reader(mapped)) is FlatArray) == (view not in ("reversed", "computed"))
    assert_reads(mapped, VIEWS[view](data))


def test_a_strided_view_is_not_read_value_by_value(tmp_path, monkeypatch):
    mapped = np.load(saved(tmp_path / "x.npy", planted(120, 60)), mmap_mode="r")
    source, requests, read_runs = streampca.open(mapped[:, ::10]), [], LocalLocation.read_runs

    def counted(location, starts, out):
        requests.extend(starts)
        read_runs(location, starts, out)

    monkeypatch.setattr(LocalLocation, "read_runs", counted)
    streampca.fit(source)
    assert 0 < len(requests) <= 2 * 120


def test_a_raw_map_with_an_offset_is_not_copied_by_pickling(tmp_path):
    (tmp_path / "raw").write_bytes(b"head!" + DATA.tobytes())
    sent = pickle.dumps(streampca.open(np.memmap(tmp_path / "raw", "f8", "r", 5, DATA.shape)))
    assert len(sent) < DATA.nbytes / 2
    assert_reads(pickle.loads(sent), DATA)


def test_maps_that_differ_from_their_path(tmp_path):
    edited = np.load(saved(tmp_path / "x.npy"), mmap_mode="c")
    edited[50:] *= 2
    assert_reads(edited, np.array(edited))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    saved(tmp_path / "new.npy", np.vstack([DATA[:60], 3 * DATA[60:]])).replace(tmp_path / "x.npy")
    assert_reads(mapped, DATA)


@given(
    st.sampled_from(VARIANTS),
    st.lists(st.tuples(st.sampled_from(["i1", "i2", "i4", "f4", "f8"]), st.booleans()), min_size=1),
    st.data(),
)
def test_netcdf3_equals_the_c_library(tmp_path_factory, variant, variables, data):
    path = tmp_path_factory.getbasetemp() / "boxes.nc"
    with netCDF4.Dataset(path, "w", format=variant) as file:
        file.history = "odd" * data.draw(st.sampled_from([1, 30_000]))
        for name, size in {"record": None, "fixed": 5, "y": 3, "x": 7}.items():
            file.createDimension(name, size)
        for at, (dtype, is_record) in enumerate(variables):
            dims = ("record" if is_record else "fixed", "y", "x")
            file.createVariable(f"v{at}", dtype, dims)[:] = values((5, 3, 7), dtype, at)
            file[f"v{at}"].levels = np.arange(3, dtype="i2")
    at = data.draw(st.integers(0, len(variables) - 1))
    expected = values((5, 3, 7), variables[at][0], at)
    assert_boxes_equal(data.draw, reader(path, dataset=f"v{at}"), expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_netcdf3_record_variables(tmp_path, both_routes, variant):
    dtype = "u2" if variant == "NETCDF3_64BIT_DATA" else "i2"
    data = (100 * DATA[:, :7] + 5000).astype(dtype)
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=variant) as file:
        file.createDimension("time", None)
        file.createDimension("station", 7)
        file.createVariable("time", "f8", ("time",))[:] = np.arange(120)
        file.createVariable("level", dtype, ("time", "station"))[:] = data
    assert assert_reads(tmp_path / "x.nc", data).info_.passes == 1


def test_files_of_one_size_are_each_read_by_their_own_header(tmp_path):
    """The first three and the last two differ in their values alone; the others, in one detail."""
    values = np.random.default_rng(0).integers(0, 100, (8, 30, 6)).astype("<i2")
    scales = [1.0, 1.0, 1.0, 2.0, 2.0, 2.0, 2.0, 2.0]
    for at, (block, scale) in enumerate(zip(values, scales, strict=True)):
        with h5py.File(tmp_path / f"{at}.h5", "w") as file:
            file["X"] = block.astype(">i2" if at == 4 else "<i2")
            file["X"].attrs["scale_factor"] = scale
    assert len({path.stat().st_size for path in tmp_path.iterdir()}) == 1
    expected = np.concatenate(values * np.array(scales)[:, None, None])
    source = streampca.open(tmp_path / "*.h5")
    pca = streampca.fit(source, None)
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(source)), expected, atol=1e-9)
    (tmp_path / "2.h5").write_bytes(b"")
    with pytest.raises(streampca.ReadError, match=r"2\.h5:X changed"):
        streampca.fit(source)


def test_like_files_that_are_open_for_writing_are_read_with_their_latest_values(tmp_path):
    values, paths = planted(60, 5), [tmp_path / "0.h5", tmp_path / "1.h5"]
    for path in paths:
        with h5py.File(path, "w") as file:
            file["X"] = np.zeros((30, 5))
    with h5py.File(paths[0], "r+") as first, h5py.File(paths[1], "r+") as second:
        datasets = first["X"], second["X"]  # HDF5 holds small writes back while these are open
        datasets[0][:], datasets[1][:] = values[:30], values[30:]
        np.testing.assert_allclose(streampca.fit(paths).mean_, values.mean(axis=0))


@pytest.mark.parametrize("compression", ["lzf", "gzip"])
def test_like_compressed_files_are_each_read_by_their_own_index(tmp_path, compression, monkeypatch):
    """Files 0 to 3 differ in their values and their chunks' order; each of the others, in more."""
    rng = np.random.default_rng(0)
    values = rng.integers(0, 100, (10, 300, 40)).astype("<i4")
    values[2, :100] = rng.integers(-(2**31), 2**31, (100, 40))  # which lzf leaves as it is
    for at, block in enumerate(values):
        with h5py.File(tmp_path / f"{at}.h5", "w") as file:
            dtype, rows = ">i4" if at == 4 else "<i4", 50 if at == 5 else 100
            stored = file.create_dataset(
                "X", block.shape, dtype, chunks=(rows, 40), compression=compression
            )
            for first in (200, 0, 100) if at == 3 else (0, 100, 200):
                stored[first : first + 100] = block[first : first + 100]
                file.flush()
            if at in (7, 9):
                stored.attrs["scale_factor"] = at
    values = values * np.array([1, 1, 1, 1, 1, 1, 1, 7, 1, 9.0])[:, None, None]
    opened, close = [], h5py.File.close
    monkeypatch.setattr(h5py.File, "close", lambda file: opened.append(close(file)))
    assert streampca.open(tmp_path / "[0-3].h5").shape == (1200, 40) and len(opened) == 1
    pca = streampca.fit(tmp_path / "*.h5", None)
    restored = pca.inverse_transform(pca.transform(tmp_path / "*.h5"))
    np.testing.assert_allclose(restored, np.concatenate(values), atol=1e-4)
    (tmp_path / "1.h5").write_bytes((tmp_path / "1.h5").read_bytes()[:-1])
    with pytest.raises(streampca.ReadError, match=r"1\.h5"):
        streampca.open(tmp_path / "*.h5")

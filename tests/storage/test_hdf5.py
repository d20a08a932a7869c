import ctypes
import io
import pickle

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import planted
from storage_checks import (
    assert_boxes_equal,
    assert_fits,
    assert_reads,
    boxes,
    dtypes,
    grids,
    open_files,
    reader,
    sample,
    snapshot,
    values,
)

import streampca
from streampca.storage.flat import FlatArray
from streampca.storage.hdf5.datasets import Hdf5Chunks, Hdf5Dataset
from streampca.storage.hdf5.virtual import VirtualArray

DATA = planted(120, 8)
GZIP = {"chunks": (25, 3), "compression": "gzip"}
LAYOUTS = {"contiguous": {}, "gzip": GZIP, "small plain chunks": {"chunks": (25, 3)}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def write(path, data=DATA, rows=slice(None), file_options=None, **options):
    with h5py.File(path, "w", **(file_options or {})) as file:
        dataset = file.create_dataset("x", data.shape, data.dtype, **options)
        if rows is not None:
            dataset[rows] = data[rows]
    return path


def by_h5py(path):
    with h5py.File(path) as file:
        return file["x"][...]


def plugin(options):
    return lambda creation: creation.set_filter(
        options.filter_id, h5py.h5z.FLAG_OPTIONAL, options.filter_options
    )


COMPRESSORS = {
    "none": lambda creation: None,
    "gzip": lambda creation: creation.set_deflate(1),
    "lzf": lambda creation: creation.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL),
    "blosc": plugin(hdf5plugin.Blosc()),
    "lz4": plugin(hdf5plugin.LZ4()),
    "lz4 in blocks": plugin(hdf5plugin.LZ4(nbytes=64)),
    "zstd": plugin(hdf5plugin.Zstd()),
}


@pytest.mark.parametrize("compressor", COMPRESSORS)
@settings(max_examples=20)
@given(grids(), dtypes, st.data())
def test_chunks_equal_h5py(tmp_path_factory, compressor, grid, dtype, data):
    path, draw = tmp_path_factory.getbasetemp() / "chunks.h5", data.draw
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk(grid[1])
    stages = [h5py.h5p.PropDCID.set_shuffle] * draw(st.booleans()) + [COMPRESSORS[compressor]]
    if compressor == "none" or draw(st.booleans()):  # first for netCDF-C, last for h5py
        stages.insert(draw(st.integers(0, len(stages))), h5py.h5p.PropDCID.set_fletcher32)
    for stage in stages:
        stage(creation)
    numbers = values(grid[0], dtype)
    if draw(st.booleans()):  # so that some chunks compress, and some skip the filter
        numbers[: grid[0][0] // 2 + 1] = 1
    file_options = {
        "userblock_size": draw(st.sampled_from([None, 512, 8192])),
        "libver": draw(st.sampled_from(["earliest", "latest"])),
    }
    rows = draw(st.one_of(st.just(...), boxes(grid[0])))
    write(path, numbers, rows, file_options, chunks=grid[1], dcpl=creation, fillvalue=1)
    array = reader(path)
    assert type(array) is Hdf5Chunks
    assert_boxes_equal(draw, array, by_h5py(path))


@given(grids(), dtypes, st.sampled_from([None, 512, 8192]), st.data())
def test_contiguous_equals_h5py(tmp_path_factory, grid, dtype, user_block, data):
    path = tmp_path_factory.getbasetemp() / "contiguous.h5"
    write(path, values(grid[0], dtype), file_options={"userblock_size": user_block})
    array = reader(path)
    assert type(array) is FlatArray
    assert_boxes_equal(data.draw, array, by_h5py(path))


def test_a_filter_mask_skips_lzf(tmp_path, both_routes):
    data = values((200, 16), "u1")
    data[:100] = np.arange(16)
    path = write(tmp_path / "x.h5", data, chunks=(50, 16), compression="lzf")
    with h5py.File(path) as file:
        assert [file["x"].id.get_chunk_info(at).filter_mask for at in range(4)] == [0, 0, 1, 1]
    assert_reads(path, data)


def test_the_filter_order_of_the_netcdf_library(tmp_path, both_routes):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension("time", None), file.createDimension("place", 8)]
        file.createVariable("x", "f8", dims, "zlib", fletcher32=True, chunksizes=(25, 3))[:] = DATA
    assert reader(tmp_path / "x.nc").codecs == ("fletcher32", "shuffle", "zlib")
    assert_reads(tmp_path / "x.nc", DATA)


def test_booleans_as_pytables_stores_them(tmp_path):
    data = values((120, 8), bool)
    with pytest.importorskip("tables").open_file(tmp_path / "x.h5", "w") as file:
        file.create_carray("/", "x", obj=data, chunkshape=(25, 3))
    assert_reads(tmp_path / "x.h5", data)


OTHER_FILTERS = {
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bzip2": hdf5plugin.BZip2(),
    "blosc2": hdf5plugin.Blosc2(),
    "scaleoffset": {"scaleoffset": 0},
    "szip": {"compression": "szip"},
}


@pytest.mark.parametrize("name", OTHER_FILTERS)
def test_other_filters_go_through_h5py(tmp_path, both_routes, name):
    if name == "szip" and name not in h5py.filters.encode:
        pytest.skip("this HDF5 cannot write szip")
    data = (100 * DATA).astype("i4")
    path = write(tmp_path / "x.h5", data, chunks=(32, 5), **OTHER_FILTERS[name])
    assert type(reader(path)) is Hdf5Dataset
    assert assert_reads(path, data).info_.passes == 1


@pytest.mark.parametrize("layout", [{}, GZIP])
def test_twelve_bits_in_sixteen(tmp_path, layout):
    stored = h5py.h5t.STD_I16LE.copy()
    stored.set_precision(12)
    stored.set_offset(2)
    data = (50 * DATA).astype("i2")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data.shape, h5py.Datatype(stored), **layout)[:] = data
    assert_reads(tmp_path / "x.h5", data)


def test_compact_and_external_storage(tmp_path):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_layout(h5py.h5d.COMPACT)
    assert_reads(write(tmp_path / "compact.h5", dcpl=creation), DATA)
    assert_reads(write(tmp_path / "external.h5", external=str(tmp_path / "raw")), DATA)


def test_tall_thin_chunks_are_decoded_once_unless_memory_forbids(tmp_path):
    data = np.tile(np.round(planted(1000, 50)), (40, 1))
    path = write(tmp_path / "x.h5", data, chunks=(len(data), 2), compression="lzf")
    assert streampca.fit(path, 3).info_.passes == 1
    assert assert_reads(path, data, fit={"memory": "26MB"}).info_.passes > 1


@pytest.mark.parametrize("layout", [GZIP, {"chunks": (25, 3)}])
def test_unwritten_samples(tmp_path, both_routes, layout):
    path = write(tmp_path / "x.h5", rows=slice(75), fillvalue=2, **layout)
    with pytest.raises(ValueError, match="x.h5:x: rows 75 to 99 have no stored chunk"):
        streampca.fit(path)
    assert_reads(path, DATA[:75], unwritten="skip")
    assert assert_reads(path, by_h5py(path), unwritten="fill").info_.absent_chunks == 6


def test_an_unwritten_dataset_behind_a_user_block(tmp_path):
    path = write(tmp_path / "x.h5", rows=None, file_options={"userblock_size": 512}, fillvalue=3)
    with pytest.raises(ValueError, match="rows 0 to 119 have no stored chunk"):
        streampca.fit(path)
    assert (streampca.stats(path, unwritten="fill").mean == 3).all()


@pytest.mark.parametrize("layout", [GZIP, {"chunks": (25, 3)}])
def test_fill_time_never_leaves_no_old_values_in_a_buffer(tmp_path, layout):
    path = write(tmp_path / "x.h5", rows=np.s_[:, :3], fill_time="never", **layout)
    expected = np.vstack([DATA, DATA * (np.arange(8) < 3)])
    assert_reads([write(tmp_path / "full.h5", **layout), path], expected)


@each_layout
def test_a_file_that_is_open_for_writing(tmp_path, both_routes, layout):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        dataset = file.create_dataset("x", data=DATA, **layout)
        assert_reads(dataset, DATA)
        dataset[:10] = 0
        assert_reads(tmp_path / "x.h5", dataset[:])
        dataset[10:20] = 1
        assert_reads(file, dataset[:])


@each_layout
@pytest.mark.parametrize("mode", [{"locking": False}, {"swmr": True}, {"driver": "core"}, {}])
def test_handles_in_any_mode_stay_open(tmp_path, layout, mode):
    path = write(tmp_path / "x.h5", file_options={"libver": "latest"}, **layout)
    with h5py.File(path, "r", **mode) as file:
        assert_reads(file["x"], DATA)
        assert file["x"][0, 0] == DATA[0, 0]


@each_layout
def test_files_in_memory(both_routes, layout):
    with h5py.File(io.BytesIO(), "w") as file:
        source = streampca.open(file.create_dataset("x", data=DATA, **layout))
        assert_reads(source, DATA)
    with pytest.raises(streampca.StreamPCAError, match="has been closed"):
        streampca.fit(source)


def test_a_handle_whose_path_now_names_another_file(tmp_path):
    with h5py.File(write(tmp_path / "x.h5")) as file:
        write(tmp_path / "new.h5", 2 * DATA).replace(tmp_path / "x.h5")
        assert_reads(file["x"], DATA)


@each_layout
def test_a_source_holds_no_handle(tmp_path, both_routes, layout):
    path = write(tmp_path / "suffixes.lie.npy", **layout)
    before = snapshot(tmp_path)
    with h5py.File(path) as file:
        source = streampca.open(file["x"])
    assert_reads(pickle.loads(pickle.dumps(source)), DATA)
    assert snapshot(tmp_path) == before
    assert not open_files(tmp_path)
    write(path, DATA[:50])
    with pytest.raises(OSError, match="changed while it was being read"):
        streampca.fit(source)


@each_layout
def test_external_links(tmp_path, layout):
    write(tmp_path / "frames.h5", **layout)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["entry/linked"] = h5py.ExternalLink("frames.h5", "/x")
    assert_reads(tmp_path / "master.h5", DATA)
    assert_reads(tmp_path / "master.h5", DATA, dataset="entry/linked")
    assert not open_files(tmp_path)
    (tmp_path / "frames.h5").unlink()
    with pytest.raises(streampca.StreamPCAError, match="frames.h5:/x, which is lost"):
        streampca.fit(tmp_path / "master.h5", dataset="entry/linked")


def virtual(path, shape, pieces, dtype="f8"):
    """`pieces` are (where it goes, the source's file, its shape, the part of it)."""
    layout = h5py.VirtualLayout(shape, dtype)
    for target, name, source_shape, inside in pieces:
        layout[target] = h5py.VirtualSource(name, "x", source_shape)[inside]
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return path


@given(grids(6), st.data())
def test_virtual_boxes_equal_h5py(tmp_path_factory, grid, data):
    (shape, chunks), folder = grid, tmp_path_factory.mktemp("virtual")
    sources, expected = [values(shape), values(shape, seed=1)], np.full(shape, -1.0)
    write(folder / "0.h5", sources[0], chunks=chunks, compression="lzf")
    write(folder / "1.h5", sources[1])
    pieces = []
    for at, inside in enumerate(data.draw(st.lists(boxes(shape), min_size=1, max_size=3))):
        lengths = [part.stop - part.start for part in inside]
        starts = [data.draw(st.integers(0, n - m)) for n, m in zip(shape, lengths, strict=True)]
        target = tuple(slice(a, a + m) for a, m in zip(starts, lengths, strict=True))
        pieces.append((target, f"{at % 2}.h5", shape, inside))
        expected[target] = sources[at % 2][inside]
    path = virtual(folder / "all.h5", shape, pieces)
    array = reader(path)
    assert type(array) is VirtualArray
    assert_boxes_equal(data.draw, array, expected)
    # HDF5 itself forgets to fill gaps where mappings overlap.
    np.testing.assert_array_equal(by_h5py(path)[expected != -1], expected[expected != -1])


def test_an_overlap_as_large_as_a_gap(tmp_path):
    write(tmp_path / "a.h5")
    rows = [(slice(0, 60), slice(0, 60)), (slice(40, 100), slice(60, 120))]
    path = virtual(tmp_path / "x.h5", (120, 8), [(t, "a.h5", (120, 8), s) for t, s in rows])
    assert_reads(path, np.vstack([DATA[:40], DATA[60:], np.full((20, 8), -1)]), unwritten="fill")


@each_layout
def test_virtual_stack_with_a_gap(tmp_path, both_routes, layout):
    pieces = []
    for start in (0, 40, 90):
        write(tmp_path / f"{start}.h5", DATA[start : start + 30], **layout)
        pieces.append((slice(start, start + 30), f"{start}.h5", (30, 8), ...))
    path = virtual(tmp_path / "x.h5", DATA.shape, pieces)
    with pytest.raises(ValueError, match="rows 30 to 39 have no stored chunk"):
        streampca.fit(path)
    assert_reads(path, DATA[np.r_[:30, 40:70, 90:120]], unwritten="skip")
    assert assert_reads(path, by_h5py(path), unwritten="fill").info_.passes == 1
    assert not open_files(tmp_path)


def test_virtual_stack_of_frames(tmp_path, both_routes):
    frames = values((12, 3, 4), "u2")
    for at, frame in enumerate(frames):
        write(tmp_path / f"{at}.h5", frame, chunks=(2, 4), compression="gzip")
    pieces = [(at, f"{at}.h5", (3, 4), ...) for at in range(12)]
    path = virtual(tmp_path / "x.h5", frames.shape, pieces, "u2")
    assert type(reader(path)) is VirtualArray
    assert_reads(path, frames.reshape(12, 12), sample_axes=0)
    assert_reads(path, np.moveaxis(frames, 0, 2).reshape(12, 12), sample_axes=(1, 2))


def test_virtual_datasets_that_only_hdf5_can_assemble(tmp_path):
    write(tmp_path / "even.h5", DATA[::2], **GZIP)
    write(tmp_path / "odd.h5", DATA[1::2])
    pieces = [(np.s_[::2], "even.h5", (60, 8), ...), (np.s_[1::2], "odd.h5", (60, 8), ...)]
    assert_reads(virtual(tmp_path / "strided.h5", DATA.shape, pieces), DATA)
    whole = [(..., "strided.h5", DATA.shape, ...)]
    assert_reads(virtual(tmp_path / "nested.h5", DATA.shape, whole), DATA)
    assert_reads(virtual(tmp_path / "converted.h5", DATA.shape, whole, "f4"), DATA.astype("f4"))
    assert not open_files(tmp_path)
    (tmp_path / "odd.h5").unlink()
    for name in ("strided.h5", "nested.h5"):
        with pytest.raises(OSError, match="source odd.h5:x is lost"):
            streampca.fit(tmp_path / name)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_virtual_source_in_the_same_file(tmp_path, in_memory):
    with h5py.File(io.BytesIO() if in_memory else tmp_path / "x.h5", "w") as file:
        layout = h5py.VirtualLayout((60, 8), "f8")
        layout[:] = h5py.VirtualSource(file.create_dataset("raw", data=DATA))[60:]
        assert_reads(file.create_virtual_dataset("x", layout), DATA[60:])


@pytest.mark.parametrize("loss", ["file", "dataset", "dead link", "rows"])
def test_a_lost_virtual_source_is_an_error(tmp_path, loss):
    part = write(tmp_path / "part.h5")
    path = virtual(tmp_path / "x.h5", DATA.shape, [(..., "part.h5", DATA.shape, ...)])
    with h5py.File(part, "w") as file:
        if loss != "dataset":
            file["x"] = DATA[:50] if loss == "rows" else h5py.ExternalLink("gone.h5", "x")
    if loss == "file":
        part.unlink()
    with pytest.raises(streampca.StreamPCAError, match=r"x\.h5.*source part\.h5:x"):
        streampca.fit(path, unwritten="fill")
    assert not open_files(tmp_path)


def test_virtual_sources_are_found_after_a_move(tmp_path):
    (folder := tmp_path / "before").mkdir()
    virtual(folder / "x.h5", DATA.shape, [(..., str(write(folder / "a.h5")), DATA.shape, ...)])
    assert_reads(folder.rename(tmp_path / "after") / "x.h5", DATA)


@pytest.mark.parametrize("sample_axis", [0, 1])
def test_hdf5_whose_unlimited_axis_is_not_the_first(tmp_path, sample_axis):
    """Compressed chunks in an extensible-array index (libver="latest"), unlimited along axis 1."""
    path, stored = tmp_path / "x.h5", np.moveaxis(sample(), 0, sample_axis)
    layout = {"chunks": (4, 4), "maxshape": (len(stored), None), "compression": "gzip"}
    with h5py.File(path, "w", libver="latest") as file:
        file.create_dataset("x", data=stored, **layout)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["x"], stored)
    assert_fits(path, sample(), sample_axes=sample_axis)


@pytest.mark.parametrize("setter", ["set_shuffle", "set_deflate"])
def test_hdf5_with_unfiltered_partial_edge_chunks(tmp_path, setter):
    """Chunks written with H5D_CHUNK_DONT_FILTER_PARTIAL_CHUNKS, of which the last is partial."""
    path, creation = tmp_path / "x.h5", h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((50, 12))
    getattr(creation, setter)()
    hdf5 = ctypes.CDLL(h5py.h5p.__file__)  # whose symbols include those of h5py's own HDF5
    assert hdf5.H5Pset_chunk_opts(ctypes.c_int64(creation.id), ctypes.c_uint(2)) >= 0
    with h5py.File(path, "w", libver="latest") as file:
        space = h5py.h5s.create_simple((120, 12))
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I16LE, space, creation)
        file["x"][:] = sample().round()
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["x"], sample().round())
    assert_fits(path, sample().round())


@given(grids(), st.sampled_from(["earliest", "latest"]), st.data())
def test_any_axis_may_be_unlimited(tmp_path_factory, grid, libver, data):
    (shape, chunks), path = grid, tmp_path_factory.getbasetemp() / "unlimited.h5"
    most = [size + data.draw(st.integers(0, 5)) for size in shape]
    most[data.draw(st.integers(1, len(shape) - 1))] = None
    rows = data.draw(st.one_of(st.just(...), boxes(shape)))
    layout = {"chunks": chunks, "maxshape": tuple(most), "compression": "gzip"}
    write(path, values(shape), rows, {"libver": libver}, **layout)
    assert_boxes_equal(data.draw, reader(path), by_h5py(path))

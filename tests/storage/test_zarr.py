import json
import pickle
import shutil
import warnings
import zipfile

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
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
from storage_checks import boxes as random_boxes
from zarr import codecs
from zarr.codecs import numcodecs as wrapped

import streampca
from streampca.kernels.workspace import Workspace
from streampca.storage import chunks as chunk_reading
from streampca.storage.arrays import ReadCounts
from streampca.storage.parts import Limits
from streampca.storage.zarr.arrays import ZarrChunks, ZarrLibraryArray

pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs", "ignore:Consolidated metadata")
DATA = planted(120, 8)


def write(path, data=DATA, chunks=(25, 3), rows=slice(None), **options):
    array = zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, **options)
    array[rows] = data[rows]
    return path


def zipped(folder, method=zipfile.ZIP_STORED, prefix=""):
    with zipfile.ZipFile(target := folder.with_suffix(".zip"), "w", method) as archive:
        archive.writestr("README", "not part of the store")
        for path in sorted(folder.rglob("*")):
            archive.write(path, prefix + path.relative_to(folder).as_posix())
    return target


def check_partly_written(draw, array, path, kind):
    box = draw(st.one_of(st.just(...), random_boxes(array.shape)))
    array[box] = values(array.shape, array.dtype)[box]
    ours = reader(path)
    assert type(ours) is kind
    assert_boxes_equal(draw, ours, array[...])


V2_COMPRESSORS = [
    None,
    numcodecs.Zlib(),
    numcodecs.GZip(),
    numcodecs.Zstd(),
    numcodecs.Zstd(checksum=True),
    numcodecs.LZ4(),
    numcodecs.Blosc("lz4", shuffle=1),
    numcodecs.Blosc("zstd", shuffle=2),
    numcodecs.Blosc("zlib", shuffle=0),
    numcodecs.Blosc("blosclz"),
]


@given(grids(6), dtypes, st.sampled_from(V2_COMPRESSORS), st.data())
def test_v2_equals_zarr_python(tmp_path_factory, grid, dtype, compressor, data):
    path = tmp_path_factory.mktemp("v2")
    filters = [None, [numcodecs.Shuffle(dtype.itemsize)], [numcodecs.CRC32C()]]
    array = zarr.create_array(
        path,
        shape=grid[0],
        chunks=grid[1],
        dtype=dtype,
        zarr_format=2,
        compressors=compressor,
        filters=data.draw(st.sampled_from(filters)),
        order=data.draw(st.sampled_from("CF")),
        fill_value=data.draw(st.sampled_from([None, 1])),
        chunk_key_encoding={"name": "v2", "separator": data.draw(st.sampled_from("./"))},
    )
    check_partly_written(data.draw, array, path, ZarrChunks)


V3_COMPRESSORS = [
    [],
    [codecs.ZstdCodec()],
    [codecs.GzipCodec()],
    [codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")],
    [codecs.Crc32cCodec()],
    [codecs.ZstdCodec(), codecs.Crc32cCodec()],
    [codecs.Crc32cCodec(), codecs.GzipCodec()],
]


@given(grids(6), dtypes, st.sampled_from([None, "start", "end"]), st.data())
def test_v3_equals_zarr_python(tmp_path_factory, grid, dtype, index_location, data):
    (shape, chunks), path, draw = grid, tmp_path_factory.mktemp("v3"), data.draw
    stages = [
        *[codecs.TransposeCodec(order=draw(st.permutations(range(len(shape)))))]
        * draw(st.booleans()),
        codecs.BytesCodec(endian="big" if dtype.byteorder == ">" else "little"),
        *draw(st.sampled_from(V3_COMPRESSORS)),
    ]
    if index_location:
        index = [codecs.BytesCodec(), codecs.Crc32cCodec()][: draw(st.integers(1, 2))]
        stages = [
            codecs.ShardingCodec(
                chunk_shape=chunks, codecs=stages, index_codecs=index, index_location=index_location
            )
        ]
        chunks = tuple(size * draw(st.integers(1, 3)) for size in chunks)
    array = zarr.create(
        shape,
        store=path,
        chunks=chunks,
        dtype=dtype.newbyteorder("="),
        codecs=stages,
        fill_value=draw(st.sampled_from([0, 1, *[np.nan, -np.inf] * (dtype.kind == "f")])),
        chunk_key_encoding=draw(st.sampled_from([("default", "/"), ("default", "."), ("v2", ".")])),
    )
    check_partly_written(draw, array, path, ZarrChunks)


LIBRARY_LAYOUTS = {
    "v2 delta": lambda: {"zarr_format": 2, "filters": [numcodecs.Delta("<i4")]},
    "v2 lzma": lambda: {"zarr_format": 2, "compressors": numcodecs.LZMA(preset=0)},
    "v2 odd shuffle": lambda: {"zarr_format": 2, "filters": [numcodecs.Shuffle(2)]},
    "v3 bz2": lambda: {"compressors": [wrapped.BZ2(level=1)]},
    "v3 twice": lambda: {"compressors": [codecs.GzipCodec(), codecs.ZstdCodec()]},
    "v3 sharded": lambda: {"compressors": [wrapped.BZ2(level=1)], "shards": (60, 8)},
}


@pytest.mark.parametrize("layout", LIBRARY_LAYOUTS)
def test_other_codecs_go_through_the_library(tmp_path, layout):
    data = (1000 * DATA).astype("<i4")
    write(tmp_path, data, (30, 4), slice(90), **LIBRARY_LAYOUTS[layout]())
    assert type(reader(tmp_path)) is ZarrLibraryArray
    with pytest.raises(ValueError, match="rows 90 to 119 have no stored chunk"):
        streampca.fit(tmp_path)
    assert_reads(tmp_path, data[:90], unwritten="skip")
    data[90:] = 0
    info = assert_reads(tmp_path, data, unwritten="fill").info_
    assert (info.passes, info.absent_chunks) == (1, 2)


def test_rectilinear_grid(tmp_path, both_routes):
    if "rectilinear_chunks" not in zarr.config.get("array"):
        pytest.skip("this zarr has only regular grids")
    with zarr.config.set({"array.rectilinear_chunks": True}):
        write(tmp_path, chunks=[[10, 10, 10, 1, 59, 30], [5, 1, 2]])
    assert type(reader(tmp_path)) is ZarrChunks
    assert assert_reads(tmp_path, DATA).info_.passes == 1


def test_fill_value_in_hexadecimal(tmp_path):
    write(tmp_path, DATA.astype("f4"), rows=slice(0))
    document = tmp_path / "zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"fill_value": "0x3fc00000"}))
    assert (reader(tmp_path).read_all() == 1.5).all()


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (50, 6)}])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("prefix", ["", "deep/x.zarr/"])
def test_zips(tmp_path, options, method, prefix):
    archive = zipped(write(tmp_path / "x.zarr", **options), method, prefix)
    assert assert_reads(archive, DATA).info_.passes == 1


def test_the_last_of_a_repeated_zip_name_is_in_force(tmp_path):
    with warnings.catch_warnings(), zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        warnings.simplefilter("ignore")
        write(store, 5 * DATA)
        zarr.open_array(store)[:] = DATA
    names = zipfile.ZipFile(tmp_path / "x.zip").namelist()
    assert len(set(names)) < len(names)
    assert_reads(tmp_path / "x.zip", DATA)
    with zarr.storage.ZipStore(tmp_path / "x.zip") as store:
        assert_reads(zarr.open_array(store, mode="r"), DATA)


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (50, 6)}])
@pytest.mark.parametrize("in_memory", [True, False])
def test_open_arrays_and_groups(tmp_path, both_routes, options, in_memory):
    store = write(zarr.storage.MemoryStore() if in_memory else tmp_path, name="a/b", **options)
    group = zarr.open_group(store, mode="r")
    assert_reads(group, DATA)
    assert_reads(group["a"], DATA, dataset="b")
    assert_reads(group["a/b"], DATA)


@pytest.mark.parametrize("axes", [0, 1, -1, (0, 1), (2, 0), (1, 3), (3, 1, 0)])
def test_sample_axes_in_any_position(tmp_path, both_routes, axes):
    data = values((7, 6, 5, 8))
    write(tmp_path, data, (3, 4, 5, 5))
    listed = np.atleast_1d(axes)
    moved = np.moveaxis(data, listed, range(len(listed)))
    expected = moved.reshape(np.prod(moved.shape[: len(listed)]), -1)
    pca = assert_reads(tmp_path, expected, sample_axes=axes, fit={"solver": "covariance"})
    assert pca.info_.passes == 1
    assert pca.feature_shape_ == moved.shape[len(listed) :]


@settings(max_examples=25)
@given(grids(5), st.data())
def test_bands_of_any_size_make_up_the_matrix(grid, data):
    (shape, chunks), draw = grid, data.draw
    stored = zarr.open_array(write(zarr.storage.MemoryStore(), values(shape), chunks), mode="r")
    axes = draw(st.permutations(range(len(shape))))[: draw(st.integers(1, len(shape) - 1))]
    source = streampca.open(stored, sample_axes=axes)
    expected = np.moveaxis(values(shape), axes, range(len(axes))).reshape(source.shape)
    band_rows = draw(st.integers(1, 2 * source.band_rows))
    limits, tally = Limits(draw(st.integers(1, band_rows)), band_rows), ReadCounts()
    middle = source.floor(draw(st.integers(0, len(expected))))
    found = [
        block.data.copy()
        for span in [(0, middle), (middle, len(expected))]
        for block in source.blocks(span, limits, Workspace(), tally)
    ]
    np.testing.assert_array_equal(np.vstack(found), expected)
    assert tally.values == expected.size or band_rows < source.band_rows


SAMPLES = [
    np.arange(120) % 3 == 0,
    slice(13, 111, 4),
    slice(None, 30, -2),
    [100, 3, 3, 77, -1, 26, 100, 25],
    np.arange(60, 80, dtype=np.uint8),
]


@pytest.mark.parametrize("samples", SAMPLES)
def test_samples_across_a_stack(tmp_path, both_routes, samples):
    first = write(tmp_path / "a", DATA[:70])
    empty = write(tmp_path / "b", DATA[:0])
    last = write(tmp_path / "c", DATA[70:], (7, 8), zarr_format=2)
    assert_reads([first, empty, last], DATA[samples], samples=samples)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.arange(120) % 2, "only 0 and 1"),
        (np.ones(119, bool), r"shape \(119,\), but there are 120"),
        ([3, 120], "the index 120"),
        ([0.5], "mask, a slice or integers"),
        (slice(0, 0.5), "not a slice of positions"),
    ],
)
def test_samples_that_pick_nothing_clear(tmp_path, samples, message):
    with pytest.raises(ValueError, match=message):
        streampca.fit(write(tmp_path), samples=samples)


def test_chunks_without_chosen_samples_are_not_read(tmp_path):
    write(tmp_path, chunks=(30, 8))
    (tmp_path / "c/3/0").write_bytes(b"damaged")
    assert assert_reads(tmp_path, DATA[30:60], samples=slice(30, 60)).info_.passes == 0.25


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {"shards": (100, 6)}])
def test_unwritten_samples(tmp_path, both_routes, options):
    write(tmp_path, rows=slice(50), fill_value=2, **options)
    zarr.open_array(tmp_path)[75:] = DATA[75:]
    written = np.r_[:50, 75:120]
    with pytest.raises(streampca.StreamPCAError, match='rows 50 to 74 .*unwritten="skip"'):
        streampca.fit(tmp_path)
    assert_reads(tmp_path, DATA[written], unwritten="skip")
    assert_reads(tmp_path, DATA[written], samples=written)
    assert_reads(tmp_path, DATA[[90, 1, 2, 3, 4]], samples=[90, 60, 1, 2, 3, 4], unwritten="skip")
    filled = assert_reads(tmp_path, zarr.open_array(tmp_path)[:], unwritten="fill")
    assert filled.info_.absent_chunks == 3


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_unwritten_samples_that_are_left_out_are_no_error(tmp_path, solver):
    data = values((4, 6, 40))
    write(tmp_path, data, (2, 3, 10), np.s_[:, :3])
    options = {"sample_axes": (0, 1), "fit": {"solver": solver}}
    with pytest.raises(ValueError, match="rows 3 to 5 have no stored chunk"):
        assert_reads(tmp_path, data.reshape(24, 40), **options)
    mask = np.broadcast_to(np.arange(6) < 3, (4, 6))
    assert_reads(tmp_path, data[mask], samples=mask, **options)
    assert_reads(tmp_path, data[mask], unwritten="skip", **options)


def test_chunks_that_equal_the_fill_value_are_normal(tmp_path, both_routes):
    data = DATA.copy()
    data[:50, :3] = 0
    assert assert_reads(write(tmp_path, data), data).info_.absent_chunks == 2


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2, "filters": [numcodecs.Shuffle(2)]}])
def test_tight_memory_splits_bands(tmp_path, options):
    data = np.tile(np.round(planted(1000, 50)), (40, 1))
    write(tmp_path, data, (len(data), 2), **options)
    assert streampca.fit(tmp_path, 3).info_.passes == 1
    assert assert_reads(tmp_path, data, fit={"memory": "26MB"}).info_.passes > 1


def test_large_plain_chunks_are_read_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_reading, "SLICED_CHUNK_BYTES", 100)
    write(tmp_path, chunks=(70, 5), compressors=None)
    assert assert_reads(tmp_path, DATA).info_.passes == 1
    assert assert_reads(tmp_path, DATA[60:90], samples=slice(60, 90)).info_.passes == 0.25


def test_helper_threads_share_one_band(tmp_path, as_large_job, monkeypatch):
    monkeypatch.setattr(chunk_reading, "THREAD_BYTES", 1)
    write(tmp_path, chunks=(120, 1), shards=(120, 4))
    assert assert_reads(tmp_path, DATA, fit={"n_jobs": 3}).info_.passes == 1


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_hides_nothing(tmp_path, version):
    write(tmp_path, DATA[:50], name="x", zarr_format=version)
    zarr.consolidate_metadata(tmp_path)
    zarr.open_array(tmp_path / "x").append(DATA[50:])
    assert zarr.open_group(tmp_path)["x"].shape == (50, 8)
    assert_reads(tmp_path, DATA)
    assert_reads(zarr.open_group(tmp_path), DATA)


def test_a_sibling_of_unknown_type_is_passed_over(tmp_path):
    write(tmp_path, name="x")
    document = write(tmp_path / "odd") / "zarr.json"
    odd = {"data_type": {"name": "quaternion", "configuration": {"bits": 8}}}
    document.write_text(json.dumps(json.loads(document.read_text()) | odd))
    assert_reads(tmp_path, DATA)


def test_a_source_outlives_the_working_folder_but_not_its_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = pickle.loads(pickle.dumps(streampca.open(write("x.zarr"), unwritten="fill")))
    monkeypatch.chdir(tmp_path.parent)
    assert_reads(source, DATA)
    zarr.open_array(tmp_path / "x.zarr").append(DATA)
    with pytest.raises(OSError, match="changed while it was being read"):
        streampca.fit(source)
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(FileNotFoundError, match="x.zarr is not there"):
        streampca.fit(source)


def test_inputs_are_unchanged_and_closed(tmp_path, both_routes):
    inputs = [write(tmp_path / "x.zarr"), zipped(tmp_path / "x.zarr")]
    before = snapshot(tmp_path)
    assert_reads(inputs, np.vstack([DATA, DATA]))
    assert snapshot(tmp_path) == before
    assert not open_files(tmp_path)

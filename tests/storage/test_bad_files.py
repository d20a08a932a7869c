import json
import re
import zipfile
from contextlib import contextmanager

import h5py
import hdf5plugin
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import zarr
from reference import assert_accurate, planted
from storage_checks import assert_fits, assert_refused, open_files, sample, snapshot, write_hdf5

import streampca

DATA = np.round(planted(120, 8))


@contextmanager
def refused(builtin, message):
    with pytest.raises(builtin, match=message) as caught:
        yield
    assert isinstance(caught.value, streampca.StreamPCAError)


def zarr_store(path, data=DATA, chunks=(60, 8), **options):
    zarr.create_array(path, data=data, chunks=chunks, **options)
    return path


def hdf5_file(path, data=DATA, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, **options)
    return path


def netcdf3_file(path):
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        file.createDimension("time", None)
        file.createDimension("place", 8)
        file.createVariable("x", "f8", ("time", "place"))[:] = DATA
    return path


def npy_file(path, data=DATA):
    np.save(path, data)
    return path


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def edit_metadata(path, **changes):
    edit(path / "zarr.json", lambda text: json.dumps(json.loads(text) | changes).encode())


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def test_wrong_paths_create_nothing(tmp_path):
    for name in ("typo.zarr", "typo.h5", "no/such.npy", "*.nc"):
        with refused(FileNotFoundError, re.escape(str(tmp_path / name))):
            streampca.fit(tmp_path / name)
    assert not list(tmp_path.iterdir())
    npy_file(tmp_path / "a.npy")
    with refused(ValueError, r"not a Zarr store.*a\.npy.*glob"):
        streampca.fit(tmp_path)


def test_wrong_datasets_list_the_right_ones(tmp_path):
    paths = [hdf5_file(tmp_path / "a.h5"), zarr_store(tmp_path / "a.zarr", name="x")]
    for path in [*paths, netcdf3_file(tmp_path / "a.nc")]:
        with refused(ValueError, rf"{path.name} has no dataset 'y'.*'x' \(120, 8\)"):
            streampca.fit(path, dataset="y")


def test_placeholders_for_content_that_was_not_fetched(tmp_path):
    (tmp_path / "lfs.h5").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with refused(OSError, "lfs.h5 is a Git LFS pointer"):
        streampca.fit(tmp_path / "lfs.h5")
    chunk = zarr_store(tmp_path / "x.zarr") / "c/1/0"
    chunk.unlink()
    chunk.symlink_to("annexed")
    with refused(OSError, "c/1/0 is a link to annexed, which is missing"):
        streampca.fit(tmp_path / "x.zarr", unwritten="fill")


DAMAGE = {
    "empty": lambda chunk: b"",
    "truncated": lambda chunk: chunk[: len(chunk) // 2],
    "garbage": lambda chunk: np.random.default_rng(0).bytes(len(chunk)),
}
ZARR_CODECS = {
    "none": None,
    "zlib": numcodecs.Zlib(),
    "gzip": numcodecs.GZip(),
    "zstd": numcodecs.Zstd(),
    "lz4": numcodecs.LZ4(),
    "blosc": numcodecs.Blosc(),
    "lzma": numcodecs.LZMA(preset=0),
}


@pytest.mark.parametrize("codec", ZARR_CODECS)
def test_damaged_zarr_chunks(tmp_path, codec):
    options = {"zarr_format": 2, "compressors": ZARR_CODECS[codec]}
    path = zarr_store(tmp_path / "x.zarr", **options)
    good = (path / "1.0").read_bytes()
    damaged = [
        change(good) for name, change in DAMAGE.items() if (codec, name) != ("none", "garbage")
    ]
    for rows in (30, 6000):  # too little, and more than was declared
        other = zarr_store(tmp_path / str(rows), np.ones((rows, 8)), (rows, 8), **options)
        damaged.append((other / "0.0").read_bytes())
    place = r"(1\.0|\[0:120, 0:8\])" if codec == "lzma" else r"chunk \(1, 0\).*\(60, 0\)"
    for chunk in damaged:
        (path / "1.0").write_bytes(chunk)
        with refused(OSError, rf"x\.zarr.*{place}"):
            streampca.fit(path)


HDF5_CODECS = {
    "gzip": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "blosc": hdf5plugin.Blosc(),
    "lz4": hdf5plugin.LZ4(),
    "zstd": hdf5plugin.Zstd(),
}


def replace_chunk(path, change):
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((60, 0), change(file["x"].id.read_direct_chunk((60, 0))[1]))


@pytest.mark.parametrize("codec", HDF5_CODECS)
@pytest.mark.parametrize("damage", ["truncated", "garbage", "short", "inflating"])
def test_damaged_hdf5_chunks(tmp_path, codec, damage):
    path = hdf5_file(tmp_path / "x.h5", chunks=(60, 8), **HDF5_CODECS[codec])
    shape = (30 if damage == "short" else 6000, 8)
    other = hdf5_file(tmp_path / "other.h5", np.ones(shape), chunks=shape, **HDF5_CODECS[codec])
    with h5py.File(other) as file:
        resized = file["x"].id.read_direct_chunk((0, 0))[1]
    replace_chunk(path, DAMAGE.get(damage, lambda _: resized))
    with refused(OSError, r"x\.h5:x: chunk \(1, 0\), which starts at \(60, 0\)"):
        streampca.fit(path)


def test_failed_checksums(tmp_path):
    path = hdf5_file(tmp_path / "x.h5", chunks=(60, 8), fletcher32=True)
    replace_chunk(path, lambda chunk: flipped(chunk, 100))
    with refused(OSError, r"chunk \(1, 0\).*fletcher32 checksum"):
        streampca.fit(path)
    path = zarr_store(tmp_path / "x.zarr", compressors=[zarr.codecs.Crc32cCodec()])
    edit(path / "c/1/0", lambda chunk: flipped(chunk, 100))
    with refused(OSError, r"chunk \(1, 0\).*crc32c checksum"):
        streampca.fit(path)


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_after_an_error_nothing_is_written_or_left_open(tmp_path, both_routes, solver):
    path = hdf5_file(tmp_path / "x.h5", chunks=(60, 8), **hdf5plugin.BZip2())
    pca = streampca.fit(path, 2)
    replace_chunk(path, DAMAGE["garbage"])
    numbers = DATA.copy()
    numbers[77, 5] = np.inf
    infinite = hdf5_file(tmp_path / "inf.h5", numbers, chunks=(60, 8))
    before = snapshot(tmp_path)
    for data, message in [(path, r"x\.h5:x: \[.*cannot be decoded"), (infinite, r"inf\.h5.*77")]:
        with pytest.raises(streampca.StreamPCAError, match=message) as fitting:
            streampca.fit(data, 2, solver=solver)
        with pytest.raises(streampca.StreamPCAError, match=message) as transforming:
            pca.transform(data, out=tmp_path / "scores.zarr")
        # The tracebacks are alive, as they stay in a notebook.
        assert not open_files(tmp_path), (fitting, transforming)
    assert snapshot(tmp_path) == before


def test_a_filter_with_no_plugin(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        options = {"chunks": DATA.shape, "compression": 31999, "allow_unknown_filter": True}
        file.create_dataset("x", DATA.shape, "f8", **options).id.write_direct_chunk((0, 0), b"?")
    with refused(OSError, "plugin for HDF5 filter 31999 is missing"):
        streampca.fit(tmp_path / "x.h5")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("stages", [1, 2], ids=["direct", "library"])
def test_damaged_shards(tmp_path, damage, stages):
    compressors = [zarr.codecs.GzipCodec()] * stages
    zarr_store(tmp_path, chunks=(20, 4), shards=(60, 8), compressors=compressors)
    edit(tmp_path / "c/1/0", DAMAGE[damage])
    with refused(OSError, r"c/1/0 .*truncated|cannot be decoded"):
        streampca.fit(tmp_path, unwritten="fill")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damaged_zips(tmp_path, method):
    store, path = zarr_store(tmp_path / "x", compressors=None), tmp_path / "x.zip"

    def pack(last_chunk):
        with zipfile.ZipFile(path, "w", method) as archive:
            for name in ("zarr.json", "c/0/0"):
                archive.write(store / name, name)
            archive.writestr("c/1/0", last_chunk)
            return archive.getinfo("c/1/0").header_offset

    header = pack(DATA[60:].tobytes())
    edit(path, lambda data: flipped(data, header + 100))
    with refused(OSError, "x.zip/c/1/0 is damaged"):
        streampca.fit(path)
    edit(path, DAMAGE["truncated"])
    with refused(OSError, "x.zip is a truncated or damaged zip"):
        streampca.fit(path)
    pack(bytes(10**6))
    with refused(OSError, "not the declared 3,840"):
        streampca.fit(path)


@pytest.mark.parametrize("make", [npy_file, hdf5_file, netcdf3_file])
@pytest.mark.parametrize("length", [0, 9, 40, -9])
def test_truncated_files(tmp_path, make, length):
    edit(make(tmp_path / "cut.npy"), lambda data: data[:length])
    with refused(OSError, r"cut\.npy.*(empty|truncated|damaged|cannot be opened)"):
        streampca.fit(tmp_path / "cut.npy")


@pytest.mark.parametrize("make", [npy_file, netcdf3_file])
def test_any_damaged_header_byte_opens_or_is_explained(tmp_path, make):
    path, refusals = make(tmp_path / "x.npy"), 0
    good = path.read_bytes()
    for at in range(100):
        for byte in (0x28, 0xFF):
            path.write_bytes(good[:at] + bytes([byte]) + good[at + 1 :])
            try:
                streampca.open(path)
            except streampca.StreamPCAError as error:
                assert "x.npy" in str(error)
                refusals += 1
    assert refusals > 50


@pytest.mark.parametrize("signature", [b"TREE", b"HEAP", b"SNOD"])
def test_damaged_hdf5_structure(tmp_path, signature):
    path = hdf5_file(tmp_path / "x.h5", chunks=(60, 8), compression="gzip")
    edit(path, lambda data: flipped(data, data.rindex(signature)))
    with refused(OSError, r"x\.h5.*damaged"):
        streampca.fit(path)
    assert not open_files(tmp_path)


def grid(*lengths):
    return {"name": "regular", "configuration": {"chunk_shape": lengths}}


@pytest.mark.parametrize(
    "changes",
    [
        {"shape": None},
        {"shape": [-120, 8]},
        {"shape": [10**30, 8]},
        {"chunk_grid": grid(60)},
        {"chunk_grid": grid(0, 8)},
        {"chunk_grid": {"name": "hexagonal"}},
        {"chunk_key_encoding": {"name": "hashed"}},
        {"codecs": []},
        {"codecs": [{"name": "unheard_of"}]},
        {"fill_value": "none"},
    ],
    ids=str,
)
def test_zarr_metadata_that_makes_no_sense(tmp_path, changes):
    edit_metadata(zarr_store(tmp_path / "x.zarr"), **changes)
    with refused(OSError, r"x\.zarr"):
        streampca.fit(tmp_path / "x.zarr", unwritten="fill")


def test_zarr_metadata_that_is_cut_short(tmp_path):
    edit(zarr_store(tmp_path) / "zarr.json", DAMAGE["truncated"])
    with refused(OSError, "zarr.json is not valid Zarr metadata"):
        streampca.fit(tmp_path)


def test_pickles_are_never_loaded(tmp_path):
    with refused(TypeError, "pickled objects"):
        streampca.fit(npy_file(tmp_path / "x.npy", DATA.astype(object)))
    document = zarr_store(tmp_path / "x", zarr_format=2) / ".zarray"
    edit(document, lambda text: text.replace(b'"zstd"', b'"pickle"'))
    with refused(TypeError, "holds pickles"):
        streampca.fit(tmp_path / "x")


@pytest.mark.filterwarnings("ignore:The data type")
@pytest.mark.parametrize("make", [npy_file, hdf5_file, zarr_store])
@pytest.mark.parametrize(("dtype", "kind"), [("S4", "text"), ("c16", "complex")])
def test_text_and_complex_numbers(tmp_path, make, dtype, kind):
    with refused(ValueError, rf"odd\.npy.*({kind}|no array of real numbers)"):
        streampca.fit(make(tmp_path / "odd.npy", DATA.astype(dtype)))


def test_files_of_different_widths(tmp_path):
    paths = [npy_file(tmp_path / "a.npy"), hdf5_file(tmp_path / "b.h5", DATA[:, :7])]
    with refused(ValueError, r"a\.npy and .*b\.h5:x cannot be stacked.*8.*7"):
        streampca.fit(paths)


@pytest.mark.parametrize(
    ("shape", "chunks", "options", "builtin"),
    [
        ((10**15, 8), (60, 8), {}, ValueError),
        ((10**15, 8), (60, 8), {"unwritten": "skip"}, MemoryError),
        ((120, 10**13), (60, 8), {}, MemoryError),
        ((10**12, 10**12), (60, 8), {}, MemoryError),
        ((10**12, 8), (10**12, 8), {}, MemoryError),
        ((120, 8), (10**12, 8), {}, MemoryError),
    ],
)
def test_a_zarr_header_that_claims_an_absurd_size(tmp_path, shape, chunks, options, builtin):
    edit_metadata(zarr_store(tmp_path), shape=shape, chunk_grid=grid(*chunks))
    with refused(builtin, "needs|no stored chunk"):
        streampca.fit(tmp_path, **options)


@pytest.mark.parametrize("shape", [(10**15, 8), (120, 10**13), (10**12, 10**12)])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_hdf5_header_that_claims_an_absurd_size(tmp_path, shape, compression):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=(60, 8), compression=compression)
    with refused(Exception, "needs|no stored chunk|damaged"):
        streampca.fit(tmp_path / "x.h5")


def test_an_npy_header_that_claims_an_absurd_size(tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**15, 10**9)}
        np.lib.format.write_array_header_1_0(file, header)
    with refused(OSError, "x.npy is truncated"):
        streampca.fit(tmp_path / "x.npy")


OTHER_FORMATS = {
    "named.mat": lambda path: scipy.io.savemat(path, {"k": 3, "counts": DATA}),
    "named.npz": lambda path: np.savez(path, y=DATA[:, 0], counts=DATA),
    "coo.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.coo_array(DATA)),
    "x.mat": lambda path: scipy.io.savemat(path, {"X": DATA}),
    "v4.mat": lambda path: scipy.io.savemat(path, {"X": DATA}, format="4"),
    "x.npz": lambda path: np.savez(path, DATA),
    "sparse.npz": lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(DATA)),
    "x.mtx": lambda path: scipy.io.mmwrite(path, scipy.sparse.coo_array(DATA)),
}


@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")
@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_are_given_a_line_of_code_that_works(tmp_path, name):
    modules = {"streampca": streampca, "scipy": scipy, "numpy": np}
    OTHER_FORMATS[name](tmp_path / name)
    with pytest.raises(TypeError, match="Feed it in as batches") as caught:
        streampca.fit(tmp_path / name)
    assert_accurate(eval(str(caught.value).partition("batches: ")[2], modules), DATA)


def test_a_file_of_no_known_format(tmp_path):
    (tmp_path / "x.h5").write_bytes(np.random.default_rng(0).bytes(9000))
    with refused(ValueError, r"x\.h5 is not a Zarr, HDF5, NetCDF or \.npy file"):
        streampca.fit(tmp_path / "x.h5")


def test_zarr_with_an_unknown_field_that_must_be_understood_is_refused(tmp_path):
    """Zarr v3 array metadata with an unknown extension marked must_understand."""
    path = tmp_path / "x.zarr"
    zarr.create_array(path, data=sample())
    metadata = json.loads((path / "zarr.json").read_text())
    metadata["value_transform"] = {"name": "unknown", "must_understand": True}
    (path / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError):
        zarr.open_array(path)
    assert_refused(path)


def test_file_uri_with_a_percent_encoded_space(tmp_path):
    """The URI that pathlib gives for a file with a space in its name."""
    path = write_hdf5(tmp_path / "my data.h5", x=sample())
    assert path.as_uri().endswith("my%20data.h5")
    assert_fits(path.as_uri(), sample())


@pytest.mark.parametrize("node", ["", "x"])
def test_zarr_extensions_of_groups_and_arrays(tmp_path, node):
    zarr_store(tmp_path, name="x")
    edit_metadata(tmp_path / node, extension={"must_understand": False})
    assert_fits(tmp_path, DATA)
    for value in ({"name": "unknown"}, 1):
        edit_metadata(tmp_path / node, extension=value)
        assert_refused(tmp_path, "Zarr extension 'extension'")


def test_other_spellings_of_a_file_uri(tmp_path):
    path = npy_file(tmp_path / "é 100%25#.npy")
    encoded = path.as_uri().removeprefix("file://")
    for uri in (f"file://localhost{encoded}", f"file:{encoded}", f"file://{path}"):
        assert_fits(uri, DATA)

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import planted
from storage_checks import assert_fits, assert_reads, assert_refused, open_files, sample, snapshot

import streampca
from streampca.kernels.workspace import Workspace
from streampca.storage import sparse as sparse_parts
from streampca.storage.arrays import ReadCounts
from streampca.storage.parts import Limits

each_layout = pytest.mark.parametrize("layout", ["csr", "csc"])
each_storage = pytest.mark.parametrize("storage", ["memory", "plain.h5", "gzip.h5", "x.zarr"])


def counts(rows=150, width=12, seed=0):
    dense = np.round(np.abs(planted(rows, width, seed=seed)))
    dense *= np.random.default_rng(seed).random(dense.shape) < 0.3
    dense[rows // 3 : rows // 2] = 0
    return dense


def arrays_of(dense, layout, untidy=False):
    """Untidy arrays hold each value as two entries, in random order within its row or column."""
    matrix = scipy.sparse.csr_array(dense).asformat(layout)
    data, indices, indptr = matrix.data, matrix.indices, matrix.indptr
    if untidy:
        lines = np.tile(np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)), 2)
        order = np.lexsort([np.random.default_rng(0).random(len(lines)), lines])
        data = np.concatenate([data - 1, np.ones_like(data)])[order]
        indices, indptr = np.tile(indices, 2)[order], 2 * indptr
    return {"data": data, "indices": indices, "indptr": indptr}


def store(folder, storage, layout, shape, arrays, chunk=50):
    if storage == "memory":
        matrix = getattr(scipy.sparse, f"{layout}_array")(shape)
        vars(matrix).update(arrays)  # as they are, which the constructor would not allow
        return matrix
    attrs = {"encoding-type": f"{layout}_matrix", "shape": list(shape)}
    if storage.endswith(".zarr"):
        group = zarr.open_group(folder / storage, mode="w").create_group("X", attributes=attrs)
        for name, array in arrays.items():
            group.create_array(name, data=array, chunks=(chunk + len(name),))
        return folder / storage
    with h5py.File(folder / storage, "w") as file:
        file.create_group("X").attrs.update(attrs)
        for name, array in arrays.items():
            gzip = {"chunks": (chunk + len(name),), "maxshape": (None,), "compression": "gzip"}
            file["X"].create_dataset(name, data=array, **(gzip if storage == "gzip.h5" else {}))
    return folder / storage


@each_layout
@each_storage
def test_unsorted_and_repeated_indices(tmp_path, both_routes, storage, layout):
    dense = counts()
    arrays = arrays_of(dense, layout, untidy=True)
    data = store(tmp_path, storage, layout, dense.shape, arrays)
    before = snapshot(tmp_path)
    assert assert_reads(data, dense).info_.passes == 1
    assert snapshot(tmp_path) == before
    assert not open_files(tmp_path)
    np.testing.assert_equal(arrays, arrays_of(dense, layout, untidy=True))


@given(
    st.sampled_from(["csr", "csc"]),
    st.sampled_from(["memory", "plain.h5", "gzip.h5"]),
    st.sampled_from(["u1", ">i2", "i8", "f4", ">f8"]),
    st.sampled_from(["u2", "i4", ">i4", "i8", "u8"]),
    st.data(),
)
def test_blocks_of_any_size_make_up_the_matrix(
    tmp_path_factory, layout, storage, dtype, index_dtype, data
):
    sizes = st.integers(1, 40)
    dense = counts(data.draw(sizes), data.draw(st.integers(1, 9)), data.draw(sizes))
    arrays = arrays_of(dense, layout, data.draw(st.booleans()))
    arrays = {key: a.astype(dtype if key == "data" else index_dtype) for key, a in arrays.items()}
    folder = tmp_path_factory.getbasetemp()
    source = streampca.open(store(folder, storage, layout, dense.shape, arrays, data.draw(sizes)))
    start, limits = (
        data.draw(st.integers(0, len(dense) - 1)),
        Limits(*sorted(map(data.draw, [sizes] * 2))),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse_parts, "SCAN_ENTRIES", data.draw(sizes))
        patch.setattr(sparse_parts, "ROW_BINS", data.draw(sizes))
        blocks = source.blocks((start, len(dense)), limits, Workspace(), ReadCounts())
        found = np.vstack([block.data.toarray() for block in blocks])
    np.testing.assert_array_equal(found, dense[start:])


@each_layout
@pytest.mark.parametrize("solver", ["covariance", "incremental", "krylov", "gram"])
def test_every_solver_with_chosen_samples(tmp_path, layout, solver):
    dense, samples = counts(), [149, 3, 3, *range(20, 120, 2), 0]
    path = store(tmp_path, "gzip.h5", layout, dense.shape, arrays_of(dense, layout, untidy=True))
    assert_reads(path, dense[samples], samples=samples, fit={"solver": solver})


@each_layout
def test_columns_as_samples_and_stacks_with_dense_files(tmp_path, both_routes, layout):
    dense = counts()
    path = store(tmp_path, "gzip.h5", layout, dense.shape, arrays_of(dense, layout))
    assert_reads(path, dense.T, sample_axes=1)
    np.save(tmp_path / "more.npy", dense[:20])
    assert_reads([path, tmp_path / "more.npy"], np.vstack([dense, dense[:20]]))


@each_layout
def test_a_file_with_no_entries_in_a_stack(tmp_path, layout):
    dense = counts()
    empty = store(tmp_path, "gzip.h5", layout, (9, 12), arrays_of(np.zeros((9, 12)), layout))
    full = store(tmp_path, "x.zarr", layout, dense.shape, arrays_of(dense, layout))
    assert_reads([empty, full], np.vstack([np.zeros((9, 12)), dense]))


def test_repeated_entries_do_not_wrap(tmp_path):
    arrays = {"data": np.uint8([200, 200, 9]), "indices": [0, 0, 1], "indptr": [0, 2, 3, 3]}
    path = store(tmp_path, "plain.h5", "csr", (3, 2), arrays)
    assert_reads(path, [[400, 0], [0, 9], [0, 0]], 2)


def test_csc_under_tight_memory_is_scanned_several_times(tmp_path):
    dense = np.tile(counts(1000, 12), (300, 1))
    path = store(tmp_path, "plain.h5", "csc", dense.shape, arrays_of(dense, "csc"))
    assert streampca.fit(path, 3).info_.passes == 1
    assert assert_reads(path, dense, fit={"memory": "48MB"}).info_.passes > 2


DAMAGE = {
    "index too large": ("indices", 5, 150, "index 150 is outside"),
    "negative index": ("indices", -1, -1, "index -1 is outside"),
    "index that wraps in 32 bits": ("indices", 7, 2**32, f"index {2**32} is outside"),
    "falling indptr": ("indptr", 9, 1, "indptr"),
    "indptr past the end": ("indptr", -1, 10**12, "indptr"),
    "negative indptr": ("indptr", 3, -5, "indptr"),
    "indptr that counts from 1": ("indptr", 0, 1, "indptr"),
}


@each_layout
@pytest.mark.parametrize("storage", ["memory", "gzip.h5"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_no_index_is_trusted(tmp_path, both_routes, storage, layout, damage):
    dense, (name, position, value, message) = counts(), DAMAGE[damage]
    arrays = arrays_of(dense, layout)
    arrays[name] = arrays[name].astype(np.int64)
    arrays[name][position] = value
    data = store(tmp_path, storage, layout, dense.shape, arrays)
    pca = streampca.fit(dense, 2)
    calls = [streampca.fit, streampca.stats, pca.transform, pca.partial_fit]
    for call in [*calls, lambda data: streampca.fit(data, 2, solver="gram")]:
        with pytest.raises(ValueError, match=message) as caught:
            call(data)
        assert isinstance(caught.value, streampca.StreamPCAError)
        assert storage == "memory" or storage in str(caught.value)
    assert pca.n_samples_seen_ == len(dense)


@pytest.mark.parametrize("name", ["data", "indices", "indptr"])
def test_arrays_that_do_not_make_a_matrix(tmp_path, name):
    arrays = arrays_of(counts(), "csr")
    short = store(tmp_path, "plain.h5", "csr", (150, 12), arrays | {name: arrays[name][:-1]})
    with pytest.raises(ValueError, match="do not make a sparse matrix of shape"):
        streampca.fit(short)
    other = arrays[name].astype(complex if name == "data" else float)
    with pytest.raises(ValueError, match="complex numbers" if name == "data" else "not integers"):
        streampca.fit(store(tmp_path, "plain.h5", "csr", (150, 12), arrays | {name: other}))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("member", ["data", "indices"])
def test_sparse_anndata_zarr_with_a_lost_chunk_is_refused(tmp_path, member):
    """A CSR AnnData in Zarr, with one chunk of X/data or X/indices deleted."""
    path = tmp_path / "cells.zarr"
    anndata.AnnData(scipy.sparse.csr_matrix(sample())).write_zarr(path)
    group = zarr.open_group(path / "X", use_consolidated=False)
    group.create_array(member, data=group[member][:], chunks=(360,), overwrite=True)
    assert_fits(path, sample())
    (path / "X" / member / "c" / "1").unlink()
    assert_refused(path)


@each_layout
@pytest.mark.parametrize("name", ["data", "indices", "indptr"])
@pytest.mark.parametrize(("length", "lost"), [(1, 0), (1, 1), (10**4, 0)])
def test_a_lost_zarr_chunk(tmp_path, layout, name, length, lost):
    dense = counts()
    path = store(tmp_path, "x.zarr", layout, dense.shape, arrays_of(dense, layout), length)
    (path / f"X/{name}/c/{lost}").unlink()
    assert_refused(path, f"X/{name}: entries .* have no stored chunk")


@pytest.mark.parametrize("name", ["data", "indices"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_an_unwritten_hdf5_chunk(tmp_path, name, compression):
    arrays = arrays_of(counts(), "csr")
    path = store(tmp_path, "plain.h5", "csr", (150, 12), arrays)
    with h5py.File(path, "r+") as file:
        del file["X"][name]
        whole, options = arrays[name], {"chunks": (50,), "compression": compression}
        file["X"].create_dataset(name, whole.shape, whole.dtype, **options)[:100] = whole[:100]
    assert_refused(path, f"X/{name}: entries 100 to 149 have no stored chunk")


def test_chunks_of_zeros_that_a_whole_matrix_leaves_out(tmp_path):
    dense = counts()
    dense[:60], dense[20:60, 0] = 0, np.arange(1, 41)
    path = store(tmp_path, "x.zarr", "csr", dense.shape, arrays_of(dense, "csr"), 10)
    assert not (path / "X/indptr/c/0").exists() and not (path / "X/indices/c/1").exists()
    assert_reads(path, dense)


def test_stored_zeros_are_read_once_they_are_declared(tmp_path):
    arrays = arrays_of(counts(), "csr")
    arrays["data"][:60] = 0
    path = store(tmp_path, "x.zarr", "csr", (150, 12), arrays)
    assert_refused(path, 'unwritten="fill"')
    expected = scipy.sparse.csr_array(tuple(arrays.values()), (150, 12)).toarray()
    assert_reads(path, expected, unwritten="fill")

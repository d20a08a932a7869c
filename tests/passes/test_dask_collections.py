"""Dask arrays and DataFrames as data, on local threads. test_cluster.py runs them on workers."""

import collections

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import assert_accurate, planted
from surroundings import OUTPUT_SUFFIXES, assert_scores, load, store

import streampca

DATA = planted(400, 12)
DATA[DATA < 2.5] = 0
KEPT = DATA[:, 0] > 1
NAMES = [f"f{at}" for at in range(12)]


def chunked(chunks=(70, 12)):
    return da.from_array(DATA, chunks)


def frame(parts=5):
    return dd.from_pandas(pd.DataFrame(DATA, columns=NAMES), parts)


def filtered(array):
    return array[array[:, 0] > 1]


# Each collection, and its values.
COLLECTIONS = {
    "one chunk": (lambda: chunked(-1), DATA),
    "narrow chunks": (lambda: chunked((150, 5)), DATA),
    "empty chunks": (lambda: chunked(((0, 1, 250, 0, 149, 0), (4, 0, 8))), DATA),
    "unknown length": (lambda: filtered(chunked((70, 5))), DATA[KEPT]),
    "unknown and empty": (lambda: chunked()[da.arange(400, chunks=70) > 150], DATA[151:]),
    "csr": (lambda: chunked().map_blocks(scipy.sparse.csr_matrix), DATA),
    "narrow csc": (lambda: chunked((150, 5)).map_blocks(scipy.sparse.csc_array), DATA),
    "coo": (lambda: chunked().map_blocks(scipy.sparse.coo_array), DATA),
    "masked": (lambda: da.ma.masked_array(chunked(), False), DATA),
    "integers": (lambda: (10 * chunked()).astype(np.uint8), (10 * DATA).astype(np.uint8)),
    "frame": (frame, DATA),
    "filtered frame": (lambda: frame().query("f0 > 1"), DATA[KEPT]),
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_fit_and_lazy_transform(kind, both_routes):
    make, values = COLLECTIONS[kind]
    pca = streampca.fit(make(), 4, n_jobs=2)
    assert_accurate(pca, values)
    assert (pca.n_samples_seen_, pca.info_.passes) == (len(values), 1)
    scores = pca.transform(make())
    assert isinstance(scores, da.Array)
    assert_scores(scores.compute(), pca, values)


@pytest.mark.parametrize("solver", ["incremental", "krylov", "gram"])
@pytest.mark.parametrize("kind", ["empty chunks", "narrow csc", "unknown length"])
def test_every_solver(kind, solver):
    make, values = COLLECTIONS[kind]
    assert_accurate(streampca.fit(make(), 4, solver=solver), values)


def test_each_chunk_is_computed_once_a_pass():
    counts = collections.Counter()

    def counted(block, block_id):
        counts[block_id] += 1
        return block

    array = chunked((70, 5)).map_blocks(counted, meta=np.empty((0, 0)))
    for data in (array, filtered(array)):
        for options, passes in (({}, 1), ({"scale": True, "clip": 2}, 2)):
            counts.clear()
            pca = streampca.fit(data, 4, **options)
            assert list(counts.values()) == [passes] * 18 and pca.info_.passes == passes
        counts.clear()
        scores = pca.transform(data)
        streampca.plan(data)
        assert not counts
        scores.compute()
        assert list(counts.values()) == [1] * 18


@pytest.mark.parametrize("axes", [(0,), (2,), (0, 2), (2, 1)], ids=str)
def test_more_than_two_axes(axes):
    cube = DATA.reshape(20, 15, 16)
    matrix = np.moveaxis(cube, axes, range(len(axes)))
    matrix = matrix.reshape(np.prod(matrix.shape[: len(axes)]), -1)
    array = da.from_array(cube, (7, 6, 9))
    for solver in ("covariance", "gram"):
        pca = streampca.fit(array, 4, sample_axes=axes, solver=solver)
        assert_accurate(pca, matrix)
    assert_scores(pca.transform(array, sample_axes=axes).compute(), pca, matrix)


@pytest.mark.parametrize("samples", [slice(90, 200, 3), [200, 5, 71, 5, 140, 9]], ids=str)
@pytest.mark.parametrize("kind", ["narrow chunks", "unknown length"])
def test_chosen_samples(kind, samples):
    make, values = COLLECTIONS[kind]
    pca = streampca.fit(make(), 3, samples=samples)
    assert_accurate(pca, values[samples])
    assert_scores(pca.transform(make(), samples=samples).compute(), pca, values[samples])


@pytest.mark.parametrize("kind", ["array", "series", "chosen"])
def test_lazy_weights(kind):
    weights = np.arange(400) % 3
    lazy = da.from_array(weights, 90)
    if kind == "chosen":
        padded = da.concatenate([lazy[:7], lazy])
        lazy = streampca.open(padded, sample_axes=0, samples=slice(7, None))
    elif kind == "series":
        lazy = dd.from_dask_array(lazy)
    assert_accurate(streampca.fit(frame(), 4, sample_weight=lazy), np.repeat(DATA, weights, axis=0))


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_out_is_written_at_once(suffix, tmp_path):
    pca, (make, values) = streampca.fit(DATA, 4), COLLECTIONS["unknown and empty"]
    assert_scores(load(pca.transform(make(), out=tmp_path / f"s{suffix}")), pca, values)


def test_the_other_methods():
    pca = streampca.StreamingPCA(4).partial_fit(chunked()[:100]).partial_fit(filtered(chunked()))
    assert_accurate(pca, np.vstack([DATA[:100], DATA[KEPT]]))
    back, errors = pca.inverse_transform(pca.transform(frame())), pca.reconstruction_error(frame())
    back, errors = dask.compute(back, errors)
    np.testing.assert_allclose(errors, ((DATA - back) ** 2).sum(axis=1), rtol=1e-6)
    np.testing.assert_allclose(streampca.stats(frame()).var, DATA.var(axis=0, ddof=1))
    assert_scores(pca.transform(iter([filtered(chunked())])), pca, DATA[KEPT])


def test_a_frames_columns_are_matched_by_name():
    pca = streampca.fit(frame(), 4)
    assert list(pca.feature_names_in_) == NAMES
    assert_scores(pca.transform(frame()[NAMES[::-1]]).compute(), pca, DATA)


@pytest.mark.parametrize("kind", ["narrow chunks", "unknown length", "frame"])
def test_a_checkpoint_resumes(kind, tmp_path):
    make, values = COLLECTIONS[kind]
    options = {"checkpoint": tmp_path / "fit.ckpt", "n_jobs": 1, "scale": True, "clip": 2}
    with pytest.raises(ZeroDivisionError):
        streampca.fit(make(), 4, progress=lambda n, _: 1 / (n <= len(values)), **options)
    pca = streampca.fit(make(), 4, **options)
    assert_accurate(pca, values, scale=True, clip=2)
    assert pca.info_.passes <= 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda block: block[:-1], "made a chunk of (69|49) × 12, but declares (70|50) × 12"),
        (lambda block: scipy.sparse.csr_array(block[:, :5]), "× 5, but declares"),
        (lambda block: block.astype(complex), "complex128"),
        (lambda block: np.where(block == DATA[333, 0], np.inf, block), "row 333"),
    ],
)
def test_bad_chunks(spoil, message):
    with pytest.raises(streampca.DataError, match=message):
        streampca.fit(chunked().map_blocks(spoil, meta=np.empty((0, 0))), 4)


def test_a_store_that_has_gone_is_not_read_as_zeros(tmp_path):
    source = streampca.open(da.from_zarr(store(tmp_path / "x.zarr", DATA)))
    (tmp_path / "x.zarr").rename(tmp_path / "moved.zarr")
    with pytest.raises(FileNotFoundError, match="x.zarr"):
        streampca.fit(source)


def test_bad_shapes():
    with pytest.raises(ValueError, match="unknown width"):
        streampca.fit(filtered(chunked()).T)
    with pytest.raises(streampca.StreamPCAError, match="rows"):
        streampca.fit(chunked()[chunked()[:, 0] > 1e9], 2)

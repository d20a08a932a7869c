"""Data that is rewritten in place while a call reads it, or before a checkpoint is resumed."""

import numpy as np
import pytest
import zarr
from servers import http_server
from storage_checks import assert_fits, assert_refused, sample
from surroundings import store

import streampca
from streampca.storage import checksums


def after_one_pass(array, values, rows=None):
    """A progress callback that rewrites an array, once, when all its rows have been read."""
    pending = [values]

    def rewrite(done, total):
        if done >= (rows or array.shape[0]) and pending:
            array[:] = pending.pop()

    return rewrite


def test_zarr_rewritten_between_the_passes_of_a_clipped_fit_is_refused(tmp_path):
    """A Zarr array that gets other values after the first of the two passes that `clip` needs."""
    array = zarr.create_array(tmp_path / "x.zarr", data=sample(), chunks=(40, 12))
    rewrite = after_one_pass(array, 3 * sample(seed=1))
    assert_refused(tmp_path / "x.zarr", scale=True, clip=10, progress=rewrite)


def test_zarr_reordered_between_the_passes_of_a_gram_fit_is_refused(tmp_path):
    """A Zarr array whose rows are reversed after the first pass, which keeps each column's sums."""
    array = zarr.create_array(tmp_path / "x.zarr", data=sample(40, 300), chunks=(40, 100))
    rewrite = after_one_pass(array, array[:][::-1])
    assert_refused(tmp_path / "x.zarr", solver="gram", progress=rewrite)


ROUTES = {
    "clip": {"scale": True, "clip": 2},
    "chosen": {"scale": True, "clip": 2, "samples": np.arange(120) % 60 < 50},
    "gram": {"solver": "gram"},
    "incremental": {"solver": "incremental", "scale": True, "sketch_size": 5},
    "fit_transform": {},
}
LAYOUTS = {
    "plain": {},
    "sharded": {"shards": (80, 12)},
    "library": {"compressors": [zarr.codecs.GzipCodec()] * 2},
}


def swap_two_rows(path, rows=120):
    """A progress callback whose change no moment shows."""
    array = zarr.open_array(path)
    return after_one_pass(array, array[:][[1, 0, *range(2, array.shape[0])]], rows)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_notices(tmp_path, route, layout):
    path = store(tmp_path / "x.zarr", sample(), 40, **LAYOUTS[layout])
    options = dict(ROUTES[route])
    samples = options.pop("samples", None)
    rewrite = swap_two_rows(path, 120 if samples is None else samples.sum())
    with pytest.raises(streampca.ReadError, match="x.zarr changed between two reads"):
        streampca.StreamingPCA(3, **options).fit_transform(path, samples=samples, progress=rewrite)


def test_krylov_notices_and_its_cache_never_mixes_versions(tmp_path):
    data = sample(120, 100)
    path = store(tmp_path / "x.zarr", data, 40, compressors=None)
    assert_refused(path, "changed between", solver="krylov", progress=swap_two_rows(path))
    array = zarr.create_array(tmp_path / "cached.zarr", data=data)
    assert_fits(array, data, solver="krylov", progress=after_one_pass(array, 2 * data))


def test_a_store_with_more_chunks_than_are_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MOST_KEPT", 1)
    path = store(tmp_path / "x.zarr", sample(), 4)
    assert_refused(path, "changed between", scale=True, clip=2, progress=swap_two_rows(path))


@pytest.mark.parametrize("suffix", [".zarr", ".npy", ".h5"])
def test_on_a_server_that_gives_no_stamps(tmp_path, suffix):
    path, pending = store(tmp_path / f"x{suffix}", sample(), 40), [sample()[::-1]]

    def rewrite(done, total):
        if done >= 120 and pending:
            store(path, pending.pop(), 40)

    with http_server(tmp_path) as server:
        server.fault = lambda request, name: "no stamps"
        url = f"{server.url}/x{suffix}"
        assert_refused(url, "changed between", scale=True, clip=2, progress=rewrite)


@pytest.mark.parametrize("fault", [None, "no stamps"])
def test_a_checkpoint_of_a_store_over_http(tmp_path, fault):
    array = zarr.create_array(tmp_path / "x.zarr", data=sample(), chunks=(40, 12), compressors=None)
    with http_server(tmp_path) as server:
        server.fault, url = lambda request, name: fault, f"{server.url}/x.zarr"
        for name in "ab":
            with pytest.raises(ZeroDivisionError):
                streampca.fit(url, 3, checkpoint=tmp_path / name, progress=lambda *_: 1 / 0)
        assert_fits(url, sample(), checkpoint=tmp_path / "a")
        array[0] = 0
        assert_refused(url, "other data", checkpoint=tmp_path / "b")

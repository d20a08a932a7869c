"""`out=`, progress, Ctrl-C and BLAS threads: what a pass leaves behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import zarr
from reference import planted
from surroundings import OUTPUT_SUFFIXES, assert_scores, blas_threads, load, store

import streampca
from streampca.outputs import arrays
from streampca.passes import budgets

DATA = planted(3000, 16)
OLD = np.arange(400.0).reshape(200, 2)

each_format = pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("input") / "x.zarr", DATA, 70)


@pytest.fixture(scope="module")
def pca():
    return streampca.fit(DATA, 8)


@pytest.fixture(autouse=True)
def many_pieces(monkeypatch):
    """Many blocks and output chunks, which do not line up, on several threads."""
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 2**13)
    monkeypatch.setattr(budgets, "BLOCK_BYTES", 2**13)
    monkeypatch.setattr(budgets, "PARALLEL_WORK", 0)


def assert_only_the_old_output(out):
    np.testing.assert_array_equal(load(out), OLD)
    assert os.listdir(out.parent) == [out.name]


@each_format
def test_each_method_streams_what_it_would_return(pca, path, tmp_path, suffix):
    scores = pca.transform(path, n_jobs=3)
    assert_scores(scores, pca, DATA)
    methods = {pca.transform: path, pca.reconstruction_error: path, pca.inverse_transform: scores}
    for method, data in methods.items():
        out = tmp_path / "new folder" / f"{method.__name__}{suffix}"
        assert method(data, out=out, n_jobs=3) == out
        np.testing.assert_allclose(load(out), method(data), atol=1e-10)
    assert len(os.listdir(out.parent)) == 3


@each_format
@pytest.mark.parametrize(
    "samples", [slice(5, None, 7), slice(None, None, -1), [9, 2000, 3, 3], slice(0, 0)], ids=str
)
def test_chosen_samples_come_in_the_order_asked(pca, path, tmp_path, suffix, samples):
    out = pca.transform(path, out=tmp_path / f"s{suffix}", samples=samples, n_jobs=3)
    assert_scores(load(out), pca, DATA[samples])
    assert_scores(pca.transform(path, samples=samples), pca, DATA[samples])


@each_format
def test_batches_of_float32(pca, tmp_path, suffix):
    single = DATA.astype(np.float32)
    scores = load(pca.transform(iter(np.split(single, [1, 1, 900])), out=tmp_path / f"s{suffix}"))
    assert scores.dtype == np.float32
    assert_scores(scores, pca, single)


@each_format
def test_only_overwrite_replaces(pca, tmp_path, suffix):
    out = tmp_path / f"s{suffix}"
    store(out, OLD)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pca.transform(DATA, out=out)
    assert_only_the_old_output(out)
    assert_scores(load(pca.transform(DATA, out=out, overwrite=True)), pca, DATA)
    assert os.listdir(tmp_path) == [out.name]


def test_a_file_that_appears_during_the_pass_is_kept(pca, tmp_path):
    out = tmp_path / "s.npy"
    with pytest.raises(FileExistsError):
        pca.transform(DATA, out=out, n_jobs=1, progress=lambda *_: store(out, OLD))
    assert_only_the_old_output(out)


def test_bad_targets(pca, tmp_path):
    (tmp_path / "photos.zarr").mkdir()
    (tmp_path / "photos.zarr/cat.jpg").write_text("cat")
    with pytest.raises(FileExistsError, match="not a Zarr store"):
        pca.transform(DATA, out=tmp_path / "photos.zarr", overwrite=True)
    with pytest.raises(streampca.WriteError, match="s.npy could not be written"):
        pca.transform(DATA, out=tmp_path / "photos.zarr/cat.jpg/s.npy")
    with pytest.raises(ValueError, match="must end in"):
        pca.transform(DATA, out=tmp_path / "s.xlsx")
    with pytest.raises(ValueError, match="local or shared disk"):
        pca.transform(DATA, out="memory://s.zarr")
    assert (tmp_path / "photos.zarr/cat.jpg").read_text() == "cat"


@each_format
def test_an_input_is_never_replaced(pca, tmp_path, suffix):
    import dask.array as da

    name = store(tmp_path / f"x{suffix}", DATA, 1000)
    (link := tmp_path / f"link{suffix}").symlink_to(name)
    opener = {".zarr": zarr.open, ".h5": lambda name: h5py.File(name)["x"]}
    handle = opener.get(suffix, lambda name: np.load(name, mmap_mode="r"))(name)
    ways = [name, link, [DATA, name], iter([DATA, name]), str(tmp_path / "x*"), handle]
    if suffix != ".npy":
        ways.append(da.from_zarr(name) + 1 if suffix == ".zarr" else da.from_array(handle))
    for data in ways:
        with pytest.raises(FileExistsError, match="would change the input"):
            pca.transform(data, out=name, overwrite=True)
    with pytest.raises(FileExistsError, match="would change the input"):
        pca.transform(name, out=link, overwrite=True)
    np.testing.assert_array_equal(load(name), DATA)


def test_nor_a_group_that_holds_the_input_nor_the_weights(pca, tmp_path):
    zarr.create_group(tmp_path / "g.zarr").create_array("x", data=DATA)
    weights = store(tmp_path / "w.npy", np.ones(len(DATA)))
    with pytest.raises(FileExistsError, match="would change the input"):
        pca.transform(tmp_path / "g.zarr/x", out=tmp_path / "g.zarr", overwrite=True)
    with pytest.raises(FileExistsError, match="would change the input"):
        streampca.StreamingPCA().fit_transform(
            DATA, sample_weight=weights, out=weights, overwrite=True
        )
    assert load(weights).shape == (len(DATA),)


@contextmanager
def disk_that_fills_at(size):
    """The kernel refuses to write past `size` bytes of any file, as a full disk does."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@posix
@each_format
@pytest.mark.parametrize("room", [50, 6000])
@pytest.mark.parametrize("given", [np.asarray, lambda data: iter([data])], ids=["array", "batches"])
def test_a_full_disk(pca, tmp_path, suffix, room, given):
    out = tmp_path / f"s{suffix}"
    store(out, OLD)
    refusal = pytest.raises(streampca.WriteError, match=f"s{suffix} could not be written")
    with refusal, disk_that_fills_at(room):
        pca.transform(given(DATA), out=out, overwrite=True, n_jobs=2)
    assert_only_the_old_output(out)


@posix
@pytest.mark.parametrize("room", [50, 3000, 100_000, 386_000])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_full_disk_under_netcdf(tmp_path, room, axis):
    data, out = DATA.T if axis else DATA, tmp_path / "x.nc"
    pca = streampca.fit(data, 2, sample_axes=axis)
    out.write_text("old")
    with pytest.raises(streampca.WriteError, match="x.nc could not"), disk_that_fills_at(room):
        pca.reconstruct(data, out=out, overwrite=True)
    assert os.listdir(tmp_path) == ["x.nc"] and out.read_text() == "old"


@each_format
def test_bad_data_midway_leaves_the_old_output(pca, tmp_path, suffix):
    out, data = tmp_path / f"s{suffix}", DATA.copy()
    store(out, OLD)
    data[2900, 3] = np.inf
    with pytest.raises(ValueError, match="2900"):
        pca.transform(data, out=out, overwrite=True, n_jobs=2)
    assert_only_the_old_output(out)


KILLED_WRITER = """
import os, signal, sys
import numpy as np
import streampca

data = np.random.default_rng(0).random((200_000, 8))
def die(done, total):
    if done > total / 2:
        os.kill(os.getpid(), signal.SIGKILL)
streampca.fit(data[:99]).transform(data, out=sys.argv[1], overwrite=True, progress=die)
"""


@posix
@each_format
def test_a_killed_writer(tmp_path, suffix):
    out = store(tmp_path / f"s{suffix}", OLD)
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, out]).returncode == -signal.SIGKILL
    np.testing.assert_array_equal(load(out), OLD)
    (left,) = set(os.listdir(tmp_path)) - {f"s{suffix}"}
    assert left.startswith(".") and left.endswith(".partial")


@each_format
@pytest.mark.parametrize("options", [{"solver": "krylov"}, {"scale": True, "clip": 2}], ids=str)
def test_a_file_replaced_between_passes(tmp_path, suffix, options):
    name = store(tmp_path / f"x{suffix}", DATA)
    other = store(tmp_path / f"other{suffix}", DATA[::-1] * 2)
    out = tmp_path / "out" / "s.npy"
    out.parent.mkdir()
    store(out, OLD)

    def replace_after_a_pass(done, total):
        if done >= len(DATA) and os.path.exists(other):
            os.rename(name, tmp_path / "gone")
            os.rename(other, name)

    with pytest.raises(streampca.ReadError, match=f"x{suffix}.* changed"):
        streampca.StreamingPCA(2, **options).fit_transform(
            name, out=out, overwrite=True, progress=replace_after_a_pass
        )
    assert_only_the_old_output(out)


@posix
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_ctrl_c_stops_a_pass(tmp_path, n_jobs):
    data, out, seen = np.tile(DATA, (20, 1)), tmp_path / "s.zarr", []
    store(out, OLD)
    threads, main = set(threading.enumerate()), threading.get_ident()

    def interrupt(done, total):
        seen.append(done)
        if len(seen) == 3:
            signal.pthread_kill(main, signal.SIGINT)
        time.sleep(0.02)

    pca = streampca.fit(DATA, 2)
    for call in (pca.fit, lambda data, **run: pca.transform(data, out=out, overwrite=True, **run)):
        seen.clear()
        with pytest.raises(KeyboardInterrupt):
            call(data, n_jobs=n_jobs, progress=interrupt)
        assert seen[-1] < len(data) / 4
    assert pca.n_samples_seen_ == len(DATA)
    assert_only_the_old_output(out)
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "call",
    [
        lambda path, **run: streampca.fit(path, 3, **run),
        lambda path, **run: streampca.fit(path, 3, solver="krylov", scale=True, **run),
        lambda path, **run: streampca.fit(path, 3, solver="gram", samples=slice(200), **run),
        lambda path, **run: streampca.fit(path, 3, scale=True, clip=2, **run),
        lambda path, **run: streampca.fit(iter([path, path]), 3, **run),
        lambda path, **run: streampca.stats(path, **run),
        lambda path, **run: streampca.fit(DATA, 3).transform(path, **run),
    ],
)
def test_progress_rises_and_ends_at_the_total(path, call):
    reports = []
    call(path, n_jobs=3, progress=lambda *report: reports.append(report))
    done = [count for count, _ in reports]
    assert len(done) > 1 and done == sorted(done)
    assert all(total is None or count <= total for count, total in reports)
    assert reports[-1][0] == reports[-1][1] > 0


def test_a_bar_is_drawn_only_when_it_is_wanted(path, capsys):
    streampca.fit(path)
    assert capsys.readouterr() == ("", "")
    streampca.fit(path, progress=True)
    assert "100%" in capsys.readouterr().err


def test_blas_threads_are_restored_after_overlapping_fits(path):
    first_began, second_began, during = threading.Event(), threading.Event(), set()

    def first(done, total):
        first_began.set()
        assert second_began.wait(30)

    def second(done, total):
        second_began.set()
        earlier.result(30)  # the fit that began first also ends first
        during.update(blas_threads() if done < total else ())

    before = max(blas_threads())
    try:
        blas_threads(3)
        with ThreadPoolExecutor(1) as pool:
            earlier = pool.submit(streampca.fit, path, n_jobs=2, progress=first)
            assert first_began.wait(30)
            streampca.fit(path, n_jobs=2, progress=second)
            assert blas_threads() == {3} and max(during) < 3
    finally:
        blas_threads(before)

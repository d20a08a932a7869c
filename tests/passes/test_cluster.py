"""Passes on a real Dask cluster of worker processes."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster
from reference import assert_accurate, planted
from servers import http_server
from surroundings import OUTPUT_SUFFIXES, assert_scores, blas_threads, load, store, until
from test_checkpoint import CASES, stop, stored
from test_dask_collections import COLLECTIONS
from test_rewritten_data import after_one_pass

import streampca
from streampca.outputs import arrays, mapping
from streampca.passes import graph

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals")

DATA = planted(3200, 20)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="2GB",
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path_factory.mktemp("dask"),
    )
    # Entering a client would make it the active one for every other test.
    with cluster, closing(Client(cluster, set_as_default=False)) as client:
        yield client


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return store(tmp_path_factory.mktemp("input") / "x.zarr", DATA, 50)


def workers(client):
    return set(client.nthreads())


def task_count(client):
    return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def logging_to(log):
    """A step that changes nothing, and notes the process and the rows of each block."""

    def step(block):
        with open(log, "a") as file:
            print(os.getpid(), block.shape[0], file=file)
        return block

    return step


def logged(log):
    return np.loadtxt(log, int, ndmin=2).T


@pytest.mark.parametrize("case", CASES)
def test_every_solver(client, tmp_path, case):
    data, options, expected, reference = CASES[case]
    path, before = stored(tmp_path, data), tasks_run(client)
    assert_accurate(streampca.fit(path, 3, client=client, **options), expected, **reference)
    assert tasks_run(client) > before


def test_the_same_call_gives_the_same_bits(client, path):
    first, second = (streampca.fit(path, 3, client=client).components_ for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_workers_read_each_row_once_and_nothing_is_left_on_them(client, path, tmp_path):
    reports, log = [], tmp_path / "log"
    streampca.fit(
        path, 3, preprocess=logging_to(log), client=client, progress=lambda *r: reports.append(r)
    )
    processes, rows = logged(log)
    assert set(processes) == set(client.run(os.getpid).values()) and rows.sum() == len(DATA)
    assert len(reports) > 2 and reports == sorted(reports) and reports[-1] == (3200, 3200)
    until(lambda: task_count(client) == 0)


def test_the_active_client_is_used_unless_refused(client, path):
    with client.as_current():
        assert "Dask cluster" in streampca.plan(path).workers
        assert "local" in streampca.plan(path, client=False).workers
        assert "local" in streampca.plan(DATA).workers
    assert "local" in streampca.plan(path).workers


def test_a_fit_inside_a_task_stays_on_its_worker(client, path):
    fits = client.map(lambda count: streampca.fit(path, count), [2, 3], pure=False)
    for fit in fits:
        assert_accurate(fit.result(60), DATA)


def test_the_budget_follows_the_workers_memory(client, tmp_path):
    zarr.create_array(tmp_path / "x.zarr", shape=(10**5, 6000), chunks=(100, 6000), dtype="f4")
    with pytest.raises(MemoryError, match="on each worker.*500 MB"):
        streampca.plan(tmp_path / "x.zarr", 3, solver="covariance", client=client)


def test_blas_has_one_thread_in_a_task(client, path):
    def as_values(block):
        return np.full_like(block, max(blas_threads()))

    client.run(blas_threads, 2)
    assert (streampca.stats(path, preprocess=as_values, client=client).max == 1).all()
    assert list(client.run(blas_threads).values()) == [{2}, {2}]
    client.run(blas_threads, 1)


@pytest.mark.parametrize("suffix", [None, *OUTPUT_SUFFIXES])
@pytest.mark.parametrize("samples", [slice(None), slice(None, 7, -3)], ids=["all", "reversed"])
def test_transform(client, path, tmp_path, monkeypatch, suffix, samples):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 2**12)
    pca, out = streampca.fit(DATA, 3), suffix and tmp_path / f"s{suffix}"
    result = pca.transform(path, out=out, samples=samples, client=client)
    assert_scores(load(result) if suffix else result, pca, DATA[samples])


def test_a_single_writer_takes_the_rows_in_rounds(client, path, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "CHUNK_BYTES", 2**14)
    monkeypatch.setattr(mapping, "OVERHEAD", 2**60)
    pca = streampca.fit(DATA, 3)
    assert_scores(load(pca.transform(path, out=tmp_path / "s.h5", client=client)), pca, DATA)


def test_weights_and_regression(client, path, tmp_path):
    weights = np.arange(len(DATA)) % 3
    for given in (weights, store(tmp_path / "w.zarr", weights, 333)):
        pca = streampca.fit(path, 3, sample_weight=given, client=client)
        assert_accurate(pca, np.repeat(DATA, weights, axis=0))
    line = streampca.regress(path, DATA @ np.arange(20) + 5, client=client)
    np.testing.assert_allclose(line.coef_, np.arange(20), atol=1e-6)


@pytest.mark.parametrize("kind", ["empty chunks", "unknown length", "narrow csc", "frame"])
def test_dask_collections(client, tmp_path, kind):
    make, values = COLLECTIONS[kind]
    pca = streampca.fit(make(), 4, client=client)
    assert_accurate(pca, values)
    assert_scores(client.compute(pca.transform(make())).result(), pca, values)
    assert_scores(load(pca.transform(make(), out=tmp_path / "s.zarr", client=client)), pca, values)


def test_chunks_are_computed_once_a_pass_and_persisted_ones_not_again(client, tmp_path):
    (make, values), log = COLLECTIONS["narrow chunks"], tmp_path / "log"
    array = make().map_blocks(logging_to(log), meta=np.empty((0, 0)))
    streampca.fit(array, 4, client=client)
    assert len(logged(log)[0]) == array.npartitions
    log.unlink()
    persisted = client.persist(array)
    for solver in ("krylov", "gram"):
        assert_accurate(streampca.fit(persisted, 4, solver=solver, client=client), values)
    assert len(logged(log)[0]) == array.npartitions


def test_a_remote_store_that_fails_some_requests(client, path):
    seen = set()
    with http_server(os.path.dirname(path)) as server:
        server.fault = lambda request, name: None if name in seen else seen.add(name) or 503
        assert_accurate(streampca.fit(f"{server.url}/x.zarr", 3, client=client), DATA)


def test_a_changed_file_is_read_anew(client, tmp_path):
    for data in (DATA, DATA[::-1] ** 2):
        assert_accurate(streampca.fit(store(tmp_path / "x.npy", data), 3, client=client), data)


def test_bad_data_is_the_same_error_as_on_threads(client, tmp_path):
    data = DATA.copy()
    data[2900, 3] = np.inf
    with pytest.raises(streampca.DataError, match="2900"):
        streampca.fit(store(tmp_path / "x.npy", data), client=client)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_a_worker_that_cannot_see_the_path(client, tmp_path, monkeypatch, suffix):
    store(tmp_path / f"x{suffix}", DATA)
    old = store(tmp_path / "s.zarr", DATA[:200, :2])
    monkeypatch.chdir(tmp_path)
    private = f"/proc/self/cwd/x{suffix}"  # leads elsewhere in every other process
    pca = streampca.fit(private, 3)
    with pytest.raises(FileNotFoundError, match=private) as caught:
        pca.transform(private, out=old, overwrite=True, unwritten="fill", client=client)
    assert any(address in str(caught.value) for address in workers(client))
    np.testing.assert_array_equal(load(old), DATA[:200, :2])


def test_ctrl_c_stops_the_tasks_on_the_workers(client, tmp_path):
    path, log = store(tmp_path / "x.npy", np.ones((2**23, 1), np.uint8)), tmp_path / "log"
    note, main = logging_to(log), threading.get_ident()

    def slowly(block):
        time.sleep(0.2)
        return note(block)

    def busy(dask_worker):
        return dask_worker.state.executing_count

    def interrupt():
        until(log.exists)
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(path, preprocess=slowly, client=client)
    until(lambda: not any(client.run(busy).values()))
    assert logged(log)[1].sum() < 2**23 / 8  # less than one span


KILLED_CLIENT = """
import os, signal, sys
from distributed import Client
import streampca

address, path, checkpoint = sys.argv[1:]
def die(done, total):
    if done > 0.6 * total:
        os.kill(os.getpid(), signal.SIGKILL)
with Client(address):
    streampca.fit(path, 3, checkpoint=checkpoint, progress=die)
"""


def test_a_killed_client_resumes_on_local_threads(client, path, tmp_path):
    arguments = [client.scheduler.address, path, tmp_path / "fit.ckpt"]
    killed = subprocess.run([sys.executable, "-c", KILLED_CLIENT, *arguments])
    assert killed.returncode == -signal.SIGKILL
    pca = streampca.fit(path, 3, checkpoint=tmp_path / "fit.ckpt", n_jobs=1)
    assert_accurate(pca, DATA)
    assert 0.3 < pca.info_.passes <= 0.5


@pytest.mark.parametrize("case", ["krylov", "gram", "mean"])
def test_a_local_fit_resumes_on_the_cluster(client, tmp_path, case):
    data, options, expected, reference = CASES[case]
    path, checkpoint = stored(tmp_path, data), tmp_path / "fit.ckpt"
    whole = streampca.fit(path, 3, checkpoint=checkpoint, **options).info_.passes
    stop(path, checkpoint, (whole - 0.4) * len(data), n_jobs=1, **options)
    pca = streampca.fit(path, 3, checkpoint=checkpoint, client=client, **options)
    assert_accurate(pca, expected, **reference)
    assert pca.info_.passes < 0.7


def test_a_worker_killed_mid_pass(client, path, tmp_path):
    """The worker dies with summaries that only it holds, and in `transform` with half a chunk."""
    log, fuse = tmp_path / "log", tmp_path / "fuse"
    note = logging_to(log)

    def step(block):
        note(block)
        if log.read_text().count("\n") >= 6:
            try:
                fuse.unlink()
            except FileNotFoundError:
                return block
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    pca = streampca.StreamingPCA(3, preprocess=step)
    for call in (pca.fit, lambda *a, **run: pca.transform(*a, out=tmp_path / "s.zarr", **run)):
        log.write_text("")
        fuse.touch()
        before = workers(client)
        call(path, client=client)
        assert before - workers(client) and logged(log)[1].sum() > len(DATA)
        client.wait_for_workers(2, 60)
    assert_accurate(pca, DATA)
    assert pca.n_samples_seen_ == len(DATA)
    assert_scores(load(tmp_path / "s.zarr"), pca, DATA)


def test_a_worker_added_mid_pass(client, path, tmp_path):
    log, joined = tmp_path / "log", tmp_path / "joined"
    note, founders = logging_to(log), set(client.run(os.getpid).values())

    def step(block):
        note(block)
        if os.getpid() not in founders:
            joined.touch()
        until(joined.exists)  # the first workers wait for the new one to take a span
        return block

    def add_worker():
        until(log.exists)
        client.cluster.scale(3)

    threading.Thread(target=add_worker).start()
    try:
        assert_accurate(streampca.fit(path, 3, preprocess=step, client=client), DATA)
        assert set(logged(log)[0]) - founders
    finally:
        client.cluster.scale(2)
        until(lambda: len(workers(client)) == 2)


class ThousandWorkers:
    """Stands in for a client until the graph is handed over."""

    def __init__(self, threads):
        self.worker = {"memory_limit": 16 * 10**9, "nthreads": threads}

    def scheduler_info(self, n_workers):
        return {"workers": dict.fromkeys(range(1000), self.worker)}

    def get(self, tasks, keys, sync):
        self.tasks, self.keys = tasks, keys
        raise InterruptedError


@pytest.mark.parametrize("threads", [1, 8])
def test_the_graph_for_ten_terabytes_is_small(tmp_path, threads):
    shape = (2_500_000_000, 1000)
    zarr.create_array(tmp_path / "x.zarr", shape=shape, chunks=(256, 1000), dtype="f4")
    client = ThousandWorkers(threads)
    with pytest.raises(InterruptedError):
        streampca.fit(tmp_path / "x.zarr", 50, client=client)
    assert len(pickle.dumps(client.tasks, 5)) < 10**7
    assert len(client.keys) <= 1 + graph.MOST_REPORTS
    spans = sorted(task.args[1] for key, task in client.tasks.items() if "fold" in key[0])
    assert len(spans) >= 2000 * threads
    assert [start for start, _ in spans] + [shape[0]] == [0] + [end for _, end in spans]


def test_an_adaptive_cluster_with_no_workers_is_waited_for(path):
    options = {"threads_per_worker": 3, "memory_limit": "4GB", "dashboard_address": None}
    cluster = LocalCluster(
        n_workers=0, processes=False, host="127.0.0.1", protocol="tcp", **options
    )
    with cluster, closing(Client(cluster, set_as_default=False)) as client:
        cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=100)
        assert streampca.plan(path, client=client).workers == "3 threads of a Dask cluster"
        assert_accurate(streampca.fit(path, 3, client=client), DATA)


def test_workers_notice_a_store_rewritten_between_passes(client, tmp_path):
    path = store(tmp_path / "x.zarr", DATA, 400)
    rewrite = after_one_pass(zarr.open_array(path), DATA[::-1])
    with pytest.raises(streampca.ReadError, match="changed between two reads"):
        streampca.fit(path, 3, scale=True, clip=2, client=client, progress=rewrite)

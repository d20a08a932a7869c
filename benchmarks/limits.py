"""python -m benchmarks.limits CHECK ...: the targets that have no peer, such as memory and scale.

Each fit runs in a fresh process. "added" is its peak resident memory less that of the imports.
A check that has a table in results.md yields that table's name and each row; the others print.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import zarr

import streampca
from streampca.passes import budgets

from . import data
from .measure import peak_memory
from .tables import TABLES, line_of
from .workloads import BASE, GENES, NAMED, TALL

SPREAD = 10 * np.arange(1, 21) ** -0.7


def fresh(function, *arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **options).result()


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def median_seconds(function, *arguments, **options):
    return np.median([timed(function, *arguments, **options)[0] for _ in range(4)][1:])


def _resident_after_imports():
    """Load all that a large job loads, on data too small to leave freed memory behind."""
    import h5py  # noqa: F401
    import imagecodecs
    import scipy.sparse

    assert imagecodecs.zstd_decode and imagecodecs.deflate_decode
    values = np.random.default_rng(0).random((3000, 128), np.float32)
    with mock.patch.multiple(budgets, COMPILED_WORK=0, PARALLEL_WORK=0, MERGE_SECONDS=0):
        streampca.fit(values, 2)
        streampca.fit(scipy.sparse.csr_array(values * (values < 0.05)), 2)
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak afresh
    return psutil.Process().memory_info().rss


def _fit(source, k, **options):
    before = _resident_after_imports()
    seconds, pca = timed(streampca.fit, source, k, **options)
    added, planned = peak_memory() - before, streampca.plan(source, k, **options).memory
    cells = [pca.info_.solver, f"{pca.info_.passes:.2f}", f"{seconds:.2f} s"]
    return [*cells, f"{added / 1e6:.0f}", f"{planned / 1e6:.0f}"], pca.explained_variance_


def _error(variances, workload, path):
    return np.abs(variances / data.reference(workload, path)[: len(variances)] - 1).max()


def memory(folder):
    """The ceiling holds, and ten times the rows take the same memory."""
    for name, workload, ceiling in [
        ("tall / 10", replace(TALL, rows=TALL.rows // 10), None),
        ("tall", TALL, None),
        ("tall", TALL, "128MB"),
        *((name, NAMED[name], None) for name in ("gzip", "embeddings", "cells")),
        ("wide", NAMED["wide"], "512MB"),
        ("all 30,000 genes", GENES, "1GB"),
    ]:
        data.load_page_cache(path := data.path_of(workload, folder))
        cells, found = fresh(_fit, path, workload.k, memory=ceiling)
        yield "memory", [name, ceiling or "default", *cells, f"{_error(found, workload, path):.0e}"]


def _planted_store(path, shape, chunks):
    """Twenty known directions, and a block of noise that repeats. Returns the variances that the
    drawn scores and the noise add up to."""
    size, free = 4 * shape[0] * shape[1], shutil.disk_usage(path.parent).free
    if free < 1.2 * size:
        raise SystemExit(f"this needs {1.2 * size / 1e9:.0f} GB of disk; {free / 1e9:.0f} are free")
    rng = np.random.default_rng(0)
    directions = np.linalg.qr(rng.standard_normal((shape[1], len(SPREAD))))[0].T.astype("f4")
    noise = 3 + 0.1 / np.sqrt(shape[1]) * rng.standard_normal(chunks, np.float32)
    store = zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4", compressors=None)
    sums, products = 0, 0
    for top in range(0, shape[0], chunks[0]):
        scores = rng.standard_normal((chunks[0], len(SPREAD)), np.float32) * SPREAD.astype("f4")
        sums, products = sums + scores.sum(0, float), products + scores.T.astype(float) @ scores
        for left in range(0, shape[1], chunks[1]):
            columns = slice(left, left + chunks[1])
            store[top : top + chunks[0], columns] = scores @ directions[:, columns] + noise
    scatter = products - np.outer(sums, sums) / shape[0]
    return np.linalg.eigvalsh(scatter)[::-1] / (shape[0] - 1) + noise.var(dtype=float)


def _fit_planted(folder, shape, chunks, ceiling):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "planted.zarr")
        planted = _planted_store(path, shape, chunks)
        cells, found = fresh(_fit, path, len(SPREAD), memory=ceiling)
    off = np.abs(found / planted - 1).max()
    size = 4e-9 * shape[0] * shape[1]
    name = f"{shape[0]:,} × {shape[1]:,} ({size:.0f} GB) in chunks of {chunks[0]:,} × {chunks[1]:,}"
    return "memory", [name, ceiling, *cells, f"{off:.0e}"]


def beyond_ram(folder):
    """A store larger than this machine's memory."""
    rows = int(1.08 * psutil.virtual_memory().total / 1024 / 20_000) * 20_000
    yield _fit_planted(folder, (rows, 256), (20_000, 256), "512MB")


def million_features(folder):
    for chunks in ((4, 1_000_000), (2000, 2000)):
        yield _fit_planted(folder, (2000, 1_000_000), chunks, "2GB")


def million_calls(folder):
    pca, batch = streampca.StreamingPCA(5), np.random.default_rng(0).random((2, 64))
    for tenth in range(10):
        for _ in range(100_000):
            pca.partial_fit(batch)
        print(f"{tenth + 1}00,000 calls: {psutil.Process().memory_info().rss / 1e6:.1f} MB")


def solvers(folder):
    """The automatic choice beside each solver that it may pick, on 200 MB in Zarr."""
    _resident_after_imports()
    for width in (256, 2048, 4096, 6000, 12_000, 30_000, 100_000):
        rows = 50_000_000 // width
        workload = replace(
            BASE, rows=rows, width=width, chunks=(max(rows // 40, 1), width), decay=0.5
        )
        path = data.path_of(workload, folder)
        for k in (5, 50, 200):
            choice, times, errors = streampca.plan(path, k).solver, {}, []
            # Up to 4096 features only the covariance, which can be continued, is allowed.
            allowed = ["covariance"] if width <= 4096 else ["covariance", "gram", "krylov"]
            for solver in allowed:
                if solver == choice or {"covariance": width, "gram": rows}.get(solver, 0) <= 9000:
                    times[solver], pca = timed(streampca.fit, path, k, solver=solver)
                    errors.append(_error(pca.explained_variance_, workload, path))
            cells = [
                f"{times[s]:.2f} s" if s in times else "" for s in ("covariance", "gram", "krylov")
            ]
            cells += [f"{times[choice] / min(times.values()):.2f}", f"{max(errors):.0e}"]
            yield "solvers", [rows, width, k, choice, *cells]


def latency(folder):
    """A store of 1 MB chunks over HTTP, with and without 30 ms added to each request."""
    workload = replace(TALL, rows=1_000_000, chunks=(1000, 256))
    path = data.path_of(workload, folder)
    server = Path(__file__).parents[1] / "tests" / "support" / "servers.py"
    for delay in (0, 0.03):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with subprocess.Popen(
            [sys.executable, server, folder, str(port), str(delay)], stdout=subprocess.DEVNULL
        ) as process:
            try:
                url = f"http://127.0.0.1:{port}/{path.name}"
                seconds = median_seconds(streampca.fit, url, 20)
                error = _error(streampca.fit(url, 20).explained_variance_, workload, path)
            finally:
                process.terminate()
        print(f"{delay * 1000:.0f} ms: {seconds:.2f} s, {error:.0e} off", flush=True)


def _write_durably(matrix, path):
    with open(path, "wb", buffering=0) as file:
        file.write(matrix.data)
        os.fsync(file.fileno())


def small_things(folder):
    for code in ("import streampca", "import numpy, zarr, h5py"):
        print(f"{code}: {median_seconds(subprocess.run, [sys.executable, '-c', code]):.3f} s")
    command = [sys.executable, "-m", "streampca", "--help"]
    print(f"streampca --help: {median_seconds(subprocess.run, command, capture_output=True):.3f} s")
    rng = np.random.default_rng(0)
    print(
        f"first fit of 1000 × 20: {1000 * timed(streampca.fit, rng.random((1000, 20)))[0]:.1f} ms"
    )
    for width in (256, 2048):
        pca, path = streampca.fit(rng.random((3000, width)), 20), Path(folder, "small-model.h5")
        matrix = np.ones((width, width))
        calls = {
            "merge": (streampca.merge, [pca, pca]),
            "save": (pca.save, path),
            "load": (streampca.load, path),
            # No peer merges, or saves what can be continued, so these are the floors.
            "adding the matrices": (np.add, matrix, matrix),
            "writing one durably": (_write_durably, matrix, path.with_suffix(".raw")),
        }
        times = (f"{name} {1000 * median_seconds(*call):.1f} ms" for name, call in calls.items())
        print(f"d = {width}: {', '.join(times)}")


CHECKS = (memory, beyond_ram, million_features, million_calls, solvers, latency, small_things)

if __name__ == "__main__":
    checks = {check.__name__.replace("_", "-"): check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--folder", type=Path, default=data.FOLDER)
    parser.add_argument("--write", action="store_true", help="replace these rows in results.md")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.checks:
        for table, cells in checks[name](arguments.folder) or ():
            print(line_of(cells), flush=True)
            if arguments.write:
                TABLES[table].write(cells)

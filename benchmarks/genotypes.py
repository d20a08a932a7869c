"""Genotypes: a generated cohort, its reference, PLINK 2 as the peer, and a check of memory.

python -m benchmarks.genotypes write cohort.bed PEOPLE VARIANTS
python -m benchmarks.genotypes memory cohort.bed 512MB [WORKERS]
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

POPULATIONS = 14
MISSING = 0.01
OPTIONS = {"scale": "binomial", "missing": "mean"}


@cache
def _drawing():
    from numba import njit

    @njit(nogil=True)
    def draw(out, chances, bits):
        """Two alleles and a gap from each 64 random bits, as a .bed's codes."""
        for i in range(len(out)):
            for j in range(out.shape[1]):
                byte = 0
                for k in range(4):
                    word, chance = np.int64(bits[i, 4 * j + k] >> 1), chances[i, 4 * j + k] * 2**21
                    count = (word & 0x1FFFFF < chance) + (word >> 21 & 0x1FFFFF < chance)
                    code = 1 if word >> 42 < MISSING * 2**21 else 3 - count - (count >> 1)
                    byte |= code << 2 * k
                out[i, j] = byte

    return draw


def write(path, people, variants, labels=None):
    """Admixed people of populations that have drifted by 0.5% to 5% (Balding and Nichols).

    The .fam and .bim go beside `labels`, if the .bed is a draft that will be renamed to that.
    """
    path, padded = Path(path), -(-people // 4) * 4
    ancestry = np.random.default_rng(0).dirichlet([0.1] * POPULATIONS, padded).T.astype("f4")
    drift, step = np.geomspace(0.005, 0.05, POPULATIONS), max(1, 2**21 // people)
    draw = _drawing()

    def rows(first):
        rng, count = np.random.default_rng([1, first]), min(step, variants - first)
        ancestral, spread = rng.uniform(0.05, 0.5, (count, 1)), (1 - drift) / drift
        chances = rng.beta(ancestral * spread, (1 - ancestral) * spread).astype("f4") @ ancestry
        out = np.empty((count, padded // 4), np.uint8)
        draw(out, chances, rng.bit_generator.random_raw(chances.shape))
        out[:, -1] &= 255 >> 2 * (padded - people)
        os.pwrite(file.fileno(), out, 3 + first * out.shape[1])

    from threadpoolctl import threadpool_limits

    with open(path, "wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool, threadpool_limits(1):
        os.pwrite(file.fileno(), b"\x6c\x1b\x01", 0)
        list(pool.map(rows, range(0, variants, step)))
    path = labels or path
    path.with_suffix(".fam").write_text("".join(f"f{i} p{i} 0 0 0 -9\n" for i in range(people)))
    lines = (f"1\trs{j}\t0\t{j + 1}\tA\tG\n" for j in range(variants))
    path.with_suffix(".bim").write_text("".join(lines))


def variances(path, count=50):
    """From bed-reader's calls and their Gram matrix, in float64."""
    from bed_reader import open_bed
    from scipy.linalg.blas import dsyrk
    from scipy.sparse.linalg import eigsh

    with open_bed(path) as bed:
        people, variants = bed.shape
        gram = np.zeros((people, people), order="F")
        for first in range(0, variants, 2000):
            calls = bed.read(np.s_[:, first : first + 2000], "float64")
            mean = np.nanmean(calls, axis=0)
            calls = np.nan_to_num((calls - mean) / np.sqrt(mean * (1 - mean / 2)), copy=False)
            gram = dsyrk(1.0, calls, 1.0, gram, overwrite_c=True)
    gram += np.triu(gram, 1).T
    return np.sort(eigsh(gram, count, tol=1e-10, return_eigenvectors=False))[::-1] / (people - 1)


def plink2(workload, path, notes):
    out = path.with_name("plink2")
    command = ["plink2", "--bfile", path.with_suffix(""), "--pca", "approx", str(workload.k)]

    def call():
        with subprocess.Popen([*command, "--out", out], stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"plink2 failed; see {out}.log")
        notes["peak"] = 1024 * usage.ru_maxrss
        return np.loadtxt(out.with_suffix(".eigenval")) * workload.width / (workload.rows - 1)

    return [call]


def _resident(field="VmHWM"):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _baseline():
    """What the imports take, numba's included; the peak counts from here."""
    import dask.threaded  # noqa: F401

    from streampca.kernels import calls, dense, workspace

    packed = calls.Calls.of(np.zeros((1, 8), np.uint8), 32, np.zeros(4), True)
    calls.times(packed, dense.padded(np.ones((32, 1)), float), workspace.Workspace(1, True))
    Path("/proc/self/clear_refs").write_text("5")
    return _resident("VmRSS")


def memory(path, ceiling, workers=0):
    """Each step's time, and the most that any process has grown by up to its end."""
    import streampca

    run, client = {"memory": ceiling, "progress": False}, None
    if workers:
        from distributed import Client

        client = Client(n_workers=workers, threads_per_worker=1, dashboard_address=None)

    def everywhere(function):
        return np.array([function(), *(client.run(function).values() if client else ())])

    def report(name, start):
        grown = (everywhere(_resident) - before) / 1e6
        print(f"{name}: {time.perf_counter() - start:.1f} s; MB above the imports: {grown.round()}")
        return time.perf_counter()

    before, start = everywhere(_baseline), time.perf_counter()
    print(streampca.plan(path, 10, **OPTIONS, **run))
    pca = streampca.fit(path, 10, **OPTIONS, **run)
    start = report(f"fit, {pca.info_.passes:g} passes", start)
    pca.transform(path, out=Path(path).with_suffix(".eigenvec"), overwrite=True, **run)
    start = report("transform", start)
    del pca
    streampca.stats(path, **run)
    report("stats", start)
    if client:
        client.close()


if __name__ == "__main__":
    job, path, *rest = sys.argv[1:]
    if job == "write":
        write(path, *map(int, rest))
    else:
        memory(path, rest[0], *map(int, rest[1:]))

"""The floor of a dense fit: decoding, the products and the eigensolve, each timed alone.

The products run on one block that stays in cache, through BLAS and through our own kernel, and
the faster counts.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit
from threadpoolctl import threadpool_limits

import streampca
from streampca.kernels import dense
from streampca.kernels.compiled.tiles import add_triangle
from streampca.kernels.eigen import leading_eigenpairs
from streampca.kernels.processor import vector_bytes
from streampca.kernels.tiled import slab_buffer
from streampca.kernels.workspace import Workspace, aligned
from streampca.passes.budgets import Demand, choose_budget
from streampca.passes.machine import Machine, total_memory, usable_cores
from streampca.passes.progress import Progress
from streampca.passes.runner import Runner
from streampca.sources.scans import RowScan

from . import data


class Discard:
    def update(self, *_):
        pass

    finish = merge = update


@njit(nogil=True)  # a cache would not notice a change in the tiles
def _repeat_tiles(out, packed, depth, steps, repeats):
    for _ in range(repeats):
        add_triangle(out, packed, depth, steps, 0, 1)


def _best(call):
    def once():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def _decoding(source):
    scan, machine = RowScan(source), Machine(total_memory() // 4, usable_cores())
    budget = choose_budget(scan, Demand(seconds=10), machine, "decoding")
    return _best(lambda: Runner(machine, Progress(False, None)).fold("", scan, Discard, budget))


def _products(rows, width, dtype):
    cores, depth = usable_cores(), dense.SLAB_ROWS
    repeats = max(1, int(1e10 / (depth * max(width, 32) ** 2)))
    block = np.random.default_rng(0).random((16 * depth, width))
    block = block.astype("float32" if dtype == "int16" else dtype)

    def blas(_):
        for _ in range(-(-repeats // 16)):
            block.T @ block

    def tiles(_):
        rounded = dtype == "int16"
        packed = slab_buffer(width, "int32" if rounded else dtype, Workspace())
        steps = np.ones(width + 16) if rounded else None
        packed[:] = np.resize(block, packed.shape)
        _repeat_tiles(aligned((width, width)), packed, depth // (1 + rounded), steps, repeats)

    def on_every_core(route):
        with threadpool_limits(1), ThreadPoolExecutor(cores) as pool:
            return _best(lambda: list(pool.map(route, range(cores))))

    per_slab = on_every_core(blas) / (-(-repeats // 16) * 16)
    if vector_bytes():
        per_slab = min(per_slab, on_every_core(tiles) / repeats)
    return per_slab * rows / depth / cores


def floor(workload, path, precision):
    source = streampca.open(f"{path}/*.h5" if workload.storage.startswith("files") else path)
    rows = np.nan_to_num(
        next(data.read_loop(workload, path, 2 * workload.width))[: 2 * workload.width]
    ).astype(float)
    matrix = np.atleast_2d(np.cov(rows.T))
    used = data.masks(workload)[0].sum() if workload.variant == "masks" else workload.rows
    return {
        "decoding": 0.0 if workload.storage == "memory" else _decoding(source),
        "products": _products(used, len(matrix), precision),
        "eigensolve": _best(lambda: leading_eigenpairs(matrix.copy(), workload.k or len(matrix))),
    }

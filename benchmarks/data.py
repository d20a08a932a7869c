"""Generating a workload's data, and its float64 reference."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import genotypes, tabular

FOLDER = Path(tempfile.gettempdir(), "streampca-benchmarks")
RANK = 200
NOISE = 0.1
SUFFIXES = {
    "zarr": ".zarr",
    "hdf5": ".h5",
    "npy": ".npy",
    "memory": ".npy",
    "h5ad": ".h5ad",
    "files": "",
    "bed": ".bed",
    "parquet": "",
    "csv": ".csv",
}


def planted_variances(workload):
    return 100 * np.arange(1, min(RANK, workload.width) + 1) ** (-2 * workload.decay) + NOISE**2


def dense_blocks(workload, rows):
    """Random orthogonal directions of falling spread, with noise and a mean near 3."""
    rng, width = np.random.default_rng(0), workload.width
    spread = np.sqrt(planted_variances(workload) - NOISE**2)
    directions = np.linalg.qr(rng.standard_normal((width, len(spread)), np.float32))[0].T * spread[
        :, None
    ].astype("f4")
    mean = (3 + 0.1 * rng.standard_normal(width)).astype("f4")
    for first in range(0, workload.rows, rows):
        count = min(rows, workload.rows - first)
        block = rng.standard_normal((count, width), np.float32)
        block *= NOISE
        block += rng.standard_normal((count, len(spread)), np.float32) @ directions
        block += mean
        if workload.dtype in ("uint8", "int16"):
            block = np.clip(np.rint(20 * block + 60), 0, 255)
        if workload.variant == "missing":
            block[:, ::4] = np.nan
        yield first, block.astype(workload.dtype, copy=False)


def counts(workload):
    """Cells of 64 types, each of which raises some genes.

    The genes' rates are log-normal, so that a quarter of them hold about 65% of the entries, as
    among the variable genes of real cells.
    """
    import scipy.sparse
    from scipy.optimize import brentq

    rng, width = np.random.default_rng(0), workload.width
    rates = rng.gamma(2, 1, (64, width)) * rng.lognormal(0, 1.2, width)
    rates *= brentq(lambda by: -np.expm1(-by * rates).mean() - workload.density, 0, 100)
    rates = -np.expm1(-rates).astype("f4")
    pieces, step = [], 10**7 // width
    for first in range(0, workload.rows, step):
        chosen = rates[rng.integers(64, size=min(step, workload.rows - first))]
        piece = scipy.sparse.csr_matrix(rng.random(chosen.shape, np.float32) < chosen, dtype="f4")
        piece.data += rng.poisson(1.0, piece.nnz)
        pieces.append(piece)
    return scipy.sparse.vstack(pieces, format="csr")


def _zarr_array(workload, path, codec):
    import zarr
    from zarr.codecs import BloscCodec, GzipCodec

    compressors = {
        "none": None,
        "blosc": BloscCodec(cname="lz4", shuffle="shuffle"),
        "gzip": GzipCodec(level=1),
    }
    height, width = workload.chunks
    shards = (10 * height, -(-workload.width // width) * width) if codec == "shards" else None
    return zarr.create_array(
        path, shape=(workload.rows, workload.width), dtype=workload.dtype, chunks=workload.chunks,
        shards=shards, compressors=compressors.get(codec, "auto"),
    )  # fmt: skip


def _hdf5_filters(codec):
    import hdf5plugin

    special = {"none": {}, "bitshuffle": hdf5plugin.Bitshuffle()}
    return special.get(codec, {"compression": codec, "shuffle": True})


def _write(workload, path):
    import h5py

    kind, _, codec = workload.storage.partition(" ")
    shape, step = (workload.rows, workload.width), max(1, 2**23 // workload.width)
    if kind == "bed":
        genotypes.write(path, *shape, labels=path.with_name(f"{workload.data_name}.bed"))
    elif kind == "h5ad":
        import anndata

        matrix = counts(workload).asformat("csc" if codec == "csc" else "csr")
        anndata.AnnData(matrix).write_h5ad(path, compression="gzip" if codec == "gzip" else None)
    elif kind in ("parquet", "csv"):
        tabular.write(workload, path, lambda rows: dense_blocks(workload, rows))
    elif kind == "files":
        path.mkdir()
        for first, block in dense_blocks(workload, workload.chunks[0]):
            with h5py.File(path / f"{first:09}.h5", "w") as file:
                file.create_dataset("X", data=block, **_hdf5_filters(codec))
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            filters = _hdf5_filters(codec)
            target = file.create_dataset(
                "X", shape, workload.dtype, chunks=workload.chunks, **filters
            )
            for first, block in dense_blocks(workload, whole_chunks(target, step)):
                target[first : first + len(block)] = block
    else:
        if kind == "zarr":
            target = _zarr_array(workload, path, codec)
            step = whole_chunks(target, step)
        else:
            target = np.lib.format.open_memmap(
                path, "w+", workload.dtype, shape, codec == "fortran"
            )
        for first, block in dense_blocks(workload, step):
            target[first : first + len(block)] = block


def path_of(workload, folder):
    """The workload's data, generated if this is the first time."""
    path = Path(folder) / (workload.data_name + SUFFIXES[workload.storage.split()[0]])
    if not path.exists():
        size = (
            workload.rows
            * workload.width
            * (8 * workload.density or np.dtype(workload.dtype).itemsize)
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(path.parent).free) < 1.1 * size:
            raise SystemExit(
                f"{path} needs {1.1 * size / 1e9:.0f} GB of disk, and {free / 1e9:.0f} GB are free"
            )
        draft = path.with_name(f"draft{path.suffix}")
        shutil.rmtree(draft, ignore_errors=True)
        (workload.job.write if workload.job else _write)(workload, draft)
        draft.rename(path)
    return path


def files_in(path):
    return [name for name in (path, *path.rglob("*")) if name.is_file()]


def load_page_cache(path):
    for file in files_in(path):
        with open(file, "rb", buffering=0) as opened:
            while opened.read(2**22):
                pass


def open_array(workload, path):
    """The data as its own library opens it."""
    kind = workload.storage.split()[0]
    if kind == "zarr":
        import zarr

        return zarr.open_array(path, mode="r")
    if kind == "hdf5":
        import h5py
        import hdf5plugin  # noqa: F401  registers the filters

        return h5py.File(path)["X"]
    return np.load(path, mmap_mode=None if kind == "memory" else "r")


def whole_chunks(array, rows):
    """About this many rows, so that no chunk is decoded twice."""
    unit = (getattr(array, "shards", None) or getattr(array, "chunks", None) or [1])[0]
    return max(1, rows // unit) * unit


def read_loop(workload, path, rows):
    """Batches, as a user's own loop would read and prepare them."""
    if workload.storage in ("parquet", "csv"):
        yield from tabular.read_loop(workload, path, rows)
        return
    if workload.storage.startswith("files"):
        import h5py

        names, together = sorted(Path(path).iterdir()), max(1, rows // workload.chunks[0])
        for first in range(0, len(names), together):
            yield np.concatenate(
                [h5py.File(name)["X"][:] for name in names[first : first + together]]
            )
        return
    array = open_array(workload, path)
    rows = whole_chunks(array, rows)
    for first in range(0, workload.rows, rows):
        yield prepared(workload, array[first : first + rows], first)


def weights(workload):
    return 1.0 + np.arange(workload.rows) % 3


def masks(workload):
    return np.arange(workload.rows) % 5 > 0, np.arange(workload.width) % 4 > 0


def chosen_genes(workload):
    return np.arange(workload.width) % (workload.width // 2000) == 0


def prepared(workload, block, first):
    if workload.variant == "masks":
        return block[(first + np.arange(len(block))) % 5 > 0][:, np.arange(workload.width) % 4 > 0]
    if workload.variant == "missing":
        return block[:, np.arange(workload.width) % 4 > 0]
    if workload.variant == "l2":
        block = block.astype(np.promote_types(block.dtype, "f4"), copy=False)
        return block / np.linalg.norm(block, axis=1, keepdims=True)
    return block


def targets(workload, path):
    """Something to regress: a sum of features, and noise."""
    saved = Path(f"{path}.y.npy")
    if not saved.exists():
        sums = np.concatenate(
            [block[:, :10].sum(axis=1) for block in read_loop(workload, path, 20_000)]
        )
        np.save(saved, sums + np.random.default_rng(1).standard_normal(len(sums), np.float32))
    return np.load(saved)


def _float64_blocks(workload, path):
    if not workload.density:
        done = 0
        for block in read_loop(replace(workload, variant=""), path, 2**23 // workload.width):
            yield prepared(workload, block.astype(float), done)
            done += len(block)
        return
    import anndata

    matrix = anndata.read_h5ad(path).X.tocsr().astype(float)
    for first in range(0, workload.rows, 5000):
        block = matrix[first : first + 5000]
        if workload.variant == "pipeline":
            yield np.log1p(
                block[:, chosen_genes(workload)].toarray() * 1e4 / np.asarray(block.sum(axis=1))
            )
        else:
            yield block.toarray()


def _leading_of_sparse(workload, path):
    """By ARPACK, where the covariance would not fit. Counts can be centred after the product."""
    import anndata
    from scipy.sparse.linalg import LinearOperator, eigsh

    matrix = anndata.read_h5ad(path).X.astype(float)
    rows, mean = matrix.shape[0], np.asarray(matrix.mean(axis=0)).ravel()

    def product(vector):
        return (matrix.T @ (matrix @ vector) - rows * mean * (mean @ vector)) / (rows - 1)

    covariance = LinearOperator((len(mean), len(mean)), product, dtype=float)
    return np.sort(eigsh(covariance, workload.k, tol=1e-10, return_eigenvectors=False))[::-1]


def _exact(workload, path):
    if workload.storage == "bed":
        return genotypes.variances(path)
    if workload.density and workload.width > 10_000 and not workload.variant:
        return _leading_of_sparse(workload, path)
    if workload.rows < workload.width:
        values = np.concatenate(list(_float64_blocks(workload, path)))
        values -= values.mean(axis=0)
        return np.linalg.eigvalsh(values @ values.T)[::-1] / (len(values) - 1)
    total, sums, products, shift, done = 0, 0, 0, None, 0
    extra = targets(workload, path) if workload.task == "regress" else None
    for block in _float64_blocks(workload, path):
        rows = slice(done, done := done + len(block))
        block = block if extra is None else np.c_[block, extra[rows]]
        shift = block.mean(axis=0) if shift is None else shift
        roots = (
            np.sqrt(weights(workload)[rows])
            if workload.variant == "weights"
            else np.ones(len(block))
        )
        block = (block - shift) * roots[:, None]
        total, sums, products = (
            total + roots @ roots,
            sums + roots @ block,
            products + block.T @ block,
        )
    covariance = (products - np.outer(sums, sums) / total) / (total - 1)
    if extra is not None:
        return np.linalg.solve(covariance[:-1, :-1], covariance[:-1, -1])[:10]
    if workload.variant == "pipeline":
        covariance /= np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    return np.linalg.eigvalsh(covariance)[::-1]


def reference(workload, path):
    """The variances (for a regression, the leading coefficients), by plain NumPy in float64."""
    saved = Path(
        f"{path}.{workload.variant}{'regress' * (workload.task == 'regress')}.reference.npy"
    )
    if not saved.exists():
        np.save(saved, (workload.job.exact if workload.job else _exact)(workload, path))
    return np.load(saved)

"""Helpers that make and observe a pass's surroundings without streampca; workers import them."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import zarr
from threadpoolctl import threadpool_info, threadpool_limits

OUTPUT_SUFFIXES = [".zarr", ".h5", ".npy"]


def store(path, data, rows=100, **options):
    """`data` in the format of the path's suffix, in chunks of `rows` rows."""
    path, chunks = Path(path), (rows, *data.shape[1:])
    if path.suffix == ".zarr":
        zarr.create_array(path, data=data, chunks=chunks, overwrite=True, **options)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=data, chunks=chunks, **options)
    else:
        np.save(path, data)
    return str(path)


def load(path):
    path = Path(path)
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            (dataset,) = file.values()
            return dataset[...]
    return zarr.open_array(path, mode="r")[...] if path.suffix == ".zarr" else np.load(path)


def assert_scores(scores, pca, data):
    expected = (np.asarray(data, np.float64) - pca.mean_) @ pca.components_.T
    assert scores.shape == expected.shape
    np.testing.assert_allclose(scores, expected, atol=1e-5 * pca.explained_variance_[0] ** 0.5)


def blas_threads(limit=None):
    """BLAS's thread counts. A `limit` is set by a thread that ends, and so gives up control."""
    if limit:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, limit, "blas").result()
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

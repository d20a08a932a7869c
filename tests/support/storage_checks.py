"""What the storage tests share: random layouts, and checks of what was read."""

import h5py
import hdf5plugin
import numpy as np
import psutil
import pytest
from hypothesis import strategies as st
from reference import assert_accurate

import streampca
from streampca.kernels.workspace import Workspace
from streampca.storage.arrays import Session

# netCDF4, if imported first, puts in plugins that cannot write through h5py.
hdf5plugin.register()

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
dtypes = st.builds(
    lambda order, code: np.dtype(code).newbyteorder(order),
    st.sampled_from("<>"),
    st.sampled_from(DTYPES),
)


@st.composite
def grids(draw, most=9):
    """A shape, and chunks that need not divide it."""
    shape = tuple(draw(st.lists(st.integers(1, most), min_size=2, max_size=4)))
    return shape, tuple(draw(st.integers(1, size)) for size in shape)


def boxes(shape):
    def part(size):
        ends = st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True)
        return ends.map(lambda pair: slice(*sorted(pair)))

    return st.tuples(*map(part, shape))


def values(shape, dtype="f8", seed=0):
    """Numbers that use every byte of their type."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        native = dtype.newbyteorder("=")
        return rng.integers(limits.min, limits.max, shape, native, endpoint=True).astype(dtype)
    normal = rng.standard_normal(shape)
    return normal > 0 if dtype.kind == "b" else normal.astype(dtype)


def reader(data, **options):
    return streampca.open(data, sample_axes=0, **options).arrays[0]


def assert_boxes_equal(draw, array, expected):
    """Boxes read one after another, into the same buffers, equal those of `expected`."""
    if getattr(array, "group_size", 1) > 1:  # as if its chunks were larger
        array.group_size = draw(st.sampled_from([1, 3, array.group_size]))
    with Session(Workspace(compiled=draw(st.booleans()))) as session:
        for box in [array.everything, *(draw(boxes(array.shape)) for _ in range(2))]:
            np.testing.assert_array_equal(array.read(box, session), expected[box])


def assert_reads(data, expected, k=3, *, fit=None, **reading):
    """Fitting gives the PCA of `expected`, and transforming gives its rows' scores in order."""
    expected = np.asarray(expected, np.float64)
    pca = streampca.fit(data, k, **reading, **(fit or {}))
    assert (pca.n_samples_seen_, pca.n_features_in_) == expected.shape
    assert_accurate(pca, expected)
    scores = (expected - expected.mean(axis=0)) @ pca.components_.T
    tolerance = 1e-5 * np.sqrt(pca.explained_variance_[0])
    np.testing.assert_allclose(pca.transform(data, **reading), scores, rtol=1e-6, atol=tolerance)
    return pca


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if str(folder) in file.path]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def sample(n=120, d=12, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d)) * np.arange(1, d + 1) + 5


def assert_fits(data, expected, **options):
    assert_accurate(streampca.fit(data, 3, **options), np.asarray(expected, np.float64))


def assert_refused(data, match=None, **options):
    with pytest.raises(streampca.StreamPCAError, match=match):
        streampca.fit(data, 3, **options)


def write_hdf5(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)
    return path

"""Data and comparisons that the tests of streams, merging and model files share."""

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import planted

from streampca import StreamingPCA

RESULTS = (
    "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_",
    "noise_variance_", "mean_", "var_", "scale_", "feature_mask_", "n_components_",
    "n_features_in_", "n_samples_seen_", "feature_shape_", "info_",
)  # fmt: skip

seeds = st.integers(0, 2**16)


def cuts(rows):
    """Where to split. Neighbouring and equal places give batches of one row and of none."""
    pairs = st.lists(st.tuples(st.integers(0, rows - 2), st.integers(0, 2)), max_size=4)
    return pairs.map(lambda found: sorted(at + by for at, step in found for by in (0, step)))


def split(data, places):
    return np.split(data, places)


def drifting(rows, width, seed):
    """Both the mean and the leading directions change halfway."""
    before = planted(rows // 2, width, seed=seed)
    return np.vstack([before, 2 * planted(rows - rows // 2, width, seed=seed + 1, offset=-1)])


def with_gaps(data, missing, seed):
    """Two empty rows, an empty feature, and gaps if `missing` allows; the rows and columns left."""
    rng, data = np.random.default_rng(seed), data.copy()
    row_order, column_order = rng.permutation(len(data)), rng.permutation(data.shape[1])
    rows, columns = np.ones(len(data), bool), np.ones(data.shape[1], bool)
    data[row_order[:2]] = data[:, column_order[0]] = np.nan
    rows[row_order[:2]] = columns[column_order[0]] = False
    if missing != "error":
        # So many that a whole batch may lack a feature.
        gappy = row_order[2:].reshape(2, -1)[:, : len(data) // 4]
        data[gappy, column_order[1:3, None]] = np.nan
        if missing == "drop_samples":
            rows[gappy] = False
        else:
            columns[column_order[1:3]] = False
    return data, rows, columns


def fed(batches, *count, **options):
    pca = StreamingPCA(*count, **options)
    for batch in batches:
        pca.partial_fit(batch)
    return pca


def sloped(n, d, seed=0, offset=0):
    return np.random.default_rng(seed).standard_normal((n, d)) * np.linspace(3, 1, d) + offset


def agrees(model, X):
    singular = np.linalg.svd(X - X.mean(0), compute_uv=False)[: model.n_components_]
    assert model.n_samples_seen_ == len(X)
    assert_allclose(model.explained_variance_, singular**2 / (len(X) - 1), rtol=1e-5)


def unsealed(path):
    """Cut a file's checksum off, so that it can be edited."""
    path.write_bytes(path.read_bytes()[512:])
    return path


def flipping(path, count):
    """Leave one bit of a file flipped at a time: in the checksum's line, and anywhere."""
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for at in [*range(0, 40, 3), *rng.integers(len(whole), size=count)]:
        content = bytearray(whole)
        content[at] ^= 1 << rng.integers(8)
        path.write_bytes(content)
        yield at


def assert_same_bits(found, expected):
    for name in RESULTS:
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)

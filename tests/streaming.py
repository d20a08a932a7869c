"""Data and comparisons that the tests of streams, merging and model files share."""

import numpy as np
from hypothesis import strategies as st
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


def assert_same_bits(found, expected):
    for name in RESULTS:
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)

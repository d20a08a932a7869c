"""Chunks that `features` excludes are not read."""

import pytest
import zarr
from meaning import data
from numpy.testing import assert_allclose
from reference import assert_accurate

import streampca


@pytest.mark.parametrize("features", [[0, 1, 9], [2, 3, 4, 5]])
def test_only_the_chunks_of_chosen_features(tmp_path, features):
    X, path = data(100, 10), tmp_path / "x.zarr"
    zarr.create_array(path, data=X, chunks=(30, 2))
    (path / "c/1/3").write_bytes(b"damaged")
    pca = streampca.fit(path, 2, features=features)
    assert_accurate(pca, X[:, features])
    assert pca.info_.passes == 0.4
    assert_allclose(pca.transform(path), pca.transform(X), atol=1e-12)
    with pytest.raises(streampca.ReadError):
        streampca.fit(path, 2, features=features, preprocess="l2")
    pca = streampca.fit([path, path], 2, stack="features", features=features)
    assert_accurate(pca, X[:, features])
    assert pca.info_.passes == 0.2

"""Large jobs project float32 data with float32 products, where those keep the promise."""

import numpy as np
import pytest

import streampca

pytestmark = pytest.mark.usefixtures("as_large_job")


def hard(kind, rng):
    signal = rng.standard_normal((3000, 40)) / np.arange(1, 41) @ rng.standard_normal((40, 300))
    data = signal + 0.1 * rng.standard_normal(signal.shape)
    return {
        "ordinary": data,
        "far from zero": data + 1e4,
        "binary and collinear": np.tile(data[:, :2] > 0, 150) + np.eye(3000, 300),
        "uneven units": data * np.geomspace(1e-6, 1e6, 300),
        "tiny": data * 1e-30,
        "huge": data * 1e30,
    }[kind].astype(np.float32)


@pytest.mark.parametrize("options", [{}, {"whiten": True}, {"scale": True}], ids=str)
@pytest.mark.parametrize(
    "kind", ["ordinary", "far from zero", "binary and collinear", "uneven units", "tiny", "huge"]
)
def test_scores_are_within_the_promise_even_for_rows_far_outside_the_components(kind, options):
    rng = np.random.default_rng(0)
    data = hard(kind, rng)
    pca = streampca.fit(data, 20, **options)
    away = rng.standard_normal((3, 300))
    away -= away @ pca.components_.T @ pca.components_
    data[[5, 700, 2999]] = pca.mean_ + 1e5 * away * pca.scale_ * pca.explained_variance_[0] ** 0.5
    expected = (data - pca.mean_) / pca.scale_ @ pca.components_.T
    spread = np.sqrt(pca.explained_variance_)
    if options.get("whiten"):
        expected, spread = expected / spread, np.ones(1)
    scores = pca.transform(data)
    np.testing.assert_allclose(scores, expected, rtol=2e-7, atol=1e-5 * spread[0])

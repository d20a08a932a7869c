"""Shorten and whiten embeddings that are stored in shards, and apply the same map to a query."""

import tempfile
from pathlib import Path

import numpy as np

import streampca


def write_shards(folder, shards=4, rows=2000, width=128):
    """Half-precision vectors that share a large mean and a few dominant directions."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((width, width)) / np.arange(1, width + 1)[:, None]
    mean = rng.standard_normal(width)
    for shard in range(shards):
        vectors = mean + rng.standard_normal((rows, width)) @ mixing
        np.save(Path(folder, f"shard_{shard}.npy"), vectors.astype(np.float16))


def whiten(folder):
    """Writes whitened.npy and model.h5."""
    pca = streampca.StreamingPCA(32, preprocess=["l2"], whiten=True)
    pca.fit_transform(Path(folder, "shard_*.npy"), out=Path(folder, "whitened.npy"))
    pca.save(Path(folder, "model.h5"), state=False)


def embed(query, weights, bias):
    """At serving time the model is one matrix product, in any language."""
    query = np.asarray(query, np.float64)
    return query / np.linalg.norm(query) @ weights + bias


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_shards(folder)
        whiten(folder)
        whitened = np.load(Path(folder, "whitened.npy"))
        pca = streampca.load(Path(folder, "model.h5"))
        query = embed(np.load(Path(folder, "shard_0.npy"))[7], *pca.affine())
    print(f"{whitened.shape} keeps {pca.explained_variance_ratio_.sum():.1%} of the variance")
    print(f"The covariance is within {abs(np.cov(whitened.T) - np.eye(32)).max():.0e} of identity")
    print("Row 7, as a query, is nearest to row", np.linalg.norm(whitened - query, axis=1).argmin())

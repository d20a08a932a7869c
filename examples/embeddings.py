"""Shorten embeddings that are stored as Parquet shards, and see how many neighbours survive."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import streampca

NEIGHBOURS = 10


def write_shards(folder, shards=4, rows=2000, width=128):
    """Vectors that share a large mean and a few dominant directions, each with its id."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((width, width)) / np.arange(1, width + 1)[:, None]
    mean = rng.standard_normal(width)
    folder.mkdir()
    for shard in range(shards):
        vectors = (mean + rng.standard_normal((rows, width)) @ mixing).astype(np.float32)
        ids = [f"doc-{shard}-{row}" for row in range(rows)]
        table = pa.table({"id": ids, "embedding": list(vectors)})
        pq.write_table(table, folder / f"part-{shard}.parquet")


def reduce(shards, reduced, width=32):
    """Fit all the shards, and write a smaller one for each, with the same ids."""
    pca = streampca.fit(shards, width, preprocess=["l2"])
    for shard in shards.iterdir():
        pca.transform(shard, out=reduced / shard.name)
    return pca


def vectors_in(folder):
    return np.stack(pq.read_table(folder)["embedding"].to_numpy()).astype(np.float64)


def nearest(vectors, queries):
    """The closest other rows to each of the first `queries` rows."""
    distances = (vectors**2).sum(axis=1) - 2 * vectors[:queries] @ vectors.T
    return np.argsort(distances, axis=1)[:, 1 : NEIGHBOURS + 1]


def surviving(shards, reduced, queries=200):
    """How many of a row's nearest neighbours by cosine are still its nearest, on average."""
    full = vectors_in(shards)
    before = nearest(full / np.linalg.norm(full, axis=1, keepdims=True), queries)
    after = nearest(vectors_in(reduced), queries)
    return np.mean([len(set(a) & set(b)) for a, b in zip(before, after, strict=True)])


def embed(query, weights, bias):
    """At serving time the model is one matrix product, in any language."""
    query = np.asarray(query, np.float64)
    return query / np.linalg.norm(query) @ weights + bias


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shards, reduced = Path(folder, "shards"), Path(folder, "reduced")
        write_shards(shards)
        pca = reduce(shards, reduced)
        print(streampca.open(reduced))
        print(f"They keep {pca.explained_variance_ratio_.sum():.1%} of the variance")
        print(f"{surviving(shards, reduced):.1f} of the {NEIGHBOURS} nearest neighbours survive")
        query = embed(vectors_in(shards)[7], *pca.affine())
        row = np.linalg.norm(vectors_in(reduced) - query, axis=1).argmin()
        print("doc-0-7, as a query, is nearest to", pq.read_table(reduced)["id"][row])
